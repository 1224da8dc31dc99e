"""Takes real training steps in every cell of every table, on a few images and its own network."""

import argparse
import os
import shutil
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

from featmix.cli.main import main as featmix
from featmix.files import CONF_DIR
from featmix.report.table_file import table_paths

TINY = ("dataset.test_size=2", "train.epochs=1", "seed=0", "wandb.mode=disabled")
POOL_IMAGES = 4


def shrinking(table_text: str, pool: Path) -> list[str]:
    """An override without effect is refused, so each goes only to the tables that use it."""
    # SelfNorm's gates normalise over the batch alone, and over two images their gradients explode.
    batch = 8 if "selfnorm" in table_text else 2
    images = 2 * batch
    if "imbalance" in table_text:  # Its rarest class keeps one image in a hundred.
        batch, images = 128, 1000
    if "needs: dataset" in table_text:
        return [*TINY, "dataset=digits"]
    overrides = [*TINY, f"train.batch_size={batch}", f"dataset.train_size={images}"]
    # At a recipe's own learning rate, so few images a step can make a deep network overflow.
    overrides.append("optim.lr=1e-4")
    if "min_lr" in table_text:
        overrides.append("optim.min_lr=0")
    if "long_tail" in table_text:
        overrides.append("optim.warmup_lr=0")
    if "pretraining" in table_text:
        overrides.append("dataset.image_size=64")
        recipe = [line for line in overrides if not line.startswith(("seed", "wandb"))]
        overrides += [f"+pretraining.overrides.{line}" for line in recipe]
        overrides.append("detector.regions=16")
    elif "imagenet" in table_text or "attribute_mix" in table_text:
        overrides += ["dataset.image_size=64", "backbone.pretrained=false"]
    if "iwslt14" in table_text:
        overrides.append("translator.max_length=4")
    if "attribute_mix" in table_text:
        overrides += ["mining.epochs=1", "mining.batch_size=2"]
    if "attribute_mix_plus" in table_text:
        # An untrained teacher is sure of nothing. So low a temperature gets images past any τ.
        overrides += [f"aug.attribute_mix_plus.{s}" for s in (f"pool='{pool}'", "temperature=1e-6")]
    return overrides


def with_modelnet40(data: Path, view: Path) -> Path:
    """`data`, through links. Where it lacks ModelNet40, three classes of ModelNet10 stand in."""
    view.mkdir()
    for entry in data.absolute().iterdir():
        (view / entry.name).symlink_to(entry)
    if not any(view.glob("[mM]odel[nN]et40")) and (view / "ModelNet10").is_dir():
        (view / "ModelNet40").mkdir()
        for name in ("bed", "chair", "sofa"):
            (view / "ModelNet40" / name).symlink_to(view / "ModelNet10" / name)
    return view


def shorten_iwslt14(view: Path) -> None:
    """No setting shrinks its validation set, which a CPU would translate for an hour."""
    if (link := view / "iwslt14.tokenized.de-en").is_symlink():
        original = link.resolve()
        link.unlink()
        link.mkdir()
        for file in filter(Path.is_file, original.iterdir()):
            lines = file.read_bytes().splitlines(keepends=True)
            (link / file.name).write_bytes(b"".join(lines[:4] if file.stem == "valid" else lines))


def main() -> int:
    files = table_paths([CONF_DIR])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(files), metavar="TABLE")
    parser.add_argument("--data", type=Path, required=True, help="holds every table's dataset")
    parser.add_argument("--pool", type=Path, required=True, help="any folder of .jpg images")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(files):
        parser.error(f"there is no table {min(unknown)}")
    if not (images := sorted(options.pool.rglob("*.jpg"))[:POOL_IMAGES]):
        parser.error(f"{options.pool} holds no .jpg image")

    failed = []
    with TemporaryDirectory() as scratch:
        root, pool = Path(scratch, "runs"), Path(scratch, "pool")
        os.environ["FEATMIX_DATA"] = str(with_modelnet40(options.data, Path(scratch, "data")))
        shorten_iwslt14(Path(scratch, "data"))
        pool.mkdir()
        for number, image in enumerate(images):
            shutil.copyfile(image, pool / f"{number}.jpg")
        for name in options.tables:
            overrides = shrinking(files[name].read_text(encoding="utf-8"), pool)
            began = time.process_time()
            with redirect_stdout(StringIO()) as log, redirect_stderr(log):
                code = featmix(["reproduce", name, *overrides, f"run.root='{root}'"])
            if code:
                failed.append(name)
                print(log.getvalue())
            counts = [line for line in log.getvalue().splitlines() if " jobs: " in line]
            seconds = time.process_time() - began
            print(f"{name:26} {seconds:4.0f} s  {''.join(counts) or 'no jobs'}", flush=True)
            # They come to gigabytes. Later tables need only those that can be stages.
            for checkpoint in root.glob("*/checkpoint.pt"):
                run = checkpoint.parent.name
                is_stage = {"mining", "attribute_mix"} & set(run.split("-"))
                if not is_stage and not run.startswith("imagenet-resnet50"):
                    checkpoint.unlink()
    print(f"Failed: {', '.join(failed)}" if failed else "Every cell has trained.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
