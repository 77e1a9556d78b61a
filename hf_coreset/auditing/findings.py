"""Flag the training rows. A flag that drops a row requires evidence that would convince the dataset's owner."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from hf_coreset.algorithms.blanks import find_flat_images, find_low_contrast_classes
from hf_coreset.algorithms.features import NormalizedFeatures
from hf_coreset.algorithms.flags import DROPPED_FIRST, Flag
from hf_coreset.algorithms.label_quality import LABEL_ERROR_THRESHOLD, assess_labels
from hf_coreset.algorithms.outliers import MIN_OUTLIER_ROW_COUNT, find_outliers
from hf_coreset.auditing.duplicates import FileOpener, ImageCollection, find_duplicates
from hf_coreset.data.targets import UNLABELLED, Targets
from hf_coreset.formatting import format_count, format_list
from hf_coreset.preprocessing.results import PreprocessedSplit
from hf_coreset.preprocessing.sharded_array import ShardedArray

NO_GROUP = -1
# Similar images that make up a larger fraction of a class merely have its background, so a holdout must divide them.
MAX_RELATED_FRACTION = 1 / 3
MAX_UNDIVIDED_ROWS = 10


@dataclass
class Findings:
    """The audit's results, with one array entry per row. The groups cover all splits, the rest the training split."""

    duplicate_groups: dict[str, np.ndarray]
    related_groups: dict[str, np.ndarray]  # Similar images, duplicates or not, which stay on one side of a holdout.
    flags: np.ndarray
    label_quality: np.ndarray  # NaN where it does not apply.
    suggested_labels: np.ndarray  # A class for each label error, else -1.
    unlearned_classes: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # Checks that were skipped, and findings that were not flagged.

    def flag_rows(self, row_indices: np.ndarray, flag: Flag) -> None:
        """Set `flag` on those of `row_indices` that have no flag yet."""
        unflagged_rows = row_indices[self.flags[row_indices] == Flag.NONE]
        self.flags[unflagged_rows] = flag

    def clear_label_errors(self, row_indices: np.ndarray) -> None:
        error_rows = row_indices[self.flags[row_indices] == Flag.WRONG_LABEL]
        self.flags[error_rows] = Flag.NONE
        self.label_quality[error_rows] = LABEL_ERROR_THRESHOLD
        self.suggested_labels[error_rows] = UNLABELLED


@dataclass
class _TrainingImages:
    """The readable training images, which come first in the `ImageCollection`. Arrays have one entry per image."""

    row_indices: np.ndarray
    label_set_ids: np.ndarray
    is_blank: np.ndarray
    originals: np.ndarray  # Indices into the collection.
    is_evaluation: np.ndarray  # Covers the entire collection.

    @cached_property
    def is_conflict(self) -> np.ndarray:
        is_labelled = (self.label_set_ids != UNLABELLED) & ~self.is_blank
        pairs = np.unique(np.column_stack([self.originals, self.label_set_ids])[is_labelled], axis=0)
        originals, label_counts = np.unique(pairs[:, 0], return_counts=True)
        return np.isin(self.originals, originals[label_counts > 1])

    @cached_property
    def representative_indices(self) -> np.ndarray:
        """The training image that represents each group: its original, or for a leak its first training image."""
        _, first_indices, group_indices = np.unique(self.originals, return_index=True, return_inverse=True)
        return np.where(self.is_evaluation[self.originals], first_indices[group_indices], self.originals)

    @property
    def is_distinct(self) -> np.ndarray:
        return (self.representative_indices == np.arange(len(self.originals))) & ~self.is_blank

    def compute_flags(self) -> np.ndarray:
        """Return the first flag that applies to each image: blank, leak, conflict or duplicate."""
        is_duplicate = self.originals != np.arange(len(self.originals))
        conditions = [self.is_blank, self.is_evaluation[self.originals], self.is_conflict, is_duplicate]
        return np.select(conditions, [Flag.BLANK, Flag.LEAK, Flag.CONFLICT, Flag.COPY], Flag.NONE)


