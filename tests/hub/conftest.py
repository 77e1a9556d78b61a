import pytest

from tests.support.hub_factories import mock_sleep


@pytest.fixture(autouse=True)
def sleep_durations(monkeypatch):
    return mock_sleep(monkeypatch)
