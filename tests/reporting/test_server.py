"""The review server without a browser: its access checks, its input validation, and how it saves marks."""

import asyncio
import base64
import io
import re
import shutil
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.error import HTTPError

import aiohttp
import datasets
import numpy as np
import pytest
from PIL import Image

from hf_coreset import CoresetError, CoresetWarning, cli, review, select
from hf_coreset.algorithms.flags import Action
from hf_coreset.reporting.server import deferred_exports
from hf_coreset.reporting.server.application import serve_session
from hf_coreset.reporting.server.session import ReviewSession
from hf_coreset.runs.decisions import Decisions
from hf_coreset.runs.store import load_run_state
from tests.support import factories

ROUTES = ["", "api/overview", "api/statistics", "api/column", "api/records", "api/similar", "api/images", "api/socket"]
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture
def server(run):
    with serve_session(ReviewSession(load_run_state(run), None), 0) as guard:
        yield guard


def send_request(url, **headers):
    """Return the status and the body."""
    try:
        with OPENER.open(urllib.request.Request(url, headers=headers)) as response:
            return response.status, response.read().decode(errors="replace")
    except HTTPError as error:
        with error:
            return error.code, error.read().decode()


def build_url(page_url, route, query=""):
    return page_url.replace("/?", f"/{route}?") + query


def send_messages(page_url, *messages, **options):
    """Send all `messages` over one WebSocket without waiting, and return the replies by id."""

    async def exchange_messages():
        url = build_url(page_url, "api/socket")
        async with aiohttp.ClientSession() as client, client.ws_connect(url, **options) as connection:
            for message in messages:
                await connection.send_json(message)
            replies = []
            while len(replies) < len(messages):
                reply = await connection.receive_json(timeout=60)
                replies += [reply] if "id" in reply else []
            return {reply["id"]: reply for reply in replies}

    with ThreadPoolExecutor() as pool:  # Playwright may be running an event loop in this thread.
        return pool.submit(asyncio.run, exchange_messages()).result()


def test_every_route_needs_the_token_and_the_own_host_and_origin(server):
    for url in (build_url(server.url, route) for route in ROUTES):
        assert send_request(url.partition("?")[0])[0] == 403
        assert send_request(url[:-1] + "%C3%A9")[0] == 403
        assert send_request(url, Host=f"example.invalid:{server.port}")[0] == 403
        assert send_request(url, Origin="http://example.invalid")[0] == 403
        assert send_request(url, Origin="null")[0] == 403
    with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
        send_messages(server.url, origin=f"http://127.0.0.1:{server.port + 1}")
    status, body = send_request(server.url, Host=f"localhost:{server.port}", Origin=f"http://localhost:{server.port}")
    assert status == 200 and server.token not in body


def test_redirect_page_is_private_and_opens_the_review(server, page, tmp_path):
    with server.write_redirect_page(tmp_path) as uri:
        path = Path.from_uri(uri)
        assert path.stat().st_mode & 0o077 == 0 and server.token not in uri
        page.goto(uri, wait_until="commit")
        page.locator("#grid .card").first.wait_for()
    assert not path.exists()


def test_images_are_served_by_row_index_only(server, run):
    status, body = send_request(build_url(server.url, "api/images", "&split=0&rows=7&size=large"))
    image = Image.open(io.BytesIO(base64.b64decode(re.search('base64,(.*)"', body)[1])))
    expected = factories.make_splits()["train"][7]["img"]
    assert status == 200 and image.size == expected.size
    assert np.allclose(np.mean(image, axis=(0, 1)), np.mean(expected, axis=(0, 1)), atol=3)
    for query in ("split=0&rows=60", "split=0&rows=-1", "split=0&rows=../run.json", "split=9&rows=0", "rows=0"):
        assert send_request(build_url(server.url, "api/images", f"&size=small&{query}"))[0] == 400
    assert send_request(build_url(server.url, "run.json"))[0] == 404
    assert send_request(build_url(server.url, "api/column", "&name=../run.json"))[0] == 404


