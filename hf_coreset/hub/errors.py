"""Classify the errors of Hub requests, retry transient ones, and translate the others into `CoresetError`."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from json import JSONDecodeError
from typing import Any, Literal

import tenacity
from datasets.exceptions import DatasetGenerationError, DatasetNotFoundError
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import httpx

from hf_coreset.console import logger
from hf_coreset.errors import CoresetError, summarize_error
from hf_coreset.formatting import format_duration
from hf_coreset.hub.client import configure_session

TRANSIENT_STATUS_CODES = (408, 409, 412, 429, 500, 502, 503, 504)
EXPONENTIAL_BACKOFF = tenacity.wait_exponential(max=30)
MAX_RETRY_AFTER_SECONDS = 600  # The Hub's rate limits have windows of five minutes.
MAX_ATTEMPTS = 5
STATUS_CODE_IN_MESSAGE = re.compile(r"\b(?:status|http)\b[^/\d]{0,30}([45]\d\d)\b", re.IGNORECASE)
TOKEN_RELATED_REASON = re.compile(r"token|permission|rights|authori[sz]|credential", re.IGNORECASE)
type RepoType = Literal["dataset", "model"]


def call_with_retries[Result](function: Callable[[], Result]) -> Result:
    """Call `function`, and retry it after transient errors, waiting at least as long as the Hub requests."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: is_transient_error(error) and not constants.HF_HUB_OFFLINE),
        wait=lambda state: max(EXPONENTIAL_BACKOFF(state), _parse_retry_after(_get_last_error(state))),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
        before_sleep=_log_retry,
        reraise=True,
    )(configure_session()(function))  # For each attempt: the client replaces its session after a connection error.


def run_hub_operation[Result](function: Callable[[], Result], advice: str = "", is_push: bool = True) -> Result:
    """Call `function` with retries, and turn a persistent Hub error into a `CoresetError` that ends in `advice`."""
    try:
        return call_with_retries(function)
    except Exception as error:
        if isinstance(error, CoresetError) or not (get_status_code(error) or is_connection_error(error)):
            raise
        description = _describe_http_error(error, is_push) or "The Hub cannot be reached."
        raise CoresetError(f"{description} {advice}".strip()) from None


@contextmanager
def wrap_load_errors(repo_type: RepoType, name: str) -> Iterator[None]:
    """Apply request timeouts, and pass any exception through `translate_load_error`."""
    try:
        with configure_session():
            yield
    except Exception as error:
        raise translate_load_error(error, repo_type, name) from None


def translate_load_error(error: BaseException, repo_type: RepoType, name: str) -> CoresetError:
    """Return a `CoresetError` that says in one line why the dataset or model `name` could not be loaded."""
    if isinstance(error, CoresetError):
        return error
    subject = f"{repo_type} {name}"
    # `load_dataset` drops the cause of its DatasetNotFoundError, so only the message identifies a gated dataset.
    has_gated_message = isinstance(error, DatasetNotFoundError) and "is a gated" in str(error)
    if has_gated_message or _find_cause(error, hub_errors.GatedRepoError):
        url = f"{constants.ENDPOINT}/{'datasets/' if repo_type == 'dataset' else ''}{name}"
        return CoresetError(f"The {subject} is gated. Accept its terms at {url}, then run `hf auth login`.")
    if _find_cause(error, hub_errors.RevisionNotFoundError):
        return CoresetError(f"The {subject} has no such revision. Pass --revision with a branch, tag or commit.")
    if _find_cause(error, hub_errors.RepositoryNotFoundError) or _find_cause(error, hub_errors.HFValidationError):
        return CoresetError(
            f"The {repo_type} {name!r} was not found, as a directory or on the Hub. "
            "Check the spelling; if it is private, run `hf auth login`."
        )
    status_code = get_status_code(error)
    if status_code not in (None, 404):
        # A proxy, or the Hub for an anonymous client, also returns 401 or 403 for a name that does not exist.
        may_be_mistyped = status_code in (401, 403) and _find_cause(error, hub_errors.HfHubHTTPError)
        hint = " No local path has that name either; check the spelling." if may_be_mistyped else ""
        return CoresetError(f"Cannot load the {subject}. {_describe_http_error(error, is_push=False)}{hint}")
    if is_connection_error(error):
        return CoresetError(
            f"The {subject} is not cached and the Hub cannot be reached. "
            "Check the connection and that HF_HUB_OFFLINE is unset, or pass a local directory."
        )
    cause = error.__cause__ if isinstance(error, DatasetGenerationError) else None
    return CoresetError(f"Cannot load the {subject}: {summarize_error(cause or error)}")


