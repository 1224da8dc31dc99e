import numpy as np
import pytest

from featmix import FeatmixError
from featmix.config.compose import config_from
from featmix.methods.attribute_mix.masks import read_arrays, write_arrays
from featmix.training.prepare import prepare_run


def test_a_flipped_bit_in_the_masks_is_damage(tmp_path):
    masks = np.random.default_rng(0).integers(256, size=(8, 56, 56), dtype=np.uint8)
    write_arrays(file := tmp_path / "masks.npz", masks=masks)
    raw = bytearray(file.read_bytes())
    raw[len(raw) // 2] ^= 1
    file.write_bytes(raw)
    with pytest.raises(FeatmixError, match="damaged"):
        read_arrays(file, [])


def test_an_option_of_the_replaced_head_is_refused():
    backbone = ["backbone=timm", "backbone.name=test_resnet", "+backbone.options.drop_rate=0.5"]
    config = config_from([*backbone, "aug=attribute_mix", "dataset.image_size=64"])
    with pytest.raises(FeatmixError, match=r"backbone\.options\.drop_rate"):
        prepare_run(config)
