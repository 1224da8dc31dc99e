"""The built-in image datasets. Each registers itself with `@register_dataset`, as a plugin does.

`folder` reads the user's own images, with the help of `class_folders`, `lists` and their like.
"""
