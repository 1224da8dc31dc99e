"""featmix export: a run's model as a folder that timm, featmix or an ONNX runtime loads."""

import argparse
from pathlib import Path

from featmix.cli.arguments import add_trained_run
from featmix.console import say
from featmix.inference.export import export
from featmix.inference.onnx_export import GRAPH, PREPROCESSING


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="featmix export",
        description="Write a run's model as safetensors with timm's config, and check its logits.",
    )
    add_trained_run(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="a new or empty folder; default: ./RUN-export"
    )
    parser.add_argument(
        "--onnx",
        action="store_true",
        help=f"also write {GRAPH} and {PREPROCESSING}",
    )
    return parser


def main(arguments: list[str]) -> int:
    options = build_parser().parse_args(arguments)
    run: Path = options.run.expanduser()
    suffix = "" if options.weights == "last" else f"-{options.weights}"
    out = Path(options.out or f"{run.resolve().name}{suffix}-export").expanduser()
    description, not_in_timm, differences, pixel_range = export(
        run, options.weights, out, options.onnx
    )
    difference = max(differences.values())
    say(f"Wrote {description} to {out}.")
    say(f"Loaded again, they give the run's logits: the largest difference is {difference:.1g}.")
    if options.onnx:
        say(
            f"onnxruntime runs {out / GRAPH} to within {differences['onnxruntime']:.1g} of torch. "
            f"{PREPROCESSING} beside it has the classes, and the steps from an image to its input."
        )
    if not_in_timm:
        say(f"timm has no {' or '.join(not_in_timm)}. Load it with featmix.load_run({str(out)!r}).")
        return 0
    say(f"Load it with timm.create_model({f'local-dir:{out}'!r}, pretrained=True).")
    if pixel_range:
        say(f"The run scales deep images from the range {pixel_range}. timm's transform does not.")
    return 0
