"""Augmented training samples, with their mixed labels."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.colors import Normalize
from torch import Tensor

from featmix.augment.hooks import dry_run
from featmix.methods.moments.method import KeptMoments
from featmix.augment.layers import Layer
from featmix.augment.method import Context
from featmix.methods.moex.method import MoEx
from featmix.augment.plan import Plan
from featmix.augment.stack import Augmented
from featmix.methods.stochastic_depth.method import StochasticDepth
from featmix.data.batch import Batch
from featmix.methods.attribute_mix.mask_plots import with_masks
from featmix.plotting.sheet import CAPTION_WIDTH, Tile, in_rows, save_sheet

MOST_LABELS = 3
LEAST_WEIGHT = 0.005
MOST_LINES = 3  # of one label
STEPS_SEARCHED = 20


@dataclass(frozen=True)
class MixingPicture:
    net: Augmented
    classes: Sequence[str]
    mean: Sequence[float]
    std: Sequence[float]

    @torch.no_grad()
    def draw(self, path: Path, batch: Batch, targets: Tensor) -> None:
        """Every coin is forced on, and each sample's partner is the next one."""
        net = self.net.eval()
        plan = _telling_plan(net, batch.images.shape)
        out = net.run(batch.images, targets, plan, batch.masks)
        results = [
            Tile(self._pixels(image), label_lines(target, self.classes))
            for image, target in zip(out.images, out.targets, strict=True)
        ]
        pairs = list(enumerate(plan.perm.tolist()))
        moex = net.methods.get("moex")
        if isinstance(moex, MoEx) and moex.exchange != "none":
            maps = self._moments(moex, out.images)
            rows = [
                [results[own], *maps[own], Tile(results[other].pixels, "partner"), *maps[other]]
                for own, other in pairs
            ]
            shown = f"at {moex.layer}, the input on the left takes its partner's moments"
        elif out.mixed.any():
            sources = self._sources(batch)
            rows = [
                [
                    sources[own],
                    Tile(sources[other].pixels, f"partner:\n{sources[other].caption}"),
                    results[own],
                ]
                for own, other in pairs
            ]
            shown = "a sample, its partner, and the network's input with its target"
        else:
            rows, shown = [[result] for result in results], "training samples"
        title = f"{' + '.join(net.methods) or 'no mixing'}: {shown}."
        if "snapmix" in net.methods:
            title += " SnapMix's weights come from a classifier that has not learned yet."
        if changes := _changed_layers(net, plan):
            title += (
                " Before and after each method alone: the channel that changes most, at step 0."
            )
        for name, layer in changes.items():
            tiles = _before_and_after(net, name, layer, plan, out.images)
            rows = [row + pair for row, pair in zip(rows, tiles, strict=True)]
        width = len(rows[0])
        columns = {1: 4, 3: 6}.get(width, width)
        save_sheet(path, title, in_rows([tile for row in rows for tile in row], columns))

    def _sources(self, batch: Batch) -> list[Tile]:
        pixels = [self._pixels(image) for image in batch.images]
        if batch.masks is not None:
            pixels = list(map(with_masks, pixels, batch.masks.cpu().numpy()))
        names = [_wrapped(self.classes[label]) for label in batch.labels.tolist()]
        return list(map(Tile, pixels, names))

    def _moments(self, moex: MoEx, images: Tensor) -> list[list[Tile]]:
        means, deviations = moex.moments_at_layer(self.net.model, images)
        return [
            [_moment_tile("mean μ", mean), _moment_tile("deviation σ", deviation)]
            for mean, deviation in zip(means, deviations, strict=True)
        ]

    def _pixels(self, image: Tensor) -> np.ndarray:
        return (image.permute(1, 2, 0).cpu().numpy() * self.std + self.mean).clip(0, 1)


def label_lines(target: Tensor, classes: Sequence[str]) -> str:
    """The heaviest classes; for attribute targets, with each attribute's weight if they differ."""
    weights = target.reshape(len(target), -1).cpu()
    lines = []
    for mean, index in zip(*weights.mean(1).topk(min(MOST_LABELS, len(weights))), strict=True):
        figures = [f"{weight:.2f}" for weight in weights[index]]
        shown = figures[0] if len(set(figures)) == 1 else "/".join(figures)
        if mean >= LEAST_WEIGHT:
            lines.append(_wrapped(f"{shown} {classes[index]}"))
    return "\n".join(lines)


def _wrapped(line: str) -> str:
    return textwrap.fill(line, CAPTION_WIDTH, max_lines=MOST_LINES, placeholder="…")


def _telling_plan(net: Augmented, shape: Sequence[int]) -> Plan:
    """The first step's at which the most methods change a layer. ShakeDrop may spare them all."""
    perm = torch.arange(shape[0]).roll(-1)
    plans = (net.draw((step, 0), shape, coin=True, perm=perm) for step in range(STEPS_SEARCHED))
    return max(plans, key=lambda plan: len(_changed_layers(net, plan)))


def _changed_layers(net: Augmented, plan: Plan) -> dict[str, Layer]:
    """The first layer that each method changes. MoEx has its own picture."""
    changed: dict[str, Layer] = {}
    for name, method in net.methods.items():
        for layer in [] if isinstance(method, MoEx) else method.layers(net.model):
            if isinstance(method, StochasticDepth):
                acts = not plan.draws[name]["scale"][layer.index].all()
            else:
                acts = plan.may_act(name, layer.index)
            if acts:
                changed.setdefault(name, layer)
    return changed


def _before_and_after(
    net: Augmented, name: str, layer: Layer, plan: Plan, images: Tensor
) -> list[list[Tile]]:
    """What the method alone does to the plain model's features, in one channel of each sample."""
    draw = {key: value.to(images.device) for key, value in plan.draws[name].items()}
    weights = dict(net.weights.items()).get(name)
    context = Context(draw, plan.perm.to(images.device), net, weights)
    seen: list[Tensor] = []

    def look(features: Tensor) -> Tensor:
        seen.append(torch.stack([features, net.methods[name].at_layer(features, layer, context)]))
        return features

    dry_run(net.model, images, [(layer, look)])
    rows = []
    for both in seen[0].float().cpu().unbind(1):
        channel = int((both[1] - both[0]).reshape(both.shape[1], -1).norm(dim=1).argmax())
        maps = both[:, channel].numpy()
        pixels = np.stack(list(map(_grid, maps)))
        # On one colour scale, or a rescaled map would look the same. Moments have other units.
        if not isinstance(net.methods[name], KeptMoments):
            pixels = colormaps["viridis"](Normalize(maps.min(), maps.max())(pixels))[..., :3]
        names = (f"{layer.name}\nchannel {channel}", f"after {name}")
        rows.append(list(map(Tile, pixels, map(_ranged, names, maps))))
    return rows


def _moment_tile(name: str, moment: Tensor) -> Tile:
    """A map where the moment has places, else a grid of its channels' or tokens' values."""
    values = moment.float().cpu().numpy()
    shown = values.mean(0) if values[0].size > 1 else values.ravel()
    return Tile(_grid(shown), _ranged(name, values))


def _ranged(name: str, values: np.ndarray) -> str:
    return f"{name}\n{values.min():.2g} to {values.max():.2g}"


def _grid(values: np.ndarray) -> np.ndarray:
    if values.ndim == 2:
        return values
    flat = values.ravel()
    side = round(len(flat) ** 0.5)
    # A transformer's patches come last, after its class token.
    square = 0 <= len(flat) - side**2 <= 1
    return flat[-(side**2) :].reshape(side, side) if square else np.tile(flat, (len(flat), 1))
