"""AutoMix (Liu, Li, Wu, Liu, Chen, Wu and Li, 2022, arXiv:2103.13027)."""

import copy
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from featmix.augment.batch import Batch, blend, full_precision
from featmix.augment.boxes import image_sides
from featmix.augment.hooks import leaving_no_trace, main_logits
from featmix.augment.layers import Layer, describe_layers, layer_names
from featmix.augment.method import (
    MIXING_PROBABILITY,
    Augmentation,
    Context,
    Draw,
    Phase,
    bernoulli,
    register_method,
)
from featmix.errors import FeatmixError
from featmix.settings import setting

# A mask cannot give one image less than this fraction, so such a batch gets plain Mixup.
MIN_LEARNED_SHARE = 0.08
# The mask's mean may differ from the label's weight by this much at no cost.
MASK_MARGIN = 0.1
# The teacher's momentum stays as it is for this fraction of the run.
CONSTANT_MOMENTUM_UNTIL = 0.1
# The side of the blank images that show how many channels the layer has.
PROBE_SIDE = 64


@register_method("automix")
class AutoMix(Augmentation):
    """Mix by masks that a small network, the mixer, learns during training.

    The mixer reads the feature maps of a teacher, which is a moving average of the network. Labels
    weigh λ and 1 − λ, whatever the mask's area is. The network's own classifier learns from the
    mixed batch, and a second one from the clean batch. The mixer learns from a second mix: the
    teacher should recognise both of its classes.

    Liu, Li, Wu, Liu, Chen, Wu and Li, "AutoMix: Unveiling the Power of Mixup for Stronger
    Classifiers", arXiv:2103.13027.
    """

    phase, order = Phase.SALIENCY, 40
    # The teacher and the clean pass would lack what these add to the network.
    excludes = ("attribute_mix", "moments", "samix", "selfnorm", "shakedrop")
    # The clean pass moves BatchNorm's statistics, so it must be skipped when the method is off.
    capturable = False
    reads_network = True

    alpha: float = setting(2.0, "A sample's own weight λ is drawn from Beta(α, α).", above=0)
    p: float = setting(1.0, MIXING_PROBABILITY, minimum=0, maximum=1)
    layer: str | None = setting(
        None, "The layer that the mixer reads. Default: the last stage but one."
    )
    lr: float | None = setting(
        None, "The mixer's peak learning rate. Default: `optim.new_lr`.", above=0
    )
    momentum: float = setting(0.999, "The teacher's first momentum.", minimum=0, maximum=1)
    final_momentum: float = setting(0.999999, "The teacher's last momentum.", minimum=0, maximum=1)
    mask_loss: float = setting(0.1, "Weight of the loss that ties a mask's area to λ.", minimum=0)
    mask_loss_decay: bool = setting(True, "Lower `mask_loss` to 0 along a cosine.")
    sees_lam: bool = setting(True, "Give λ to the mixer.")

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        image_sides(shape, self.key)
        on, lams = bernoulli(rng, self.p), torch.from_numpy(rng.beta(self.alpha, self.alpha, 2))
        return {"on": on, "lams": lams, "second_perm": torch.from_numpy(rng.permutation(shape[0]))}

    def create_weights(self, model: nn.Module) -> nn.Module:
        teacher = copy.deepcopy(model).requires_grad_(False)
        channels = _count_channels(teacher, self._layer(teacher))
        clean_head = copy.deepcopy(model.get_submodule(_classifier_path(model, self.key)))
        like = next(model.parameters())
        mixer = self.create_mixer(channels).to(like.device, like.dtype)
        for module in mixer.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.normal_(module.weight, std=0.01)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
        # The teacher stays in training mode, and so normalises by each batch's own statistics.
        parts = {"teacher": teacher.train(), "clean_head": clean_head, "mixer": mixer}
        weights = nn.ModuleDict(parts).train()
        weights.register_buffer("mask_loss", like.new_tensor(self.mask_loss))
        return weights

    def create_mixer(self, channels: int) -> nn.Module:
        """A module from (features, the partner's features, λ, (H, W)) to the partner's mask."""
        return Mixer(channels, self.sees_lam)

    def check_model(self, model: nn.Module, images: Tensor, context: Context) -> None:
        path = _classifier_path(model, self.key)
        with leaving_no_trace(model):
            logits = main_logits(model(images), context.predict(images).shape[1])
            own = _features(model, Layer(path, path, self.key), images)
        if own is None or own.numel() != logits.numel() or not own.flatten(1).allclose(logits):
            raise FeatmixError(
                f"{self.key} copies the classifier, and needs a network whose logits come from one "
                f"layer. Those of {type(model).__name__} are not the output of {path}."
            )

    def param_groups(self, weights: Any) -> list[dict[str, Any]]:
        return [] if self.lr is None else [{"params": weights.mixer.parameters(), "lr": self.lr}]

    def apply(self, batch: Batch, context: Context) -> Batch:
        if not context.draw["on"]:
            return batch
        x, teacher, lam = batch.images, context.weights.teacher, context.draw["lams"][0]
        with torch.no_grad():
            features = _features(teacher, self._layer(teacher), x)
            share = 1 - lam
            if min(lam, share) > MIN_LEARNED_SHARE:
                share = _mask(context.weights.mixer, features, context.perm, lam, x)
        context.saved.update(clean=batch, features=features)
        mixed = batch.with_images(blend(x, x[context.perm], share))
        return mixed.with_partners(context.perm, 1 - lam)

    def losses(self, batch: Batch, context: Context) -> dict[str, Tensor]:
        if not context.draw["on"]:
            return {}
        weights, clean = context.weights, context.saved["clean"]
        x, perm, lam = clean.images, context.draw["second_perm"], context.draw["lams"][1]
        prefix = _classifier_path(context.model, self.key)
        with_clean_head = dict(weights.clean_head.named_parameters(prefix))
        clean_output = functional_call(context.model, with_clean_head, (x,))
        mask = _mask(weights.mixer, context.saved["features"], perm, lam, x)
        teacher_output = weights.teacher(blend(x, x[perm], mask))
        return {
            "clean_loss": _cross_entropy(clean_output, clean.targets),
            "mixer_loss": _cross_entropy(
                teacher_output, clean.with_partners(perm, 1 - lam).targets
            ),
            "mask_loss": weights.mask_loss * self.mask_penalty(mask, lam.to(mask.dtype)),
        }

    def mask_penalty(self, mask: Tensor, lam: Tensor) -> Tensor:
        return ((mask.mean() - (1 - lam)).abs() - MASK_MARGIN).relu()

    def after_step(self, weights: Any, model: nn.Module, progress: float) -> None:
        cosine = (1 + math.cos(math.pi * progress)) / 2
        momentum = self.momentum
        if progress >= CONSTANT_MOMENTUM_UNTIL:
            momentum = self.final_momentum + (self.momentum - self.final_momentum) * cosine
        teacher, student = list(weights.teacher.parameters()), list(model.parameters())
        torch._foreach_lerp_(teacher, student, 1 - momentum)  # type: ignore[arg-type]
        if self.mask_loss_decay:
            weights.mask_loss.fill_(self.mask_loss * cosine)

    def _layer(self, model: nn.Module) -> Layer:
        stages = [name for name in layer_names(model) if re.fullmatch(r"stage\d+", name)]
        stages.sort(key=lambda name: int(name.removeprefix("stage")))
        if self.layer is None and not stages:
            raise FeatmixError(
                f"featmix does not know this model's stages. Set {self.path('layer')}.\n"
                f"{describe_layers(model)}"
            )
        return self.find_layer(model, self.layer or stages[-2:][0])


