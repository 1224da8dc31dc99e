"""What a command's plots really show. Captions alone give a PNG hundreds of colours."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
from matplotlib.axes import Axes


@contextmanager
def drawn_tiles():
    """Yields a list that gets the pixels of each tile that is drawn."""
    tiles, imshow = [], Axes.imshow

    def watched(axes, pixels, **options):
        tiles.append(np.asarray(pixels, dtype=float))
        return imshow(axes, pixels, **options)

    with patch.object(Axes, "imshow", watched):
        yield tiles


@contextmanager
def without_sheets():
    """Laying out a sheet of Attribute Mix takes longer than a tiny run."""
    with (
        patch("featmix.methods.attribute_mix.plots.save_sheet"),
        patch("featmix.methods.attribute_mix.plots.save_sheet"),
        patch("featmix.tasks.classification.plots.save_sheet"),
    ):
        yield


def is_blank(tile):
    """Of one colour all over."""
    return np.ptp(tile, axis=(0, 1)).max() <= 1e-3 * np.abs(tile).max()
