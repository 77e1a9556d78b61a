"""What the page's script reads about one state of a run. The report embeds it, and `review` serves it.

The script filters and sorts *columns*, which have one number for each training row. For the rows on the screen, it then
loads *records*, which have the text of a card.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hf_coreset.algorithms.flags import Action, Flag
from hf_coreset.reporting.duplicate_groups import DuplicateGroups, RowId
from hf_coreset.reporting.label_errors import find_label_errors, get_suggested_labels
from hf_coreset.reporting.reason_descriptions import LOW_PRIORITY_CODE, REASONS, RankDescriber
from hf_coreset.reporting.score_descriptions import collect_scores, describe_score
from hf_coreset.reporting.statistics import compute_display_range
from hf_coreset.reporting.views import build_views
from hf_coreset.runs.state import RunState
from hf_coreset.selection.drop_reasons import compute_drop_reason_codes
from hf_coreset.selection.selector import Selection

MAX_PLOTTED_ROW_COUNT = 20_000  # More points would only overlap.
FLAG_LABELS = {"copy": "duplicate", "wrong_label": "label error"}  # Other flags are shown by name.
# By the part of a column's name before any colon. `sources.js` has the matching typed arrays.
COLUMN_TYPES = dict.fromkeys(["action", "flag", "reason", "plotted", "listed", "paths"], "u1") | {"score": "<f4"}


def encode_column(name: str, values: np.ndarray) -> bytes:
    with np.errstate(over="ignore"):  # A user's score can exceed the range of float32.
        return values.astype(COLUMN_TYPES.get(name.partition(":")[0], "<i4"), copy=False).tobytes()


def join_paths(paths: Sequence[str]) -> np.ndarray:
    return np.frombuffer("\0".join(paths).encode(), np.uint8)


class PageData:
    """The data of `run` and its coreset `name`. `selection` is the coreset's, if the caller has just computed it."""

    def __init__(self, run: RunState, name: str | None, selection: Selection | None = None) -> None:
        self.run = run
        self.name = name
        self.mask = run.get_coreset_mask(name)
        self.reason_codes = compute_drop_reason_codes(run, name)
        self.scores = collect_scores(run)
        self.views = build_views(run)
        self.split_names = list(dict.fromkeys([run.split, *run.manifest.source.splits]))
        self.duplicates = DuplicateGroups(run)
        self.rank_describer = None if self.mask is None else RankDescriber(run, name, self.mask, selection)
        self._split_labels: dict[str, Callable[[int], list[int]]] = {}

    @cached_property
    def overview(self) -> dict[str, Any]:
        """The names and descriptions that the script needs before it loads any column."""
        run = self.run
        flag_names = [flag.name.lower() for flag in Flag]
        return {
            "rowCount": len(run.table),
            "splits": self.split_names,  # The training split is first.
            "classes": run.classes.names,
            "isMultiLabel": run.classes.is_multi_label,
            "hasImages": run.manifest.source.image_column is not None,
            "hasCoreset": self.mask is not None,
            "actions": [None if action is Action.NONE else action.name.lower() for action in Action],
            "flags": [{"name": name, "label": FLAG_LABELS.get(name, name)} for name in flag_names],
            "reasons": [reason._asdict() for reason in REASONS],
            "scores": [
                {"name": name, "description": describe_score(run, name), "range": compute_display_range(values)}
                for name, values in self.scores.items()
            ],
            "views": [
                {
                    "key": view.key,
                    "title": view.title,
                    "description": view.description,
                    "acceptAction": view.accept_action,
                    "isAvailable": view.find_rows is not None,
                }
                for view in self.views
            ],
        }

    @property
    def column_readers(self) -> dict[str, Callable[[], np.ndarray]]:
        """A function for each column's name. A `view:` column lists row indices, and `paths` is UTF-8 text."""
        table = self.run.table
        targets = table.original_targets
        readers: dict[str, Callable[[], np.ndarray]] = {
            "label": lambda: targets.strata if self.run.classes.is_multi_label else targets.single_labels,
            "newLabel": lambda: table.get_integers("new_label"),
            "action": lambda: table.actions,
            "flag": lambda: table.flags,
            "reason": lambda: self.reason_codes,
            "group": lambda: table.get_integers("copy_group"),
            "plotted": self._sample_plotted_rows,
            "paths": lambda: join_paths(self.run.dataset.load_file_paths(self.run.split)),
        }
        if self.run.classes.is_multi_label:
            readers |= {"classOffsets": lambda: targets.offsets, "classIndices": lambda: targets.class_indices}
        readers |= {f"score:{name}": values.view for name, values in self.scores.items()}
        return readers | {f"view:{view.key}": view.find_rows for view in self.views if view.find_rows}

    def build_record(self, row: int) -> dict[str, Any]:
        """Return the record of the training `row`, with those of the duplicates to show beside it."""
        references, group_size = self.duplicates.find_references(row)
        record = self._describe_row(RowId(self.run.split, row))
        return record | {"references": [*map(self._describe_row, references)], "groupSize": group_size}

    def _describe_row(self, row_id: RowId) -> dict[str, Any]:
        split, row = row_id
        record = {"split": self.split_names.index(split), "row": row}
        file = self.run.dataset.load_file_paths(split)[row]
        if split != self.run.split:
            if split not in self._split_labels:
                self._split_labels[split] = self.run.load_targets(split).get_row_classes
            return record | {"file": file, "classes": self._split_labels[split](row)}
        values = [column[row] for column in self.scores.values()]
        describer = self.rank_describer if self.reason_codes[row] == LOW_PRIORITY_CODE else None
        return record | {
            "file": file,
            "isUsable": bool(self.run.table.usable_mask[row]),
            "isLeak": bool(self.run.table.audit_flags[row] == Flag.LEAK),
            "suggestion": int(self._suggestions[row]),
            "explanation": describer.describe_rank(row) if describer else None,
            "scores": [float(f"{value:.4g}") if np.isfinite(value) else None for value in values],
        }

    @cached_property
    def _suggestions(self) -> np.ndarray:
        """The suggested class of each likely label error, and -1 for other rows."""
        rows = find_label_errors(self.run, include_resolved=True)
        suggestions = np.full(len(self.run.table), -1)
        suggestions[rows] = get_suggested_labels(self.run)[rows]
        return suggestions

    def _sample_plotted_rows(self) -> np.ndarray:
        rows = np.flatnonzero(self.run.table.usable_mask)
        sample = np.random.default_rng(0).choice(rows, min(len(rows), MAX_PLOTTED_ROW_COUNT), replace=False)
        is_plotted = np.zeros(len(self.run.table), bool)
        is_plotted[sample] = True
        return is_plotted
