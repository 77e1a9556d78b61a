"""Encoding of single-label and multi-label columns as class indices."""

import numpy as np
import pytest
from datasets import ClassLabel, List

from hf_coreset import CoresetError
from hf_coreset.data.targets import Classes
from tests.support import factories
from tests.support.downloads import open_source
from tests.support.labels import format_labels

LABEL_SETS = [["a"], ["a", "c"], [], ["b"], ["b", "c"], ["c"]] * 2
CLASS_ID_LISTS = [["abc".index(name) for name in labels] for labels in LABEL_SETS]
MULTI_HOT = [[int(name in labels) for name in "abc"] for labels in LABEL_SETS]
MULTI_LABEL_COLUMNS = {
    "lists of names": (LABEL_SETS, None, "abc"),
    "lists of class ids": (CLASS_ID_LISTS, List(ClassLabel(names=list("abc"))), "abc"),
    "multi-hot": (MULTI_HOT, None, "012"),
    "multi-hot floats": (np.array(MULTI_HOT, float).tolist(), None, "012"),
    "multi-hot booleans": (np.array(MULTI_HOT, bool).tolist(), None, "012"),
    **{
        f"joined by {separator!r}": ([separator.join(labels) for labels in LABEL_SETS], None, "abc")
        for separator in ("|", ";", ", ", " ")
    },
}


def open_with_labels(labels, **options):
    return open_source(factories.replace_column(factories.make_dataset(len(labels)), "label", labels), **options)


@pytest.mark.parametrize(
    ("labels", "class_names", "class_indices"),
    [
        ([10, 2, 1, 2], ["1", "2", "10"], [2, 1, 0, 1]),
        (["b", None, "a", ""], ["a", "b"], [1, -1, 0, -1]),
        ([0, -1, None, 5], ["0", "5"], [0, -1, -1, 1]),
        ([1.0, np.nan, 5.0, 1.0], ["1", "5"], [0, -1, 1, 0]),
        ([True, False, True, None], ["False", "True"], [1, 0, 1, -1]),
    ],
)
def test_labels_of_any_type_map_to_contiguous_indices(labels, class_names, class_indices):
    source = open_with_labels(labels)
    assert source.classes.names == class_names
    assert source.targets.single_labels.tolist() == class_indices


def test_class_label_ids_are_kept_when_names_are_unsorted():
    source = open_source(factories.make_dataset(6, names=["T-shirt/top", "Bag"]))
    assert source.classes.names == ["T-shirt/top", "Bag"]
    assert source.targets.single_labels.tolist() == [0, 1] * 3


def test_too_many_classes_are_rejected(monkeypatch):
    monkeypatch.setattr("hf_coreset.data.targets.MAX_CLASSES", 2)
    with pytest.raises(CoresetError, match="at most 2 classes"):
        format_labels(open_source(factories.make_dataset(12)))


@pytest.mark.parametrize("encoding", MULTI_LABEL_COLUMNS)
def test_multi_label_column_is_decoded(encoding):
    cells, feature, class_names = MULTI_LABEL_COLUMNS[encoding]
    images = factories.make_dataset(12).remove_columns("label")
    source = open_source(images.add_column("labels", [*cells[:-1], None], feature=feature))
    assert source.classes.is_multi_label
    assert source.classes.names == list(class_names)
    assert source.targets.labelled_mask.tolist() == [True] * 11 + [False]
    assert source.targets.to_training_labels(np.arange(11)).tolist() == MULTI_HOT[:11]


@pytest.mark.parametrize(
    ("vectors", "expected_labels", "is_multi_label"),
    [
        (MULTI_HOT, ["|".join(labels) for labels in LABEL_SETS], True),
        (np.eye(3, dtype=int).tolist() * 4, list("abc") * 4, False),
    ],
)
def test_indicator_columns_form_one_label(vectors, expected_labels, is_multi_label):
    dataset = factories.make_dataset(12).remove_columns("label")
    for name, indicator in zip("abc", zip(*vectors, strict=True), strict=True):
        dataset = dataset.add_column(name, indicator)
    source = open_source(dataset)
    assert format_labels(source) == expected_labels
    assert source.classes.is_multi_label == is_multi_label


@pytest.mark.parametrize(
    "class_names",
    [
        ["red oak", "white oak", "elm"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "hen"],
        ["hot dog", "dog", "cat"],
        ["grade 1", "grade 2", "grade 3"],
        ["Apple healthy", "Apple scab", "Corn healthy", "Corn rust"],
    ],
)
def test_multi_word_name_is_one_class(class_names):
    source = open_with_labels((class_names * 4)[:12])
    assert not source.classes.is_multi_label
    assert source.classes.names == sorted(class_names)


def test_multi_label_option_overrides_separator_detection():
    assert open_with_labels(["a|b", "c|d"] * 6, multi_label=False).classes.names == ["a|b", "c|d"]
    assert open_with_labels(["a b", "c d"] * 6, multi_label=True).classes.names == list("abcd")


def test_single_element_lists_are_single_labels():
    source = open_with_labels([[2], [5]] * 6)
    assert not source.classes.is_multi_label
    assert format_labels(source) == ["2", "5"] * 6


def test_is_multi_label_is_stored_under_the_key_several():
    stored = Classes(is_multi_label=True).model_dump()
    assert stored["several"] is True
    assert "is_multi_label" not in stored
    assert Classes.model_validate(stored).is_multi_label


@pytest.mark.parametrize("seed", range(10))
def test_targets_match_a_reference_implementation_with_sets(seed):
    rng = np.random.default_rng(seed)
    label_sets = [
        None if rng.random() < 0.1 else set(rng.integers(6, size=rng.integers(4)).tolist()) for _ in range(60)
    ]
    cells = [None if labels is None else rng.permutation(list(labels)).astype(int).tolist() for labels in label_sets]
    targets = open_with_labels(cells).targets

    row_counts = [sum(label in (labels or ()) for labels in label_sets) for label in range(6)]
    rarest_classes = [
        -1 if labels is None else min(labels, key=lambda label: (row_counts[label], label), default=6)
        for labels in label_sets
    ]
    assert targets.count_rows_per_class().tolist() == row_counts
    assert targets.strata.tolist() == rarest_classes
    have_equal_ids = targets.label_set_ids[:, None] == targets.label_set_ids
    assert have_equal_ids.tolist() == [[first == second for second in label_sets] for first in label_sets]

    row_index = next(index for index, labels in enumerate(label_sets) if labels)
    relabelled = targets.relabel_rows({row_index: [5, 0]})
    expected_sets = [{0, 5} if index == row_index else labels or set() for index, labels in enumerate(label_sets)]
    assert [set(relabelled.get_row_classes(index)) for index in range(60)] == expected_sets
