"""A model together with its augmentations."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, cycle
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, distributed, nn

from featmix import rng
from featmix.augment.batch import Batch, soft_targets
from featmix.augment.hooks import Edit, Hooks, dry_run, leaving_no_trace, main_logits, run_edited
from featmix.augment.layers import Layer
from featmix.augment.method import Augmentation, Context, Draw, alternatives, in_order
from featmix.errors import FeatmixError
from featmix.upload import send


@dataclass(frozen=True)
class Plan:
    """One step's partners and random values.

    `Augmented.draw` makes it on the host, so that nothing waits for the device.

    Attributes:
        perm: (B,). Sample i's partner is `perm[i]`, for every method.
        draws: Each method's random values, by its name.
    """

    perm: Tensor
    draws: dict[str, Draw]
    # Whether to leave out the methods that are off. A captured step must hold everything.
    skips: bool = True
    # These become `batch.extras`. The plan carries them, since every task passes it on.
    extras: dict[str, Tensor] = field(default_factory=dict)

    def forced(self, on: bool) -> "Plan":
        """The same draws, with every method on or off for all samples."""
        draws = {
            name: draw | {"on": torch.full_like(draw["on"], on)} if "on" in draw else draw
            for name, draw in self.draws.items()
        }
        return replace(self, draws=draws)

    def is_on(self, name: str) -> bool:
        return not self.skips or bool(self.draws[name]["on"].any())

    def may_act(self, name: str, layer_index: int) -> bool:
        draw = self.draws[name]
        return not self.skips or "acts" not in draw or bool(draw["acts"][layer_index])


# More training passes than this without `after_step` mean that a user's loop has forgotten it.
MAX_PASSES_IN_STEP = 2048
# In float16, the input gradient of a mean loss would underflow.
FLOAT16_GRADIENT_SCALE = 1024
NOT_RECORDED = torch.empty(0)

# By method, the values that `suited_settings` gave.
SuitedSettings = dict[str, dict[str, Any]]


class Mixed(NamedTuple):
    """The result of `Augmented.run`.

    Attributes:
        logits: The model's output.
        targets: The mixed targets.
        images: The model's input, after the pixel methods.
        mixed: (B,) bool, true where a sample took something from another.
        losses: The methods' further losses, by name. Add them to your own.
        partners: Each sample's partner (B,) in the first method that mixed, or else None.
    """

    logits: Tensor
    targets: Tensor
    images: Tensor
    mixed: Tensor
    losses: dict[str, Tensor]
    partners: Tensor | None


class MethodWeights(nn.ModuleDict):
    """What the methods' `create_weights` returned. A part that came in evaluation mode and has
    nothing to learn, such as a teacher, stays in that mode."""

    def __init__(self, weights: dict[str, nn.Module]) -> None:
        super().__init__(weights)
        self.frozen = [
            part
            for part in self.modules()
            if not part.training and not any(p.requires_grad for p in part.parameters())
            # A bare dropout layer is not frozen: it follows the module that holds it.
            if part.state_dict() or part in self.children()
        ]

    def of(self, name: str) -> nn.Module | None:
        return self._modules.get(name)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for part in self.frozen:
            part.eval()
        return self


class Augmented(nn.Module):
    """Wraps a model with a stack of augmentations.

        net = Augmented(model, [CutMix(), MoEx()], num_classes=100)
        logits, targets = net(images, labels)
        loss = F.cross_entropy(logits, targets)

    The model is not edited, so `model(images)` stays plain. In evaluation mode, only methods that
    are part of the network act, such as SelfNorm.

    Args:
        model: Any module. Load its starting weights first.
        augmentations: The methods. They apply in a fixed order, however they are listed.
        num_classes: The number of classes.
        seed: Seeds the draws, together with the method, the step and the distributed rank.
        passes: How often a training step calls each layer at which a method acts.
        one_of: Names of methods, of which each batch gets only one, with equal chance.
        mean: The channel means of your normalisation, for methods that look at pixels.
        std: The channel standard deviations of that normalisation.
    """

    def __init__(
        self,
        model: nn.Module,
        augmentations: Iterable[Augmentation],
        *,
        num_classes: int,
        seed: int = 0,
        passes: int = 1,
        one_of: Sequence[str] = (),
        mean: Sequence[float] = (0.485, 0.456, 0.406),
        std: Sequence[float] = (0.229, 0.224, 0.225),
    ) -> None:
        super().__init__()
        if not isinstance(num_classes, int) or num_classes < 1:
            raise FeatmixError(f"num_classes={num_classes!r} must be an integer of at least 1.")
        self.model = model
        self.methods = _in_order(augmentations)
        self.one_of = alternatives(self.methods, one_of)
        self.num_classes = num_classes
        self.seed = seed
        self.passes = passes
        self.mean, self.std = mean, std
        self.step = 0
        weights = {name: method.create_weights(model) for name, method in self.methods.items()}
        self.weights = MethodWeights({name: w for name, w in weights.items() if w is not None})
        self.method_layers = {
            name: [replace(layer, index=n) for n, layer in enumerate(method.layers(model))]
            for name, method in self.methods.items()
        }
        # A tap records the output as the layer gives it, so no channel axis is moved.
        self._taps = {
            name: [replace(layer, channels="first") for layer in method.taps(model)]
            for name, method in self.methods.items()
        }
        # The methods that go on after the model's pass, and those that go on after the step.
        self._after_pass = self._with_hooks("after_forward", "losses")
        self._after_step = self._with_hooks("after_step")
        self._passes_in_step = 0
        self._collected: dict[str, Tensor] | None = None  # within `collect_losses`
        self.suited: SuitedSettings | None = None  # until the first `check`
        self._axes: dict[Layer, int] = {}
        self._hooks: Hooks | None = None  # within `augment`

    # Tracing would freeze the host's draws, and miss the hooks that come and go with them.
    @torch.compiler.disable
    def forward(
        self,
        images: Tensor,
        labels: Tensor | None = None,
        *,
        masks: Tensor | None = None,
        step: int | None = None,
        progress: float | None = None,
    ) -> Any:
        """Return the logits and the mixed targets.

        In evaluation mode nothing is mixed, and a call without labels returns the logits alone.

        Args:
            images: Normalised inputs (B, C, H, W). Mixup and MoEx take other shapes too.
            labels: Class indices (B,), soft targets (B, C) or attribute targets (B, C, k).
            masks: For `AttributeMix`, (B, H, W) uint8, with 0 on the background and j + 1 on
                attribute j.
            step: Picks the draws. By default, it is the number of training calls so far.
            progress: The fraction of the run that is done, for methods that change over the run.
        """
        if getattr(self, "_is_replica", False):  # its count of steps would be thrown away
            raise FeatmixError("DataParallel would repeat the draws. Use DistributedDataParallel.")
        # The model's mode decides, as loops often call model.train() and model.eval() on it.
        self.weights.train(self.model.training)
        if not self.model.training:
            return self._evaluate(images, labels)
        if labels is None:
            raise FeatmixError(
                "In training mode, call net(images, labels): mixing changes the targets too. "
                "To predict, call net.eval() first."
            )
        rank = distributed.get_rank() if _is_distributed() else 0
        plan = self.draw((self.step if step is None else step, rank), images.shape, progress)
        result = self.run(images, labels, plan, masks)
        if result.losses and self._collected is None:
            warnings.warn(
                f"The losses {', '.join(result.losses)} train nothing. Add net.run(...).losses to "
                "your loss, or call the network within `with net.collect_losses() as losses:`.",
                stacklevel=2,
            )
        if step is None:
            self.step += 1
        return result.logits, result.targets

    def draw(
        self,
        position: tuple[int, ...],
        shape: Sequence[int],
        progress: float | None = None,
        *,
        coin: bool | None = None,
        perm: Tensor | None = None,
    ) -> Plan:
        """Draw one step's `Plan`.

        Args:
            position: Integers that identify the step, such as `(step,)`. Equal positions give equal
                draws.
            shape: The shape of the batch's inputs.
            progress: The fraction of the run that is done. With `coin`, it defaults to 0.
            coin: Forces every method on or off. `one_of`, and a method's draws for single samples
                or blocks, still hold.
            perm: Each sample's partner (B,). By default, it is a random permutation.
        """
        size = shape[0]
        if size == 0:
            raise FeatmixError("The batch is empty. Give at least one image.")
        if progress is not None and not 0 <= progress <= 1:
            raise FeatmixError(f"progress={progress} must be the fraction of the run done, 0 to 1.")
        if progress is None and coin is not None:  # a forced plan is no step of a run
            progress = 0.0
        given = perm
        if perm is None:
            perm = torch.from_numpy(
                rng.generator(self.seed, "partner", *position).permutation(size)
            )
        draws, left_out = {}, self._left_out(position)
        for name, method in self.methods.items():
            generator = rng.generator(self.seed, name, *position)
            draw = _draw(method, generator, shape, progress)
            draw |= method.draw_layers(generator, size, self.method_layers[name])
            if given is not None and "perms" in draw:
                draw["perms"] = given.cpu().expand_as(draw["perms"])
            is_off = name in left_out or (size == 1 and method.needs_partner)
            forced = False if is_off else coin
            if forced is not None:
                draw["on"] = torch.full_like(draw["on"], forced)
            draws[name] = draw
        return Plan(perm, draws)

    def run(self, images: Tensor, labels: Tensor, plan: Plan, masks: Tensor | None = None) -> Mixed:
        """Apply a plan and run the model.

        This works in either mode, and reads nothing back from the device unless a method does.

        Args:
            images: The inputs, as for `forward`.
            labels: The labels, as for `forward`.
            plan: The result of `draw`.
            masks: Attribute masks, as for `forward`.
        """
        batch, contexts = self._apply_plan(images, self._targets(labels, images), plan, masks)
        edits = self._edits(contexts, plan)
        logits = run_edited(self.model, batch.images, edits, self._axes, self.passes)
        batch = self._after_forward(batch, contexts, logits)
        losses = self._losses(batch, contexts)
        return Mixed(logits, batch.targets, batch.images, batch.mixed, losses, batch.partners)

    @contextmanager
    def augment(
        self,
        images: Tensor,
        labels: Tensor | None,
        plan: Plan,
        masks: Tensor | None = None,
        *,
        padding: Tensor | None = None,
    ) -> Iterator[Batch]:
        """Apply a plan within a `with` block that calls the model itself.

        It yields the mixed `Batch`. Within the block, each hooked layer must run exactly `passes`
        times.

        Args:
            images: The inputs, as for `forward`.
            labels: The labels. With None, the targets are (B, B) and hold the weight that each
                sample gives to each sample's label.
            plan: The result of `draw`.
            masks: Attribute masks, as for `forward`.
            padding: For sequences with features (B, T, C), (B, T) bool, true beyond each one's end.
        """
        if labels is None:
            for method in self.methods.values():
                if method.needs_classes:
                    raise FeatmixError(
                        f"{type(method).__name__} acts on classes, and without labels the targets "
                        "have none. Pass the labels, or leave it out of the stack."
                    )
            targets = torch.eye(len(images), device=images.device)
        else:
            targets = self._targets(labels, images)
        batch, contexts = self._apply_plan(images, targets, plan, masks, padding)
        self._hooks = hooks = Hooks(self.model, self._edits(contexts, plan), self.passes)
        waiting = [name for name in self._after_pass if name in contexts]
        finished: list[Batch] = []

        def after_first_pass(model: nn.Module, inputs: Any, output: Any) -> None:
            if not finished and not hooks.is_paused:
                with self.paused():
                    finished.append(self._after_forward(batch, contexts, output))
                yielded.targets.copy_(finished[0].targets)

        # The caller holds the targets before `after_forward` runs, so they change in place.
        yielded = replace(batch, targets=batch.targets.clone()) if waiting else batch
        try:
            with (
                hooks.attached(len(images), lambda layer, _: self._axes[layer]),
                self.model.register_forward_hook(after_first_pass) if waiting else nullcontext(),
            ):
                yield yielded
        finally:
            self._hooks = None
        hooks.require_all_passes()
        if waiting and not finished:
            raise FeatmixError(
                f"aug={waiting[0]} needs the model's output, and this task's step calls only parts "
                "of its model. Choose another method."
            )
        if finished:
            self._losses(finished[0], contexts)

    @contextmanager
    def collect_losses(self) -> Iterator[dict[str, Tensor]]:
        """Yield a dict of the methods' further losses. It sums them over the `with` block."""
        self._collected = {}
        try:
            yield self._collected
        finally:
            self._collected = None

    @torch.no_grad()
    def after_step(self, progress: float) -> None:
        """Update the methods' weights after each optimiser step.

        Args:
            progress: The fraction of the run that is done, from 0 to 1.
        """
        self._passes_in_step = 0
        for name in self._after_step:
            self.methods[name].after_step(self.weights.of(name), self.model, progress)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within `augment`, run the model without methods. Such a call counts as no pass."""
        hooks = self._hooks or Hooks(self.model, [])
        was_paused, hooks.is_paused = hooks.is_paused, True
        try:
            yield
        finally:
            hooks.is_paused = was_paused

    def _apply_plan(
        self,
        images: Tensor,
        targets: Tensor,
        plan: Plan,
        masks: Tensor | None,
        padding: Tensor | None = None,
    ) -> tuple[Batch, dict[str, Context]]:
        if plan.perm.shape != images.shape[:1]:
            raise FeatmixError(f"The plan is for {len(plan.perm)} images, not {len(images)}.")
        self._passes_in_step += 1
        if self._after_step and self._passes_in_step > MAX_PASSES_IN_STEP:
            raise FeatmixError(
                f"{self._after_step[0]} learns after each step. Call net.after_step(progress) "
                "after each optimizer.step()."
            )
        self._check_once(images)
        # Skipping a method that is off makes p = 0 the plain model, bit for bit.
        acting = {
            name: plan.draws[name]
            for name, method in self.methods.items()
            if method.acts_in_eval or plan.is_on(name)
        }
        contexts = self.contexts(acting, plan.perm, images.device, padding)
        unmixed = torch.zeros(len(images), dtype=torch.bool, device=images.device)
        extras = {} if masks is None else {"masks": masks}
        batch = Batch(images, targets, unmixed, extras | plan.extras)
        for name, context in contexts.items():
            batch = _checked(self.methods[name].apply(batch, context), batch, name)
        return batch, contexts

    def _after_forward(self, batch: Batch, contexts: dict[str, Context], output: Any) -> Batch:
        for name in filter(contexts.__contains__, self._after_pass):
            contexts[name].logits = main_logits(output, self.num_classes)
            batch = _checked(self.methods[name].after_forward(batch, contexts[name]), batch, name)
        return batch

    def _losses(self, batch: Batch, contexts: dict[str, Context]) -> dict[str, Tensor]:
        losses: dict[str, Tensor] = {}
        for name in filter(contexts.__contains__, self._after_pass):
            _add_losses(losses, self.methods[name].losses(batch, contexts[name]), name)
        if self._collected is not None:
            self._collected |= {key: self._collected.get(key, 0) + losses[key] for key in losses}
        return losses

    def _with_hooks(self, *hooks: str) -> list[str]:
        return [name for name, method in self.methods.items() if any(map(method.has_hook, hooks))]

    def check(self, images: Tensor) -> None:
        """Refuse layers and methods that cannot work.

        It runs two of the images in evaluation mode, changes no weight or statistic, and adapts
        unset defaults to the model. If a method acts at a layer, the first training call does this
        too.

        Args:
            images: A batch of inputs.
        """
        for name, method in self.methods.items():
            _check_draw(method, method.draw(rng.generator(self.seed, name), images.shape, 0.0))
        # Two samples are enough, and expose a first axis that equals the batch size by chance.
        pair = torch.stack([images[0], images[-1]]).detach()
        plan = self.draw((), pair.shape, coin=True)
        contexts = self.contexts(plan.draws, plan.perm, images.device)
        was_training = self.weights.training
        self.weights.eval()
        try:
            self._axes = dry_run(self.model, pair, self._edits(contexts), self.passes)
        finally:
            self.weights.train(was_training)
        for name, method in self.methods.items():
            method.check_model(self.model, pair, contexts[name])
        if self.suited is None:
            self.use_settings(self.suited_settings(images))

    def suited_settings(self, images: Tensor) -> SuitedSettings:
        """The defaults that must differ for this model, with the weights that it has now."""
        found = {name: m.suited_settings(self.model, images) for name, m in self.methods.items()}
        return {name: values for name, values in found.items() if values}

    def use_settings(self, suited: SuitedSettings) -> None:
        self.suited = suited
        self.methods |= {name: replace(self.methods[name], **suited[name]) for name in suited}

    def edited_paths(self) -> set[str]:
        """The model's modules whose outputs a method replaces or reads."""
        layers = chain(*self.method_layers.values(), *self._taps.values())
        return {path for layer in layers for path in (layer.path, *layer.twins)}

    def get_extra_state(self) -> Tensor:
        # A buffer would follow the model to the device, and reading it there would wait.
        return torch.tensor(self.step)

    def set_extra_state(self, state: Tensor) -> None:
        self.step = int(state)

    def extra_repr(self) -> str:
        return "\n".join(map(repr, self.methods.values()))

    def _left_out(self, position: tuple[int, ...]) -> list[str]:
        """All but one of `one_of`."""
        if not self.one_of:
            return []
        chosen = rng.generator(self.seed, "one_of", *position).integers(len(self.one_of))
        return [name for index, name in enumerate(self.one_of) if index != chosen]

    def _evaluate(self, images: Tensor, labels: Tensor | None) -> Any:
        if labels is not None and self.training and torch.is_grad_enabled():
            raise FeatmixError(
                "The model is in evaluation mode, but its Augmented wrapper is not. Call "
                "net.train() or net.eval(); to freeze BatchNorm, call eval() on those layers only."
            )
        if any(method.acts_in_eval for method in self.methods.values()):
            self._check_once(images)
        logits = self._test_logits(images)
        if labels is None:
            return logits
        return logits, self._targets(labels, images)

    def _test_logits(self, images: Tensor) -> Any:
        acting: dict[str, Draw] = {n: {} for n, m in self.methods.items() if m.acts_in_eval}
        own = torch.arange(images.shape[0], device=images.device)
        contexts = self.contexts(acting, own, images.device)
        return run_edited(self.model, images, self._edits(contexts), self._axes, self.passes)

    def _predict(self, images: Tensor) -> Any:
        with leaving_no_trace(self):
            return main_logits(self._test_logits(images), self.num_classes)

    def _input_gradient(self, batch: Batch) -> Tensor:
        images = batch.images.detach().requires_grad_()
        with leaving_no_trace(self), torch.enable_grad():
            logits = main_logits(self._test_logits(images), self.num_classes)
            # Targets (B, C, k) of a network that is evaluated by class count as their mean.
            targets = batch.targets if batch.targets.ndim == logits.ndim else batch.targets.mean(2)
            scale = FLOAT16_GRADIENT_SCALE if logits.dtype == torch.float16 else 1
            loss = F.cross_entropy(logits.to(targets.dtype), targets.detach())
            return torch.autograd.grad(loss * scale, images)[0] / scale

    def _unnormalize(self, images: Tensor) -> Tensor:
        channels = zip(images.unbind(1), cycle(self.mean), cycle(self.std))
        return torch.stack([channel * std + mean for channel, mean, std in channels], dim=1)

    def _targets(self, labels: Tensor, images: Tensor) -> Tensor:
        targets = soft_targets(labels, images, self.num_classes)
        for method in self.methods.values():
            targets = method.widen_targets(targets)
        return targets

    def _check_once(self, images: Tensor) -> None:
        if not self._axes and self.edited_paths():
            self.check(images)

    def contexts(
        self,
        draws: dict[str, Draw],
        perm: Tensor,
        device: torch.device,
        padding: Tensor | None = None,
    ) -> dict[str, Context]:
        if not draws:
            return {}
        perm = send(perm, device)
        return {
            name: Context(
                draw={key: send(value, device) for key, value in draw.items()},
                perm=perm,
                weights=self.weights.of(name),
                model=self.model,
                predict=self._predict,
                input_gradient=self._input_gradient,
                unnormalize=self._unnormalize,
                padding=padding,
            )
            for name, draw in draws.items()
        }

    def _edits(self, contexts: dict[str, Context], plan: Plan | None = None) -> list[Edit]:
        """The methods' changes to layers, and then their taps. A plan leaves idle layers out."""
        edits: list[Edit] = [
            (layer, partial(self.methods[name].at_layer, layer=layer, context=context))
            for name, context in contexts.items()
            for layer in self.method_layers[name]
            if plan is None or plan.may_act(name, layer.index)
        ]
        for name, context in contexts.items():
            if context.draw:  # Evaluation has no taps.
                context.taps = [NOT_RECORDED] * len(self._taps[name])
                taps = enumerate(self._taps[name])
                edits += [(layer, partial(_record, context.taps, n)) for n, layer in taps]
        return edits


