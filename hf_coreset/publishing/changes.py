"""Build the files and records of a push from a run. Each shard is written, uploaded and deleted before the next."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import CommitOperationAdd, constants

from hf_coreset.console import create_progress_bar
from hf_coreset.data.hub_tree import resolve_data_files
from hf_coreset.data.parquet_writer import write_shards
from hf_coreset.data.shards import ROWS_PER_BATCH
from hf_coreset.data.table_files import TABLE_SUFFIXES
from hf_coreset.errors import CoresetError
from hf_coreset.options import PublishingOptions
from hf_coreset.publishing import uploads
from hf_coreset.publishing.card_columns import list_column_kinds
from hf_coreset.publishing.licenses import parse_license_option
from hf_coreset.publishing.local_paths import PathRedactor
from hf_coreset.publishing.manifest import ConfigRecord, ContentType, PublishedRows
from hf_coreset.publishing.repository import Repository
from hf_coreset.publishing.scores import OTHER_SPLITS_FILE, PublishedScores
from hf_coreset.publishing.split_naming import assign_published_names
from hf_coreset.reporting import figures
from hf_coreset.reporting.summaries import summarize_run
from hf_coreset.runs.exports import find_intact_export, get_exported_features, read_exported_batches, resolve_splits
from hf_coreset.runs.layout import DEFAULT_CORESET_NAME, add_coreset_suffix
from hf_coreset.runs.state import RunState
from hf_coreset.selection.drop_reasons import DROP_REASONS, compute_drop_reason_codes
from hf_coreset.storage import compute_digest, compute_files_digest

type UploadFunction = Callable[[Path], CommitOperationAdd]
type ShardsByStem = dict[str, list["UploadedShard"]]


@dataclass(frozen=True)
class ImageRows:
    """The rows of one config, with images and scores: from the run's export if it is intact, or else the source."""

    run: RunState
    splits: list[str]
    train_mask: np.ndarray | None = None  # None selects every row.
    export_paths: dict[str, list[Path]] | None = None  # The export's shards by split, or None to read the source.

    @property
    def needs_download(self) -> bool:
        """Whether every pass over the rows downloads them again."""
        return self.export_paths is None and self.run.provenance.is_streamed

    @cached_property
    def features(self) -> datasets.Features:
        if self.export_paths is None:
            return get_exported_features(self.run)
        return datasets.Features.from_arrow_schema(pq.read_schema(self.export_paths[self.run.split][0]))

    @property
    def shard_bytes(self) -> int | None:
        """The size limit that keeps the shards of a streamed push no larger than the source's, or else None."""
        if not self.needs_download:
            return None
        # The last row group can exceed the limit by half.
        return max(shard.nbytes for shard in self.run.dataset.source.train.shards) * 2 // 3

    def get_row_mask(self, split: str) -> np.ndarray | None:
        return self.train_mask if split == self.run.split else None

    def describe_split(self, split: str) -> PublishedRows:
        split_metadata = self.run.manifest.source.splits.get(split)
        # A Hub split that was never downloaded is identified by its commit.
        source_digest = split_metadata.images if split_metadata else self.run.provenance.revision
        return PublishedRows.from_mask(source_digest, self.get_row_mask(split))

    def read_batches(self, split: str) -> Iterator[pa.Table]:
        if self.export_paths is None:
            yield from read_exported_batches(self.run, split, self.get_row_mask(split))
            return
        for path in self.export_paths[split]:
            with pq.ParquetFile(path) as file:
                for group in range(file.num_row_groups):
                    yield from (pa.Table.from_batches([batch]) for batch in file.iter_batches(ROWS_PER_BATCH, [group]))

    def build_path_redactor(self) -> PathRedactor:
        """Scan all rows for local paths. Streamed rows skip this extra pass, because their values are the Hub's."""
        if self.needs_download:
            return PathRedactor({})
        directories = [constants.HF_HUB_CACHE, datasets.config.HF_DATASETS_CACHE]
        if self.run.provenance.kind in ("folder", "images"):
            directories += [str(self.run.provenance.location), Path(self.run.dataset.location).expanduser().absolute()]
        batches = (batch for split in self.splits for batch in self.read_batches(split))
        return PathRedactor.from_tables(batches, directories)


