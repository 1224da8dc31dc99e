"""One class for each 3D shape: PointNet++ on ModelNet's meshes."""

from featmix.tasks.shapes import modelnet, pointnet, task

# Importing these modules registers their parts.
__all__ = ["modelnet", "pointnet", "task"]
