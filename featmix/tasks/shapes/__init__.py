"""One class for each 3D shape: PointNet++ on ModelNet's meshes."""

from featmix.tasks.shapes import modelnet, pointnet, task  # noqa: F401 - These register themselves.
