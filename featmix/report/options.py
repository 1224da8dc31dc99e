"""The options that choose what a table shows. They are typed, or are keys of a table file.

Both kinds arrive as text, so pydantic parses both with the one model below.
"""

import re
from itertools import cycle
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    field_validator,
)

from featmix.errors import FeatmixError, did_you_mean
from featmix.report.measures import LAST, STATISTICS, Measure
from featmix.report.selection import Filter

MAX_DECIMALS = 8
NOT_A_MAPPING = "write this as `NAME: VALUE` lines, without dashes."
# What to say instead of pydantic's own messages, by the type of its error.
MESSAGES = {
    "missing": "this key is missing.",
    "string_type": "this must be text. If it is, put quotes around it.",
    "bool_parsing": "write true or false.",
    "dict_type": NOT_A_MAPPING,
    "model_type": NOT_A_MAPPING,
}


def as_list(value: Any) -> list[Any]:
    """A list of one item needs no brackets."""
    return value if isinstance(value, list) else [value] if value else []


def as_texts(value: Any) -> list[str]:
    if not all(isinstance(item, str) for item in as_list(value)):
        raise ValueError("write this as on the command line, as in aug=moex.")
    return [one_line(item) for item in as_list(value)]


def one_line(text: str) -> str:
    return " ".join(text.split())


Text = Annotated[str, AfterValidator(one_line)]
Texts = Annotated[list[Text], BeforeValidator(as_list)]


def first_problem(error: ValidationError) -> str:
    """Return "KEY: what is wrong" for the first error, or only the second part if it has no key."""
    first = error.errors()[0]
    message = MESSAGES.get(first["type"]) or str(first.get("ctx", {}).get("error", first["msg"]))
    key = ".".join(map(str, first["loc"]))
    return f"{key}: {message}" if key else message


class TableOptions(BaseModel, frozen=True):
    metric: list[str] = []  # none means the runs' own metric
    split: list[str] = []  # none means "test"
    statistic: Text = LAST
    where: list[Filter] = []
    baseline: list[Filter] = []
    decimals: list[int] = []  # one for all metrics, or one for each
    label: Text = ""
    sort: bool = False
    rank: bool = False
    cost: bool = True
    # No metric is added to those that were typed on the command line.
    is_metric_typed: bool = Field(default=False, exclude=True)

    @field_validator("metric", "split", "decimals", mode="before")
    @classmethod
    def _split_at_commas(cls, typed: Any) -> list[str]:
        names = [name.strip() for text in as_texts(typed) for name in text.split(",")]
        if names and not any(names):
            raise ValueError("it is empty. Is a shell variable unset?")
        return list(filter(None, names))

    @field_validator("where", "baseline", mode="before")
    @classmethod
    def _parse_filters(cls, typed: Any) -> list[Filter]:
        """One text may hold several filters, with spaces between them."""
        parts = (part for text in as_texts(typed) for part in re.split(r"\s+(?=[\w.]+=)", text))
        return list(map(Filter.parse, parts))

    @field_validator("baseline")
    @classmethod
    def _check_baseline(cls, filters: list[Filter]) -> list[Filter]:
        if unfit := [one for one in filters if len(one.values) > 1 or one.key == "seed"]:
            raise ValueError(f"{unfit[0]} must give one value of a setting, as in aug=mixup.")
        return filters

    @field_validator("statistic")
    @classmethod
    def _check_statistic(cls, typed: str) -> str:
        if (name := typed.lower()) not in STATISTICS:
            raise ValueError(
                f"{name} is not a statistic.{did_you_mean(name, STATISTICS)} "
                f"The statistics are: {', '.join(STATISTICS)}."
            )
        return name

    @field_validator("decimals")
    @classmethod
    def _check_decimals(cls, decimals: list[int]) -> list[int]:
        if not all(0 <= number <= MAX_DECIMALS for number in decimals):
            raise ValueError(f"decimals are whole numbers from 0 to {MAX_DECIMALS}.")
        return decimals

    @field_validator("label")
    @classmethod
    def _check_label(cls, label: str) -> str:
        if not re.fullmatch(r"[\w:./+-]+", label, re.ASCII):
            raise ValueError("a LaTeX label has letters, digits and _ : . / + -, as in tab:main.")
        return label

    def measures(self) -> dict[str, int | None]:
        """Return each `SPLIT/METRIC` that is asked for, with its decimals."""
        metrics = self.metric or [""]
        if len(self.decimals) not in (0, 1, len(metrics)):
            raise FeatmixError(
                f"There are {len(self.decimals)} decimals for {len(metrics)} metrics. "
                "Give one number, or one for each metric."
            )
        splits = self.split or ["test"]
        if self.rank:
            if "/" in metrics[0] and not metrics[0].startswith("val/"):
                raise FeatmixError(
                    f"A ranking goes by the first metric on validation data, not by {metrics[0]}. "
                    "Put a metric without a split first."
                )
            splits = ["val", *splits]
        return {
            metric if "/" in metric else f"{split}/{metric}": places
            for metric, places in zip(metrics, cycle(self.decimals or [None]))
            for split in splits
        }

    def ranks_by(self, first: Measure) -> bool:
        """In a table whose runs lack validation scores, the first measure is another split's."""
        return self.rank and first.split == "val"

    def sorts_by(self, first: Measure) -> bool:
        return self.sort or self.ranks_by(first)

    def with_typed(self, typed: dict[str, Any]) -> Self:
        """Return a copy in which each typed option replaces its own. `--where` adds to its own."""
        try:
            parsed = TableOptions.model_validate(typed)
        except ValidationError as error:
            raise FeatmixError(f"--{first_problem(error)}") from None
        changes = {name: getattr(parsed, name) for name in typed}
        changes |= {"where": [*self.where, *parsed.where], "is_metric_typed": "metric" in typed}
        if "metric" in typed and len(self.decimals) > 1:
            changes.setdefault("decimals", [])
        options = self.model_copy(update=changes)
        options.measures()  # This raises now, and not after the training.
        return options
