import pytest
import torch
import torch.nn.functional as F
from torch import nn

from featmix import Augmented, FeatmixError, Mixup, SnapMix
from featmix.backbones.foreign import Weights, find_network
from featmix.backbones.weights import load_backbone
from featmix.data.loader import LabelledBatch
from featmix.tasks.classification.task import Classification

IMAGES, LABELS = torch.randn(4, 3, 8, 8), torch.tensor([0, 1, 2, 1])
BATCH = LabelledBatch(images=IMAGES, labels=LABELS, indices=torch.arange(4))


class TwoHeads(nn.Module):
    def __init__(self, pack=None, classes=3):
        super().__init__()
        self.conv, self.pack = nn.Conv2d(3, 5, 3), pack
        self.fc, self.aux = nn.Linear(5, classes), nn.Linear(5, classes)

    def heads(self, x):
        features = self.conv(x).mean((2, 3))
        return self.fc(features), self.aux(features), features

    def forward(self, x):
        return self.pack(*self.heads(x))


@pytest.mark.parametrize("method", [Mixup, SnapMix])
@pytest.mark.parametrize(
    ("pack", "weight"),
    [
        (lambda main, aux, features: (main, aux), 0.4),
        (lambda main, aux, features: (features, main, None), 0),
        (lambda main, aux, features: [main, [features, aux]], 0.4),
        (lambda main, aux, features: {"aux": aux, "logits": main}, 0.4),
    ],
)
def test_auxiliary_logits_add_to_the_loss_and_the_main_ones_are_scored(pack, weight, method):
    task, net = Classification(), Augmented(TwoHeads(pack), [method()], num_classes=3)
    net.check(IMAGES)
    plan = net.draw((0,), IMAGES.shape, coin=True)
    mixed = net.run(IMAGES, LABELS, plan)
    main, aux = (F.cross_entropy(x, mixed.targets) for x in net.model.heads(mixed.images)[:2])
    torch.testing.assert_close(task.train_step(net, BATCH, plan).loss, main + weight * aux)
    losses = F.cross_entropy(net.model.heads(IMAGES)[0], LABELS, reduction="none")
    torch.testing.assert_close(task.eval_step(net.eval(), BATCH)[:, 4], losses)


def test_outputs_without_logits_are_refused():
    net = Augmented(TwoHeads(lambda *outputs: outputs[2:]), [], num_classes=3).eval()
    with pytest.raises(FeatmixError, match=r"tuple without logits \(B, 3\)"):
        Classification().eval_step(net, BATCH)


def test_fine_tuning_renews_both_classifiers_and_drops_an_absent_one():
    state, model = TwoHeads(classes=7).state_dict(), TwoHeads()
    assert load_backbone(model, state, "w.pt") == ["conv.weight", "conv.bias"]
    del model.aux
    state = find_network(model, Weights(state, None, None), "w.pt").state_dict
    assert load_backbone(model, state, "w.pt") == ["conv.weight", "conv.bias"]
