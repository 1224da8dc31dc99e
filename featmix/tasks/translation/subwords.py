"""Sentences as token numbers and back, by byte-pair encoding (Sennrich et al., 2016)."""

from collections import Counter
from collections.abc import Iterable
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import cached_property
from io import StringIO
from typing import Any

from featmix.errors import FeatmixError
from featmix.tasks.translation.text import Pairs, joined

# END also starts the decoder's input.
PADDING, END, UNKNOWN = range(3)
SPECIAL = 3


@dataclass
class Vocabulary:
    """The subwords of one language. Without merges, each word is one token."""

    merges: str
    subwords: list[str]  # numbered from SPECIAL

    def __len__(self) -> int:
        return SPECIAL + len(self.subwords)

    def split(self, words: Iterable[str]) -> list[str]:
        return self._bpe.segment_tokens(words) if self.merges else list(words)

    def encode(self, sentence: str) -> list[int]:
        return [*(self._numbers.get(part, UNKNOWN) for part in self.split(sentence.split())), END]

    def decode(self, tokens: list[int]) -> str:
        return joined(" ".join(self.subwords[token - SPECIAL] for token in tokens))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {subword: number for number, subword in enumerate(self.subwords, SPECIAL)}

    @cached_property
    def _bpe(self) -> Any:
        from subword_nmt.apply_bpe import BPE

        return BPE(StringIO(self.merges))


def learn_subwords(pairs: Pairs, merges: int) -> dict[str, Any]:
    """The merges, which are the dataset's own if it has any, and each side's subwords."""
    sides = {"source": pairs.sources, "target": pairs.targets}
    words = {side: Counter(w for line in sides[side] for w in line.split()) for side in sides}
    learned = pairs.merges or _learn_merges(words["source"] + words["target"], merges)
    splitter = Vocabulary(learned, [])
    return {"merges": learned} | {side: sorted(set(splitter.split(words[side]))) for side in sides}


def vocabularies(subwords: dict[str, Any]) -> tuple[Vocabulary, Vocabulary]:
    """Make the source and target vocabularies from the result of `learn_subwords`."""
    source, target = (Vocabulary(subwords["merges"], subwords[s]) for s in ("source", "target"))
    return source, target


def _learn_merges(words: Counter[str], merges: int) -> str:
    from subword_nmt.learn_bpe import learn_bpe

    if all(len(word) < 2 for word in words):
        raise FeatmixError("The training text has no word of two characters to learn subwords on.")
    counts, learned = [f"{word} {count}" for word, count in sorted(words.items())], StringIO()
    with redirect_stderr(StringIO()):  # This hides its progress bar.
        learn_bpe(counts, learned, merges, is_dict=True)
    if learned.getvalue().count("\n") < 2:
        raise FeatmixError("The training text is too short to learn subwords on. Use more.")
    return learned.getvalue()
