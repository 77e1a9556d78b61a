"""Every option, declared once. Flags, recipes and Python keywords are all generated from these classes.

Option names and values are hashed into the keys of finished trainings, so renaming one needs a migration.
"""

__lazy_modules__ = ["hf_coreset.algorithms.scores", "hf_coreset.algorithms.strategies"]

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr

from hf_coreset.algorithms.scores import list_requestable_scores
from hf_coreset.algorithms.strategies import STRATEGIES
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_flag

DEFAULT_MODEL = "timm/mobilenetv3_small_100.lamb_in1k"
DEFAULT_EPOCHS = 10
SIZE_OPTIONS = ("keep", "keep_rows")  # Alternatives: at most one applies.
DEFAULT_SCORES = ("du", "el2n", "grand")


@dataclass(frozen=True)
class RegisteredName:
    """Accept the names that a registry has at the time of validation."""

    list_names: Callable[[], list[str]]

    def __get_pydantic_core_schema__(self, source_type: Any, handler: Any) -> Any:
        return AfterValidator(self._check_name).__get_pydantic_core_schema__(source_type, handler)

    def _check_name(self, name: str) -> str:
        *leading_names, last_name = map(repr, self.list_names())
        if name not in self.list_names():
            raise ValueError(f"should be {', '.join(leading_names)} or {last_name}")
        return name


def _to_list(value: Any) -> list[Any]:
    items = value if isinstance(value, list | tuple | set) else [value]
    return [str(item) if isinstance(item, Path) else item for item in items]


def _split_at_commas(value: Any) -> list[Any]:
    parts = (part for item in _to_list(value) for part in (item.split(",") if isinstance(item, str) else [item]))
    return list(dict.fromkeys(part.strip() if isinstance(part, str) else part for part in parts))


Item = TypeVar("Item")
CommaSeparated = Annotated[Sequence[Item], BeforeValidator(_split_at_commas)]
Names = Annotated[Sequence[str], BeforeValidator(_to_list)]  # A file or column name may contain a comma.
NameOrPath = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]
LocalPath = Annotated[str | Path, AfterValidator(str)]
# Convert a bool to text, so that `keep=True` is rejected and not read as 1.0.
Fraction = Annotated[
    float, BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value), Field(gt=0, le=1)
]
Keep = Fraction | Literal["auto", "clean"]
ScoreName = Annotated[str, RegisteredName(lambda: list_requestable_scores())]  # The lambda defers the import.
StrategyName = Annotated[str, RegisteredName(lambda: list(STRATEGIES))]
Fit = Literal["whole", "crop"]
SchedulerType = Literal["linear", "cosine", "constant_with_warmup"]
Augmentation = Literal["none", "shift", "shift-flip", "crop-flip"]


def define_option(default: Any, description: str, **constraints: Any) -> Any:
    return Field(default, description=description, **constraints)


