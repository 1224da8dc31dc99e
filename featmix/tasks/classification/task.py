"""Classification, with cross-entropy on soft targets."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featmix.augment.augmented import Augmented, Plan
from featmix.augment.hooks import find_logits, leaving_no_trace
from featmix.augment.tiles import Column
from featmix.backbones.settings import BackboneSettings
from featmix.console import say
from featmix.data.image_loader import Preprocess, make_loader
from featmix.data.images import ArrayImages
from featmix.data.loader import BatchSource, LabelledBatch
from featmix.data.transforms import ImageView
from featmix.errors import FeatmixError
from featmix.inference.classifier import Classifier
from featmix.inference.eval_sets import EvalSet, split_of
from featmix.registry import BACKBONES
from featmix.settings import is_builtin
from featmix.tasks.classification.benchmarks import NAMED_SETS
from featmix.tasks.classification.eval_sets import AskedSet, read_folder
from featmix.tasks.classification.metrics import (
    classification_metrics,
    predictions_in,
    sample_outputs,
)
from featmix.tasks.classification.perturbed import own_set
from featmix.tasks.classification.predict import decoding_of, predict_files, stored_decoding
from featmix.training.context import RunContext
from featmix.training.task import Metric, StepOutput, Task, register_task

# The weight of each auxiliary head's loss, as is usual for Inception v3.
AUXILIARY_WEIGHT = 0.4
# Without gradients, small images can go in larger batches than in training.
SMALL_IMAGE_SIDE, SMALL_IMAGE_BATCH = 64, 256


@register_task("classification")
class Classification(Task):
    """The default task, to subclass for another loss or head.

    Its batches are `LabelledBatch`es, and its loss is cross-entropy on soft targets.
    """

    metric = Metric("top1_error", "min")
    provides = frozenset({"grid", "labels", "eval_hooks"})
    # A test set may rule out classes, as (C,) bool. An annotation would make this a setting.
    absent_classes = cast(Tensor | None, None)

    def setup(self, context: RunContext) -> None:
        super().setup(context)
        # A method's stage may set masks (N, G, G). The training batches then have `masks`.
        self.train_masks: np.ndarray | None = None
        self._decoding = decoding_of(context.dataset)
        entry = BACKBONES.get(context.config.backbone.name)
        if entry and not entry.is_builtin:
            self._check_logits(entry.name, context.start.model)

    def example_batch(self) -> Tensor:
        height, width = self.context.config.dataset.image_shape
        return torch.zeros(2, 3, height, width, device=self.context.runtime.device)

    def build_loader(
        self, samples: Any, split: str, masks: np.ndarray | None = None
    ) -> BatchSource:
        context = self.context
        if masks is None and split == "train" and samples is context.dataset.train:
            masks = self.train_masks
        return make_loader(
            samples,
            context.config.dataset,
            view=cast(ImageView, split),
            mean=context.mean,
            std=context.std,
            seed=self.data_seed,
            device=context.runtime.device,
            workers=context.runtime.workers,
            masks=masks,
            has_repeats=split == "train" and context.config.train.balanced,
        )

    def eval_batch_size(self) -> int:
        is_small = max(self.context.config.dataset.image_shape) <= SMALL_IMAGE_SIDE
        return max(super().eval_batch_size(), SMALL_IMAGE_BATCH if is_small else 1)

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | {"normalisation": self.context.normalisation()}

    def model_card(self) -> dict[str, Any]:
        decoding = {"decoding": self._decoding._asdict()} if self.samples == "images" else {}
        return super().model_card() | self.context.normalisation() | decoding

    def targets(self, batch: LabelledBatch, num_classes: int) -> Tensor:
        """Return the targets that the augmentations start from."""
        return batch.labels

    def train_step(self, net: Augmented, batch: LabelledBatch, plan: Plan) -> StepOutput:
        out = net.run(batch.images, self.targets(batch, net.num_classes), plan, batch.masks)
        main, *auxiliary = all_logits(out.logits, net.num_classes)
        loss = F.cross_entropy(main, out.targets)
        for logits in auxiliary:
            loss = loss + AUXILIARY_WEIGHT * F.cross_entropy(logits, out.targets)
        return StepOutput(loss, out.mixed.sum())

    def class_logits(self, net: Augmented, images: Tensor) -> Tensor:
        """Return the logits that are scored, predicted from and exported.

        The result is (B, C). Test-time augmentation belongs here, because `predict`, `load_run` and
        `export` refuse a task whose own `build_loader` or `eval_step` tests in another way.

        Args:
            net: The network, in evaluation mode.
            images: Normalised images (B, 3, H, W).
        """
        return all_logits(net(images), net.num_classes)[0]

    def eval_step(self, net: Augmented, batch: LabelledBatch) -> Tensor:
        logits = self.class_logits(net, batch.images)
        return sample_outputs(logits, batch.labels, self.absent_classes)

    def compute_metrics(self, outputs: list[Tensor]) -> dict[str, float]:
        return classification_metrics(outputs, len(self.context.dataset.classes))

    def eval_set(self, asked: str, overrides: Mapping[str, Any]) -> EvalSet:
        if split_of(asked):
            return own_set(self, asked)
        parsed = AskedSet.parse(asked, NAMED_SETS, self, overrides)
        try:
            eval_set = NAMED_SETS.get(parsed.name, read_folder)(parsed)
        except OSError as error:
            raise FeatmixError(
                f"Cannot read {error.filename or asked}: {error.strerror}."
            ) from error
        if (absent := eval_set.absent_classes) is not None:
            eval_set.task = task = copy.copy(self)
            task.absent_classes = torch.from_numpy(absent).to(self.context.runtime.device)
        return eval_set

    def picture(self, image: Tensor) -> np.ndarray:
        """Turn one input of the network into RGB pixels (H, W, 3), from 0 to 1."""
        values = image.permute(1, 2, 0).float().cpu().numpy()
        return (values * self.context.std + self.context.mean).clip(0, 1)

    def plot_batch(self, path: Path, net: Augmented, batch: LabelledBatch) -> None:
        from featmix.tasks.classification.plots import MixingPlot  # matplotlib is slow to import

        plot = MixingPlot(net, self.context.dataset.classes, self.picture)
        plot.draw(path, batch, self.targets(batch, net.num_classes))

    def mixes_column(self, net: Augmented, batch: LabelledBatch, is_trained: bool) -> Column:
        from featmix.tasks.classification.plots import MixingPlot

        if "grid" not in self.provides:
            return super().mixes_column(net, batch, is_trained)
        plot = MixingPlot(net, self.context.dataset.classes, self.picture)
        return plot.column(batch, self.targets(batch, net.num_classes), is_trained)

    def maps_column(self, net: Augmented, batch: LabelledBatch) -> Column:
        from featmix.tasks.classification.plots import maps_column

        # A plugin's logits may come from flipped or cropped views, whose maps lie elsewhere.
        if "grid" not in self.provides or not is_builtin(type(self).class_logits):
            return super().maps_column(net, batch)
        predict, classes = partial(self.class_logits, net), self.context.dataset.classes
        return maps_column(net.model, predict, batch, classes, self.picture)

    def load_model_card(self, card: dict[str, Any]) -> None:
        self._decoding = stored_decoding(card, self.context.config.dataset)

    def predict(
        self, net: Augmented, paths: list[Path], top: int = 1
    ) -> Iterable[Mapping[str, Any] | FeatmixError]:
        if self.samples != "images":
            return super().predict(net, paths)
        model, device = self.inference_model(net, ""), self.context.runtime.device
        say(f"Images are read {self._decoding}.")
        return predict_files(model, paths, self.eval_batch_size(), device, top)

    def inference_model(self, net: Augmented, description: str) -> Classifier:
        if self.samples != "images":
            raise self._lacks("featmix.load_run")
        context = self.context
        if not (is_builtin(type(self).build_loader) and is_builtin(type(self).eval_step)):
            self._check_test_hooks(net)
        preprocess = Preprocess(context.config.dataset, self._decoding, context.mean, context.std)
        classes = context.dataset.classes
        return Classifier(net, self.class_logits, preprocess, classes, description)

    def plain_backbone(self, model: nn.Module) -> tuple[BackboneSettings, dict[str, Tensor]]:
        if self.samples != "images":
            return super().plain_backbone(model)
        if model.state_dict().keys() != self.context.start.model.state_dict().keys():
            raise FeatmixError(
                f"The model of task={self.context.config.task.name} is more than its backbone, so "
                "it cannot be exported. featmix.load_run takes the run's folder."
            )
        return self.context.config.backbone, model.state_dict()

    @torch.no_grad()
    def _check_test_hooks(self, net: Augmented) -> None:
        """Refuse a subclass that tests with more than featmix's test crop and `class_logits`."""
        pixels = np.random.default_rng(0).integers(256, size=(2, 96, 128, 3), dtype=np.uint8)
        images = ArrayImages(pixels, np.arange(2))

        def tested(kind: type[Classification]) -> tuple[Any, list[Tensor]]:
            inputs: list[Tensor] = []
            loader = kind.build_loader(self, images, "test")
            with (
                closing(loader),
                net.model.register_forward_pre_hook(lambda _, x: inputs.append(x[0])),
            ):
                (batch,) = loader.batches([np.arange(2)], 0)
                return kind.eval_step(self, net, batch), inputs

        expected, plain_inputs = tested(Classification)
        try:
            outputs, inputs = tested(type(self))
            # Outputs of another form cannot be compared, but the network's inputs can.
            if predictions_in([outputs], images):
                torch.testing.assert_close(outputs[:, :6], expected[:, :6])
            else:
                torch.testing.assert_close(inputs, plain_inputs)
        except Exception as error:  # A plugin's loader may take only its own samples.
            raise FeatmixError(
                f"The build_loader and eval_step of task={self.context.config.task.name} test "
                "otherwise than new images are classified, so its predictions would not match its "
                "scores. Move the difference into class_logits, which both use."
            ) from error

    def _check_logits(self, name: str, backbone: nn.Module) -> None:
        """Too many logits would train, and give a wrong loss without a word."""
        with leaving_no_trace(backbone):
            out = backbone(self.example_batch().cpu())
        count = len(self.context.dataset.classes)
        if not any(len(logits) == 2 for logits in find_logits(out, count)):
            shown = tuple(out.shape) if isinstance(out, Tensor) else type(out).__name__
            raise FeatmixError(
                f"For 2 samples, backbone={name} gives {shown}, not logits (2, {count})."
            )


def all_logits(output: Any, num_classes: int) -> list[Tensor]:
    """Return the main logits, then those of any auxiliary heads, in at least float32."""
    found = [output] if isinstance(output, Tensor) else find_logits(output, num_classes)
    if not found:
        raise FeatmixError(
            f"The network returns a {type(output).__name__} without logits (B, {num_classes})."
        )
    return [at_least_float32(logits) for logits in found]


def at_least_float32(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
