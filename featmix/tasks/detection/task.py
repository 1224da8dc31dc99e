"""Object detection, for the one loop: Faster R-CNN's losses, and VOC's mAP."""

import math
from collections.abc import Sequence
from statistics import fmean

from torch import Tensor

from featmix.augment.plan import Plan
from featmix.augment.stack import Augmented
from featmix.data.batch import Batch
from featmix.tasks.detection.average_precision import Detections, average_precisions, match
from featmix.tasks.detection.faster_rcnn import FasterRCNN, Overflow
from featmix.training.task import Loss, Metric, Task

# One for each image of a batch; None where the network has overflowed.
Verdicts = list[dict[str, Tensor] | None]


class Detection(Task):
    metric = Metric("map07", "max")

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes

    def loss(self, net: Augmented, batch: Batch, plan: Plan) -> Loss:
        assert isinstance(net.model, FasterRCNN) and batch.objects is not None
        out = net.run(batch.images, batch.labels, plan)
        pyramid: dict[str, Tensor] = out.logits  # type: ignore[assignment]
        return Loss(net.model.losses(batch.images, pyramid, batch.objects), out.mixed.sum())

    def judge(self, net: Augmented, batch: Batch) -> Verdicts:
        pairs = zip(detect(net, batch), batch.objects or (), strict=True)
        return [None if found is None else match(found, objects) for found, objects in pairs]

    def summarise(self, verdicts: list[Verdicts]) -> dict[str, float]:
        """In per cent."""
        images = [image for batch in verdicts for image in batch if image is not None]
        if len(images) < sum(map(len, verdicts)):
            return {self.metric.name: math.nan}
        by_class = average_precisions(images)
        return {
            "map07": 100 * fmean(eleven for eleven, _ in by_class.values()),
            "map": 100 * fmean(every for _, every in by_class.values()),
            **{f"ap07_{self.classes[label]}": 100 * ap[0] for label, ap in by_class.items()},
        }


def detect(net: Augmented, batch: Batch) -> Sequence[Detections | None]:
    assert isinstance(net.model, FasterRCNN) and batch.objects is not None
    try:
        sizes = [each.size for each in batch.objects]
        return net.model.detect(batch.images, net(batch.images), sizes)
    except Overflow:
        return [None] * len(batch.objects)
