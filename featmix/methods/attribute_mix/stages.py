"""The stages that Attribute Mix and Mix+ build on: mining, and labelling the pool."""

from dataclasses import replace

import numpy as np
import torch

from featmix import rng
from featmix.methods.attribute_mix.head import AttributeNet
from featmix.methods.attribute_mix.mask_report import describe, mask_report
from featmix.methods.attribute_mix.masks import MASKS_FILE, empty_masks, file_names, write_arrays
from featmix.methods.attribute_mix.mining import Mining, MiningLoader
from featmix.methods.attribute_mix.pool_labelling import PoolLabelling
from featmix.methods.attribute_mix.settings import MiningSettings, PoolSettings
from featmix.pipeline.assemble import augmentations, make_learner, make_net
from featmix.pipeline.jobs import RunContext
from featmix.console import say, warn
from featmix.data.dataset import Annotation, Dataset, annotations
from featmix.data.image_set import ImageSet
from featmix.errors import FeatmixError
from featmix.methods.attribute_mix.mask_plots import draw_masks
from featmix.runs.folder import RunFolder
from featmix.runs.job import Job, Result
from featmix.runs.tracker import Tracker
from featmix.training.checkpoint import read_checkpoint, restore_net
from featmix.training.loop import Training, train
from featmix.training.schedule import Schedule

HEAD_PARAMETERS = ("attributes.weight", "attributes.bias")


def attribute_model(context: RunContext) -> AttributeNet:
    config, backbone = context.config, context.backbone()
    torch.default_generator.manual_seed(rng.seed_for(config.seed, "attribute head"))
    classes = len(context.dataset.classes)
    return AttributeNet(backbone, classes, config.aug.k, config.dataset.image_size)


def new_parameters(context: RunContext) -> set[str]:
    return {*HEAD_PARAMETERS, *(f"backbone.{name}" for name in context.start.new_parameters)}


def mining_training(context: RunContext) -> Training:
    # With mining's own batch size, also in evaluation: the stage reads nothing of `train`.
    config, images = context.config, context.dataset.train
    k, settings = config.aug.k, config.mining
    context = replace(context, config=replace(config, train=settings.train(k)))
    masks = empty_masks(len(images), config.dataset.image_size)
    task = Mining(k, settings, context.split(images, "whole"), masks, context.runtime)
    net = make_net(context, attribute_model(context), [])
    # With the run's own seed, the final training would meet mining's order and crops again.
    seed = rng.seed_for(config.seed, "mining")
    reseeded = replace(context, config=replace(config, seed=seed))
    return Training(
        make_learner(context, net, task, settings.optim(), new_parameters(context)),
        Schedule(settings.train(k), settings.optim(), len(images), seed, cycles=k),
        MiningLoader(task, lambda masks: reseeded.loader(images, "train", masks)),
        context.held_out(),
        context.model_card(),
        lr_keys="mining.lr and mining.new_lr",
        accumulation_key="mining.accumulation",
    )


def mining_job(context: RunContext) -> Job:
    # Its config.yaml must not depend on which of a sweep's jobs came first.
    alone = replace(context.config.aug, active={"attribute_mix": True})
    context = replace(context, config=replace(context.config, aug=alone))
    config, dataset = context.config, context.dataset

    def work(folder: RunFolder, tracker: Tracker) -> Result:
        training = mining_training(context)
        result = train(training, folder, tracker, config.run)
        if not context.runtime.ranks.is_main:
            return result
        assert isinstance(training.trainer.task, Mining)
        masks, files = training.trainer.task.masks, file_names(dataset.train)
        write_arrays(folder.path / MASKS_FILE, files=files, masks=masks)
        report = mask_report(masks, config.aug.k, _annotations_of(dataset, files))
        say(describe(report))
        draw_masks(folder.path / "masks.png", dataset.train, masks, dataset.classes)
        return result | {"masks": report}

    recipe = config.recipe()
    reads = {key: recipe[key] for key in ("seed", "dataset", "backbone", "mining")}
    identity = context.identity(reads | {"k": config.aug.k}, {"mining": MiningSettings.revision})
    split = context.batch_split("mining", config.mining.train(config.aug.k))
    if split["devices"] > 1:
        identity["batch_split"] = split
    return context.job("mining", "mining", identity, work)


def _annotations_of(dataset: Dataset, files: np.ndarray) -> list[Annotation] | None:
    try:
        by_name = annotations(dataset)
    except FeatmixError as error:
        warn(f"{error}\nThe masks are reported without annotations; training needs none.")
        return None
    return [by_name[name] for name in files] if by_name else None


def pool_job(context: RunContext, teacher: Job, pool: ImageSet) -> Job:
    config, dataset = context.config, context.dataset

    def work(folder: RunFolder, _: Tracker) -> Result:
        net = make_net(context, attribute_model(context), augmentations(config))
        restore_net(net, read_checkpoint(teacher.folder.checkpoint))
        labelling = PoolLabelling(
            teacher=net,
            k=config.aug.k,
            mining=config.mining,
            runtime=context.runtime,
            pool=pool,
            as_tested=context.split(pool, "test"),
            whole=context.split(pool, "whole"),
            held_out=[images for name, images in dataset.splits().items() if name != "train"],
            empty_masks=empty_masks(len(pool), config.dataset.image_size),
        )
        return dict(labelling.run(folder.path, config.run.checkpoint_minutes))

    identity = {
        "stages": {"teacher": teacher.hash},
        "pool": pool.fingerprint(),
        "revisions": {"pool": PoolSettings.revision},
    }
    return context.job("pool", "pool", identity, work)