def _record(taps: list[Tensor], index: int, output: Tensor) -> Tensor:
    """Keep the first pass's output. It is copied, as the next layer may work in place."""
    if taps[index] is NOT_RECORDED:
        taps[index] = output.clone()
    return output


def _add_losses(losses: dict[str, Tensor], own: Any, name: str) -> None:
    if not isinstance(own, dict) or any(getattr(loss, "ndim", 1) for loss in own.values()):
        raise FeatmixError(f"aug.{name}: losses must return a dict of scalar tensors.")
    if taken := losses.keys() & own.keys():
        raise FeatmixError(f"aug.{name}: another method has a loss named {min(taken)}. Rename it.")
    losses |= own


def _in_order(augmentations: Iterable[Augmentation]) -> dict[str, Augmentation]:
    listed = list(augmentations) if isinstance(augmentations, Iterable) else None
    if listed is None or not all(isinstance(method, Augmentation) for method in listed):
        raise FeatmixError(
            f"augmentations must be a list such as [CutMix(), MoEx()], not {augmentations!r}."
        )
    return in_order(listed)


def _draw(
    method: Augmentation,
    generator: np.random.Generator,
    shape: Sequence[int],
    progress: float | None,
) -> Draw:
    """Without `progress`, a method gets a value that is no number, and fails if it uses that."""
    if progress is not None:
        return method.draw(generator, shape, progress)
    try:
        return method.draw(generator, shape, object())  # type: ignore[arg-type]
    except Exception:
        method.draw(generator, shape, 0.0)  # an error with another cause comes again
        raise FeatmixError(
            f"{type(method).__name__} changes over the run. Pass progress=step / steps, the "
            "fraction of the run that is done."
        ) from None


def _check_draw(method: Augmentation, draw: Any) -> None:
    if not (
        isinstance(draw, dict)
        and all(isinstance(value, Tensor) and value.is_cpu for value in draw.values())
        and getattr(draw.get("on"), "dtype", None) == torch.bool
    ):
        raise FeatmixError(
            f"{type(method).__name__}.draw must return a dict of CPU tensors, with a bool "
            f'tensor under "on", not {draw!r:.200}.'
        )


def _checked(after: Any, before: Batch, name: str) -> Batch:
    """A method's result, in its input's memory format: many operators drop channels-last."""
    if not isinstance(after, Batch) or after.targets.shape != before.targets.shape:
        raise FeatmixError(
            f"aug.{name}: a hook must return a batch with targets of the same shape, as "
            "batch.with_images(x) and batch.with_partners(perm, weight) do."
        )
    if after.regions is before.regions and after.targets is not before.targets:
        after = replace(after, regions=())  # they are the terms of the earlier targets
    x, layout = before.images, torch.channels_last
    if x.is_contiguous(memory_format=layout) and not x.is_contiguous():
        return after.with_images(after.images.contiguous(memory_format=layout))
    return after


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()
