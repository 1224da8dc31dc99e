"""Label smoothing (Szegedy, Vanhoucke, Ioffe, Shlens and Wojna, 2016)."""

from featmix.augment.settings import MethodSettings, Phase, register_method
from featmix.settings import setting


@register_method("label_smoothing")
class LabelSmoothingSettings(MethodSettings):
    implementation = "featmix.methods.label_smoothing.method:LabelSmoothing"
    phase, order = Phase.LABEL, 10
    needs = frozenset({"labels"})

    epsilon: float = setting(0.1, "ε, the weight spread over all classes", minimum=0, below=1)
