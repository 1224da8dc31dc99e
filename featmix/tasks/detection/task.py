"""Faster R-CNN's losses, and VOC's mAP."""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from featmix import rng
from featmix.augment.augmented import Augmented, Plan
from featmix.augment.layers import layer_names
from featmix.backbones.freeze import freeze_through
from featmix.data.batch import BatchSource
from featmix.errors import FeatmixError
from featmix.tasks.detection import DetectionSettings, DetectorSettings, VocSettings
from featmix.tasks.detection.average_precision import Detections, average_precisions, match
from featmix.tasks.detection.batch import BoxBatch, Objects
from featmix.tasks.detection.faster_rcnn import FasterRCNN, Overflow
from featmix.tasks.detection.loader import BoxLoader
from featmix.tasks.detection.plots import Box, draw_boxes
from featmix.training.context import RunContext
from featmix.training.task import Metric, StepOutput, Task

EXAMPLE_SIDE = 64
PLOTTED_IMAGES, LEAST_PLOTTED_SCORE = 8, 0.5
# One for each image of a batch; None where the network has overflowed.
Matches = list[dict[str, Tensor] | None]


class Detection(DetectionSettings, Task):
    metric = Metric("map07", "max")

    def setup(self, context: RunContext) -> None:
        super().setup(context)
        self.detector = context.config.section(DetectorSettings)
        for name, images in context.dataset.splits().items():
            if len(images) and all(each.difficult.all() for each in images.boxes):
                raise FeatmixError(
                    f"The {name} images hold no object that is not marked difficult. Use more."
                )

    def build_model(self) -> nn.Module:
        self.context.seed_weights("detector")
        return FasterRCNN(self.context.backbone(), len(self.context.dataset.classes), self.detector)

    def example_batch(self) -> Tensor:
        return torch.zeros(2, 3, EXAMPLE_SIDE, EXAMPLE_SIDE, device=self.context.runtime.device)

    def freeze(self, model: nn.Module) -> list[nn.Module]:
        if not (self.detector.freeze and self.context.has_starting_weights):
            return []
        if first_stage := layer_names(model).get("stage1"):
            freeze_through(model, model.get_submodule(first_stage), self.example_batch())
        norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
        return [norm.requires_grad_(False) for norm in norms]

    def build_loader(self, samples: Any, split: str) -> BatchSource:
        context = self.context
        return BoxLoader(
            samples,
            context.config.section(VocSettings),
            view=split,
            mean=context.mean,
            std=context.std,
            seed=self.data_seed,
            device=context.runtime.device,
            workers=context.runtime.workers,
        )

    def eval_batch_size(self) -> int:
        """The padding that a larger neighbour brings would change an image's detections."""
        return 1

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | {"normalisation": self.context.normalisation()}

    def model_card(self) -> dict[str, Any]:
        return super().model_card() | self.context.normalisation()

    def train_step(self, net: Augmented, batch: BoxBatch, plan: Plan) -> StepOutput:
        assert isinstance(net.model, FasterRCNN)
        with net.augment(batch.images, None, plan) as mixed:
            pyramid = net.model(mixed.images)
        return StepOutput(net.model.losses(batch.images, pyramid, batch.objects), mixed.mixed.sum())

    def eval_step(self, net: Augmented, batch: BoxBatch) -> Matches:
        pairs = zip(detect(net, batch), batch.objects, strict=True)
        return [None if found is None else match(found, objects) for found, objects in pairs]

    def compute_metrics(self, outputs: list[Matches]) -> dict[str, float]:
        """In per cent."""
        images = [image for batch in outputs for image in batch if image is not None]
        if len(images) < sum(map(len, outputs)):
            return {self.metric.name: math.nan}
        by_class, classes = average_precisions(images), self.context.dataset.classes
        return {
            "map07": 100 * fmean(eleven for eleven, _ in by_class.values()),
            "map": 100 * fmean(every for _, every in by_class.values()),
            **{f"ap07_{classes[label]}": 100 * ap[0] for label, ap in by_class.items()},
        }

    def plot_batch(self, path: Path, net: Augmented, batch: BoxBatch) -> None:
        scenes = []
        for image, objects in zip(batch.images, batch.objects, strict=True):
            listed = zip(*(each.tolist() for each in objects[:3]), strict=True)
            boxes = [Box(box, n, self.context.dataset.classes[n], hard) for box, n, hard in listed]
            scenes.append((self._pixels(image, objects), boxes))
        draw_boxes(path, "Training samples with their boxes. Difficult ones are dashed.", scenes)

    def plot_results(self, folder: Path, net: Augmented) -> None:
        test, scenes = self.context.dataset.test, []
        chosen = rng.generator(0, "picture").permutation(len(test))[:PLOTTED_IMAGES, None]
        with (
            closing(self.build_loader(test, "test")) as loader,
            torch.no_grad(),
            self.context.runtime.autocast(),
        ):
            for batch in loader.batches(list(chosen), 0):
                (found,), (objects,) = detect(net.eval(), batch), batch.objects
                truth = zip(objects.boxes.tolist(), objects.classes.tolist(), strict=True)
                boxes = [Box(box, label, "", dashed=True) for box, label in truth]
                for box, label, score in zip(*(each.tolist() for each in found or ()), strict=True):
                    if score >= LEAST_PLOTTED_SCORE:
                        boxes.append(
                            Box(box, label, f"{self.context.dataset.classes[label]} {score:.2f}")
                        )
                scenes.append((self._pixels(batch.images[0], objects), boxes))
        title = f"Detections with a score from {LEAST_PLOTTED_SCORE}. The true boxes are dashed."
        draw_boxes(folder / "detections.png", title, scenes)

    def _pixels(self, image: Tensor, objects: Objects) -> np.ndarray:
        height, width = objects.size
        normalised = image[:, :height, :width].permute(1, 2, 0).cpu().numpy()
        return (normalised * self.context.std + self.context.mean).clip(0, 1)


def detect(net: Augmented, batch: BoxBatch) -> Sequence[Detections | None]:
    assert isinstance(net.model, FasterRCNN)
    try:
        sizes = [each.size for each in batch.objects]
        return net.model.detect(batch.images, net(batch.images), sizes)
    except Overflow:
        return [None] * len(batch.objects)
