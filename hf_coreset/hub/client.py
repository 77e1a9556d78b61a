"""Add timeouts and retry messages to the HTTP session that huggingface_hub shares within a process."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants, get_session
from huggingface_hub.utils import httpx

from hf_coreset.console import logger
from hf_coreset.formatting import format_duration

# Multiples of HF_HUB_DOWNLOAD_TIMEOUT, which defaults to 10 s. The Hub itself aborts a commit after 60 s.
REQUEST_TIMEOUT_FACTOR = 3
WRITE_TIMEOUT_FACTOR = 9
RETRY_LOG_MESSAGE = re.compile(r"(?P<rate_limit>Rate limited\. )?(?:Waiting|Retrying in) (?P<seconds>[\d.]+)s")
HTTP_LOGGER = logging.getLogger("huggingface_hub.utils._http")


class _RetryLogFilter(logging.Filter):
    """Report the client's internal retries. It logs them as warnings, which `silence_libraries` suppresses."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._entry_count = 0  # Download threads overlap, and the last one to finish restores the logger.
        self._saved_level = logging.NOTSET

    def __enter__(self) -> None:
        with self._lock:
            if self._entry_count == 0:
                self._saved_level = HTTP_LOGGER.level
                HTTP_LOGGER.setLevel(min(logging.WARNING, HTTP_LOGGER.getEffectiveLevel()))
                HTTP_LOGGER.addFilter(self)
            self._entry_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if self._entry_count == 0:
                HTTP_LOGGER.removeFilter(self)
                HTTP_LOGGER.setLevel(self._saved_level)

    def filter(self, record: logging.LogRecord) -> bool:
        if match := RETRY_LOG_MESSAGE.match(record.getMessage()):
            outcome = "was rate-limited" if match["rate_limit"] else "failed"
            logger.info(f"Hub request {outcome}. Retrying in {format_duration(float(match['seconds']))}.")
            return False
        return record.levelno >= (self._saved_level or logging.getLogger("huggingface_hub").getEffectiveLevel())


_RETRY_LOG_FILTER = _RetryLogFilter()


@contextmanager
def configure_session() -> Iterator[None]:
    """Give every request a timeout and report retry delays, until the context exits."""
    # A hook, because most `HfApi` methods have no `timeout` parameter and others override the session's with None.
    request_hooks = get_session().event_hooks["request"]
    request_hooks.append(_set_default_timeout)
    try:
        with _RETRY_LOG_FILTER:
            yield
    finally:
        request_hooks.remove(_set_default_timeout)


def _set_default_timeout(request: httpx.Request) -> None:
    is_write = request.method == "PUT" or (request.method == "POST" and "/commit/" in request.url.path)
    seconds = constants.HF_HUB_DOWNLOAD_TIMEOUT * (WRITE_TIMEOUT_FACTOR if is_write else REQUEST_TIMEOUT_FACTOR)
    request.extensions["timeout"] = {phase: value or seconds for phase, value in request.extensions["timeout"].items()}
