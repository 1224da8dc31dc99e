import math
from pathlib import Path

import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score

from featmix.tasks.classification.metrics import classification_metrics, sample_outputs
from featmix.tasks.classification.predict import classify_files


def metrics_of(logits, labels, batch_size=64):
    batches = zip(logits.split(batch_size), labels.split(batch_size), strict=True)
    return classification_metrics([sample_outputs(*batch) for batch in batches], logits.shape[1])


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
    metrics = metrics_of(p.log(), torch.tensor([0, 1, 5, 0]))
    assert metrics == pytest.approx(
        {
            "top1_error": 50,
            "top5_error": 25,
            "loss": -math.log(0.9 * 0.04 * 0.04 * 0.7) / 4,
            # Bins: two at 0.9 with one right; 0.5 and wrong; 0.7 and right.
            "calibration_error": 100 * (2 * 0.4 + 0.5 + 0.3) / 4,
            "mean_class_accuracy": 100 / 3,
            "macro_f1": 100 * (2 / 3) / 3,
            "roc_auc": 100 * (2.5 / 4 + 1 / 3 + 1) / 3,
        }
    )


def test_fewer_than_five_classes_and_full_confidence():
    metrics = metrics_of(torch.tensor([[99.0, 0], [99, 0]]), torch.tensor([0, 1]))
    assert metrics == {
        "top1_error": 50,
        "top5_error": 0,
        "loss": 49.5,
        "calibration_error": 50,
        "mean_class_accuracy": 50,
        "macro_f1": pytest.approx(100 / 3),
        "roc_auc": 50,
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_logits_keep_their_labels(dtype):
    """A plugin's `class_logits` returns such logits under autocast."""
    labels = torch.arange(400)
    predicted = labels.where(labels % 4 != 1, labels - 1)
    metrics = metrics_of((8 * torch.eye(400)[predicted]).to(dtype), labels)
    assert metrics["top1_error"] == 25
    assert metrics["mean_class_accuracy"] == pytest.approx(75)
    assert metrics["macro_f1"] == pytest.approx(100 * (2 / 3 + 0 + 1 + 1) / 4)
    assert metrics["loss"] == pytest.approx(math.log(math.exp(8) + 399) - 6, rel=1e-5)


def test_half_precision_logits_give_exact_probabilities():
    logits = torch.tensor([7.0, 0], dtype=torch.bfloat16)
    (row,) = classify_files([Path("a.png")], lambda _: logits, lambda x: x, ["a", "b"], 1, 1)
    assert row["probability"] == pytest.approx(1 / (1 + math.exp(-7)), abs=1e-6)


@pytest.mark.parametrize(("classes", "present"), [(2, 2), (3, 2), (7, 7), (7, 5), (120, 110)])
@pytest.mark.parametrize("kind", ["plain", "tied", "confident"])
def test_f1_and_auc_equal_scikit_learns(classes, present, kind):
    draws = torch.Generator().manual_seed(0)
    labels = classes - 1 - (present * torch.rand(900, generator=draws) ** 2).long()
    logits = torch.randn(900, classes, generator=draws) + torch.eye(classes)[labels]
    if kind == "tied":
        logits = logits[torch.randint(12, (900,), generator=draws)]
    if kind == "confident":  # A float32 softmax gives exactly 1 for many of these.
        logits *= 7
    p = logits.double().softmax(1).numpy()
    if classes == 2:
        auc = roc_auc_score(labels, p[:, 1])
    elif classes == present:
        auc = roc_auc_score(labels, p, multi_class="ovr")
    else:
        auc = roc_auc_score(torch.eye(classes)[labels][:, labels.unique()], p[:, labels.unique()])
    metrics = metrics_of(logits, labels)
    assert metrics["roc_auc"] == pytest.approx(100 * auc, abs=1e-6)
    assert metrics["macro_f1"] == pytest.approx(
        100 * f1_score(labels, p.argmax(1), average="macro")
    )


def test_one_class_alone_has_no_auc_and_only_finite_metrics():
    metrics = metrics_of(torch.eye(3), torch.tensor([1, 1, 1]))
    assert "roc_auc" not in metrics and all(map(math.isfinite, metrics.values()))
