"""Describe on the card the columns that a push adds, and no others."""

from collections.abc import Iterable

from hf_coreset.algorithms.scores import PRIORITY, SCORES
from hf_coreset.algorithms.soft_labels import MAX_DENSE_CLASS_COUNT
from hf_coreset.data.decision_column import DECISION_COLUMN
from hf_coreset.data.score_columns import AUDIT_COLUMNS
from hf_coreset.data.soft_label_column import SOFT_LABEL_COLUMN
from hf_coreset.publishing.manifest import ConfigRecord
from hf_coreset.runs.added_columns import (
    get_added_features,
    get_decision_column,
    get_original_label_column,
    get_soft_label_column,
)
from hf_coreset.runs.state import RunState

# By column kind, which is stored in hf_coreset.json. The score registry describes the scores.
DESCRIPTIONS = {
    "row": "The row's index in the source's split",
    "label": "In a config without images: the index of the row's class in the source",
    "predicted": "The index of the class that the scoring model predicted most often",
    "new_label": "The index of the class that the publisher relabelled the row to",
    "content_hash": "The XXH3-128 hash of the image file",
    PRIORITY: "The `auto` strategy keeps the highest values of each class",
    "user_score": "A score that the publisher computed",
    "copy_group": "The same number for all duplicates of an image, across splits",
    "audit_flag": "The audit's finding, if any",
    "label_quality": "From 0 to 1, and low for a probable label error",
    "suggested_label": "The most likely class of a probable label error",
    "original_label": "The source's label, before the publisher's corrections",
    DECISION_COLUMN: "`keep` or `drop`, if the publisher decided on the row",
    SOFT_LABEL_COLUMN: "Class probabilities: the label blended with the prediction of a linear probe",
    "in_coreset": "Whether the coreset has the row",
    "drop_reason": "Why the coreset does not have the row",
}


def list_column_kinds(run: RunState, score_columns: list[str] | None) -> dict[str, str]:
    """Return the kind of each added column by published name. `score_columns` are those of a config without images."""
    kinds = dict.fromkeys(run.table.user_scores, "user_score")
    kinds[get_original_label_column(run)] = "original_label"
    kinds[get_decision_column(run)] = DECISION_COLUMN
    kinds[get_soft_label_column(run)] = SOFT_LABEL_COLUMN
    prefix = "" if score_columns else run.manifest.options.column_prefix or ""
    return {prefix + name: kinds.get(name, name) for name in score_columns or get_added_features(run)}


def describe_columns(records: Iterable[ConfigRecord]) -> dict[str, str]:
    """Return a Markdown description of each added column of `records`, by name."""
    descriptions = {}
    for record in records:
        for name, kind in (record.summary.get("columns") or _infer_column_kinds(record)).items():
            if kind in SCORES:
                direction = "low" if SCORES[kind].low_is_hard else "high"
                descriptions[name] = f"{SCORES[kind].description}; {direction} for a hard row"
            elif kind in DESCRIPTIONS:
                descriptions[name] = DESCRIPTIONS[kind]
    return descriptions


def find_soft_label_column(record: ConfigRecord) -> tuple[str, int | None] | None:
    """Return the name of the column of soft labels, and the class count if it is sparse. Return None without one."""
    class_count = len(record.source["classes"]["names"])
    names = [name for name, kind in record.summary.get("columns", {}).items() if kind == SOFT_LABEL_COLUMN]
    return (names[0], class_count if class_count > MAX_DENSE_CLASS_COUNT else None) if names else None


def _infer_column_kinds(record: ConfigRecord) -> dict[str, str]:
    """Return the columns that a record of an earlier release, which does not list them, has by default."""
    names = [*(SCORES if record.summary["model"] else ()), *(AUDIT_COLUMNS if record.summary.get("findings") else ())]
    return {name: name for name in names}
