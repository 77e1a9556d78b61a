"""Draw the primary metric against the kept fraction, with one panel for each target, budget and set of test rows."""

import math
import textwrap
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from hf_coreset.comparison.formatting import find_easy_column, format_setup, get_metric_label
from hf_coreset.comparison.history import (
    BASELINE_SUBSETS,
    SetupResults,
    convert_evidence,
    get_rule_options,
    load_history,
)
from hf_coreset.comparison.records import (
    FULL_SUBSET,
    RANDOM_SUBSET,
    SAME_STEPS_SUBSET,
    SubsetRecord,
    add_label_suffix,
    load_evidence,
)
from hf_coreset.formatting import escape_surrogates, format_flags
from hf_coreset.runs.state import RunState

PANEL_INCHES = (6.4, 3.9)
MAX_PANEL_COLUMNS = 2
TITLE_WIDTH = 78  # In characters.
MAX_TICK_COUNT = 8
LOG_AXIS_RATIO = 12  # The axis is logarithmic if the largest fraction is more than this multiple of the smallest.
# The Okabe-Ito colors. Their count and that of the markers are coprime, so a pair repeats only after 42 curves.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
BASELINE_STYLES: dict[str, dict[str, Any]] = {
    FULL_SUBSET: {"color": "black"},
    RANDOM_SUBSET: {"color": "#777777", "marker": "h"},
    SAME_STEPS_SUBSET: {"color": "#aaaaaa", "marker": "<"},
}
NAMES = {FULL_SUBSET: "all rows", SAME_STEPS_SUBSET: "all rows, same steps"}


class Curve(NamedTuple):
    subset: str
    name: str  # For the legend. A curve with soft labels has the name, and hence the color, of that with hard labels.
    soft_labels: bool


def draw_run_curves(run: RunState, name: str | None) -> Figure | None:
    """Draw the run's current results or, without any, the verdict on the coreset `name`. Return None without both."""
    setups = load_history(run).setups
    if not setups and (evidence := load_evidence(run, name)):
        setups = [convert_evidence(evidence)]
    return draw_curves(setups) if setups else None


def draw_curves(setups: list[SetupResults]) -> Figure:
    """Draw one panel for each of `setups`. A point is the mean over seeds, and its bar is their standard deviation."""
    column_count = min(len(setups), MAX_PANEL_COLUMNS)
    row_count = math.ceil(len(setups) / column_count)
    figure = Figure((PANEL_INCHES[0] * column_count, PANEL_INCHES[1] * row_count), layout="constrained")
    panels = [_collect_curves(setup) for setup in setups]
    names = dict.fromkeys(curve.name for curves in panels for curve in curves if curve.subset not in BASELINE_SUBSETS)
    styles = {
        name: {"color": COLORS[index % len(COLORS)], "marker": MARKERS[index % len(MARKERS)]}
        for index, name in enumerate(names)
    }
    for index, (setup, curves) in enumerate(zip(setups, panels, strict=True)):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        _draw_panel(axes, curves, styles)
        axes.set_ylabel(f"{get_metric_label(setup.trainings[0].metrics)} (%)")
        axes.set_title(_escape_text(_format_title(setup, setups)), loc="left", fontsize=9)
    return figure