class Options(BaseModel):
    """What the user requested. None means that the value is resolved later, into a config of `config.py`."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )
    _argument_names: frozenset[str] = PrivateAttr(frozenset())  # Passed as a flag or keyword, and not by a recipe.

    def get_values(self, group: type["Options"]) -> dict[str, Any]:
        """Return the values of the options that `group` declares."""
        return self.model_dump(mode="json", include=set(group.model_fields))

    def get_explicit_values(self, group: type["Options"]) -> dict[str, Any]:
        """Like `get_values`, without the options that were left at their defaults."""
        return self.model_dump(mode="json", include=set(group.model_fields), exclude_unset=True)

    def get_result_values(self, group: type["Options"]) -> dict[str, Any]:
        """Like `get_values`, without the `RUNTIME_OPTIONS`, which do not affect the result."""
        return self.model_dump(mode="json", include=set(group.model_fields) - RUNTIME_OPTIONS)

    def reject_explicit(self, names: Iterable[str], reason: str) -> None:
        """Raise `CoresetError` with `reason` if one of `names` was passed with a value other than its default."""
        for name in names:
            default = type(self).model_fields[name].default
            if name in self._argument_names and getattr(self, name) not in (None, default):
                raise CoresetError(f"{format_flag(name)} {reason}")


class RecipeOption(Options):
    config: LocalPath | None = define_option(None, "a flat YAML file of options; those given here win over it")


class SeedOption(Options):
    seed: int = define_option(0, "seeds training, sampling and tie-breaking", ge=0, lt=2**31)


class ColumnOptions(Options):
    label_column: str | None = define_option(
        None, "column with the class, or a,b,c for a column each (default: inferred)"
    )
    column_prefix: str | None = define_option(None, "prefix of each added column's name, to avoid a collision")
    split: str | None = define_option(None, "split to score and prune (default: the training split, or the only one)")


class HoldoutOptions(Options):
    eval_split: str | None = define_option(None, "split to evaluate on (default: a labelled validation or test split)")
    group_column: str | None = define_option(None, "patient, site or video: held-out rows never share its value")


class DirectoryOptions(Options):
    labels: Names | None = define_option(None, "label files of an image directory (default: detected by content)")
    label_from_name: str | None = define_option(None, "regular expression whose group is the class in a file's name")
    ignore: Names | None = define_option(None, "files or directories to leave out, by name, path or glob")


class ReadingOptions(DirectoryOptions, ColumnOptions, HoldoutOptions):
    dataset_config: str | None = define_option(None, "the dataset's config, where it has several")
    revision: str | None = define_option(None, "branch, tag or commit of a Hub dataset")
    image_column: str | None = define_option(None, "column with the image (default: inferred from type, then name)")
    multi_label: bool | None = define_option(
        None, "whether a cell such as `a b` holds multiple labels (default: inferred)"
    )
    stream: bool | None = define_option(None, "read a Hub dataset shard by shard (default: if it would not fit)")


class MachineOptions(Options):
    cache_dir: LocalPath | None = define_option(
        None, "where decoded images go (default: the Hugging Face assets directory)"
    )
    cache_gb: float = define_option(
        20, "size limit of that cache in gigabytes; least recently used entries are evicted", ge=0
    )
    use_cpu: bool = define_option(False, "ignore any GPU")
    torch_compile: bool = define_option(False, "compile the model; pays off only in long runs")
    dataloader_num_workers: int | None = define_option(None, "processes that load batches (default: none)", ge=0)


class FeatureOptions(Options):
    feature_model: NameOrPath | None = define_option(
        None, "frozen backbone for the audit and selection (default: by the hardware)"
    )
    feature_size: int | None = define_option(None, "side in pixels for that backbone", ge=4, le=1024)


class TrainingOptions(MachineOptions, SeedOption):
    model: NameOrPath = define_option(DEFAULT_MODEL, "Hub name or directory of an image classification model")
    from_scratch: bool = define_option(False, "start from random weights")
    low_resolution: bool = define_option(False, "give a ResNet the 3x3 stem used for CIFAR; needs --from-scratch")
    image_size: int | None = define_option(None, "side in pixels (default: 64, or a transformer's own)", ge=4, le=4096)
    fit: Fit | None = define_option(None, "crop each image's central square (the default), or resize the entire image")
    epochs: int | None = define_option(None, "passes over the data (default: 10)", ge=1, le=9999)
    batch_size: int = define_option(64, "rows per step and process", ge=1)
    learning_rate: float | None = define_option(None, "peak learning rate (default: by the kind of model)", gt=0)
    weight_decay: float = define_option(0.01, "weight decay", ge=0)
    optim: Literal["adamw", "sgd"] = define_option("adamw", "optimizer; sgd has Nesterov momentum of 0.9")
    lr_scheduler_type: SchedulerType = define_option("linear", "decay after warm-up")
    warmup_steps: float = define_option(0.1, "steps of warm-up, or their fraction if below 1", ge=0)
    augmentation: Augmentation = define_option("shift", "random change of each image")
    bf16: bool | None = define_option(None, "train in mixed precision (default: where the hardware gains from it)")


class ScoringOptions(Options):
    scores: CommaSeparated[ScoreName] = define_option(DEFAULT_SCORES, "scores to compute", min_length=1)
    window: int | None = define_option(None, "epochs in a DU window (default: 10, or half of 10 or fewer epochs)", ge=2)
    score_epoch: int | None = define_option(
        None, "epochs done before EL2N and GraNd (default: averaged over three epochs)", ge=0
    )
    clean_view: bool = define_option(False, "take DU from an extra forward on unaugmented images, as its paper does")


class ProbeOption(Options):
    probe: bool = define_option(False, "quick mode: train only a linear probe on frozen features")


class NewRunOptions(FeatureOptions, MachineOptions, SeedOption, ReadingOptions):
    duplicates: Literal["exact", "near"] = define_option(
        "near", "drop only duplicates with equal pixels (exact), or also verified near duplicates"
    )
    max_rows: int | None = define_option(None, "use only a seeded, stratified sample of this many training rows", ge=2)
    output_dir: LocalPath | None = define_option(
        None, "the run directory (default: under runs/, named after the dataset)"
    )


class RunOptions(ProbeOption, ScoringOptions, TrainingOptions, NewRunOptions):
    """The options that a run's manifest records."""

    runs: int = define_option(1, "independent trainings to average; a larger number continues a run", ge=1, le=1000)
    audit: bool = define_option(
        True, "find duplicates, leaks, label errors, outliers and blanks, and compute features for `auto`"
    )


