"""Timeouts and retry messages of the shared HTTP session."""

import logging

import pytest
from huggingface_hub import get_session

from hf_coreset import inspect
from hf_coreset.hub import client
from tests.support.hub_factories import add_source_repo
from tests.support.hub_loading import open_source, read_train_images
from tests.support.mock_hub import make_rate_limit_response


@pytest.mark.parametrize("endpoint", ["GET /api/datasets/", "/tree/"])
def test_stalled_request_times_out_and_is_retried(endpoint, hub, stall_request):
    name = add_source_repo(hub)
    has_timed_out = stall_request(endpoint)
    assert open_source(name).train.row_count == 60
    assert has_timed_out()


@pytest.mark.parametrize("endpoint", ["/tree/", "/resolve/"])
def test_rate_limit_delay_inside_the_client_is_logged(endpoint, hub, sleep_durations, capsys):
    name = add_source_repo(hub)
    hub.faults += [(endpoint, make_rate_limit_response(290))] * 3
    inspect(name)
    assert 291 in sleep_durations
    assert capsys.readouterr().out.count("in 5 min") == sleep_durations.count(291)


def test_shared_session_and_logger_are_restored(hub):
    request_hooks = list(get_session().event_hooks["request"])
    read_train_images(open_source(add_source_repo(hub, shard_count=4)))
    assert get_session().event_hooks["request"] == request_hooks
    assert (client.HTTP_LOGGER.level, client.HTTP_LOGGER.filters) == (logging.NOTSET, [])
