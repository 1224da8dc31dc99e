"""Batches of about as many tokens, from sentences of about the same length."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from featmix.tasks.translation.subwords import PADDING
from featmix.tasks.translation.text import Pairs
from featmix.upload import send


class Tokens(NamedTuple):
    """A split's sentences, each with its END."""

    sources: list[list[int]]
    targets: list[list[int]]


class TextBatch(NamedTuple):
    source: Tensor  # (B, S)
    target: Tensor  # (B, T)
    text: Pairs  # BLEU needs the references with the words that the vocabulary lacks


def lengths(sentences: Sequence[list[int]]) -> np.ndarray:
    return np.array([len(each) for each in sentences])


def padded(sentences: Sequence[list[int]], indices: np.ndarray, device: torch.device) -> Tensor:
    rows = [torch.tensor(sentences[index]) for index in indices]
    return send(pad_sequence(rows, batch_first=True, padding_value=PADDING), device)


def token_batches(
    sizes: np.ndarray, max_tokens: int, max_sentences: int, ties: Sequence[np.ndarray] = ()
) -> list[np.ndarray]:
    """Indices, from short to long; equal sizes are ordered by `ties`, by its last key first.
    A sentence above `max_tokens` is a batch of its own."""
    order, starts = np.lexsort((*ties, sizes)), [0]
    for place, size in enumerate(sizes[order].tolist()):
        count = place - starts[-1] + 1
        if count > 1 and (count * size > max_tokens or count > max_sentences):
            starts.append(place)
    return np.split(order, starts[1:]) if len(order) else []


class TextLoader:
    def __init__(self, pairs: Pairs, tokens: Tokens, device: torch.device) -> None:
        self.pairs, self.tokens, self.device = pairs, tokens, device

    def batches(self, index_batches: Iterable[np.ndarray], epoch: int) -> Iterator[TextBatch]:
        for indices in index_batches:
            source, target = (padded(side, indices, self.device) for side in self.tokens)
            yield TextBatch(source, target, self.pairs.subset(indices))

    def close(self) -> None:
        pass
