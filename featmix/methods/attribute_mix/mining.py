"""The mining stage, which makes masks.npz: by repeated erasure, by clustering, or from files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from featmix import rng
from featmix.augment.augmented import Augmented, Plan
from featmix.backbones.weights import weights_fingerprint
from featmix.console import say
from featmix.data.loader import BatchSource, LabelledBatch
from featmix.errors import FeatmixError
from featmix.methods.attribute_mix.clustering import PatchTokens, fit_clusters, load_vit
from featmix.methods.attribute_mix.head import Attributes, attribute_loss, logits_and_maps
from featmix.methods.attribute_mix.mask_report import report_on
from featmix.methods.attribute_mix.masks import (
    MASKS_FILE,
    MiningSettings,
    empty_masks,
    erase,
    erase_pixels,
    file_names,
    fill_arrays,
    grid_for,
    write_arrays,
)
from featmix.methods.attribute_mix.own_masks import open_masks
from featmix.methods.attribute_mix.plots import draw_masks
from featmix.registry import DATASETS
from featmix.runs.folder import RunFolder
from featmix.runs.tracker import Tracker
from featmix.training.context import RunContext
from featmix.training.evaluation import eval_split
from featmix.training.loop import make_training, train
from featmix.training.runtime import explaining_out_of_memory
from featmix.training.stage import (
    Stage,
    StageWork,
    Workload,
    batch_split,
    new_stage,
    training_identity,
)
from featmix.training.task import StepOutput
from featmix.training.trainer import make_trainer
from featmix.upload import send

REVISIONS = {"mining": 1}
UNFINISHED_FILE = "masks-unfinished.npz"


def mining_stage(context: RunContext, k: int) -> Stage:
    """Describe the stage for the config's `mining.method`. All tasks and stacks share it."""
    # Its config.yaml must not depend on which job of a sweep came first.
    aug = replace(context.config.aug, active={"attribute_mix": True})
    task = replace(context.config.task, name="classification")
    context = replace(context.with_config(aug=aug, task=task), suited_settings={})
    settings = context.config.section(MiningSettings)
    stages = {"erase": _erasing_stage, "cluster": _clustering_stage, "own": _own_masks_stage}
    return stages[settings.method](context, settings, k)


def _erasing_stage(context: RunContext, settings: MiningSettings, k: int) -> Stage:
    def work(folder: RunFolder, tracker: Tracker) -> dict[str, Any]:
        task = Mining(context, k)
        training = make_training(
            make_trainer(task, []),
            cycles=k,
            keeps_best=False,
            lr_keys="mining.lr and mining.new_lr",
            accumulation_key="mining.accumulation",
        )
        result = train(training, folder, tracker, context.config.run)
        return result | _store(context, folder, task.train_masks, k)

    recipe = context.config.recipe()
    recipe = {key: recipe[key] for key in ("seed", "dataset", "backbone", "mining")} | {"k": k}
    identity = training_identity(Attributes(context, k), recipe, REVISIONS)
    split = batch_split(context, "mining", settings.train(k))
    if split["devices"] > 1:
        identity["batch_split"] = split
    workload = Workload(settings.train(k), len(context.dataset.train))
    return new_stage(context, "mining", identity, work, workload=workload)


