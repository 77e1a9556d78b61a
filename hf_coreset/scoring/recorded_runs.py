"""Save what `CoresetCallback` recorded in a user's Trainer as a run, with the `eval_dataset` as further splits."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset, DatasetDict, Features

from hf_coreset.algorithms.dynamics import Dynamics
from hf_coreset.console import logger
from hf_coreset.data.cache import Cache
from hf_coreset.data.columns import find_image_column, list_image_columns
from hf_coreset.data.loading import load_splits
from hf_coreset.data.schemas import merge_features
from hf_coreset.data.score_columns import check_columns_available
from hf_coreset.data.source import DatasetSource
from hf_coreset.data.split_names import find_training_split, is_evaluation_split, normalize_split_name
from hf_coreset.errors import CoresetError, warn
from hf_coreset.formatting import format_list
from hf_coreset.options import RunOptions
from hf_coreset.preprocessing.results import PreprocessedSplit
from hf_coreset.runs.creation import check_directory_unused, initialize_run
from hf_coreset.runs.layout import DYNAMICS_DIRECTORY
from hf_coreset.runs.manifest import Manifest, ModelRecord
from hf_coreset.runs.score_table import ScoreTable
from hf_coreset.runs.soft_labels import save_soft_labels
from hf_coreset.runs.source_metadata import describe_source
from hf_coreset.runs.store import RunStore
from hf_coreset.scoring.callback_results import CallbackResults
from hf_coreset.scoring.dataset_matching import LabelledDataset, match_training_split
from hf_coreset.storage import add_entries_atomically


def save_recorded_run(
    directory: Path, dataset: Any, results: CallbackResults, column_prefix: str, label_column: str | None
) -> None:
    """Write the run of `results` to `directory`. `dataset` is the training set, or a `DatasetDict` that has it."""
    observer = results.observer
    trainer = observer.trainer
    splits = dataset if isinstance(dataset, DatasetDict) else {"train": dataset}
    split, labelled = match_training_split(splits, observer, label_column)
    has_one_dataset = len(splits) == 1 and isinstance(splits[split], Dataset)
    evaluation_splits = _collect_evaluation_splits(trainer.eval_dataset, labelled) if has_one_dataset else {}
    evaluation_splits.pop(split, None)
    check_directory_unused(directory)
    options = RunOptions(
        window=observer.window,
        column_prefix=column_prefix,
        scores=list(observer.request.scores),
        score_epoch=max(observer.score_epochs, default=None),
        clean_view=observer.request.clean_view,
        epochs=observer.completed_epochs,
        seed=trainer.args.seed,
        multi_label=labelled.targets.classes.is_multi_label,
        label_column=",".join(labelled.label_columns),
        audit=False,
    )
    source = _build_source({**splits, split: labelled.dataset} | evaluation_splits, split, labelled, options)
    source = _remove_trained_splits(source, evaluation_splits)
    columns = results.build_run_columns(labelled.targets, source.features, column_prefix)
    check_columns_available(source.features, set(columns) - {"predicted"}, options.column_prefix)
    if find_training_split(source.splits) != split:
        options = options.model_copy(update={"split": split})
    model_name = getattr(trainer.model, "name_or_path", None) or type(trainer.model).__name__
    model = ModelRecord(name=model_name, own_trainer=True)
    manifest = Manifest(options=options, source=describe_source(source, options), model=model, is_finished=True)
    manifest = manifest.replace_fields(score_epochs=list(observer.score_epochs), reliability=observer.reliability)
    manifest = manifest.replace_timings(runs=[observer.elapsed_seconds])
    row_count = manifest.source.rows
    with add_entries_atomically(directory) as temporary_directory:  # An interrupted save must not block the next.
        store = RunStore(temporary_directory, source=source)
        initialize_run(store, manifest, source)
        observer.dynamics.copy_to(Dynamics(temporary_directory / DYNAMICS_DIRECTORY), np.arange(row_count), row_count)
        if observer.has_features:  # The manifest names no backbone, so an audit replaces these features.
            features = PreprocessedSplit(np.arange(row_count), [observer.features_path], {}, None)
            store.artifacts.save_preprocessed(split, "features", features)
        run = store.build_state(manifest, ScoreTable.from_scores(source.targets, {})).replace_columns(columns)
        save_soft_labels(run)
        store.save_state(run)


def _build_source(splits: dict[str, Any], split: str, labelled: LabelledDataset, options: RunOptions) -> DatasetSource:
    loaded = load_splits(DatasetDict(splits), options, Path())
    train = loaded.splits[split]
    has_images = bool(list_image_columns(train.features))
    image_column = find_image_column(train.features, train.read_first_value, None) if has_images else None
    cache = Cache.from_options(options)
    return DatasetSource(
        loaded.splits, loaded.provenance, split, image_column, labelled.label_column, cache, options.multi_label
    )


def _remove_trained_splits(source: DatasetSource, names: Iterable[str]) -> DatasetSource:
    """Remove the splits in `names` that have no held-out row. The audit would flag each of their rows as a leak."""
    key_column = "hash" if source.image_column else "values"
    for name in names:
        training_keys = source.load_index(source.split).table[key_column]
        if pc.all(pc.is_in(source.load_index(name).table[key_column], training_keys), min_count=0).as_py():
            logger.info(f"The run has no split {name!r}, because that eval_dataset holds only training rows.")
            source = source.remove_splits([name])
    return source


def _collect_evaluation_splits(eval_dataset: Any, train: LabelledDataset) -> dict[str, Dataset]:
    """Return each evaluation dataset under a name that marks it for evaluation, with only the columns of `train`."""
    required_columns = [*list_image_columns(train.dataset.features)[:1], *train.label_columns]
    splits = {}
    for name, dataset in _name_datasets(eval_dataset).items():
        columns = _find_compatible_columns(train.dataset, dataset) if isinstance(dataset, Dataset) else []
        if set(required_columns) <= set(columns):
            dataset = dataset.with_format(None)
            splits[name] = dataset if columns == dataset.column_names else dataset.select_columns(columns)
        else:
            warn(
                f"The run has no split {name!r}: the Trainer's eval_dataset is not a datasets.Dataset with the "
                f"training set's columns {format_list(required_columns)} and their types. For audit and compare to use "
                "it, pass save a DatasetDict with both splits."
            )
    return splits


def _name_datasets(eval_dataset: Any) -> dict[str, Any]:
    """Return the datasets in `eval_dataset`, which is None, one dataset or a mapping, by split name."""
    if eval_dataset is None:
        return {}
    if isinstance(eval_dataset, Mapping):
        return {
            normalize_split_name(str(key) if is_evaluation_split(str(key)) else f"validation_{key}"): dataset
            for key, dataset in eval_dataset.items()
        }
    original_name = str(getattr(eval_dataset, "split", None))
    is_usable = original_name.isidentifier() and is_evaluation_split(original_name)
    return {original_name if is_usable else "validation": eval_dataset}


def _find_compatible_columns(train: Dataset, dataset: Dataset) -> list[str]:
    """Return the columns of `dataset` whose types can be merged with those of the same columns of `train`."""
    columns = []
    for name in dataset.column_names:
        if name in train.features:
            parts = {"train": Features({name: train.features[name]}), "eval": Features({name: dataset.features[name]})}
            with suppress(CoresetError):
                merge_features(parts, None)
                columns.append(name)
    return columns
