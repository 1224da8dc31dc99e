"""Small models and batches for the augmentation tests."""

from collections import OrderedDict

import torch
from torch import nn

from featmix import registry
from featmix.testing import CLASSES, WIDTH, Block, residual_net, run_forced
from featmix.testing import example_batch as batch
from featmix.testing import example_masks as masks_for

__all__ = ["CLASSES", "WIDTH", "Block", "batch", "masks_for", "residual_net", "run_forced"]

# Every built-in method that acts on a batch, in the order of application.
_classes = [entry.target for entry in registry.METHODS.values() if not entry.target.extends]
METHODS = {cls.method_name(): cls for cls in sorted(_classes, key=lambda c: (c.phase, c.order))}
ON_RESNETS = {name: method for name, method in METHODS.items() if name != "transmix"}


def small_net():
    torch.manual_seed(0)
    return nn.Sequential(
        OrderedDict(
            stem=nn.Conv2d(3, 4, 3, padding=1),
            norm=nn.BatchNorm2d(4),
            relu=nn.ReLU(inplace=True),
            pool=nn.AdaptiveAvgPool2d(1),
            flat=nn.Flatten(),
            head=nn.Linear(4, CLASSES),
        )
    )


def defaults(names):
    return [METHODS[name]() for name in names]
