import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import numpy as np
import pytest
from scipy import special

from hf_coreset import CoresetError, CoresetWarning, compare, load_dynamics, prune, report, score, select
from hf_coreset.comparison import experiment
from hf_coreset.comparison.evaluation_sets import EvaluationPlan
from hf_coreset.comparison.records import load_records
from hf_coreset.comparison.verdicts import load_verdict
from hf_coreset.runs.soft_labels import load_soft_labels
from hf_coreset.runs.store import load_run_state
from hf_coreset.training import executor
from hf_coreset.training.classifier import Classifier
from hf_coreset.training.jobs import TrainingData
from tests.support import factories


@dataclass
class TrainingSpy:
    """The rows of every training that a comparison ran, and the data and evaluation sets of the last one."""

    row_indices: list[np.ndarray] = field(default_factory=list)
    data: TrainingData | None = None
    evaluation: EvaluationPlan | None = None
    read_soft_labels: Callable | None = None
    interrupt_after: int | None = None

    @property
    def training_count(self):
        return len(self.row_indices)


@pytest.fixture
def spy(monkeypatch):
    spy = TrainingSpy()
    run_training = executor.run_training
    plan_evaluation = experiment.plan_evaluation

    def record_training(job, data, *arguments):
        if spy.training_count == spy.interrupt_after:
            raise KeyboardInterrupt
        if not job.recording:
            spy.row_indices.append(job.row_indices)
            spy.data = data
            spy.read_soft_labels = job.read_soft_labels or spy.read_soft_labels
        return run_training(job, data, *arguments)

    def record_evaluation(*arguments):
        spy.evaluation = plan_evaluation(*arguments)
        return spy.evaluation

    monkeypatch.setattr(executor, "run_training", record_training)
    monkeypatch.setattr(experiment, "plan_evaluation", record_evaluation)
    return spy


def read_verdict(run, name=None):
    return load_verdict(load_run_state(run), name)


def read_coreset_indices(run):
    return np.flatnonzero(factories.read_score_table(run)["in_coreset"]).tolist()


def test_table_has_all_baselines_and_finished_trainings_are_reused(run, spy, capsys):
    comparison = compare(run, seeds=2)
    results = comparison["results"]
    output = capsys.readouterr().out
    coreset_indices = read_coreset_indices(run)
    sizes = [(result["subset"], result["rows"], result["steps"]) for result in results]
    assert sizes == [("full", 60, 12), ("auto", 30, 6), ("random", 30, 6), ("full, same steps", 60, 6)]
    trained_indices = [indices.tolist() for indices in spy.row_indices]
    assert trained_indices[2] == trained_indices[3] == coreset_indices and trained_indices[4] != trained_indices[5]
    assert np.bincount(spy.row_indices[4] % 3).tolist() == [10] * 3
    full, coreset = (result["metrics"]["accuracy"]["mean"] for result in results[:2])
    assert results[1]["loss"]["points"] == pytest.approx(100 * (full - coreset))
    image_sizes = [len(image) for image in factories.get_image_bytes(factories.make_dataset())]
    assert results[1]["bytes_saved"] == np.delete(image_sizes, coreset_indices).sum()

    assert output.index("to go.") < output.index("full, seed 0: Accuracy") < output.index(results[1]["verdict"])
    assert output.splitlines()[-1] == comparison["sentence"] == read_verdict(run).sentence
    assert comparison == json.loads((run / "compare.json").read_text()) and comparison["tested_on"] == "18 test rows"
    assert all(list(cell) == ["seed", "steps", "seconds", "tests"] for cell in comparison["cells"].values())
    assert comparison["sentence"] in report(run).read_text()

    assert compare(run, seeds=2)["results"] == results and spy.training_count == 8
    compare(run, seeds=2, strategy=["auto", "top"])
    assert spy.training_count == 10


