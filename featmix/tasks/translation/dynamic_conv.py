"""DynamicConv (Wu, Fan, Baevski, Dauphin and Auli, 2019), as fairseq's `lightconv_iwslt_de_en`.

Features are (B, T, C), and sentences are padded on the right.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from featmix.backbones.settings import register_backbone
from featmix.errors import FeatmixError

WIDEST_KERNEL = 31


class LayerSizes(NamedTuple):
    width: int
    hidden: int
    heads: int
    dropout: float
    weight_dropout: float  # on the weights of convolutions and attention


class Memory(NamedTuple):
    """The encoder's output, as one decoder layer attends to it."""

    keys: Tensor  # (B, heads, S, C / heads)
    values: Tensor
    visible: Tensor  # (B, 1, 1, S)


def linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def by_head(x: Tensor, heads: int) -> Tensor:
    """(B, T, C) to (B, heads, T, C / heads)."""
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


class Positions(nn.Module):
    """Scales embeddings, and adds sinusoids."""

    def forward(self, x: Tensor, start: int = 0) -> Tensor:
        _, length, width = x.shape
        rates = torch.linspace(0, -math.log(10_000), width // 2, device=x.device).exp()
        angles = torch.arange(start, start + length, device=x.device)[:, None] * rates
        return x * math.sqrt(width) + torch.cat([angles.sin(), angles.cos()], 1)


class Convolution(nn.Module):
    """Each position predicts the weights of its neighbours. Beyond the ends are zeros."""

    def __init__(self, shape: LayerSizes, kernel: int, causal: bool) -> None:
        super().__init__()
        self.heads, self.before = shape.heads, kernel - 1 if causal else kernel // 2
        self.input = linear(shape.width, shape.width)
        self.kernels = linear(shape.width, shape.heads * kernel, bias=False)
        self.dropout = nn.Dropout(shape.weight_dropout)
        self.output = linear(shape.width, shape.width)

    def forward(self, x: Tensor, padding: Tensor | None = None) -> Tensor:
        x, length = self.input(x), x.shape[1]
        if padding is not None:
            x = x.masked_fill(padding[..., None], 0)
        # Reading padded rows back one element shorter shifts row i by i, which gives a band matrix.
        rows = F.pad(self._weights(x), (0, length)).flatten(2)[..., :-length]
        band = rows.unflatten(2, (length, -1))[..., self.before : self.before + length]
        return self.output((band @ by_head(x, self.heads)).transpose(1, 2).flatten(2))

    def step(self, x: Tensor, past: Tensor | None) -> tuple[Tensor, Tensor]:
        """A causal convolution's output for one more position (B, 1, C), and the next `past`."""
        x = self.input(x)
        window = x if past is None else torch.cat([past[:, -self.before :], x], 1)
        weights = self._weights(x)[..., -window.shape[1] :]
        summed = (weights.mT * by_head(window, self.heads)).sum(2)
        return self.output(summed.flatten(1)[:, None]), window

    def _weights(self, x: Tensor) -> Tensor:
        return self.dropout(by_head(self.kernels(x), self.heads).float().softmax(3))


class Attention(nn.Module):
    def __init__(self, shape: LayerSizes) -> None:
        super().__init__()
        self.heads, self.dropout = shape.heads, shape.weight_dropout
        self.query, self.key, self.value, self.output = (
            linear(shape.width, shape.width) for _ in range(4)
        )

    def memory(self, encoded: Tensor, padding: Tensor) -> Memory:
        keys, values = (by_head(layer(encoded), self.heads) for layer in (self.key, self.value))
        return Memory(keys, values, ~padding[:, None, None])

    def forward(self, x: Tensor, memory: Memory) -> Tensor:
        """`x` may have several adjacent rows for each sentence, as a beam has."""
        queries = by_head(self.query(x).view(len(memory.keys), -1, x.shape[2]), self.heads)
        dropout = self.dropout if self.training else 0.0
        attended = F.scaled_dot_product_attention(queries, *memory, dropout_p=dropout)
        return self.output(attended.transpose(1, 2).reshape(x.shape))


class ConvLayer(nn.Module):
    def __init__(self, shape: LayerSizes, index: int, causal: bool) -> None:
        super().__init__()
        width, hidden = shape.width, shape.hidden
        self.convolution = Convolution(shape, min(2 ** (index + 2) - 1, WIDEST_KERNEL), causal)
        self.feed_forward = nn.Sequential(linear(width, hidden), nn.ReLU(), linear(hidden, width))
        self.convolution_norm, self.feed_forward_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(shape.dropout)


class EncoderLayer(ConvLayer):
    def __init__(self, shape: LayerSizes, index: int) -> None:
        super().__init__(shape, index, causal=False)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        x = self.convolution_norm(x + self.dropout(self.convolution(x, padding)))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x)))


