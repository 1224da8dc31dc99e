"""Label smoothing (Szegedy, Vanhoucke, Ioffe, Shlens and Wojna, 2016)."""

from typing import TYPE_CHECKING

from featmix.augment.settings import MethodSettings, Phase, register_method
from featmix.settings import setting

if TYPE_CHECKING:
    from featmix.training.run import Run


@register_method("label_smoothing")
class LabelSmoothingSettings(MethodSettings):
    implementation = "featmix.methods.label_smoothing.method:LabelSmoothing"
    phase, order = Phase.LABEL, 10
    needs = frozenset({"labels"})

    epsilon: float = setting(0.1, "ε, the weight spread over all classes", minimum=0, below=1)

    def wrap_run(self, run: "Run") -> "Run":
        # Revision 1 did not smooth a single logit. Runs with more classes keep their hashes.
        if len(run.context.dataset.classes) < 2:
            vars(self)["revision"] = 2
        return run
