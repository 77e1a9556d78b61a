"""The steps of `score` and `audit`: preprocess, train, compute the scores, audit, and save."""

from contextlib import suppress

import numpy as np
from scipy.sparse import csr_array

from hf_coreset.algorithms.diagnostics import diagnose_training
from hf_coreset.algorithms.reliability import SCORE_COMMAND_ADVICE, describe_reliability, estimate_reliability
from hf_coreset.algorithms.sampling import sample_stratified
from hf_coreset.algorithms.scores import PRIORITY, compute_scores, get_score_columns
from hf_coreset.algorithms.training_label_check import check_training_labels
from hf_coreset.auditing.results import add_findings, add_priorities, log_findings
from hf_coreset.config import ScoringConfig
from hf_coreset.console import logger
from hf_coreset.data.cache import Cache
from hf_coreset.data.loading import DatasetLike
from hf_coreset.data.score_columns import AUDIT_COLUMNS
from hf_coreset.data.source import DatasetSource, load_source
from hf_coreset.data.targets import Targets
from hf_coreset.devices import start_processes
from hf_coreset.errors import CoresetError, warn
from hf_coreset.formatting import format_command, format_duration
from hf_coreset.options import FeatureOptions, MachineOptions, RunOptions, ScoreOptions, TrainingOptions
from hf_coreset.preprocessing.results import PreprocessedSplit
from hf_coreset.runs.dynamics import count_complete_trainings, load_finished_dynamics
from hf_coreset.runs.extension import carry_over_decisions, carry_over_labels
from hf_coreset.runs.layout import CHECKPOINTS_DIRECTORY, HOLDOUT_DIRECTORY, MANIFEST_FILE
from hf_coreset.runs.manifest import Manifest, ModelRecord
from hf_coreset.runs.score_table import ScoreTable
from hf_coreset.runs.soft_labels import save_soft_labels
from hf_coreset.runs.state import RunState
from hf_coreset.runs.store import RunStore
from hf_coreset.scoring.callback_results import encode_label_check
from hf_coreset.scoring.defaults import check_schedule, resolve_run_options
from hf_coreset.scoring.preprocessing import RunInputs, RunPreprocessor
from hf_coreset.scoring.startup import start_run
from hf_coreset.scoring.trainings import run_scoring_trainings
from hf_coreset.scoring.validation import check_columns
from hf_coreset.selection.coresets import save_selections, select_recorded_coresets
from hf_coreset.storage import compute_digest, remove_path

AUDIT_OUTPUT_COLUMNS = (*AUDIT_COLUMNS, PRIORITY)


def open_source(dataset: DatasetLike, options: ScoreOptions) -> DatasetSource:
    """Check `options`, then load `dataset` and check that it can be scored with them."""
    check_schedule(options)
    if not options.audit:
        audit_options = ["duplicates", *([] if options.probe else FeatureOptions.model_fields)]
        options.reject_explicit(audit_options, "applies to the audit, so it cannot go with --no-audit.")
    with start_processes(options).local_main_process_first():
        source = load_source(dataset, options, Cache.from_options(options))
    audit_columns = AUDIT_OUTPUT_COLUMNS if options.audit else [PRIORITY]
    check_columns(source, options, [*get_score_columns(options.scores), *audit_columns])
    return source


def score_source(
    source: DatasetSource, options: ScoreOptions, previous: RunState | None, export_bytes: int = 0
) -> RunState:
    """Score `source` in a new or continued run. `export_bytes` is disk space to reserve for a later export."""
    resolved = resolve_run_options(options)
    preprocessor = RunPreprocessor(source, resolved.options, is_trained=True, previous=previous)
    with start_run(preprocessor, resolved, export_bytes) as store:
        sampled_rows = sample_row_indices(source, resolved.options)
        if previous:
            carry_over_labels(previous, store, source)
        if not _has_complete_scores(store):
            _score_rows(store, preprocessor, sampled_rows, None)
            run = store.load_state()
            duration = format_duration(run.manifest.timings.total_seconds)
            logger.info(f"Scored in {duration}; the run is in {run.directory}.")
            if run.manifest.is_audited:
                log_findings(run)
        elif store.load_manifest().needs_audit:
            run = audit_rows(store, preprocessor, sampled_rows)
        else:
            run = store.load_state()
            logger.info(f"{store.directory} already has these scores.")
        if line := describe_reliability(run.manifest.reliability, run.manifest.options.scores, SCORE_COMMAND_ADVICE):
            logger.info(line)
        return store.update_state(lambda state: carry_over_decisions(previous, state)) if previous else run


