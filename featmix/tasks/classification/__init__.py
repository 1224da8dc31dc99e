"""One class for each image."""

from featmix.data.settings import register_dataset
from featmix.training.task_settings import TaskSettings, register_task


@register_task("classification")
class ClassificationSettings(TaskSettings):
    implementation = "featmix.tasks.classification.task:Classification"
    provides = frozenset({"grid", "labels", "eval_hooks"})
    metric_titles = {"mce": "mCE (%)"}


for _name in ("digits", "cifar10", "cifar100", "imagenet", "cub", "aircraft", "cars", "folder"):
    register_dataset(_name)(f"featmix.datasets.{_name.rstrip('01')}:read")
