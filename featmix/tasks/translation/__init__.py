"""Machine translation: DynamicConv on parallel text."""

import re
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from featmix.augment.method import Augmentation
from featmix.backbones.settings import register_backbone
from featmix.data.settings import DatasetSettings, register_dataset
from featmix.errors import FeatmixError
from featmix.settings import Settings, setting
from featmix.training.task_settings import TaskSettings, register_task

if TYPE_CHECKING:
    from featmix.config.schema import Config
    from featmix.training.run import Run


class TextSettings(DatasetSettings):
    source_language: str = setting("de", "The suffix of the files to translate from.")
    target_language: str = setting("en", "The suffix of the files to translate into.")
    parallel_files: list[str] | None = setting(
        None,
        "Your files' names without the language, as `[TRAIN,TEST]` or `[TRAIN,VAL,TEST]`. Default: "
        "all parallel files, if each name tells its own split.",
        in_recipe=False,
    )
    merges: int = setting(
        10_000, "Subword merges to learn, on both languages together.", minimum=1, maximum=100_000
    )

    def inactive(self) -> dict[str, str]:
        given = {"merges": "its merges are in the file `code`"} if self.name == "iwslt14" else {}
        if self.name != "text_folder":
            given["parallel_files"] = "it needs dataset=text_folder"
        return super().inactive() | given

    def check(self) -> None:
        super().check()
        languages = {self.source_language, self.target_language}
        if len(languages) < 2 or not all(re.fullmatch(r"[\w-]+", each) for each in languages):
            raise FeatmixError(
                "dataset.source_language and dataset.target_language must be two different "
                "suffixes of files, such as de and en."
            )
        if self.parallel_files is not None and len(self.parallel_files) not in (2, 3):
            raise FeatmixError("dataset.parallel_files must be [TRAIN,TEST] or [TRAIN,VAL,TEST].")


class TranslatorSettings(Settings):
    key = "translator"

    max_tokens: int = setting(
        4000,
        "Tokens in a batch, with padding, on its longer side. `train.batch_size` limits its "
        "sentences.",
        minimum=1,
    )
    label_smoothing: float = setting(
        0.1, "The weight that all wrong tokens share.", minimum=0, maximum=0.5
    )
    beam: int = setting(4, "Hypotheses that the search keeps.", minimum=1, maximum=100)
    length_penalty: float = setting(
        1.0, "A log-probability is divided by the length to this power.", minimum=0, maximum=10
    )
    max_length: int = setting(200, "Subwords in a translation.", minimum=1, maximum=2000)


@register_task("translation")
class TranslationSettings(TaskSettings):
    implementation = "featmix.tasks.translation.task:Translation"
    samples, inputs = "sentence pairs", "sentences"
    static_shapes = False
    sections = {"translator": TranslatorSettings, "dataset": TextSettings}
    dataset_keys = ("source_language", "target_language", "parallel_files", "merges")
    eval_keys = (
        "translator.beam",
        "translator.length_penalty",
        "translator.max_length",
        "dataset.parallel_files",
    )
    metric_titles = {"bleu": "tokenised BLEU"}

    def suits(self, method: Augmentation) -> bool:
        return method.method_name() == "moex" or super().suits(method)

    def why_unsuitable(self, method: Augmentation) -> str:
        if method.method_name() == "label_smoothing":
            return "it is for class labels; for tokens, set translator.label_smoothing."
        return "it is defined for images, and a sentence has no grid and no class."

    def check_config(self, config: "Config") -> None:
        if config.train.drop_last:
            raise FeatmixError("train.drop_last does not suit batches by tokens. Set it to false.")
        if config.backbone.weights is not None or config.pretraining_config():
            raise FeatmixError(
                "A translation run starts from scratch, as its embeddings belong to its own "
                "subwords. Leave out backbone.weights and pretraining."
            )

    def wrap_run(self, run: "Run") -> "Run":
        from featmix.tasks.translation.stage import SubwordRun  # imports torch

        return SubwordRun(run.context)


@register_backbone("dynamic_conv", task="translation")
def dynamic_conv(
    num_classes: int,
    width: int = 512,
    hidden: int = 1024,
    heads: int = 4,
    encoder_layers: int = 7,
    decoder_layers: int = 6,
    dropout: float = 0.3,
    weight_dropout: float = 0.1,
) -> Any:
    from featmix.tasks.translation.dynamic_conv import DynamicConv, Shape  # imports torch

    shape = Shape(width, hidden, heads, dropout, weight_dropout)
    return DynamicConv(shape, encoder_layers, decoder_layers)


def require_extra() -> None:
    if not (find_spec("sacrebleu") and find_spec("subword_nmt")):
        raise FeatmixError(
            "Translation needs featmix's extra `translation`: pip install sacrebleu subword-nmt."
        )


register_dataset("iwslt14", task="translation")("featmix.tasks.translation.readers:iwslt14")
register_dataset("multi30k", task="translation")("featmix.tasks.translation.readers:multi30k")
register_dataset("text_folder", task="translation")("featmix.tasks.translation.readers:text_folder")
