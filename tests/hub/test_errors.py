"""Retries of Hub requests, and the messages for those that fail."""

import pytest
from huggingface_hub import HfApi
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled
from huggingface_hub.utils import httpx

from hf_coreset.errors import CoresetError
from hf_coreset.hub import errors
from tests.support import factories
from tests.support.hub_factories import add_source_repo
from tests.support.hub_loading import open_source, read_train_images
from tests.support.mock_hub import ErrorResponse, make_rate_limit_response


def test_gated_dataset_error_explains_how_to_get_access(hub):
    with pytest.raises(CoresetError, match=r"is gated\. Accept its terms.*hf auth login"):
        open_source(add_source_repo(hub, gated=True, readable=False))


def test_rate_limit_delay_is_respected(hub, sleep_durations):
    hub.faults += [("GET /api/datasets/", make_rate_limit_response(290))] * 2
    assert open_source(add_source_repo(hub)).train.row_count == 60
    assert sleep_durations == [291]


@pytest.mark.parametrize(
    ("settings", "response", "expected_message"),
    [
        ({"gated": True, "readable": False}, None, "is gated. Accept its terms"),
        (
            {},
            ErrorResponse(403, message="This token lacks repo.content.read"),
            "403: This token lacks repo.content.read",
        ),
    ],
)
def test_rejected_download_error_includes_the_hub_reason(settings, response, expected_message, hub):
    name = add_source_repo(hub)
    source = open_source(name)
    vars(hub.repos[name]).update(settings)
    hub.faults += [(".parquet", response)] * bool(response)
    with pytest.raises(CoresetError, match=expected_message):
        read_train_images(source)


@pytest.mark.parametrize(
    ("status", "expected_attempt_count"),
    [("client error (403 Forbidden)", 1), ("server error (503 Service Unavailable)", 5)],
)
def test_status_code_is_parsed_from_xet_error_message(status, expected_attempt_count):
    def upload_file():
        calls.append(1)
        raise ConnectionError(f"Network error: Request error: HTTP status {status} for url (https://cas/x?key=secret)")

    calls = []
    with pytest.raises(CoresetError, match=r"The Hub returned HTTP [45]03") as exception_info:
        errors.run_hub_operation(upload_file)
    assert len(calls) == expected_attempt_count
    assert "secret" not in str(exception_info.value)


def test_403_for_an_unknown_name_does_not_advise_logging_in(hub):
    hub.outage = ErrorResponse(403, is_html=True)
    with pytest.raises(CoresetError, match=r"403.*No local path") as exception_info:
        open_source("photos/pets")
    assert "login" not in str(exception_info.value)


def test_anonymous_client_reads_public_data_and_is_told_to_log_in_otherwise(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    assert read_train_images(open_source(add_source_repo(hub))) == factories.get_image_bytes(factories.make_dataset())
    assert "GET /cdn" in hub.requests
    with pytest.raises(CoresetError, match=r"is gated.*hf auth login"):
        open_source(add_source_repo(hub, gated=True))
    for name in (add_source_repo(hub, private=True), "others/missing"):
        with pytest.raises(CoresetError, match=r"401.*hf auth login.*check the spelling"):
            open_source(name)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (httpx.ConnectTimeout("timed out"), True),
        (httpx.RemoteProtocolError("server disconnected"), True),
        (LocalEntryNotFoundError("not cached"), True),
        (OfflineModeIsEnabled("offline"), True),
        (ConnectionError("HTTP status 403"), False),
        (type("TransportError", (Exception,), {})("unrelated class with the same name"), False),
    ],
)
def test_connection_errors_are_identified_by_class(error, expected):
    wrapper = OSError("request failed")
    wrapper.__cause__ = error
    assert errors.is_connection_error(error) == expected
    assert errors.is_connection_error(wrapper) == expected


def test_retry_message_includes_status_code_and_attempt(hub, capsys):
    name = add_source_repo(hub)
    hub.faults += [("GET /api/datasets/", 503)] * 2
    errors.call_with_retries(lambda: HfApi().dataset_info(name))
    assert "Hub request failed with HTTP 503 (attempt 2 of 5). Retrying in 2 s." in capsys.readouterr().out
