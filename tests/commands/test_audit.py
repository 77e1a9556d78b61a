"""The audit's rule through the commands: pruning, `--duplicates`, streaming and the holdout."""

from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import ImageOps

from hf_coreset import audit, prune, report, score, select
from hf_coreset.auditing import image_files
from hf_coreset.comparison.evaluation_sets import plan_evaluation
from hf_coreset.options import HoldoutOptions
from hf_coreset.runs.store import load_run_state
from tests.support import factories
from tests.support.audit_factories import draw_defect, make_photo

NEAR_DUPLICATE_ROW = 30
EXACT_DUPLICATE_ROW = 31


def create_dataset(files, labels):
    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=factories.CLASS_NAMES))
    return datasets.Dataset.from_dict({"img": files, "label": labels}, features)


def create_dataset_with_duplicates():
    files = [factories.encode_image(make_photo(row)) for row in range(30)]
    return create_dataset(
        [*files, factories.encode_image(make_photo(0), "JPEG"), files[1]], [row % 3 for row in range(32)]
    )


def list_flagged_rows(run, flag):
    return [row for row, name in enumerate(factories.read_score_table(run)["audit_flag"]) if name == flag]


def test_default_prune_keeps_the_defects(quick, capsys):
    products = [make_photo(row) for row in range(40)]
    files = [
        factories.encode_image(image, "JPEG", quality=92) for image in [*products, *map(draw_defect, products[:8])]
    ]
    coreset = prune(create_dataset(files, [0] * 40 + [1] * 8), output_dir="run", **quick)
    assert list(coreset["label"]).count(1) == 8 and set(factories.read_score_table("run")["audit_flag"]) <= {
        None,
        "outlier",
    }
    assert "Leak detection was skipped" in capsys.readouterr().out
    assert '"view:copy"' in report("run").read_text() and '"view:leak"' not in report("run").read_text()


def test_duplicates_option_changes_a_finished_run_without_training(quick, request, capsys):
    dataset = create_dataset_with_duplicates()
    score(dataset, output_dir="run", duplicates="exact", **quick)
    assert list_flagged_rows("run", "copy") == [EXACT_DUPLICATE_ROW]
    assert "Near-duplicate detection was skipped" in capsys.readouterr().out
    request.getfixturevalue("no_training")
    score(dataset, output_dir="run", **quick)
    assert list_flagged_rows("run", "copy") == [NEAR_DUPLICATE_ROW, EXACT_DUPLICATE_ROW]
    for options in ({"duplicates": "exact"}, {}):
        audit("run", **options)
        assert list_flagged_rows("run", "copy") == [EXACT_DUPLICATE_ROW]


@pytest.mark.parametrize("is_parquet", [False, True])
def test_sources_too_large_to_copy_are_verified_too(is_parquet, model, monkeypatch):
    monkeypatch.setattr(image_files, "MAX_COPIED_BYTES", 0)
    dataset = create_dataset_with_duplicates()
    dataset.to_parquet("train.parquet")
    audit("train.parquet" if is_parquet else dataset, output_dir="run", feature_model=model)
    assert list_flagged_rows("run", "copy") == [NEAR_DUPLICATE_ROW, EXACT_DUPLICATE_ROW]


def test_streamed_run_keeps_what_it_cannot_verify(hub, repo_id, model, capsys):
    hub.add_repo(repo_id, {"data/train-0.parquet": factories.encode_parquet(create_dataset_with_duplicates())})
    audit(repo_id, stream=True, output_dir="run", cache_dir="cache", feature_model=model)
    assert list_flagged_rows("run", "copy") == [EXACT_DUPLICATE_ROW]
    assert "a streamed run has no images" in capsys.readouterr().out


def test_holdout_keeps_hard_pairs_on_one_side(model):
    images = [make_photo(row) for row in range(30)]
    files = [factories.encode_image(image) for image in [*images, *map(ImageOps.mirror, images)]]
    audit(create_dataset(files, [0] * 30 + [1] * 30), output_dir="run", feature_model=model)
    held_out = plan_evaluation(load_run_state(Path("run")), HoldoutOptions(), lambda split: np.arange(60)).default
    assert len(held_out.row_indices) == 12 and np.array_equal(held_out.row_indices[:6] + 30, held_out.row_indices[6:])


def test_auto_keeps_a_class_whose_rows_are_all_exact_leaks(model, capsys):
    train = factories.make_dataset(30)
    audit(datasets.DatasetDict(train=train, test=train.select(range(0, 30, 3))), output_dir="run", feature_model=model)
    assert list_flagged_rows("run", "leak") == list(range(0, 30, 3))
    assert np.bincount(select("run", keep=0.5)["train"]["label"]).tolist() == [5, 5, 5]
    assert "flagged every row of 1 class (red)" in capsys.readouterr().out
    assert 0 not in select("run", keep="clean")["train"]["label"]
