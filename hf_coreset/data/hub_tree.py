"""A Hub dataset as a `FileTree` at one commit. Only its card is downloaded before its files are read."""

import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub
from datasets.naming import camelcase_to_snakecase
from filelock import FileLock
from fsspec.spec import AbstractBufferedFile
from huggingface_hub import HfApi, RepoFile, cached_assets_path, constants, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.errors import CachedRepoTreeNotFoundError, RemoteEntryNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status
from tqdm import tqdm

from hf_coreset.console import create_progress_bar, logger
from hf_coreset.data.file_tree import FileTree, find_hidden_images, get_suffix, is_visible, scan_local_tree
from hf_coreset.data.table_files import TABLE_SUFFIXES
from hf_coreset.errors import CoresetError, warn
from hf_coreset.hub.card_metadata import DatasetConfig, find_config, strip_configs
from hf_coreset.hub.errors import call_with_retries, is_transient_error, wrap_load_errors
from hf_coreset.storage import LockedDirectory, compute_digest, link_or_copy, read_json, write_json

CONVERTED_REVISION = "refs/convert/parquet"
DOWNLOAD_THREADS = 8
READ_AHEAD_BYTES = 2**16
STREAM_DIRECTORY_PREFIX = "shards-"
CARD_FILE = "README.md"
NON_DATA_FILES = (CARD_FILE, "dataset_infos.json")
STANDARD_SHARD_PATH = re.compile(r"[^/]+/\w+-\d{5}-of-\d{5}[^/]*\.parquet")  # How `push_to_hub` names its shards.


@dataclass(frozen=True)
class HubDataset:
    """The file listing and card of one commit. The field names are the JSON keys of the cached listing."""

    id: str  # The canonical id: `cifar10` and the old name of a renamed repository only redirect to it.
    commit: str
    sizes: dict[str, int]  # In bytes, by path.
    card: str

    @property
    def tree(self) -> FileTree:
        """A tree whose files are downloaded into the standard Hub cache."""
        file_sizes = {file: size for file, size in sorted(self.sizes.items()) if is_visible(file)}
        root = get_snapshots_directory(self.id) / self.commit
        tree = FileTree(root, file_sizes, compute_digest(self.id, self.commit), self._download_files, self._open_remote)
        return replace(tree, hidden_images=find_hidden_images(self.sizes))

    def create_streamed_tree(self, tree: FileTree, download_directory: Path) -> FileTree:
        """Return a copy of `tree` that downloads into a temporary subdirectory of `download_directory`."""
        LockedDirectory.remove_abandoned(download_directory, STREAM_DIRECTORY_PREFIX)
        directory = LockedDirectory(download_directory, STREAM_DIRECTORY_PREFIX)

        def download_files(files: Sequence[str]) -> None:  # This closure keeps `directory` alive as long as the tree.
            for file in files:
                if tree.is_local(file):
                    (directory.path / file).parent.mkdir(parents=True, exist_ok=True)
                    link_or_copy((tree.root / file).resolve(), directory.path / file)
                else:
                    self._download_files([file], directory.path)

        return replace(tree, root=directory.path, download=download_files, is_streamed=True)

    def _open_remote(self, file: str) -> Any:
        """Open `file` for reading byte ranges, without downloading all of it."""
        cached_path = get_snapshots_directory(self.id) / self.commit / file
        return cached_path.open("rb") if cached_path.exists() else _RemoteFile(self, file)

    def _download_files(self, files: Sequence[str], directory: Path | None = None) -> None:
        has_total_bar = len(files) > 1
        download = partial(hf_hub_download, self.id, repo_type="dataset", revision=self.commit, local_dir=directory)
        bar_class: Any = partial(tqdm, disable=True) if has_total_bar or directory else None
        with wrap_load_errors("dataset", self.id), ThreadPoolExecutor(DOWNLOAD_THREADS) as pool:
            paths = pool.map(call_with_retries, [partial(download, file, tqdm_class=bar_class) for file in files])
            list(create_progress_bar("Downloading", paths, total=len(files), unit="file") if has_total_bar else paths)


