"""A method's defaults suit the network, and the run's hash tells where they were changed."""

import json

import pytest
import torch
from timm.layers import LayerNorm2d
from torch import nn

import featmix
from featmix import AttributeMix, Augmented, CrossNorm, FeatmixError, MoEx, SelfNorm
from featmix.cli.main import main
from featmix.config.compose import config_from
from featmix.methods.moments import KeptMoments
from featmix.training.prepare import prepare_run
from tests.augment.nets import CLASSES, batch, residual_net
from tests.augment.test_layers import network
from tests.running import TINY, result, train

IMAGES, LABELS = batch(4, 32, 32)
CONVNEXT = ("backbone=timm", "backbone.name=test_convnext", "backbone.pretrained=false")


def checked(model, *methods):
    net = Augmented(model, methods, num_classes=CLASSES)
    net.check(IMAGES)
    return net


def moved_logits(model, method):
    """By the exchange, as a fraction of their spread between the images."""
    net = Augmented(model.eval(), [method], num_classes=CLASSES)
    images = IMAGES + torch.linspace(-1, 1, 4).view(4, 1, 1, 1)
    perm = torch.arange(4).roll(1)
    mixed = net.run(images, LABELS, net.draw((0,), images.shape, coin=True, perm=perm)).logits
    plain = model(images)
    return (mixed - plain).norm() / (plain - plain.mean(0)).norm()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("timm convnext", {}),
        ("timm convnext", {"layer": "stem.0"}),
        ("timm swin", {}),
        ("tv convnext", {}),
        ("tv swin", {}),
        ("timm vit", {}),
    ],
)
def test_moex_acts_in_a_new_network_with_layer_norms(name, options):
    assert moved_logits(network(name), MoEx(**options)) > 0.1


@pytest.mark.parametrize("name", ["timm resnet", "pyramidnet", "tv vit"])
def test_moex_keeps_pono_where_that_acts(name):
    assert checked(network(name), MoEx()).suited == {}


def test_moex_keeps_pono_behind_a_layer_norm_that_has_learned():
    norm = LayerNorm2d(8)
    head = (nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, CLASSES))
    model = nn.Sequential(nn.Conv2d(3, 8, 3), norm, *head)
    assert checked(model, MoEx(layer="1")).suited == {"moex": {"norm": "instance"}}
    norm.weight.data, norm.bias.data = torch.linspace(0.1, 2, 8), torch.linspace(-1, 1, 8)
    assert checked(model, MoEx(layer="1")).suited == {}


def test_a_layer_in_a_branch_that_starts_at_zero_is_not_refused():
    model = residual_net()
    nn.init.zeros_(model.first.norm.weight)
    assert checked(model, MoEx(layer="first.conv")).suited == {}


@pytest.mark.parametrize(
    ("method", "key"),
    [
        (MoEx(norm="pono"), "aug.moex.norm"),
        (MoEx(norm="layer"), "aug.moex.norm"),
        (KeptMoments(), "aug.moments.layer"),
    ],
)
def test_moments_that_do_not_reach_the_output_are_refused(method, key):
    with pytest.raises(FeatmixError, match=key):
        checked(network("timm convnext"), method)


@pytest.mark.slow
def test_the_hash_holds_a_suited_default_and_a_stored_run_is_never_refused(tmp_path, capsys):
    base = (*TINY[1:], *CONVNEXT, "dataset.image_size=32", "train.epochs=1")
    folder = train(tmp_path, "aug=moex", base=base)
    stored = result(folder)
    assert stored["provenance"]["identity"]["suited_settings"] == {"moex": {"norm": "instance"}}
    # As release 0.1.0 wrote it.
    config = folder / "config.yaml"
    config.write_text(config.read_text().replace(" norm: null", " norm: pono"))
    capsys.readouterr()
    assert main(["eval", str(folder)]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(stored["last"]["loss"])


def test_selfnorm_leaves_the_first_gradient_of_a_deep_network_small():
    def gradient(*methods):
        torch.manual_seed(0)
        model = featmix.create_backbone("pyramidnet", CLASSES, depth=83, alpha=12)
        logits, targets = Augmented(model, methods, num_classes=CLASSES)(*batch(8))
        nn.functional.cross_entropy(logits, targets).backward()
        return torch.stack([p.grad.norm() for p in model.parameters()]).norm()

    assert gradient(SelfNorm()) < 10 * gradient() < gradient(SelfNorm(place="block"))


def test_only_the_default_of_a_deep_network_moves_to_the_branches():
    def suited(depth, *overrides):
        run = prepare_run(config_from(["backbone=resnet20", f"backbone.depth={depth}", *overrides]))
        return run.identity.get("suited_settings", {})

    branch = {"place": "branch"}
    assert suited(38, "aug=selfnorm") == {"selfnorm": branch}
    assert suited(38, "aug=cnsn") == {"crossnorm": branch, "selfnorm": branch}
    assert not suited(38, "aug=selfnorm", "aug.selfnorm.place=block")
    assert not suited(32, "aug=cnsn")
    deep = featmix.create_backbone("cifar_resnet", CLASSES, depth=38)
    assert not checked(deep, CrossNorm()).suited


class Quiet(featmix.Augmentation):
    def draw(self, rng, shape, progress):
        return {"on": torch.tensor(False)}


class MidRun(featmix.Augmentation):
    def draw(self, rng, shape, progress):
        return {"on": torch.tensor(0.4 < progress < 0.6)}


class Broken(featmix.Augmentation):
    def draw(self, rng, shape, progress):
        raise KeyError("own")


@pytest.mark.parametrize("method", [AttributeMix(), MidRun()], ids=["decay", "plugin"])
def test_a_method_that_changes_over_the_run_needs_progress(method):
    net = Augmented(residual_net(), [method], num_classes=CLASSES)
    masks = torch.ones(4, 32, 32, dtype=torch.uint8)
    with pytest.raises(FeatmixError, match="progress="):
        net(IMAGES, LABELS, masks=masks)
    with pytest.raises(FeatmixError, match="progress="):
        net.draw((0,), IMAGES.shape)
    net(IMAGES, LABELS, masks=masks, progress=0.5)


def test_other_methods_need_no_progress_and_keep_their_own_errors():
    for method in (AttributeMix(decay="none"), AttributeMix(mix=False), Quiet()):
        Augmented(residual_net(), [method], num_classes=CLASSES).draw((0,), IMAGES.shape)
    with pytest.raises(KeyError, match="own"):
        Augmented(residual_net(), [Broken()], num_classes=CLASSES).draw((0,), IMAGES.shape)


def test_a_frozen_teacher_stays_in_evaluation_mode_beside_weights_that_learn():
    class Distil(Quiet):
        def create_weights(self, model):
            teacher = nn.Sequential(nn.Dropout(), nn.BatchNorm2d(3)).requires_grad_(False)
            projector = nn.Sequential(nn.Dropout(), nn.BatchNorm2d(3))
            return nn.ModuleList([teacher, projector]).eval()

    net = Augmented(residual_net(), [Distil()], num_classes=CLASSES).eval().train()
    net(IMAGES, LABELS)
    ((teacher, projector),) = net.weights.values()
    assert not any(module.training for module in teacher.modules())
    assert all(module.training for module in projector.modules())


def test_data_parallel_is_refused():
    replica = Augmented(residual_net(), [], num_classes=CLASSES)._replicate_for_data_parallel()
    with pytest.raises(FeatmixError, match="DistributedDataParallel"):
        replica(IMAGES, LABELS)
