"""What result.json holds. A key that an earlier release or a stage does not write has a default."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

FORMAT = 1
MEAN_CLASS_ACCURACY = "mean_class_accuracy"  # the metric that is also shown for uneven classes


def is_folder_dataset(name: object) -> bool:
    """Return True for `folder` and KIND_folder, which read the user's own `dataset.root`."""
    return str(name).rpartition("_")[2] == "folder"


def check_provenance(provenance: dict[str, Any]) -> dict[str, Any]:
    """Raise ValueError unless the parts of its identity that tables look into are mappings."""
    match provenance:
        case {"identity": {**identity}} if isinstance(recipe := identity.get("recipe", {}), dict):
            parts = [recipe.get(name, {}) for name in ("dataset", "aug", "train")]
            parts += [identity.get(name, {}) for name in ("stages", "data")]
            if all(isinstance(part, dict) for part in parts):
                return provenance
    raise ValueError("its identity is not laid out as featmix writes it")


class MainMetric(BaseModel, frozen=True):
    name: str
    direction: Literal["min", "max"]


class Epoch(BaseModel, extra="allow"):
    """One epoch's scores. The further keys are the test metrics."""

    __pydantic_extra__: dict[str, float]
    epoch: int
    val: dict[str, float] = {}

    @property
    def by_split(self) -> dict[str, dict[str, float]]:
        held_out = {"val": self.val} if self.val else {}
        return held_out | {"test": self.__pydantic_extra__}


class Result(BaseModel):
    """The keys of result.json that featmix reads again, except for the long `history`.

    A training also writes `train_examples`, `test_examples`, `train_images_per_second` (the median
    epoch's) and `mixed_share` (the mean fraction of samples that were mixed with another).
    `arrays` has a digest of each .npz file as it was written, so that a later edit is noticed.

    `provenance` has the libraries' `versions`, the `commit`, digests of the `modules` that the run
    used and of that `source` as a whole, the `device`, the rest of the `setup` that decides its
    speed, the `identity` that was hashed, and digests of the data files' `contents`. Its `earlier`
    lists any other code, device or setup that trained the run before a resume.
    """

    format: int = Field(le=FORMAT)
    kind: str  # "train", or the name of a stage
    hash: str
    provenance: Annotated[dict[str, Any], AfterValidator(check_provenance)]
    # A stage that trains nothing lacks these three.
    metric: MainMetric | None = None
    last: Epoch | None = None
    best: Epoch | None = None  # chosen on the validation split, or else on the test split
    mining_epochs: int | None = None
    val_examples: int = 0
    # The time of its own work. A training counts loading, but not scoring, saving or its stages.
    seconds: float | None = None
    compiled: bool = False
    cuda_graph: bool = False
    dataset_root: str | None = None  # of the user's own dataset
    data_shortfalls: list[str] = []  # how the data falls short of the official set
    uneven_splits: list[str] = []  # whose classes differ much in size
    left_out: dict[str, int] = {}  # by split, the samples that its weights had seen
    stages: dict[str, dict[str, Any]] = {}  # by hash, the identity of each
    other_code: dict[str, str] = {}  # by stage, how its code differed

    def headline(self, split: str, epoch: Epoch | None = None) -> dict[str, float]:
        """Return the main metric, its EMA's, and the mean class accuracy if the classes are uneven.

        They are those of the last epoch, unless another is given.
        """
        assert self.metric and self.last
        names = [self.metric.name, f"ema_{self.metric.name}"]
        if split in self.uneven_splits:
            names.append(MEAN_CLASS_ACCURACY)
        scores = (epoch or self.last).by_split[split]
        return {name: scores[name] for name in names if name in scores}

    @property
    def objective(self) -> float:
        """What a search minimises: the last validation metric, of the EMA if there is one.

        A score in per cent, for which higher is better, counts as its distance from 100.
        """
        assert self.metric and self.last
        name, scores = self.metric.name, self.last.val
        value = scores.get(f"ema_{name}", scores[name])
        return value if self.metric.direction == "min" else 100 - value

    @model_validator(mode="after")
    def _has_its_metric(self) -> Self:
        if self.kind == "train" or self.metric:
            for epoch in (self.last, self.best):
                if not (self.metric and epoch and self.metric.name in epoch.by_split["test"]):
                    raise ValueError("`last` or `best` lacks the main metric")
        return self


class History(BaseModel):
    """This is read apart from `Result`, since only tables need it and it is most of the file."""

    history: list[dict[str, float]] = []


def without_test(figures: dict[str, Any]) -> dict[str, Any]:
    """Return what a trial may show of a row of metrics.jsonl, or of a result."""
    shown = {key: value for key, value in figures.items() if not key.startswith("test/")}
    for epoch in shown.keys() & {"last", "best"}:
        shown[epoch] = {key: shown[epoch][key] for key in shown[epoch].keys() & {"epoch", "val"}}
    return shown
