"""A trained classifier, with what is needed to use it on new images."""

from collections.abc import Callable

from torch import Tensor, nn

from featmix.augment.augmented import Augmented
from featmix.data.image_loader import Preprocess
from featmix.errors import FeatmixError


class Classifier(nn.Module):
    """A trained module that maps images to logits.

    `load_run` returns one. It takes inputs (B, 3, H, W), and works in evaluation mode only.

    Attributes:
        preprocess: Prepares a file or a PIL image as the run's test images were, as (3, H, W).
        classes: The class names, in the order of the logits.
        description: Says which weights were loaded.
    """

    def __init__(
        self,
        net: Augmented,
        class_logits: Callable[[Augmented, Tensor], Tensor],
        preprocess: Preprocess,
        classes: list[str],
        description: str,
    ) -> None:
        super().__init__()
        self._net, self._class_logits = net, class_logits
        self.preprocess, self.classes, self.description = preprocess, classes, description
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        if self.training:
            raise FeatmixError(
                "This model is for evaluation mode: call eval(). To go on training, export the "
                "run, or give it as backbone.weights."
            )
        logits = self._class_logits(self._net, images)
        if logits.shape != (images.shape[0], len(self.classes)):
            raise FeatmixError(
                f"The network gives {tuple(logits.shape)}, not a logit for each of "
                f"{len(self.classes)} classes. Its task must override class_logits."
            )
        return logits
