"""Read a run's rows with their original image bytes, and write a coreset as Parquet in the run directory."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import Features

from hf_coreset.console import create_progress_bar
from hf_coreset.data.parquet_writer import assign_split_stems, write_shards
from hf_coreset.data.score_columns import relabel_table
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_list
from hf_coreset.runs.added_columns import create_column_reader, get_added_features
from hf_coreset.runs.artifact_registry import ArtifactRegistry, ExportRecord
from hf_coreset.runs.layout import add_coreset_suffix
from hf_coreset.runs.soft_labels import has_soft_labels, load_soft_labels
from hf_coreset.runs.state import RunState
from hf_coreset.storage import check_disk_space, compute_digest, create_temporary_sibling


def resolve_splits(run: RunState, requested_splits: Sequence[str] | None) -> list[str]:
    return check_splits(list(run.manifest.source.splits or run.dataset.source.splits), requested_splits)


def check_splits(available_splits: list[str], requested_splits: Sequence[str] | None) -> list[str]:
    """Return `requested_splits` in the dataset's order, or all splits if none is requested."""
    for name in requested_splits or ():
        if name not in available_splits:
            names = format_list(available_splits)
            raise CoresetError(f"There is no split {name!r}. Pass --splits with some of: {names}.")
    return [name for name in available_splits if not requested_splits or name in requested_splits]


def get_exported_features(run: RunState) -> Features:
    prefix = run.manifest.options.column_prefix or ""
    added_features = {prefix + name: feature for name, feature in get_added_features(run).items()}
    return Features(run.dataset.source.features | added_features)


def read_source_batches(run: RunState, split: str, mask: np.ndarray | None) -> Iterator[tuple[np.ndarray, pa.Table]]:
    """Yield the indices and source values of the rows in `mask`, or of all rows if it is None."""
    source_split = run.dataset.source.splits[split]
    if mask is None:
        return source_split.read_all_batches()
    shard_sizes = run.dataset.source.load_index(split).count_rows_per_shard(len(source_split.shards))
    return source_split.read_batches(shard_sizes, row_mask=mask)


def read_exported_batches(run: RunState, split: str, mask: np.ndarray | None) -> Iterator[pa.Table]:
    source = run.dataset.source
    schema = get_exported_features(run).arrow_schema
    read_added_columns = create_column_reader(run, split)
    new_labels = run.table.get_integers("new_label")
    for row_indices, batch in read_source_batches(run, split, mask):
        if split == run.split:
            batch = relabel_table(batch, run.classes, source.label_column, source.features, new_labels[row_indices])
        yield pa.table([*batch.columns, *read_added_columns(row_indices, batch).columns], schema=schema)


def estimate_export_bytes(run: RunState, mask: np.ndarray, splits: Sequence[str]) -> int:
    coreset_bytes = int(run.dataset.load_index(run.split).table["nbytes"].to_numpy()[mask].sum())
    return sum(coreset_bytes if name == run.split else run.dataset.source.splits[name].nbytes for name in splits)


def export_coreset(run: RunState, name: str | None, mask: np.ndarray, splits: Sequence[str] | None = None) -> None:
    """Write the Parquet shards, within a transaction. The previous export stays until the new one is complete."""
    export_name = add_coreset_suffix("coreset", name)
    registry = ArtifactRegistry.from_directory(run.directory)
    features = get_exported_features(run)
    splits = resolve_splits(run, splits)
    stems = assign_split_stems(run.dataset.source.splits)
    _check_shards_replaceable(registry, export_name)
    required_bytes = estimate_export_bytes(run, mask, splits)
    check_disk_space(run.directory / export_name, required_bytes, "The coreset", "Free some, or pass --no-export.")
    record = ExportRecord(key=_compute_export_key(run, mask), files={})
    temporary_paths: dict[str, Path] = {}
    with create_temporary_sibling(run.directory / export_name / "data") as temporary_directory:
        for split in splits:
            batches = read_exported_batches(run, split, mask if split == run.split else None)
            batches = create_progress_bar(f"Writing {split}", batches)
            shards = list(write_shards(temporary_directory, stems[split], batches, features))
            record.files[split] = [f"{export_name}/data/{path.stem}-of-{len(shards):05d}.parquet" for path in shards]
            temporary_paths |= dict(zip(record.files[split], shards, strict=True))
        _check_shards_replaceable(registry, export_name)  # The user may have edited one during the export.
        registry.exports.pop(export_name, None)
        registry.move_files(temporary_paths)
    registry.exports[export_name] = record
    registry.remove_files([file for file in registry.list_files(export_name) if file not in temporary_paths])


def has_export(run: RunState, name: str | None) -> bool:
    return bool(ArtifactRegistry.from_directory(run.directory).list_files(add_coreset_suffix("coreset", name)))


def get_exported_splits(run: RunState, name: str | None) -> list[str]:
    """Return the splits of the coreset's last export, or an empty list if it has none."""
    record = ArtifactRegistry.from_directory(run.directory).exports.get(add_coreset_suffix("coreset", name))
    if record:
        return list(record.files)
    return resolve_splits(run, None) if has_export(run, name) else []


def remove_export(run: RunState, name: str | None) -> None:
    """Remove the coreset's shards, within a transaction."""
    export_name = add_coreset_suffix("coreset", name)
    registry = ArtifactRegistry.from_directory(run.directory)
    if files := registry.list_files(export_name):
        registry.exports.pop(export_name, None)
        registry.remove_files(files)
        with suppress(OSError):  # The directories stay if they have files of the user.
            (run.directory / export_name / "data").rmdir()
            (run.directory / export_name).rmdir()


def find_intact_export(run: RunState, name: str | None) -> dict[str, list[Path]] | None:
    """Return the coreset's shards by split if they are exactly what `export_coreset` would write now, else None."""
    run.dataset.check_unchanged()
    mask = run.get_coreset_mask(name)
    registry = ArtifactRegistry.from_directory(run.directory)
    record = registry.exports.get(add_coreset_suffix("coreset", name))
    if mask is None or not record or record.key != _compute_export_key(run, mask):
        return None
    has_all_splits = set(record.files) == set(resolve_splits(run, None))
    if not has_all_splits or not all(registry.is_latest(file) for files in record.files.values() for file in files):
        return None
    return {split: [run.directory / file for file in files] for split, files in record.files.items()}


def _check_shards_replaceable(registry: ArtifactRegistry, export_name: str) -> None:
    paths = (registry.directory / export_name / "data").glob("*.parquet")
    user_paths = [path for path in paths if not registry.can_replace(f"{export_name}/data/{path.name}")]
    if user_paths:
        raise CoresetError(
            f"{format_list(user_paths, 3)} is yours or was edited, and would be replaced by the coreset or mixed with "
            "it. Move it elsewhere, or pass another --name."
        )


def _compute_export_key(run: RunState, mask: np.ndarray) -> str:
    table = run.table
    findings = (table.flags, table.label_quality, table.get_integers("copy_group"))
    new_labels = table.get_integers("new_label").astype("<i8")
    scores = [*table.score_columns.values(), *table.user_scores, *table.user_scores.values()]
    soft_labels = load_soft_labels(run).digest if has_soft_labels(run) else None
    return compute_digest(mask, *findings, new_labels, table.actions, *scores, soft_labels, run.manifest.is_audited)
