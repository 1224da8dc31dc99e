"""The stages that Attribute Mix and Mix+ build on: mining, and labelling the pool."""

from dataclasses import replace

import numpy as np

from featmix.console import say, warn
from featmix.data.dataset import Annotation, Dataset, annotations
from featmix.data.image_set import ImageSet
from featmix.errors import FeatmixError
from featmix.methods.attribute_mix import AttributeMixSettings, PoolSettings
from featmix.methods.attribute_mix.mask_plots import draw_masks
from featmix.methods.attribute_mix.mask_report import describe, mask_report
from featmix.methods.attribute_mix.masks import MASKS_FILE, empty_masks, file_names, write_arrays
from featmix.methods.attribute_mix.mining import Mining
from featmix.methods.attribute_mix.pool_labelling import PoolLabelling
from featmix.methods.attribute_mix.settings import MiningSettings
from featmix.methods.attribute_mix.task import Attributes
from featmix.pipeline.assemble import augmentations, make_net, make_trainer, make_training
from featmix.pipeline.jobs import batch_split, identity_of, make_job
from featmix.runs.folder import RunFolder
from featmix.runs.job import Job, Result
from featmix.runs.tracker import Tracker
from featmix.training.checkpoint import read_checkpoint, restore_net
from featmix.training.context import RunContext
from featmix.training.evaluation import eval_split
from featmix.training.loop import train


def mining_job(context: RunContext) -> Job:
    # Its config.yaml must not depend on which of a sweep's jobs came first.
    context = context.with_config(aug=replace(context.config.aug, active={"attribute_mix": True}))
    config, dataset, k = (
        context.config,
        context.dataset,
        context.config.section(AttributeMixSettings).k,
    )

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
        if not context.runtime.ranks.is_main:
            return result
        masks, files = task.masks, file_names(dataset.train)
        write_arrays(folder.path / MASKS_FILE, files=files, masks=masks)
        report = mask_report(masks, k, _annotations_of(dataset, files))
        say(describe(report))
        draw_masks(folder.path / "masks.png", dataset.train, masks, dataset.classes)
        return result | {"masks": report}

    recipe = config.recipe()
    reads = {key: recipe[key] for key in ("seed", "dataset", "backbone", "mining")}
    identity = identity_of(
        Attributes(context), reads | {"k": k}, AttributeMixSettings.stage_revisions
    )
    split = batch_split(context, "mining", config.section(MiningSettings).train(k))
    if split["devices"] > 1:
        identity["batch_split"] = split
    return make_job(context, "mining", "mining", identity, work)


def _annotations_of(dataset: Dataset, files: np.ndarray) -> list[Annotation] | None:
    try:
        by_name = annotations(dataset)
    except FeatmixError as error:
        warn(f"{error}\nThe masks are reported without annotations; training needs none.")
        return None
    return [by_name[name] for name in files] if by_name else None


def pool_contents(pool: ImageSet) -> dict[str, str]:
    return {"pool": contents} if (contents := pool.contents()) else {}


def pool_job(context: RunContext, teacher: Job, pool: ImageSet) -> Job:
    config, dataset = context.config, context.dataset

    def work(folder: RunFolder, _: Tracker) -> Result:
        task = Attributes(context)
        net = make_net(task, augmentations(config))
        restore_net(net, read_checkpoint(teacher.folder.checkpoint))
        labelling = PoolLabelling(
            teacher=net,
            k=task.k,
            mining=config.section(MiningSettings),
            runtime=context.runtime,
            pool=pool,
            as_tested=eval_split(task, pool, "test"),
            whole=eval_split(task, pool, "whole"),
            held_out=[images for name, images in dataset.splits().items() if name != "train"],
            empty_masks=empty_masks(len(pool), config.dataset.image_size),
        )
        return dict(labelling.run(folder.path, config.run.checkpoint_minutes))

    identity = {
        "stages": {"teacher": teacher.hash},
        "pool": pool.fingerprint(),
        "revisions": dict(PoolSettings.stage_revisions),
    }
    return make_job(context, "pool", "pool", identity, work, lambda: pool_contents(pool))