class DecoderLayer(ConvLayer):
    def __init__(self, shape: LayerSizes, index: int) -> None:
        super().__init__(shape, index, causal=True)
        self.attention, self.attention_norm = Attention(shape), nn.LayerNorm(shape.width)

    def forward(self, x: Tensor, encoded: Tensor, padding: Tensor) -> Tensor:
        return self._finish(x, self.convolution(x), self.attention.memory(encoded, padding))

    def step(self, x: Tensor, memory: Memory, past: Tensor | None) -> tuple[Tensor, Tensor]:
        convolved, past = self.convolution.step(x, past)
        return self._finish(x, convolved, memory), past

    def _finish(self, x: Tensor, convolved: Tensor, memory: Memory) -> Tensor:
        x = self.convolution_norm(x + self.dropout(convolved))
        x = self.attention_norm(x + self.dropout(self.attention(x, memory)))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x)))


class DynamicConv(nn.Module):
    """From embeddings to features; the embeddings themselves depend on a run's subwords."""

    def __init__(self, shape: LayerSizes, encoder_layers: int, decoder_layers: int) -> None:
        super().__init__()
        _check(shape, encoder_layers, decoder_layers)
        self.width = shape.width
        self.stem, self.target_positions = Positions(), Positions()
        self.dropout = nn.Dropout(shape.dropout)
        self.encoder = nn.ModuleList(EncoderLayer(shape, n) for n in range(encoder_layers))
        self.decoder = nn.ModuleList(DecoderLayer(shape, n) for n in range(decoder_layers))
        self.feature_info = [{"module": f"encoder.{n}"} for n in range(encoder_layers)]

    def forward(self, source: Tensor, padding: Tensor) -> Tensor:
        """The encoder's output."""
        x = self.dropout(self.stem(source))
        for layer in self.encoder:
            x = layer(x, padding)
        return x

    def decode(self, target: Tensor, encoded: Tensor, padding: Tensor) -> Tensor:
        """`padding` is that of the source. A causal convolution never sees the target's padding."""
        x = self.dropout(self.target_positions(target))
        for layer in self.decoder:
            x = layer(x, encoded, padding)
        return x


@register_backbone("dynamic_conv", task="translation")
def dynamic_conv(
    num_classes: int,
    width: int = 512,
    hidden: int = 1024,
    heads: int = 4,
    encoder_layers: int = 7,
    decoder_layers: int = 6,
    dropout: float = 0.3,
    weight_dropout: float = 0.1,
) -> DynamicConv:
    shape = LayerSizes(width, hidden, heads, dropout, weight_dropout)
    return DynamicConv(shape, encoder_layers, decoder_layers)


def _check(shape: LayerSizes, *layers: int) -> None:
    if not all(1 <= size <= 16_384 for size in shape[:3]) or not all(1 <= n <= 64 for n in layers):
        raise FeatmixError(
            "In backbone.options, width, hidden and heads must be from 1 to 16,384, and the "
            "numbers of layers from 1 to 64."
        )
    if shape.width % math.lcm(2, shape.heads):
        raise FeatmixError(
            f"backbone.options.width={shape.width} must be even, and a multiple of the "
            f"{shape.heads} heads."
        )
    if not (0 <= shape.dropout < 1 and 0 <= shape.weight_dropout < 1):
        raise FeatmixError("In backbone.options, a dropout must be at least 0 and below 1.")
