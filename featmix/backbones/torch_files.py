"""Reads what `torch.save` wrote: undamaged, and without running any of it."""

import argparse
import re
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import numpy as np
import torch

from featmix.errors import FeatmixError

# Training scripts save their best error as a NumPy scalar, and their arguments, beside the weights.
_numpy_scalar = np.float64(0).__reduce__()[0]
PLAIN_DATA: list[Any] = [
    (_numpy_scalar, "numpy.core.multiarray.scalar"),
    (_numpy_scalar, "numpy._core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(code)) for code in "?bBhHiIlLqQefd"),
    argparse.Namespace,
    *(
        (PurePosixPath, f"{module}.{name}")
        for module in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "WindowsPath")
    ),
]
ZIP_MAGIC = b"PK\x03\x04"


class DamagedFile(FeatmixError):
    """Callers know the remedy."""


def load_torch_file(path: Path) -> Any:
    """Tensors and plain data, on the CPU. A file that cannot be opened raises its `OSError`."""
    # One handle, as a running job may replace the file between the check and the load.
    with path.open("rb") as file:
        is_intact = False
        try:
            is_intact = _check_crcs(file)
            file.seek(0)
            with torch.serialization.safe_globals(PLAIN_DATA):
                return torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # a damaged pickle fails in every way
            # Unlike get_unsafe_globals_in_checkpoint, the message serves torch's older format too.
            if named := re.search(r"GLOBAL ([\w.]+)", str(error)):
                held = f"a Python object, {named[1]}"
            elif is_intact and "TorchScript" in str(error):
                held = "a TorchScript program"
            elif is_intact:
                held = "more than the tensors and plain data of a default torch.save"
            else:
                raise DamagedFile(f"{path} is damaged.") from error
            raise FeatmixError(
                f"{path} holds {held}, which featmix never unpickles. If you trust the file, open "
                "it where it was made and save the model's state_dict() alone."
            ) from error


def _check_crcs(file: BinaryIO) -> bool:
    """Raises if a CRC fails, which `torch.load` never checks. Returns whether there were any."""
    if file.read(len(ZIP_MAGIC)) != ZIP_MAGIC:  # the format of torch before 1.6
        return False
    with zipfile.ZipFile(file) as archive:
        # After torch.serialization.set_crc32_options(False), every CRC is 0.
        has_crcs = any(member.CRC for member in archive.infolist())
        if has_crcs and (failed := archive.testzip()):
            raise zipfile.BadZipFile(f"The CRC of {failed} fails.")
    return has_crcs