def test_verdict_applies_only_to_its_rows_and_labels(run, quick):
    select(run, keep=0.2, name="small")
    compare(run, name="small", seeds=1, epochs=1)
    assert read_verdict(run) is None and read_verdict(run, "small").results[1]["rows"] == 12
    compare(run, keep=0.7, seeds=1, epochs=1, model=quick["model"])
    assert read_verdict(run) is None
    assert read_verdict(run, "small").command == "hf-coreset compare RUN --name small --seeds 1 --epochs 1"
    select(run, keep=0.7)
    verdict = read_verdict(run)
    assert "--keep 0.7" in verdict.command and "--model tiny-resnet" in verdict.command
    assert str(Path(quick["model"]).parent) not in repr(verdict)

    row = read_coreset_indices(run)[0]
    Path("decisions.csv").write_text(f"row,action,label\n{row},relabel,{factories.CLASS_NAMES[(row + 1) % 3]}\n")
    select(run, keep=0.7, decisions="decisions.csv")
    assert read_verdict(run) is None and read_verdict(run, "small") is None


def test_trainings_follow_decisions(run, spy):
    dropped_row = read_coreset_indices(run)[0]
    forced_row = min(set(range(1, 60)) - set(read_coreset_indices(run)))
    Path("decisions.csv").write_text(f"row,action,label\n{dropped_row},drop,\n{forced_row},keep,\n59,relabel,red\n")
    compare(run, decisions="decisions.csv", seeds=1, epochs=1)
    row_indices = spy.row_indices[1].tolist()
    assert row_indices == read_coreset_indices(run) and forced_row in row_indices and dropped_row not in row_indices
    assert spy.data.targets.to_training_labels(np.array([59])).tolist() == [0] and read_verdict(run)


def test_interrupted_search_resumes_and_select_reuses_it(run, spy, capsys):
    options = {"keep": "auto", "seeds": 1, "epochs": 2, "tolerance": 100}
    spy.interrupt_after = 2
    with pytest.raises(KeyboardInterrupt):
        compare(run, **options)
    assert len(load_records(load_run_state(run)).trials) == 2 and read_verdict(run) is None

    spy.interrupt_after = None
    comparison = compare(run, **options)
    trial_count = len(comparison["cells"])
    assert spy.training_count == trial_count and comparison["results"][1]["rows"] == 3  # One row of each class.
    search_rows = set(spy.evaluation.search.row_indices)
    unseen_rows = set(spy.evaluation.unseen.row_indices)
    assert len(search_rows) == len(unseen_rows) == 9 and not search_rows & unseen_rows
    assert comparison["tested_on"] == "9 test rows"
    assert "hf-coreset select" in capsys.readouterr().out and len(read_coreset_indices(run)) == 30

    assert len(select(run, keep="auto")["train"]) == 3 and spy.training_count == trial_count
    assert capsys.readouterr().out.splitlines()[-1] == comparison["sentence"] == read_verdict(run).sentence
    assert "--keep auto" in read_verdict(run).command
    # Only a searched coreset is never tested on the search set.
    assert compare(run, seeds=1, epochs=2)["tested_on"] == "9 test rows" and spy.training_count == trial_count
    assert compare(run, keep=1.0, seeds=1, epochs=2)["tested_on"] == "18 test rows"


def test_failed_search_keeps_clean_rows(quick, monkeypatch, capsys):
    monkeypatch.setattr("hf_coreset.comparison.bisection.is_acceptable", lambda *_: False)
    splits = factories.make_splits()
    splits["train"] = splits["train"].select([*range(60), 0, 1])
    coreset = prune(splits, keep="auto", seeds=1, output_dir="run", **quick)
    clean_count = sum(flag in (None, "outlier") for flag in factories.read_score_table("run")["audit_flag"])
    assert len(coreset["train"]) == clean_count <= 60
    sentence = capsys.readouterr().out.splitlines()[-1]
    assert sentence.startswith("Do not prune: no fraction") and f"the clean rows, {clean_count} of 62" in sentence


