"""Object detection: Faster R-CNN's losses, VOC's mAP, and plots of boxes."""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from featmix.augment.augmented import Augmented, Plan
from featmix.augment.layers import layer_names
from featmix.augment.method import Augmentation, Phase
from featmix.augment.tiles import save_figure
from featmix.backbones.freeze import freeze_through
from featmix.data.loader import BatchSource, ThreadLoader, to_device
from featmix.data.settings import PIXEL_KEYS
from featmix.errors import FeatmixError
from featmix.rng import generator
from featmix.tasks.detection.average_precision import Detections, Objects, average_precisions, match
from featmix.tasks.detection.faster_rcnn import DetectorSettings, FasterRCNN, Overflow
from featmix.tasks.detection.voc import Boxes, VocSettings
from featmix.training.context import RunContext
from featmix.training.task import Metric, StepOutput, Task, register_task

# The long side may be this many times the short side, as with the usual 800 and 1,333 pixels.
LONG_SIDE = 5 / 3
# The feature pyramid halves its maps five times.
SIDE_MULTIPLE = 32

EXAMPLE_SIDE = 64
PLOTTED_IMAGES, LEAST_PLOTTED_SCORE = 8, 0.5
COLUMNS, INCHES = 4, 3.2


class BoxBatch(NamedTuple):
    images: Tensor  # (B, 3, H, W), padded to one size
    objects: list[Objects]


Sample = tuple[np.ndarray, Boxes]
# A batch has an entry for each image, which is None if the network has overflowed.
Matches = list[dict[str, Tensor] | None]


@register_task("detection")
class Detection(Task):
    metric = Metric("map07", "max")
    samples = "boxes"
    provides = frozenset({"grid"})
    static_shapes = False
    sections = {"detector": DetectorSettings, "dataset": VocSettings}
    dataset_keys = (*PIXEL_KEYS, "smallest_scale", "train_split", "test_split")
    eval_keys = ("dataset.test_split", "detector.min_score")

    def why_unsuitable(self, method: Augmentation) -> str:
        if method.acts_in_eval:
            return "it changes the network at test time too, so the starting weights no longer fit."
        reason = "it changes an image's one class label, and a detector learns from boxes"
        if method.phase == Phase.ERASE:
            reason = "it can hide an object whose box is still a target"
        elif method.phase <= Phase.MIX:
            reason = "it covers objects with another image, and brings no boxes along"
        start = f"pretraining.aug={method.method_name()}"
        if method.stage_revisions:
            start = "backbone.weights=RUN"
        return f"{reason}. To start from a backbone that was trained with it, use {start}."

    def setup(self, context: RunContext) -> None:
        super().setup(context)
        self.detector = context.config.section(DetectorSettings)
        for name, images in context.dataset.splits().items():
            if len(images) and all(boxes.difficult.all() for boxes in images.boxes):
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
        context, device = self.context, self.context.runtime.device
        settings = context.config.section(VocSettings)
        mean, std = (255 * torch.tensor(x, device=device) for x in (context.mean, context.std))

        def make(index: int, epoch: int) -> Sample:
            draws = generator(self.data_seed, "crop", epoch, index) if split == "train" else None
            return _resized(samples.load(index), samples.boxes[index], settings, draws)

        def collate(resized: list[Sample], indices: np.ndarray, epoch: int) -> BoxBatch:
            return _padded_batch(resized, mean, std)

        return ThreadLoader(make, collate, context.runtime.workers)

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
        """All are in per cent."""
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
            listed = zip(*(x.tolist() for x in objects[:3]), strict=True)
            boxes = [
                DrawnBox(box, n, self.context.dataset.classes[n], hard) for box, n, hard in listed
            ]
            scenes.append((self._pixels(image, objects), boxes))
        draw_boxes(path, "Training samples with their boxes. Difficult ones are dashed.", scenes)

    def plot_results(self, folder: Path, net: Augmented) -> None:
        test, scenes = self.context.dataset.test, []
        chosen = generator(0, "picture").permutation(len(test))[:PLOTTED_IMAGES, None]
        with (
            closing(self.build_loader(test, "test")) as loader,
            torch.no_grad(),
            self.context.runtime.autocast(),
        ):
            for batch in loader.batches(list(chosen), 0):
                (found,), (objects,) = detect(net.eval(), batch), batch.objects
                truth = zip(objects.boxes.tolist(), objects.classes.tolist(), strict=True)
                boxes = [DrawnBox(box, label, "", dashed=True) for box, label in truth]
                for box, label, score in zip(*(x.tolist() for x in found or ()), strict=True):
                    if score >= LEAST_PLOTTED_SCORE:
                        boxes.append(
                            DrawnBox(
                                box, label, f"{self.context.dataset.classes[label]} {score:.2f}"
                            )
                        )
                scenes.append((self._pixels(batch.images[0], objects), boxes))
        title = f"Detections with a score from {LEAST_PLOTTED_SCORE}. The true boxes are dashed."
        draw_boxes(folder / "detections.png", title, scenes)

    def _pixels(self, image: Tensor, objects: Objects) -> np.ndarray:
        height, width = objects.size
        normalised = image[:, :height, :width].permute(1, 2, 0).cpu().numpy()
        return (normalised * self.context.std + self.context.mean).clip(0, 1)


