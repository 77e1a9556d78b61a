"""The columns that `CoresetCallback` derives from a finished training. Each is computed once, on first use."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from datasets import Features

from hf_coreset.algorithms.diagnostics import diagnose_training, get_label_pairs
from hf_coreset.algorithms.priorities import compute_priority_column
from hf_coreset.algorithms.reliability import describe_reliability
from hf_coreset.algorithms.scores import PRIORITY, get_score_columns
from hf_coreset.algorithms.training_label_check import LabelCheck, check_training_labels
from hf_coreset.console import logger
from hf_coreset.data.score_columns import encode_flags, to_nullable_array
from hf_coreset.data.soft_label_column import SoftLabelTable
from hf_coreset.data.targets import Targets
from hf_coreset.distributed import run_on_main_process
from hf_coreset.errors import CoresetError, warn
from hf_coreset.formatting import format_count
from hf_coreset.recording.feature_file import load_features
from hf_coreset.recording.observer import Observer
from hf_coreset.recording.recorder import ObservedLabels
from hf_coreset.runs.added_columns import encode_classes, get_class_feature
from hf_coreset.runs.soft_labels import fit_soft_labels
from hf_coreset.scoring.dataset_matching import build_index_dataset

LABEL_CHECK_COLUMNS = ("audit_flag", "label_quality", "suggested_label")


@dataclass(frozen=True)
class _FeatureResults:
    priorities: np.ndarray
    label_check: LabelCheck | None  # None for multi-label data. Its classes are the model's output indices.


@dataclass
class CallbackResults:
    observer: Observer
    _feature_results: _FeatureResults | None = None
    _is_reliability_logged: bool = False

    def check_scores(self) -> None:
        """Raise `CoresetError` if there are no scores. Warn if some are missing, and say how reliable they are."""
        observer = self.observer
        if observer.score_columns is None:
            raise CoresetError("Training has not finished, so there are no scores. Resume it, or train again.")
        if missing_scores := [name for name in observer.request.scores if name not in observer.score_columns]:
            problem = (
                f"Training stopped after {observer.completed_epochs} complete epochs, too few for "
                f"{' and '.join(missing_scores)} "
                f"(window={observer.window}, score_epoch={min(observer.score_epochs, default=None)}). "
                "Train for longer, or pass a smaller window or score_epoch."
            )
            if not observer.score_columns:
                raise CoresetError(problem)
            warn(f"{problem} Those columns are null.")
        if diagnosis := diagnose_training(observer.score_columns, observer.recorder.labels.to_array()):
            warn(diagnosis)
        line = describe_reliability(observer.reliability, observer.request.scores, "Train for more epochs.")
        if line and not self._is_reliability_logged:
            logger.info(f"CoresetCallback: {line}")
            self._is_reliability_logged = True

    def analyze_features(self) -> None:
        """Compute the priorities and the label check, unless that is done. All processes must make the first call."""
        if self.observer.has_features and self.observer.score_columns and self._feature_results is None:
            self._feature_results = run_on_main_process(self._compute_feature_results)

    def build_run_columns(self, targets: Targets, existing_names: Collection[str], prefix: str) -> dict[str, pa.Array]:
        """Return the columns of a `ScoreTable`, without `prefix`. Classes are indices into those of `targets`.

        A column that comes from the features is omitted if the dataset has it, as after `audit`.
        """
        observer = self.observer
        labels = observer.recorder.labels
        names = get_score_columns(observer.request.scores)
        scores = dict.fromkeys(names, np.full(observer.row_count, np.nan, np.float32)) | (observer.score_columns or {})
        if "predicted" in scores:
            scores["predicted"] = _map_outputs(scores["predicted"], labels, targets)
        columns = {name: to_nullable_array(values) for name, values in scores.items()}
        self.analyze_features()
        if self._feature_results is None:
            return columns
        feature_columns = {PRIORITY: to_nullable_array(self._feature_results.priorities)}
        check = self._feature_results.label_check
        if check and not any(prefix + name in existing_names for name in LABEL_CHECK_COLUMNS):
            suggested_labels = _map_outputs(check.suggested_labels, labels, targets)
            feature_columns |= encode_label_check(check._replace(suggested_labels=suggested_labels))
        return columns | {name: array for name, array in feature_columns.items() if prefix + name not in existing_names}

    def build_dataset_columns(self, targets: Targets, existing_names: Collection[str], prefix: str) -> pa.Table:
        """Like `build_run_columns`, with the columns and types that a dataset gets from a run."""
        columns = self.build_run_columns(targets, existing_names, prefix)
        columns.pop("predicted", None)
        features = {}
        if "suggested_label" in columns:
            class_indices = columns["suggested_label"].fill_null(-1).to_numpy()
            columns["suggested_label"] = encode_classes(targets.classes, class_indices)
            features["suggested_label"] = get_class_feature(targets.classes)
        table = pa.table(columns)
        return table.cast(Features(Features.from_arrow_schema(table.schema) | features).arrow_schema)

    @cached_property
    def soft_labels(self) -> SoftLabelTable:
        """Over the model's outputs. All processes must make the first access."""
        observer = self.observer
        labels = observer.recorder.labels
        if labels.set_ids:
            raise CoresetError("soft_labels=True needs one class for each row, and this dataset is multi-label.")
        self.analyze_features()
        check = self._feature_results.label_check if self._feature_results else None
        if check is None:
            raise CoresetError(
                "soft_labels=True needs the model's features, which come from the pass for EL2N and GraNd, and this "
                "training kept none. Call save, then `hf-coreset audit` and `hf-coreset select` on that run."
            )
        arguments = labels.ids, labels.ids >= 0, check.flags, observer.output_count
        table = run_on_main_process(lambda: fit_soft_labels(load_features(observer.features_path), *arguments))
        if table is None:
            raise CoresetError("soft_labels=True needs at least two classes among the training rows.")
        return table

    def _compute_feature_results(self) -> _FeatureResults:
        observer = self.observer
        labels = observer.recorder.labels
        features = load_features(observer.features_path)
        scores = dict(observer.score_columns or {})
        check = None if labels.set_ids else check_training_labels(features, labels.ids, scores)
        flags = check.flags if check else np.zeros(observer.row_count, np.int8)
        if error_count := int(np.count_nonzero(flags)):
            logger.info(f"CoresetCallback found {format_count(error_count, 'label error')}; `auto` drops them first.")
        strata = build_index_dataset(labels).targets.strata if labels.set_ids else labels.ids
        scores.pop("predicted", None)
        priorities = compute_priority_column(features, strata, flags, scores, observer.reliability, [observer.dynamics])
        return _FeatureResults(priorities, check)


