"""One class for each audio clip: image networks on log-mel spectrograms."""

from featmix.tasks.speech import datasets, task

# Importing these modules registers their parts.
__all__ = ["datasets", "task"]
