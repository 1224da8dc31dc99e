"""checkpoint.pt: tensors and plain data only, so that `torch.load` opens it safely.

`model` is the network's state dict, which for a plain classifier is the backbone's own.
`augmentations` holds the methods' weights, and `part_of_network` names the methods, such as
SelfNorm, without which `model` predicts wrongly. `ema` has both state dicts again, averaged.

The task's `model_card` adds what describes the inputs and outputs, such as `classes`, `mean` and
`std`. `optimizer`, `scaler`, `task`, `record` and `epoch_average` are for resuming.
"""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from featmix.augment.augmented import Augmented
from featmix.backbones.weights import DamagedFile, load_torch_file
from featmix.errors import FeatmixError
from featmix.files import replacing
from featmix.runs.dropping import Drop
from featmix.runs.folder import RunFolder, check_format, refuse_if_dropped
from featmix.runs.result import FORMAT
from featmix.training.trainer import Trainer

MODEL_PREFIX = "model."
WEIGHTS = ("last", "best", "ema")


def trainer_state(trainer: Trainer) -> dict[str, Any]:
    net = trainer.net.state_dict()
    optimizer = trainer.optimizer.state_dict()
    optimizer["state"] = {
        index: {name: _portable(tensor) for name, tensor in state.items()}
        for index, state in optimizer["state"].items()
    }
    return {
        **_split(net),
        **({"ema": _split(net | trainer.ema.state)} if trainer.ema else {}),
        "part_of_network": [name for name, m in trainer.net.methods.items() if m.acts_in_eval],
        "optimizer": optimizer,
        "scaler": trainer.scaler.state_dict(),
        "task": trainer.task.state_dict(),
    }


def restore_net(net: Augmented, checkpoint: dict[str, Any]) -> None:
    net.load_state_dict(_joined(checkpoint))


def restore_trainer(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    restore_net(trainer.net, checkpoint)
    if trainer.ema:
        trainer.ema.load(_joined(checkpoint["ema"]))
    trainer.optimizer.load_state_dict(checkpoint["optimizer"])
    # Fused kernels walk a parameter and its state in memory order, so the layouts must match.
    for parameter, state in trainer.optimizer.state.items():
        for name, tensor in state.items():
            if tensor.shape == parameter.shape:
                state[name] = torch.empty_like(parameter).copy_(tensor)
    trainer.scaler.load_state_dict(checkpoint["scaler"])
    trainer.task.load_state_dict(checkpoint["task"])


def is_finite(state: dict[str, Any]) -> bool:
    tensors = (*state["model"].values(), *state["augmentations"].values())
    return all(tensor.isfinite().all() for tensor in tensors if isinstance(tensor, Tensor))


def write_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    with replacing(path) as file:
        torch.save({"format": FORMAT, **checkpoint}, file)


def read_checkpoint(path: Path) -> dict[str, Any]:
    refuse_if_dropped(path)
    try:
        checkpoint = load_torch_file(path)
    except (DamagedFile, OSError) as error:
        # run.fresh=true does not redo a finished stage.
        remedy = "move its folder away to train that again"
        if not RunFolder(path.parent).finished:
            remedy = "add run.fresh=true to the run's command, which starts it again"
        fault = "is damaged" if isinstance(error, DamagedFile) else "is missing or cannot be read"
        raise FeatmixError(f"{path} {fault}. Restore it, or {remedy}.") from error
    check_format(checkpoint, path)
    return checkpoint


def read_weights(folder: RunFolder, which: str = "last") -> dict[str, Any]:
    """Return a checkpoint whose "model" holds the last, the best or the averaged weights."""
    if which not in WEIGHTS:
        raise FeatmixError(f"weights={which!r} is not allowed: use one of {', '.join(WEIGHTS)}.")
    if which == "best":
        return _read_best(folder)
    checkpoint = read_checkpoint(folder.checkpoint)
    if which == "ema" and "ema" not in checkpoint:
        raise FeatmixError(f"{folder.path} has no EMA: it was trained without train.ema_decay.")
    return checkpoint | checkpoint["ema"] if which == "ema" else checkpoint


def _read_best(folder: RunFolder) -> dict[str, Any]:
    if folder.best.exists() or folder.weights_dropped:
        return read_checkpoint(folder.best)
    raise FeatmixError(
        f"{folder.path} has no {folder.best.name}. The best epoch's weights are kept by a run "
        "with a validation split, as from dataset.val_fraction."
    )


def _split(state: dict[str, Any]) -> dict[str, Any]:
    """Set the model's tensors apart, under its own names, so that plain timm loads them."""
    parts: dict[str, Any] = {"model": {}, "augmentations": {}}
    for name, tensor in state.items():
        part = "model" if name.startswith(MODEL_PREFIX) else "augmentations"
        parts[part][name.removeprefix(MODEL_PREFIX)] = _portable(tensor)
    return parts


def _joined(weights: dict[str, Any]) -> dict[str, Any]:
    model = {MODEL_PREFIX + name: tensor for name, tensor in weights["model"].items()}
    return model | weights["augmentations"]


def _portable(value: Any) -> Any:
    return value.detach().cpu().contiguous() if isinstance(value, Tensor) else value


def optimizer_sizes(folder: RunFolder) -> dict[Path, int]:
    """Return the bytes of the optimiser's state by file, without reading the tensors."""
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
