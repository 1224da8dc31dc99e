# sequences.py:  featmix train --plugin sequences.py dataset=counting backbone=tagger optim=adam
# A task without images: batches of varying size and length, and a loss that weights tokens alike.
import hashlib

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import featmix

TOKENS, PADDING = 12, -100


class Sequences(featmix.SampleSet):
    noun = "sequence"

    def __init__(self, sequences):
        self.sequences, self.labels = sequences, np.zeros(len(sequences), dtype=np.int64)

    def name(self, index):
        return str(index)

    def load(self, index):
        return self.sequences[index]

    def subset(self, indices):
        return Sequences([self.sequences[index] for index in indices])

    def fingerprint(self):
        return hashlib.sha256(repr(self.sequences).encode()).hexdigest()[:16]


@featmix.register_dataset("counting", task="next_token")
def counting(settings):
    def split(seed, count):
        spans = np.random.default_rng(seed).integers([0, 2], [TOKENS, 9], (count, 2)).tolist()
        return Sequences([[(first + n) % TOKENS for n in range(size)] for first, size in spans])

    classes = [str(token) for token in range(TOKENS)]
    return featmix.Dataset(name="counting", classes=classes, train=split(0, 60), test=split(1, 20))


@featmix.register_backbone("tagger", task="next_token")
def tagger(num_classes, width: int = 16):
    return nn.Sequential(nn.Embedding(TOKENS, width), nn.Linear(width, num_classes))


class Loader:
    def __init__(self, samples, device):
        self.samples, self.device = samples, device

    def batches(self, index_batches, epoch):
        for indices in index_batches:
            rows = [torch.tensor(self.samples.load(index)) for index in indices]
            padded = nn.utils.rnn.pad_sequence(rows, True, PADDING).to(self.device)
            yield {"source": padded[:, :-1].clamp(min=0), "target": padded[:, 1:]}

    def close(self):
        pass


@featmix.register_task("next_token")
class NextToken(featmix.Task):
    metric = featmix.Metric("token_error", "min")
    samples, inputs, static_shapes = "sequences", "tokens", False
    max_tokens: int = featmix.setting(40, "tokens in a batch, about", minimum=10)

    def example_batch(self):
        return torch.zeros(2, 4, dtype=torch.int64, device=self.context.runtime.device)

    def build_loader(self, samples, split):
        return Loader(samples, self.context.runtime.device)

    def sample_weights(self, samples):
        return np.array([len(each) - 1 for each in samples.sequences])

    def batch_indices(self, samples, epoch):
        lengths = self.sample_weights(samples)
        order = lengths.argsort(kind="stable")
        number = lengths[order].cumsum() // self.max_tokens
        shuffled = np.random.default_rng([self.data_seed, epoch]).permutation(np.unique(number))
        return [order[number == each] for each in shuffled]

    def train_step(self, net, batch, plan):
        with net.augment(batch["source"], None, plan) as mixed:
            logits = net.model(mixed.images)
        return featmix.StepOutput(F.cross_entropy(logits.float().mT, batch["target"]))

    def eval_step(self, net, batch):
        is_wrong = net(batch["source"]).argmax(2) != batch["target"]
        return is_wrong[batch["target"] != PADDING].cpu()

    def compute_metrics(self, outputs):
        return {"token_error": 100 * torch.cat(outputs).double().mean().item()}
