"""Settings that train on digits or tiny copies of ModelNet and VOC, in three steps an epoch."""

from types import SimpleNamespace

import torch

SHAPES = (
    *("dataset=modelnet10", "dataset.points=32", "train.batch_size=5", "train.epochs=2"),
    "runtime.device=cpu",
)
SPEECH = (
    *("dataset=speech_commands", "backbone=resnet20", "backbone.depth=8", "task.speech.mels=16"),
    *("dataset.seconds=0.5", "train.batch_size=5", "train.epochs=2", "runtime.device=cpu"),
)
NETWORK = ("backbone=timm", "backbone.name=test_resnet", "backbone.pretrained=false")
DETECTION = (
    *("dataset=voc", *NETWORK, "dataset.image_size=64", "optim=adam", "train.eval_every=1"),
    *("detector.channels=16", "detector.hidden=32", "detector.smallest_anchor=16"),
    *("detector.proposals=20", "detector.regions=16", "detector.min_score=0"),
    *("train.batch_size=2", "train.epochs=2", "runtime.device=cpu"),
)
SHAPE = ("width=16", "hidden=16", "heads=2", "encoder_layers=2", "decoder_layers=2")
TRANSLATION = (
    *("dataset=text_folder", "dataset.merges=10", *(f"+backbone.options.{each}" for each in SHAPE)),
    *("translator.max_length=8", "optim.warmup_steps=2", "optim.lr=0.01", "train.eval_every=1"),
    *("train.batch_size=8", "train.epochs=2", "runtime.device=cpu"),
)
DIGITS = (
    *("backbone.depth=8", "dataset.train_size=12", "dataset.test_size=3", "train.batch_size=4"),
    *("train.epochs=2", "optim.lr=0.01", "runtime.device=cpu"),
)
# The fourth step is the first sparse one.
S3N = (*DIGITS, "task=s3n", "task.s3n.sparse_after=0.5")
MGE_CNN = (*DIGITS, "task=mge_cnn")


def task_loader(task, settings, samples, split, seed=0, workers=0):
    """The task's loader, without the cost of preparing a run."""
    task.context = SimpleNamespace(
        config=SimpleNamespace(seed=seed, section=lambda kind: settings),
        runtime=SimpleNamespace(device=torch.device("cpu"), workers=workers),
        mean=(0.5,) * 3,
        std=(0.5,) * 3,
    )
    return task.build_loader(samples, split)
