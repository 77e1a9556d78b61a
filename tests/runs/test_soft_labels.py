"""The `soft_label` column: its values, its storage, and training on it as documented."""

import copy
import shutil
from typing import Any

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from transformers import Trainer

from hf_coreset import CoresetError, apply_scores, load_run, select
from hf_coreset.algorithms.features import NormalizedFeatures
from hf_coreset.algorithms.flags import Flag
from hf_coreset.algorithms.soft_labels import compute_soft_labels
from hf_coreset.data.soft_label_column import SoftLabelTable, build_soft_label_table, count_top_classes
from hf_coreset.runs import soft_labels
from hf_coreset.runs.soft_labels import SOFT_LABELS_FILE, check_soft_labels, fit_soft_labels, load_soft_labels
from hf_coreset.runs.store import load_run_state
from tests.support import factories
from tests.support.decisions import write_decisions_file
from tests.support.publishing import run_audit
from tests.support.runs import set_flags
from tests.test_docs import DOCS_DIRECTORY, extract_code_blocks

TRAINING_SNIPPET, SPARSE_SNIPPET = extract_code_blocks(DOCS_DIRECTORY / "soft-labels.md", "python")


def test_column_has_the_teachers_labels_except_where_the_user_chose_the_label(run):
    set_flags(run, {0: "wrong_label", 1: "wrong_label", 2: "leak", 3: "outlier"})
    decisions = write_decisions_file("0,keep,", "4,relabel,blue", "5,keep,", header="row,action,label")
    coreset = select(run, keep=0.5, decisions=decisions)

    features = load_run_state(run).dataset.load_features("train").open_array("features")
    row_indices = np.arange(60)
    fitted = compute_soft_labels(NormalizedFeatures(features, row_indices), row_indices % 3, row_indices > 2)
    expected = fitted.to_dense(row_indices, 3)
    expected[[0, 4]] = [[1, 0, 0], [0, 0, 1]]
    assert expected[5].max() < 1
    mask = np.array(factories.read_score_table(run)["in_coreset"])
    for splits, row_mask in (
        (coreset, mask),
        (datasets.load_dataset(str(run / "coreset")), mask),
        (load_run(run), row_indices),
        (apply_scores(factories.make_splits(), run), row_indices),
    ):
        np.testing.assert_allclose(splits["train"]["soft_label"][:], expected[row_mask], atol=1e-6)
        assert splits["test"]["soft_label"][:] == np.eye(3)[splits["test"]["label"][:]].tolist()
        assert splits["test"].features == splits["train"].features


def test_missing_or_corrupt_file_is_computed_on_reading_and_stored_on_writing(run, monkeypatch):
    path = run / SOFT_LABELS_FILE
    expected = load_soft_labels(load_run_state(run)).digest
    for content in (path.read_bytes()[:200], b""):
        path.write_bytes(content)
        assert load_soft_labels(load_run_state(run)).digest == expected
        assert path.read_bytes() == content
    path.unlink()
    assert load_soft_labels(load_run_state(run)).digest == expected and not path.exists()
    select(run, keep=0.5, export=False)
    monkeypatch.setattr(soft_labels, "compute_soft_labels", lambda *arguments: pytest.fail("Fitted again."))
    assert load_soft_labels(load_run_state(run)).digest == expected


@pytest.mark.parametrize(("version", "message"), [("1", "hf-coreset audit finished"), ("2", "at least two classes")])
def test_cause_is_reported_if_a_run_cannot_have_soft_labels(version, message):
    shutil.copytree(factories.ROOT / "tests" / "formats" / version / "finished", "finished")
    with pytest.raises(CoresetError, match=message):
        check_soft_labels(load_run_state("finished"))


def test_rows_that_the_teacher_cannot_judge_are_one_hot():
    labels = np.array([0, 1] * 10 + [2, 3, 3, 0, -1], np.int32)
    features = np.random.default_rng(0).normal(size=(25, 4))
    features[23] = np.nan  # An unusable row must not be read.
    flags = np.where(labels == 3, Flag.CONFLICT, Flag.NONE)
    vectors = fit_soft_labels(features, labels, np.arange(25) != 23, flags, 5).to_dense(np.arange(25))
    assert vectors[20:].tolist() == [*np.eye(5)[[2, 3, 3, 0]].tolist(), [0] * 5]
    assert vectors[:20].max() < 1
    assert fit_soft_labels(features, labels, labels == 1, flags, 5) is None


@pytest.mark.parametrize("class_count", [256, 257])
def test_column_round_trips_through_parquet(class_count):
    table = SoftLabelTable.from_labels(np.array([255, -1, 7]), class_count, top_count=4)
    table.probabilities[0] = [0.5, 0.25, 0.125, 0.125]
    pq.write_table(build_soft_label_table("soft_label", table, np.arange(3)), "labels.parquet")
    column = pq.read_table("labels.parquet")["soft_label"]
    first_cell, unlabelled_cell, last_cell = column.to_pylist()
    vectors = [first_cell, last_cell]
    if class_count > 256:
        exec(SPARSE_SNIPPET, variables := {})
        vectors = [variables["to_dense"](cell, class_count).tolist() for cell in vectors]
        assert count_top_classes(column) == 4
    assert vectors == table.to_dense(np.array([0, 2])).tolist()
    assert (vectors[0][255], vectors[1][7], unlabelled_cell) == (0.5, 1, None)


@pytest.mark.parametrize(("prefix", "column"), [(None, "coreset_soft_label"), ("new_", "new_soft_label")])
def test_source_column_of_the_same_name_is_preserved(prefix, column, quick):
    dataset = factories.make_dataset(12).add_column("soft_label", [[0.5, 0.5]] * 12)
    run_audit(dataset, quick, output_dir="run", column_prefix=prefix)
    for scored in (select("run", keep=0.5)["train"], apply_scores(dataset, "run", column_prefix=prefix or "")):
        assert scored[0]["soft_label"] == [0.5, 0.5]
        assert len(scored[0][column]) == 3


def test_documented_training_minimizes_the_mean_cross_entropy_with_accumulation(run):
    def convert_images(images, return_tensors):
        return {"pixel_values": torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255}

    def compute_reference_loss(model, split):
        logits = model(**convert_images(coreset[split]["img"][:], "pt")).logits
        return -(torch.tensor(coreset[split]["soft_label"][:]) * logits.log_softmax(1)).sum(1).mean()

    coreset = select(run.rename("RUN"), keep=0.5)
    model = factories.make_vit(image_size=16, hidden_dropout_prob=0)
    reference = copy.deepcopy(model)
    settings = {"num_train_epochs": 1, "optim": "sgd", "learning_rate": 1, "max_grad_norm": 0}
    # The 30 rows form one step of four batches, of which the last is smaller.
    args = factories.make_training_arguments(gradient_accumulation_steps=4, remove_unused_columns=False, **settings)
    variables: dict[str, Any] = {"Trainer": Trainer, "model": model, "args": args, "processor": convert_images}
    exec(TRAINING_SNIPPET, variables)

    compute_reference_loss(reference, "train").backward()
    for trained, initial in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(trained, initial - initial.grad)
    expected_loss = compute_reference_loss(model, "test").item()
    assert variables["trainer"].evaluate()["eval_loss"] == pytest.approx(expected_loss, rel=1e-5)
