"""Inference of a split's role from its name."""

import pytest

from hf_coreset.data.split_names import list_evaluation_splits, resolve_split


@pytest.mark.parametrize(
    ("names", "training_split", "evaluation_splits"),
    [
        (["test", "valid", "train"], "train", ["valid", "test"]),
        (["extra", "train_extra", "train", "test"], "train", ["test"]),
        (["seg_pred", "seg_test", "seg_train"], "seg_train", ["seg_test"]),
        (["TrainingSet", "testset1", "latest", "contest"], "TrainingSet", ["testset1"]),
        (["everything"], "everything", []),
    ],
)
def test_split_role_is_inferred_from_its_name(names, training_split, evaluation_splits):
    assert resolve_split(names, None) == training_split
    assert list_evaluation_splits(names) == evaluation_splits
