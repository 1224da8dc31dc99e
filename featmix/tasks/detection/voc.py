"""Pascal VOC 2007 and 2012 for detection. A split is named as YEAR/LIST, such as 2007/test."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from featmix.data.dataset import Counts, Dataset
from featmix.data.decode import Finding, decode, stored_size
from featmix.data.images import FileImages, ImageSet
from featmix.data.lists import read_names
from featmix.data.locate import ONE_COPY, absent, candidates, choose, plain, root_of
from featmix.data.samples import Concat, FileSamples, Unreadable, naming_file
from featmix.data.settings import DatasetSettings, register_dataset
from featmix.errors import FeatmixError
from featmix.settings import setting

# A resized copy's sides may be rounded by this many pixels.
ROUNDING = 1.5

USUAL_TRAIN, USUAL_TEST = ["2007/trainval", "2012/trainval"], ["2007/test"]
OFFICIAL_IMAGES = {
    **{"2007/train": 2501, "2007/val": 2510, "2007/trainval": 5011, "2007/test": 4952},
    **{"2012/train": 5717, "2012/val": 5823, "2012/trainval": 11540},
}
# Many people unpack each archive into a folder of the archive's name.
FOLDERS = (
    *("VOC2007", "VOC2012", "VOCdevkit", "voc", "pascalvoc"),
    *("VOCtrainval_06-Nov-2007", "VOCtest_06-Nov-2007", "VOCtrainval_11-May-2012"),
)
HOW_TO_GET = (
    "Unpack VOCtrainval_06-Nov-2007.tar, VOCtest_06-Nov-2007.tar and VOCtrainval_11-May-2012.tar "
    "from the Pascal VOC site there."
)

CLASSES = (  # noqa: SIM905
    "aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike "
    "person pottedplant sheep sofa train tvmonitor"
).split()
MAX_BYTES = 10 << 20
# A box that overshoots the image by less than this fraction of its side is clipped.
MAX_OVERSHOOT = 0.1


class VocSettings(DatasetSettings):
    smallest_scale: float = setting(
        0.6,
        "For detection, a training image's short side is drawn between this fraction of "
        "`image_size` and `image_size`.",
        above=0,
        maximum=1,
    )
    train_split: str | None = setting(
        None, "VOC's lists to train on. Default: `2007/trainval+2012/trainval`."
    )
    test_split: str | None = setting(None, "VOC's lists to test on. Default: `2007/test`.")

    def check(self) -> None:
        super().check()
        if self.task == "detection" and not isinstance(self.image_size, int):
            raise FeatmixError(
                f"dataset.image_size={self.image_size} is not allowed: a detector's images keep "
                "their shape, so give the short side alone."
            )
        for name, split in (("train_split", self.train_split), ("test_split", self.test_split)):
            lists = [] if split is None else split.split("+")
            if not all(re.fullmatch(r"(2007|2012)/[\w-]+", part) for part in lists):
                raise FeatmixError(
                    f"dataset.{name}={split} must name lists of 2007 or 2012, as in 2012/val or "
                    "2007/trainval+2012/trainval."
                )


class Boxes(NamedTuple):
    """One image's annotation."""

    corners: np.ndarray  # (K, 4) left, top, right, bottom, as fractions of the image's sides
    classes: np.ndarray  # (K,) int64
    difficult: np.ndarray  # (K,) bool
    size: tuple[int, int]  # the width and height that were annotated
    image: Path

    def main_class(self) -> int:
        """The class of the largest object."""
        areas = (self.corners[:, 2:] - self.corners[:, :2]).prod(1)
        return int(self.classes[areas.argmax()]) if len(areas) else 0

    def fits(self, width: int, height: int) -> bool:
        """Whether an image has the proportions that were annotated."""
        return abs(width * self.size[1] - height * self.size[0]) <= ROUNDING * max(self.size)


def drawn_as_stored(files: FileImages, boxes: Sequence[Boxes]) -> bool:
    """Return True if the annotated sizes show that the labelling tool ignored EXIF orientation."""
    sideways = [(boxes[at], files.read(at, stored_size)) for at in files.having(Finding.SIDEWAYS)]
    return any(drawn.fits(*size) and not drawn.fits(*size[::-1]) for drawn, size in sideways)


