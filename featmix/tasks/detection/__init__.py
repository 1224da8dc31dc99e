"""Object detection: Faster R-CNN on Pascal VOC."""

from featmix.tasks.detection import task, voc  # noqa: F401 - These register themselves.