def test_search_uses_validation_split_and_probe_uses_stored_features(quick, spy, monkeypatch):
    splits = datasets.DatasetDict(**factories.make_splits(), seg_val=factories.make_dataset(12, seed=2))
    score(splits, output_dir="run", **quick)
    monkeypatch.setattr("hf_coreset.comparison.target.preprocess_split", None)
    comparison = compare("run", keep="auto", probe=True, seeds=1, tolerance=100)
    assert (spy.evaluation.search.split, spy.evaluation.unseen.split) == ("seg_val", "test")
    assert comparison["tested_on"] == "18 test rows" and "Accuracy of a linear probe on" in comparison["sentence"]
    assert compare("run", keep=1.0, probe=True, seeds=1)["tested_on"] == "12 seg_val rows"


def test_step_budget_with_another_model_and_ood_dataset(run):
    factories.make_vit(image_size=16).save_pretrained("vit")
    factories.make_dataset(9, seed=4).remove_columns("label").save_to_disk("ood")
    comparison = compare(run, keep=[0.3, 0.6], seeds=1, budget="steps", model="vit", ood_dataset="ood")
    results = comparison["results"]
    assert [result["steps"] for result in results] == [12] * 5
    assert comparison["options"]["learning_rate"] == 1e-4 and results[1]["payback"] is None
    assert 0 < results[0]["metrics"]["ood_aupr"]["mean"] <= 1 and "as fast" not in comparison["sentence"]


def test_cache_dir_receives_the_decoded_images(run):
    compare(run, seeds=1, epochs=1, budget="steps", image_size=12, cache_dir="cache")
    assert list(Path("cache").rglob("*.npy"))


def test_random_baseline_has_coreset_size_when_by_column_has_nulls(quick, spy):
    splits = factories.make_splits()
    splits["train"] = splits["train"].add_column("rating", [float(row) if row < 40 else None for row in range(60)])
    score(splits, output_dir="run", audit=False, **quick)
    results = compare("run", keep=0.5, by="rating", seeds=1, epochs=1)["results"]
    assert [result["rows"] for result in results] == [60, 20, 20, 60] and spy.row_indices[2].max() < 40


def test_by_applies_to_the_strategies_that_accept_it(run):
    results = compare(run, strategy=["auto", "top"], by="el2n", seeds=1, epochs=1, budget="steps")["results"]
    assert [result["subset"] for result in results] == ["full", "auto", "top by el2n", "random"]


@pytest.mark.parametrize("strategy", ["auto", ["auto", "beta"], ["random", "beta"]])
def test_by_is_rejected_if_no_strategy_accepts_it(strategy, run, no_training):
    with pytest.raises(CoresetError, match="--by"):
        compare(run, strategy=strategy, by="el2n")


def test_held_out_rows_are_excluded_from_scoring_and_training(quick, spy):
    prune(factories.make_dataset(), keep=0.5, output_dir="run", **quick)
    original_table = factories.read_score_table("run")
    assert compare("run", seeds=1)["tested_on"] == "12 held-out rows"
    (holdout_run,) = Path("run", "holdout").iterdir()
    held_out = np.flatnonzero(np.isnan(load_dynamics(holdout_run)[0].read("probability")).all(0))
    assert np.bincount(held_out % 3).tolist() == [4, 4, 4] and factories.read_score_table("run") == original_table
    assert spy.training_count == 4 and not np.isin(np.concatenate(spy.row_indices), held_out).any()
    verdict = read_verdict("run")
    assert "30 of 60 rows" in verdict.sentence and "from the 48 rows" in verdict.caption


