"""RandAugment, AutoAugment and TrivialAugment: timm's and torchvision's own code, with a seed.

Both libraries draw from global generators, which other threads may use at any moment. Here each
policy has generators of its own. A mask goes through a copy of the policy, with the same seed,
which skips the colour operations and resamples by nearest neighbour.
"""

import random
from collections.abc import Callable, Sequence
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode

from featmix.data.settings import TORCHVISION_POLICIES, DatasetSettings

# In both libraries, the names of the operations that move pixels begin like this.
GEOMETRIC = ("Rotate", "Shear", "Translate")
# This is timm's longest shift, as a fraction of the short side.
TRANSLATION = 0.45

Seeded = Callable[[Image.Image, int], Image.Image]


class Policy:
    """Applies `dataset.auto_augment` to an RGB image or, with `for_masks`, to its mask."""

    def __init__(self, settings: DatasetSettings, mean: Sequence[float], for_masks: bool) -> None:
        self._arguments = (settings, mean, for_masks)
        name = str(settings.auto_augment)
        interpolation = "nearest" if for_masks else settings.interpolation
        if name in TORCHVISION_POLICIES:
            self._apply = _from_torchvision(name, interpolation, for_masks)
        else:
            hparams = {
                "translate_const": int(TRANSLATION * min(settings.image_shape)),
                "img_mean": 0 if for_masks else tuple(round(255 * channel) for channel in mean),
                "interpolation": Image.Resampling[interpolation.upper()],
            }
            self._apply = _from_timm(name, hparams, for_masks)

    def __call__(self, pixels: np.ndarray, seed: int) -> np.ndarray:
        """Transform (H, W, 3) or (H, W) uint8, and keep that shape."""
        return np.asarray(self._apply(Image.fromarray(pixels), seed))

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, self._arguments  # Spawned workers build the policy again.


def _from_timm(name: str, hparams: dict[str, Any], for_masks: bool) -> Seeded:
    # Load a private copy of the module, in which `random` and `np.random` can be replaced.
    spec: Any = find_spec("timm.data.auto_augment")
    module: Any = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.random = random.Random()
    module.np = SimpleNamespace(**vars(np) | {"random": np.random.RandomState()})
    if for_masks:
        colour_operations = [op for op in module.NAME_TO_OP if not op.startswith(GEOMETRIC)]
        module.NAME_TO_OP |= dict.fromkeys(colour_operations, lambda mask, *_, **__: mask)
    if name.startswith("rand"):
        # Older versions of timm read inc0 as true.
        transform = module.rand_augment_transform(name.replace("-inc0", ""), hparams)
    else:
        transform = module.auto_augment_transform(name, hparams)

    def apply(image: Image.Image, seed: int) -> Image.Image:
        module.random.seed(seed)
        # Seeded alike, the two Mersenne Twisters would give related numbers.
        module.np.random.seed(module.random.getrandbits(32))
        return transform(image)

    return apply


def _from_torchvision(name: str, interpolation: str, for_masks: bool) -> Seeded:
    # torchvision takes seconds to import, and most runs have no policy.
    from torchvision.transforms import AutoAugmentPolicy, InterpolationMode, v2

    mode = InterpolationMode(interpolation)
    transform = (
        v2.TrivialAugmentWide(interpolation=mode)
        if name == "trivial"
        else v2.AutoAugment(AutoAugmentPolicy(name), mode)
    )
    if for_masks:
        operate = transform._apply_image_or_video_transform
        transform._apply_image_or_video_transform = lambda mask, op, *args, **kwargs: (
            operate(mask, op, *args, **kwargs) if op.startswith(GEOMETRIC) else mask
        )
    draws = _OwnGenerator()

    def apply(image: Image.Image, seed: int) -> Image.Image:
        draws.generator.manual_seed(seed)
        with draws:
            return transform(image)

    return apply


class _OwnGenerator(TorchFunctionMode):
    """Within this mode, this thread's `torch.rand` and `torch.randint` draw from `generator`."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        own = {"generator": self.generator} if func in (torch.rand, torch.randint) else {}
        return func(*args, **(kwargs or {}), **own)
