# gridmask.py:  featmix train -m --plugin gridmask.py aug=none,gridmask seed=0,1,2
import torch

from featmix import Augmentation, Phase, register_method, setting


@register_method("gridmask")
class GridMask(Augmentation):
    phase, needs, needs_partner = Phase.ERASE, {"grid", "labels"}, False
    p: float = setting(0.5, "probability per batch", minimum=0, maximum=1)
    period: int = setting(8, "grid period in pixels", minimum=2)

    def draw(self, rng, shape, progress):
        shift = torch.from_numpy(rng.integers(self.period, size=2))
        return {"on": torch.tensor(rng.random() < self.p), "shift": shift}

    def apply(self, batch, context):
        x, shift = batch.images, context.draw["shift"]
        rows, cols = (
            (torch.arange(n, device=x.device) + s) % self.period < self.period // 2
            for n, s in zip(x.shape[2:], shift)
        )
        return batch.with_images(x.masked_fill(rows[:, None] & cols & context.draw["on"], 0))
