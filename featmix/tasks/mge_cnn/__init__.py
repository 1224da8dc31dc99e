"""MGE-CNN, a mixture of granularity-specific experts (Zhang, Huang, Liu and Tao, 2019)."""

from featmix.settings import setting
from featmix.tasks.classification import ClassificationSettings
from featmix.training.task_settings import register_task


@register_task("mge_cnn")
class MgeCnnSettings(ClassificationSettings):
    implementation = "featmix.tasks.mge_cnn.task:MgeCnn"

    threshold: float = setting(
        0.2,
        "A crop is the box around where the activation map, scaled from 0 to 1, reaches this.",
        minimum=0,
        maximum=1,
    )