class _RemoteFile(AbstractBufferedFile):
    """A seekable file that is read with HTTP range requests."""

    def __init__(self, dataset: HubDataset, file: str) -> None:
        # A tar file is read in many small steps, so it is buffered. Parquet requests exactly the ranges that it needs.
        block_size = READ_AHEAD_BYTES if get_suffix(file) == ".tar" else 0
        url = hf_hub_url(dataset.id, file, repo_type="dataset", revision=dataset.commit)
        super().__init__(None, url, block_size=block_size, size=dataset.sizes[file])
        self.dataset_id = dataset.id

    def _fetch_range(self, start: int, end: int) -> bytes:
        with wrap_load_errors("dataset", self.dataset_id):
            return call_with_retries(lambda: self._request_range(start, end))

    def _request_range(self, start: int, end: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}
        response = get_session().get(self.path, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        hf_raise_for_status(response)
        return response.content if response.status_code == 206 else response.content[start:end]


def open_hub_dataset(name: str, revision: str | None, config: str | None = None) -> HubDataset:
    """Return the dataset `name` at `revision`.

    After a transient Hub error, this falls back to a cached copy of that revision, and never of another.
    """
    dataset = _read_cached_listing(name, revision)
    if dataset and dataset.commit == revision:
        return dataset
    fetch_listing = partial(_fetch_listing, name, revision)
    with wrap_load_errors("dataset", name):
        if current_dataset := _call_unless_unavailable(fetch_listing):
            return current_dataset
        dataset, may_omit_files = (dataset, False) if dataset else _find_cached_snapshot(name, revision, config)
        if dataset is None:
            return call_with_retries(fetch_listing)
        if may_omit_files:
            if current_dataset := _call_unless_unavailable(lambda: call_with_retries(fetch_listing)):
                return current_dataset
            warn(f"Cannot list the files of {name}. Using the cache of `load_dataset`, which may have skipped some.")
    logger.info(f"The Hub is unavailable, so {dataset.id} is read from the cache, at commit {dataset.commit[:7]}.")
    return dataset


def list_repository_files(name: str, commit: str) -> dict[str, int]:
    """Return the size of each file in the dataset repository `name`, by path."""
    entries = HfApi().list_repo_tree(name, repo_type="dataset", recursive=True, revision=commit)
    return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}


def read_repository_file(name: str, file: str, revision: str | None) -> str | None:
    """Return the text of `file` in the dataset repository `name`, or None if it does not exist."""
    try:
        path = hf_hub_download(name, file, repo_type="dataset", revision=revision)
    except RemoteEntryNotFoundError:
        return None
    return Path(path).read_bytes().decode(errors="replace")


def get_snapshots_directory(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}", "snapshots")


def load_with_datasets(dataset: HubDataset, config: str | None) -> datasets.DatasetDict:
    """Load a dataset with `datasets.load_dataset`, for the formats that this package does not read itself."""
    if f"{dataset.id.rpartition('/')[2]}.py" in dataset.sizes:
        raise CoresetError(
            f"{dataset.id} needs a loading script, which `datasets` no longer runs. "
            f"Try its Parquet copy with --revision {CONVERTED_REVISION}."
        )
    _disable_viewer_on_mirrors()
    with wrap_load_errors("dataset", dataset.id):
        splits = call_with_retries(lambda: datasets.load_dataset(dataset.id, config, revision=dataset.commit))
    # Offline, `datasets` returns its newest cached copy, whose directory is named after the commit.
    commits = {Path(file["filename"]).parent.name for split in splits.values() for file in split.cache_files}
    if commits - {dataset.commit}:
        raise CoresetError(
            f"Expected commit {dataset.commit[:7]} of {dataset.id}, but the Hub cannot be reached and `datasets` "
            f"offers its copy of {min(commits)[:7]}. Check the connection and that HF_HUB_OFFLINE is unset."
        )
    return splits


def resolve_data_files(name: str, config: str | None, commit: str, split: str) -> list[str]:
    """Return the files that `load_dataset` reads for `split`, in its order, or [] if it cannot load that split."""
    _disable_viewer_on_mirrors()
    try:
        builder = call_with_retries(lambda: datasets.load_dataset_builder(name, config, revision=commit))
        return list(builder.config.data_files[split])
    except Exception:  # The exception type depends on the file format, and on offline mode.
        return []


def _disable_viewer_on_mirrors() -> None:
    """Keep `datasets` from sending a mirror's token to the public dataset viewer."""
    if constants.ENDPOINT != "https://huggingface.co":
        datasets.config.USE_PARQUET_EXPORT = False


