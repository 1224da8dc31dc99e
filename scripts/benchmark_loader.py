"""Time featmix's loader beside another, in turns: torchvision's ImageFolder with the classic PIL
transforms for each crop, and timm's `create_loader` for DeiT's recipe.

    python scripts/benchmark_loader.py --root data/CUB_200_2011 --workers 2

Both read the same files in the same order, and deliver normalised float32 batches on the device.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from timm.data import create_loader
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from featmix.data.catalog import open_dataset
from featmix.data.image_loader import make_loader
from featmix.data.settings import DatasetSettings

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
RECIPES: dict[str, dict[str, Any]] = {
    "window": {"crop": "window"},
    "resized": {"crop": "resized"},
    "deit": {
        "crop": "resized",
        "interpolation": "bicubic",
        "auto_augment": "rand-m9-mstd0.5-inc1",
        "random_erasing": 0.25,
    },
}


def image_folder(images: Any, indices: Iterable[int], transform: Any = None) -> ImageFolder:
    folder = ImageFolder(images.path(0).parents[1], transform)
    # CUB's folders hold the test images too.
    folder.samples = [(str(images.path(i)), int(images.labels[i])) for i in indices]
    return folder


def timm_loader(
    images: Any, settings: DatasetSettings, batches: list[np.ndarray], options: argparse.Namespace
) -> Any:
    """It shuffles the images itself."""
    return create_loader(
        image_folder(images, np.concatenate(batches)),
        input_size=(3, *settings.image_shape),
        batch_size=options.batch,
        is_training=True,
        interpolation=settings.interpolation,
        auto_augment=settings.auto_augment,
        re_prob=settings.random_erasing,
        re_mode=settings.erasing_mode,
        mean=MEAN,
        std=STD,
        num_workers=options.workers,
        persistent_workers=options.workers > 0,
        pin_memory=options.device.type == "cuda",
        use_prefetcher=options.prefetcher,
        device=options.device,
    )


def classic_loader(
    images: Any, settings: DatasetSettings, batches: list[np.ndarray], options: argparse.Namespace
) -> DataLoader:
    size = settings.image_size
    crop = {
        "window": [
            transforms.Resize(round(size / settings.crop_fraction)),
            transforms.RandomCrop(size),
        ],
        "resized": [transforms.RandomResizedCrop(size)],
    }[settings.crop]
    rest = [
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, STD),
    ]
    return DataLoader(
        image_folder(images, range(len(images)), transforms.Compose(crop + rest)),
        batch_sampler=[batch.tolist() for batch in batches],
        num_workers=options.workers,
        persistent_workers=options.workers > 0,
        pin_memory=options.device.type == "cuda",
    )


def images_per_second(
    batches: Iterable[Any], device: torch.device, clock: Callable[[], float]
) -> float:
    began, count = clock(), 0
    for images, *_ in batches:
        count += len(images.to(device, non_blocking=True))
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return count / (clock() - began)


def compare(recipe: str, options: argparse.Namespace) -> None:
    settings = DatasetSettings(
        name="cub", root=options.root, image_size=options.size, **RECIPES[recipe]
    )
    images = open_dataset(settings).train
    order = np.random.default_rng(0).permutation(len(images))[: options.images]
    order = order[: len(order) - len(order) % options.batch]  # timm drops a short batch
    batches = [order[at : at + options.batch] for at in range(0, len(order), options.batch)]
    rival, make_rival = (
        ("timm", timm_loader) if recipe == "deit" else ("ImageFolder", classic_loader)
    )
    other = make_rival(images, settings, batches, options)
    loader = make_loader(
        images,
        settings,
        view="train",
        mean=MEAN,
        std=STD,
        seed=0,
        device=options.device,
        workers=options.workers,
    )
    clock = time.process_time if options.cpu_time else time.perf_counter
    turns = [
        (
            images_per_second(other, options.device, clock),
            images_per_second(loader.batches(batches, epoch), options.device, clock),
        )
        for epoch in range(options.turns + 1)
    ][1:]  # the first turn starts the workers and fills the file cache
    loader.close()
    theirs, ours = map(statistics.median, zip(*turns, strict=True))
    ratios = [b / a for a, b in turns]
    print(
        f"{recipe}: {rival} {theirs:.0f}, featmix {ours:.0f} images/s; "
        f"{statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f} "
        f"over {len(turns)} turns of {len(order)} images, {options.workers} workers)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--root", required=True, help="CUB_200_2011, or its parent")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument(
        "--prefetcher", action=argparse.BooleanOptionalAction, default=True, help="timm's"
    )
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--images", type=int, help="default: the whole training set")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine; needs --workers 0"
    )
    options = parser.parse_args()
    if options.cpu_time and options.workers:
        parser.error("--cpu-time sees only this process, so it needs --workers 0")
    # Both loaders' workers have one thread each, and the main process gets no more.
    torch.set_num_threads(1)
    for recipe in options.recipes:
        compare(recipe, options)


if __name__ == "__main__":
    main()