class SourceOption(Options):
    source: LocalPath | None = define_option(None, "where the dataset is now, if it has moved since scoring")


class NameOption(Options):
    name: str | None = define_option(
        None, "name of the coreset, to keep several in one run or repository", pattern=r"^\w[\w.-]{0,63}$"
    )


class DecisionsOption(Options):
    decisions: LocalPath | None = define_option(None, "a table of rows to keep, drop or relabel; the run remembers it")


class OpenRunOptions(RecipeOption, DecisionsOption, SourceOption, NameOption):
    """The options of every command that takes a run directory and a coreset in it."""


class StrategyOptions(Options):
    skip_hardest: float | None = define_option(
        None, "fraction that window and ccs skip (default: grows as keep falls)", ge=0, lt=1
    )
    beta_c: float = define_option(4, "the exponent c of the beta strategy", ge=1)
    keep_rows: int | None = define_option(None, "number of rows to keep, in place of --keep", ge=1)
    min_per_class: int | None = define_option(None, "minimum number of rows to keep of each class that has them", ge=1)


class SelectionOptions(StrategyOptions, SeedOption):
    keep: Keep = define_option(
        0.7, "fraction of the usable rows to keep, such as 0.5; or `auto`; or `clean`, for all unflagged"
    )
    strategy: StrategyName | None = define_option(None, "how rows are chosen (default: auto)")
    by: str | None = define_option(None, "numeric column for top, window or ccs; alone, it means top")


class TargetOptions(Options):
    target_model: NameOrPath | None = define_option(None, "the model that the coreset is for (default: --model)")
    tolerance: float = define_option(1, "percentage points that `--keep auto` may lose", ge=0, le=100)
    seeds: int = define_option(3, "trainings of each subset, with seeds counted up from --seed", ge=1, le=100)
    budget: Literal["epochs", "steps"] = define_option(
        "epochs", "train subsets for the same number of epochs, or of steps, as all rows"
    )
    soft_labels: bool = define_option(False, "train the coreset on its soft labels, with baselines that have them too")


class ParquetOption(Options):
    export: bool = define_option(True, "write the coreset as Parquet; without it, only mark the rows in scores.parquet")


class SplitsOption(Options):
    splits: CommaSeparated[str] | None = define_option(None, "splits to export or push (default: all)")