def score_without_rows(run: RunState, excluded_rows: np.ndarray, target_options: TrainingOptions) -> RunState:
    """Return a nested run with the options and decisions of `run`, scored and audited without `excluded_rows`."""
    parent = run.manifest
    options = parent.options.model_copy(update=target_options.get_values(MachineOptions) | {"audit": parent.is_audited})
    inherited_fields = ("defaults", "source", "model", "backbone", "value_range", "unreadable", "scoring_labels")
    inherited_values = {name: getattr(parent, name) for name in inherited_fields}
    manifest = Manifest(options=options, score_epochs=parent.score_epochs, **inherited_values)
    if parent.model and parent.model.own_trainer:  # The user's Trainer is unavailable, so the target model is used.
        values = target_options.get_values(TrainingOptions)
        values |= options.model_dump(include={"scores", "column_prefix", "audit"})
        manifest = resolve_run_options(RunOptions(**values)).apply_to(manifest)
        options = manifest.options
    result_values = sorted(options.get_result_values(RunOptions).items())
    key = compute_digest(result_values, options.audit, parent.backbone, excluded_rows.astype("<i8"))
    store = RunStore(run.directory / HOLDOUT_DIRECTORY / key[:8], source=run.dataset.source, collective=True)

    def initialize_directory() -> None:
        if not (store.directory / MANIFEST_FILE).exists():
            for split in parent.source.splits:
                if parent.backbone and (features := run.dataset.load_features(split)):
                    store.artifacts.save_preprocessed(split, "features", features)
            store.save_manifest(manifest)
        stored = store.load_manifest()
        stored_options = stored.options.model_copy(update={"duplicates": parent.options.duplicates})
        store.save_manifest(stored.replace_fields(options=stored_options))

    with store.lock_scoring():
        store.run_transaction(initialize_directory)
        if not _has_complete_scores(store) or store.load_manifest().needs_audit:
            preprocessor = RunPreprocessor(run.dataset.source, options, is_trained=manifest.model is not None)
            keep_features = not parent.backbone and run.table.has_column(PRIORITY)
            _score_rows(store, preprocessor, run.get_sampled_row_indices(), excluded_rows, keep_features)
    return store.load_state().replace_columns(run.table.user_columns)


def audit_rows(store: RunStore, preprocessor: RunPreprocessor, sampled_rows: np.ndarray | None) -> RunState:
    """Add an audit to a run that has no unfinished training. Its coresets keep their rows."""
    features = preprocessor.preprocess_splits(store, sampled_rows, needs_pixels=False).features
    targets = preprocessor.source.targets

    def save_audit() -> None:
        manifest = store.load_manifest()
        table = store.load_table(manifest) if manifest.is_finished else ScoreTable.from_scores(targets, {})
        run = store.build_state(manifest.replace_fields(is_finished=True), table)
        run = add_priorities(add_findings(store, run, features), features[run.split])
        save_soft_labels(run)
        store.save_state(run)

    store.run_transaction(save_audit)
    run = store.load_state()
    log_findings(run)
    if run.manifest.coresets:
        logger.info("The run's coresets keep their rows. Select again to leave the flagged ones out.")
    return run


def sample_row_indices(source: DatasetSource, options: RunOptions) -> np.ndarray | None:
    """Return a stratified sample of `max_rows` labelled rows, or None if `max_rows` does not limit them."""
    if not options.max_rows or options.max_rows >= (source.targets.strata >= 0).sum():
        return None
    labelled_rows = np.flatnonzero(source.targets.strata >= 0)
    return labelled_rows[sample_stratified(source.targets.strata[labelled_rows], options.max_rows, options.seed)]


def _has_complete_scores(store: RunStore) -> bool:
    """Return False for corrupt files too, so that repeating the command rebuilds them."""
    with suppress(CoresetError):
        manifest = store.load_state().manifest
        expected_count = manifest.options.runs if manifest.model else 0
        return store.execute(lambda: count_complete_trainings(store.directory, manifest)) == expected_count
    return False


