from argparse import Namespace
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from featmix import FeatmixError
from featmix.backbones.foreign import weights_from
from featmix.training.checkpoint import read_checkpoint

TENSOR = torch.arange(1000.0)
RUN = {"format": 1, "model": {"weight": TENSOR}}
READERS = pytest.mark.parametrize("read", [weights_from, read_checkpoint])


@READERS
@pytest.mark.parametrize(
    "place", [TENSOR[500:502].numpy().tobytes(), b"weight", b"PK\1\2", b"PK\3\4"]
)
def test_one_flipped_bit_is_damage(tmp_path, read, place):
    torch.save(RUN, file := tmp_path / "w.pt")
    raw = bytearray(file.read_bytes())
    raw[raw.index(place)] ^= 1
    file.write_bytes(raw)
    with pytest.raises(FeatmixError, match="damaged"):
        read(file)


def test_only_a_stopped_run_is_told_to_start_afresh(tmp_path):
    (file := tmp_path / "checkpoint.pt").write_bytes(b"PK\3\4 cut short")
    with pytest.raises(FeatmixError, match=r"damaged.*run\.fresh=true"):
        read_checkpoint(file)
    (tmp_path / "result.json").touch()
    with pytest.raises(FeatmixError, match=r"damaged.*move its folder away"):
        read_checkpoint(file)


def test_a_file_without_crcs_is_not_damaged(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(RUN, file := tmp_path / "w.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert weights_from(file).state_dict["weight"].equal(TENSOR)
    assert read_checkpoint(file)["model"]["weight"].equal(TENSOR)


@READERS
@pytest.mark.parametrize("zipped", [True, False])
def test_another_object_is_named_and_not_called_damage(tmp_path, read, zipped):
    content = RUN | {"hyper_parameters": OmegaConf.create({"lr": 0.1})}
    torch.save(content, file := tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(FeatmixError, match=r"omegaconf\.dictconfig\.DictConfig") as raised:
        read(file)
    assert "damaged" not in str(raised.value)


def test_an_object_is_never_built(tmp_path):
    class Touching:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    torch.save(RUN | {"extra": Touching()}, file := tmp_path / "w.pt")
    with pytest.raises(FeatmixError, match="open, which featmix never unpickles"):
        weights_from(file)
    assert not (tmp_path / "touched").exists()


def test_paths_among_the_arguments_are_plain_data(tmp_path):
    torch.save({"model": RUN["model"], "args": Namespace(data=Path("a/b"))}, tmp_path / "w.pt")
    assert weights_from(tmp_path / "w.pt").state_dict["weight"].equal(TENSOR)
