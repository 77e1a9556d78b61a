"""Scores that are published without images, and `apply_scores`, which joins them to their source dataset."""

import json
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, DatasetDict, Features
from huggingface_hub import hf_hub_download
from pydantic import BaseModel

from hf_coreset.console import silence_libraries
from hf_coreset.data.hub_tree import read_repository_file
from hf_coreset.data.loading import DatasetLike
from hf_coreset.data.path_arguments import is_repository_id, looks_like_local_path
from hf_coreset.data.row_index import RowIndex
from hf_coreset.data.score_columns import (
    attach_to_splits,
    build_null_table,
    find_unused_name,
    relabel_dataset,
    to_nullable_array,
)
from hf_coreset.data.soft_label_column import SOFT_LABEL_COLUMN, SoftLabelTable, count_top_classes
from hf_coreset.data.source import DatasetSource
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_list
from hf_coreset.hub.errors import run_hub_operation
from hf_coreset.publishing.content_matching import HASH_COLUMN, encode_hashes, match_rows_by_content
from hf_coreset.publishing.repository import Repository
from hf_coreset.runs.added_columns import build_added_columns, get_decision_column, get_soft_label_column
from hf_coreset.runs.layout import add_coreset_suffix
from hf_coreset.runs.manifest import SourceMetadata
from hf_coreset.runs.score_table import DROP_REASON_COLUMN, set_columns
from hf_coreset.runs.source_metadata import reopen_source
from hf_coreset.runs.state import RunState
from hf_coreset.runs.store import load_run_state
from hf_coreset.selection.drop_reasons import compute_drop_reasons

OTHER_SPLITS_FILE = "other-splits.json"
# These identify a row and its classes. They are published, but not attached to the source.
INDEX_COLUMNS = ("row", "label", "predicted", "new_label", HASH_COLUMN)


class DuplicateGroups(BaseModel):
    """The duplicate groups of a split that was audited but not scored: row `rows[i]` is in group `groups[i]`."""

    images_digest: str
    rows: list[int]
    groups: list[int]
    hashes: list[str] = []  # The content hashes of `rows`. Earlier releases did not publish them.


@dataclass(frozen=True)
class PublishedScores:
    """The content of a `scores` config."""

    source_metadata: SourceMetadata
    train_table: pa.Table
    other_splits: dict[str, DuplicateGroups]

    @classmethod
    def from_run(cls, run: RunState, coreset_name: str | None, splits: list[str]) -> "PublishedScores":
        added_table = build_added_columns(run, run.split)
        columns = {name: run.table.arrow[name] for name in INDEX_COLUMNS if run.table.has_column(name)}
        if run.manifest.source.image_column:
            columns[HASH_COLUMN] = encode_hashes(run.dataset.load_index(run.split).hashes)
        names = {get_soft_label_column(run): SOFT_LABEL_COLUMN}  # `apply_scores` avoids a collision itself.
        columns |= {names.get(name, name): added_table[name] for name in added_table.column_names}
        columns.setdefault(get_decision_column(run), pa.nulls(len(run.table), pa.string()))
        if (mask := run.get_coreset_mask(coreset_name)) is not None:
            columns["in_coreset"] = pa.array(mask)
            columns[DROP_REASON_COLUMN] = compute_drop_reasons(run, coreset_name)
        # `datasets` reads the class names of `suggested_label` from the schema's metadata.
        train_table = pa.table(columns, metadata=added_table.schema.metadata)
        audited_splits = [split for split in splits if split != run.split and run.manifest.is_audited]
        return cls(run.manifest.source, train_table, {split: _load_groups(run, split) for split in audited_splits})

    @classmethod
    def from_hub(cls, repo_id: str, coreset_name: str | None, revision: str | None) -> "PublishedScores":
        repository = Repository.from_hub(repo_id, revision)
        if repository.commit is None:
            raise CoresetError(
                f"{repo_id} was not found, as a run directory or on the Hub. "
                "Check the spelling; if it is private, run `hf auth login`."
            )
        names = [name for name, record in repository.records.items() if record.content_type == "scores"]
        name = names[0] if len(names) == 1 and coreset_name is None else add_coreset_suffix("scores", coreset_name)
        if name not in names:
            raise CoresetError(
                f"Expected scores in the config {name!r} of {repo_id}, found: {format_list(names)}. "
                "Pass name= with the suffix that follows `scores-`."
            )
        record = repository.records[name]
        if modified := sorted(set(record.file_sizes) - repository.managed_paths - {record.figure}):
            raise CoresetError(f"{format_list(modified)} in {repo_id} was changed or deleted. Pass an older revision=.")
        download = partial(hf_hub_download, repository.id, repo_type="dataset", revision=repository.commit)
        tables = [pq.ParquetFile(download(path)).read() for path in record.file_sizes if path.endswith(".parquet")]
        path = f"{name}/{OTHER_SPLITS_FILE}"
        text = read_repository_file(repository.id, path, repository.commit) if path in record.file_sizes else None
        other_splits = {split: DuplicateGroups(**groups) for split, groups in json.loads(text or "{}").items()}
        return cls(SourceMetadata.model_validate(record.source), pa.concat_tables(tables), other_splits)

    def encode_other_splits(self) -> bytes:
        return json.dumps({split: groups.model_dump() for split, groups in self.other_splits.items()}).encode()


