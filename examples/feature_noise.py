# feature_noise.py:  featmix train --plugin feature_noise.py aug=feature_noise
import torch

from featmix import Augmentation, Phase, register_method, setting


@register_method("feature_noise")
class FeatureNoise(Augmentation):
    """At one layer, each sample's features are scaled by 1 + N(0, std²)."""

    phase, needs, needs_partner = Phase.FEATURE, set(), False
    layer: str = setting("stage1", "stem, stageN or a module path")
    std: float = setting(0.1, "of the scale", minimum=0)

    def draw(self, rng, shape, progress):
        noise = torch.from_numpy(rng.normal(0, self.std, shape[0]))
        return {"on": torch.tensor(self.std > 0), "noise": noise}

    def layers(self, model):
        return [self.find_layer(model, self.layer)]

    def at_layer(self, features, layer, context):
        scale = 1 + context.draw["noise"] * context.draw["on"]
        return features * scale.to(features.dtype).view(-1, *[1] * (features.ndim - 1))
