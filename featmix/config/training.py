"""The `train`, `optim` and `runtime` sections of the config. Imports no torch."""

import re
from typing import Any

from featmix.errors import FeatmixError
from featmix.settings import Settings, setting

# Part of every hash. Raise it when a correction to data, networks or the loop changes results.
TRAINING_REVISION = 1
# fairseq's, for `optim.warmup_steps=null`.
USUAL_WARMUP_STEPS = 4000


class TrainSettings(Settings):
    key = "train"

    epochs: int = setting(10, "Passes over the training set.", minimum=1)
    batch_size: int = setting(64, "Samples per optimiser step, over all devices.", minimum=1)
    accumulation: int = setting(
        1,
        "Micro-batches per batch. BatchNorm and mixing see one at a time.",
        minimum=1,
        in_recipe=False,
    )
    eval_every: int = setting(1, "Epochs between evaluations.", minimum=1)
    drop_last: bool = setting(False, "Skip each epoch's short last batch.", neutral=False)
    balanced: bool = setting(
        False, "Sample with replacement, with all classes equally likely.", neutral=False
    )
    ema_decay: float | None = setting(
        None,
        "Also score a moving average of the weights, with this decay per step.",
        above=0,
        below=1,
    )
    average_last: int = setting(
        1, "Finish with the mean weights of this many last epochs.", minimum=1, neutral=1
    )

    def check(self) -> None:
        super().check()
        check_accumulation(self.key, self.batch_size, self.accumulation)


def check_devices(section: str, batch_size: int, accumulation: int, devices: int) -> None:
    if devices > 1 and batch_size < 2 * accumulation * devices:
        raise FeatmixError(
            f"runtime.devices={devices} leaves micro-batches of fewer than two images. Use fewer, "
            f"or raise {section}.batch_size, which counts the images of all devices together."
        )


def check_accumulation(section: str, batch_size: int, accumulation: int) -> None:
    if accumulation > 1 and batch_size < 2 * accumulation:
        raise FeatmixError(
            f"{section}.accumulation={accumulation} leaves micro-batches of fewer than two images. "
            f"Use at most {max(1, batch_size // 2)}, or raise {section}.batch_size."
        )


class OptimSettings(Settings):
    key = "optim"

    name: str = setting("sgd", "The optimiser.", choices=("sgd", "adam", "adamw"))
    lr: float = setting(0.1, "Peak learning rate.", above=0)
    new_lr: float | None = setting(
        None,
        "Learning rate of layers that the starting weights lack. Default: `lr`.",
        above=0,
        needs_weights=True,
    )
    momentum: float = setting(0.9, "SGD's momentum.", minimum=0, below=1)
    nesterov: bool = setting(True, "Nesterov momentum.")
    betas: list[float] = setting(
        [0.9, 0.999], "Adam's two decay rates.", minimum=0, below=1, neutral=[0.9, 0.999]
    )
    weight_decay: float = setting(1e-4, "An L2 penalty; decoupled for `adamw`.", minimum=0)
    decay_norms_and_biases: bool = setting(
        True,
        "If false, norms, biases and `no_weight_decay` parameters are not decayed.",
        neutral=True,
    )
    layer_decay: float = setting(
        1.0,
        "Ratio of each layer's learning rate to the next one's.",
        above=0,
        maximum=1,
        neutral=1.0,
    )
    clip_norm: float | None = setting(None, "Limit on the norm of all gradients.", above=0)
    schedule: str = setting(
        "step",
        "The learning rate's schedule.",
        choices=("step", "cosine", "constant", "inverse_sqrt"),
    )
    min_lr: float = setting(0.0, "The cosine's final learning rate.", minimum=0, neutral=0.0)
    # Each milestone is rounded up to a whole epoch.
    milestones: list[float] = setting(
        [0.5, 0.75],
        "Fractions of the run at which `step` lowers the learning rate.",
        above=0,
        below=1,
    )
    gamma: float = setting(0.1, "Factor at each milestone.", above=0, maximum=1)
    warmup_epochs: float = setting(0.0, "Epochs of linear warm-up.", minimum=0)
    warmup_steps: int | None = setting(
        0,
        "Steps of warm-up instead. `null` is 4,000, or a fifth of a shorter run.",
        minimum=0,
        neutral=0,
    )
    warmup_lr: float | None = setting(
        None, "The first learning rate. Default: `lr` divided by the warm-up's steps.", minimum=0
    )

    def inactive(self) -> dict[str, str]:
        inactive = {}
        if self.name != "sgd":
            inactive["momentum"] = inactive["nesterov"] = "it needs optim.name=sgd"
        else:
            inactive["betas"] = "it needs optim.name=adam or adamw"
            if self.momentum == 0:
                inactive["nesterov"] = "it needs optim.momentum above 0"
        if self.weight_decay == 0:
            inactive["decay_norms_and_biases"] = "it needs optim.weight_decay above 0"
        if self.warmup_epochs == self.warmup_steps == 0:
            inactive["warmup_lr"] = "it needs optim.warmup_epochs above 0, or optim.warmup_steps"
        if self.schedule != "cosine":
            inactive["min_lr"] = "it needs optim.schedule=cosine"
        if self.schedule != "step":
            inactive["milestones"] = inactive["gamma"] = "it needs optim.schedule=step"
        return inactive

    def recipe(self) -> dict[str, Any]:
        """Where a run is too short for the usual warm-up, its hash holds the shorter one too."""
        usual = {"warmup_steps": USUAL_WARMUP_STEPS} if self.warmup_steps is None else {}
        return super().recipe() | usual

    def check(self) -> None:
        super().check()
        if len(self.betas) != 2:
            raise FeatmixError("optim.betas needs two values, as in [0.9,0.95].")
        if self.warmup_epochs and self.warmup_steps != 0:
            raise FeatmixError("optim.warmup_epochs and optim.warmup_steps are both set. Zero one.")
        if self.schedule == "inverse_sqrt" and self.warmup_epochs == self.warmup_steps == 0:
            raise FeatmixError("optim.schedule=inverse_sqrt needs optim.warmup_steps above 0.")
        for name in sorted({"min_lr", "warmup_lr"} - self.inactive().keys()):
            if (value := getattr(self, name) or 0) > self.lr:
                raise FeatmixError(f"optim.{name}={value} is above optim.lr={self.lr}. Lower it.")