def _score_rows(
    store: RunStore,
    preprocessor: RunPreprocessor,
    sampled_rows: np.ndarray | None,
    excluded_rows: np.ndarray | None,
    keep_features: bool = False,
) -> None:
    """With `keep_features`, the trained model's features take the place of a backbone's, as in a callback's run."""
    source = preprocessor.source
    inputs = preprocessor.preprocess_splits(store, sampled_rows, needs_pixels=True)
    if excluded_rows is not None:
        inputs = inputs._replace(pixels=inputs.pixels and inputs.pixels.exclude_rows(excluded_rows))
        if inputs.features:
            inputs.features[source.split] = inputs.features[source.split].exclude_rows(excluded_rows)
    if preprocessor.is_trained:
        run_scoring_trainings(store, source.targets, inputs, keep_features)
    store.run_transaction(lambda: _save_scores(store, source.targets, inputs, keep_features))


def _save_scores(store: RunStore, targets: Targets, inputs: RunInputs, keep_features: bool) -> None:
    stored_manifest = store.load_manifest()
    manifest = stored_manifest.replace_fields(is_audited=False, reliability={})
    scores = {}
    if trainings := load_finished_dynamics(store.directory, manifest):
        config = ScoringConfig.from_options(manifest.options)
        scores = compute_scores(trainings, len(targets), config.window, config.scores)
        if diagnosis := diagnose_training(scores, _to_label_matrix(manifest.apply_scoring_labels(targets))):
            warn(diagnosis)
        else:  # A model that does not learn agrees with itself in every epoch, so the estimates would be high.
            manifest = manifest.replace_fields(
                reliability=estimate_reliability(trainings, config.window, config.scores)
            )
    if manifest.options.probe and manifest.backbone:
        manifest = manifest.replace_fields(model=ModelRecord(name=manifest.backbone.name))
    run = store.build_state(manifest, ScoreTable.from_scores(targets, scores))
    if manifest.options.audit:
        run = add_findings(store, run, inputs.features)
    if inputs.features:
        run = add_priorities(run, inputs.features[run.split])
    elif keep_features and (features := run.dataset.load_features(run.split)):
        run = _add_model_feature_columns(run, features, scores)
    is_rescored = False
    try:  # A run that was audited before, gets further trainings or is being rebuilt keeps its decisions and coresets.
        stored_table = store.load_table(manifest)
        run = run.replace_columns(stored_table.user_columns)
        is_rescored = not stored_manifest.is_finished and not stored_table.scores.keys() <= {PRIORITY}
    except CoresetError:
        run = run.replace_manifest_fields(coresets={})
    save_soft_labels(run)
    if is_rescored and run.manifest.coresets:  # The run is still unfinished, so an interruption repeats this step.
        run = _select_coresets_again(store, run)
    store.save_state(run.replace_manifest_fields(is_finished=True))
    remove_path(store.directory / CHECKPOINTS_DIRECTORY)


def _add_model_feature_columns(run: RunState, features: PreprocessedSplit, scores: dict[str, np.ndarray]) -> RunState:
    """Return `run` with the columns that `CoresetCallback` derives from the trained model's own `features`."""
    if not run.classes.is_multi_label:
        labels = run.manifest.apply_scoring_labels(run.table.original_targets).single_labels
        labels = np.where(run.table.usable_mask, labels, -1)
        run = run.replace_columns(
            encode_label_check(check_training_labels(features.open_array("features"), labels, scores))
        )
    return add_priorities(run, features)


def _select_coresets_again(store: RunStore, run: RunState) -> RunState:
    """Select each coreset from the new scores, with its recorded options and the run's decisions."""
    logger.info("The scores have changed, so the run's coresets are selected again.")
    for name in run.manifest.coresets:
        try:
            selections = select_recorded_coresets(run, [name], "new scores")
        except CoresetError as error:
            warn(f"{error} It keeps its rows.")
        else:
            run = save_selections(store, run, selections)
    if any(store.directory.glob("report*.html")):
        logger.info(f"Run `{format_command('report', store.directory)}` to update the report.")
    return run


def _to_label_matrix(targets: Targets) -> np.ndarray | csr_array:
    if not targets.classes.is_multi_label:
        return targets.single_labels
    values = np.ones(len(targets.class_indices), bool)
    return csr_array((values, targets.class_indices, targets.offsets), (len(targets), len(targets.classes.names)))
