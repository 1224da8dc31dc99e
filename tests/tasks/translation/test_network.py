"""DynamicConv and its beam search, against slow and plain versions."""

from itertools import product

import numpy as np
import pytest
import torch

from featmix import create_backbone
from featmix.tasks.translation.dynamic_conv import Convolution, DynamicConv, LayerSizes
from featmix.tasks.translation.subwords import END, PADDING, SPECIAL, UNKNOWN
from featmix.tasks.translation.task import padded, token_batches
from featmix.tasks.translation.translator import DecoderState, Translator, beam_search

SHAPE = LayerSizes(width=8, hidden=16, heads=2, dropout=0.3, weight_dropout=0.1)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def translator(seed, words):
    torch.manual_seed(seed)
    return Translator(DynamicConv(SHAPE, 2, 2), 12, SPECIAL + words).eval()


def sentences(seed, sizes, tokens=12):
    draws = np.random.default_rng(seed)
    return [[*draws.integers(SPECIAL, tokens, size).tolist(), END] for size in sizes]


def batch(rows):
    return padded(rows, np.arange(len(rows)), torch.device("cpu"))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("kernel", "length"), [(3, 1), (3, 9), (7, 2), (7, 7), (31, 5)])
def test_a_convolution_is_its_definition(kernel, length, causal):
    torch.manual_seed(0)
    layer, x = Convolution(SHAPE, kernel, causal).eval(), torch.randn(2, length, 8)
    h = layer.input(x)
    weights = layer.kernels(h).view(2, length, 2, kernel).softmax(3).repeat_interleave(4, 2)
    summed = torch.zeros_like(h)
    for t, k in product(range(length), range(kernel)):
        if 0 <= (neighbour := t + k - (kernel - 1 if causal else kernel // 2)) < length:
            summed[:, t] += weights[:, t, :, k] * h[:, neighbour]
    torch.testing.assert_close(layer(x), layer.output(summed))


def test_the_default_has_the_recipes_kernels():
    with torch.device("meta"):
        net = create_backbone("dynamic_conv", 0)
    kernels = [each.convolution.kernels.out_features // 4 for each in (*net.encoder, *net.decoder)]
    assert kernels == [3, 7, 15, 31, 31, 31, 31, 3, 7, 15, 31, 31, 31]


def test_the_smoothed_loss_is_fairseqs():
    model, source, target = translator(0, 9), batch(sentences(0, [3])), batch(sentences(1, [4]))
    encoded = model(source)
    weights = torch.full((5, 12), 0.1 / 11).scatter(1, target.T, 0.9)
    expected = -(weights * model.logits(source, encoded, target)[0].log_softmax(1)).sum()
    assert model.losses(source, encoded, target, 0.1).item() == pytest.approx(expected.item())


@pytest.mark.parametrize("seed", range(3))
def test_a_loss_and_a_translation_do_not_depend_on_the_batch(seed):
    model = translator(seed, 4)
    sources, targets = sentences(seed, [1, 9, 4, 0, 6]), sentences(seed, [5, 2, 9, 3, 0], 7)

    def outputs(sources, targets):
        source = batch(sources)
        losses = model.losses(source, model(source), batch(targets), 0.1)
        return losses.tolist(), beam_search(model, source, 3, 9, 1.0)

    losses, translations = outputs(sources, targets)
    alone = [outputs([source], [target]) for source, target in zip(sources, targets, strict=True)]
    assert losses == pytest.approx([loss for (loss,), _ in alone], rel=1e-5)
    assert translations == [tokens for _, (tokens,) in alone] and all(translations)


def test_cached_decoding_agrees_with_uncached():
    model, source = translator(0, 9), batch(sentences(0, [2, 6, 4]))
    target = batch(sentences(1, [11, 11, 11]))  # longer than the widest kernel
    expected, decoding = model.logits(source, model(source), target), DecoderState(model, source)
    found = [decoding.step(tokens) for tokens in (torch.full((3,), END), *target.T[:-1])]
    torch.testing.assert_close(torch.stack(found, 1), expected.log_softmax(2))


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("seed", range(4))
def test_a_wide_beam_agrees_with_exhaustive_search(seed, penalty):
    model, sources = translator(seed, 3), sentences(seed, [1, 5, 3])
    every = [list(each) for size in range(1, 5) for each in product(range(3, 6), repeat=size)]
    targets, expected = batch([[*each, END] for each in every]), []
    for sentence in sources:
        source = batch([sentence] * len(every))
        losses = model.losses(source, model(source), targets)
        expected.append(every[(losses / (targets != PADDING).sum(1) ** penalty).argmin()])
    assert beam_search(model, batch(sources), len(every), 4, penalty) == expected


@pytest.mark.parametrize("beam", [1, 2, 4])
@pytest.mark.parametrize("seed", range(3))
def test_a_narrow_beam_agrees_with_one_over_lists(seed, beam):
    model, sources, most = translator(seed, 4), sentences(seed, [2, 6, 1, 4]), 6

    def search(source):
        live, finished = [(0.0, [])], []
        while live and len(finished) < beam:
            size, copies = len(live[0][1]), source.expand(len(live), -1)
            logits = model.logits(copies, model(copies), batch([[*t, END] for _, t in live]))
            allowed = [END] * (size > 0) + list(range(UNKNOWN + 1, 7)) * (size < most)
            pairs = zip(live, logits[:, -1].log_softmax(1).tolist(), strict=True)
            ranked = sorted((s + p[n], [*t, n]) for (s, t), p in pairs for n in allowed)[::-1]
            finished += [(s / len(t), t[:-1]) for s, t in ranked[:beam] if t[-1] == END]
            live = [each for each in ranked if each[1][-1] != END][:beam]
        return max(finished)[1]

    expected = [search(batch([source])) for source in sources]
    assert beam_search(model, batch(sources), beam, most, 1.0) == expected


@pytest.mark.parametrize("seed", range(10))
def test_batches_by_tokens_hold_each_sentence_once_and_keep_their_limits(seed):
    draws = np.random.default_rng(seed)
    sizes = draws.integers(1, 40, 200)
    one, other = (token_batches(sizes, 35, 6, [draws.random(200)]) for _ in range(2))
    assert sorted(np.concatenate(one)) == list(range(200)) and len(one) == len(other)
    assert all(len(b) == 1 or (len(b) <= 6 and len(b) * sizes[b].max() <= 35) for b in one)
    assert len(one[0]) > 1
