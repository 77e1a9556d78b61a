"""Load and update a run directory, safely against crashes, concurrent commands and distributed processes."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout

from hf_coreset.console import logger
from hf_coreset.data.cache import Cache
from hf_coreset.data.source import DatasetSource
from hf_coreset.distributed import run_on_main_process
from hf_coreset.errors import CoresetError, warn
from hf_coreset.formatting import escape_surrogates, format_command
from hf_coreset.runs.artifact_registry import ArtifactRegistry
from hf_coreset.runs.layout import INTERNAL_DIRECTORY, MANIFEST_FILE, SCORES_FILE
from hf_coreset.runs.manifest import FORMAT_VERSION, Manifest
from hf_coreset.runs.migrations import version_1
from hf_coreset.runs.saved_source import has_unchanged_files, load_saved_source
from hf_coreset.runs.score_table import ScoreTable
from hf_coreset.runs.source_metadata import reopen_source
from hf_coreset.runs.split_artifacts import SplitArtifacts, read_table, write_table
from hf_coreset.runs.state import RunDataset, RunState
from hf_coreset.storage import read_json, replace_atomically, wrap_read_errors, write_json

BACKUP_FILE = f"{INTERNAL_DIRECTORY}/{SCORES_FILE}"
MOVED_ADVICE = "If it has moved, pass --source with its new location."


@dataclass(eq=False)
class RunStore:
    """The only writer of a run directory.

    Attributes:
        directory: The run directory.
        moved_to: The dataset's current location, if it has moved since scoring.
        source: The dataset, if it is already open.
        collective: Whether all processes of a distributed job call the same methods. Only the main process then
            touches the directory, which the others may not see, and they receive its results.
    """

    directory: Path
    moved_to: str | None = None
    source: DatasetSource | None = None
    collective: bool = False
    _dataset: RunDataset | None = None
    _saved_state: RunState | None = None  # The last state that was loaded or saved.

    @classmethod
    def from_state(cls, run: RunState, *, collective: bool = False) -> Self:
        return cls(run.directory, collective=collective, _dataset=run.dataset)

    @property
    def artifacts(self) -> SplitArtifacts:
        return SplitArtifacts(self.directory)

    def execute[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` in the process that owns the directory, and return its result in every process."""
        return run_on_main_process(function) if self.collective else function()

    # Reading

    def load_manifest(self) -> Manifest:
        return self.execute(self._read_manifest)

    def load_state(self) -> RunState:
        manifest = self.load_manifest()
        if not manifest.is_finished:
            raise CoresetError(f"Scoring in {self.directory} has not finished. Run the same command again to continue.")
        self._saved_state = self.build_state(manifest, self.load_table(manifest))
        return self._saved_state

    def load_table(self, manifest: Manifest) -> ScoreTable:
        """Return the score table, or its backup if it is missing or corrupt."""
        table = self.execute(self._read_table)
        if len(table) != manifest.source.rows or not np.array_equal(table["row"], np.arange(len(table))):
            path = self.directory / SCORES_FILE
            raise CoresetError(f"Rows of {path} were removed or sorted. Move it elsewhere, and it will be restored.")
        return ScoreTable(table, manifest.source.classes)

    def build_state(self, manifest: Manifest, table: ScoreTable) -> RunState:
        return RunState(manifest, table, self._get_dataset(manifest))

    def read_json(self, name: str, advice: str = "Delete it.") -> Any:
        """Return the content of the JSON file `name`, or None if it does not exist."""

        def read_file() -> Any:
            path = self.directory / name
            with wrap_read_errors(path, advice):
                return read_json(path) if path.exists() else None

        return self.execute(read_file)

    # Locking

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Exclude other commands' writes, migrate an earlier format and restore a corrupt score table. Reentrant."""
        with FileLock(self.directory.absolute() / ".lock", is_singleton=True) as file_lock:
            if file_lock.lock_counter == 1 and (self.directory / MANIFEST_FILE).exists():
                self._repair_directory()
            yield

    @contextmanager
    def lock_scoring(self) -> Iterator[None]:
        """Exclude a second `score` or `audit`, which fails at once because waiting could take hours."""

        def acquire_lock() -> None:
            try:
                stack.enter_context(FileLock(self.directory / ".scoring-lock", timeout=0))
            except Timeout:
                message = f"Another process is scoring in {self.directory}. Wait, or pass another --output-dir."
                raise CoresetError(message) from None

        with ExitStack() as stack:
            self.execute(acquire_lock)
            yield

    # Writing

    def run_transaction[Result](self, function: Callable[[], Result]) -> Result:
        """`execute` `function` under the lock."""
        return self.execute(self.lock_directory()(function))  # A context manager is also a decorator.

    def update_state(self, change: Callable[[RunState], RunState]) -> RunState:
        """Save `change(state)` of the current state in one transaction, and return the new state."""

        def save_changed_state() -> tuple[Manifest, ScoreTable]:
            run = change(self.load_state())
            if run is not self._saved_state:
                self.save_state(run)
            return run.manifest, run.table

        return self.build_state(*self.run_transaction(save_changed_state))

    def update_manifest(self, change: Callable[[Manifest], Manifest]) -> None:
        """Like `update_state`, for a run that may have no score table yet."""
        self.run_transaction(lambda: self.save_manifest(change(self._read_manifest())))

    def save_state(self, run: RunState) -> None:
        """Write `run`, within a transaction. The manifest is last, so it never names a column that the table lacks."""
        write_table(self.directory / SCORES_FILE, run.table.arrow)
        self._back_up_table()
        self.save_manifest(run.manifest)
        self._saved_state = run

    def save_manifest(self, manifest: Manifest) -> None:
        """Write `manifest`, within a transaction."""
        write_json(self.directory / MANIFEST_FILE, manifest.model_dump(mode="json"))

    def write_artifact(self, name: str, content: bytes) -> Path:
        """Write a file for the user and return its path, which differs from `name` if the user edited that file."""
        return self.run_transaction(lambda: ArtifactRegistry.from_directory(self.directory).write_file(name, content))

    def update_json(self, name: str, change: Callable[[Any], Any]) -> Any:
        """Replace the JSON file `name` with `change(content)`, and return that. A corrupt file counts as missing."""

        def rewrite_file() -> Any:
            with FileLock(self.directory / f".{Path(name).stem}.lock"):  # The run's lock can be held for hours.
                try:
                    content = self.read_json(name)
                except CoresetError:
                    logger.info(f"{self.directory / name} is corrupt, so it is rebuilt.")
                    content = None
                content = change(content)
                write_json(self.directory / name, content)
            return content

        return self.execute(rewrite_file)

    @contextmanager
    def create_temporary_directory(self) -> Iterator[Path]:
        with TemporaryDirectory(prefix=".new-", dir=self.directory) as directory:
            yield Path(directory)

    def _get_dataset(self, manifest: Manifest) -> RunDataset:
        def open_source(dataset: RunDataset) -> DatasetSource:
            return self.source or _find_source(dataset, manifest)

        self._dataset = self._dataset or RunDataset(self.directory, manifest.source.origin, self.moved_to, open_source)
        return self._dataset

    def _read_manifest(self) -> Manifest:
        path = self.directory / MANIFEST_FILE
        if not path.is_file():
            raise CoresetError(
                f"Expected a run directory at {escape_surrogates(str(self.directory))}, found no {MANIFEST_FILE}. "
                "Create one with `hf-coreset score`."
            )
        with wrap_read_errors(path, "Restore it, or score again."):
            content = read_json(path)
            if content["format_version"] > FORMAT_VERSION:
                raise CoresetError(
                    f"{self.directory} has format version {content['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade hf_coreset."
                )
            if content["format_version"] == 1:
                content = version_1.upgrade_manifest(content, self.directory)
            return Manifest.model_validate(content)

    def _read_table(self, *, restore: bool = False) -> pa.Table:
        """Fall back to the backup, and with `restore` write that in place of the missing or corrupt file."""
        path = self.directory / SCORES_FILE
        try:
            with wrap_read_errors(path, "Restore it, or run the same `hf-coreset score` again to rebuild it."):
                return read_table(path)
        except CoresetError:
            with suppress(OSError, pa.ArrowException):
                table = read_table(self.directory / BACKUP_FILE)
                if restore:
                    write_table(path, table)
                    logger.info(f"{path} was missing or corrupt, and has been restored.")
                return table
            raise

    def _back_up_table(self) -> None:
        with replace_atomically(self.directory / BACKUP_FILE) as temporary_path:
            shutil.copyfile(self.directory / SCORES_FILE, temporary_path)  # A hard link would share any corruption.

    def _repair_directory(self) -> None:
        manifest = self._read_manifest()
        if manifest.is_finished:
            with suppress(CoresetError):  # `load_table` reports that the backup is unreadable too.
                self._read_table(restore=True)
        if manifest.format_version == 1:
            table = self.load_table(manifest) if manifest.is_finished else None
            manifest = version_1.migrate_directory(manifest, table, self._get_dataset(manifest))
            if table:
                self._back_up_table()
        if manifest.format_version < FORMAT_VERSION:
            self.save_manifest(manifest.replace_fields(format_version=FORMAT_VERSION))