def audit_splits(
    splits: dict[str, PreprocessedSplit],
    train_split: str,
    targets: dict[str, Targets],
    file_sizes: dict[str, np.ndarray],
    evaluation_splits: list[str],
    aum: np.ndarray | None,
    open_files: FileOpener | None,
) -> Findings:
    """Audit `train_split`.

    Args:
        file_sizes: The size of each row's image file, in bytes.
        evaluation_splits: The splits in which a duplicate of a training row is a leak.
        aum: The training rows' area under the margin, if it is available.
        open_files: Provides the images for verifying near duplicates. Without it, only exact duplicates count.
    """
    row_count = len(targets[train_split])
    findings = Findings(
        duplicate_groups={name: np.full(len(targets[name]), NO_GROUP, np.int64) for name in splits},
        related_groups={name: np.full(len(targets[name]), NO_GROUP, np.int64) for name in splits},
        flags=np.zeros(row_count, np.int8),
        label_quality=np.full(row_count, np.nan, np.float32),
        suggested_labels=np.full(row_count, UNLABELLED, np.int32),
    )
    row_indices = splits[train_split].readable_indices
    if not len(row_indices):
        return findings
    images = ImageCollection(splits, train_split, evaluation_splits)
    train = slice(len(row_indices))  # The training images within `images`.
    labels = images.gather_rows({name: split_targets.label_set_ids for name, split_targets in targets.items()})
    contrast = images.read_field("contrast")
    is_flat = find_flat_images(contrast)
    is_typical = find_low_contrast_classes(contrast[train], labels[train], images.read_field("pixel_hash")[train])
    is_blank = is_flat[train] & ~is_typical

    # The best image of a group is its original. Prefer evaluation rows, then labelled training rows, then blank or
    # unlabelled ones, then other splits. Within each tier, prefer more pixels and then a larger file.
    tiers = np.where(images.is_evaluation, 0, 3)
    tiers[train] = np.where((labels[train] != UNLABELLED) & ~is_blank, 1, 2)
    pixel_counts = images.read_field("width").astype(np.int64) * images.read_field("height")
    order = np.lexsort((-images.gather_rows(file_sizes).astype(np.int64), -pixel_counts, tiers))
    duplicates = find_duplicates(images, labels, order, is_flat, open_files)
    images.scatter_rows(_assign_group_ids(duplicates.originals), findings.duplicate_groups)
    related_ids = _assign_related_group_ids(duplicates.components, labels, images.split_indices)
    images.scatter_rows(related_ids, findings.related_groups)

    originals = duplicates.originals[train]
    train_images = _TrainingImages(row_indices, labels[train], is_blank, originals, images.is_evaluation)
    findings.flags[row_indices] = train_images.compute_flags()
    features = splits[train_split].open_array("features")
    _flag_label_errors(findings, train_images, targets[train_split], features, aum)
    hard_example_rows = row_indices[duplicates.resembles_other_class[train] & ~train_images.is_conflict]
    findings.clear_label_errors(hard_example_rows)
    _restore_overflagged_classes(findings, train_images, targets[train_split], duplicates.exact_originals[train])
    _flag_outliers(findings, features, row_indices[train_images.is_distinct])
    if hard_example_count := int(np.isin(findings.flags[hard_example_rows], DROPPED_FIRST, invert=True).sum()):
        subject = format_count(hard_example_count, "row resembles", "rows resemble")
        findings.notes.append(f"Kept as hard examples: {subject} an image of another class, but not exactly.")
    if not images.is_evaluation.any():
        findings.notes.append("Leak detection was skipped: there is no evaluation split.")
    return findings


def _assign_group_ids(keys: np.ndarray) -> np.ndarray:
    """Number the `keys` that occur more than once, in order of first occurrence. The others get `NO_GROUP`."""
    _, first_indices, inverse, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    return np.where(sizes > 1, np.searchsorted(np.sort(first_indices[sizes > 1]), first_indices), NO_GROUP)[inverse]


def _assign_related_group_ids(components: np.ndarray, labels: np.ndarray, split_indices: np.ndarray) -> np.ndarray:
    """Number the `components` of similar images, except those that are too large to hold out as a unit."""
    strata = np.unique(labels, return_inverse=True)[1] * (split_indices.max() + 1) + split_indices
    _, cells, cell_sizes = np.unique(strata * len(labels) + components, return_inverse=True, return_counts=True)
    max_sizes = np.maximum(MAX_UNDIVIDED_ROWS, MAX_RELATED_FRACTION * np.bincount(strata)[strata])
    is_too_large = np.isin(components, components[cell_sizes[cells] > max_sizes])
    return np.where(is_too_large, NO_GROUP, _assign_group_ids(components))


