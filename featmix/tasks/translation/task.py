"""Machine translation: batches by tokens, the loss, BLEU, and translations of new files."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from featmix import rng
from featmix.augment.augmented import Augmented, Plan
from featmix.augment.method import Augmentation
from featmix.config.schema import Config
from featmix.console import warn
from featmix.errors import FeatmixError
from featmix.settings import Settings, setting
from featmix.tasks.translation.dynamic_conv import DynamicConv
from featmix.tasks.translation.stage import read_subwords, subword_stage
from featmix.tasks.translation.subwords import END, PADDING, UNKNOWN, vocabularies
from featmix.tasks.translation.text import (
    Pairs,
    TextSettings,
    piece_joiner,
    read_lines,
    require_extra,
    sentence_error,
)
from featmix.tasks.translation.translator import Translator, beam_search
from featmix.training.context import RunContext
from featmix.training.stage import HasStages, Stages
from featmix.training.task import Metric, StepOutput, Task, register_task
from featmix.upload import send

# A new file gets a warning if more than this fraction of its subwords is unknown.
MAX_UNKNOWN = 0.02


class Tokens(NamedTuple):
    """A split's sentences, each with its END."""

    sources: list[list[int]]
    targets: list[list[int]]


class TextBatch(NamedTuple):
    source: Tensor  # (B, S)
    target: Tensor  # (B, T)
    text: Pairs  # BLEU needs the references with the words that the vocabulary lacks


def lengths(sentences: Sequence[list[int]]) -> np.ndarray:
    return np.array([len(sentence) for sentence in sentences])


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


def bleu(translations: list[str], references: list[str]) -> float:
    """Corpus BLEU over the words between spaces, with their case, and without smoothing."""
    from sacrebleu.metrics.bleu import BLEU

    metric = BLEU(tokenize="none", smooth_method="none", force=True)
    return metric.corpus_score(translations, [references]).score


class TranslatorSettings(Settings):
    key = "translator"

    max_tokens: int = setting(
        4000,
        "The limit on a batch's source or target tokens, with padding. `train.batch_size` limits "
        "its sentences.",
        minimum=1,
    )
    label_smoothing: float = setting(
        0.1, "The weight that all wrong tokens share.", minimum=0, maximum=0.5
    )
    beam: int = setting(4, "The beam search keeps this many hypotheses.", minimum=1, maximum=100)
    length_penalty: float = setting(
        1.0,
        "A hypothesis's log-probability is divided by its length to this power.",
        minimum=0,
        maximum=10,
    )
    max_length: int = setting(
        200, "A translation has at most this many subwords.", minimum=1, maximum=2000
    )


