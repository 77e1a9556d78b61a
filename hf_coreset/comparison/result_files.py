"""Write `results.csv` and `curve.png`, which show the current results of all comparisons of a run."""

import csv
import io
from typing import Any

from hf_coreset.comparison.curves import draw_curves
from hf_coreset.comparison.history import SetupResults, TrainingResult, load_history
from hf_coreset.comparison.records import RANDOM_SUBSET, add_label_suffix
from hf_coreset.formatting import escape_formula, escape_surrogates, format_count
from hf_coreset.runs.artifact_registry import ArtifactRegistry
from hf_coreset.runs.state import RunState
from hf_coreset.runs.store import RunStore

TABLE_FILE = "results.csv"
FIGURE_FILE = "curve.png"
FIGURE_DPI = 300
SETUP_ID_LENGTH = 8


def write_result_files(run: RunState) -> str:
    """Write both files, or remove them if no result is current. Return a summary for the log."""
    store = RunStore.from_state(run)
    with store.lock_directory():  # Of two concurrent commands, the later one writes the results of both.
        history = load_history(run)
        if not history.setups:
            registry = ArtifactRegistry.from_directory(run.directory)
            registry.remove_files([name for name in (TABLE_FILE, FIGURE_FILE) if name in registry.files])
            return f"{run.directory} has no current results."
        image = io.BytesIO()
        draw_curves(history.setups).savefig(image, format="png", dpi=FIGURE_DPI)
        table_path = store.write_artifact(TABLE_FILE, encode_results_csv(history.setups))
        figure_path = store.write_artifact(FIGURE_FILE, image.getvalue())
    results = format_count(sum(len(setup.trainings) for setup in history.setups), "result")
    summary = f"Wrote {results} to {table_path} and {figure_path}."
    if history.outdated_count:
        outdated = format_count(history.outdated_count, "earlier result is", "earlier results are")
        summary += f" {outdated} left out, because scores or decisions have changed."
    return summary


def encode_results_csv(setups: list[SetupResults]) -> bytes:
    """Return a table with one row for each training: the subset, the seed, the metrics, and then the setup."""
    trainings = [(setup, training) for setup in setups for training in setup.trainings]
    sections = [
        [_describe_training(training) | training.metrics for _, training in trainings],
        [_describe_setup(setup) for setup, _ in trainings],
    ]
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, [*dict.fromkeys(name for rows in sections for row in rows for name in row)])
    writer.writeheader()
    for training_cells, setup_cells in zip(*sections, strict=True):
        cells = training_cells | setup_cells
        writer.writerow({name: escape_formula(cell) if isinstance(cell, str) else cell for name, cell in cells.items()})
    text = escape_surrogates(buffer.getvalue())
    return text.encode("ascii" if text.isascii() else "utf-8-sig")  # Excel needs the byte order mark to detect UTF-8.


def _describe_training(training: TrainingResult) -> dict[str, Any]:
    subset = training.subset
    choice = subset.choice or {}
    rule = {} if subset.subset == RANDOM_SUBSET else choice
    return {
        "subset": add_label_suffix(subset.subset, subset.soft_labels),
        "strategy": rule.get("strategy"),
        "by": choice.get("by"),
        "keep": subset.keep,
        "rows": subset.rows,
        "soft_labels": subset.soft_labels,
        "seed": training.seed,
        "selection_seed": rule.get("seed"),
        **{name: rule.get(name) for name in ("skip_hardest", "beta_c", "min_per_class")},
        "steps": training.steps,
        "seconds": round(training.seconds, 3),
    }


def _describe_setup(setup: SetupResults) -> dict[str, Any]:
    return {"setup": setup.key[:SETUP_ID_LENGTH], "tested_on": setup.tested_on, **setup.options}
