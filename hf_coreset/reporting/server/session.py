"""The run behind a review page: saving marks to it, and following changes that other commands make."""

from dataclasses import dataclass
from functools import cached_property

from hf_coreset.errors import CoresetError
from hf_coreset.reporting.page import PageRenderer
from hf_coreset.reporting.page_data import PageData
from hf_coreset.reporting.server.deferred_exports import DeferredExports
from hf_coreset.reporting.similar_rows import SimilarRowFinder
from hf_coreset.runs.decisions import Decisions, has_same_decisions, merge_decisions
from hf_coreset.runs.file_lists import write_file_lists
from hf_coreset.runs.layout import COMPARISON_FILE, DEFAULT_CORESET_NAME, MANIFEST_FILE, SCORES_FILE
from hf_coreset.runs.previews import load_previews
from hf_coreset.runs.state import RunState
from hf_coreset.runs.store import RunStore
from hf_coreset.selection.coresets import record_coreset, select_recorded_coresets
from hf_coreset.selection.selector import Selection
from hf_coreset.storage import compute_files_fingerprint


@dataclass(frozen=True)
class Snapshot:
    """One state of the run. Requests read it from any thread, while the next one is being saved."""

    revision: int
    data: PageData
    renderer: PageRenderer

    @cached_property
    def statistics(self) -> str:
        return self.renderer.render_statistics()


class ReviewSession:
    """The coreset `name` of `run`. Call the methods that write or reload from one thread only."""

    def __init__(self, run: RunState, name: str | None) -> None:
        self.name = name
        self.store = RunStore.from_state(run)
        self.exports = DeferredExports(self.store)
        self.source_digest = run.manifest.source.digest
        self.revision = 0
        self.fingerprint = ""  # Of the files that `snapshot` was read from or written to.
        self.requested_coresets = run.manifest.coresets  # As another command last saved them.
        self._reload_run()
        # Report a moved or changed dataset now, and fill the caches that the first screen reads.
        self.snapshot.data.build_record(0)
        load_previews(run, run.split, [0], side=1)

    @cached_property
    def similar_row_finder(self) -> SimilarRowFinder:
        return SimilarRowFinder(self.snapshot.data.run)

    def reload_if_changed(self) -> None:
        if self._compute_fingerprint() != self.fingerprint:
            self._reload_run()

    def save_decisions(self, decisions: Decisions) -> None:
        """Merge `decisions` into the run as it is on disk, and select each coreset again, in one transaction."""
        with self.store.lock_directory():
            self.reload_if_changed()
            stored_run = self.snapshot.data.run
            run = merge_decisions(stored_run, decisions)
            if has_same_decisions(run, stored_run):
                return
            # Decisions can force a coreset to another size. Starting from the requested size lets an undo restore it.
            requested_run = run.replace_manifest_fields(coresets=self.requested_coresets)
            selections = select_recorded_coresets(requested_run, list(run.manifest.coresets))
            for name, selection in selections.items():
                run = record_coreset(run, name, selection)
            self.exports.defer_exports(run)
            self.store.save_state(run)
            for name, selection in selections.items():
                write_file_lists(run, name, selection.mask)
            fingerprint = self._compute_fingerprint()
        self._publish_snapshot(run, fingerprint, selections.get(self.name or DEFAULT_CORESET_NAME))

    def _reload_run(self) -> None:
        fingerprint = self._compute_fingerprint()  # Before reading, so that a concurrent write causes another reload.
        run = self.store.load_state()
        if run.manifest.source.digest != self.source_digest:
            raise CoresetError(f"{run.directory} now holds a run of another dataset. Start `hf-coreset review` again.")
        self.requested_coresets = run.manifest.coresets
        self._publish_snapshot(run, fingerprint, None)

    def _publish_snapshot(self, run: RunState, fingerprint: str, selection: Selection | None) -> None:
        data = PageData(run, self.name, selection)
        self.revision += 1
        self.snapshot = Snapshot(self.revision, data, PageRenderer(data, is_shared=False))
        self.fingerprint = fingerprint

    def _compute_fingerprint(self) -> str:
        paths = [self.store.directory / name for name in (MANIFEST_FILE, SCORES_FILE, COMPARISON_FILE)]
        return compute_files_fingerprint(path for path in paths if path.exists())
