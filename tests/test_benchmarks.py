"""The benchmarks' made-up data, on which `make gpu-check` depends too."""

import pytest

from featmix.config.compose import config_from
from featmix.training.prepare import prepare_run
from scripts.made_up_data import write_cifar, write_imagenet


@pytest.mark.parametrize(
    ("name", "write", "test_images"),
    [("cifar100", write_cifar, 100), ("imagenet", write_imagenet, 4)],
)
def test_a_run_accepts_the_made_up_data_whole(name, write, test_images, tmp_path):
    data = [f"dataset={name}", f"dataset.root='{write(tmp_path, 4)}'", "train.batch_size=2"]
    dataset = prepare_run(config_from([*data, "backbone=resnet20"])).context.dataset
    assert (len(dataset.train), len(dataset.test)) == (4, test_images)