def _collect_curves(setup: SetupResults) -> dict[Curve, dict[float, list[float]]]:
    """Return each curve's values of the primary metric by the percentage of rows kept, with the baselines last."""
    curves: dict[Curve, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    ranks = {subset: rank for rank, subset in enumerate(BASELINE_SUBSETS, 1)}
    for training in sorted(setup.trainings, key=lambda training: ranks.get(training.subset.subset, 0)):
        subset = training.subset
        # `keep` refers to the rows with a value in the `by` column, which can be fewer than all rows.
        is_of_all_rows = subset.subset == SAME_STEPS_SUBSET or abs(subset.keep * setup.full_rows - subset.rows) < 1
        percentage = 100 * (subset.keep if is_of_all_rows else subset.rows / setup.full_rows)
        curve = Curve(subset.subset, _format_name(subset), subset.soft_labels)
        curves[curve][percentage].append(100 * next(iter(training.metrics.values())))
    return curves


def _draw_panel(axes: Axes, curves: dict[Curve, dict[float, list[float]]], styles: dict[str, Any]) -> None:
    handles: list[Any] = []
    for curve, points in curves.items():
        percentages = sorted(points)
        means = [float(np.mean(points[percentage])) for percentage in percentages]
        spreads = [float(np.std(points[key], ddof=1)) if len(points[key]) > 1 else 0 for key in percentages]
        style: dict[str, Any] = {"linestyle": "--" if curve.soft_labels else "-", "linewidth": 1.3}
        style.update(BASELINE_STYLES.get(curve.subset) or styles[curve.name])
        if curve.subset == FULL_SUBSET:
            axes.axhspan(means[0] - spreads[0], means[0] + spreads[0], color="black", alpha=0.07, linewidth=0)
            handles.append(axes.axhline(means[0], **style))
        else:
            # Open markers stay visible where curves coincide. A single point has no line to show its soft labels.
            style.update(markersize=6, fillstyle="left" if curve.soft_labels else "none")
            handles.append(axes.errorbar(percentages, means, spreads, capsize=2, elinewidth=0.7, **style))
    ticks = sorted({key for curve, points in curves.items() if curve.subset != FULL_SUBSET for key in points})
    if ticks[-1] > LOG_AXIS_RATIO * ticks[0]:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_xticks([tick for tick in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100) if ticks[0] <= tick <= ticks[-1]])
    elif len(ticks) <= MAX_TICK_COUNT:
        axes.set_xticks(sorted({float(f"{tick:.2g}") for tick in ticks}))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}" if 0 <= value <= 100 else "")
    axes.set_xlabel("Rows kept (%)")
    axes.margins(y=0.08)
    axes.grid(axis="y", color="#e8e8e8", linewidth=0.6)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    labels = [_escape_text(textwrap.fill(add_label_suffix(curve.name, curve.soft_labels), 28)) for curve in curves]
    column_count = math.ceil(len(labels) / 16)
    position: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": column_count}
    axes.legend(handles, labels, frameon=False, fontsize=8, handlelength=3, **position)


def _format_name(subset: SubsetRecord) -> str:
    options = get_rule_options(subset)
    if subset.subset == RANDOM_SUBSET and options:
        return f"{RANDOM_SUBSET}, of rows with {options['by'] or 'scores'}"
    remarks = ["easiest"] if subset.subset != RANDOM_SUBSET and find_easy_column(subset.choice) else []
    remarks += format_flags(options)
    return NAMES.get(subset.subset, subset.subset) + (f" ({' '.join(remarks)})" if remarks else "")


def _format_title(setup: SetupResults, setups: list[SetupResults]) -> str:
    """Return the target and test rows of `setup`, and the options in which a setup with that description differs."""

    def describe_setup(other: SetupResults) -> str:
        return f"Target: {format_setup(other.options)}\nTested on {other.tested_on}"

    title = describe_setup(setup)
    similar_options = [other.options for other in setups if describe_setup(other) == title]
    values = setup.options.items()
    flags = format_flags({name: value for name, value in values if any(o.get(name) != value for o in similar_options)})
    has_bars = len({training.seed for training in setup.trainings}) > 1
    title += "; mean ± standard deviation over seeds" if has_bars else ""
    lines = filter(None, [*title.splitlines(), " ".join(flags)])
    return "\n".join(textwrap.fill(line, TITLE_WIDTH, break_on_hyphens=False) for line in lines)


def _escape_text(text: str) -> str:
    """Escape dollar signs, which Matplotlib reads as the start of a formula."""
    return escape_surrogates(text).replace("$", r"\$")
