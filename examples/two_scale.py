# two_scale.py:  featmix train --plugin two_scale.py dataset=cub task=two_scale aug=moex
import torch.nn.functional as F

from featmix import Classification, StepOutput, register_task, setting


@register_task("two_scale")
class TwoScale(Classification):
    passes = 2
    weight: float = setting(0.5, "weight of the half-size loss", minimum=0)

    def train_step(self, net, batch, plan):
        with net.augment(batch.images, batch.labels, plan) as mixed:
            full = net.model(mixed.images)
            half = net.model(F.avg_pool2d(mixed.images, 2))
        main, aux = (F.cross_entropy(z.float(), mixed.targets) for z in (full, half))
        return StepOutput(main + self.weight * aux, mixed.mixed.sum(), {"aux_loss": aux})
