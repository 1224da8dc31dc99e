"""The base of tasks whose model also looks at warped or cropped views of an image."""

from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from featmix.augment.augmented import Augmented
from featmix.augment.tiles import Column, Tile, evenly_spread, wrapped
from featmix.backbones.feature_maps import final_channels, refuse_head_options
from featmix.data.loader import LabelledBatch
from featmix.errors import FeatmixError
from featmix.tasks.classification.task import Classification

PLOTTED_IMAGES = 8


class WithViews(Classification):
    """Adds the views to `featmix preview`, and draws a finished run's in views.png."""

    def fingerprint(self) -> dict[str, Any]:
        config = self.context.config
        refuse_head_options(config.backbone.options, f"task={config.task.name}")
        return super().fingerprint()

    def headless_backbone(self) -> tuple[Any, int]:
        """Return a new copy without its classifier, and the channels of its `final_map`."""
        config, user = self.context.config, f"task={self.context.config.task.name}"
        backbone: Any = self.context.backbone()
        channels = final_channels(backbone, config.dataset.image_size, user)
        backbone.reset_classifier(0)
        return backbone, channels

    def views(self, output: Any) -> dict[str, Tensor]:
        """Return the images (B, 3, H, W) and maps (B, h, w) in the model's output, by caption."""
        raise NotImplementedError

    def plot_batch(self, path: Path, net: Augmented, batch: LabelledBatch) -> None:
        from featmix.tasks.classification.plots import MixingPlot  # matplotlib is slow to import

        note = "The model's views come from a classifier that has not learned yet."
        plot = MixingPlot(net, self.context.dataset.classes, self.picture, self._tiles, note)
        plot.draw(path, batch, self.targets(batch, net.num_classes))

    def maps_column(self, net: Augmented, batch: LabelledBatch) -> Column:
        raise FeatmixError(
            f"task={self.context.config.task.name} looks at several views, so one activation map "
            "would mislead. The run's views.png shows where it looks."
        )

    @torch.no_grad()
    def plot_results(self, folder: Path, net: Augmented) -> None:
        from featmix.augment.tiles import save_sheet

        test, classes = self.context.dataset.test, self.context.dataset.classes
        chosen = evenly_spread(len(test), PLOTTED_IMAGES)
        rows = []
        with closing(self.build_loader(test, "test")) as loader:
            # Images go one at a time, since the memory may hold no more.
            for batch in loader.batches(list(chosen[:, None]), 0):
                image = self._tile(batch.images[0], wrapped(classes[int(batch.labels)]))
                rows.append([image, *self._tiles(net.eval()(batch.images))])
        save_sheet(folder / "views.png", "Test images, and where the model looks.", rows)

    def _tiles(self, output: Any) -> list[Tile]:
        """Return the first sample's views, then the second's, and so on."""
        views = self.views(output)
        samples = zip(*views.values(), strict=True)
        return [tile for sample in samples for tile in map(self._tile, sample, views)]

    def _tile(self, view: Tensor, caption: str) -> Tile:
        return Tile(self.picture(view) if view.ndim == 3 else view.float().cpu().numpy(), caption)