@silence_libraries()
def apply_scores(
    source: DatasetLike,
    repo_id: str | Path,
    *,
    name: str | None = None,
    revision: str | None = None,
    column_prefix: str = "",
) -> Dataset | DatasetDict:
    """Attach the columns and new labels that `push(..., scores_only=True)` published to their source.

    Args:
        source: The dataset that was scored: a Hub name, a local path, a `Dataset` or a `DatasetDict`. A Hub name is
            loaded at the revision that was scored. One of its splits, under any name, must have exactly the scored
            images and labels, in any order, or `CoresetError` is raised.
        repo_id: The Hub repository that contains the scores, or a run directory.
        name: The name of the coreset, which selects the config `scores-NAME`. It can be omitted if the repository
            has one set of scores.
        revision: The branch, tag or commit of `repo_id` to read. Only for a Hub repository.
        column_prefix: A prefix for the added columns, to avoid a collision with the columns of `source`.

    Returns:
        `source` with the added columns: a `Dataset` for a `Dataset`, and otherwise a `DatasetDict`. If a coreset was
        selected, `in_coreset` is true for its rows and for every row of the other splits, and `drop_reason` says
        why any other row is not in it.

    Example:
        from hf_coreset import apply_scores

        scored = apply_scores("uoft-cs/cifar10", "me/cifar10-scores")
        coreset = scored.filter(bool, input_columns="in_coreset")
    """
    is_local = isinstance(repo_id, Path) or Path(repo_id).expanduser().exists() or not is_repository_id(repo_id)
    if is_local or (revision is None and looks_like_local_path(str(repo_id))):
        if revision:
            raise CoresetError(f"revision={revision!r} requires a Hub repository, but {repo_id} is a directory.")
        run = load_run_state(repo_id)
        scores = PublishedScores.from_run(run, name, list(run.manifest.source.splits))
    else:
        scores = run_hub_operation(lambda: PublishedScores.from_hub(str(repo_id), name, revision), is_push=False)
    dataset, scores = _match_source(source, scores)
    splits = dataset.to_datasets()
    if "new_label" in scores.train_table.column_names:
        new_labels = scores.train_table["new_label"].fill_null(-1).to_numpy()
        train = splits[dataset.split]
        splits[dataset.split] = relabel_dataset(train, dataset.classes, dataset.label_column, new_labels)
    features = Features.from_arrow_schema(scores.train_table.schema)
    schema = Features({column: features[column] for column in features if column not in INDEX_COLUMNS}).arrow_schema
    tables = {split: _build_split_table(scores, dataset, split, schema).cast(schema) for split in dataset.splits}
    optional_columns = {SOFT_LABEL_COLUMN, DROP_REASON_COLUMN} & set(schema.names)
    names = {column: find_unused_name(column, dataset.features, [column_prefix]) for column in optional_columns}
    tables = {
        split: table.rename_columns(names).replace_schema_metadata(schema.metadata) for split, table in tables.items()
    }
    splits = attach_to_splits(splits, tables, column_prefix, dataset.label_column)
    return splits[dataset.split] if isinstance(source, Dataset) else splits


