"""What the preview's tiles show and say."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from featmix import Augmented
from featmix.augment.tiles import CAPTION_WIDTH, as_grid
from featmix.tasks.classification import plots as mixing
from tests.augment.nets import CLASSES, METHODS, batch, masks_for, residual_net

NAMES = [f"{index:03}.Yellow_headed_Blackbird" for index in range(CLASSES)]
PIXELS_OR_LABELS = {"attribute_mix", "snapmix", "cutout", "mixup", "cutmix", "label_smoothing"}
PIXELS_OR_LABELS |= {"resizemix", "fmix", "saliencymix", "puzzlemix", "automix", "samix"}


@pytest.mark.parametrize("name", sorted(set(METHODS) - {"transmix"}))  # It needs a ViT.
def test_a_feature_method_is_shown_at_a_layer_that_it_changes(name, monkeypatch):
    tiles = []
    monkeypatch.setattr(mixing, "save_sheet", lambda path, title, rows: [*map(tiles.extend, rows)])
    # At their own α, these two leave many samples all but unchanged.
    method = METHODS[name](**{"alpha": 2} if name in ("mixstyle", "efdmix") else {})
    net, (images, labels) = Augmented(residual_net(), [method], num_classes=CLASSES), batch()
    samples = SimpleNamespace(images=images, labels=labels, masks=masks_for(images))
    plot = mixing.MixingPlot(net, NAMES, lambda image: image.sigmoid().movedim(0, 2).numpy())
    before = copy.deepcopy(net.state_dict())
    plot.draw(None, samples, labels)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert all(len(line) <= CAPTION_WIDTH for tile in tiles for line in tile.caption.splitlines())
    after = [at for at, tile in enumerate(tiles) if tile.caption.startswith(f"after {name}")]
    assert len(after) == (0 if name in {*PIXELS_OR_LABELS, "moex"} else 6)
    assert not any(np.array_equal(tiles[at].pixels, tiles[at - 1].pixels) for at in after)


@pytest.mark.parametrize("grid", [(4, 4), (8, 2), (2, 8), (14, 7)])
@pytest.mark.parametrize("class_tokens", [0, 1])
def test_patches_are_laid_out_as_their_image_is(grid, class_tokens):
    patches = np.arange(np.prod(grid)).reshape(grid)
    tokens = np.concatenate([[-1] * class_tokens, patches.ravel()])
    assert np.array_equal(as_grid(tokens, [16 * side for side in grid]), patches)


def test_equal_attribute_weights_are_written_once_and_names_in_full():
    target = torch.tensor([[0.7, 0.7, 0.7], [0, 0.3, 0.3], [0, 0, 0]])
    assert mixing.label_lines(target, ["owl", NAMES[1], "tern"]).splitlines() == [
        "0.70 owl",
        "0.00/0.30/0.30",
        NAMES[1],
    ]
