"""The `audit` command."""

from pathlib import Path

from datasets import Dataset, DatasetDict

from hf_coreset.commands.decorator import CommandResult, define_command
from hf_coreset.console import logger
from hf_coreset.data.cache import Cache
from hf_coreset.data.loading import DatasetLike
from hf_coreset.data.source import load_source
from hf_coreset.devices import start_processes
from hf_coreset.errors import CoresetError
from hf_coreset.images.pretrained import resolve_model_name
from hf_coreset.option_parsing import merge_option_layers
from hf_coreset.options import AuditOptions, FeatureOptions, MachineOptions, NewRunOptions, RunOptions
from hf_coreset.runs.added_columns import load_scored_splits, match_input_type
from hf_coreset.runs.layout import MANIFEST_FILE
from hf_coreset.runs.state import RunState
from hf_coreset.runs.store import RunStore, load_run_state
from hf_coreset.scoring.pipeline import AUDIT_OUTPUT_COLUMNS, audit_rows, sample_row_indices
from hf_coreset.scoring.preprocessing import RunPreprocessor
from hf_coreset.scoring.startup import start_run
from hf_coreset.scoring.validation import check_columns

CHANGEABLE_OPTIONS = {*FeatureOptions.model_fields, *MachineOptions.model_fields, "duplicates"}


@define_command(AuditOptions)
def audit(dataset: DatasetLike, options: AuditOptions) -> CommandResult[Dataset | DatasetDict]:
    """Find duplicates, leaks, conflicts, label errors, outliers and blanks, without training.

    Args:
        dataset: A dataset as for `score`, for which a run directory is written, or a run directory to add the audit to.

    Returns:
        The dataset with the findings as columns: a `Dataset` for a `Dataset`, else a `DatasetDict`.

    Example:
        audited = audit("photos")
        label_errors = audited["train"].filter(lambda flag: flag == "wrong_label", input_columns="audit_flag")
    """
    start_processes(options)
    if isinstance(dataset, str | Path) and (Path(dataset).expanduser() / MANIFEST_FILE).is_file():
        run = _audit_run(load_run_state(dataset, options.source), options)
    else:
        run = _audit_dataset(dataset, options)
    logger.info(f"The run is in {run.directory}.")
    return CommandResult(lambda: match_input_type(dataset, run, load_scored_splits(run)), ["report", run.directory])


def _audit_dataset(dataset: DatasetLike, options: AuditOptions) -> RunState:
    options.reject_explicit(["source"], "is for a run directory whose dataset has moved. Leave it out.")
    source = load_source(dataset, options, Cache.from_options(options), require_labels=False)
    check_columns(source, options, AUDIT_OUTPUT_COLUMNS)
    feature_model = options.feature_model and resolve_model_name(options.feature_model)
    run_options = merge_option_layers(RunOptions, options.get_values(NewRunOptions), {"feature_model": feature_model})
    preprocessor = RunPreprocessor(source, run_options)
    with start_run(preprocessor) as store:
        manifest = store.load_manifest()
        if manifest.model and not manifest.is_finished:
            message = f"Scoring in {store.directory} has not finished. Continue it, or pass another --output-dir."
            raise CoresetError(message)
        return audit_rows(store, preprocessor, sample_row_indices(source, run_options))


def _audit_run(run: RunState, options: AuditOptions) -> RunState:
    fixed_options = set(NewRunOptions.model_fields) - CHANGEABLE_OPTIONS
    options.reject_explicit(fixed_options, "cannot change a run. Leave it out, or audit the dataset.")
    if run.manifest.source.image_column is None:
        raise CoresetError("The audit needs a column of type Image, and the dataset saved with this run has none.")
    explicit_values = options.model_dump(include=CHANGEABLE_OPTIONS, exclude_unset=True)
    run_options = run.manifest.options.model_copy(update=explicit_values | {"audit": True})
    source = run.dataset.source.replace_cache(Cache.from_options(run_options))
    check_columns(source, run_options, AUDIT_OUTPUT_COLUMNS)
    changes = {"backbone": None} if options.get_explicit_values(FeatureOptions) else {}
    store = RunStore(run.directory, run.dataset.moved_to, source, collective=True)
    with store.lock_scoring():
        store.update_manifest(lambda manifest: manifest.replace_fields(options=run_options, **changes))
        run = audit_rows(store, RunPreprocessor(source, run_options), run.get_sampled_row_indices())
    source.cache.trim()
    return run
