"""Beam search over a batch of sentences, by the rules of fairseq's."""

import math

import torch
from torch import Tensor

from featmix.tasks.translation.model import Decoding, Translator
from featmix.tasks.translation.subwords import END, PADDING, UNKNOWN


def beam_search(
    model: Translator, source: Tensor, beam: int, max_length: int, length_penalty: float
) -> list[list[int]]:
    """Each sentence's best tokens, without END; none where the network's outputs are not finite.

    A hypothesis finishes when it ends among a step's `beam` best. A sentence leaves the batch with
    its `beam`-th, so its result does not depend on the others.
    """
    decoding, device = Decoding(model, source), source.device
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
        for row, score, hypothesis in zip(*(each.tolist() for each in ended), strict=True):
            finished[active[row]].append((score / (length + 1) ** length_penalty, hypothesis))
        going = [row for row, sentence in enumerate(active) if len(finished[sentence]) < beam]
        if not going:
            break

        active, rows = [active[row] for row in going], torch.tensor(going, device=device)
        scores, ranks = best.masked_fill(ends, -math.inf)[rows].topk(min(beam, best.shape[1]))
        parents, chosen = parents[rows].gather(1, ranks), chosen[rows].gather(1, ranks)
        decoding.keep(rows, (rows[:, None] * tokens.shape[1] + parents).flatten())
        tokens = torch.cat([tokens[rows[:, None], parents], chosen[..., None]], 2)
    return [max(each)[1] if each else [] for each in finished]
