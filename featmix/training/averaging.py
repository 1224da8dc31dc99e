"""Checkpoint averaging: a run ends with the mean of its last epochs' weights."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from featmix.training.settings import TrainSettings


@dataclass
class EpochAverage:
    """A running mean on the host, kept in the checkpoint."""

    count: int = 0
    mean: dict[str, Tensor] = field(default_factory=dict)

    def after_epoch(self, net: nn.Module, epoch: int, train: TrainSettings) -> None:
        """`epoch` counts from 1; after the last, `net` takes the mean. To call it again for the
        same epoch, as a resumed run may, changes nothing."""
        count = epoch - max(train.epochs - train.average_last, 0)
        if train.average_last == 1 or count < 1:
            return
        live = {
            name: tensor
            for name, tensor in net.state_dict().items()
            if isinstance(tensor, Tensor) and tensor.is_floating_point()
        }
        if count > self.count:
            for name, tensor in live.items():
                own = tensor.to("cpu", copy=True)
                self.mean[name] = self.mean.get(name, own).lerp(own, 1 / count)
            self.count = count
        if epoch == train.epochs:
            for name, tensor in live.items():
                tensor.copy_(self.mean[name])
