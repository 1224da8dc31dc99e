"""One class for each image."""

from featmix.tasks.classification import task

# Importing this module registers the task.
__all__ = ["task"]
