"""Object detection: Faster R-CNN on Pascal VOC."""
