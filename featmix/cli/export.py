"""featmix export: a run's model as a folder that timm or featmix loads."""

import argparse
from pathlib import Path

from featmix.backbones.weights import ExportFolder
from featmix.cli.arguments import add_trained_run
from featmix.console import say
from featmix.errors import FeatmixError
from featmix.files import is_output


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
    _clear_unfinished_export(out)

    from featmix.inference.export import export  # imports torch
    from featmix.inference.load import load_trained

    trained = load_trained(options.run.expanduser(), options.weights, ["runtime.device=cpu"])
    not_in_timm, difference, card = export(trained, out)
    say(f"Wrote {trained.description} to {out}.")
    say(f"Loaded again, they give the run's logits: the largest difference is {difference:.1g}.")
    if not_in_timm:
        say(f"timm has no {' or '.join(not_in_timm)}. Load it with featmix.load_run({str(out)!r}).")
        return 0
    say(f"Load it with timm.create_model({f'local-dir:{out}'!r}, pretrained=True).")
    if pixel_range := card["decoding"].get("pixel_range"):
        say(f"The run scales deep images from the range {pixel_range}. timm's transform does not.")
    return 0


def _clear_unfinished_export(out: Path) -> None:
    """Refuse a folder that holds anything else."""
    folder, found = ExportFolder(out), set(out.glob("[!.]*"))
    parts = {folder.model, folder.augmentations, folder.seen, folder.config}
    if out.is_file() or found - {path for path in parts if is_output(path)}:
        raise FeatmixError(
            f"--out {out} exists, and is no empty folder. Remove it, or give another."
        )
    for path in found:
        path.unlink()
