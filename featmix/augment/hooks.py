"""Run a model with some layers' outputs replaced. The hooks live for that one pass only."""

import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from featmix import rng
from featmix.augment.channels import ChannelTracer
from featmix.augment.layers import Layer, describe_layers
from featmix.errors import FeatmixError

# A layer, and the function from its output (B, C, ...) to the replacement.
Edit = tuple[Layer, Callable[[Tensor], Tensor]]
_FindAxis = Callable[[Layer, Tensor], int]


class Hooks:
    """Within `attached`, the edits replace their layers' outputs."""

    def __init__(self, model: nn.Module, edits: Sequence[Edit], passes: int | None = 1) -> None:
        """A layer may run up to `passes` times; None is no limit."""
        self.model, self.passes = model, passes
        self.edits = [
            (replace(layer, path=path), edit)
            for layer, edit in edits
            for path in (layer.path, *layer.twins)
        ]
        self.calls = [0] * len(self.edits)
        self.is_paused = False

    @contextmanager
    def attached(
        self, batch_size: int, find_axis: _FindAxis, tracer: ChannelTracer | None = None
    ) -> Iterator[None]:
        def hook(index: int, module: nn.Module, inputs: Any, output: Any) -> Tensor | None:
            if self.is_paused:
                return None
            layer, edit = self.edits[index]
            try:
                if self.calls[index] == self.passes:
                    often = "twice in one pass" if self.passes == 1 else f"over {self.passes} times"
                    raise FeatmixError(
                        f"it runs {often}. Name a module that runs once, or raise `passes`."
                    )
                self.calls[index] += 1
                _check_output(output, batch_size)
                axis = find_axis(layer, output)
                edited = edit(output.movedim(axis, 1)).movedim(1, axis)
            except FeatmixError as error:
                choices = f"\n{describe_layers(self.model)}" if layer.option else ""
                raise layer.error(f"{error}{choices}") from None
            if tracer is not None:
                tracer.follow(output, edited)
            return edited

        with ExitStack() as stack:
            for index, (layer, _) in enumerate(self.edits):
                _refuse_compiled(self.model, layer)
                module = self.model.get_submodule(layer.path)
                stack.enter_context(module.register_forward_hook(partial(hook, index)))
            yield
        for (layer, _), calls in zip(self.edits, self.calls, strict=True):
            if not calls:
                raise layer.error(
                    f"it never runs in a forward pass.\n{describe_layers(self.model)}"
                )

    def require_all_passes(self) -> None:
        for (layer, _), calls in zip(self.edits, self.calls, strict=True):
            if calls != self.passes:
                raise layer.error(f"it ran in {calls} of the task's {self.passes} `passes`.")


def run_edited(
    model: nn.Module,
    images: Tensor,
    edits: Sequence[Edit],
    axes: Mapping[Layer, int],
    passes: int | None = None,
) -> Any:
    """The model's output. `axes` are the layers' channel axes, from `dry_run`."""
    of_twins = {replace(layer, path=path): axes[layer] for layer in axes for path in layer.twins}
    axes = {**of_twins, **axes}
    # Unlike len(), shape[0] leaves the batch size open when the pass is exported to ONNX.
    with Hooks(model, edits, passes).attached(images.shape[0], lambda layer, _: axes[layer]):
        return model(images)


def dry_run(
    model: nn.Module, images: Tensor, edits: Sequence[Edit], passes: int | None = None
) -> dict[Layer, int]:
    """A pass that changes no state. Returns each layer's channel axis."""
    tracer = ChannelTracer()
    axes: dict[Layer, int] = {}

    def find_axis(layer: Layer, output: Tensor) -> int:
        axis = 1 if output.ndim == 2 else tracer.axis_of(output)
        axis = {"first": 1, "last": -1}.get(layer.channels, axis)
        if axis is None:
            remedy = f"Set {layer.key}.channels to first or last."
            raise FeatmixError(
                f"the channel axis of its output {tuple(output.shape[1:])} cannot be traced. "
                + (remedy if layer.channels == "auto" else "Name another layer.")
            )
        axes[layer] = axis
        return axis

    with leaving_no_trace(model), ExitStack() as tracing:
        if edits:
            tracing.enter_context(tracer)
        with Hooks(model, edits, passes).attached(len(images), find_axis, tracer):
            model(images)
    return axes