def _flag_label_errors(
    findings: Findings, images: _TrainingImages, targets: Targets, features: ShardedArray, aum: np.ndarray | None
) -> None:
    if targets.classes.is_multi_label:
        findings.notes.append("Label error detection was skipped: the dataset is multi-label.")
        return
    labels = targets.single_labels[images.row_indices]
    is_labelled = labels != UNLABELLED
    if not is_labelled.any():
        findings.notes.append("Label error and conflict detection were skipped: there are no labels.")
        return
    fit_mask = images.is_distinct & ~images.is_conflict
    if len(np.unique(labels[fit_mask & is_labelled])) < 2:
        findings.notes.append("Label error detection was skipped: it requires distinct images in at least 2 classes.")
        return
    labelled_rows = images.row_indices[is_labelled]
    margins = None if aum is None else aum[labelled_rows]
    labelled_features = NormalizedFeatures(features, labelled_rows)
    result = assess_labels(labelled_features, labels[is_labelled], fit_mask[is_labelled], margins)
    if not result.is_informative:
        findings.notes.append("No label errors are flagged: the backbone's features barely separate these classes.")
    findings.label_quality[labelled_rows] = result.quality
    # The model was fitted on a duplicate's representative, so it would confirm their label. Reuse the representative's
    # leave-one-out quality instead.
    representatives = images.representative_indices
    is_duplicate = is_labelled & (labels == labels[representatives]) & fit_mask[representatives]
    representative_rows = images.row_indices[representatives[is_duplicate]]
    findings.label_quality[images.row_indices[is_duplicate]] = findings.label_quality[representative_rows]
    findings.flag_rows(labelled_rows[result.is_error], Flag.WRONG_LABEL)
    is_error = findings.flags[labelled_rows] == Flag.WRONG_LABEL
    findings.suggested_labels[labelled_rows[is_error]] = result.predicted_labels[is_error]
    findings.unlearned_classes = result.unlearned_classes.tolist()


def _restore_overflagged_classes(
    findings: Findings, images: _TrainingImages, targets: Targets, exact_originals: np.ndarray
) -> None:
    """Unflag all but the exact duplicates in a class whose majority is flagged, which is probably an audit error."""
    exact_flags = replace(images, originals=exact_originals, is_blank=np.zeros_like(images.is_blank)).compute_flags()
    is_inexact = np.isin(np.arange(len(targets)), images.row_indices[exact_flags == Flag.NONE])
    flagged_counts = targets.count_rows_per_class(is_inexact & (findings.flags != Flag.NONE))
    class_indices = np.flatnonzero(flagged_counts > targets.count_rows_per_class(is_inexact) / 2)
    if not len(class_indices):
        return
    is_restored = targets.has_any_class(class_indices)[images.row_indices]
    findings.clear_label_errors(images.row_indices[is_restored])
    label_error_rows = np.flatnonzero(findings.flags == Flag.WRONG_LABEL)
    # Dissolve entire groups, so that no row stays in conflict with a restored one.
    originals = np.where(np.isin(images.originals, images.originals[is_restored]), exact_originals, images.originals)
    restored_images = replace(images, originals=originals, is_blank=images.is_blank & ~is_restored)
    findings.flags[images.row_indices] = restored_images.compute_flags()
    findings.flag_rows(label_error_rows, Flag.WRONG_LABEL)
    names = format_list([targets.classes.names[index] for index in class_indices])
    findings.notes.append(
        f"The audit would drop most rows of {format_count(len(class_indices), 'class', 'classes')} ({names}), which "
        "are probably false positives. Only the exact duplicates among them are flagged."
    )


def _flag_outliers(findings: Findings, features: ShardedArray, row_indices: np.ndarray) -> None:
    if len(row_indices) < MIN_OUTLIER_ROW_COUNT:
        findings.notes.append(f"Outlier detection was skipped: it requires {MIN_OUTLIER_ROW_COUNT} distinct images.")
    else:
        findings.flag_rows(row_indices[find_outliers(NormalizedFeatures(features, row_indices))], Flag.OUTLIER)