@register_task("translation")
class Translation(HasStages, Task):
    metric = Metric("bleu", "max")
    samples, inputs = "sentence pairs", "sentences"
    static_shapes = False
    sections = {"translator": TranslatorSettings, "dataset": TextSettings}
    dataset_keys = ("source_language", "target_language", "parallel_files", "merges")
    eval_keys = (
        "translator.beam",
        "translator.length_penalty",
        "translator.max_length",
        "dataset.parallel_files",
    )

    def suits(self, method: Augmentation) -> bool:
        return method.method_name() == "moex" or super().suits(method)

    def why_unsuitable(self, method: Augmentation) -> str:
        if method.method_name() == "label_smoothing":
            return "it is for class labels; for tokens, set translator.label_smoothing."
        return "it is defined for images, and a sentence has no grid and no class."

    def check_config(self, config: Config) -> None:
        if config.train.drop_last:
            raise FeatmixError("train.drop_last does not suit batches by tokens. Set it to false.")
        if config.backbone.weights is not None or config.pretraining_config():
            raise FeatmixError(
                "A translation run starts from scratch, as its embeddings belong to its own "
                "subwords. Leave out backbone.weights and pretraining."
            )

    def stages(self, context: RunContext, earlier: Stages) -> Stages:
        return {"subwords": subword_stage(context, context.config.section(TextSettings).merges)}

    def use_stages(self, task: Task, stages: Stages) -> None:
        task.load_model_card({"subwords": read_subwords(stages["subwords"].folder)})

    def setup(self, context: RunContext) -> None:
        require_extra()
        super().setup(context)
        self.translator = context.config.section(TranslatorSettings)
        # Checks and estimates run before subwords are learned, and need only a similar network.
        blank = ["?"] * context.config.section(TextSettings).merges
        self.load_model_card({"subwords": {"merges": "", "source": blank, "target": blank}})

    @cached_property
    def _join_pieces(self) -> Callable[[str], str] | None:
        """BLEU over pieces would be far higher than over words."""
        return piece_joiner(self.context.dataset.test.targets)

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | ({"joins_pieces": True} if self._join_pieces else {})

    def model_card(self) -> dict[str, Any]:
        return super().model_card() | {"subwords": self.subwords}

    def load_model_card(self, card: dict[str, Any]) -> None:
        self.subwords = card["subwords"]
        self.source, self.target = vocabularies(self.subwords)
        self._encoded: dict[Pairs, Tokens] = {}

    def build_model(self) -> nn.Module:
        if not isinstance(backbone := self.context.backbone(), DynamicConv):
            raise FeatmixError("task=translation needs backbone=dynamic_conv.")
        return Translator(backbone, len(self.source), len(self.target))

    def example_batch(self) -> Tensor:
        # The sentences differ, so that a method can measure whether its exchange has an effect.
        tokens = [[END] * 4, [UNKNOWN] * 3 + [END]]
        return torch.tensor(tokens, device=self.context.runtime.device)

    def build_loader(self, samples: Pairs, split: str) -> Any:
        return TextLoader(samples, self._tokens(samples), self.context.runtime.device)

    def sample_weights(self, samples: Pairs) -> np.ndarray:
        return lengths(self._tokens(samples).targets)

    def batch_indices(self, samples: Pairs, epoch: int) -> list[np.ndarray]:
        source, target = map(lengths, self._tokens(samples))
        draws = rng.generator(self.data_seed, "order", epoch)
        limits = self.translator.max_tokens, self.context.config.train.batch_size
        ties = draws.random(len(samples)), target
        batches = token_batches(np.maximum(source, target), *limits, ties)
        # Shuffle each batch too, or one rank or micro-batch would always get the longer sentences.
        return [draws.permutation(batches[n]) for n in draws.permutation(len(batches))]

    def fewest_batches(self) -> int:
        """A sentence has at least a token for each word, and its END."""
        pairs = self.context.dataset.train
        words = [[len(line.split()) for line in side] for side in (pairs.sources, pairs.targets)]
        tokens = int((np.max(words, axis=0) + 1).sum())
        return max(super().fewest_batches(), tokens // self.translator.max_tokens)

    def train_step(self, net: Augmented, batch: TextBatch, plan: Plan) -> StepOutput:
        model, source, target = _translator(net), batch.source, batch.target
        with net.augment(source, None, plan, padding=source == PADDING) as mixed:
            encoded = model(mixed.images)
        tokens, weights = (target != PADDING).sum(), mixed.targets.diagonal()
        if any(map(plan.is_on, plan.draws)):
            # The decoder runs once for each target that a sentence's encoding has a share in.
            own, donor = mixed.targets.nonzero().unbind(1)
            source, encoded, target = source[own], encoded[own], target[donor]
            weights = mixed.targets[own, donor]
        losses = model.losses(source, encoded, target, self.translator.label_smoothing)
        return StepOutput((weights * losses).sum() / tokens, mixed.mixed.sum())

    def eval_batch_size(self) -> int:
        """So many sentences are sorted by length together, on any number of ranks."""
        return self.context.config.train.batch_size

    def eval_step(self, net: Augmented, batch: TextBatch) -> list[tuple[str | None, str]]:
        return list(zip(self.translate(net, batch.text.sources), batch.text.targets, strict=True))

    def compute_metrics(self, outputs: list[Any]) -> dict[str, float]:
        translations, references = zip(*(pair for batch in outputs for pair in batch), strict=True)
        if None in translations:
            return {"bleu": math.nan}
        words = self._join_pieces or str
        return {"bleu": bleu(list(map(words, translations)), list(map(words, references)))}

    def translate(self, net: Augmented, sentences: list[str]) -> list[str | None]:
        """None where the network's outputs are not finite. An empty sentence stays empty.

        An untrained network rarely ends a sentence, so `--plan` overstates the time of scoring.
        """
        settings, device = self.translator, self.context.runtime.device
        search = settings.beam, settings.max_length, settings.length_penalty
        tokens = [self.source.encode(sentence) for sentence in sentences]
        translations: list[str | None] = [""] * len(sentences)
        for indices in token_batches(lengths(tokens), settings.max_tokens, self.eval_batch_size()):
            found = beam_search(_translator(net), padded(tokens, indices, device), *search)
            for index, best in zip(indices, found, strict=True):
                if sentences[index]:
                    translations[index] = self.target.decode(best) if best else None
        return translations

    def predict(self, net: Augmented, paths: list[Path]) -> Iterator[dict[str, Any] | FeatmixError]:
        for path in paths:
            try:
                lines = dict(enumerate(read_lines(path), start=1))
            except FeatmixError as error:
                yield error
                continue
            for number in list(lines):
                if refusal := sentence_error(lines[number], path, number):
                    del lines[number]
                    yield refusal
            self._warn_of_unknown_subwords(path, lines.values())
            translations = self.translate(net, list(lines.values()))
            for (number, line), text in zip(lines.items(), translations, strict=True):
                if text is None:
                    yield FeatmixError(
                        f"{path}, line {number}: the network's output is not finite."
                    )
                else:
                    yield {"path": path, "line": number, "source": line, "translation": text}

    def _warn_of_unknown_subwords(self, path: Path, lines: Iterable[str]) -> None:
        """Text that was prepared in another way gets poor translations, and no error."""
        tokens = [token for line in lines for token in self.source.encode(line)[:-1]]
        if (unknown := tokens.count(UNKNOWN)) > MAX_UNKNOWN * len(tokens):
            warn(
                f"{path}: {unknown:,} of its {len(tokens):,} subwords are not in the training "
                "text. Check its language, and tokenise and lower-case it as that text was."
            )

    def _tokens(self, pairs: Pairs) -> Tokens:
        if pairs not in self._encoded:
            self._encoded[pairs] = Tokens(
                list(map(self.source.encode, pairs.sources)),
                list(map(self.target.encode, pairs.targets)),
            )
        return self._encoded[pairs]


def _translator(net: Augmented) -> Translator:
    assert isinstance(net.model, Translator)
    return net.model
