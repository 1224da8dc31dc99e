"""One class for each audio clip: image networks on log-mel spectrograms."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from featmix.augment.method import Augmentation
from featmix.data.locate import root_of
from featmix.data.settings import CLASS_KEYS, DatasetSettings, register_dataset
from featmix.settings import setting
from featmix.training.task_settings import TaskSettings, register_task

if TYPE_CHECKING:
    from featmix.config.schema import Config

RATE = 16_000  # samples a second
WINDOW, HOP = 2048, 512  # of the STFT, in samples
MAX_SECONDS = 30


class ClipSettings(DatasetSettings):
    seconds: float | None = setting(
        None,
        "An audio clip is cut or padded at its end to this length. Default: the whole seconds "
        "that the longest of your own clips needs, and 1 for Speech Commands.",
        minimum=0.25,
        maximum=MAX_SECONDS,
    )
    version: int = setting(1, "Of Speech Commands: 1 for v0.01, 2 for v0.02.", choices=(1, 2))

    @property
    def clip_seconds(self) -> float:
        return self.seconds or 1.0

    @property
    def clip_length(self) -> int:
        """In samples."""
        return round(self.clip_seconds * RATE)

    def measure_defaults(self) -> None:
        from featmix.tasks.speech.audio_folder import needed_seconds  # imports this module

        if self.name == "audio_folder" and self.seconds is None:
            self.seconds = needed_seconds(root_of(self))

    def recipe(self) -> dict[str, Any]:
        seconds = {} if "seconds" in self.inactive() else {"seconds": self.clip_seconds}
        return super().recipe() | seconds

    def inactive(self) -> dict[str, str]:
        inactive = super().inactive()
        if self.name != "speech_commands":
            inactive["version"] = "it needs dataset=speech_commands"
        if self.name == "audio_folder":
            del inactive["test_fraction"], inactive["lists"]
        return inactive


@register_task("speech")
class SpeechSettings(TaskSettings):
    implementation = "featmix.tasks.speech.task:Speech"
    samples = "audio clips"
    provides = frozenset({"grid", "labels", "eval_hooks"})
    sections = {"dataset": ClipSettings}
    dataset_keys = (*CLASS_KEYS, "seconds", "version")
    eval_keys = ("dataset.seconds",)

    mels: int = setting(32, "Mel bands: the spectrogram's height.", minimum=8, maximum=256)
    balanced: bool = setting(
        True, "Draw an epoch's clips with replacement, with all classes equally likely."
    )
    p: float = setting(
        0.5, "Probability of each audio augmentation, for each clip.", minimum=0, maximum=1
    )
    speed: float = setting(
        0.2, "Greatest relative change of speed and pitch together.", minimum=0, maximum=0.5
    )
    stretch: float = setting(
        0.2, "Greatest relative change of speed alone.", minimum=0, maximum=0.5
    )
    shift: int = setting(8, "Greatest shift in time, in frames of 32 ms.", minimum=0, maximum=1000)
    noise: float = setting(0.45, "Greatest weight of background noise.", minimum=0, below=1)

    def inactive(self) -> dict[str, str]:
        strengths = () if self.p else ("speed", "stretch", "shift", "noise")
        return dict.fromkeys(strengths, "task.speech.p is 0")

    def backbone_input(self, config: "Config") -> tuple[int, int | Sequence[int]]:
        return 1, (self.mels, 1 + config.section(ClipSettings).clip_length // HOP)

    def suits(self, method: Augmentation) -> bool:
        return super().suits(method) and not method.stage_revisions

    def why_unsuitable(self, method: Augmentation) -> str:
        if method.stage_revisions:
            return "its stages read photographs."
        return super().why_unsuitable(method)


register_dataset("speech_commands", task="speech")("featmix.tasks.speech.speech_commands:read")
register_dataset("audio_folder", task="speech")("featmix.tasks.speech.audio_folder:read")
