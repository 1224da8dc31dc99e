"""The stages that Attribute Mix and Mix+ build on: mining, and labelling the pool."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from torch import Tensor

from featmix.backbones.weights import weights_fingerprint
from featmix.console import say, warn
from featmix.data.dataset import Annotation, Dataset, annotations
from featmix.data.images import ImageSet
from featmix.errors import FeatmixError
from featmix.methods.attribute_mix import AttributeMixSettings, PoolSettings
from featmix.methods.attribute_mix.clustering import (
    UNFINISHED_FILE,
    ClusterMining,
    PatchTokens,
    load_vit,
    read_clusters,
)
from featmix.methods.attribute_mix.duplicates import find_duplicates
from featmix.methods.attribute_mix.mask_report import describe, mask_report
from featmix.methods.attribute_mix.masks import (
    MASKS_FILE,
    empty_masks,
    file_names,
    grid_for,
    write_arrays,
)
from featmix.methods.attribute_mix.mining import Mining
from featmix.methods.attribute_mix.own_masks import open_masks
from featmix.methods.attribute_mix.plots import draw_masks
from featmix.methods.attribute_mix.pool import PoolLabelling
from featmix.methods.attribute_mix.settings import MiningSettings
from featmix.methods.attribute_mix.task import Attributes
from featmix.registry import DATASETS
from featmix.runs.folder import RunFolder
from featmix.runs.identity import digest
from featmix.runs.job import Job, Result
from featmix.runs.tracker import Tracker
from featmix.training.checkpoint import read_checkpoint, restore_net
from featmix.training.context import RunContext
from featmix.training.evaluation import eval_split
from featmix.training.jobs import batch_split, identity_of, make_job
from featmix.training.loop import make_training, train
from featmix.training.runtime import explaining_out_of_memory
from featmix.training.trainer import augmentations, make_net, make_trainer


def mining_job(context: RunContext) -> Job:
    """The stage that writes masks.npz, by whichever `mining.method`."""
    # Its config.yaml must not depend on which of a sweep's jobs came first.
    context = context.with_config(aug=replace(context.config.aug, active={"attribute_mix": True}))
    jobs = {"erase": _erasing_job, "cluster": _clustering_job, "own": _own_masks_job}
    k = context.config.section(AttributeMixSettings).k
    return jobs[context.config.section(MiningSettings).method](context, k)


def _erasing_job(context: RunContext, k: int) -> Job:
    config = context.config

    def work(folder: RunFolder, tracker: Tracker) -> Result:
        task = Mining(context)
        training = make_training(
            make_trainer(task, []),
            cycles=k,
            keeps_best=False,
            lr_keys="mining.lr and mining.new_lr",
            accumulation_key="mining.accumulation",
        )
        result = train(training, folder, tracker, config.run)
        return result | _store(context, folder, task.masks, k)

    recipe = config.recipe()
    reads = {key: recipe[key] for key in ("seed", "dataset", "backbone", "mining")}
    identity = identity_of(
        Attributes(context), reads | {"k": k}, AttributeMixSettings.stage_revisions
    )
    split = batch_split(context, "mining", config.section(MiningSettings).train(k))
    if split["devices"] > 1:
        identity["batch_split"] = split
    return make_job(context, "mining", "mining", identity, work)


def _clustering_job(context: RunContext, k: int) -> Job:
    config, runtime, images = context.config, context.runtime, context.dataset.train
    settings = config.section(MiningSettings)

    def work(folder: RunFolder, _: Tracker) -> Result:
        say(f"Clustering the patches of {settings.model} on {runtime}.")
        masks = empty_masks(len(images), config.dataset.image_size)
        remedy = "Lower mining.image_size, or choose a smaller mining.model."
        with runtime.configured(), explaining_out_of_memory("while clustering", remedy):
            tokens, has_background = PatchTokens(settings, runtime), settings.foreground == "inner"
            mining = ClusterMining(tokens, images, k, has_background, folder.path)
            mining.run(masks, config.run.checkpoint_minutes)
        result = _store(context, folder, masks, k)
        if runtime.ranks.is_main:
            (folder.path / UNFINISHED_FILE).unlink(missing_ok=True)
        return result

    weights = weights_fingerprint(load_vit(settings).state_dict())
    reads = {"extra_model": weights, "precision": runtime.precision}
    return _untrained_job(context, k, "clusters", reads, work)


def _own_masks_job(context: RunContext, k: int) -> Job:
    config = context.config
    dataset = context.dataset
    if dataset.layout == "class folders" and not dataset.train.files():
        raise FeatmixError(
            f"mining.masks go by an image's position in the archives of {dataset.name}, and the "
            "class folders have another order. Set dataset.root to a folder with the archive, or "
            "use dataset=folder, where masks go by their files' names."
        )
    own = open_masks(Path(str(config.section(MiningSettings).masks)), dataset.train)

    def work(folder: RunFolder, _: Tracker) -> Result:
        if not context.runtime.ranks.is_main:
            return {}
        return _store(context, folder, own.read(k, grid_for(config.dataset.image_size)), k)

    return _untrained_job(context, k, "own", {"own_masks": own.fingerprint()}, work)


def _untrained_job(
    context: RunContext,
    k: int,
    source: str,
    reads: dict[str, str],
    work: Callable[[RunFolder, Tracker], Result],
) -> Job:
    """It reads the training images alone, so all seeds, backbones and recipes share it."""
    config, images = context.config, context.dataset.train
    grid = grid_for(config.dataset.image_size)
    identity = reads | {
        "recipe": {"mining": config.section(MiningSettings).recipe(), "k": k, "grid": grid},
        "data": {"train": images.fingerprint()},
        "revisions": DATASETS[config.dataset.name].revisions()
        | dict(AttributeMixSettings.stage_revisions),
    }
    return replace(
        make_job(context.with_config(seed=0), "mining", "mining", identity, work),
        label=f"{config.dataset.name}-{source}-mining-s0",
        contents=cache(lambda: {"train": found} if (found := images.contents()) else {}),
    )


def _store(context: RunContext, folder: RunFolder, masks: np.ndarray, k: int) -> Result:
    """Writes the masks and their plots, and returns the report on them."""
    if not context.runtime.ranks.is_main:
        return {}
    dataset, files = context.dataset, file_names(context.dataset.train)
    write_arrays(folder.path / MASKS_FILE, files=files, masks=masks)
    report = mask_report(masks, k, _annotations_of(dataset, files))
    say(describe(report))
    if len(bare := files[~masks.any((1, 2))]):
        warn(f"{len(bare):,} images, such as {bare[0]}, have an empty mask, and are never mixed.")
    draw_masks(folder.path, dataset.train, masks, dataset.classes)
    return {"masks": report}


def _annotations_of(dataset: Dataset, files: np.ndarray) -> list[Annotation] | None:
    try:
        by_name = annotations(dataset)
    except FeatmixError as error:
        warn(f"{error}\nThe masks are reported without annotations; training needs none.")
        return None
    return [by_name[name] for name in files] if by_name else None


def pool_contents(pool: ImageSet) -> dict[str, str]:
    return {"pool": contents} if (contents := pool.contents()) else {}


def pool_job(context: RunContext, mining: Job, teacher: Job, pool: ImageSet) -> Job:
    config, splits = context.config, context.dataset.splits()
    # It decodes the whole pool, so a damaged file is named before any training.
    duplicates = find_duplicates(pool, [splits[name] for name in splits if name != "train"])

    def work(folder: RunFolder, _: Tracker) -> Result:
        task = Attributes(context)
        net = make_net(task, augmentations(config))
        restore_net(net, read_checkpoint(teacher.folder.checkpoint))
        settings, as_tested = config.section(MiningSettings), eval_split(task, pool, "test")
        find_masks: Callable[[Tensor], Tensor] | None = None
        if settings.method == "cluster":
            tokens = PatchTokens(settings, context.runtime)
            clusters, grid = read_clusters(mining.folder.path), grid_for(config.dataset.image_size)
            whole = tokens.split(pool, as_tested.batch_size)

            def find_masks(images: Tensor) -> Tensor:
                return clusters.masks(tokens(images), grid)
        else:
            whole = eval_split(task, pool, "whole")
        labelling = PoolLabelling(
            teacher=net,
            k=task.k,
            mining=settings,
            find_masks=find_masks,
            runtime=context.runtime,
            pool=pool,
            as_tested=as_tested,
            whole=whole,
            duplicate=duplicates.whole | duplicates.cropped,
            empty_masks=empty_masks(len(pool), config.dataset.image_size),
        )
        return dict(labelling.run(folder.path, config.run.checkpoint_minutes))

    identity = {
        "stages": {"teacher": teacher.hash},
        "pool": pool.fingerprint(),
        "revisions": dict(PoolSettings.stage_revisions),
    }
    # In place of a new revision, so that a pool without crops keeps its hash and its runs.
    if cropped := np.flatnonzero(duplicates.cropped).tolist():
        identity["cropped_copies"] = digest({"rows": cropped})
    return make_job(context, "pool", "pool", identity, work, lambda: pool_contents(pool))