def is_transient_error(error: BaseException) -> bool:
    is_transient = get_status_code(error) in TRANSIENT_STATUS_CODES or is_connection_error(error)
    return is_transient and not isinstance(error, CoresetError)


def is_connection_error(error: BaseException) -> bool:
    """Return whether the request got no response from the Hub. Offline mode raises a `ConnectionError` too."""
    # The clients wrap some error responses in the same exceptions, so a status code takes precedence.
    return not get_status_code(error) and any(
        isinstance(cause, ConnectionError | httpx.TransportError | hub_errors.LocalEntryNotFoundError)
        or (isinstance(cause, JSONDecodeError) and cause.doc.lstrip().startswith("<"))  # A proxy's HTML error page.
        for cause in _list_causes(error)
    )


def get_status_code(error: BaseException) -> int | None:
    if http_error := _find_cause(error, hub_errors.HfHubHTTPError):
        return http_error.response.status_code
    # Xet, which transfers large files, reports the status code only in its message.
    match = STATUS_CODE_IN_MESSAGE.search(" ".join(map(str, _list_causes(error))))
    return int(match[1]) if match else None


def _describe_http_error(error: BaseException, is_push: bool) -> str | None:
    """Return the status code, the Hub's reason and any advice, or None if `error` has no status code."""
    status_code = get_status_code(error)
    if status_code is None:
        return None
    if http_error := _find_cause(error, hub_errors.HfHubHTTPError):
        reason = http_error.server_message or http_error.response.reason_phrase
    else:  # Strip the query strings of URLs, which contain credentials.
        reason = re.sub(r"(https?://[^\s?]+)\?[^\s)]+", r"\1", summarize_error(_list_causes(error)[-1]))
    advice = ""
    if is_push and status_code != 429 and re.search("quota|storage", reason, re.IGNORECASE):
        advice = " Free some storage on the Hub, or pass --scores-only."
    elif is_push and status_code == 403 and http_error is None:  # Write access was checked before the upload.
        advice = " Xet gives no reason; the likely one is the storage quota. Free some storage, or pass --scores-only."
    elif status_code == 401 or (status_code == 403 and http_error and (is_push or TOKEN_RELATED_REASON.search(reason))):
        advice = " Run `hf auth login` with a token that has access; a fine-grained token must name the repository."
    return f"The Hub returned HTTP {status_code}: {' '.join(reason.split()).rstrip('.')}.{advice}"


def _parse_retry_after(error: BaseException) -> float:
    """Return the delay in seconds that the response headers of `error` request, or 0 if they request none."""
    if not (http_error := _find_cause(error, hub_errors.HfHubHTTPError)):
        return 0
    response = http_error.response
    delays = re.findall(r"^\d+$", response.headers.get("Retry-After", ""))
    if response.status_code == 429:  # Other responses have the RateLimit header too, but need not wait for it.
        delays += re.findall(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
    return min(MAX_RETRY_AFTER_SECONDS, max((int(seconds) + 1 for seconds in delays), default=0))


def _log_retry(state: tenacity.RetryCallState) -> None:
    status_code = get_status_code(_get_last_error(state))
    logger.info(
        f"Hub request failed with {f'HTTP {status_code}' if status_code else 'a connection error'} "
        f"(attempt {state.attempt_number} of {MAX_ATTEMPTS}). Retrying in {format_duration(state.upcoming_sleep)}."
    )


def _get_last_error(state: Any) -> BaseException:
    """Return the exception of the failed attempt in `state`, a `tenacity.RetryCallState`."""
    return state.outcome.exception()


def _find_cause[Error: BaseException](error: BaseException, error_type: type[Error]) -> Error | None:
    return next((cause for cause in _list_causes(error) if isinstance(cause, error_type)), None)


def _list_causes(error: BaseException) -> list[BaseException]:
    """Return `error` and its chain of explicit causes, outermost first."""
    return [error, *(_list_causes(error.__cause__) if error.__cause__ else [])]