def test_invalid_marks_are_rejected_and_valid_ones_around_them_are_saved_in_order(server, run):
    marks = [
        [{"row": 1, "action": "keep"}, {"row": 2, "label": 0}],
        [{"row": 60, "action": "drop"}],
        [{"row": 3, "label": 3}],
        [{"row": row, "action": "drop"} for row in range(60)],
        [{"row": 1, "action": "drop"}, {"row": 2, "action": "keep"}],
        [{"row": -1, "action": "delete"}],
    ]
    replies = send_messages(server.url, *({"id": index, "marks": value} for index, value in enumerate(marks)))
    assert sorted(key for key, reply in replies.items() if "error" not in reply) == [0, 4]
    assert "0 to 59" in replies[1]["error"] and "marks.0.row" in replies[None]["error"]
    table = factories.read_score_table(run)
    assert table["decision"][:4] == [None, "drop", "keep", None] and table["new_label"][:4] == [None, None, 0, None]


def test_undo_restores_a_size_that_a_mark_had_changed(run):
    select(run, keep=1, export=False)
    session = ReviewSession(load_run_state(run), None)
    for action, expected_count in ((Action.DROP, 59), (Action.NONE, 60)):
        session.save_decisions(Decisions({4: action}))
        assert sum(factories.read_score_table(run)["in_coreset"]) == expected_count


def test_large_export_is_removed_by_a_mark_and_written_on_exit_of_the_next_review(run, monkeypatch, capsys):
    monkeypatch.setattr(deferred_exports, "MAX_AUTOMATIC_BYTES", 0)
    ReviewSession(load_run_state(run), None).save_decisions(Decisions({0: Action.KEEP}, {0: 2}))  # Then it is killed.
    assert not (run / "coreset").exists()

    def mark_and_interrupt():
        url = re.search(r"http://127\.0\.0\.1:\S+", capsys.readouterr().out)[0]
        assert "error" not in send_messages(url, {"id": 0, "marks": [{"row": 1, "action": "keep", "label": 2}]})[0]
        assert not (run / "coreset").exists()
        raise KeyboardInterrupt

    monkeypatch.setattr("hf_coreset.commands.review.wait_for_interrupt", mark_and_interrupt)
    assert cli.main(["review", str(run), "--no-browser"]) == 0
    assert "keep 2 rows, drop 0 and relabel 2" in capsys.readouterr().out
    exported = datasets.load_dataset(str(run / "coreset"), split="train")
    assert len(exported) == 30 and exported[:2]["label"] == [2, 2] and exported[:2]["original_label"] == [0, 1]


def test_port_in_use_is_reported(run):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(CoresetError, match="another --port"):
        review(run, port=listener.getsockname()[1], browser=False)


def test_keeping_a_leak_warns(audited_run):
    row = factories.read_score_table(audited_run)["audit_flag"].index("leak")
    with pytest.warns(CoresetWarning, match=f"keep 1 leak .row {row}."):
        ReviewSession(load_run_state(audited_run), None).save_decisions(Decisions({row: Action.KEEP}))


def test_run_of_format_version_1_accepts_marks(tmp_path):
    fixtures = factories.ROOT / "tests/formats/1"
    run = shutil.copytree(fixtures / "finished", tmp_path / "run")
    session = ReviewSession(load_run_state(run, fixtures / "pets"), "tiny")
    row = factories.read_score_table(run)["in_coreset_tiny"].index(False)
    session.save_decisions(Decisions({row: Action.KEEP}))
    session.exports.write_exports()
    assert session.snapshot.data.mask[row] and factories.read_score_table(run)["in_coreset_tiny"][row]
    assert "keep" in list(datasets.load_dataset(str(run / "coreset-tiny"), split="train")["decision"])
