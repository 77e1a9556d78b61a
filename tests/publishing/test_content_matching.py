"""`apply_scores` on the scored images in another order, under other names, or with changes."""

import datasets
import numpy as np
import pytest
import xxhash

from hf_coreset import CoresetError, apply_scores, push, select
from hf_coreset.publishing.scores import PublishedScores
from hf_coreset.runs.store import load_run_state
from tests.support import factories
from tests.support.decisions import write_decisions_file
from tests.support.publishing import run_audit

IMAGES = factories.get_image_bytes(factories.make_dataset(12))
# Row 3 duplicates row 0 with the same label, and row 5 duplicates row 1 with another label.
TRAIN = factories.replace_images(factories.make_dataset(12), [IMAGES[{3: 0, 5: 1}.get(row, row)] for row in range(12)])
TEST = datasets.concatenate_datasets([factories.make_dataset(3, seed=1), TRAIN.select([7])])


@pytest.fixture(scope="module")
def duplicate_run(tmp_path_factory, quick):
    run = tmp_path_factory.mktemp("duplicates") / "run"
    run_audit(datasets.DatasetDict(train=TRAIN, test=TEST), quick, output_dir=run)
    select(run, keep=0.5, export=False)
    return run


def test_pushed_scores_follow_their_images_under_other_names(duplicate_run, hub, repo_id):
    select(duplicate_run, decisions=write_decisions_file("8,relabel,red", header="row,action,label"), export=False)
    push(duplicate_run, repo_id, scores_only=True)
    expected = apply_scores(datasets.DatasetDict(train=TRAIN, test=TEST), duplicate_run)
    order = [11, 5, 8, 0, 2, 10, 1, 7, 3, 9, 4, 6]
    # The split with the scored one's name is not the scored one.
    moved = datasets.DatasetDict(train=TEST.select([3, 2, 1, 0]), photos=TRAIN.select(order))
    applied = apply_scores(moved.rename_columns({"img": "image", "label": "class"}), repo_id)
    applied = applied.remove_columns("image").rename_column("class", "label")
    expected = expected.remove_columns("img")
    assert applied["photos"][:] == expected["train"][order]
    assert applied["train"][:] == expected["test"][[3, 2, 1, 0]]
    assert applied["train"][0]["copy_group"] == expected["train"][7]["copy_group"] is not None
    assert applied["photos"][2]["label"] == 0


def test_hash_is_that_of_the_image_file(duplicate_run):
    hashes = PublishedScores.from_run(load_run_state(duplicate_run), None, []).train_table["content_hash"]
    assert hashes.to_pylist() == [xxhash.xxh3_128_hexdigest(file) for file in factories.get_image_bytes(TRAIN)]


@pytest.mark.parametrize("seed", range(3))
def test_any_permutation_selects_the_same_images_and_labels(seed, duplicate_run):
    def list_kept_rows(dataset):
        scored = apply_scores(dataset, duplicate_run)
        rows = zip(factories.get_image_bytes(scored), scored["label"], scored["in_coreset"], strict=True)
        return sorted(rows)

    assert list_kept_rows(TRAIN.select(np.random.default_rng(seed).permutation(12))) == list_kept_rows(TRAIN)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (TRAIN.take(10), "10 rows, with the images of 10 of the 12 scored rows"),
        (TRAIN.select([*range(12), 0]), "13 rows"),
        (TRAIN.select([*range(11), 0]), "11 of the 12"),
        (factories.make_dataset(12, seed=5), "none of the scored image"),
        (TRAIN.map(lambda _, row: {"label": row % 3 * (row != 2)}, True, input_columns="label"), r"label \(row 2\)"),
        (TRAIN.cast_column("label", datasets.ClassLabel(names=["green", "red", "blue"])), "its classes are green, red"),
    ],
)
def test_partial_match_or_changed_label_is_rejected(dataset, message, duplicate_run):
    with pytest.raises(CoresetError, match=f"not the dataset that was scored: .*{message}"):
        apply_scores(dataset, duplicate_run)
