"""The backbone between its embeddings and its output layer."""

from typing import cast

import torch.nn.functional as F
from torch import Tensor, nn

from featmix.tasks.translation.dynamic_conv import DecoderLayer, DynamicConv, Memory
from featmix.tasks.translation.subwords import END, PADDING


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


class Decoding:
    """Decodes one position at a time, with what each layer needs of the earlier ones."""

    def __init__(self, model: Translator, source: Tensor) -> None:
        self.model, self.position = model, 0
        self.layers = cast(list[DecoderLayer], list(model.backbone.decoder))
        encoded, padding = model(source), source == PADDING
        self.memories = [layer.attention.memory(encoded, padding) for layer in self.layers]
        self.pasts: dict[int, Tensor] = {}

    def step(self, tokens: Tensor) -> Tensor:
        """From each hypothesis's latest token (N,) to its next one's log-probabilities (N, V).
        Each sentence has as many hypotheses, which are adjacent."""
        embedded = self.model.target_embedding(tokens[:, None])
        x = self.model.backbone.target_positions(embedded, self.position)
        for n, layer in enumerate(self.layers):
            x, self.pasts[n] = layer.step(x, self.memories[n], self.pasts.get(n))
        self.position += 1
        return self.model.output(x[:, 0]).float().log_softmax(1)

    def keep(self, sentences: Tensor, hypotheses: Tensor) -> None:
        """Go on with these, by their present indices. `sentences` ascend."""
        if len(sentences) < len(self.memories[0].keys):
            self.memories = [Memory(*(x[sentences] for x in each)) for each in self.memories]
        self.pasts = {n: past[hypotheses] for n, past in self.pasts.items()}
