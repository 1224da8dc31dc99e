import copy
import re
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from featmix import Augmented, CutMix, FeatmixError, Mixup, MoEx, exchange_moments
from featmix.augment.layers import find_layer
from featmix.augment.method import Augmentation
from tests.augment.nets import CLASSES, METHODS, batch, run_forced, small_net


def moex_net(model=None, **options):
    return Augmented(model or small_net(), [MoEx(p=1, **options)], num_classes=CLASSES)


def test_gradients_are_those_of_an_edited_model_despite_an_in_place_relu():
    images, labels = batch()
    net, edited = moex_net(layer="norm"), small_net()
    result = run_forced(net, images, labels)
    F.cross_entropy(result.logits, result.targets).backward()
    perm = torch.arange(6).roll(-1)
    logits = edited[2:](exchange_moments(edited[:2](images), perm))
    (0.9 * F.cross_entropy(logits, labels) + 0.1 * F.cross_entropy(logits, labels[perm])).backward()
    for ours, theirs in zip(net.parameters(), edited.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    torch.testing.assert_close(net.model.state_dict(), edited.state_dict())


def test_the_model_stays_plain_even_after_an_exception():
    net = moex_net()
    images, labels = batch()
    net(images, labels)
    with pytest.raises(RuntimeError, match="channels"):
        net(images[:, :2], labels)
    for model in (net.model, copy.deepcopy(net.model)):
        assert torch.equal(model(images), small_net()(images))
    assert net.step == 1


def test_the_step_is_saved_copied_and_can_be_given():
    def fresh(seed=0):
        return Augmented(small_net(), [Mixup(), MoEx()], num_classes=CLASSES, seed=seed)

    net, resumed = fresh(), fresh()
    first = net(*batch())
    resumed.load_state_dict(net.state_dict())
    copied = copy.deepcopy(net)
    second = net(*batch())
    for again in (resumed(*batch()), copied(*batch()), fresh()(*batch(), step=1)):
        torch.testing.assert_close(again, second, atol=0, rtol=0)
    assert not torch.equal(first[1], second[1])
    assert not torch.equal(first[1], fresh(seed=1)(*batch())[1])


def test_check_changes_no_state():
    net = moex_net()
    net.model.head.eval()
    state, modes = copy.deepcopy(net.state_dict()), [m.training for m in net.modules()]
    net.check(batch()[0])
    torch.testing.assert_close(net.state_dict(), state, atol=0, rtol=0)
    assert [m.training for m in net.modules()] == modes


def test_a_first_step_under_autocast_has_all_gradients():
    net = moex_net()
    with torch.autocast("cpu"):
        loss = F.cross_entropy(*net(*batch()))
    loss.backward()
    assert all(weight.grad is not None for weight in net.parameters())


def test_the_models_own_mode_decides():
    net = moex_net()
    images, labels = batch()
    with pytest.raises(FeatmixError, match=r"net\(images, labels\)"):
        net(images)
    net.model.eval()
    with torch.no_grad():
        assert torch.equal(net(images, labels)[0], net.model(images))
    with pytest.raises(FeatmixError, match="freeze BatchNorm"):
        net(images, labels)
    net.eval().model.train()
    assert not torch.equal(net(images, labels)[0], net.model(images))


def test_compiling_the_wrapper_does_not_freeze_the_draws():
    eager, compiled = moex_net(), torch.compile(moex_net(), backend="eager")
    for _ in range(3):
        torch.testing.assert_close(compiled(*batch()), eager(*batch()))


def test_other_layers_may_be_compiled_but_not_the_whole_model():
    net = moex_net()
    net.model.head.compile(backend="eager")
    torch.testing.assert_close(net(*batch()), moex_net()(*batch()))
    net.model.compile(backend="eager")
    with pytest.raises(FeatmixError, match="compiled"):
        net(*batch())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": torch.arange(6) + 2}, "allows 0 to 6"),
        ({"labels": torch.arange(6) - 1}, "allows 0 to 6"),
        ({"labels": torch.arange(5)}, r"integers \(6,\)"),
        ({"labels": torch.arange(6.0)}, r"integers \(6,\)"),
        ({"labels": torch.arange(6)[:, None]}, r"integers \(6,\)"),
        ({"labels": torch.rand(6, 3)}, r"soft targets \(6, 7\)"),
        ({"progress": 50}, "progress"),
        ({"images": torch.zeros(0, 3, 8, 8)}, "empty"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    images, labels = batch()
    with pytest.raises(FeatmixError, match=message):
        moex_net()(**{"images": images, "labels": labels} | arguments)


@pytest.mark.parametrize("methods", [MoEx(), [MoEx], "moex", [CutMix(), CutMix()]], ids=str)
def test_a_bad_list_of_methods_is_refused(methods):
    with pytest.raises(FeatmixError, match="list"):
        Augmented(small_net(), methods, num_classes=CLASSES)


@dataclass(kw_only=True)
class Gain(Augmentation):
    """Has weights, acts at several layers, and in evaluation too."""

    key: ClassVar[str] = "aug.gain"
    acts_in_eval: ClassVar[bool] = True

    def draw(self, rng, shape, progress):
        return {"on": torch.tensor(True)}

    def create_weights(self, model):
        return nn.ParameterDict({"stem": torch.tensor(2.0), "head": torch.tensor(3.0)})

    def layers(self, model):
        return [find_layer(model, name, key=self.key) for name in ("stem", "head")]

    def at_layer(self, features, layer, context):
        return features * context.weights[layer.name]


def test_a_new_method_can_own_weights_and_act_in_evaluation(monkeypatch):
    monkeypatch.setitem(METHODS, "gain", Gain)
    model = small_net()
    net = Augmented(model, [Gain(), MoEx(p=1, groups=2)], num_classes=CLASSES)
    assert len(list(net.parameters())) == len(list(model.parameters())) + 2
    images, labels = batch()
    F.cross_entropy(*net(images, labels)).backward()
    assert all(weight.grad is not None for weight in net.weights.parameters())
    torch.testing.assert_close(net.eval()(images), 3 * model[1:](2 * model.stem(images)))


@pytest.mark.slow
def test_the_examples_in_the_docs_run():
    page = (Path(__file__).parents[2] / "docs/guides/own_loop.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["scores"].shape == (8, 10) and names["result"].mixed.all()
