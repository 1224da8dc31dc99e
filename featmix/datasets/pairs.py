"""Files that belong to another image, told by what their path has more than that image's."""

import random
import re
from collections import defaultdict
from collections.abc import Collection

MASK_WORD = r"(masks?|seg|segmentations?|gt|ground.?truths?|trimaps?)"
# As a folder, a first word or a last word.
MASK = re.compile(
    rf"(?i)/([^/]*[_. -])?{MASK_WORD}(?=/)|(?<=/){MASK_WORD}[_-]|[_. -]*{MASK_WORD}(_\d)?$"
)
IMAGE_WORD = re.compile(r"(?i)/(images?|imgs?|rgb)(?=/)|(?<=/)(image|img)[_-]|[_-](image|img|rgb)$")
# Any first word, last word or last folder, with the pattern for dataset.ignore.
TAGS = {
    re.compile(r"(?<=/)[^\W\d_]+[_ -](?=[^/]+$)"): "*/{}*",
    re.compile(r"[_. -]+[^\W\d_]+\d*$"): "*{}.*",
    re.compile(r"/[^/]+(?=/[^/]+$)"): "*{}/*",
}
SAMPLED_FILES = 2000


def masks(paths: Collection[str]) -> dict[str, str]:
    """By mask, its image: x_mask.png belongs to x.jpg or x_scan.jpg."""
    if not re.search(MASK_WORD, "\n".join(paths).lower()):
        return {}
    stems = {path: path.rpartition(".")[0] for path in paths}
    bare = {path: MASK.sub("", stem) for path, stem in stems.items() if MASK.search(stem)}
    images = {stem: path for path, stem in stems.items() if path not in bare}
    images = {tag.sub("", stem): path for tag in TAGS for stem, path in images.items()} | images
    return {path: images[stem] for path, stem in bare.items() if stem in images}


def other_pairs(paths: Collection[str]) -> dict[str, tuple[str, str]]:
    """By the pattern of each tag or suffix that most images have a partner with, one such pair."""
    has_word = re.search("image|img|rgb", "\n".join(paths).lower())
    stems = {path: path.rpartition(".")[0] for path in paths}
    stems = {path: IMAGE_WORD.sub("", stem) for path, stem in stems.items()} if has_word else stems
    by_stem = {stem: path for path, stem in reversed(stems.items())}
    sample = random.Random(0).sample(list(paths), min(len(paths), SAMPLED_FILES))
    found = defaultdict(list)
    for path in sample:
        stem, suffix = stems[path], path.rpartition(".")[2]
        if not by_stem[stem].endswith(suffix):
            found[f"*.{suffix}"].append((path, by_stem[stem]))
        for tag, pattern in TAGS.items():
            if (added := tag.search(stem)) and (image := by_stem.get(tag.sub("", stem))):
                found[pattern.format(added[0])].append((path, image))
    least = max(2, (len(sample) - sum(map(len, found.values()))) / 2)
    return {
        pattern: min(found[pattern]) for pattern in sorted(found) if len(found[pattern]) > least
    }
