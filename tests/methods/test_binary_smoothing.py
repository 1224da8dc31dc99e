from dataclasses import replace

import pytest
import torch

from featmix import Augmented, LabelSmoothing
from featmix.config.compose import config_from
from featmix.data.catalog import open_dataset
from featmix.training.prepare import prepare_run


def test_one_logit_is_smoothed_towards_a_half():
    net = Augmented(torch.nn.Linear(2, 1), [LabelSmoothing()], num_classes=1)
    targets = net(torch.zeros(2, 2), torch.tensor([[0.0], [1.0]]))[1]
    torch.testing.assert_close(targets, torch.tensor([[0.05], [0.95]]))


@pytest.mark.parametrize(("classes", "revision"), [(["yes"], 2), (["no", "yes"], 1)])
def test_only_a_run_with_one_logit_gets_another_hash(classes, revision):
    config = config_from(["aug=label_smoothing"])
    dataset = replace(open_dataset(config.dataset), classes=classes)
    assert prepare_run(config, dataset=dataset).identity["revisions"]["label_smoothing"] == revision
