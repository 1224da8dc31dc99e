"""Takes the optimiser's state out of a finished run's checkpoint."""

import pickle
from pathlib import Path

import torch

from featmix.errors import FeatmixError
from featmix.runs.dropping import Drop
from featmix.runs.folder import RunFolder
from featmix.training.checkpoint import read_checkpoint, write_checkpoint


def optimizer_sizes(folder: RunFolder) -> dict[Path, int]:
    """The bytes of its tensors, which are not read."""
    path = folder.checkpoint
    if not path.exists():
        return {}
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        states, epochs = checkpoint["optimizer"]["state"], len(checkpoint["record"]["history"])
    except (RuntimeError, EOFError, ValueError, pickle.UnpicklingError, LookupError) as error:
        raise FeatmixError(f"Its {path.name} is damaged.") from error
    if epochs != folder.read_result().get("last", {}).get("epoch"):
        raise FeatmixError(f"Its {path.name} is not that of its last epoch.")
    values = (value for state in states.values() for value in state.values())
    size = sum(value.nbytes for value in values if isinstance(value, torch.Tensor))
    return {path: size} if size else {}


def remove_optimizer_state(drop: Drop) -> None:
    """The parameter groups stay, so the checkpoint still loads and can give result.json again."""
    checkpoint = read_checkpoint(drop.folder.checkpoint)
    checkpoint["optimizer"]["state"] = {}
    write_checkpoint(drop.folder.checkpoint, checkpoint)