def _load_groups(run: RunState, split: str) -> DuplicateGroups:
    group_ids = run.load_duplicate_groups(split)
    row_indices = np.flatnonzero(group_ids >= 0)
    index = run.dataset.load_index(split)
    return DuplicateGroups(
        images_digest=index.images_digest,
        rows=row_indices.tolist(),
        groups=group_ids[row_indices].tolist(),
        hashes=encode_hashes(index.hashes[row_indices]).to_pylist(),
    )


def _match_source(source: DatasetLike, scores: PublishedScores) -> tuple[DatasetSource, PublishedScores]:
    """Open `source`, and return it with `scores` in the order of its rows."""
    try:
        return _open_scored_source(source, scores.source_metadata), scores
    except CoresetError:
        if HASH_COLUMN not in scores.train_table.column_names:
            raise
    dataset, row_indices = match_rows_by_content(source, scores.source_metadata, scores.train_table)
    return dataset, replace(scores, train_table=scores.train_table.take(row_indices))


def _open_scored_source(source: DatasetLike, metadata: SourceMetadata) -> DatasetSource:
    """Open `source`, and raise `CoresetError` unless its training split is the one that `metadata` describes."""
    provenance = metadata.origin
    advice = "Pass it unshuffled and unchanged."
    if provenance.kind == "hub":
        advice = f"Pass its name, {provenance.hub_name!r}, to load revision {provenance.revision}."
        if isinstance(source, str) and not Path(source).exists():  # Any name that redirects to it gets that revision.
            provenance = provenance.model_copy(update={"location": source})
    # Without the column digests, even a source at a pinned revision is compared by content.
    return reopen_source(metadata.model_copy(update={"origin": provenance, "columns": {}}), source, advice)


def _build_split_table(scores: PublishedScores, source: DatasetSource, split: str, schema: pa.Schema) -> pa.Table:
    """Return the columns of `schema` for `split`. The scores are null outside the training split."""
    if split == source.split:
        return scores.train_table.select(schema.names)
    index = source.load_index(split)
    columns = {"in_coreset": pa.array(np.ones(len(index), bool))} if "in_coreset" in schema.names else {}
    if SOFT_LABEL_COLUMN in schema.names:
        labels = source.read_targets(split).single_labels
        top_count = count_top_classes(scores.train_table[SOFT_LABEL_COLUMN])
        columns[SOFT_LABEL_COLUMN] = SoftLabelTable.from_labels(labels, len(source.classes.names), top_count).to_arrow()
    if "copy_group" in schema.names:
        columns["copy_group"] = _find_duplicate_groups(scores, split, index)
    return set_columns(build_null_table(schema, len(index)), columns)


def _find_duplicate_groups(scores: PublishedScores, split: str, index: RowIndex) -> pa.Array:
    """Return the `copy_group` of each row of a split that was not scored. A group holds only for an audited image."""
    duplicates = scores.other_splits.get(split)
    if duplicates and duplicates.images_digest == index.images_digest:
        group_ids = np.full(len(index), -1)
        group_ids[duplicates.rows] = duplicates.groups
        return to_nullable_array(group_ids)
    groups_by_hash: dict[str, int] = {}
    for duplicates in scores.other_splits.values():
        groups_by_hash.update(zip(duplicates.hashes, duplicates.groups, strict=False))
    hashes = encode_hashes(index.hashes).to_pylist()
    return pa.array([groups_by_hash.get(content_hash) for content_hash in hashes], pa.int64())