def _resized(
    image: Image.Image, boxes: Boxes, settings: VocSettings, draws: np.random.Generator | None
) -> Sample:
    """With `draws`, which is for training, the scale and the flip are random."""
    short, flip = float(settings.image_size), False
    if draws is not None:
        short *= draws.uniform(settings.smallest_scale, 1)
        flip = settings.flip and draws.random() < 0.5
    scale = min(short / min(image.size), LONG_SIDE * settings.image_size / max(image.size))
    width, height = (max(1, round(side * scale)) for side in image.size)
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    if flip:
        left, top, right, bottom = boxes.corners.T
        boxes = boxes._replace(corners=np.column_stack([1 - right, top, 1 - left, bottom]))
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.array(image), boxes


def _padded_batch(samples: list[Sample], mean: Tensor, std: Tensor) -> BoxBatch:
    largest = np.max([pixels.shape[:2] for pixels, _ in samples], axis=0)
    padded = [math.ceil(side / SIDE_MULTIPLE) * SIDE_MULTIPLE for side in largest]
    images, objects = torch.zeros(len(samples), *padded, 3, device=mean.device), []
    for image, (pixels, boxes) in zip(images, samples, strict=True):
        height, width, _ = pixels.shape
        corners = (boxes.corners * (width, height, width, height)).astype(np.float32)
        raw, *targets = to_device(mean.device, pixels, corners, boxes.classes, boxes.difficult)
        image[:height, :width] = (raw - mean) / std
        objects.append(Objects._make([*targets, (height, width)]))
    return BoxBatch(images.permute(0, 3, 1, 2), objects)


def detect(net: Augmented, batch: BoxBatch) -> Sequence[Detections | None]:
    assert isinstance(net.model, FasterRCNN)
    try:
        sizes = [objects.size for objects in batch.objects]
        return net.model.detect(batch.images, net(batch.images), sizes)
    except Overflow:
        return [None] * len(batch.objects)


class DrawnBox(NamedTuple):
    corners: Sequence[float]  # left, top, right, bottom, in pixels
    label: int  # decides the colour
    text: str
    dashed: bool = False


def draw_boxes(
    path: Path, title: str, scenes: Sequence[tuple[np.ndarray, Sequence[DrawnBox]]]
) -> None:
    """Each scene's pixels are (H, W, 3) in [0, 1]."""
    from matplotlib import colormaps  # matplotlib is slow to import.
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

    rows = math.ceil(len(scenes) / COLUMNS)
    figure = Figure(figsize=(COLUMNS * INCHES, rows * INCHES + 0.4), layout="constrained")
    figure.suptitle(title, fontsize=11, parse_math=False)
    grid = figure.subplots(rows, COLUMNS, squeeze=False).ravel()
    for axes in grid:
        axes.set_axis_off()
    for axes, (pixels, boxes) in zip(grid, scenes, strict=False):
        axes.imshow(pixels, extent=(0, pixels.shape[1], pixels.shape[0], 0))
        for (left, top, right, bottom), label, text, dashed in boxes:
            colour, line = colormaps["tab20"](label % 20), "--" if dashed else "-"
            outline = Rectangle((left, top), right - left, bottom - top, fill=False, clip_on=False)
            outline.set(edgecolor=colour, linewidth=1.8, linestyle=line)
            axes.add_patch(outline)
            if text:
                plate = {"facecolor": colour, "linewidth": 0, "pad": 1}
                axes.text(left, top, text, va="top", fontsize=8, bbox=plate, parse_math=False)
    save_figure(path, figure)