def _check_output(output: Any, batch_size: int) -> None:
    if not isinstance(output, Tensor):
        raise FeatmixError(f"it returns a {type(output).__name__}. Name one that returns a tensor.")
    if output.ndim < 2 or output.shape[0] != batch_size:
        raise FeatmixError(
            f"its output {tuple(output.shape)} is not (B, ...) for a batch of {batch_size}. "
            "Name a module whose output has one entry a sample."
        )
    # The backward pass would recompute the layer without the hook, and get wrong gradients.
    frames = traceback.walk_stack(sys._getframe())
    if any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in frames):
        raise FeatmixError(
            "it runs under gradient checkpointing. Name a layer outside the checkpointed part."
        )


def _refuse_compiled(model: nn.Module, layer: Layer) -> None:
    """Compiled code ignores a hook that comes or goes after its first call."""
    parts = layer.path.split(".")
    enclosing = (model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts) + 1))
    if "_orig_mod" in parts or any(module._compiled_call_impl for module in enclosing):
        raise layer.error(
            "it lies in a compiled module. Give the plain model, and compile only other layers."
        )


@contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients; modes and the random state are restored afterwards."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        # Compiled parts run eagerly: this one pass is not worth a compilation.
        eager = torch.compiler.set_stance("force_eager")
        with eager, torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        # train() lets modules drop what they cached in evaluation; the flags restore frozen parts.
        model.train(modes[model])
        for module, training in modes.items():
            module.training = training
        # Weights that autocast cached without gradients would get none in the step that follows.
        torch.clear_autocast_cache()


MAIN_KEYS = ("logits", "out")


def find_logits(output: Any, num_classes: int) -> list[Tensor]:
    """Each tensor (B, `num_classes`) in tuples, lists and dicts: the main logits first, then those
    of auxiliary heads. Other outputs, such as features, are left out."""
    if isinstance(output, Tensor):
        return [output] if output.shape[1:] == (num_classes,) else []
    if isinstance(output, Mapping):
        keys = sorted(output, key=lambda key: (key not in MAIN_KEYS, "aux" in str(key)))
        output = [output[key] for key in keys]
    parts = output if isinstance(output, tuple | list) else ()
    return [logits for part in parts for logits in find_logits(part, num_classes)]


def main_logits(output: Any, num_classes: int) -> Any:
    """An output without logits is returned as it is."""
    return next(iter(find_logits(output, num_classes)), output)


def output_tensors(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


# Measured in timm's networks and ours: the effect is below 0.0001 where an exchange is undone, as
# behind a new LayerNorm; below 0.01 where it nearly is; and above 0.7 at a pretrained stem.
NO_EFFECT, WEAK_EFFECT = 1e-4, 0.02


def exchange_effect(
    model: nn.Module, images: Tensor, layer: Layer, exchange: Callable[[Tensor, Tensor], Tensor]
) -> float:
    """How far `exchange(features, perm)` moves the output, as a fraction of how far swapping the
    whole features does. NaN or infinity where that cannot be measured."""
    pair = images[[0, -1]]  # Tokens cannot be made up.
    if images.is_floating_point():
        # Two noise images of different brightness and contrast, as `images` may be blank.
        noise = torch.from_numpy(rng.generator(0, "probe").standard_normal((2, *images.shape[1:])))
        pair = torch.stack([0.5 * noise[0] - 0.5, 2 * noise[1] + 0.5]).to(images)
    perm = torch.tensor([1, 0], device=images.device)
    axes = dry_run(model, pair, [(layer, torch.clone)])

    def output(edit: Callable[[Tensor], Tensor]) -> Tensor:
        tensors = output_tensors(run_edited(model, pair, [(layer, edit)], axes))
        return torch.cat([torch.zeros(0), *(tensor.flatten().cpu().float() for tensor in tensors)])

    with leaving_no_trace(model), torch.autocast(images.device.type, enabled=False):
        plain, swapped = output(torch.clone), output(lambda features: features[perm])
        exchanged = output(lambda features: exchange(features, perm))
    if not plain.shape == swapped.shape == exchanged.shape:  # as lists of boxes may
        return torch.nan
    rounding = (
        torch.finfo(images.dtype if images.is_floating_point() else plain.dtype).eps * plain.norm()
    )
    return float(((exchanged - plain).norm() + rounding) / (swapped - plain).norm())