def _clustering_stage(context: RunContext, settings: MiningSettings, k: int) -> Stage:
    runtime, images = context.runtime, context.dataset.train

    def work(folder: RunFolder, _: Tracker) -> dict[str, Any]:
        say(f"Clustering the patches of {settings.model} on {runtime}.")
        masks = empty_masks(len(images), context.config.dataset.image_size)
        unfinished = folder.path / UNFINISHED_FILE
        remedy = "Lower mining.image_size, or choose a smaller mining.model."
        with runtime.configured(), explaining_out_of_memory("while clustering", remedy):
            tokens = PatchTokens(settings, runtime)
            clusters = fit_clusters(tokens, images, k, settings.foreground == "inner", folder.path)

            def find(_: slice, batch: LabelledBatch) -> dict[str, Tensor]:
                return {"masks": clusters.masks(tokens(batch.images), masks.shape[1])}

            split = tokens.split(images)
            with closing(split.loader):
                compute = partial(split.map, find, "finding the parts")
                fill_arrays(context, unfinished, images, {"masks": masks}, compute)
        result = _store(context, folder, masks, k)
        if runtime.ranks.is_main:
            unfinished.unlink(missing_ok=True)
        return result

    weights = weights_fingerprint(load_vit(settings).state_dict())
    reads = {"extra_model": weights, "precision": runtime.precision}
    return _untrained_stage(context, k, "clusters", reads, work, Workload(None, len(images)))


def _own_masks_stage(context: RunContext, settings: MiningSettings, k: int) -> Stage:
    dataset, grid = context.dataset, grid_for(context.config.dataset.image_size)
    if dataset.layout == "class folders" and not dataset.train.files():
        raise FeatmixError(
            f"mining.masks go by an image's position in the archives of {dataset.name}, and the "
            "class folders have another order. Set dataset.root to a folder with the archive, or "
            "use dataset=folder, where masks go by their files' names."
        )
    own = open_masks(Path(str(settings.masks)), dataset.train)

    def work(folder: RunFolder, _: Tracker) -> dict[str, Any]:
        is_main = context.runtime.ranks.is_main
        return _store(context, folder, own.read(k, grid), k) if is_main else {}

    return _untrained_stage(context, k, "own", {"own_masks": own.fingerprint()}, work, Workload())


def _untrained_stage(
    context: RunContext,
    k: int,
    source: str,
    reads: dict[str, str],
    work: StageWork,
    workload: Workload,
) -> Stage:
    """Such a stage reads only the training images, so all seeds, backbones and recipes share it."""
    config, images = context.config, context.dataset.train
    grid = grid_for(config.dataset.image_size)
    identity = reads | {
        "recipe": {"mining": config.section(MiningSettings).recipe(), "k": k, "grid": grid},
        "data": {"train": images.fingerprint()},
        "revisions": DATASETS[config.dataset.name].revisions() | REVISIONS,
    }
    return new_stage(
        context.with_config(seed=0),
        "mining",
        identity,
        work,
        label=f"{config.dataset.name}-{source}-mining-s0",
        data={"train": images},
        workload=workload,
    )


def _store(context: RunContext, folder: RunFolder, masks: np.ndarray, k: int) -> dict[str, Any]:
    """Write the masks and their plots, and return the report on them."""
    if not context.runtime.ranks.is_main:
        return {}
    dataset, files = context.dataset, file_names(context.dataset.train)
    write_arrays(folder.path / MASKS_FILE, files=files, masks=masks)
    report = report_on(masks, k, dataset, files)
    draw_masks(folder.path, dataset.train, masks, dataset.classes)
    return {"masks": report}