class Mixer(nn.Module):
    """Each position attends to the partner's positions, and takes one value from them."""

    def __init__(self, channels: int, sees_lam: bool) -> None:
        super().__init__()
        self.sees_lam, inputs = sees_lam, channels + 1 if sees_lam else channels
        self.key = nn.Conv2d(inputs, max(1, channels // 2), 1)
        self.value = nn.Conv2d(inputs, 1, 1)

    def forward(self, own: Tensor, partner: Tensor, lam: Tensor, size: Sequence[int]) -> Tensor:
        if self.sees_lam:
            own = torch.cat([own, lam.expand_as(own[:, :1])], dim=1)
            partner = torch.cat([partner, (1 - lam).expand_as(partner[:, :1])], dim=1)
        values = attend(self.key(own), self.key(partner), self.value(partner))
        return F.interpolate(values, size).sigmoid()


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """softmax(QKᵀ / √d) · V over the positions of maps (B, d, h, w). The result is (B, 1, h, w)."""
    scores = queries.flatten(2).mT / math.sqrt(keys.shape[1]) @ keys.flatten(2)
    return (scores.softmax(2) @ values.flatten(2).mT).view_as(values)


def _mask(mixer: nn.Module, features: Tensor, perm: Tensor, lam: Tensor, images: Tensor) -> Tensor:
    """The partner's fraction (B, 1, H, W) of each pixel. In half precision the mixer overflows."""
    features = features.to(next(mixer.parameters()).dtype)
    with full_precision(features):
        return mixer(features, features[perm], lam.to(features.dtype), images.shape[2:])


class _LayerReached(Exception):
    pass


def _features(model: nn.Module, layer: Layer, images: Tensor) -> Any:
    """The layer's output, or None if it is not called. The rest of the model does not run."""
    outputs = []

    def stop(module: nn.Module, inputs: Any, output: Any) -> None:
        outputs.append(output)
        raise _LayerReached

    with model.get_submodule(layer.path).register_forward_hook(stop), suppress(_LayerReached):
        model(images)
    return next(iter(outputs), None)


def _count_channels(model: nn.Module, layer: Layer) -> int:
    """Blank images of two sizes show whether the layer gives maps (B, C, h, w), and their C."""
    first = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    if first is not None:
        # A network for one size of image, such as a transformer, fails on these in its own way.
        with suppress(Exception), leaving_no_trace(model):
            small, large = (
                _features(model, layer, first.weight.new_zeros(2, first.in_channels, side, side))
                for side in (PROBE_SIDE, 2 * PROBE_SIDE)
            )
            if small.ndim == 4 and small.shape[1] == large.shape[1]:
                return small.shape[1]
    raise layer.error(
        "the mixer needs feature maps (C, H, W), and this layer gives none. Use a convolutional "
        "backbone, and a layer before its pooling."
    )


def _classifier_path(model: Any, key: str) -> str:
    heads = [module for module in model.modules() if isinstance(module, nn.Linear)][-1:]
    heads = [model.get_classifier()] if hasattr(model, "get_classifier") else heads
    paths = [path for path, module in model.named_modules() if module in heads]
    if not paths:
        raise FeatmixError(f"{key} copies the classifier, and {type(model).__name__} has none.")
    return paths[0]


def _cross_entropy(output: Any, targets: Tensor) -> Tensor:
    return F.cross_entropy(main_logits(output, targets.shape[1]).to(targets.dtype), targets)
