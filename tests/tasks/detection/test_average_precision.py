from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from featmix.tasks.detection.average_precision import Detections, Objects, average_precisions, match
from featmix.tasks.detection.task import Detection


def square(place):
    return (100 * place, 0, 100 * place + 10, 10)


def matches(found, objects):
    """`found` are (box, class, score), and `objects` (box, class, difficult)."""

    def tensors(listed, last_type):
        boxes, classes, last = zip(*listed, strict=True) if listed else ((), (), ())
        corners = torch.tensor(boxes, dtype=torch.float64).reshape(-1, 4)
        return corners, torch.tensor(classes).long(), torch.tensor(last, dtype=last_type)

    detections = Detections(*tensors(found, torch.float64))
    return match(detections, Objects(*tensors(objects, torch.bool), (0, 0)))


def ranked(*places):
    return [(square(place), 0, 1 - rank / 100) for rank, place in enumerate(places)]


def plain(*places):
    return [(square(place), 0, False) for place in places]


def ap(found, objects):
    return average_precisions([matches(found, objects)])[0]


def test_a_duplicate_is_a_miss():
    # Hit, duplicate, hit: precision is 1 up to recall 1/2, and 2/3 from there.
    expected = (6 * 1 + 5 * 2 / 3) / 11, (1 + 2 / 3) / 2
    assert ap(ranked(0, 0, 1), plain(0, 1)) == pytest.approx(expected)
    assert ap(ranked(0, 0, 1)[::-1], plain(0, 1)) == pytest.approx(expected)


def test_a_later_precision_lifts_an_earlier_one():
    # Miss, hit, hit of four: precision 1/2 gives way to 2/3, up to recall 1/2.
    assert ap(ranked(9, 0, 1), plain(0, 1, 2, 3)) == pytest.approx((6 * 2 / 3 / 11, 1 / 3))


def test_a_difficult_object_need_not_be_found_and_may_be_found_twice():
    objects = [*plain(0), (square(1), 0, True)]
    assert ap(ranked(0), objects) == ap(ranked(1, 1, 0), objects) == (1, 1)
    assert ap(ranked(1, 9, 0), objects) == (0.5, 0.5)


def test_a_detection_goes_to_its_best_object_even_if_another_is_free():
    first, second = (0, 0, 10, 10), (2, 0, 12, 10)
    found = [(first, 0, 0.9), (first, 0, 0.8)]
    assert ap(found, [(first, 0, False), (second, 0, False)]) == pytest.approx((6 / 11, 0.5))
    assert ap(found, [(first, 0, True), (second, 0, False)]) == (0, 0)


def test_half_an_overlap_is_enough():
    assert ap([((0, 0, 10, 5), 0, 1)], plain(0)) == (1, 1)
    assert ap([((0, 0, 10, 4.99), 0, 1)], plain(0)) == (0, 0)


def test_a_recall_of_three_tenths_counts_at_its_point():
    assert ap(ranked(0, 1, 2), plain(*range(10))) == pytest.approx((4 / 11, 0.3))


def test_a_box_matches_only_in_its_image_and_class():
    images = [matches([(square(0), 1, 0.9)], plain(0)), matches(ranked(0), [])]
    assert average_precisions(images) == {0: (0, 0)}


def metrics(classes, outputs):
    task = Detection()
    task.context = SimpleNamespace(dataset=SimpleNamespace(classes=classes))
    return task.compute_metrics(outputs)


def test_the_mean_leaves_out_classes_without_objects_and_keeps_those_never_found():
    objects = [*plain(0, 1), (square(2), 1, False), (square(3), 2, True)]
    found = [*ranked(0), (square(3), 2, 0.9), (square(4), 3, 0.9)]
    scores = metrics(["cat", "dog", "cow", "bus"], [[matches(found, objects)]])
    expected = {"map07": 300 / 11, "map": 25, "ap07_cat": 600 / 11, "ap07_dog": 0}
    assert scores == pytest.approx(expected)


def test_an_overflow_is_not_a_low_score():
    scores = metrics(["cat"], [[matches(ranked(0), plain(0))], [None]])
    assert np.isnan(scores["map07"])


def coco(images, last):
    notes = [
        {"image_id": image, "category_id": label, "bbox": [x, y, right - x, bottom - y], last: end}
        for image, listed in enumerate(images)
        for (x, y, right, bottom), label, end in listed
    ]
    index = COCO()
    index.dataset = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": label} for label in range(3)],
        "annotations": [{"id": n + 1, "area": 1, **note} for n, note in enumerate(notes)],
    }
    index.createIndex()
    return index


@pytest.mark.parametrize("seed", range(5))
def test_both_forms_agree_with_pycocotools_where_objects_lie_apart(seed):
    """Where they overlap, COCO lets a detection go on to a free object, and VOC does not."""
    draws = np.random.default_rng(seed)
    objects = [
        [(square(place), int(draws.integers(3)), False) for place in range(draws.integers(6))]
        for _ in range(30)
    ]
    found = [
        [
            (tuple(square(place) + draws.normal(0, 1.2, 4)), int(draws.integers(3)), draws.random())
            for place in draws.integers(6, size=draws.integers(25))
        ]
        for _ in objects
    ]
    ours = average_precisions([matches(*image) for image in zip(found, objects, strict=True)])
    assert len(ours) == 3
    for label, forms in ours.items():
        count = sum(each[1] == label for image in objects for each in image)
        # The all-point form is the mean precision at each recall that can be reached.
        for form, recalls in enumerate((np.arange(11) / 10, np.arange(1, count + 1) / count)):
            theirs = COCOeval(coco(objects, "iscrowd"), coco(found, "score"), "bbox")
            theirs.params.iouThrs, theirs.params.recThrs = np.array([0.5]), recalls
            theirs.params.catIds, theirs.params.areaRng = [label], [[0, 2]]
            theirs.evaluate()
            theirs.accumulate()
            assert 0 < forms[form] == pytest.approx(theirs.eval["precision"][0, :, 0, 0, -1].mean())