class Mining(Attributes):
    """Mining by erasure: k rounds of training, each of which ends by cutting one more mask.

    In round j, an epoch shows each image once, with a random 0 … j of its attributes erased.
    """

    def __init__(self, context: RunContext, k: int) -> None:
        self.settings = settings = context.config.section(MiningSettings)
        # The stage reads nothing of `train` and `optim`, not even for evaluation's batch size.
        super().__init__(context.with_config(train=settings.train(k), optim=settings.optim()), k)
        self.round = 0

    @property
    def data_seed(self) -> int:
        # With the run's own seed, the final training would meet mining's order and crops again.
        return rng.seed_for(self.context.config.seed, "mining")

    def build_loader(
        self, samples: Any, split: str, masks: np.ndarray | None = None
    ) -> BatchSource:
        build = partial(super().build_loader, samples, split)
        return MiningLoader(self, build) if split == "train" else build()

    def draw(
        self, net: Augmented, batch: LabelledBatch, position: tuple[int, ...], progress: float
    ) -> Plan:
        draws, size = rng.generator(net.seed, "erasure", *position), len(batch.labels)
        depth = torch.from_numpy(draws.integers(self.round + 1, size=size))
        return Plan(torch.arange(size), {"erasure": {"depth": depth}})

    def train_step(self, net: Augmented, batch: LabelledBatch, plan: Plan) -> StepOutput:
        assert batch.masks is not None
        depth = plan.draws["erasure"]["depth"]
        targets = self.targets(batch, net.num_classes)
        images, targets = erase(batch.images, targets, batch.masks, send(depth, targets.device))
        return StepOutput(attribute_loss(net.model(images), targets))

    def end_epoch(self, net: Augmented, epoch: int) -> None:
        if (epoch + 1) % self.settings.epochs:
            return
        j = epoch // self.settings.epochs
        masks = np.empty_like(self.train_masks)

        def cut(rows: slice, batch: LabelledBatch) -> torch.Tensor:
            return torch.from_numpy(
                with_next_mask(
                    net, batch.images, batch.labels, self.train_masks[rows], j, self.settings
                )
            )

        whole_images = eval_split(self, self.images, "whole")
        with closing(whole_images.loader), torch.no_grad(), self.context.runtime.autocast():
            for rows, found in whole_images.map(cut):
                masks[rows] = found.numpy()
        self.train_masks, self.round = masks, j + 1

    def state_dict(self) -> dict[str, Any]:
        return {"masks": torch.from_numpy(self.train_masks), "round": self.round}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.train_masks, self.round = state["masks"].numpy(), state["round"]


class MiningLoader:
    """Workers hold the masks that they started with, so each round gets a new loader."""

    def __init__(self, mining: Mining, make_loader: Callable[[], BatchSource]) -> None:
        self.mining, self.make_loader = mining, make_loader
        self.loader, self.round = make_loader(), mining.round

    def batches(self, index_batches: Sequence[np.ndarray], epoch: int) -> Iterator[LabelledBatch]:
        if self.round != self.mining.round:
            self.close()
            self.loader, self.round = self.make_loader(), self.mining.round
        return self.loader.batches(index_batches, epoch)

    def close(self) -> None:
        self.loader.close()


def cut_mask(heat: np.ndarray, erased: np.ndarray, settings: MiningSettings) -> np.ndarray:
    """Cut a mask from a map (G, G), avoiding the erased cells. A flat map gives an empty mask."""
    if settings.rule == "mean":
        return (heat > heat.mean()) & ~erased
    heat = np.where(erased, 0, heat - heat.min())
    if heat.max() <= 0:
        return np.zeros_like(erased)
    heat = heat / heat.max()
    regions, _ = scipy.ndimage.label(
        heat >= max(settings.threshold, np.quantile(heat, 1 - settings.area))
    )
    return regions == regions.flat[heat.argmax()]


def with_next_mask(
    net: Augmented,
    images: Tensor,
    classes: Tensor,
    masks: np.ndarray,
    j: int,
    settings: MiningSettings,
) -> np.ndarray:
    """Return `masks` with attribute j added.

    It is cut from map c · k + j of the whole images, shown with the attributes 0 … j − 1 erased.
    """
    masks = np.where(masks <= j, masks, 0)
    grids = torch.from_numpy(masks).to(images.device)
    pixels = F.interpolate(grids[:, None], images.shape[2:], mode="nearest-exact")[:, 0]
    _, maps = logits_and_maps(
        net, erase_pixels(images, pixels, torch.full_like(classes, j)), classes
    )
    heats = F.interpolate(maps[:, j, None], masks.shape[1:], mode="bilinear")[:, 0].cpu().numpy()
    if not np.isfinite(heats).all():
        raise FeatmixError("The attribute maps are not finite. Try a lower mining.lr.")
    for mask, heat in zip(masks, heats, strict=True):
        mask[cut_mask(heat, mask > 0, settings)] = j + 1
    return masks
