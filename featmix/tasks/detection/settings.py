"""The `detector` section of the config. Imports no torch."""

from dataclasses import dataclass
from typing import ClassVar

from featmix.settings import Settings, setting


@dataclass(kw_only=True)
class DetectorSettings(Settings):
    key: ClassVar[str] = "detector"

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
        True, "Keep the starting weights of the stem, the first stage and every BatchNorm."
    )
