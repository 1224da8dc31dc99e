"""MoEx as paper scripts train it: per-image torchvision transforms, eager, float32.

This is the yardstick of benchmark_training.py. It takes only CIFAR's images and the network from
featmix, and prints each epoch's images a second as JSON. On ImageNet it adds CutMix.
"""

import argparse
import json
import math
import random
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from featmix import create_backbone
from featmix.data.catalog import open_dataset
from featmix.data.settings import DatasetSettings

CIFAR_NETWORKS: dict[str, tuple[str, dict[str, Any]]] = {
    "resnet20": ("cifar_resnet", {"depth": 20}),
    "pyramidnet200": ("pyramidnet", {"depth": 200, "alpha": 240}),
}
STEMS = {"resnet20": "act1", "pyramidnet200": "bn1", "resnet50": "maxpool"}
CIFAR_P, IMAGENET_P, LAM = 0.5, 0.25, 0.9


def network(backbone: str, classes: int) -> nn.Module:
    family, shape = CIFAR_NETWORKS.get(backbone, (backbone, {}))
    return create_backbone(family, classes, **shape)


class Cifar(Dataset):
    def __init__(self, root: str, size: int) -> None:
        dataset = open_dataset(DatasetSettings(name="cifar100", root=root, train_size=size))
        self.images = dataset.train
        self.transform = _transform(transforms.RandomCrop(32, padding=4))

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(self.images.load(index)), int(self.images.labels[index])


def _transform(crop: nn.Module) -> Any:
    normalise = transforms.Normalize([0.5] * 3, [0.25] * 3)
    flip = transforms.RandomHorizontalFlip()
    return transforms.Compose([crop, flip, transforms.ToTensor(), normalise])


def cutmix(images: Tensor, perm: Tensor) -> float:
    """Paste a box in place, and return the fraction of each image that is kept."""
    side = images.shape[2]
    half = int(side * math.sqrt(random.random())) // 2
    rows, columns = (
        slice(max(centre - half, 0), centre + half) for centre in random.choices(range(side), k=2)
    )
    images[:, :, rows, columns] = patch = images[perm, :, rows, columns]
    return 1 - patch[0, 0].numel() / side**2


def with_moex(model: nn.Module, stem: str, images: Tensor, perm: Tensor) -> Tensor:
    def exchange(_module: nn.Module, _inputs: Any, x: Tensor) -> Tensor:
        mean, std = x.mean(1, keepdim=True), (x.var(1, keepdim=True) + 1e-5).sqrt()
        return (x - mean) / std * std[perm] + mean[perm]

    with model.get_submodule(stem).register_forward_hook(exchange):
        return model(images)


def parse_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--root", required=True)
    parser.add_argument("--backbone", choices=STEMS, required=True)
    parser.add_argument("--device", type=torch.device, required=True)
    for name in ("images", "batch", "epochs", "workers"):
        parser.add_argument(f"--{name}", type=int, required=True)
    return parser.parse_args()


def time_epochs(
    options: argparse.Namespace,
    model: nn.Module,
    loader: Iterable[Any],
    loss_of: Callable[[Tensor, Tensor], Tensor],
    read_every_loss: bool,
) -> None:
    torch.backends.cudnn.benchmark = True
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4, nesterov=True)
    speeds = []
    for _ in range(options.epochs):
        began = time.monotonic()
        for images, labels in loader:
            loss = loss_of(images.to(options.device), labels.to(options.device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if read_every_loss:
                loss.item()
        last_loss = loss.item()
        speeds.append(options.images / (time.monotonic() - began))
    print(json.dumps({"images_per_second": speeds, "last_loss": last_loss}))


def main() -> None:
    options = parse_options(__doc__)
    is_cifar = options.backbone in CIFAR_NETWORKS
    model = network(options.backbone, 100).to(options.device)
    loader = DataLoader(
        Cifar(options.root, options.images)
        if is_cifar
        else ImageFolder(
            Path(options.root, "train"), _transform(transforms.RandomResizedCrop(224))
        ),
        options.batch,
        shuffle=True,
        num_workers=options.workers,
        persistent_workers=options.workers > 0,
        pin_memory=options.device.type == "cuda",
    )

    def loss_of(images: Tensor, labels: Tensor) -> Tensor:
        perm = torch.randperm(len(images), device=images.device)
        kept = 1.0 if is_cifar else cutmix(images, perm)
        if random.random() < (CIFAR_P if is_cifar else IMAGENET_P):
            logits, kept = with_moex(model, STEMS[options.backbone], images, perm), kept * LAM
        else:
            logits = model(images)
        own, partners = (F.cross_entropy(logits, target) for target in (labels, labels[perm]))
        return kept * own + (1 - kept) * partners

    time_epochs(options, model, loader, loss_of, read_every_loss=True)


if __name__ == "__main__":
    main()
