"""Set up what all trainings of a comparison have in common: the target, its inputs and the evaluation sets."""

import math
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from hf_coreset.algorithms import probes
from hf_coreset.comparison.coresets import Coreset, reselect_coreset
from hf_coreset.comparison.evaluation_sets import EvaluationPlan, plan_evaluation
from hf_coreset.comparison.metrics import MultiLabelTask, SingleLabelTask
from hf_coreset.comparison.records import SEARCH_SET, UNSEEN_SET, strip_local_paths, update_records
from hf_coreset.comparison.target import Target, get_scoring_values, load_inputs, load_target, resolve_target_options
from hf_coreset.config import TrainingConfig
from hf_coreset.console import logger
from hf_coreset.data.cache import Cache
from hf_coreset.data.loading import load_splits
from hf_coreset.data.soft_label_column import SoftLabelTable
from hf_coreset.data.source import load_source
from hf_coreset.data.split_names import list_evaluation_splits, resolve_split
from hf_coreset.devices import start_processes
from hf_coreset.distributed import get_process_count, run_on_main_process
from hf_coreset.errors import CoresetError
from hf_coreset.options import (
    OPTIMIZER_OPTIONS,
    CompareOptions,
    MachineOptions,
    OpenRunOptions,
    ReadingOptions,
    TrainingOptions,
)
from hf_coreset.preprocessing.results import PreprocessedSplit
from hf_coreset.runs.soft_labels import check_soft_labels, load_soft_labels
from hf_coreset.runs.state import RunState
from hf_coreset.scoring.pipeline import score_without_rows
from hf_coreset.storage import compute_digest
from hf_coreset.training.jobs import TrainingJob

UNRECORDED_OPTIONS = {*MachineOptions.model_fields, *OpenRunOptions.model_fields, "target_model"}
UNUSED_PROBE_OPTIONS = (*OPTIMIZER_OPTIONS, "augmentation", "fit")


@dataclass(frozen=True)
class Experiment:
    run: RunState
    training_run: RunState  # `run` itself, or a run that was scored without the held-out rows.
    explicit_values: dict[str, Any]  # The options that the user passed.
    target: Target
    evaluation: EvaluationPlan
    inputs: dict[str, PreprocessedSplit]  # By split.
    ood_inputs: PreprocessedSplit | None
    ood_digest: str  # Empty without `ood_inputs`.
    soft_labels: SoftLabelTable | None  # Of `training_run`, so their teacher has seen no held-out row.

    @property
    def options(self) -> CompareOptions:
        return self.target.options

    @property
    def recorded_options(self) -> dict[str, Any]:
        values = self.options.model_dump(mode="json", exclude=UNRECORDED_OPTIONS)
        return values | dict.fromkeys(UNUSED_PROBE_OPTIONS if self.options.probe else ())

    @property
    def public_options(self) -> dict[str, Any]:
        return strip_local_paths(self.recorded_options)

    @property
    def task(self) -> SingleLabelTask | MultiLabelTask:
        return MultiLabelTask() if self.run.classes.is_multi_label else SingleLabelTask()

    @cached_property
    def soft_labels_digest(self) -> str | None:
        return self.soft_labels.digest if self.soft_labels else None

    def exclude_held_out_rows(self, coreset: Coreset) -> Coreset:
        if not self.evaluation.is_held_out:
            return coreset
        return reselect_coreset(coreset, self.training_run, self.options.name)

    def collect_explicit_options(self, coreset: Coreset) -> dict[str, Any]:
        """Return the options that repeat the comparison for `coreset` alone, without local paths."""
        values = {name: value for name, value in self.explicit_values.items() if name not in UNRECORDED_OPTIONS}
        values |= {name: getattr(coreset.options, name) for name in ("keep", "strategy", "by") if name in values}
        if coreset.is_searched:
            values["keep"] = "auto"
        if self.explicit_values.get("target_model"):
            values["model"] = self.options.model
        if self.options.probe:
            values["probe"] = True
        return strip_local_paths(values)

    def count_steps(self, row_count: int) -> int:
        """Return the training steps that `--budget` gives to a subset of `row_count` rows."""
        if self.options.budget == "steps":
            row_count = int(self.training_run.table.usable_mask.sum())
        return math.ceil(row_count / (self.options.batch_size * get_process_count())) * self._config.epochs

    def build_job(
        self, description: str, row_indices: np.ndarray, seed: int, steps: int, soft_labels: bool = False
    ) -> TrainingJob:
        """Return the job of one training. A probe ignores `seed` and `steps`, so all seeds have the same key."""
        mask = np.isin(np.arange(len(self.run.table)), row_indices)
        key_parts: list[Any] = [self._settings_digest, self.run.table.compute_subset_digest(mask)]
        key_parts += [] if self.options.probe else [seed, steps]
        read_soft_labels = None
        if soft_labels and self.soft_labels:
            key_parts.append(self.soft_labels_digest)
            read_soft_labels = self.soft_labels.to_dense
        return TrainingJob(
            compute_digest(*key_parts),
            description,
            self._config,
            row_indices,
            seed,
            steps,
            self.task.reduce_logits,
            read_soft_labels=read_soft_labels,
            is_solved_exactly=self.options.probe,
        )

    def compute_setup_key(self, set_key: str) -> str:
        """Return a digest of the target, the budget and the rows of the evaluation set `set_key`."""
        evaluation_set = self.evaluation.sets[set_key]
        budget = None if self.options.probe else self.options.budget
        return compute_digest(self._settings_digest, budget, evaluation_set.split, evaluation_set.row_indices)

    @cached_property
    def _config(self) -> TrainingConfig:
        return TrainingConfig.from_options(self.options, self.target.revision)

    @cached_property
    def _settings_digest(self) -> str:
        """The part of a job's key that all jobs have in common. Any change here invalidates all stored trainings."""
        options = self.options
        model = self.target.revision or options.model  # The revision identifies a local model even after a move.
        values = options.get_result_values(TrainingOptions) | {"seed": None, "model": model}
        if options.probe:
            values = {"model": model, "image_size": options.image_size, "penalty": probes.PENALTY_PER_FEATURE}
        settings = sorted(values.items())
        set_digests = []
        for key, evaluation_set in self.evaluation.sets.items():
            hashes = self.run.dataset.load_index(evaluation_set.split).hashes[evaluation_set.row_indices]
            labels = evaluation_set.targets.to_training_labels(evaluation_set.row_indices)
            set_digests.append(compute_digest(key, hashes, labels, evaluation_set.is_novel))
        return compute_digest(settings, options.probe, get_process_count(), set_digests, self.ood_digest)


