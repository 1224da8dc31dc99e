"""What MoEx and Attribute Mix add to a ResNet-50 step at 224 px, when they mix in every step.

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
from featmix.data.loader import Batch
from featmix.training.prepare import build_trainer, prepare_run
from featmix.training.trainer import Trainer

PAIRS = {
    "MoEx": ("aug=none", "aug=moex aug.moex.p=1"),
    "Attribute Mix": (
        "aug=attribute_mix aug.attribute_mix.mix=false aug.attribute_mix.erased=0",
        "aug=attribute_mix aug.attribute_mix.erased=0",
    ),
}


def seconds_a_step(trainer: Trainer, batch: Batch, steps: int) -> float:
    began = time.perf_counter()
    for step in range(steps):
        values = trainer.step([batch], [1.0], step, 0.0)
    values.tolist()  # waits for the device
    return (time.perf_counter() - began) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    steps = 5 if options.device == "cuda" else 1
    labels = torch.arange(options.batch, device=options.device) % CLASSES
    images = torch.randn(options.batch, 224, 224, 3, device=options.device).permute(0, 3, 1, 2)
    masks = torch.randint(4, (options.batch, 224, 224), device=options.device, dtype=torch.uint8)
    batch = Batch(images, labels, labels, masks)
    with TemporaryDirectory() as scratch:
        root = write_imagenet(Path(scratch), CLASSES)
        common = ["dataset=imagenet", f"dataset.root='{root}'", f"runtime.device={options.device}"]
        for name, pair in PAIRS.items():
            runs = [prepare_run(config_from(common + typed.split())) for typed in pair]
            trainers = [build_trainer(run.context) for run in runs]
            with trainers[0].runtime.configured():
                for trainer in trainers:
                    trainer.enter_training_mode()
                    trainer.set_lr(1e-4)
                    seconds_a_step(trainer, batch, 2)
                turns = [
                    [seconds_a_step(trainer, batch, steps) for trainer in trainers]
                    for _ in range(options.turns)
                ]
            low, middle, high = statistics.quantiles(mixing / plain - 1 for plain, mixing in turns)
            step = statistics.median(plain for plain, _ in turns)
            print(
                f"{name} adds {middle:+.1%} (quartiles {low:+.1%} and {high:+.1%}) to a step of "
                f"{step * 1e3:,.0f} ms, at batch {options.batch}.",
                flush=True,
            )


if __name__ == "__main__":
    main()
