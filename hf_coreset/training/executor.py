"""`TrainingExecutor`: runs the jobs that have no stored result, and keeps all processes in agreement."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hf_coreset.distributed import run_on_main_process
from hf_coreset.storage import remove_path
from hf_coreset.training.jobs import TrainingData, TrainingJob, TrainingOutput, run_training


@dataclass
class TrainingExecutor[Result]:
    """Runs jobs sequentially, each on all processes. A job depends only on `data`, never on another job.

    The caller defines and stores results. Its two callbacks run on the main process only, and return stored results
    by job key, which are broadcast. `save_output` must return at least the result of its job.
    """

    data: TrainingData
    load_results: Callable[[], Mapping[str, Result]]
    save_output: Callable[[TrainingJob, TrainingOutput], Mapping[str, Result]]
    checkpoint_root: Path | None = None  # If set, an interrupted job resumes from `checkpoint_root / job.key`.

    def __post_init__(self) -> None:
        self.results = dict(run_on_main_process(self.load_results))

    def list_pending(self, jobs: Sequence[TrainingJob]) -> list[TrainingJob]:
        """Return the `jobs` that have no result, without those that repeat the key of a preceding job."""
        first_jobs = {job.key: job for job in reversed(jobs)}
        return [first_jobs[key] for key in dict.fromkeys(job.key for job in jobs) if key not in self.results]

    def run_jobs(self, jobs: Sequence[TrainingJob], later_steps: int | None = 0) -> list[Result]:
        """Run the pending `jobs`, and return the results of all `jobs` in order.

        The first training logs a time estimate for the pending jobs plus `later_steps`, unless that is None.
        """
        while pending_jobs := self.list_pending(jobs):
            job = pending_jobs[0]
            workload = sum(pending.workload for pending in pending_jobs)
            extra_ratio = None if later_steps is None else (workload + later_steps) / job.step_count - 1
            directory = self.checkpoint_root / job.key if self.checkpoint_root else None
            output = run_training(job, self.data, directory, extra_ratio)
            self.results |= run_on_main_process(partial(self._finish_job, job, output, directory))
            if not job.recording:  # Recording jobs are few and long, so each of them updates the estimate.
                later_steps = None
        return [self.results[job.key] for job in jobs]

    def _finish_job(self, job: TrainingJob, output: TrainingOutput, directory: Path | None) -> dict[str, Result]:
        """Store the result of `job`, and only then remove its checkpoints in `directory`."""
        results = self.save_output(job, output)
        if directory:
            remove_path(directory)
        return {**results, job.key: results[job.key]}  # A missing key raises here; `run_jobs` would repeat the job.
