# mnist.py:  featmix train --plugin mnist.py dataset=mnist dataset.image_size=28 dataset.flip=false
from torchvision.datasets import MNIST

from featmix import Dataset, register_dataset


@register_dataset("mnist")
def mnist(settings) -> Dataset:
    # Without transforms: featmix crops, flips and normalises.
    train, test = (MNIST(settings.root, train=flag, download=True) for flag in (True, False))
    return Dataset(name="mnist", classes=train.classes, train=train, test=test)
