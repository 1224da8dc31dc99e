"""One class for each 3D shape: PointNet++ on ModelNet's meshes."""

from featmix.augment.method import Augmentation
from featmix.backbones.settings import register_backbone
from featmix.data.settings import CLASS_KEYS, DatasetSettings, register_dataset
from featmix.settings import setting
from featmix.training.task_settings import TaskSettings, register_task


class MeshSettings(DatasetSettings):
    points: int = setting(1024, "Points taken from a shape's surface.", minimum=16, maximum=16384)


@register_task("shapes")
class ShapesSettings(TaskSettings):
    implementation = "featmix.tasks.shapes.task:Shapes"
    samples, inputs = "shapes", "point clouds"
    provides = frozenset({"labels"})
    static_shapes = False
    sections = {"dataset": MeshSettings}
    dataset_keys = (*CLASS_KEYS, "points")
    eval_keys = ("dataset.points",)

    def why_unsuitable(self, method: Augmentation) -> str:
        return "it is defined for images and their networks, and a point cloud has no grid."


register_backbone("pointnet2", task="shapes")("featmix.tasks.shapes.pointnet:PointNet2")
register_dataset("modelnet10", task="shapes")("featmix.tasks.shapes.modelnet:read")
register_dataset("modelnet40", task="shapes")("featmix.tasks.shapes.modelnet:read")
