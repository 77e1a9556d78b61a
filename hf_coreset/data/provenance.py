"""`Provenance`: where a dataset came from, including the Hub datasets that it derives from."""

import glob
from pathlib import Path
from typing import Any, Literal, Self

import datasets
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from datasets.naming import camelcase_to_snakecase
from datasets.table import ConcatenationTable, MemoryMappedTable
from huggingface_hub import constants
from pydantic import BaseModel

from hf_coreset import private_api
from hf_coreset.data.columns import list_image_columns
from hf_coreset.data.file_tree import FileTree, get_directory, get_file_name
from hf_coreset.data.hub_tree import get_snapshots_directory
from hf_coreset.formatting import escape_surrogates
from hf_coreset.hub.card_metadata import parse_license_and_citation
from hf_coreset.hub.source_detection import UNKNOWN_SOURCE_URL, detect_hub_sources, parse_cache_directory_name

BUILDER_NAMES = {"generator", "imagefolder", "parquet", "csv", "json", "arrow", "webdataset", "text", "pandas", "sql"}


class Provenance(BaseModel, frozen=True):
    """The source of a dataset. The field names and the values of `kind` are stored in manifests."""

    # "folder" is a local path with tables, and "images" one with image files. A push stores "hub" or "local".
    kind: Literal["hub", "folder", "images", "memory", "local"]
    location: str | None = None
    config: str | None = None
    revision: str | None = None
    license: dict[str, Any] = {}
    citation: str | None = None
    notes: list[str] = []
    hub_name: str | None = None  # The Hub dataset that has exactly these rows.
    derived_from: list[str] = []  # The Hub datasets that the rows were taken from.
    has_unknown_hub_source: bool = False
    is_streamed: bool = False
    split_column: str | None = None  # The column that partitioned the source's only split, if any.

    @property
    def name(self) -> str:
        """A display name that contains no local directory."""
        return self.hub_name or Path(self.location or "dataset").name

    @property
    def hub_sources(self) -> list[str]:
        return [self.hub_name] if self.hub_name else self.derived_from

    @property
    def hub_urls(self) -> list[str]:
        """The URLs from which `trace_memory_provenance` recovers the Hub sources of a dataset that lists them."""
        unknown_urls = [UNKNOWN_SOURCE_URL] if self.has_unknown_hub_source else []
        return [*(f"hf://datasets/{name}" for name in self.hub_sources), *unknown_urls]

    def add_notes(self, *notes: str) -> Self:
        """Return a copy with `notes` appended."""
        return self.model_copy(update={"notes": [*self.notes, *map(escape_surrogates, notes)]})


def trace_local_provenance(path: Path, splits: dict[str, Dataset], tree: FileTree) -> Provenance:
    """Return the provenance of `path`. `splits` is empty, unless `save_to_disk` wrote them with their builder info."""
    # A subdirectory may be a clone or a download, or hold symlinks into one.
    one_file_per_directory = {get_directory(file): file for file in tree.file_sizes}.values()
    paths = [str(path), *(str(tree.root / file) for file in one_file_per_directory)]
    provenance = _trace_hub_sources(list(splits.values()), paths)
    attribution = _read_attribution(path) if (path / "README.md").is_file() else {}
    return provenance.model_copy(update={"kind": "folder", "location": str(path), **attribution})


def trace_memory_provenance(splits: dict[str, Dataset]) -> Provenance:
    """Return the provenance of `splits`. `hub_name` is set only if they are exactly what `load_dataset` returned."""
    provenance = _trace_hub_sources(list(splits.values()), [])
    snapshots = {snapshot for dataset in splits.values() for snapshot in _find_snapshots(dataset)}
    if len(snapshots) != 1:
        return provenance
    snapshot = snapshots.pop()
    fields: dict[str, Any] = {"revision": snapshot.name}
    if all(_is_unmodified(dataset) and str(dataset.split) == name for name, dataset in splits.items()):
        config = next(iter(splits.values())).info.config_name
        hub_name = parse_cache_directory_name(snapshot.parent.parent.name)
        fields |= {"hub_name": hub_name, "derived_from": [], "config": None if config == "default" else config}
    return provenance.model_copy(update=fields)


