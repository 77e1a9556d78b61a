"""Resolve the selection options into a `SelectionConfig`."""

from dataclasses import dataclass
from typing import Literal, Self

from hf_coreset.algorithms.scores import PRIORITY
from hf_coreset.algorithms.strategies import STRATEGIES, Strategy
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_command, format_list
from hf_coreset.options import SelectionOptions

DEFAULT_STRATEGY = "auto"
DEFAULT_STRATEGY_WITH_BY = "top"


@dataclass(frozen=True)
class SelectionConfig:
    """The parameters of one selection, with defaults applied and validated against the split's columns."""

    strategy: Strategy
    columns: tuple[str, ...]  # The columns that the strategy ranks by.
    size: int | float | Literal["clean"]  # A row count, a fraction of the candidates, or all unflagged rows.
    is_size_explicit: bool  # If not, the decisions may override `size`.
    is_clean: bool  # Whether `--keep clean` applies. It can be combined with a row count when a coreset is reselected.
    min_per_class: int  # 0 disables the constraint.
    seed: int
    skip_hardest: float | None  # None lets the strategy derive it from the kept fraction.
    beta_c: float

    @classmethod
    def from_options(cls, options: SelectionOptions, numeric_columns: list[str], can_clean: bool) -> Self:
        """Resolve `options` for a split with `numeric_columns`. `can_clean` is whether it has flags or decisions."""
        size = _resolve_size(options, can_clean)
        strategy_name, columns = resolve_strategy(options, numeric_columns)
        return cls(
            strategy=STRATEGIES[strategy_name],
            columns=columns,
            size=size,
            is_size_explicit=options.keep_rows is not None or "keep" in options.model_fields_set,
            is_clean=options.keep == "clean",
            min_per_class=options.min_per_class or 0,
            seed=options.seed,
            skip_hardest=options.skip_hardest,
            beta_c=options.beta_c,
        )


def resolve_strategy(options: SelectionOptions, numeric_columns: list[str]) -> tuple[str, tuple[str, ...]]:
    """Return the name of the strategy that `options` request, and the `numeric_columns` that it ranks by."""
    name = options.strategy or (DEFAULT_STRATEGY_WITH_BY if options.by else DEFAULT_STRATEGY)
    column_sets = STRATEGIES[name].column_sets
    available = format_list(numeric_columns, 20)
    if options.by is None:
        for columns in column_sets:
            if set(columns) <= set(numeric_columns):
                return name, columns
        required = " and ".join(column for column in column_sets[0] if column != PRIORITY)
        raise CoresetError(
            f"The {name} strategy needs the score {required}, but the numeric columns are: {available}. "
            "Score the dataset first, or pass --by with one of them."
        )
    if not STRATEGIES[name].accepts_by and () not in column_sets:  # A strategy that needs no column tolerates --by.
        alternatives = format_list([strategy.name for strategy in STRATEGIES.values() if strategy.accepts_by])
        raise CoresetError(f"The {name} strategy does not accept --by. Omit it, or use one of: {alternatives}.")
    if options.by not in numeric_columns:
        raise CoresetError(f"There is no numeric column {options.by!r}. Pass --by with one of: {available}.")
    return name, (options.by,)


def _resolve_size(options: SelectionOptions, can_clean: bool) -> int | float | Literal["clean"]:
    if options.keep_rows is not None:
        return options.keep_rows
    if options.keep == "auto":
        raise CoresetError("--keep auto trains on the images, so it needs a run directory. Pass one, or a fraction.")
    if options.keep == "clean" and not can_clean:
        raise CoresetError(
            "--keep clean drops the rows that an audit flagged, but this dataset was not audited. "
            f"Run `{format_command('audit', 'RUN')}` first, or pass a fraction."
        )
    return "clean" if options.keep == "clean" else float(options.keep)
