"""One class for each image."""

from featmix.data.settings import register_dataset

for _name in ("digits", "cifar10", "cifar100", "imagenet", "cub", "aircraft", "cars", "folder"):
    register_dataset(_name)(f"featmix.datasets.{_name.rstrip('01')}:read")