class BoxedImages(ImageSet):
    noun = "image"

    def __init__(self, images: ImageSet, boxes: Sequence[Boxes]) -> None:
        self.images, self.boxes = images, list(boxes)
        self.labels = np.array([drawn.main_class() for drawn in boxes], dtype=np.int64)

    def name(self, index: int) -> str:
        return self.images.name(index)

    def load(self, index: int) -> Image.Image:
        """A resized copy keeps its boxes. One that is cropped, padded or turned does not."""
        image, boxes = self.images.load(index), self.boxes[index]
        width, height = boxes.size
        if not boxes.fits(*image.size):
            raise Unreadable.at(
                boxes.image,
                f"it is {image.width} × {image.height} pixels, but its boxes were drawn on "
                f"{width} × {height}",
            )
        return image

    def subset(self, indices: np.ndarray) -> "BoxedImages":
        return BoxedImages(self.images.subset(indices), [self.boxes[index] for index in indices])

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.images.fingerprint().encode())
        for boxes in self.boxes:
            table = np.column_stack([boxes.corners, boxes.classes, boxes.difficult])
            digest.update(table.astype("<f8").tobytes() + b";")
        return digest.hexdigest()[:16]

    def present_classes(self) -> np.ndarray:
        classes = [boxes.classes for boxes in self.boxes]
        return np.unique(np.concatenate([self.labels[:0], *classes]))

    def files(self) -> list[FileSamples]:
        return self.images.files()


@register_dataset("voc", task="detection")
def voc(settings: VocSettings) -> Dataset:
    years = [folder for folder in candidates(root_of(settings), FOLDERS) if _year(folder)]
    if not years:
        raise absent(settings, "VOC2007/ImageSets/Main or VOC2012/ImageSets/Main", HOW_TO_GET)
    asked_train = settings.train_split.split("+") if settings.train_split else USUAL_TRAIN
    asked_test = settings.test_split.split("+") if settings.test_split else USUAL_TEST
    train, test, notes = asked_train, asked_test, []
    if not settings.train_split and not settings.test_split:
        train, test = _nearest_to_usual({_year(folder) for folder in years})

    errors: list[Unreadable] = []
    if any(_copies(years, part) for part in train):
        train_images, test_images = (_split(years, parts, errors) for parts in (train, test))
    else:  # Scoring needs no training images.
        test_images = _split(years, test, errors)
        train_images, notes = test_images.subset(np.arange(0)), [_no_list(years, train[0])]
    # Naming one list for both checks that the detector can learn at all.
    is_check = train == test
    shortfalls = ["It is tested on its training images."] if is_check else []
    official = None
    if {*asked_train, *asked_test} <= OFFICIAL_IMAGES.keys():
        counts = (sum(OFFICIAL_IMAGES[p] for p in parts) for parts in (asked_train, asked_test))
        official = Counts._make([*counts, len(CLASSES)])
    else:
        shortfalls.append("Its splits are read from other lists than the official ones.")
    return Dataset(
        name=settings.name,
        classes=CLASSES,
        train=train_images,
        test=test_images,
        layout=_described(train, test),
        announces_layout=train != asked_train,
        folder=years[0].parent,
        official=official,
        notes=notes,
        shortfalls=shortfalls,
        tolerated_overlap=1.0 if is_check else 0.0,
        faults=errors,
    )


def _year(folder: Path) -> str:
    """Return the folder's year, or "". A renamed folder's year follows from its images' names."""
    if not (folder / "ImageSets" / "Main").is_dir():
        return ""
    if plain(folder.name) in ("voc2007", "voc2012"):
        return plain(folder.name)[3:]
    return "2012" if any(folder.glob("JPEGImages/20??_*")) else "2007"


def _nearest_to_usual(years: set[str]) -> tuple[list[str], list[str]]:
    if "2007" not in years:  # 2012's test annotations are not public
        return ["2012/train"], ["2012/val"]
    return [part for part in USUAL_TRAIN if part[:4] in years], USUAL_TEST


def _described(train: list[str], test: list[str]) -> str:
    return f"{'+'.join(train)} for training, {'+'.join(test)} for testing"