class PublishingOptions(SplitsOption, NameOption):
    public: bool = define_option(False, "create a public repository, or push into one")
    scores_only: bool = define_option(False, "publish row indices and scores, without images")
    include_scored: bool = define_option(False, "also publish the entire scored dataset, as the config `scored`")
    republish: bool = define_option(False, "confirm that images of a gated or private source may be published")
    dry_run: bool = define_option(False, "show what would be sent, and send nothing")
    license: str | None = define_option(
        None, "license identifier on the card, such as cc-by-4.0 (default: the source's)"
    )


class InspectOptions(RecipeOption, ReadingOptions):
    """The options of `inspect`."""


class AuditOptions(RecipeOption, SourceOption, NewRunOptions):
    """The options of `audit`. `source` applies only to a run directory."""


class ScoreOptions(RecipeOption, RunOptions):
    extend: LocalPath | None = define_option(
        None, "a previous run of this dataset, whose work and decisions carry over"
    )


class SelectOptions(OpenRunOptions, ColumnOptions, ParquetOption, ProbeOption, TargetOptions, SelectionOptions):
    def get_search_values(self) -> dict[str, Any]:
        """Return the explicit options that `--keep auto` passes to the comparison."""
        return self.get_explicit_values(TargetOptions) | self.get_explicit_values(ProbeOption)


class CompareOptions(OpenRunOptions, HoldoutOptions, ProbeOption, TrainingOptions, TargetOptions, StrategyOptions):
    keep: CommaSeparated[Keep] | None = define_option(None, "fractions to test, or `auto` (default: the coreset)")
    strategy: CommaSeparated[StrategyName] | None = define_option(None, "strategies to test (default: auto)")
    by: Names | None = define_option(None, "numeric columns to test with top, window or ccs; alone, it means top")
    ood_dataset: NameOrPath | None = define_option(
        None, "images of other classes, to measure out-of-distribution detection"
    )


class ExportOptions(SplitsOption, OpenRunOptions):
    """The options of `export`."""


class ReviewOptions(OpenRunOptions):
    port: int = define_option(0, "port to serve on; 0 takes any free port", ge=0, le=65535)
    browser: bool = define_option(True, "open the page in a browser")


class PushOptions(PublishingOptions, OpenRunOptions):
    """The options of `push`."""


class PruneOptions(PublishingOptions, DecisionsOption, ParquetOption, ScoreOptions, TargetOptions, SelectionOptions):
    push_to_hub: str | None = define_option(None, "repository to publish to, such as me/name")

    def get_search_values(self) -> dict[str, Any]:
        """Return the options that `--keep auto` passes to the comparison."""
        names = {*TargetOptions.model_fields, *HoldoutOptions.model_fields, *MachineOptions.model_fields}
        target_model = self.target_model or self.get_explicit_values(TrainingOptions).get("model")
        return self.model_dump(include=names, exclude_unset=True) | {"probe": self.probe, "target_model": target_model}


# A linear probe as a comparison's target is solved exactly, so these do not apply to it.
OPTIMIZER_OPTIONS = (
    *("epochs", "batch_size", "learning_rate", "weight_decay"),
    *("optim", "lr_scheduler_type", "warmup_steps", "bf16"),
)

# These may change when a run is continued: they affect speed, paths, the audit, or data that is checked by digest.
RUNTIME_OPTIONS = {*ReadingOptions.model_fields, *MachineOptions.model_fields} - {"column_prefix"}
RUNTIME_OPTIONS |= {"config", "output_dir", "source", "extend", "audit", "duplicates"}

COMMAND_OPTIONS: dict[str, type[Options]] = {
    "prune": PruneOptions,
    "inspect": InspectOptions,
    "audit": AuditOptions,
    "score": ScoreOptions,
    "select": SelectOptions,
    "compare": CompareOptions,
    "review": ReviewOptions,
    "report": OpenRunOptions,
    "export": ExportOptions,
    "push": PushOptions,
}
