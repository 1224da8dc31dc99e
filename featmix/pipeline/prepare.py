"""Config in, run out."""

from dataclasses import replace
from pkgutil import resolve_name

from featmix.pipeline.pretrained import PretrainedRun
from featmix.pipeline.run import Run
from featmix.config.schema import Config
from featmix.ranks import ALONE, Ranks

# By the dataset's kind. Named, since each imports seconds' worth that the others do without.
MATERIALS = {
    "images": "featmix.pipeline.jobs:RunContext",
    "shapes": "featmix.tasks.shapes.task:ShapeMaterials",
    "boxes": "featmix.build.detection:DetectionMaterials",
}


def prepare_run(config: Config, ranks: Ranks = ALONE) -> Run:
    """Opens the data and builds the network, so that their errors come before any training."""
    if pretraining := config.pretraining_config():
        config = replace(config, backbone=replace(config.backbone, pretrained=False))
    context = resolve_name(MATERIALS[config.dataset.kind]).gather(config, ranks)
    run = Run(context)
    if pretraining:
        run = PretrainedRun.after(prepare_run(pretraining, ranks), context)
    elif "attribute_mix" in config.aug.chosen:
        from featmix.methods.attribute_mix.runs import AttributeRun, StudentRun  # imports matplotlib

        with_pool = "attribute_mix_plus" in config.aug.chosen
        run = StudentRun(context) if with_pool else AttributeRun(context)
    run.blank_trainer()
    return run
