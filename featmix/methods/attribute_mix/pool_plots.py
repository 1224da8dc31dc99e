"""What the entropy filter does to a pool."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from featmix.augment.sheet import in_rows, save_figure, save_sheet
from featmix.augment.tiles import Tile
from featmix.data.image_set import ImageSet
from featmix.methods.attribute_mix.mask_plots import COLUMNS, thumbnail

EXTREMES = 2 * COLUMNS


def draw_entropy(path: Path, entropy: np.ndarray, kept: np.ndarray, tau: float) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.hist(
        [entropy[kept], entropy[~kept]],
        bins=np.linspace(0, max(entropy.max(), 1e-3), 41).tolist(),
        stacked=True,
        color=["tab:blue", "silver"],
        label=[f"kept: {kept.sum():,}", f"dropped: {(~kept).sum():,}"],
    )
    axes.axvline(tau, color="black", linestyle="--", label=f"τ = {tau:.3g}")
    axes.set(
        xlabel="entropy H (bits)", ylabel="pool images", title="The teacher's entropy on the pool"
    )
    axes.legend()
    save_figure(path, figure)


def draw_extremes(
    path: Path, pool: ImageSet, entropy: np.ndarray, kept: np.ndarray, top_class: Sequence[str]
) -> None:
    outcomes = np.where(kept, "kept", "dropped")

    def tiles(indices: np.ndarray) -> list[Tile]:
        return [
            Tile(
                thumbnail(pool, index),
                f"{top_class[index]}\nH {entropy[index]:.2f}, {outcomes[index]}",
            )
            for index in indices
        ]

    ranked = entropy.argsort(kind="stable")
    count = min(EXTREMES, -(-len(ranked) // 2))
    rows = in_rows(tiles(ranked[:count]), COLUMNS) + in_rows(tiles(ranked[-count:]), COLUMNS)
    save_sheet(
        path, "The most confident pool images (upper half), and the least (lower half)", rows
    )
