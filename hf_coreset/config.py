"""Frozen configs, built from options whose defaults have been resolved."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from hf_coreset.algorithms.schedule import to_score_epochs
from hf_coreset.options import Options, ProbeOption, RunOptions, TrainingOptions

PROBE_LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class NetworkConfig:
    """An image classifier and its input."""

    model: str
    revision: str | None  # The Hub commit, or the digest of a local directory. None selects the current one.
    from_scratch: bool
    low_resolution: bool
    image_size: int
    fit: str
    augmentation: str


@dataclass(frozen=True)
class TrainingConfig:
    """The model and hyperparameters of a training. `TrainingOptions` describes the fields."""

    network: NetworkConfig | None  # None for a linear probe on features.
    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    optim: str
    lr_scheduler_type: str
    warmup_steps: float
    bf16: bool
    use_cpu: bool
    torch_compile: bool
    dataloader_num_workers: int

    @classmethod
    def from_options(cls, options: TrainingOptions, revision: str | None = None) -> Self:
        """Build the config of the resolved `options`, with the model pinned to `revision`."""
        values: dict[str, Any] = {"dataloader_num_workers": options.dataloader_num_workers or 0}
        if isinstance(options, ProbeOption) and options.probe:
            values |= {"learning_rate": options.learning_rate or PROBE_LEARNING_RATE, "bf16": bool(options.bf16)}
            return _build_config(cls, options, network=None, **values)
        return _build_config(cls, options, network=_build_config(NetworkConfig, options, revision=revision), **values)


@dataclass(frozen=True)
class ScoringConfig:
    """The trainings of a run, and the scores that they record."""

    training: TrainingConfig
    training_count: int
    seed: int  # Of the first training. Later trainings count up from it.
    scores: tuple[str, ...]
    window: int
    score_epochs: tuple[int, ...]  # Empty if `scores` has neither EL2N nor GraNd.
    clean_view: bool

    @classmethod
    def from_options(cls, options: RunOptions, revision: str | None = None, score_epochs: Sequence[int] = ()) -> Self:
        """Build the config of the resolved `options`. `score_epochs` replaces the single `options.score_epoch`."""
        values: dict[str, Any] = {"training_count": options.runs, "scores": tuple(options.scores)}
        values["score_epochs"] = to_score_epochs(score_epochs or options.score_epoch)
        return _build_config(cls, options, training=TrainingConfig.from_options(options, revision), **values)


def _build_config(config_class: Any, options: Options, **overrides: Any) -> Any:
    """Instantiate `config_class`. A field that is not in `overrides` takes the option of the same name."""
    values = {field.name: getattr(options, field.name) for field in fields(config_class) if field.name not in overrides}
    if unresolved_names := [name for name, value in values.items() if value is None]:
        raise ValueError(f"{config_class.__name__} requires resolved options, but {unresolved_names} are None.")
    return config_class(**values, **overrides)
