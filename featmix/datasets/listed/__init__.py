"""Images whose labels or splits are in lists. `files` finds the lists, `table` parts one into
cells, `columns` tells what they mean, `paths` finds the images, and `splits` joins it all."""
