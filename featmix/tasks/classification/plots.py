"""Augmented training samples with their mixed labels, and a network's activation maps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import colormaps
from matplotlib.colors import Normalize
from torch import Tensor, nn

from featmix.augment.activation_maps import Predict, activation_maps, token_maps
from featmix.augment.augmented import Augmented, Mixed, Plan
from featmix.augment.batch import Batch
from featmix.augment.hooks import dry_run
from featmix.augment.layers import Layer
from featmix.augment.tiles import (
    Column,
    Tile,
    as_grid,
    in_rows,
    label_lines,
    save_sheet,
    with_masks,
    with_outlines,
    with_range,
    wrapped,
)
from featmix.data.loader import LabelledBatch

STEPS_SEARCHED = 20


@dataclass(frozen=True)
class MixingPlot:
    net: Augmented
    classes: Sequence[str]
    pixels: Callable[[Tensor], np.ndarray]  # from one input of the network to its picture
    # This makes further tiles from the model's output, equally many for each sample.
    model_tiles: Callable[[Any], list[Tile]] = lambda output: []
    model_note: str = ""

    @torch.no_grad()
    def draw(self, path: Path, batch: LabelledBatch, targets: Tensor) -> None:
        """Every method is forced on, and is offered the next sample as each one's partner."""
        net = self.net.eval()
        plan = _busiest_plan(net, batch.images.shape)
        out, mixed, results = self._mix(batch, targets, plan)
        own_tiles = {name: method.plot(net, mixed) for name, method in net.methods.items()}
        rows, shown = [[result] for result in results], "training samples"
        if out.mixed.any():
            pairs = self._pairs(batch, plan.perm if out.partners is None else out.partners)
            rows = [[*pair, tile] for pair, tile in zip(pairs, results, strict=True)]
            shown = "a sample, its partner, and the network's input with its target"
        for tiles in filter(None, [*own_tiles.values(), self.model_tiles(out.logits)]):
            by_sample = in_rows(tiles, len(tiles) // len(rows))
            rows = [[*a, *b] for a, b in zip(rows, by_sample, strict=True)]
        notes = [method.plot_note for method in net.methods.values() if method.plot_note]
        notes += [*self._notes_on_weights(), *filter(None, [self.model_note])]
        title = " ".join([f"{' + '.join(net.methods) or 'no mixing'}: {shown}.", *notes])
        changes = {n: layer for n, layer in _changed_layers(net, plan).items() if not own_tiles[n]}
        if changes:
            title += " Before and after each method alone: the channel that changes most."
        for name, layer in changes.items():
            pairs = _before_and_after(net, name, layer, plan, out.images)
            rows = [row + pair for row, pair in zip(rows, pairs, strict=True)]
        width = len(rows[0])
        columns = {1: 4, 3: 6}.get(width, width)
        save_sheet(path, title, in_rows([tile for row in rows for tile in row], columns))

    @torch.no_grad()
    def column(self, batch: LabelledBatch, targets: Tensor, is_trained: bool) -> Column:
        """Each sample is mixed by another draw, since a draw often holds one λ for its batch."""
        net, results = self.net.eval(), []
        for row in range(len(targets)):
            plan = _busiest_plan(net, batch.images.shape, row)
            out, _, tiles = self._mix(batch, targets, plan)
            results.append(tiles[row])
        hidden = (name for name, layers in net.method_layers.items() if layers)
        notes = [f"{name} changes features, which are not shown." for name in hidden]
        notes += [] if is_trained else self._notes_on_weights()
        if out.partners is not None and out.partners.tolist() != plan.perm.tolist():
            notes.append(f"{' + '.join(net.methods)} chooses other partners than those shown.")
        return Column(self._pairs(batch, plan.perm), results, notes)

    def _mix(
        self, batch: LabelledBatch, targets: Tensor, plan: Plan
    ) -> tuple[Mixed, Batch, list[Tile]]:
        net = self.net
        with _weights_as_in_training(net):
            out = net.run(batch.images, targets, plan, batch.masks)
        results = [
            Tile(self.pixels(image), label_lines(target, self.classes))
            for image, target in zip(out.images, out.targets, strict=True)
        ]
        extras = {} if batch.masks is None else {"masks": batch.masks}
        mixed = Batch(out.images, out.targets, out.mixed, extras)
        for name, method in net.methods.items():
            draw = {key: value.to(out.images.device) for key, value in plan.draws[name].items()}
            regions = method.plot_region(mixed, draw, plan.perm.to(out.images.device))
            for i, region in enumerate([] if regions is None else regions.byte().cpu().numpy()):
                pixels = with_outlines(results[i].pixels, region, ["white"])
                results[i] = results[i]._replace(pixels=pixels)
        return out, mixed, results

    def _pairs(self, batch: LabelledBatch, perm: Tensor) -> list[list[Tile]]:
        """Return each sample with its partner."""
        pixels = [self.pixels(image) for image in batch.images]
        if batch.masks is not None:
            pixels = list(map(with_masks, pixels, batch.masks.cpu().numpy()))
        names = [wrapped(self.classes[label]) for label in batch.labels.tolist()]
        tiles = list(map(Tile, pixels, names))
        partners = [Tile(tile.pixels, f"partner:\n{tile.caption}") for tile in tiles]
        return [[tile, partners[i]] for tile, i in zip(tiles, perm.tolist(), strict=True)]

    def _notes_on_weights(self) -> list[str]:
        names = (name for name, method in self.net.methods.items() if method.reads_network)
        return [f"{name} reads an untrained network." for name in names]


@contextmanager
def _weights_as_in_training(net: Augmented) -> Iterator[None]:
    """AutoMix's teacher normalises by the batch. Its running statistics are put back afterwards."""
    buffers = [(buffer, buffer.clone()) for buffer in net.weights.buffers()]
    net.weights.train()
    for name, weights in net.weights.items():
        if net.methods[name].acts_in_eval:
            weights.eval()
    try:
        yield
    finally:
        net.weights.eval()
        for buffer, saved in buffers:
            buffer.copy_(saved)


def maps_column(
    model: nn.Module,
    predict: Predict,
    batch: LabelledBatch,
    classes: Sequence[str],
    pixels: Callable[[Tensor], np.ndarray],
) -> Column:
    """Return each image with its true class's activation map, captioned with the prediction."""
    from timm.layers import Attention  # timm is slow to import.
    from timm.models import VisionTransformer

    column = Column([], [], [])
    find_maps: Callable[..., Tensor] = activation_maps
    if isinstance(model, VisionTransformer) and isinstance(
        getattr(model.blocks[-1], "attn", None), Attention
    ):
        find_maps = partial(token_maps, vit=model)
        column.notes.append("A ViT's map is its last attention, times its gradient.")
    with torch.no_grad():
        confidences, predicted = predict(batch.images).softmax(1).max(1)
    maps = find_maps(predict, batch.images, F.one_hot(batch.labels, len(classes)).float())
    maps = F.interpolate(maps[:, None].float(), batch.images.shape[2:], mode="bilinear")[:, 0]
    for i, label in enumerate(batch.labels.tolist()):
        image, heat = (
            pixels(batch.images[i]),
            colormaps["turbo"](Normalize()(maps[i].cpu().numpy())),
        )
        verdict = "right" if predicted[i] == label else "wrong"
        caption = f"{verdict}; it predicts\n" + wrapped(
            f"{confidences[i]:.2f} {classes[int(predicted[i])]}"
        )
        column.inputs.append([Tile(image, wrapped(classes[label]))])
        column.results.append(Tile((image + heat[..., :3]) / 2, caption))
    return column


def _busiest_plan(net: Augmented, shape: Sequence[int], row: int = 0) -> Plan:
    """Return the plan of the first step at which the most methods change a layer."""
    perm = torch.arange(shape[0]).roll(-1)
    plans = (net.draw((step, row), shape, coin=True, perm=perm) for step in range(STEPS_SEARCHED))
    return max(plans, key=lambda plan: len(_changed_layers(net, plan)))


def _changed_layers(net: Augmented, plan: Plan) -> dict[str, Layer]:
    """Return the first layer that each method changes."""
    changed: dict[str, Layer] = {}
    for name, method in net.methods.items():
        for layer in net.method_layers[name]:
            if method.acts_at_layer(plan.draws[name], layer):
                changed.setdefault(name, layer)
    return changed


def _before_and_after(
    net: Augmented, name: str, layer: Layer, plan: Plan, images: Tensor
) -> list[list[Tile]]:
    """Show what the method alone does to the plain model's features, in one channel a sample."""
    context = net.contexts(plan.draws, plan.perm, images.device)[name]
    seen: list[Tensor] = []

    def look(features: Tensor) -> Tensor:
        seen.append(torch.stack([features, net.methods[name].at_layer(features, layer, context)]))
        return features

    dry_run(net.model, images, [(layer, look)])
    rows = []
    for both in seen[0].float().cpu().unbind(1):
        channel = int((both[1] - both[0]).reshape(both.shape[1], -1).norm(dim=1).argmax())
        maps = both[:, channel].numpy()
        pixels = np.stack([as_grid(values, images.shape[-2:]) for values in maps])
        # The two maps share a colour scale, or a rescaled map would look unchanged.
        if net.methods[name].keeps_feature_scale:
            pixels = colormaps["viridis"](Normalize(maps.min(), maps.max())(pixels))[..., :3]
        names = (f"{layer.name}\nchannel {channel}", f"after {name}")
        rows.append(list(map(Tile, pixels, map(with_range, names, maps))))
    return rows
