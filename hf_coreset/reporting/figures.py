"""Draw the figures of a scored dataset. They avoid pyplot, so they need no display and leave no global state."""

import io
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from hf_coreset.data.score_columns import ScoredDataset
from hf_coreset.errors import CoresetError
from hf_coreset.option_parsing import parse_options
from hf_coreset.options import SelectOptions
from hf_coreset.selection.coresets import open_with_decisions
from hf_coreset.selection.run_scores import RunScores
from hf_coreset.selection.selector import select_coreset

KEPT_COLOR = "#1f6fb2"
DROPPED_COLOR = "#e69f00"
DATA_MAP_COLUMNS = ("confidence", "variability")
MAX_POINT_COUNT = 20_000  # More points would only overlap.


def data_map(scored: Dataset | DatasetDict | str | Path, keep: float | str | None = None, **options: Any) -> Figure:
    """Plot each row's confidence against its variability.

    Kept and dropped rows have different colors if the run has a coreset, the dataset has an `in_coreset` column, or
    `keep` is set. At most 20,000 rows are drawn, as a seeded sample.

    Args:
        scored: A scored dataset, or a run directory. It needs the columns that the `du` score adds.
        keep: A fraction or "clean", to select a coreset for this figure only.
        **options: Other options of `select`, such as `strategy`, `by` or `name`.

    Returns:
        A Matplotlib figure.

    Example:
        data_map("runs/photos", keep=0.3).savefig("map.png")
    """
    select_options = parse_options(SelectOptions, options if keep is None else {"keep": keep, **options})
    scores: RunScores | ScoredDataset
    if isinstance(scored, str | Path):
        run = open_with_decisions(scored, select_options)
        scores = RunScores(run, select_options.name)
        mask = run.get_coreset_mask(select_options.name)
    else:
        scores = ScoredDataset(scored, select_options.split, select_options.column_prefix, select_options.label_column)
        mask_column = scores.prefix + "in_coreset"
        mask = scores.read_column(mask_column) == 1 if mask_column in scores.get_numeric_columns() else None
    if not can_draw_data_map(scores.get_numeric_columns()):
        raise CoresetError("The data map needs the columns confidence and variability. Score with du among the scores.")
    if keep is not None or select_options.keep_rows is not None:
        mask = select_coreset(scores, select_options).mask
    return draw_data_map({name: scores.read_column(name) for name in DATA_MAP_COLUMNS}, mask)


def can_draw_data_map(column_names: Collection[str]) -> bool:
    return all(name in column_names for name in DATA_MAP_COLUMNS)


def draw_data_map(columns: Mapping[str, np.ndarray], mask: np.ndarray | None) -> Figure:
    """Draw the `DATA_MAP_COLUMNS` of `columns`, colored by the coreset `mask` if there is one."""
    usable_rows = np.flatnonzero(np.isfinite(columns["confidence"]))
    sample = np.random.default_rng(0).choice(usable_rows, min(len(usable_rows), MAX_POINT_COUNT), replace=False)
    is_kept = np.ones(len(sample), int) if mask is None else mask[sample].astype(int)
    colors = to_rgba_array([DROPPED_COLOR, KEPT_COLOR])[is_kept]
    marker_area = np.clip(20_000 / max(1, len(sample)), 2.5, 18)
    figure, axes = _create_figure(5.2, 4.6)
    coordinates = (columns["variability"][sample], columns["confidence"][sample])
    axes.scatter(*coordinates, c=colors, s=marker_area, alpha=0.65, linewidths=0, rasterized=True)
    suffix = f", random sample of {len(sample):,}" if len(sample) < len(usable_rows) else ""
    axes.set(xlabel="Variability", ylabel="Confidence", ylim=(-0.02, 1.02), title=f"{len(usable_rows):,} rows{suffix}")
    axes.set_xlim(left=0)
    if mask is not None:
        handles = [Line2D([], [], color=color, marker="o", linestyle="") for color in (KEPT_COLOR, DROPPED_COLOR)]
        labels = [f"kept ({mask.sum():,})", f"dropped ({len(usable_rows) - mask[usable_rows].sum():,})"]
        figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    return figure


def encode_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150)
    return buffer.getvalue()


def _create_figure(width: float, height: float) -> tuple[Figure, Any]:
    figure = Figure((width, height), layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
