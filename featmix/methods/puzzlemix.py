"""PuzzleMix (Kim, Choo and Song, 2020, arXiv:2009.06962)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from featmix.augment.batch import Batch, blend
from featmix.augment.boxes import image_sides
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

# Seams are measured on the image pooled by this much.
SEAM_POOLING = 4
# The solver takes 32-bit integers. A sample's costs are scaled so that their sum is this.
TOTAL_CAPACITY = 2**29


@register_method("puzzlemix")
class PuzzleMix(Augmentation):
    """Mix two images by a mask of blocks that keeps the salient parts of both.

    Each block of a grid shows a fraction z of its own image, from 0, ½ and 1, and the rest of the
    partner. z hides the least saliency, with smooth seams, and each image's salient blocks are then
    moved to where it shows. A sample's own label weighs the mean of its z.

    Kim, Choo and Song, "Puzzle Mix: Exploiting Saliency and Local Statistics for Optimal Mixup",
    arXiv:2009.06962.
    """

    phase, order = Phase.SALIENCY, 15
    pastes = True
    excludes = ("attribute_mix",)
    capturable = False
    reads_network = True

    alpha: float = setting(1.0, "The mask's prior λ is drawn from Beta(α, α).", above=0)
    p: float = setting(1.0, MIXING_PROBABILITY, minimum=0, maximum=1)
    grids: list[int] = setting(
        [2, 4, 8, 16],
        "Blocks per side. Each batch draws a number that divides both image sides.",
        minimum=1,
        maximum=32,
    )
    beta: float = setting(1.2, "Cost of a change in the mask between neighbours.", minimum=0)
    gamma: float = setting(0.5, "Weight of colour differences at seams.", minimum=0, maximum=1)
    eta: float = setting(0.2, "Weight of the prior.", minimum=0)
    transport: str = setting(
        "exact",
        "`exact` moves blocks by the best permutation; `released` is the authors' approximation.",
        choices=("exact", "released", "none"),
    )
    transport_cost: float = setting(0.8, "Cost of moving a block across the image.", minimum=0)
    transport_grid: int = setting(
        8,
        "Blocks move on this grid, if it subdivides the mask's and fits the image.",
        minimum=1,
        maximum=32,
    )

    def inactive(self) -> dict[str, str]:
        unused = ("transport_cost", "transport_grid") if self.transport == "none" else ()
        return dict.fromkeys(unused, f"{self.path('transport')}=none moves nothing")

    def draw(self, rng: np.random.Generator, shape: Sequence[int], progress: float) -> Draw:
        height, width = image_sides(shape, self.key)
        if not (grids := [grid for grid in self.grids if height % grid == width % grid == 0]):
            raise FeatmixError(
                f"{self.path('grids')}={self.grids} has no number that divides both sides of the "
                f"{height} × {width} images. Add one, or change dataset.image_size."
            )
        on, lam = bernoulli(rng, self.p), rng.beta(self.alpha, self.alpha)
        return {"on": on, "lam": torch.tensor(lam), "grid": torch.tensor(rng.choice(grids))}

    def apply(self, batch: Batch, context: Context) -> Batch:
        if not context.draw["on"]:
            return batch
        x, perm, grid = batch.images, context.perm, int(context.draw["grid"])
        # A new network's gradient may overflow in half precision.
        gradient = context.input_gradient(batch).double().nan_to_num(0, 0, 0)
        saliency = gradient.square().mean(1, keepdim=True).sqrt()
        pixels = context.unnormalize(x.detach().float())
        costs = self.costs(_block_shares(saliency, grid), pixels, perm, float(context.draw["lam"]))
        z = torch.from_numpy(minimum_cut(*(cost.cpu().numpy() for cost in costs)) / 2).to(x.device)
        own, partners = self._moved(x, saliency, z), self._moved(x[perm], saliency[perm], 1 - z)
        share = F.interpolate(1 - z[:, None], x.shape[2:])
        return batch.with_pasted(perm, share).with_images(blend(own, partners, share))

    def costs(
        self, saliency: Tensor, pixels: Tensor, perm: Tensor, lam: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each block's costs (B, g, g, 3) for z = 0, ½ and 1, and the weights of (z₁ − z₂)² on the
        edges downwards (B, g − 1, g) and to the right (B, g, g − 1). `saliency` is (B, g, g)."""
        grid = saliency.shape[1]
        beta = self.beta / (16 * grid)
        pooled = [grid * max(1, side // grid // SEAM_POOLING) for side in pixels.shape[2:]]
        own = F.adaptive_avg_pool2d(pixels, (pooled[0], pooled[1])).double()
        # A block's cost for showing the partner and for showing its own image.
        showing = torch.stack([saliency, saliency[perm]])
        edges = []
        for turn in (lambda t: t, lambda t: t.mT):  # Downwards, and then to the right.
            seams = beta * self.gamma * _seams(turn(torch.stack([own[perm], own])), grid)
            turn(showing)[:, :, :-1] += seams.mean(1)
            turn(showing)[:, :, 1:] += seams.mean(0)
            edges.append(turn(beta + (seams[1, 0] + seams[0, 1] - seams[1, 1] - seams[0, 0]) / 2))
        prior = showing.new_tensor([(1 - lam) ** 2, 2 * lam * (1 - lam), lam**2])
        levels = torch.stack([showing[0], showing.mean(0), showing[1]], dim=-1)
        return levels - self.eta / grid**2 * (prior + 1e-8).log(), edges[0], edges[1]

    def _moved(self, images: Tensor, saliency: Tensor, z: Tensor) -> Tensor:
        """Move the images' salient blocks to where `z` (B, g, g) is above 0."""
        grid, (size, channels, height, width) = z.shape[1], images.shape
        finer = self.transport_grid
        if finer % grid == height % finer == width % finer == 0:
            grid = finer
        if self.transport == "none" or grid == 1:
            return images
        is_shown = F.interpolate(z[:, None], (grid, grid)).flatten(1).cpu().numpy() > 0
        shares = _block_shares(saliency, grid).flatten(1).cpu().numpy()
        rows, columns = np.divmod(np.arange(grid**2), grid)
        distance = (rows[:, None] - rows) ** 2 + (columns[:, None] - columns) ** 2
        moving = (self.transport_cost * distance / (grid - 1) ** 2).astype(np.float32)
        costs = moving - shares.astype(np.float32)[:, :, None] * is_shown[:, None]
        plan = _best_sources(costs) if self.transport == "exact" else _claimed_sources(costs, grid)
        sources = torch.from_numpy(plan).to(images.device)
        blocks = images.reshape(size, channels, grid, height // grid, grid, width // grid)
        blocks = blocks.permute(0, 2, 4, 1, 3, 5).flatten(1, 2)
        # The source −1 stands for a place that no block has won, which stays blank.
        blocks = torch.cat([blocks, torch.zeros_like(blocks[:, :1])], dim=1)
        moved = blocks[torch.arange(size, device=images.device)[:, None], sources]
        return moved.unflatten(1, (grid, grid)).permute(0, 3, 1, 4, 2, 5).reshape(images.shape)


def minimum_cut(levels: np.ndarray, down: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return 2z (B, g, g) with the least total cost, for the costs that `PuzzleMix.costs` gives.

    The penalty is convex in ordered levels, so one cut solves it exactly (Ishikawa, 2003). A block
    has the nodes [z ≥ ½] and [z = 1], which are true on the source's side. (z₁ − z₂)² is a quarter
    of the number of differing pairs of the two blocks' nodes, less a quarter for each z that is ½.
    """
    from scipy.sparse import coo_array, csgraph  # scipy is slow to import.

    nodes = np.arange(levels[..., 1:].size).reshape(*levels.shape[:3], 2)
    source, sink = nodes.size, nodes.size + 1
    levels = levels.copy()
    edges: list[tuple[Any, Any, np.ndarray]] = []  # tails, heads and capacities
    for weight, first, second in (
        (down, np.s_[:, :-1], np.s_[:, 1:]),
        (right, np.s_[:, :, :-1], np.s_[:, :, 1:]),
    ):
        quarter = weight.clip(min=0) / 4
        levels[first][..., 1] -= quarter
        levels[second][..., 1] -= quarter
        one, other = nodes[first][..., :, None], nodes[second][..., None, :]
        edges += [(one, other, quarter[..., None, None]), (other, one, quarter[..., None, None])]
    steps = np.diff(levels)  # What each node adds to the cost when it is true.
    edges += [(nodes, sink, steps.clip(min=0)), (source, nodes, (-steps).clip(min=0))]
    flat = [[a.reshape(len(nodes), -1) for a in np.broadcast_arrays(*edge)] for edge in edges]
    tails, heads, capacities = map(np.hstack, zip(*flat, strict=True))
    capacities *= TOTAL_CAPACITY / capacities.sum(1, keepdims=True).clip(min=1e-30)
    # An edge that is too dear to cut keeps [z = 1] from being true without [z ≥ ½].
    tails, heads = np.append(tails, nodes[..., 1]), np.append(heads, nodes[..., 0])
    capacities = np.append(capacities, np.full(nodes.size // 2, TOTAL_CAPACITY))
    where = tails.astype(np.int32), heads.astype(np.int32)
    graph = coo_array((capacities.astype(np.int32), where), (sink + 1, sink + 1)).tocsr()
    residual = graph - csgraph.maximum_flow(graph, source, sink).flow
    reached = csgraph.breadth_first_order(residual > 0, source, return_predecessors=False)
    return np.isin(nodes, reached).sum(-1)


def _best_sources(costs: np.ndarray) -> np.ndarray:
    """Each place's block (B, n) in the cheapest permutation, for costs (B, blocks, places)."""
    from scipy.optimize import linear_sum_assignment

    return np.stack([linear_sum_assignment(cost)[1].argsort() for cost in costs])


def _claimed_sources(costs: np.ndarray, rounds: int) -> np.ndarray:
    """As the released code does it. In each round, a block claims its cheapest place, the cheapest
    claimant wins, and the place gets dearer for the losers. A place may be left without a block."""
    size, count = costs.shape[:2]
    costs, samples = costs.reshape(-1, count), np.arange(size).repeat(count)
    blocks, claims = np.arange(size * count), costs.argmin(1)
    for _ in range(rounds):
        order = costs[blocks, claims].argsort(kind="stable")
        places, firsts = np.unique((samples * count + claims)[order], return_index=True)
        winners, losers = order[firsts], np.delete(order, firsts)
        costs[losers, claims[losers]] += 1
        claims[losers] = costs[losers].argmin(1)
    sources = np.full(size * count, -1)
    sources[places] = winners % count
    return sources.reshape(size, count)


def _block_shares(saliency: Tensor, grid: int) -> Tensor:
    """Each block's fraction (B, g, g) of the saliency (B, 1, H, W). A blank map is uniform."""
    blocks = F.adaptive_avg_pool2d(saliency, grid)[:, 0] + 1e-30
    return blocks / blocks.sum((1, 2), keepdim=True)


def _seams(images: Tensor, grid: int) -> Tensor:
    """φ (2, 2, B, g − 1, g) of images (2, B, C, H, W): the mean absolute difference across each
    edge, when the upper block shows the first index's image and the lower block the second's."""
    step = images.shape[3] // grid
    upper, lower = images[..., step - 1 : -1 : step, :], images[..., step::step, :]
    differences = (upper[:, None] - lower[None]).abs().mean(3)
    return differences.unflatten(-1, (grid, images.shape[4] // grid)).mean(-1)
