"""One class for each audio clip: image networks on log-mel spectrograms."""
