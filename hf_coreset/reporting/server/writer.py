"""The one thread that changes a session: it saves queued marks, follows the run, and writes quick exports when idle."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

from hf_coreset.errors import CoresetError, summarize_error
from hf_coreset.reporting.server.messages import Message, build_decisions
from hf_coreset.reporting.server.session import ReviewSession
from hf_coreset.runs.layout import add_coreset_suffix
from hf_coreset.storage import wrap_disk_full_errors

POLL_SECONDS = 0.3
EXPORT_DELAY_SECONDS = 2  # After the last mark.
type Request = tuple[Message, Future[None]]


class SessionWriter:
    """Calls `on_status` from its thread whenever `status` changes."""

    def __init__(self, session: ReviewSession, on_status: Callable[[], object]) -> None:
        self.session = session
        self.on_status = on_status
        self.status: dict[str, Any] = {}
        self._queue: SimpleQueue[Request | None] = SimpleQueue()  # None stops the thread.
        self._export_time: float | None = time.monotonic()  # A killed server may have left deferred exports.
        self._thread = Thread(target=self._process_queue, daemon=True)
        self._publish_status()
        self._thread.start()

    def submit_message(self, message: Message) -> Future[None]:
        """Return a future that completes once the marks of `message` are on disk."""
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()  # A page that closes must not cancel its marks.
        self._queue.put((message, future))
        return future

    def stop_thread(self) -> None:
        """Save the queued marks, and stop the thread."""
        self._queue.put(None)
        self._thread.join()

    def _process_queue(self) -> None:
        while True:
            items = []
            with suppress(Empty):  # Marks that arrived during the last transaction share the next one.
                items.append(self._queue.get(timeout=POLL_SECONDS))
                while True:
                    items.append(self._queue.get_nowait())
            if requests := [item for item in items if item]:
                self._save_requests(requests)
                self._export_time = time.monotonic() + EXPORT_DELAY_SECONDS
            if None in items:
                return
            self._synchronize_run()

    def _save_requests(self, requests: list[Request]) -> None:
        marks = [mark for message, _ in requests for mark in message.marks]
        try:
            with wrap_disk_full_errors():
                self.session.save_decisions(build_decisions(marks, self.session.snapshot.data.run))
                if any(message.export for message, _ in requests):
                    self._write_exports()
        except Exception as error:  # The page must learn of any failure, and later marks must still be saved.
            if len(requests) == 1:
                requests[0][1].set_exception(error)
            else:  # Reject only the requests that fail.
                for request in requests:
                    self._save_requests([request])
        else:
            for _, future in requests:
                future.set_result(None)

    def _synchronize_run(self) -> None:
        try:
            self.session.reload_if_changed()
            if self._export_time is not None and time.monotonic() >= self._export_time and self._queue.empty():
                self._export_time = None
                run = self.session.snapshot.data.run
                if self.session.exports.list_exports(run) and self.session.exports.is_quick(run):
                    self._write_exports()
        except Exception as error:  # Another command may be replacing the run's files. The next poll tries again.
            self._publish_status(error=summarize_error(error))
        else:
            self._publish_status()

    def _write_exports(self) -> None:
        self._publish_status(is_exporting=True)
        self.session.exports.write_exports()

    def _publish_status(self, *, is_exporting: bool = False, error: str | None = None) -> None:
        snapshot = self.session.snapshot
        names: list[str] = []
        with suppress(CoresetError):  # The next mark rebuilds a corrupt list.
            names = list(self.session.exports.list_exports(snapshot.data.run))
        status = {
            "revision": snapshot.revision,
            "deferredExports": [add_coreset_suffix("coreset", name) for name in names],
            "isExporting": is_exporting,
            "error": error,
        }
        if status != self.status:
            self.status = status
            self.on_status()
