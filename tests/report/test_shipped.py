"""featmix's own tables."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest

from featmix.backbones.create import start_backbone
from featmix.config.compose import composing
from featmix.config.pretraining import PretrainingSettings
from featmix.files import CONF_DIR
from featmix.report.cells import compose_cells
from featmix.report.table_file import find_table_file, table_paths
from featmix.training.optim import Schedule
from featmix.training.prepare import prepare_run

NAMES = list(table_paths([CONF_DIR]))
BUILT = set()
STARTS = {}


@cache
def cells(name):
    with composing():
        return {
            (cell.row, cell.column): cell
            for cell in compose_cells(find_table_file(name, [CONF_DIR]))
        }


def start_once(settings, classes, *inputs):
    if (key := (settings.label, classes, inputs[1])) not in STARTS:
        if len(STARTS) > 1:
            STARTS.clear()
        STARTS[key] = start_backbone(settings, classes, *inputs)
    return STARTS[key]


def on_tiny_data(config, root):
    dataset = replace(config.dataset, root=str(root))
    if dataset.task == "classification":
        dataset = type(dataset)(name="digits", image_size=64 if dataset.crop != "pad" else 18)
    elif dataset.task == "shapes":
        dataset.name = "modelnet10"
    if earlier := config.pretraining_config():
        config = replace(
            config, pretraining=PretrainingSettings(resolved=on_tiny_data(earlier, root))
        )
    return replace(config, dataset=dataset, backbone=replace(config.backbone, pretrained=False))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_cell_composes_and_builds_its_objects(name, task_data):
    spec = find_table_file(name, [CONF_DIR])
    own = [cell.settings for (row, _), cell in cells(name).items() if not spec.rows[row].shared]
    assert all(own.count(settings) == 1 for settings in own)
    for cell in cells(name).values():
        config = on_tiny_data(cell.config, task_data)
        earlier = config.pretraining_config()
        methods = [each.aug.methods for each in (config, earlier) if each]
        objects = repr([config.backbone, methods, config.optim.name])
        if objects not in BUILT:
            # `prepare_run` builds the network, attaches its methods, and passes a batch through.
            with patch("featmix.training.context.start_backbone", start_once):
                job = prepare_run(config)
            assert job.identity["revisions"].keys() == {"training", *config.aug.chosen}
            BUILT.add(objects)


def test_tables_share_their_common_runs():
    baseline = cells("moex/cifar")["ResNet-110", "CIFAR-100"].key
    for name in ("moex/components", "moex/norms", "moex/layers", "moex/p_lambda", "moex/cnsn"):
        assert {c.key for (row, _), c in cells(name).items() if row == "Baseline"} == {baseline}
    kin = cells("moex/kin")
    assert kin["Baseline", ""].key == baseline
    assert kin["MoEx, channel moments", ""].key == cells("moex/norms")["Instance norm", ""].key
    pyramidnet = cells("moex/cifar")["PyramidNet-200 + MoEx", "CIFAR-100"]
    assert pyramidnet.key == cells("moex/cifar100_pyramidnet")["MoEx", ""].key
    imagenet = [cell.config.recipe() for cell in cells("moex/imagenet").values()]
    for cell in cells("moex/voc").values():
        assert cell.config.pretraining_config().recipe() in imagenet
    attribute_mix = cells("attribute_mix/main")["Attribute Mix", "CUB"].key
    for name in NAMES:
        if name.startswith("attribute_mix/"):
            assert attribute_mix in {cell.key for cell in cells(name).values()}


@pytest.mark.parametrize(
    ("name", "row", "column", "lr", "batch", "drops"),
    [
        ("moex/cifar", "WRN-28-10", "CIFAR-10", 0.1, 128, [60, 120, 160]),
        ("moex/cifar", "PyramidNet-200", "CIFAR-10", 0.25, 64, [150, 225]),
        ("moex/imagenet", "ResNet-50", "90 epochs", 0.7, 1792, [30, 60, 80]),
        ("moex/imagenet", "DenseNet-265", "90 epochs", 0.2, 512, [30, 60, 80]),
        ("moex/imagenet", "ResNet-50* + CutMix", "300 epochs", 0.1, 256, [75, 150, 225]),
        ("attribute_mix/main", "SnapMix", "Cars", 0.001, 16, [80, 150, 180]),
    ],
)
def test_a_cell_has_its_sources_schedule(name, row, column, lr, batch, drops):
    config = cells(name)[row, column].config
    assert (config.optim.lr, config.train.batch_size) == (lr, batch)
    assert config.dataset.name == (
        "imagenet" if "epochs" in column else column.lower().replace("-", "")
    )
    factor = Schedule(config.train, config.optim, lambda _: [[0]], [1]).lr_factor
    assert [e for e in range(1, config.train.epochs) if factor(e) < factor(e - 1)] == drops


@pytest.mark.parametrize(
    ("name", "column", "expected"),
    [
        ("cifar100", "800 epochs", ("resnet18_cifar", 800, 100, 0.1, 1e-4, 1, 0.2)),
        ("fine_grained", "CUB R18", ("resnet18.tv_in1k", 200, 16, 1e-3, 5e-4, 0.2, 1)),
        ("fine_grained", "Aircraft RX50", ("resnext50_32x4d.tv_in1k", 200, 16, 1e-3, 5e-4, 0.2, 1)),
    ],
)
def test_the_datasets_own_recipe_does_not_show_through_openmixups(name, column, expected):
    config = cells(f"openmixup/{name}")["Mixup", column].config
    train, optim, mixup, cutmix = config.train, config.optim, config.aug.mixup, config.aug.cutmix
    found = (config.backbone.name, train.epochs, train.batch_size, optim.lr, optim.weight_decay)
    assert (*found, mixup.alpha, cutmix.alpha) == expected
    assert (optim.schedule, optim.warmup_epochs, optim.new_lr) == ("cosine", 0, None)
    assert mixup.p == cutmix.p == 1 and not optim.nesterov and not config.dataset.squash
    assert config.backbone.pretrained == train.drop_last == (name == "fine_grained")


def test_the_docs_list_every_table_with_its_number_of_runs():
    page = (Path(__file__).parents[2] / "docs" / "results.md").read_text(encoding="utf-8")
    for name in NAMES:
        seeds = find_table_file(name, [CONF_DIR]).seeds
        runs = len(seeds) * len({cell.key for cell in cells(name).values()})
        assert f"- `{name}` ({runs} runs" in page
