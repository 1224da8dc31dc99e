"""Mining by repeated erasure: k rounds of the one training loop, each ending in a mask."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from featmix import rng
from featmix.methods.attribute_mix.masks import with_next_mask
from featmix.methods.attribute_mix.settings import MiningSettings
from featmix.methods.attribute_mix.task import Attributes, attribute_loss
from featmix.methods.attribute_mix.method import erase
from featmix.augment.plan import Plan
from featmix.augment.stack import Augmented
from featmix.data.batch import Batch, BatchSource
from featmix.training.evaluation import Split
from featmix.training.runtime import Runtime
from featmix.training.task import Loss
from featmix.upload import send


class Mining(Attributes):
    """In round j an epoch shows each image once, with a random 0 … j of its attributes erased."""

    def __init__(
        self,
        k: int,
        settings: MiningSettings,
        whole_images: Split,
        masks: np.ndarray,
        runtime: Runtime,
    ) -> None:
        super().__init__(k)
        self.settings, self.whole_images, self.runtime = settings, whole_images, runtime
        self.masks = masks
        self.round = 0

    def draw(
        self, net: Augmented, batch: Batch, position: tuple[int, ...], progress: float
    ) -> Plan:
        draws, size = rng.generator(net.seed, "erasure", *position), len(batch.labels)
        depth = torch.from_numpy(draws.integers(self.round + 1, size=size))
        return Plan(torch.arange(size), {"erasure": {"depth": depth}})

    def loss(self, net: Augmented, batch: Batch, plan: Plan) -> Loss:
        assert batch.masks is not None
        depth = plan.draws["erasure"]["depth"]
        targets = self.targets(batch, net.num_classes)
        images, targets = erase(batch.images, targets, batch.masks, send(depth, targets.device))
        return Loss(attribute_loss(net.model(images), targets), targets.new_zeros(()))

    def end_epoch(self, net: Augmented, epoch: int) -> None:
        if (epoch + 1) % self.settings.epochs:
            return
        j = epoch // self.settings.epochs
        masks = np.empty_like(self.masks)

        def cut(rows: slice, batch: Batch) -> torch.Tensor:
            return torch.from_numpy(
                with_next_mask(net, batch.images, batch.labels, self.masks[rows], j, self.settings)
            )

        try:
            with torch.no_grad(), self.runtime.autocast():
                for rows, found in self.whole_images.map(cut):
                    masks[rows] = found.numpy()
        finally:
            self.whole_images.loader.close()
        self.masks, self.round = masks, j + 1

    def state_dict(self) -> dict[str, Any]:
        return {"masks": torch.from_numpy(self.masks), "round": self.round}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.masks, self.round = state["masks"].numpy(), state["round"]


class MiningLoader:
    """Workers hold the masks that they started with, so each round gets a new loader."""

    def __init__(self, mining: Mining, make_loader: Callable[[np.ndarray], BatchSource]) -> None:
        self.mining, self.make_loader = mining, make_loader
        self.loader, self.round = make_loader(mining.masks), mining.round

    def batches(self, index_batches: Sequence[np.ndarray], epoch: int) -> Iterator[Batch]:
        if self.round != self.mining.round:
            self.close()
            self.loader, self.round = self.make_loader(self.mining.masks), self.mining.round
        return self.loader.batches(index_batches, epoch)

    def close(self) -> None:
        self.loader.close()
