"""Machine translation: DynamicConv on parallel text."""

from featmix.tasks.translation import text
