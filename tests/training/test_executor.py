"""Jobs, their stored results, checkpoints and time estimates."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from hf_coreset.config import TrainingConfig
from hf_coreset.data.targets import Classes, Targets
from hf_coreset.errors import CoresetError
from hf_coreset.options import RunOptions
from hf_coreset.training.callbacks import TrainingProgress
from hf_coreset.training.dataset import ArrayDataset
from hf_coreset.training.executor import TrainingExecutor
from hf_coreset.training.jobs import TrainingData, TrainingJob, run_training

ROW_INDICES = np.arange(48)
FEATURES = np.random.default_rng(0).normal(size=(48, 6)).astype(np.float16)
DATA = TrainingData(
    FEATURES,
    Targets.from_labels(Classes(names=["a", "b", "c"]), ROW_INDICES % 3),
    prediction_sets={"test": ArrayDataset.from_inputs(FEATURES, np.arange(5))},
)


def make_job(key="job", seed=0):
    config = TrainingConfig.from_options(RunOptions(probe=True, epochs=3, batch_size=8))
    return TrainingJob(key, f"subset {key}", config, ROW_INDICES, seed)


def get_test_logits(job, output):
    return {job.key: output.predictions["test"]}


def test_unpickled_job_gives_equal_predictions():
    expected = run_training(make_job(), DATA).predictions["test"]
    actual = run_training(*pickle.loads(pickle.dumps((make_job(), DATA)))).predictions["test"]
    assert expected.shape == (5, 3)
    np.testing.assert_array_equal(actual, expected)


def test_result_is_independent_of_other_jobs():
    jobs = [make_job("first", seed=0), make_job("second", seed=1)]
    first, second = TrainingExecutor(DATA, dict, get_test_logits).run_jobs(jobs)
    np.testing.assert_array_equal(second, run_training(jobs[1], DATA).predictions["test"])
    assert not np.array_equal(first, second)


def test_stored_and_repeated_keys_are_not_trained():
    trained_keys = []

    def save_output(job, output):
        trained_keys.append(job.key)
        return {job.key: "trained", "concurrent": "stored meanwhile"}

    executor = TrainingExecutor(DATA, lambda: {"old": "stored"}, save_output)
    jobs = [make_job(key) for key in ("old", "new", "new", "concurrent")]
    assert executor.list_pending(jobs) == [jobs[1], jobs[3]]
    assert executor.run_jobs(jobs) == ["stored", "trained", "trained", "stored meanwhile"]
    assert trained_keys == ["new"]


def test_missing_result_raises_instead_of_repeating_the_job():
    with pytest.raises(KeyError, match="job"):
        TrainingExecutor(DATA, dict, lambda job, output: {}).run_jobs([make_job()])


def test_interrupted_job_resumes_and_removes_its_checkpoints(monkeypatch):
    def interrupt_training(self, args, state, control, **kwargs):
        if state.global_step == 15:
            raise KeyboardInterrupt

    executor = TrainingExecutor(DATA, dict, get_test_logits, Path("checkpoints"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingProgress, "on_step_end", interrupt_training)
        executor.run_jobs([make_job()])
    assert Path("checkpoints/job/checkpoint-12").exists()
    (resumed,) = executor.run_jobs([make_job()])
    np.testing.assert_array_equal(resumed, run_training(make_job(), DATA).predictions["test"])
    assert not Path("checkpoints/job").exists()


@pytest.mark.parametrize(("later_steps", "expected"), [(0, [1, None]), (36, [3, None]), (None, [None, None])])
def test_first_job_estimates_the_time_of_all_pending_work(later_steps, expected, monkeypatch):
    monkeypatch.setattr("hf_coreset.training.executor.run_training", lambda *arguments: arguments[-1])
    executor = TrainingExecutor(DATA, dict, lambda job, extra_ratio: {job.key: extra_ratio})
    assert executor.run_jobs([make_job("first"), make_job("second")], later_steps) == expected


def test_divergence_error_names_the_job():
    job = replace(make_job(), reduce_logits=lambda logits: logits * float("nan"))
    with pytest.raises(CoresetError, match="subset job diverged to NaN"):
        run_training(job, DATA)