class UploadedShard(NamedTuple):
    operation: CommitOperationAdd
    digest: str


def resolve_content_types(options: PublishingOptions) -> dict[str, ContentType]:
    """Return the content type of each config that a push with `options` writes, by config name."""
    if options.scores_only and options.include_scored:
        raise CoresetError("--scores-only publishes no images, and --include-scored all of them. Pass one of the two.")
    if options.scores_only:
        return {add_coreset_suffix("scores", options.name): "scores"}
    if options.include_scored and options.name == "scored":
        raise CoresetError("--include-scored reserves the config name `scored`. Pass another --name.")
    name = options.name or DEFAULT_CORESET_NAME
    return {name: "coreset", "scored": "scored"} if options.include_scored else {name: "coreset"}


class ChangeBuilder:
    """Builds the `Change` of one push. The constructor rejects a modified source, before anything is uploaded."""

    def __init__(self, run: RunState, options: PublishingOptions, repository: Repository) -> None:
        self.run = run
        self.options = options
        self.repository = repository
        self.coreset_mask = run.get_coreset_mask(options.name)
        self.summary = summarize_run(run, options.name) | {"drop_reasons": _count_drop_reasons(run, options.name)}
        self.splits = resolve_splits(run, options.splits)
        # The published name, which is also the shards' file name prefix, by split.
        self.stems = assign_published_names(resolve_splits(run, None), run.split, repository.records.values())
        self.image_rows: dict[ContentType, ImageRows] = {}
        if options.scores_only:
            self.scores = PublishedScores.from_run(run, options.name, self.splits)
            return
        export_paths = find_intact_export(run, options.name)
        self.image_rows["coreset"] = ImageRows(run, self.splits, self.coreset_mask, export_paths)
        if options.include_scored:
            self.image_rows["scored"] = ImageRows(run, self.splits)
        self.redactor = self.image_rows["scored" if options.include_scored else "coreset"].build_path_redactor()

    def build_change(self, upload: UploadFunction, temporary_directory: Path) -> uploads.Change:
        """Write each shard to `temporary_directory`, pass it to `upload`, and return the change that commits them."""
        content_types = resolve_content_types(self.options)
        shards_by_config = {
            name: self._upload_config(content_type, upload, temporary_directory)
            for name, content_type in content_types.items()
        }
        shard_count = sum(len(shards) for by_stem in shards_by_config.values() for shards in by_stem.values())
        is_staged = shard_count + len(self.repository.list_config_paths(*content_types)) > uploads.MAX_FILES_PER_COMMIT
        change = uploads.Change(license_id=parse_license_option(self.options.license))
        for name, shards_by_stem in shards_by_config.items():
            record = self._build_record(content_types[name], list(shards_by_stem))
            if is_staged:  # Named by content, so that a repeated push finds the shards that it has already committed.
                digests = {stem: [shard.digest for shard in shards] for stem, shards in shards_by_stem.items()}
                record.shard_directory = f"{name}/__{compute_digest(digests)}"
            files = {
                f"{record.shard_directory or name}/{stem}-{index:05d}-of-{len(shards):05d}.parquet": shard.operation
                for stem, shards in shards_by_stem.items()
                for index, shard in enumerate(shards)
            }
            if record.content_type != "scored" and figures.can_draw_data_map(self.run.table.scores):
                record.figure = f"{name}/data-map.png"
                data_map = figures.draw_data_map(self.run.table.scores, self.coreset_mask)
                files[record.figure] = CommitOperationAdd(record.figure, figures.encode_png(data_map))
            if record.content_type == "scores" and self.scores.other_splits:
                path = f"{name}/{OTHER_SPLITS_FILE}"
                files[path] = CommitOperationAdd(path, self.scores.encode_other_splits())
            record.file_sizes = {path: operation.upload_info.size for path, operation in files.items()}
            change.records[name] = record
            change.files |= files
        return change

    def _upload_config(self, content_type: ContentType, upload: UploadFunction, directory: Path) -> ShardsByStem:
        """Upload the shards of one config. A dry run skips those that need a download."""
        if content_type == "scores":
            table = self.scores.train_table
            paths = write_shards(directory, "train", [table], datasets.Features.from_arrow_schema(table.schema))
            return {"train": _upload_shards("train", paths, upload)}
        rows = self.image_rows[content_type]
        if rows.needs_download and self.options.dry_run:
            return {self.stems[split]: [] for split in self.splits}
        shards_by_stem = {}
        for split in self.splits:
            stem = self.stems[split]
            batches = map(self.redactor.redact_table, rows.read_batches(split))
            paths = write_shards(directory, stem, batches, rows.features, rows.shard_bytes)
            if shards := _upload_shards(stem, paths, upload):  # `load_dataset` fails on an empty split.
                shards_by_stem[stem] = shards
        return shards_by_stem

    def _build_record(self, content_type: ContentType, stems: list[str]) -> ConfigRecord:
        rows = self.image_rows.get(content_type)
        renamed_splits = {split: self.stems[split] for split in self.splits if rows and self.stems[split] != split}
        column_kinds = list_column_kinds(self.run, self.scores.train_table.column_names if not rows else None)
        return ConfigRecord(
            content_type=content_type,
            source=_describe_source(self.run),
            summary=self.summary | {"columns": column_kinds},
            renamed_splits=renamed_splits,
            splits=sorted(stems, key=lambda stem: stem != self.stems[self.run.split]),
            excluded_splits=[split for split in self.stems if split not in self.splits],
            published_rows={split: rows.describe_split(split) for split in self.splits} if rows else {},
            matches_load_dataset=content_type != "scores" or _has_load_dataset_order(self.run),
        )