@pytest.mark.parametrize("audit", [True, False])
def test_training_search_and_verdict_rows_have_no_duplicate_or_group_in_common(audit, quick, spy):
    image_ids = np.array([*range(60), *range(0, 60, 4)])
    patient_ids = np.array([*(row // 6 * 3 + row % 3 for row in range(60)), *range(100, 115)])
    dataset = factories.make_dataset().select(image_ids).flatten_indices().add_column("patient", patient_ids)
    score(dataset, output_dir="run", group_column="patient", audit=audit, **quick)
    compare("run", keep="auto", seeds=1, epochs=1, tolerance=100)
    partitions = [np.concatenate(spy.row_indices), spy.evaluation.search.row_indices, spy.evaluation.unseen.row_indices]
    for ids in (image_ids, patient_ids):
        id_sets = [set(ids[row_indices]) for row_indices in partitions]
        assert all(id_sets) and sum(map(len, id_sets)) == len(set(ids))


def test_evaluation_splits_with_leaks_overlapping_groups_and_unknown_classes(quick, spy):
    train = factories.make_dataset().add_column("patient", [f"p{row // 6}" for row in range(60)])
    class_names = ["violet", "blue", "red", "green"]
    novel_images = factories.get_image_bytes(factories.make_dataset(18, seed=1))
    images = [*novel_images, *factories.get_image_bytes(train)[:3], factories.make_image_bytes(0, 99)]
    labels = [*(class_names.index(factories.CLASS_NAMES[row % 3]) for row in range(21)), class_names.index("violet")]
    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=class_names))
    test = datasets.Dataset.from_dict({"img": images, "label": labels}, features)
    test = test.add_column("patient", ["p0", *(f"q{row}" for row in range(21))])
    validation = test.select([21])  # Its only class does not occur in training.
    score(datasets.DatasetDict(train=train, validation=validation, test=test), output_dir="run", **quick)

    with pytest.warns(CoresetWarning, match="share 1 value of 'patient'"):
        comparison = compare("run", keep=0.5, seeds=1, group_column="patient")
    test_set = spy.evaluation.default
    assert comparison["tested_on"] == "18 test rows" and test_set.is_novel.tolist() == [True] * 18 + [False] * 3
    assert test_set.targets.to_training_labels(test_set.row_indices).tolist() == [row % 3 for row in range(21)]
    metrics = comparison["results"][0]["metrics"]
    correct_leak_count = 21 * metrics["plain_accuracy"]["mean"] - 18 * metrics["accuracy"]["mean"]
    assert round(correct_leak_count, 6) in (0, 1, 2, 3)
    with pytest.raises(CoresetError, match="Pass one of: test"):
        compare("run", eval_split="validation")


def test_multi_label_verdict_uses_mean_average_precision(quick):
    def to_multi_label(split):
        labels = [[row % 3, 3] if row % 3 == 0 else [row % 3] * (row % 5 > 0) for row in range(len(split))]
        feature = datasets.List(datasets.ClassLabel(num_classes=4))
        return split.remove_columns("label").add_column("labels", labels, feature=feature)

    splits = datasets.DatasetDict({name: to_multi_label(split) for name, split in factories.make_splits().items()})
    score(splits, output_dir="run", **quick)
    comparison = compare("run", keep="auto", seeds=1, tolerance=100)
    full, coreset = (result["metrics"]["mean_average_precision"]["mean"] for result in comparison["results"][:2])
    assert comparison["results"][1]["loss"]["points"] == pytest.approx(100 * (full - coreset), abs=1e-3)
    assert "mAP of tiny-resnet" in comparison["sentence"]
    assert (
        compare("run", keep=0.5, seeds=1, probe=True)["results"][0]["metrics"]["mean_average_precision"]["mean"] > 0.7
    )
    with pytest.raises(CoresetError, match="multi-label"):
        compare("run", soft_labels=True)


def test_soft_labels_have_baselines_and_are_trained_with_plain_cross_entropy(run, monkeypatch):
    soft_labels = load_soft_labels(load_run_state(run)).to_dense(np.arange(60))
    batches = []
    forward = Classifier.forward

    def record_batch(self, inputs, labels=None, soft_labels=None):
        output = forward(self, inputs, labels, soft_labels)
        if soft_labels is not None:
            batches.append((soft_labels.numpy(), output["logits"].detach().numpy(), output["loss"].item()))
        return output

    options = {"seeds": 1, "epochs": 1, "batch_size": 30, "budget": "steps", "tolerance": 100}
    hard_results = compare(run, **options)["results"]
    monkeypatch.setattr(Classifier, "forward", record_batch)
    comparison = compare(run, soft_labels=True, **options)
    full, soft_full, coreset, soft_random, random = results = comparison["results"]
    expected_names = ["full", "full, soft labels", "auto, soft labels", "random, soft labels", "random"]
    assert [result["subset"] for result in results] == expected_names
    assert [full, random] == [hard_results[0], hard_results[2]] and len(comparison["cells"]) == len(batches) == 6

    targets, logits, loss = batches[2]  # The coreset's first step, which has all its rows.
    assert sorted(targets.tolist()) == sorted(soft_labels[read_coreset_indices(run)].tolist())
    assert loss == pytest.approx(-(targets * special.log_softmax(logits, axis=1)).sum(axis=1).mean(), rel=1e-5)
    accuracy = {result["subset"]: 100 * result["metrics"]["accuracy"]["mean"] for result in results}
    assert coreset["loss"]["points"] == pytest.approx(accuracy["full"] - accuracy[coreset["subset"]])
    assert coreset["over_random"]["points"] == pytest.approx(
        accuracy[coreset["subset"]] - accuracy[soft_random["subset"]]
    )
    assert f"soft labels, all rows reach {accuracy[soft_full['subset']]:.1f}%" in comparison["sentence"]
    assert "--soft-labels" in read_verdict(run).command


def test_search_with_soft_labels_has_a_teacher_without_the_held_out_rows(quick, spy):
    options = {"keep": "auto", "soft_labels": True, "seeds": 1, "tolerance": 100}
    prune(
        factories.make_dataset(), output_dir="run", probe=True, model=quick["model"], image_size=16, epochs=3, **options
    )
    assert "with soft labels" in read_verdict("run").sentence
    held_out = spy.evaluation.default.row_indices
    row_indices = np.setdiff1d(np.arange(60), held_out)
    (holdout_directory,) = Path("run", "holdout").iterdir()
    holdout_run = load_run_state(holdout_directory)
    assert not holdout_run.table.usable_mask[held_out].any()
    used_labels = spy.read_soft_labels(row_indices)
    assert np.array_equal(used_labels, load_soft_labels(holdout_run).to_dense(row_indices))
    assert not np.array_equal(used_labels, load_soft_labels(load_run_state("run")).to_dense(row_indices))


def test_select_passes_the_budget_to_the_search(run):
    select(run, keep="auto", budget="steps", seeds=1, tolerance=100)
    assert [result["steps"] for result in read_verdict(run).results] == [12] * 3


@pytest.mark.parametrize("options", [{"budget": "steps"}, {"soft_labels": True}])
def test_search_options_are_rejected_without_a_search(options, run, no_training):
    with pytest.raises(CoresetError, match="applies to the search of --keep auto"):
        select(run, keep=0.5, **options)
    with pytest.raises(CoresetError, match="applies to the search of --keep auto"):
        prune(factories.make_dataset(), keep=0.5, **options)


def test_soft_labels_without_features_are_rejected_before_scoring(quick, no_training):
    with pytest.raises(CoresetError, match="--soft-labels needs the features"):
        prune(factories.make_dataset(), keep="auto", soft_labels=True, audit=False, **quick)


@pytest.mark.parametrize(
    "options",
    [
        {"by": ["du", "missing"]},
        {"keep": [0.5, 2]},
        {"keep": 0.001},
        {"keep": "auto", "keep_rows": 9},
        {"keep": "auto", "by": "missing"},
        {"name": "missing"},
        {"eval_split": "train"},
        {"group_column": "missing"},
        {"ood_dataset": "./missing"},
        {"probe": True, "from_scratch": True},
    ],
)
def test_invalid_options_raise_before_training(options, run, no_training):
    with pytest.raises(CoresetError):
        compare(run, **options)
