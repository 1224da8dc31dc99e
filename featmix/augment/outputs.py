"""The logits of a network that returns several outputs."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

MAIN_KEYS = ("logits", "out")


def find_logits(output: Any, num_classes: int) -> list[Tensor]:
    """Each tensor (B, `num_classes`) in tuples, lists and dicts: the main logits first, then those
    of auxiliary heads. Other outputs, such as features, are left out."""
    if isinstance(output, Tensor):
        return [output] if output.shape[1:] == (num_classes,) else []
    if isinstance(output, Mapping):
        keys = sorted(output, key=lambda key: (key not in MAIN_KEYS, "aux" in str(key)))
        output = [output[key] for key in keys]
    parts = output if isinstance(output, tuple | list) else ()
    return [logits for part in parts for logits in find_logits(part, num_classes)]


def main_logits(output: Any, num_classes: int) -> Any:
    """An output without logits is returned as it is."""
    return next(iter(find_logits(output, num_classes)), output)


def output_tensors(output: Any) -> list[Tensor]:
    return [each for each in tree_leaves(output) if isinstance(each, Tensor)]
