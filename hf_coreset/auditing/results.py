"""Add the audit's findings, and the priorities of the `auto` strategy, to a run."""

import time
from collections.abc import Mapping
from functools import partial

import numpy as np

from hf_coreset.algorithms.priorities import compute_priority_column
from hf_coreset.algorithms.scores import PRIORITY
from hf_coreset.auditing.findings import audit_splits
from hf_coreset.auditing.image_files import open_image_files
from hf_coreset.console import logger
from hf_coreset.data.score_columns import encode_flags, to_nullable_array
from hf_coreset.formatting import format_count, format_list
from hf_coreset.preprocessing.results import PreprocessedSplit
from hf_coreset.runs.dynamics import load_finished_dynamics
from hf_coreset.runs.split_artifacts import DUPLICATE_GROUPS_FILE, RELATED_GROUPS_FILE
from hf_coreset.runs.state import RunState
from hf_coreset.runs.store import RunStore

FINDING_NOUNS = {
    "copy": "duplicate",
    "leak": "leak",
    "conflict": "conflict",
    "wrong_label": "label error",
    "outlier": "outlier",
    "blank": "blank",
}


def add_findings(store: RunStore, run: RunState, features: Mapping[str, PreprocessedSplit]) -> RunState:
    """Audit the splits in `features`, save their groups in `store`, and return `run` with the findings."""
    start_time = time.perf_counter()
    manifest = run.manifest
    training_targets = manifest.apply_scoring_labels(run.table.original_targets)
    targets = {name: training_targets if name == run.split else run.load_targets(name) for name in features}
    file_sizes = {name: run.dataset.load_index(name).table["nbytes"].to_numpy() for name in features}
    is_exact = manifest.options.duplicates == "exact"
    # A streamed shard is deleted once it is decoded.
    open_files = None if is_exact or run.dataset.source.provenance.is_streamed else partial(open_image_files, run)
    aum = run.table.score_columns.get("aum")
    findings = audit_splits(dict(features), run.split, targets, file_sizes, manifest.evaluation_splits, aum, open_files)
    if open_files is None:
        reason = "--duplicates is exact" if is_exact else "a streamed run has no images to verify them on"
        findings.notes.append(f"Near-duplicate detection was skipped: {reason}.")
    for name in features:
        store.artifacts.save_groups(name, RELATED_GROUPS_FILE, findings.related_groups[name])
        if name != run.split:
            store.artifacts.save_groups(name, DUPLICATE_GROUPS_FILE, findings.duplicate_groups[name])
    columns = {
        "copy_group": to_nullable_array(findings.duplicate_groups[run.split]),
        "audit_flag": encode_flags(findings.flags),
        "label_quality": to_nullable_array(findings.label_quality),
        "suggested_label": to_nullable_array(findings.suggested_labels),
    }
    return run.replace_columns(columns).replace_manifest_fields(
        is_audited=True,
        audited_duplicates=manifest.options.duplicates,
        unlearned_classes=findings.unlearned_classes,
        audit_notes=findings.notes,
        timings=manifest.timings.replace_fields(audit=time.perf_counter() - start_time),
    )


def add_priorities(run: RunState, features: PreprocessedSplit) -> RunState:
    """Return `run` with the priority column. A flagged row has priority 0, and an unusable one has none."""
    scores = {name: values for name, values in run.table.scores.items() if name != PRIORITY}
    strata = run.manifest.apply_scoring_labels(run.table.original_targets).strata
    readable_strata = np.where(np.isin(np.arange(len(strata)), features.readable_indices), strata, -1)
    trainings = load_finished_dynamics(run.directory, run.manifest)
    array = features.open_array("features")
    flags = run.table.audit_flags
    priorities = compute_priority_column(array, readable_strata, flags, scores, run.manifest.reliability, trainings)
    return run.replace_columns({PRIORITY: to_nullable_array(priorities)})


def log_findings(run: RunState) -> None:
    counts = run.table.count_findings()
    findings = [format_count(counts[flag], noun) for flag, noun in FINDING_NOUNS.items() if counts[flag]]
    sentences = [f"The audit found {', '.join(findings) or 'nothing wrong'}."]
    if names := [run.classes.names[index] for index in run.manifest.unlearned_classes]:
        sentences.append(f"Classes that were never learned, whose labels it cannot judge: {format_list(names)}.")
    logger.info(" ".join([*sentences, *run.manifest.audit_notes]))
