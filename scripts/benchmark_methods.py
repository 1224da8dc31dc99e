"""Each method's time a step against no mixing, when it mixes in every step.

Steps with and without the method take turns. Attribute Mix is set against its head without mixing.
"""

import argparse
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from made_up_data import CLASSES, write_imagenet

from featmix.config.compose import config_from
from featmix.data.loader import LabelledBatch
from featmix.training.prepare import build_trainer, prepare_run
from featmix.training.trainer import Trainer

VIT = "backbone=timm backbone.name=deit_tiny_patch16_224"
# The overrides of the plain run, and those of the run that mixes.
PAIRS = {
    "MoEx": ("aug=none", "aug=moex aug.moex.p=1"),
    "Attribute Mix": (
        "aug=attribute_mix aug.attribute_mix.mix=false aug.attribute_mix.erased=0",
        "aug=attribute_mix aug.attribute_mix.erased=0",
    ),
    "SaliencyMix": ("aug=none", "aug=saliencymix aug.saliencymix.p=1"),
    "TransMix": (f"{VIT} aug=none", f"{VIT} aug=transmix"),
    "PuzzleMix": ("aug=none", "aug=puzzlemix"),
    "AutoMix": ("aug=none", "aug=automix"),
    "SAMix": ("aug=none", "aug=samix"),
}


def seconds_a_step(trainer: Trainer, batch: LabelledBatch, steps: range) -> float:
    began = time.perf_counter()
    for step in steps:
        values = trainer.step([batch], [1.0], step, 0.0)
    values.tolist()  # waits for the device
    return (time.perf_counter() - began) / len(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--size", type=int, default=224, help="the images' side")
    parser.add_argument("--backbone", default="resnet50", help="TransMix always gets DeiT-Tiny")
    options = parser.parse_args()
    size, steps = options.size, 5 if options.device == "cuda" else 1
    labels = torch.arange(options.batch, device=options.device) % CLASSES
    images = torch.randn(options.batch, size, size, 3, device=options.device).permute(0, 3, 1, 2)
    masks = torch.randint(4, (options.batch, size, size), device=options.device, dtype=torch.uint8)
    batch = LabelledBatch(images, labels, labels, masks)
    with TemporaryDirectory() as scratch:
        root = write_imagenet(Path(scratch), CLASSES)
        common = ["dataset=imagenet", f"dataset.root='{root}'", f"runtime.device={options.device}"]
        common += [f"backbone={options.backbone}", f"dataset.image_size={size}"]
        for name, pair in PAIRS.items():
            runs = [prepare_run(config_from(common + typed.split())) for typed in pair]
            trainers = [build_trainer(run.context) for run in runs]
            with trainers[0].runtime.configured():
                for trainer in trainers:
                    trainer.enter_training_mode()
                    trainer.set_lr(1e-4)
                    seconds_a_step(trainer, batch, range(2))
                turns = [
                    [seconds_a_step(trainer, batch, range(n, n + steps)) for trainer in trainers]
                    for n in range(0, options.turns * steps, steps)
                ]
            plain, mixing = map(statistics.mean, zip(*turns, strict=True))
            low, _, high = statistics.quantiles(slow / fast for fast, slow in turns)
            print(
                f"{name}: {mixing / plain:.2f} times (quartiles {low:.2f} and {high:.2f}) a plain "
                f"step of {plain * 1e3:,.0f} ms, at batch {options.batch}.",
                flush=True,
            )


if __name__ == "__main__":
    main()
