"""The names under which splits are published."""

import datasets
import pytest

from hf_coreset import push, select
from hf_coreset.publishing import split_naming
from hf_coreset.publishing.manifest import ConfigRecord
from hf_coreset.publishing.split_naming import assign_published_names
from tests.support import factories
from tests.support.hub_factories import make_repo_id
from tests.support.publishing import read_card, run_audit


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        ("seg_train seg_test seg_pred", "train test seg_pred"),
        ("Training val Testing", "train validation test"),
        ("data", "train"),
        ("train_a train_b test_1 test_2", "train train_b test_1 test_2"),
        ("train_small train test test-hard", "train_small train test test_hard"),
        ("valid seg_train", "validation train"),
    ],
)
def test_split_gets_a_standard_name_only_if_that_is_unambiguous(splits, expected):
    assert list(assign_published_names(splits.split(), splits.split()[0], []).values()) == expected.split()


def test_published_name_is_kept_when_another_split_with_its_role_appears():
    record = ConfigRecord(content_type="coreset", source={}, summary={}, renamed_splits={"seg_test": "test"})
    names = assign_published_names(["train", "new_test", "seg_test"], "train", [record])
    assert list(names.values()) == ["train", "new_test", "test"]


def test_new_repository_gets_standard_names_and_existing_one_keeps_its_own(hub, repo_id, quick, monkeypatch):
    splits = datasets.DatasetDict(seg_train=factories.make_dataset(12), seg_test=factories.make_dataset(3, seed=1))
    run_audit(splits, quick, output_dir="run")
    select("run", keep=0.5)
    push("run", repo_id)
    assert datasets.load_dataset(repo_id).num_rows == {"train": 6, "test": 3}
    assert r'split "seg_test" is called "test" here' in read_card(hub, repo_id)

    existing_id = make_repo_id("me")
    with monkeypatch.context() as patch:  # Earlier releases published the source's names.
        patch.setattr(split_naming, "_find_standard_names", lambda *arguments: {})
        push("run", existing_id)
    push("run", existing_id, include_scored=True)
    shard_names = {path.partition("-")[0] for path in hub.repos[existing_id].files if path.endswith(".parquet")}
    assert shard_names == {"default/seg_train", "default/seg_test", "scored/seg_train", "scored/seg_test"}
