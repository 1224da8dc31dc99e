"""One class for each audio clip: image networks on log-mel spectrograms."""

from featmix.tasks.speech import datasets, task  # noqa: F401 - These register themselves.
