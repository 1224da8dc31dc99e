"""featmix export: a run's model as a folder that timm or featmix loads."""

import argparse
from pathlib import Path

from featmix.cli.arguments import add_trained_run
from featmix.console import say
from featmix.inference.export import export


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="featmix export",
        description="Write a run's model as safetensors with timm's config, and check that these "
        "files give the run's logits.",
    )
    add_trained_run(parser)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new or empty folder"
    )
    options = parser.parse_args(arguments)
    out: Path = options.out.expanduser()
    description, not_in_timm, difference, pixel_range = export(
        options.run.expanduser(), options.weights, out
    )
    say(f"Wrote {description} to {out}.")
    say(f"Loaded again, they give the run's logits: the largest difference is {difference:.1g}.")
    if not_in_timm:
        say(f"timm has no {' or '.join(not_in_timm)}. Load it with featmix.load_run({str(out)!r}).")
        return 0
    say(f"Load it with timm.create_model({f'local-dir:{out}'!r}, pretrained=True).")
    if pixel_range:
        say(f"The run scales deep images from the range {pixel_range}. timm's transform does not.")
    return 0
