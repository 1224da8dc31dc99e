import math

import pytest
import torch

from featmix.tasks.classification.metrics import error_metrics, sample_outputs


def test_metrics_worked_out_by_hand():
    p = torch.tensor(
        [
            [0.9, 0.02, 0.02, 0.02, 0.03, 0.01],  # right
            [0.9, 0.04, 0.02, 0.02, 0.015, 0.005],  # second
            [0.5, 0.2, 0.1, 0.1, 0.06, 0.04],  # last
            [0.7, 0.1, 0.1, 0.05, 0.03, 0.02],  # right
        ],
        dtype=torch.float64,
    )
    metrics = error_metrics(sample_outputs(p.log(), torch.tensor([0, 1, 5, 0])))
    assert metrics == pytest.approx(
        {
            "top1_error": 50,
            "top5_error": 25,
            "loss": -math.log(0.9 * 0.04 * 0.04 * 0.7) / 4,
            # Bins: two at 0.9 with one right; 0.5 and wrong; 0.7 and right.
            "calibration_error": 100 * (2 * 0.4 + 0.5 + 0.3) / 4,
            "mean_class_accuracy": 100 / 3,
        }
    )


def test_fewer_than_five_classes_and_full_confidence():
    metrics = error_metrics(
        sample_outputs(torch.tensor([[99.0, 0], [99, 0]]), torch.tensor([0, 1]))
    )
    assert metrics == {
        "top1_error": 50,
        "top5_error": 0,
        "loss": 49.5,
        "calibration_error": 50,
        "mean_class_accuracy": 50,
    }
