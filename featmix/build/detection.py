"""What differs when a run detects objects."""

from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from featmix import rng
from featmix.augment.layers import layer_names
from featmix.backbones.freeze import freeze_through
from featmix.pipeline.jobs import RunContext
from featmix.data.batch import Batch, BatchSource, Objects
from featmix.tasks.detection.loader import BoxLoader
from featmix.tasks.detection.samples import BoxedImages
from featmix.data.samples import SampleSet
from featmix.data.transforms import View
from featmix.tasks.detection.faster_rcnn import FasterRCNN
from featmix.tasks.detection.task import Detection, detect
from featmix.errors import FeatmixError
from featmix.tasks.detection.plots import Box, draw_boxes
from featmix.training.trainer import Trainer
from featmix.training.task import Task

BLANK_SIDE = 64
PICTURED_IMAGES, LEAST_PICTURED_SCORE = 8, 0.5


class DetectionMaterials(RunContext):
    def model(self) -> tuple[nn.Module, set[str]]:
        backbone, new = super().model()
        torch.default_generator.manual_seed(rng.seed_for(self.config.seed, "detector"))
        model = FasterRCNN(backbone, len(self.dataset.classes), self.config.detector)
        loaded = {f"backbone.{name}" for name, _ in backbone.named_parameters() if name not in new}
        return model, {name for name, _ in model.named_parameters()} - loaded

    def task(self) -> Task:
        for name, images in self.dataset.splits().items():
            if all(each.difficult.all() for each in images.boxes):
                raise FeatmixError(
                    f"The {name} images hold no object that is not marked difficult. Use more."
                )
        return Detection(self.dataset.classes)

    def freeze(self, model: nn.Module) -> list[nn.Module]:
        if not self.config.detector.freeze or self.start.fingerprint is None:
            return []
        if first_stage := layer_names(model).get("stage1"):
            freeze_through(model, model.get_submodule(first_stage), self.blank_inputs())
        norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
        return [norm.requires_grad_(False) for norm in norms]

    def loader(
        self, samples: SampleSet, view: View, masks: np.ndarray | None = None
    ) -> BatchSource:
        assert isinstance(samples, BoxedImages)
        return BoxLoader(
            samples,
            self.config.dataset,
            view=view,
            mean=self.mean,
            std=self.std,
            seed=self.config.seed,
            device=self.runtime.device,
            workers=self.runtime.workers,
        )

    def test_batch_size(self) -> int:
        """The padding that a larger neighbour brings would change an image's detections."""
        return 1

    def blank_inputs(self) -> Tensor:
        return torch.zeros(2, 3, BLANK_SIDE, BLANK_SIDE, device=self.runtime.device)

    def draw_batch(self, path: Path, trainer: Trainer, batch: Batch) -> None:
        scenes = []
        for image, objects in zip(batch.images, batch.objects or (), strict=True):
            listed = zip(*(each.tolist() for each in objects[:3]), strict=True)
            boxes = [Box(box, n, self.dataset.classes[n], hard) for box, n, hard in listed]
            scenes.append((self._pixels(image, objects), boxes))
        draw_boxes(path, "Training samples with their boxes. Difficult ones are dashed.", scenes)

    def draw_results(self, folder: Path, trainer: Trainer) -> None:
        test, scenes = self.dataset.test, []
        chosen = rng.generator(0, "picture").permutation(len(test))[:PICTURED_IMAGES, None]
        with closing(self.loader(test, "test")) as loader, torch.no_grad(), self.runtime.autocast():
            for batch in loader.batches(list(chosen), 0):
                assert batch.objects is not None
                (found,), (objects,) = detect(trainer.net.eval(), batch), batch.objects
                truth = zip(objects.boxes.tolist(), objects.classes.tolist(), strict=True)
                boxes = [Box(box, label, "", dashed=True) for box, label in truth]
                for box, label, score in zip(*(each.tolist() for each in found or ()), strict=True):
                    if score >= LEAST_PICTURED_SCORE:
                        boxes.append(Box(box, label, f"{self.dataset.classes[label]} {score:.2f}"))
                scenes.append((self._pixels(batch.images[0], objects), boxes))
        title = f"Detections with a score from {LEAST_PICTURED_SCORE}. The true boxes are dashed."
        draw_boxes(folder / "detections.png", title, scenes)

    def _pixels(self, image: Tensor, objects: Objects) -> np.ndarray:
        height, width = objects.size
        normalised = image[:, :height, :width].permute(1, 2, 0).cpu().numpy()
        return (normalised * self.std + self.mean).clip(0, 1)
