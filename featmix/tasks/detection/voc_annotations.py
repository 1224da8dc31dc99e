"""One image's boxes, from its XML file in Pascal VOC's format."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from featmix.data.decode import decode
from featmix.data.samples import Unreadable
from featmix.errors import did_you_mean
from featmix.tasks.detection.samples import Boxes

CLASSES = (  # noqa: SIM905
    "aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike "
    "person pottedplant sheep sofa train tvmonitor"
).split()
MAX_BYTES = 10 << 20
# As a fraction of the image's side. Boxes that overshoot by less are clipped.
MOST_OVERSHOOT = 0.1


class UnreadableAnnotation(Unreadable):
    noun = "annotation"


def read_boxes(path: Path, image: Path) -> Boxes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is above the limit of {MAX_BYTES >> 20} MiB")
        return _boxes(ElementTree.parse(path).getroot(), image)
    except Unreadable:
        raise
    except FileNotFoundError:
        raise UnreadableAnnotation.at(path, "it is missing") from None
    except (ElementTree.ParseError, LookupError) as error:
        raise UnreadableAnnotation.at(path, f"it is not well-formed XML ({error})") from None
    except (OSError, ValueError) as error:
        raise UnreadableAnnotation.at(path, getattr(error, "strerror", "") or str(error)) from None


def _boxes(root: ElementTree.Element, image: Path) -> Boxes:
    if root.tag != "annotation":
        raise ValueError(f"it holds <{root.tag}>, not <annotation>")
    width, height = (round(_number(root, f"size/{side}", "0")) for side in ("width", "height"))
    if min(width, height) <= 0:  # as some labelling tools write it
        width, height = decode(image).size
    # A person's head, hands and feet lie inside its <object>, and are no objects themselves.
    objects = root.findall("object")
    corners = np.array([_corners(each, width, height) for each in objects]).reshape(-1, 4)
    classes = np.array([_class(each) for each in objects], dtype=np.int64)
    difficult = np.array([_number(each, "difficult", "0") for each in objects], dtype=bool)
    return Boxes(corners, classes, difficult, (width, height), image)


def _class(element: ElementTree.Element) -> int:
    name = element.findtext("name", "").strip()
    if name.lower() not in CLASSES:
        hint = did_you_mean(name.lower(), CLASSES).rstrip("?").replace(" Did you mean", "; perhaps")
        raise ValueError(f"{name[:40]!r} is none of VOC's 20 classes{hint}")
    return CLASSES.index(name.lower())


def _corners(element: ElementTree.Element, width: int, height: int) -> np.ndarray:
    stated = [_number(element, f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax")]
    # The file counts pixels from 1, and includes both ends.
    fractions = np.subtract(stated, (1, 1, 0, 0)) / (width, height, width, height)
    clipped = fractions.clip(0, 1)
    if (clipped[2:] <= clipped[:2]).any() or np.abs(fractions - clipped).max() > MOST_OVERSHOOT:
        box = ", ".join(f"{edge:g}" for edge in stated)
        raise ValueError(f"the box ({box}) is empty, or not inside {width} × {height} pixels")
    return clipped


def _number(element: ElementTree.Element, tag: str, default: str = "") -> float:
    text = element.findtext(tag, "").strip() or default
    try:
        return float(np.asarray_chkfinite(float(text)))
    except ValueError:
        raise ValueError(f"<{tag}> holds {text[:40]!r}, not a number") from None