def _upload_shards(stem: str, paths: Iterator[Path], upload: UploadFunction) -> list[UploadedShard]:
    shards = []
    for path in create_progress_bar(f"Uploading {stem}", paths, unit="shard"):
        shards.append(UploadedShard(upload(path), compute_files_digest(path)))
        path.unlink()
    return shards


def _count_drop_reasons(run: RunState, name: str | None) -> dict[str, int]:
    counts = np.bincount(compute_drop_reason_codes(run, name)).tolist()
    return {reason: count for reason, count in zip(DROP_REASONS, counts, strict=False) if reason and count}


def _describe_source(run: RunState) -> dict[str, Any]:
    """Return the source metadata that identifies the training split of `run`, without any local path."""
    metadata = run.manifest.source.model_dump(mode="json", exclude={"columns", "splits"})
    source_type = "hub" if run.provenance.hub_name else "local"
    metadata["origin"] |= {"kind": source_type, "location": None, "notes": [], "is_streamed": False}
    if label_files := (metadata["reading"] or {}).get("labels"):
        metadata["reading"]["labels"] = [_strip_directory(Path(file), run.dataset.location) for file in label_files]
    return metadata


def _strip_directory(path: Path, dataset_directory: str) -> str:
    """Return an absolute `path` relative to `dataset_directory`, or only its file name if it lies elsewhere."""
    if not path.is_absolute():
        return path.as_posix()
    return path.relative_to(dataset_directory).as_posix() if path.is_relative_to(dataset_directory) else path.name


def _has_load_dataset_order(run: RunState) -> bool:
    """Return whether `load_dataset` gives the training rows the same indices as `run`.

    hf_coreset reads image files by its own rules, and table shards in the order of their names.
    """
    provenance = run.provenance
    if provenance.kind != "hub" or provenance.split_column:
        return provenance.hub_name is not None and not provenance.split_column
    files = resolve_data_files(str(provenance.hub_name), provenance.config, str(provenance.revision), run.split)
    shard_count = len(run.dataset.load_index(run.split).count_rows_per_shard(0))
    return len(files) == shard_count and files == sorted(files) and all(file.endswith(TABLE_SUFFIXES) for file in files)