def create_experiment(run: RunState, options: CompareOptions, is_search: bool) -> Experiment:
    """Resolve `options` against the run, and prepare the data. Invalid options raise before any training starts."""
    explicit_values = options.get_explicit_values(CompareOptions)
    default_probe = {"probe": is_search and run.manifest.options.probe}
    options = resolve_target_options(get_scoring_values(run), default_probe | explicit_values, run.manifest.backbone)
    start_processes(options)
    if explicit_values.keys() & {"cache_dir", "cache_gb"}:
        run = run.replace_cache(Cache.from_options(options))
    if run.dataset.source.image_column is None or not run.classes.names:
        raise CoresetError(f"Training needs images and labels, but the dataset of {run.directory} does not have both.")
    if options.group_column:
        run.dataset.source.read_groups(run.split, options.group_column)  # Raises for an unknown column.
    if options.soft_labels:
        run_on_main_process(lambda: check_soft_labels(run))
    target = load_target(options, len(run.classes.names))
    ood_inputs, ood_digest = _load_ood_inputs(run, target, options.ood_dataset) if options.ood_dataset else (None, "")

    get_inputs = cache(partial(load_inputs, run, target))
    evaluation = plan_evaluation(run, options, lambda split: get_inputs(split).readable_indices)
    if is_search and not {SEARCH_SET, UNSEEN_SET} <= evaluation.sets.keys():
        raise CoresetError(
            f"--keep auto needs separate rows for the search and for the verdict, but the {evaluation.default} cannot "
            "be divided. Add a validation or test split, or pass a fraction to --keep."
        )
    inputs = {split: get_inputs(split) for split in [run.split, *(rows.split for rows in evaluation.sets.values())]}
    update_records(run, lambda _: {})  # Rebuilds a corrupt file, so that later stages can read it.

    training_run = run
    if evaluation.is_held_out:
        logger.info(f"There are no labelled test rows. Scoring the dataset again without {evaluation.default}.")
        training_options = TrainingOptions(**target.options.get_values(TrainingOptions))
        training_run = score_without_rows(run, evaluation.default.row_indices, training_options)
    soft_labels = run_on_main_process(lambda: load_soft_labels(training_run)) if options.soft_labels else None
    return Experiment(
        run, training_run, explicit_values, target, evaluation, inputs, ood_inputs, ood_digest, soft_labels
    )


def _load_ood_inputs(run: RunState, target: Target, name: str) -> tuple[PreprocessedSplit, str]:
    """Return the inputs and image digest of the dataset `name`: of its evaluation split, else its training split."""
    image_cache = run.dataset.source.cache
    splits = load_splits(name, ReadingOptions(), image_cache.root / "downloads").splits
    split = next(iter(list_evaluation_splits(splits)), None) or resolve_split(splits, None)
    source = load_source(name, ReadingOptions(split=split), image_cache, require_labels=False)
    inputs = load_inputs(run, target, split, source)
    if not len(inputs.readable_indices):
        raise CoresetError(f"Expected readable images in --ood-dataset {name}, found none.")
    return inputs, source.load_index(split).images_digest