def _call_unless_unavailable(fetch_listing: Callable[[], HubDataset]) -> HubDataset | None:
    """Return the result of `fetch_listing`, or None after a transient Hub error."""
    try:
        return fetch_listing()
    except Exception as error:
        if not is_transient_error(error):
            raise
    return None


def _fetch_listing(name: str, revision: str | None) -> HubDataset:
    """Resolve `revision` on the Hub, and cache its listing under every name and revision that denotes it."""
    info = HfApi().dataset_info(name, revision=revision)
    commit = str(info.sha)
    dataset = _read_cached_listing(info.id, commit)
    if dataset is None:
        file_sizes = list_repository_files(info.id, commit)
        if revision == CONVERTED_REVISION:  # That branch has no card, and the main card lists other data files.
            card = strip_configs(read_repository_file(info.id, CARD_FILE, None) or "")
        else:
            card = read_repository_file(info.id, CARD_FILE, commit) or ""
        dataset = HubDataset(info.id, commit, file_sizes, card)
    for alias in {(name, revision), (info.id, revision), (info.id, commit)}:
        if _read_cached_listing(*alias) != dataset:
            with FileLock(_get_listing_path(*alias).with_suffix(".lock")):
                write_json(_get_listing_path(*alias), vars(dataset))
    return dataset


def _get_listing_path(name: str, revision: str | None) -> Path:
    key = compute_digest(constants.ENDPOINT, name, revision or "main")
    return cached_assets_path("hf_coreset", "listings") / f"{key}.json"


def _read_cached_listing(name: str, revision: str | None) -> HubDataset | None:
    try:
        return HubDataset(**read_json(_get_listing_path(name, revision)))
    except (OSError, ValueError, TypeError):
        return None


def _find_cached_snapshot(name: str, revision: str | None, config_name: str | None) -> tuple[HubDataset | None, bool]:
    """Return the snapshot of `revision` that another library cached, and whether its file list may be incomplete.

    A snapshot contains only the files that were downloaded, so it is None unless something records which files it
    should have. The record of `load_dataset` skips files that match none of its split patterns.
    """
    reference = get_snapshots_directory(name).parent / "refs" / (revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else revision or "main"
    directory = get_snapshots_directory(name) / commit
    if not directory.is_dir():
        return None, False
    cached_sizes = scan_local_tree(directory).file_sizes
    has_card = CARD_FILE in cached_sizes
    card = (directory / CARD_FILE).read_bytes().decode(errors="replace") if has_card else ""

    with suppress(CachedRepoTreeNotFoundError):  # `snapshot_download` stores the repository's full listing.
        entries = huggingface_hub.get_cached_repo_tree(name, repo_type="dataset", revision=commit)
        sizes = {entry.path: entry.size for entry in entries}
        return HubDataset(name, commit, sizes, card) if has_card or CARD_FILE not in sizes else None, False

    config = find_config(name, card, config_name) or DatasetConfig("default")
    data_files = [file for file in cached_sizes if file not in NON_DATA_FILES and config.match_splits(file)]
    data_bytes = sum(cached_sizes[file] for file in data_files)
    dataset_infos = _read_dataset_infos(name, str(config.name), commit)
    dataset_info = next((info for info in dataset_infos if info.get("download_size") == data_bytes), None)
    # If only files such as `test_1.png` name a split, `load_dataset` skips all the others, which are the training rows.
    if dataset_info is None or not (config.split_patterns or "train" in dataset_info["splits"]):
        return None, False
    has_declared_shards = bool(config.split_patterns) and all(file.endswith(TABLE_SUFFIXES) for file in data_files)
    has_standard_shards = all(map(STANDARD_SHARD_PATH.fullmatch, data_files))
    return HubDataset(name, commit, cached_sizes, card), not (has_declared_shards or has_standard_shards)


def _read_dataset_infos(name: str, config_name: str, commit: str) -> list[dict[str, Any]]:
    """Return the `dataset_info.json` of each finished `load_dataset` of the complete config."""
    owner, _, base_name = name.rpartition("/")
    directory_name = "___".join(filter(None, [owner, camelcase_to_snakecase(base_name)]))
    # A partial load, as with `data_files=`, is cached under the config name plus a suffix.
    config_directory = Path(datasets.config.HF_DATASETS_CACHE, directory_name, config_name)
    return [read_json(path) for path in config_directory.glob(f"*/{commit}/dataset_info.json")]
