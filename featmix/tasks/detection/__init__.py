"""Object detection: Faster R-CNN on Pascal VOC."""

from featmix.tasks.detection import task, voc

# Importing these modules registers their parts.
__all__ = ["task", "voc"]