def _split(years: list[Path], parts: list[str], errors: list[Unreadable]) -> BoxedImages:
    sets, boxes = [], []
    for part in parts:
        folder, listed = _list_of(years, part)
        names = []
        for image in read_names(listed):
            if " " in image:
                raise FeatmixError(
                    f"{listed} has the line {image[:80]!r}. It must hold one image's name a line."
                )
            stem = image.removesuffix(".jpg")
            annotation = folder / "Annotations" / f"{stem}.xml"
            try:
                boxes.append(read_boxes(annotation, folder / "JPEGImages" / f"{stem}.jpg"))
                names.append(f"{stem}.jpg")
            except Unreadable as error:
                errors.append(error)
        files = FileImages.from_names(folder / "JPEGImages", names, np.zeros(len(names)))
        is_official = len(files) == OFFICIAL_IMAGES.get(part)
        as_stored = is_official or drawn_as_stored(files, boxes[len(boxes) - len(files) :])
        files.set_decoding(as_stored=as_stored)
        sets.append(files)
    images = BoxedImages(Concat(sets), boxes)
    counts = Counter(map(images.name, range(len(images))))
    if twice := [name for name, count in counts.items() if count > 1]:
        raise FeatmixError(f"{twice[0]} is listed twice in {'+'.join(parts)}. List it once.")
    return images


def _copies(years: list[Path], part: str) -> dict[Path, Path]:
    """The part's list in each folder that has it."""
    year, _, name = part.partition("/")
    lists = {top: top / f"ImageSets/Main/{name}.txt" for top in years if _year(top) == year}
    return {folder: path for folder, path in lists.items() if path.is_file()}


def _list_of(years: list[Path], part: str) -> tuple[Path, Path]:
    copies = _copies(years, part)
    if folder := choose(copies, FOLDERS, ONE_COPY):
        return folder, copies[folder]
    raise FeatmixError(_no_list(years, part))


def _no_list(years: list[Path], part: str) -> str:
    year, _, name = part.partition("/")
    return (
        f"There is no VOC{year}/ImageSets/Main/{name}.txt in {years[0].parent}. Unpack the archive "
        "that holds it, or choose others with dataset.train_split and dataset.test_split."
    )


def read_boxes(path: Path, image: Path) -> Boxes:
    with naming_file(path):
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is above the limit of {MAX_BYTES >> 20} MiB")
        try:
            root = ElementTree.parse(path).getroot()
        except (ElementTree.ParseError, LookupError) as error:
            raise ValueError(f"it is not well-formed XML ({error})") from None
        return _boxes(root, image)


def _boxes(root: ElementTree.Element, image: Path) -> Boxes:
    if root.tag != "annotation":
        raise ValueError(f"it holds <{root.tag}>, not <annotation>")
    width, height = (round(_number(root, f"size/{side}", "0")) for side in ("width", "height"))
    if min(width, height) <= 0:  # as some labelling tools write it
        width, height = decode(image).size
    # A person's head, hands and feet lie inside its <object>, and are no objects themselves.
    objects = root.findall("object")
    corners = np.array([_corners(element, width, height) for element in objects]).reshape(-1, 4)
    classes = np.array([_class(element) for element in objects], dtype=np.int64)
    difficult = np.array([_number(element, "difficult", "0") for element in objects], dtype=bool)
    return Boxes(corners, classes, difficult, (width, height), image)


def _class(element: ElementTree.Element) -> int:
    name = element.findtext("name", "").strip()
    if name.lower() not in CLASSES:
        raise ValueError(f"{name[:40]!r} is none of VOC's 20 classes")
    return CLASSES.index(name.lower())


def _corners(element: ElementTree.Element, width: int, height: int) -> np.ndarray:
    stated = [_number(element, f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax")]
    # The file counts pixels from 1, and includes both ends.
    fractions = np.subtract(stated, (1, 1, 0, 0)) / (width, height, width, height)
    clipped = fractions.clip(0, 1)
    if (clipped[2:] <= clipped[:2]).any() or np.abs(fractions - clipped).max() > MAX_OVERSHOOT:
        box = ", ".join(f"{edge:g}" for edge in stated)
        raise ValueError(f"the box ({box}) is empty, or not inside {width} × {height} pixels")
    return clipped


def _number(element: ElementTree.Element, tag: str, default: str = "") -> float:
    text = element.findtext(tag, "").strip() or default
    try:
        return float(np.asarray_chkfinite(float(text)))
    except ValueError:
        raise ValueError(f"<{tag}> holds {text[:40]!r}, not a number") from None
