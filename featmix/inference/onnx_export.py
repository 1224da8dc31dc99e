"""Writes a classifier as an ONNX graph, with all that its user must know beside it."""

import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from featmix.data.image_loader import Preprocess
from featmix.errors import FeatmixError
from featmix.files import write_text
from featmix.inference.load import LoadedModel

GRAPH, PREPROCESSING = "model.onnx", "preprocessing.json"
ONNX_FILES = (GRAPH, f"{GRAPH}.data", PREPROCESSING)  # Weights above 2 GB get their own file.
INPUT, OUTPUT = "images", "logits"


def require_onnx() -> None:
    # Unless this is set before its import, onnxruntime reports its use to Microsoft.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise FeatmixError(f"--onnx needs featmix's extra `onnx`: pip install {' '.join(missing)}.")


def write_onnx(model: LoadedModel, folder: Path) -> None:
    """The graph is traced from the run's own network, so it holds what acts in evaluation."""
    classifier: Any = model.task.inference_model(model.net, model.description)
    with _converting():
        program = torch.onnx.export(
            classifier,
            (model.task.example_batch(),),
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    # An export gets published, and the nodes' stack traces hold this machine's paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.save(folder / GRAPH)
    card = {**_describe(classifier.preprocess), "classes": classifier.classes}
    write_text(folder / PREPROCESSING, json.dumps(card, indent=1) + "\n")


def load_onnx(folder: Path) -> Callable[[Tensor], Tensor]:
    import onnxruntime

    with _converting():
        session = onnxruntime.InferenceSession(folder / GRAPH, providers=["CPUExecutionProvider"])

    @_converting()
    def logits(images: Tensor) -> Tensor:
        return torch.from_numpy(session.run([OUTPUT], {INPUT: images.numpy()})[0])

    return logits


@contextmanager
def _converting() -> Iterator[None]:
    """Hide the libraries' notes to their developers, and shorten their errors to the cause."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # A network's own code may raise anything while it is traced.
        cause = " ".join(str(error.__cause__ or error).split())
        raise FeatmixError(
            "Nothing was exported: the network does not convert to ONNX for every batch size "
            f"({cause:.300}). Export it without --onnx."
        ) from error
    finally:
        logging.disable(before)


def _describe(preprocess: Preprocess) -> dict[str, Any]:
    """Return the test images' preprocessing as values, and as steps in words that name them."""
    settings, decoding = preprocess.settings, preprocess.decoding
    is_whole = settings.crop == "pad"
    fraction, squash = (1, True) if is_whole else (settings.crop_fraction, settings.squash)
    reading = "Ignore its EXIF orientation, colour profile and transparency."
    if not decoding.as_stored:
        reading = "Apply its EXIF orientation and colour profile; lay any transparency on white."
    resizing = "resize = [H, W]"
    if not squash:
        resizing = "[max(H, floor(W * h / w)), max(W, floor(H * w / h))], where resize = [H, W]"
    return {
        "steps": [
            f"Decode the image to 8-bit RGB, h pixels high and w wide. {reading}",
            "In an image of more than 8 bits, pixel_range (if null, its format's) spans 0 to 255.",
            f"Resize it to {resizing}. Use the interpolation with antialiasing, as Pillow does.",
            "Cut out size = [height, width] at the centre. Round an offset of n + 0.5 to even.",
            "Divide by 255, subtract each channel's mean, and divide by its std.",
            f"The input `{INPUT}` is float32 (batch, 3, height, width). The output `{OUTPUT}` has "
            "a column for each of the classes, and its softmax gives their probabilities.",
        ],
        "upright": not decoding.as_stored,
        "pixel_range": decoding.pixel_range or None,
        "resize": [round(side / fraction) for side in settings.image_shape],
        "keep_aspect_ratio": not squash,
        "interpolation": settings.interpolation,
        "size": settings.image_shape,
        "mean": list(preprocess.mean),
        "std": list(preprocess.std),
    }