def encode_label_check(check: LabelCheck) -> dict[str, pa.Array]:
    """Return `check` as columns of a `ScoreTable`."""
    arrays = encode_flags(check.flags), to_nullable_array(check.quality), to_nullable_array(check.suggested_labels)
    return dict(zip(LABEL_CHECK_COLUMNS, arrays, strict=True))


def _map_outputs(predicted: np.ndarray, labels: ObservedLabels, targets: Targets) -> np.ndarray:
    """Convert `predicted` from the model's output indices to the class indices of `targets`.

    An output and a class correspond if the same rows have them. Sets of rows are compared by a hash: the sum of a
    random key per row.
    """
    row_keys = np.random.default_rng(0).integers(1, 2**32, len(targets)) * (labels.ids >= 0)
    class_hashes = np.bincount(targets.class_indices, np.repeat(row_keys, np.diff(targets.offsets)))
    class_by_hash = {class_hash: class_index for class_index, class_hash in enumerate(class_hashes) if class_hash}
    row_indices, output_indices = get_label_pairs(labels.to_array())
    output_hashes = np.bincount(output_indices, row_keys[row_indices], minlength=predicted.max() + 1)
    class_indices = [class_by_hash.get(output_hash, -1) for output_hash in output_hashes]
    return np.array([*class_indices, -1], np.int32)[predicted]  # Append -1 so that -1 (never recorded) maps to -1.
