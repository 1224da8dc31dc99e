"""Object detection: Faster R-CNN on Pascal VOC."""

import re

from featmix.augment.method import Augmentation, Phase
from featmix.data.settings import PIXEL_KEYS, DatasetSettings, register_dataset
from featmix.errors import FeatmixError
from featmix.settings import Settings, setting
from featmix.training.task_settings import TaskSettings, register_task


class DetectorSettings(Settings):
    key = "detector"

    channels: int = setting(256, "Width of the feature pyramid.", minimum=1, maximum=4096)
    hidden: int = setting(1024, "Width of the box head's two layers.", minimum=1, maximum=16384)
    smallest_anchor: int = setting(
        32, "Side in pixels on the finest level; it doubles on each of the next four.", minimum=1
    )
    proposals: int = setting(1000, "Regions proposed for an image.", minimum=1, maximum=100_000)
    regions: int = setting(
        512, "Proposals of an image that the box head learns from.", minimum=4, maximum=100_000
    )
    min_score: float = setting(0.05, "Detections below it are dropped.", minimum=0, below=1)
    freeze: bool = setting(
        True,
        "Keep the starting weights of the stem, the first stage and every BatchNorm.",
        needs_weights=True,
    )


class VocSettings(DatasetSettings):
    smallest_scale: float = setting(
        0.6,
        "For detection, a training image's short side is drawn from this fraction of "
        "`image_size` to all of it.",
        above=0,
        maximum=1,
    )
    train_split: str | None = setting(
        None, "VOC's lists to train on. Default: `2007/trainval+2012/trainval`."
    )
    test_split: str | None = setting(None, "VOC's lists to test on. Default: `2007/test`.")

    def check(self) -> None:
        super().check()
        if self.task == "detection" and not isinstance(self.image_size, int):
            raise FeatmixError(
                f"dataset.image_size={self.image_size} is not allowed: a detector's images keep "
                "their shape, so give the short side alone."
            )
        for name, split in (("train_split", self.train_split), ("test_split", self.test_split)):
            lists = [] if split is None else split.split("+")
            if not all(re.fullmatch(r"(2007|2012)/[\w-]+", each) for each in lists):
                raise FeatmixError(
                    f"dataset.{name}={split} must name lists of 2007 or 2012, as in 2012/val or "
                    "2007/trainval+2012/trainval."
                )


@register_task("detection")
class DetectionSettings(TaskSettings):
    implementation = "featmix.tasks.detection.task:Detection"
    samples = "boxes"
    provides = frozenset({"grid"})
    static_shapes = False
    sections = {"detector": DetectorSettings, "dataset": VocSettings}
    dataset_keys = (*PIXEL_KEYS, "smallest_scale", "train_split", "test_split")
    eval_keys = ("dataset.test_split", "detector.min_score")
    metric_titles = {"map07": "11-point mAP at IoU 0.5 (%)"}

    def why_unsuitable(self, method: Augmentation) -> str:
        if method.acts_in_eval:
            return "it changes the network at test time too, so the starting weights no longer fit."
        reason = "it changes an image's one class label, and a detector learns from boxes"
        if method.phase == Phase.ERASE:
            reason = "it can hide an object whose box is still a target"
        elif method.phase <= Phase.MIX:
            reason = "it covers objects with another image, and brings no boxes along"
        start = f"pretraining.aug={method.method_name()}"
        if method.stage_revisions:
            start = "backbone.weights=RUN"
        return f"{reason}. To start from a backbone that was trained with it, use {start}."


register_dataset("voc", task="detection")("featmix.tasks.detection.voc:read")
