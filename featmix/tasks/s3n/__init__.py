"""S3N, selective sparse sampling (Ding, Zhou, Zhu, Ye and Jiao, 2019)."""

from featmix.settings import setting
from featmix.tasks.classification import ClassificationSettings
from featmix.training.task_settings import register_task


@register_task("s3n")
class S3NSettings(ClassificationSettings):
    implementation = "featmix.tasks.s3n.task:S3N"
    passes = 3

    sparse_after: float = setting(
        0.35,
        "Fraction of the run after which each peak goes to one warp only, and testing takes just "
        "the highest and the lowest peak.",
        minimum=0,
        maximum=1,
    )
