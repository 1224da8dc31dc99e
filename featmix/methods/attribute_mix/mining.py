"""Mining by repeated erasure: k rounds of the one training loop, each ending in a mask."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from featmix import rng
from featmix.augment.augmented import Augmented, Plan
from featmix.data.loader import Batch, BatchSource
from featmix.methods.attribute_mix import AttributeMixSettings
from featmix.methods.attribute_mix.masks import with_next_mask
from featmix.methods.attribute_mix.method import erase
from featmix.methods.attribute_mix.settings import MiningSettings
from featmix.methods.attribute_mix.task import Attributes, attribute_loss
from featmix.training.context import RunContext
from featmix.training.evaluation import eval_split
from featmix.training.task import StepOutput
from featmix.upload import send


class Mining(Attributes):
    """In round j an epoch shows each image once, with a random 0 … j of its attributes erased."""

    def __init__(self, context: RunContext) -> None:
        # The stage reads nothing of `train` and `optim`, not even for evaluation's batch size.
        self.settings, k = (
            context.config.section(MiningSettings),
            context.config.section(AttributeMixSettings).k,
        )
        super().__init__(
            context.with_config(train=self.settings.train(k), optim=self.settings.optim())
        )
        self.round = 0

    @property
    def data_seed(self) -> int:
        # With the run's own seed, the final training would meet mining's order and crops again.
        return rng.seed_for(self.context.config.seed, "mining")

    def build_loader(
        self, samples: Any, split: str, masks: np.ndarray | None = None
    ) -> BatchSource:
        build = partial(super().build_loader, samples, split)
        return MiningLoader(self, build) if split == "train" else build()

    def draw(
        self, net: Augmented, batch: Batch, position: tuple[int, ...], progress: float
    ) -> Plan:
        draws, size = rng.generator(net.seed, "erasure", *position), len(batch.labels)
        depth = torch.from_numpy(draws.integers(self.round + 1, size=size))
        return Plan(torch.arange(size), {"erasure": {"depth": depth}})

    def train_step(self, net: Augmented, batch: Batch, plan: Plan) -> StepOutput:
        assert batch.masks is not None
        depth = plan.draws["erasure"]["depth"]
        targets = self.targets(batch, net.num_classes)
        images, targets = erase(batch.images, targets, batch.masks, send(depth, targets.device))
        return StepOutput(attribute_loss(net.model(images), targets))

    def end_epoch(self, net: Augmented, epoch: int) -> None:
        if (epoch + 1) % self.settings.epochs:
            return
        j = epoch // self.settings.epochs
        masks = np.empty_like(self.masks)

        def cut(rows: slice, batch: Batch) -> torch.Tensor:
            return torch.from_numpy(
                with_next_mask(net, batch.images, batch.labels, self.masks[rows], j, self.settings)
            )

        whole_images = eval_split(self, self.images, "whole")
        with closing(whole_images.loader), torch.no_grad(), self.context.runtime.autocast():
            for rows, found in whole_images.map(cut):
                masks[rows] = found.numpy()
        self.masks, self.round = masks, j + 1

    def state_dict(self) -> dict[str, Any]:
        return {"masks": torch.from_numpy(self.masks), "round": self.round}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.masks, self.round = state["masks"].numpy(), state["round"]


class MiningLoader:
    """Workers hold the masks that they started with, so each round gets a new loader."""

    def __init__(self, mining: Mining, make_loader: Callable[[], BatchSource]) -> None:
        self.mining, self.make_loader = mining, make_loader
        self.loader, self.round = make_loader(), mining.round

    def batches(self, index_batches: Sequence[np.ndarray], epoch: int) -> Iterator[Batch]:
        if self.round != self.mining.round:
            self.close()
            self.loader, self.round = self.make_loader(), self.mining.round
        return self.loader.batches(index_batches, epoch)

    def close(self) -> None:
        self.loader.close()
