"""The backbone between its embeddings and its output layer, and beam search as in fairseq."""

import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featmix.tasks.translation.dynamic_conv import DecoderLayer, DynamicConv, Memory
from featmix.tasks.translation.subwords import END, PADDING, UNKNOWN


class Translator(nn.Module):
    def __init__(self, backbone: DynamicConv, source_tokens: int, target_tokens: int) -> None:
        super().__init__()
        self.backbone, width = backbone, backbone.width
        self.source_embedding = nn.Embedding(source_tokens, width)
        self.target_embedding = nn.Embedding(target_tokens, width)
        self.output = nn.Linear(width, target_tokens, bias=False)
        for layer in (self.source_embedding, self.target_embedding, self.output):
            nn.init.normal_(layer.weight, std=width**-0.5)

    def forward(self, source: Tensor) -> Tensor:
        """Tokens (B, S) to the encoder's output. Methods act within this."""
        return self.backbone(self.source_embedding(source), source == PADDING)

    def logits(self, source: Tensor, encoded: Tensor, target: Tensor) -> Tensor:
        """(B, T, V): for each token of `target`, given those before it."""
        before = self.target_embedding(F.pad(target[:, :-1], (1, 0), value=END))
        return self.output(self.backbone.decode(before, encoded, source == PADDING))

    def losses(
        self, source: Tensor, encoded: Tensor, target: Tensor, smoothing: float = 0.0
    ) -> Tensor:
        """(B,): each sentence's cross-entropy, summed over its tokens."""
        logits, size = self.logits(source, encoded, target), self.output.out_features
        by_token = F.cross_entropy(
            logits.flatten(0, 1).float(),
            target.flatten(),
            ignore_index=PADDING,
            reduction="none",
            # torch gives the true token a share of the smoothing too, and fairseq does not.
            label_smoothing=smoothing * size / (size - 1),
        )
        return by_token.view_as(target).sum(1)


class DecoderState:
    """Decodes one position at a time, with what each layer needs of the earlier ones."""

    def __init__(self, model: Translator, source: Tensor) -> None:
        self.model, self.position = model, 0
        self.layers = cast(list[DecoderLayer], list(model.backbone.decoder))
        encoded, padding = model(source), source == PADDING
        self.memories = [layer.attention.memory(encoded, padding) for layer in self.layers]
        self.pasts: dict[int, Tensor] = {}

    def step(self, tokens: Tensor) -> Tensor:
        """From each hypothesis's latest token (N,) to its next one's log-probabilities (N, V).
        All sentences have the same number of hypotheses, which are adjacent."""
        embedded = self.model.target_embedding(tokens[:, None])
        x = self.model.backbone.target_positions(embedded, self.position)
        for n, layer in enumerate(self.layers):
            x, self.pasts[n] = layer.step(x, self.memories[n], self.pasts.get(n))
        self.position += 1
        return self.model.output(x[:, 0]).float().log_softmax(1)

    def keep(self, sentences: Tensor, hypotheses: Tensor) -> None:
        """Keep only the sentences and hypotheses with these indices. `sentences` is ascending."""
        if len(sentences) < len(self.memories[0].keys):
            self.memories = [Memory(*(x[sentences] for x in memory)) for memory in self.memories]
        self.pasts = {n: past[hypotheses] for n, past in self.pasts.items()}


def beam_search(
    model: Translator, source: Tensor, beam: int, max_length: int, length_penalty: float
) -> list[list[int]]:
    """Each sentence's best tokens, without END; none where the network's outputs are not finite.

    A hypothesis finishes when it ends among a step's `beam` best. A sentence leaves the batch once
    `beam` hypotheses have finished, so its result does not depend on the other sentences.
    """
    decoding, device = DecoderState(model, source), source.device
    finished: list[list[tuple[float, list[int]]]] = [[] for _ in source]
    active = list(range(len(source)))
    tokens = torch.full((len(source), 1, 1), END, device=device)  # sentence, hypothesis, position
    scores = torch.zeros(len(source), 1, device=device)
    for length in range(max_length + 1):
        following = decoding.step(tokens[..., -1].flatten()).unflatten(0, scores.shape)
        following[..., PADDING] = following[..., UNKNOWN] = -math.inf
        if length == 0:
            following[..., END] = -math.inf
        if length == max_length:
            following[..., END + 1 :] = -math.inf
        totals, size = (scores[..., None] + following).flatten(1), following.shape[2]
        # At most `beam` of these end, so enough go on.
        best, places = totals.topk(min(2 * beam, totals.shape[1]))
        parents, chosen = places // size, places % size
        ends = chosen == END

        rows, ranks = (ends & best.isfinite())[:, :beam].nonzero().unbind(1)
        ended = (rows, best[rows, ranks], tokens[rows, parents[rows, ranks], 1:])
        for row, score, hypothesis in zip(*(x.tolist() for x in ended), strict=True):
            finished[active[row]].append((score / (length + 1) ** length_penalty, hypothesis))
        going = [row for row, sentence in enumerate(active) if len(finished[sentence]) < beam]
        if not going:
            break

        active, rows = [active[row] for row in going], torch.tensor(going, device=device)
        scores, ranks = best.masked_fill(ends, -math.inf)[rows].topk(min(beam, best.shape[1]))
        parents, chosen = parents[rows].gather(1, ranks), chosen[rows].gather(1, ranks)
        decoding.keep(rows, (rows[:, None] * tokens.shape[1] + parents).flatten())
        tokens = torch.cat([tokens[rows[:, None], parents], chosen[..., None]], 2)
    return [max(found)[1] if found else [] for found in finished]
