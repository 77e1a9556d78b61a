"""The schema of `run.json`. Field names are JSON keys, so renaming one needs a migration."""

from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from hf_coreset.algorithms.schedule import to_score_epochs
from hf_coreset.data.columns import LabelColumn
from hf_coreset.data.provenance import Provenance
from hf_coreset.data.reading_version import INITIAL_READING_VERSION
from hf_coreset.data.split_names import list_evaluation_splits
from hf_coreset.data.targets import Classes, Targets
from hf_coreset.options import RunOptions, SelectionOptions

FORMAT_VERSION = 3
RECORDED_LIBRARIES = ("hf-coreset", "torch", "transformers", "accelerate", "datasets", "timm")


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True)

    def replace_fields(self, **values: Any) -> Self:
        return self.model_copy(update=values)


class SplitMetadata(FrozenModel):
    """The row count of a split, and digests of everything that an export reads from it."""

    rows: int
    images: str
    file_names: str
    other_values: str
    stamp: str | None = None  # Fingerprint of file sizes and times. While it matches, the files are not hashed again.


class SourceMetadata(FrozenModel):
    """What is needed to reopen the dataset and to verify that it is unchanged."""

    origin: Provenance
    split: str
    image_column: str | None
    label_column: LabelColumn | None
    classes: Classes
    rows: int
    digest: str  # Of the training split's images and labels, in order.
    reading: dict[str, Any] | None = None  # The explicit reading options. None in format version 1.
    reading_version: int = INITIAL_READING_VERSION
    columns: dict[str, str] = {}  # A digest of each column's type and class names.
    numeric_columns: list[str] = []
    splits: dict[str, SplitMetadata | None] = {}  # None for a Hub split that was not downloaded.


class ModelRecord(FrozenModel):
    name: str
    revision: str | None = None  # The Hub commit, or a digest of a local directory.
    own_trainer: bool = False  # Whether a user's Trainer trained it.


class Backbone(FrozenModel):
    """The frozen model that computed the features. Its `repr` is part of the key of holdout runs."""

    name: str
    revision: str | None
    size: int
    key: str  # Features with the same key are interchangeable.


class CoresetRecord(SelectionOptions):
    """The options and score columns that a coreset was selected with, and its row count."""

    columns: list[str]
    rows: int
    format_version: int = FORMAT_VERSION  # Of the release that selected it.

    @property
    def selection_options(self) -> SelectionOptions:
        return SelectionOptions(**self.get_values(SelectionOptions))


class UnreadableRow(FrozenModel):
    row: int
    file: str
    reason: str


class Timings(FrozenModel):
    """Seconds spent on preprocessing, on each finished training and on the audit."""

    preparation: float = 0
    runs: list[float] = []
    audit: float = 0

    @property
    def total_seconds(self) -> float:
        return self.preparation + sum(self.runs) + self.audit


def get_library_versions() -> dict[str, str]:
    versions = {}
    for name in RECORDED_LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


class Manifest(FrozenModel):
    format_version: int = FORMAT_VERSION
    options: RunOptions
    defaults: list[str] = []  # The options that were resolved from the data, model or hardware.
    score_epochs: list[int] = []  # Empty in a run of a release that took only one snapshot. See `get_score_epochs`.
    source: SourceMetadata
    model: ModelRecord | None = None  # None if the run was only audited.
    backbone: Backbone | None = None
    versions: dict[str, str] = Field(default_factory=get_library_versions)
    timings: Timings = Timings()
    unreadable: list[UnreadableRow] = []
    value_range: tuple[float, float] | None = None
    scoring_labels: dict[int, int] = {}  # By row: the class that `--extend` carried over and the run was scored with.
    reliability: dict[str, float] = {}  # By score: its estimated rank correlation with that of another seed.
    is_finished: bool = False
    is_audited: bool = False
    audited_duplicates: str | None = None  # The audit's `duplicates` option. None if it did not verify its pairs.
    unlearned_classes: list[int] = []
    audit_notes: list[str] = []
    coresets: dict[str, CoresetRecord] = {}

    @property
    def needs_audit(self) -> bool:
        """Whether the options request an audit that the run does not have."""
        return self.options.audit and not (self.is_audited and self.audited_duplicates == self.options.duplicates)

    @property
    def evaluation_splits(self) -> list[str]:
        """The splits in which the audit searches for leaks."""
        names = [*list_evaluation_splits(self.source.splits), self.options.eval_split]
        return [name for name in dict.fromkeys(names) if name and name != self.source.split]

    def get_score_epochs(self) -> tuple[int, ...]:
        """Return the epochs over which EL2N and GraNd are averaged. `options.score_epoch` is the last of them."""
        return to_score_epochs(self.score_epochs or self.options.score_epoch)

    def replace_timings(self, **seconds: float | list[float]) -> Self:
        return self.replace_fields(timings=self.timings.replace_fields(**seconds))

    def apply_scoring_labels(self, targets: Targets) -> Targets:
        """Return the source's `targets` as they are trained and audited: with the relabellings of an extended run."""
        return targets.relabel_rows({row: [label] for row, label in self.scoring_labels.items()})