def parse_run_argument(run: str | Path) -> Path:
    if not isinstance(run, str | Path):
        raise CoresetError(
            f"Expected the path of a run directory, found a {type(run).__name__}. Pass the output_dir of `score` or "
            "`prune`, which is runs/NAME by default, or the directory that `callback.save` wrote."
        )
    return Path(run).expanduser()


def load_run_state(run: str | Path, moved_to: str | Path | None = None) -> RunState:
    return RunStore(parse_run_argument(run), str(moved_to) if moved_to else None).load_state()


def _find_source(dataset: RunDataset, manifest: Manifest) -> DatasetSource:
    """Reopen `dataset` at its current location. Raise `CoresetError` if it is missing or has changed."""
    if dataset.is_missing:
        raise CoresetError(f"The dataset is no longer at {dataset.location}. {MOVED_ADVICE}")
    cache = Cache.from_options(manifest.options)
    load_index = dataset.artifacts.load_index
    is_saved_in_run = dataset.provenance.kind == "memory" and not dataset.moved_to
    argument = "DATASET" if is_saved_in_run else dataset.location
    command = format_command("prune", argument, "--extend", dataset.run_directory)
    advice = f"To carry this run's work over to the dataset as it is now, run `{command}`."
    if is_saved_in_run:
        splits = load_saved_source(Path(dataset.location), MOVED_ADVICE)
        is_unchanged = has_unchanged_files(Path(dataset.location), splits)
        return reopen_source(manifest.source, splits, advice, cache, True, load_index, is_unchanged)
    try:
        return reopen_source(manifest.source, dataset.location, f"{advice} {MOVED_ADVICE}", cache, True, load_index)
    except CoresetError:
        source = version_1.find_misread_source(manifest, dataset, cache)
        if source is None:
            raise
        warn(f"{version_1.MISREAD_NOTE} {advice}")
        return source
