"""Machine translation: DynamicConv on parallel text."""

from featmix.tasks.translation import dynamic_conv, task, text

# Importing these modules registers their parts.
__all__ = ["dynamic_conv", "task", "text"]
