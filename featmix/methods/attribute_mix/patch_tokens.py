"""The pretrained ViT whose patch tokens are clustered, and the view of an image that it gets."""

from typing import Any

import torch
from torch import Tensor

from featmix.data.image_set import ImageSet
from featmix.data.loaders import make_loader
from featmix.data.settings import DatasetSettings
from featmix.errors import FeatmixError
from featmix.methods.attribute_mix.settings import MiningSettings
from featmix.training.evaluation import Split
from featmix.training.runtime import Runtime

BATCH_SIZE = 16
# Fewer patches a side would all lie on the border.
FEWEST_PATCHES = 3


def load_vit(settings: MiningSettings) -> Any:
    """On the CPU, with its position embedding resampled for `mining.image_size`."""
    # timm takes seconds to import, and featmix's own networks do without it.
    import timm

    from featmix.backbones.timm_models import one_line

    name, size = settings.model, settings.image_size
    try:
        with torch.random.fork_rng(devices=[]):
            vit: Any = timm.create_model(name, pretrained=True, img_size=size)
        patch = max(vit.patch_embed.patch_size)
    except Exception as error:  # from the name, the network, the cache or the arguments
        raise FeatmixError(
            f"mining.model={name} cannot be loaded as a pretrained ViT: {one_line(error)}\n"
            "Name one of timm's ViTs. Without a network, fill the Hugging Face cache first, or "
            "give a copy of the model's repository as mining.model=local-dir:FOLDER."
        ) from error
    if size % patch or size < FEWEST_PATCHES * patch:
        raise FeatmixError(
            f"mining.image_size={size} must be a multiple of {name}'s {patch}-pixel patches, and "
            f"at least {FEWEST_PATCHES * patch}."
        )
    if not hasattr(vit, "forward_intermediates"):
        raise FeatmixError(f"mining.model={name} does not give its patch tokens. Choose another.")
    return vit.eval()


class PatchTokens:
    def __init__(self, settings: MiningSettings, runtime: Runtime) -> None:
        self.vit, self.runtime = load_vit(settings).to(runtime.device), runtime
        self.size = settings.image_size

    def split(self, images: ImageSet, batch_size: int = BATCH_SIZE) -> Split:
        """Whole images, squashed and normalised for this ViT whatever `dataset` says."""
        config, runtime = self.vit.pretrained_cfg, self.runtime
        loader = make_loader(
            images,
            DatasetSettings(image_size=self.size, crop="resized", interpolation="bicubic"),
            view="whole",
            mean=config["mean"],
            std=config["std"],
            seed=0,
            device=runtime.device,
            workers=runtime.workers,
        )
        return Split(loader, len(images), batch_size, runtime.ranks)

    def __call__(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) to the last layer's patch tokens (B, h, w, D), on the CPU."""
        with torch.no_grad(), self.runtime.autocast():
            maps = [
                self.vit.forward_intermediates(x, indices=1, norm=True, intermediates_only=True)[0]
                for x in images.split(BATCH_SIZE)
            ]
        tokens = torch.cat(maps).movedim(1, -1).float().cpu().contiguous()
        if not tokens.isfinite().all():
            raise FeatmixError(
                "mining.model's tokens are not finite. Set runtime.precision=float32."
            )
        return tokens
