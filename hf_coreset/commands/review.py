"""The `review` command."""

import logging
import signal
import time
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Thread, current_thread, main_thread

from hf_coreset.commands.decorator import CommandResult, define_command
from hf_coreset.console import logger
from hf_coreset.formatting import format_flags
from hf_coreset.options import ReviewOptions
from hf_coreset.reporting.server.application import serve_session
from hf_coreset.reporting.server.session import ReviewSession
from hf_coreset.runs.decisions import format_decision_counts
from hf_coreset.selection.coresets import open_with_decisions


@define_command(ReviewOptions)
def review(run: str | Path, options: ReviewOptions) -> CommandResult[Path]:
    """Serve the review page of a run on 127.0.0.1, until it is interrupted with Ctrl+C.

    The page shows every row, and why it was dropped. Each mark is saved to the run, and updates its coresets.

    Args:
        run: The run directory.

    Returns:
        The run directory.

    Example:
        reviewed = load_run(review("runs/photos"))
    """
    session = ReviewSession(open_with_decisions(run, options), options.name)
    with (
        _skip_repeated_messages(),
        serve_session(session, options.port) as guard,
        guard.write_redirect_page(session.store.directory) as redirect_uri,  # A sandboxed browser cannot read /tmp.
        suppress(KeyboardInterrupt),
    ):
        logger.info(f"Reviewing {session.store.directory} at {guard.url}")
        logger.info("Marks are saved to the run at once. Press Ctrl+C to stop.")
        if options.browser:  # In a thread, because `open` waits for some browsers to exit.
            Thread(target=webbrowser.open, args=[redirect_uri], daemon=True).start()
        wait_for_interrupt()
    state = session.snapshot.data.run
    logger.info(format_decision_counts(state))
    has_deferred_exports = bool(session.exports.list_exports(state))
    if has_deferred_exports and state.provenance.is_streamed:
        logger.info(
            'The outdated export was removed. "Write now" in the page writes it, and streams the dataset again.'
        )
    elif has_deferred_exports:
        logger.info("Writing the coreset with the new decisions. If you interrupt this, the next review continues.")
        session.exports.write_exports()
    flags = format_flags({"name": options.name, "source": options.source})
    return CommandResult(lambda: state.directory, ["report", state.directory, *flags])


def wait_for_interrupt() -> None:
    """Sleep until SIGINT or SIGTERM raises `KeyboardInterrupt`."""
    with ExitStack() as stack:
        if current_thread() is main_thread():
            previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        while True:
            time.sleep(3600)


@contextmanager
def _skip_repeated_messages() -> Iterator[None]:
    """Log each message once, because every mark writes the same files again."""
    messages: set[str] = set()

    def is_new_message(record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in messages
        messages.add(record.getMessage())
        return is_new

    logger.addFilter(is_new_message)
    try:
        yield
    finally:
        logger.removeFilter(is_new_message)
