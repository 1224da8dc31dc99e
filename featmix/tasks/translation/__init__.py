"""Machine translation: DynamicConv on parallel text."""

from featmix.tasks.translation import dynamic_conv, task, text  # noqa: F401 - These register themselves.