def refuse_overlong(train: TrainSettings, optim: OptimSettings) -> None:
    """Not part of `check`, as a stored run must open whatever it was trained with."""
    if optim.warmup_epochs >= train.epochs:
        raise FeatmixError(
            f"optim.warmup_epochs={optim.warmup_epochs:g} would take up all of "
            f"train.epochs={train.epochs}. Lower it."
        )
    if 1 < train.epochs < train.average_last:
        raise FeatmixError(
            f"train.average_last={train.average_last} is more than train.epochs={train.epochs}. "
            "Lower it."
        )


class RuntimeSettings(Settings):
    key = "runtime"

    device: str = setting("auto", "`cpu`, `cuda` or `cuda:N`. `auto` prefers a GPU.")
    # The resolved number of devices and the resolved precision are part of a run's hash.
    devices: int | str = setting(
        "auto", "Devices that share each batch. `auto` is 1, or follows torchrun or submitit."
    )
    jobs_per_gpu: int = setting(
        1, "Simultaneous jobs per GPU under `hydra/launcher=local`.", minimum=1, maximum=64
    )
    workers: int | str = setting("auto", "Processes that decode large images.")
    precision: str = setting(
        "auto",
        "`auto` is bfloat16 on GPUs that support it, float16 on others, and float32 on CPUs.",
        choices=("auto", "float32", "bfloat16", "float16"),
    )
    compile: bool | str = setting(
        "auto", "Compile the network's blocks. `auto` means `false`.", choices=("auto", True, False)
    )
    recompute: bool = setting(False, "Save memory by recomputing blocks in the backward pass.")
    # A graph needs a single GPU, and neither accumulation nor `recompute`.
    cuda_graph: bool | str = setting(
        "auto",
        "Replay steps as a CUDA graph. `auto` does so where it fits and matches the eager step.",
        choices=("auto", True, False),
    )
    deterministic: bool = setting(False, "Use deterministic GPU kernels.")

    @property
    def device_count(self) -> int:
        """Where no launcher has started the ranks."""
        return 1 if self.devices == "auto" else int(self.devices)

    def check(self) -> None:
        super().check()
        if not re.fullmatch(r"auto|[1-9]\d{0,3}", str(self.devices)):
            raise FeatmixError(
                f"runtime.devices={self.devices} is not allowed: use auto, or a count from 1 to "
                "9999. To choose GPUs, set CUDA_VISIBLE_DEVICES."
            )
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise FeatmixError(
                f"runtime.device={self.device} is not allowed: use auto, cpu, cuda or cuda:N."
            )
        if not re.fullmatch(r"auto|\d+", str(self.workers)):
            raise FeatmixError(
                f"runtime.workers={self.workers} is not allowed: use auto, or a count from 0."
            )
