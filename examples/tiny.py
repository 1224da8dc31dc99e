# tiny.py:  featmix train --plugin tiny.py backbone=tiny +backbone.options.width=64 aug=moex
from torch import nn

from featmix import register_backbone


def conv(a, b, stride):
    return nn.Sequential(nn.Conv2d(a, b, 3, stride, 1), nn.BatchNorm2d(b), nn.ReLU())


@register_backbone("tiny")
class Tiny(nn.Module):
    feature_info = [{"module": "layer1"}, {"module": "layer2"}]  # timm's convention

    def __init__(self, num_classes: int, width: int = 32):
        super().__init__()
        self.stem = conv(3, width, 1)
        self.layer1, self.layer2 = conv(width, width, 2), conv(width, width, 2)
        self.fc = nn.Linear(width, num_classes)

    def forward(self, x):
        return self.fc(self.layer2(self.layer1(self.stem(x))).mean((2, 3)))
