"""Remove a coreset's Parquet export when a mark outdates it, and write it again later.

An export copies every kept image, which is too slow for each mark. Removing it first means that no program can train on
outdated files, even if the server is killed.
"""

from dataclasses import dataclass

from hf_coreset.console import logger
from hf_coreset.runs.exports import (
    estimate_export_bytes,
    export_coreset,
    get_exported_splits,
    has_export,
    remove_export,
)
from hf_coreset.runs.layout import INTERNAL_DIRECTORY, add_coreset_suffix
from hf_coreset.runs.soft_labels import save_soft_labels
from hf_coreset.runs.state import RunState
from hf_coreset.runs.store import RunStore

DEFERRED_EXPORTS_FILE = f"{INTERNAL_DIRECTORY}/deferred-exports.json"  # The splits to export, by coreset name.
MAX_AUTOMATIC_BYTES = 200_000_000  # Larger exports would delay the next mark, so they wait for a request or the exit.


@dataclass(frozen=True)
class DeferredExports:
    store: RunStore

    def list_exports(self, run: RunState) -> dict[str, list[str]]:
        """Return the splits of each coreset whose export was removed, and that no other command has exported since."""
        exports = self.store.read_json(DEFERRED_EXPORTS_FILE) or {}
        return {name: splits for name, splits in exports.items() if not has_export(run, name)}

    def defer_exports(self, run: RunState) -> None:
        """Remove all exports of `run`, within a transaction."""
        exports = {name: splits for name in run.manifest.coresets if (splits := get_exported_splits(run, name))}
        if exports:
            self.store.update_json(DEFERRED_EXPORTS_FILE, lambda deferred: (deferred or {}) | exports)
        for name in exports:
            remove_export(run, name)

    def is_quick(self, run: RunState) -> bool:
        """Return whether the deferred exports need no download and only a few seconds."""
        byte_count = 0
        for name, splits in self.list_exports(run).items():
            if (mask := run.get_coreset_mask(name)) is not None:
                byte_count += estimate_export_bytes(run, mask, splits)
        has_remote_split = any(split.download_bytes for split in run.dataset.source.splits.values())
        return byte_count <= MAX_AUTOMATIC_BYTES and not has_remote_split

    def write_exports(self) -> None:
        with self.store.lock_directory():
            run = self.store.load_state()
            for name, splits in self.list_exports(run).items():
                if (mask := run.get_coreset_mask(name)) is not None:
                    save_soft_labels(run)
                    export_coreset(run, name, mask, splits)
                    logger.info(f"Updated {run.directory / add_coreset_suffix('coreset', name)}.")
            self.store.update_json(DEFERRED_EXPORTS_FILE, lambda _: {})
