"""One class for each 3D shape: PointNet++ on ModelNet's meshes."""
