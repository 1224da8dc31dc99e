"""The rows and columns of patches that a model such as a ViT is built for."""

import math

from torch import nn

from featmix.errors import FeatmixError


def patch_grid(model: nn.Module) -> list[int] | None:
    """As timm's patch embeddings state it. None for a network without one."""
    grids = (getattr(module, "grid_size", None) for module in model.modules())
    return next((list(grid) for grid in grids if isinstance(grid, tuple)), None)


def refuse_other_grid(model: nn.Module, trained: list[int] | None, source: str) -> None:
    """A position table for 3 × 5 patches has the shape of one for 5 × 3, so it would load."""
    own = patch_grid(model)
    if own and trained and own != trained and math.prod(own) == math.prod(trained):
        raise FeatmixError(
            f"The weights of {source} are for {' × '.join(map(str, trained))} patches, and this "
            f"network takes {' × '.join(map(str, own))}. Set dataset.image_size to the "
            "[height,width] that they were trained at."
        )
