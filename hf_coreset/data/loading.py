"""Load the splits and provenance of a Hub id, a local path or an in-memory dataset, without reading any image."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import datasets
import pyarrow as pa
from datasets import Dataset, DatasetDict, DatasetInfo, Features, Image

from hf_coreset.data import hub_tree, path_arguments, table_files
from hf_coreset.data.file_tree import FileTree, get_suffix, is_image, scan_local_tree
from hf_coreset.data.provenance import Provenance, trace_local_provenance, trace_memory_provenance
from hf_coreset.data.reading_version import StoredReadingOptions, get_reading_version
from hf_coreset.data.schemas import IMAGE_TYPE
from hf_coreset.data.shards import FileShard
from hf_coreset.data.split_column import find_split_column, partition_split
from hf_coreset.data.splits import Split
from hf_coreset.errors import CoresetError, summarize_error
from hf_coreset.formatting import escape_surrogates, format_count, format_list, quote_arguments
from hf_coreset.hub.card_metadata import DatasetConfig, find_config, parse_license_and_citation
from hf_coreset.options import DirectoryOptions, ReadingOptions
from hf_coreset.storage import compute_digest, get_free_bytes

type DatasetLike = str | Path | Dataset | DatasetDict
HUB_ONLY_MESSAGE = "is for a dataset on the Hub. Leave it out."
DIRECTORY_ONLY_MESSAGE = "is for a directory of images, and this dataset is made of tables. Leave it out."


@dataclass(frozen=True)
class LoadedSplits:
    """The splits of a dataset before its training split and columns are resolved."""

    splits: dict[str, Split]
    provenance: Provenance
    # The image directory reader resolves the label column itself and sets both fields. They are None for tables.
    label_column: str | None = None
    missing_labels_message: str | None = None

    def partition_by_split_column(self) -> Self:
        """Return the splits that the `split` column of a single-split dataset defines, or `self` if it defines none."""
        first_split, *other_splits = self.splits.values()
        column = None if other_splits else find_split_column(first_split)
        partitions = partition_split(first_split, column, self.provenance.kind == "hub") if column else {}
        if not partitions:
            return self
        provenance = self.provenance.add_notes(f"The splits are from the column {column!r}")
        return replace(self, splits=partitions, provenance=provenance.model_copy(update={"split_column": column}))


def load_splits(dataset: DatasetLike, options: ReadingOptions, download_directory: Path) -> LoadedSplits:
    """Return the splits of `dataset`. Streamed shards are stored temporarily in `download_directory`."""
    hub_options = ["revision", "stream"] if options.stream else ["revision"]
    if isinstance(dataset, Dataset | DatasetDict):
        options.reject_explicit([*hub_options, "dataset_config"], HUB_ONLY_MESSAGE)
        options.reject_explicit(DirectoryOptions.model_fields, DIRECTORY_ONLY_MESSAGE)
        subsets = _to_named_datasets(dataset, options)
        splits = {name: Split.from_dataset(subset) for name, subset in subsets.items()}
        return LoadedSplits(splits, trace_memory_provenance(subsets))
    if not isinstance(dataset, str | Path):
        raise CoresetError(
            f"Expected a Hub name, a directory, a Dataset or a DatasetDict, found {type(dataset).__name__}. "
            "A streaming dataset has no row indices: pass the dataset's name and stream=True instead."
        )
    path = Path(dataset).expanduser()
    if path.exists():
        options.reject_explicit(hub_options, HUB_ONLY_MESSAGE)
        return _load_path(path_arguments.resolve_path(path), options)
    is_valid_id = isinstance(dataset, str) and path_arguments.is_repository_id(dataset)
    if not is_valid_id or (options.revision is None and path_arguments.looks_like_local_path(str(dataset))):
        similar_path = path_arguments.find_similar_path(str(dataset))
        advice = f"Did you mean {similar_path}?" if similar_path else "Check the path."
        hub_advice = " For the Hub dataset of that name, pass --revision main." if is_valid_id else ""
        raise CoresetError(f"The directory or file {dataset} was not found. {advice}{hub_advice}")
    hub_dataset = hub_tree.open_hub_dataset(str(dataset), options.revision, options.dataset_config)
    return _load_from_hub(hub_dataset, options, download_directory)


def build_image_split(tree: FileTree, images: list[str], other_columns: pa.Table, features: Features) -> Split:
    """Return a split with a row for each of `images`. `features` lists the image column, then `other_columns`."""
    cells = pa.array([_build_image_cell(tree, image) for image in images], IMAGE_TYPE)
    table = pa.table([cells, *other_columns.columns], schema=features.arrow_schema)
    fingerprint = compute_digest(tree.fingerprint, images, features.to_dict(), other_columns.to_pydict())
    dataset = Dataset(table, DatasetInfo(features=features), fingerprint=fingerprint)
    return Split.from_dataset(dataset, fingerprint, tree, images)


def _to_named_datasets(dataset: Dataset | DatasetDict, options: ReadingOptions) -> dict[str, Dataset]:
    """Return the splits without transforms. A single `Dataset` is named `options.split`, or "train"."""
    subsets = {options.split or "train": dataset} if isinstance(dataset, Dataset) else dataset
    if not subsets:
        raise CoresetError("Expected a DatasetDict with at least one split, found an empty one.")
    return {str(name): subset.with_format(None) for name, subset in subsets.items()}


def _build_splits(subsets: dict[str, Dataset], *key: object) -> dict[str, Split]:
    """Return a split for each of `subsets`, whose fingerprint is the digest of `key` and its name."""
    return {name: Split.from_dataset(subset, compute_digest(*key, name)) for name, subset in subsets.items()}


def _load_path(path: Path, options: ReadingOptions) -> LoadedSplits:
    if path.is_file() and get_suffix(path.name) not in path_arguments.DATASET_FILE_SUFFIXES:
        raise CoresetError(
            f"Expected a directory, a zip file or a Parquet file, found {path}. If it is another archive, unpack it. "
            f"If it holds the labels, pass the directory of the images and {quote_arguments('--labels', path)}."
        )
    tree = scan_local_tree(path)
    if "dataset_dict.json" in tree.file_sizes or {"state.json", "dataset_info.json"} <= set(tree.file_sizes):
        options.reject_explicit(DirectoryOptions.model_fields, DIRECTORY_ONLY_MESSAGE)
        try:
            subsets = _to_named_datasets(datasets.load_from_disk(path), options)
        except (OSError, ValueError, KeyError) as error:
            raise CoresetError(f"Cannot load the saved dataset {path}: {summarize_error(error)}") from None
        return LoadedSplits(_build_splits(subsets, tree.fingerprint), trace_local_provenance(path, subsets, tree))
    card = tree.read_bytes("README.md").decode(errors="replace") if "README.md" in tree.file_sizes else ""
    loaded = _load_tree(tree, trace_local_provenance(path, {}, tree), card, options)
    if loaded is None:
        raise CoresetError(
            f"Expected images, Parquet or WebDataset files in {path}, found {format_list([*tree.file_sizes], 3)}. "
            "If they are in an archive, unpack it first."
        )
    return loaded


def _load_from_hub(dataset: hub_tree.HubDataset, options: ReadingOptions, download_directory: Path) -> LoadedSplits:
    provenance = Provenance(kind="hub", location=dataset.id, hub_name=dataset.id, revision=dataset.commit)
    provenance = provenance.model_copy(update=parse_license_and_citation(dataset.card))
    tree = dataset.tree
    loaded = _load_tree(tree, provenance, dataset.card, options)
    shards = [shard for split in loaded.splits.values() for shard in split.shards] if loaded else []
    # A shard in a zip file cannot be downloaded or deleted separately.
    can_stream = bool(shards) and all(isinstance(shard, FileShard) and not shard.tree.zip_members for shard in shards)
    if options.stream and not can_stream:
        raise CoresetError(f"--stream reads Parquet and WebDataset shards, and {dataset.id} has none. Leave it out.")
    if loaded is None:
        options.reject_explicit(DirectoryOptions.model_fields, DIRECTORY_ONLY_MESSAGE)
        subsets = _to_named_datasets(hub_tree.load_with_datasets(dataset, options.dataset_config), options)
        splits = _build_splits(subsets, tree.fingerprint, options.dataset_config)
        return LoadedSplits(splits, provenance.model_copy(update={"config": options.dataset_config}))
    # The exported coreset may be as large as the download.
    disk_bytes = sum(split.download_bytes + split.nbytes for split in loaded.splits.values() if split.download_bytes)
    if can_stream and (options.stream or (options.stream is None and disk_bytes > get_free_bytes(tree.root))):
        tree = dataset.create_streamed_tree(tree.with_reading_version(get_reading_version(options)), download_directory)
        for shard in shards:
            shard.tree = tree
        return replace(loaded, provenance=loaded.provenance.model_copy(update={"is_streamed": True}))
    return loaded


def _load_tree(tree: FileTree, provenance: Provenance, card: str, options: ReadingOptions) -> LoadedSplits | None:
    """Return the splits of the tables or images in `tree`, or None if it has neither."""
    tree = tree.with_reading_version(get_reading_version(options))
    config, provenance = _resolve_config(tree, provenance, card, options.dataset_config)
    if config.split_patterns:  # Label files may be anywhere, but images and shards must match the config.
        tree = tree.filter_files(lambda file: bool(config.match_splits(file)) or not _can_contain_images(file))
    has_zip_files = any(get_suffix(file) == ".zip" for file in tree.file_sizes)
    if has_zip_files and table_files.has_few_images(tree) and not table_files.is_table_dataset(tree):
        tree = tree.expand_zip_files()
    if options.ignore:
        ignored = tree.match_ignore_patterns(options.ignore)
        tree = tree.filter_files(lambda file: file not in ignored)
        note = f"Left out by --ignore: {format_count(len(ignored), 'file')} ({format_list(sorted(ignored), 2)})"
        provenance = provenance.add_notes(note)
    if table_files.is_table_dataset(tree):
        options.reject_explicit(["labels", "label_from_name"], DIRECTORY_ONLY_MESSAGE)
        splits = table_files.read_table_files(tree, config)
        if not splits:
            raise CoresetError(f"No file of {provenance.name} matches the data_files of its config {config.name!r}.")
        return LoadedSplits(splits, provenance)
    has_images = any(map(is_image, tree.file_sizes))
    return _load_images(tree, provenance, config, options) if has_images else None


def _resolve_config(
    tree: FileTree, provenance: Provenance, card: str, config_name: str | None
) -> tuple[DatasetConfig, Provenance]:
    """Return the config called `config_name`, or the default one, and a provenance that records it."""
    config = find_config(provenance.name, card, config_name)
    notes: list[str] = []
    if config is None and provenance.kind == "hub":
        config, notes = table_files.find_converted_config(provenance.name, tree, config_name)
    if config is None and config_name not in (None, "default"):
        raise CoresetError(
            f"{provenance.name} has no configs, so none called {config_name!r}. Leave out --dataset-config."
        )
    recorded_name = config.name if config and config.name != "default" else None
    return config or DatasetConfig(), provenance.add_notes(*notes).model_copy(update={"config": recorded_name})


def _can_contain_images(file: str) -> bool:
    return is_image(file) or get_suffix(file) in path_arguments.DATASET_FILE_SUFFIXES


def _load_images(
    tree: FileTree, provenance: Provenance, config: DatasetConfig, options: ReadingOptions
) -> LoadedSplits:
    # Imported here, so that table datasets do not pay for the import.
    from hf_coreset.data.imagefolder.output_table import IMAGE_COLUMN
    from hf_coreset.data.imagefolder.reader import read_image_folder

    # Reopening accepts an ambiguous directory layout, because the result is then verified against the run.
    is_reopening = isinstance(options, StoredReadingOptions)
    result = read_image_folder(tree, options, _find_declared_splits(tree, config), is_reopening)
    features = Features({IMAGE_COLUMN: Image(), **result.features})
    splits = {
        name: build_image_split(tree, files, result.tables[name], features) for name, files in result.images.items()
    }
    if provenance.kind == "folder":
        provenance = provenance.model_copy(update={"kind": "images"})
    return LoadedSplits(splits, provenance.add_notes(*result.notes), result.label_column, result.missing_labels_message)


def _find_declared_splits(tree: FileTree, config: DatasetConfig) -> dict[str, str]:
    """Return the split of each image whose path, or whose zip file's path, the card assigns to one."""
    images = filter(is_image, tree.file_sizes) if config.split_patterns else ()
    splits = {image: config.match_splits(tree.get_physical_file(image))[0] for image in images}
    return {image: split for image, split in splits.items() if split}


def _build_image_cell(tree: FileTree, image: str) -> dict[str, bytes | str | None]:
    """Return a cell with the path of `image`, or with its bytes if `datasets` could not open that path."""
    url = tree.format_url(image)
    can_open = (url.count("::") == 1 and not set("[*?") & set(image)) if image in tree.zip_members else "::" not in url
    if can_open and escape_surrogates(url) == url:
        return {"bytes": None, "path": url}
    return {"bytes": tree.read_bytes_or_empty(image), "path": escape_surrogates(image)}
