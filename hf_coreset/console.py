"""The package's logger and progress bars. Only the main process prints."""

__lazy_modules__ = ["tqdm", "tqdm.auto"]

import errno
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from tqdm import tqdm
from tqdm.auto import tqdm as auto_tqdm

from hf_coreset.distributed import is_main_process
from hf_coreset.formatting import escape_surrogates


class _ConsoleHandler(logging.Handler):
    """Print each message of the main process to the current `sys.stdout`, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if is_main_process():
            with tqdm.external_write_mode():
                print(escape_surrogates(self.format(record)), flush=True)


logger = logging.getLogger("hf_coreset")
logger.addHandler(_ConsoleHandler())
logger.propagate = False
if logger.level == logging.NOTSET:  # Keep a level that the caller set before this module was imported.
    logger.setLevel(logging.INFO)


class _PipeSafeStream:
    """Proxy for a standard stream that discards its output once the reader has closed the pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._redirect_on_broken_pipe():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._redirect_on_broken_pipe():
            self._stream.flush()

    @contextmanager
    def _redirect_on_broken_pipe(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows reports a closed pipe as EINVAL.
                raise
            # Replace the descriptor, or the interpreter's final flush would fail on the buffered text.
            null_descriptor = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null_descriptor, self._stream.fileno())
            os.close(null_descriptor)


@contextmanager
def ignore_closed_pipes() -> Iterator[None]:
    """Let a command finish its work when stdout or stderr is piped to a program that exits early, such as `head`."""
    with ExitStack() as stack:
        for redirect, stream in ((redirect_stdout, sys.stdout), (redirect_stderr, sys.stderr)):
            if stream is not None:  # None if the process was started with this descriptor closed.
                proxy: Any = _PipeSafeStream(stream)
                stack.enter_context(redirect(proxy))
                stack.callback(proxy.flush)
        yield


def create_progress_bar(description: str, items: Iterable[Any] | None = None, **options: Any) -> Any:
    """Return a progress bar that appears only after one second."""
    overrides = {} if is_main_process() else {"disable": True}  # `disable=False` would override TQDM_DISABLE.
    return auto_tqdm(items, desc=description, leave=False, mininterval=0.5, **{"delay": 1} | options | overrides)


@contextmanager
def silence_libraries() -> Iterator[None]:
    """Hide the log messages and progress bars of the imported libraries, except for download bars."""
    with ExitStack() as stack:
        for name in ("transformers", "datasets", "huggingface_hub", "accelerate", "evaluate"):
            library_logger = logging.getLogger(name)
            stack.callback(library_logger.setLevel, library_logger.level)
            library_logger.setLevel(logging.ERROR)
        if (datasets := sys.modules.get("datasets")) and not datasets.are_progress_bars_disabled():
            stack.callback(datasets.enable_progress_bars)
            datasets.disable_progress_bars()
        if transformers := sys.modules.get("transformers"):
            hook = transformers.logging.set_tqdm_hook
            stack.callback(hook, hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True})))
        yield