def find_arrow_files(dataset: Dataset) -> list[Path] | None:
    """Return the Arrow files whose content equals the table of `dataset`, or None if there are no such files."""
    table = dataset.data
    block_rows = table.blocks if isinstance(table, ConcatenationTable) else [[table]]
    paths = []
    for block, *joined_blocks in block_rows:
        if joined_blocks or not isinstance(block, MemoryMappedTable) or not Path(block.path).exists():
            return None
        paths.append(Path(block.path).absolute())
        stored = MemoryMappedTable.from_file(str(paths[-1]))  # `select` and `cast` change a table but not its files.
        if len(stored) != len(block) or datasets.Features.from_arrow_schema(stored.schema) != dataset.features:
            return None
    return paths


def _is_unmodified(dataset: Dataset) -> bool:
    """Return whether `dataset` is a complete split, in the order in which `load_dataset` returned it."""
    files = find_arrow_files(dataset)
    info = (dataset.info.splits or {}).get(str(dataset.split))
    if not files or not info or private_api.get_row_indices(dataset) is not None or len(dataset) != info.num_examples:
        return False
    # The cache layout is {config}/{version}/{commit}/. Arguments such as `data_files=` add a suffix to the config.
    config = dataset.info.config_name
    return all(path.parents[2].name == config and not path.name.startswith("cache-") for path in files)


def _trace_hub_sources(splits: list[Dataset], paths: list[str]) -> Provenance:
    """Detect Hub sources from `paths`, and from the cache files, image paths and builder names of `splits`."""
    snapshots = [snapshot for dataset in splits for snapshot in _find_snapshots(dataset)]
    sources = detect_hub_sources([*paths, *(path for dataset in splits for path in _list_referenced_paths(dataset))])
    names = sources.names | {parse_cache_directory_name(snapshot.parent.parent.name) for snapshot in snapshots}
    has_unknown_source = sources.has_unknown_source
    dataset_names = {dataset.info.dataset_name for dataset in splits if not _find_snapshots(dataset)}
    for dataset_name in dataset_names - {None, *BUILDER_NAMES}:
        cached = (parse_cache_directory_name(path.name) for path in Path(constants.HF_HUB_CACHE).glob("datasets--*"))
        matches = [name for name in cached if camelcase_to_snakecase(get_file_name(name)) == dataset_name]
        names.update(matches)
        # Only a local directory is cached under its bare name.
        has_unknown_source |= not matches and not Path(datasets.config.HF_DATASETS_CACHE, dataset_name).is_dir()
    provenance = Provenance(kind="memory", derived_from=sorted(names), has_unknown_hub_source=has_unknown_source)
    if len(names) != 1:
        return provenance
    snapshots = snapshots or [card.parent for card in get_snapshots_directory(min(names)).glob("*/README.md")]
    return provenance.model_copy(update=_read_attribution(snapshots[0])) if snapshots else provenance


def _list_referenced_paths(dataset: Dataset) -> list[str]:
    """Return the source files and Arrow files of `dataset`, and one image path for each directory of images."""
    paths = [*(dataset.info.download_checksums or ()), *(file["filename"] for file in dataset.cache_files)]
    row_indices = private_api.get_row_indices(dataset)
    for name in list_image_columns(dataset.features):
        image_paths = pc.struct_field(dataset.data.column(name), "path")
        image_paths = (image_paths if row_indices is None else image_paths.take(row_indices)).drop_null()
        directories = pc.replace_substring_regex(image_paths, r"[^/\\]*$", "")
        groups = pa.table({"directory": directories, "path": image_paths}).group_by("directory")
        paths += groups.aggregate([("path", "min")])["path_min"].to_pylist()
    return paths


def _find_snapshots(dataset: Dataset) -> list[Path]:
    """Return the Hub cache snapshots behind `dataset`. `load_dataset` names its cache directory after the commit."""
    commits = dict.fromkeys(Path(file["filename"]).parent.name for file in dataset.cache_files)
    hub_cache = Path(constants.HF_HUB_CACHE)
    return [path for commit in commits for path in hub_cache.glob(f"datasets--*/snapshots/{glob.escape(commit)}")]


def _read_attribution(directory: Path) -> dict[str, Any]:
    """Return the `license` and `citation` fields from the card in `directory`."""
    card = directory / "README.md"
    return parse_license_and_citation(card.read_text(encoding="utf-8", errors="replace") if card.exists() else "")
