"""Uploads and commits are atomic, and survive interruptions."""

import os
import signal
import subprocess
import sys
from itertools import pairwise

import datasets
import pytest
from huggingface_hub import constants

from hf_coreset import CoresetError, push, select
from hf_coreset.data import parquet_writer
from hf_coreset.publishing import uploads
from tests.support.mock_hub import make_rate_limit_response
from tests.support.publishing import read_card


def test_staged_push_is_atomic_and_resumes_after_interruption(hub, run, repo_id, monkeypatch):
    monkeypatch.setattr(parquet_writer, "SHARD_BYTES", 1)
    monkeypatch.setattr(uploads, "MAX_FILES_PER_COMMIT", 4)
    select(run, keep_rows=5)
    push(run, repo_id, splits="train")
    repo = hub.repos[repo_id]
    initial_commit_count = len(repo.commits)
    select(run, keep_rows=7)
    for success_count in (1, 2):  # Fail while adding the new shards, and then before the old ones are deleted.
        hub.faults += [("/commit/", lambda: None)] * success_count + [("/commit/", 403)]
        with pytest.raises(CoresetError, match="403"):
            push(run, repo_id, splits="train")
    push(run, repo_id, splits="train")

    commits = list(repo.commits)[initial_commit_count - 1 :]
    row_counts = [len(datasets.load_dataset(repo_id, revision=commit, split="train")) for commit in commits]
    assert row_counts == sorted(row_counts)
    assert set(row_counts) == {5, 7}
    changed_files = [dict(repo.commits[old].items() ^ repo.commits[new].items()) for old, new in pairwise(commits)]
    assert max(map(len, changed_files)) <= 4
    assert sum(path.endswith(".parquet") for path in repo.files) == 7


def test_concurrent_card_edit_is_preserved(hub, run, repo_id):
    repo = hub.add_repo(repo_id, private=True)
    hub.faults.append(("/commit/", lambda: repo.add_commit(repo.files | {"README.md": b"Concurrent edit."})))
    push(run, repo_id)
    assert "Concurrent edit." in read_card(hub, repo_id)
    assert "## Config default" in read_card(hub, repo_id)


def test_sigkill_during_upload_preserves_published_data(hub, run, repo_id):
    push(run, repo_id)
    select(run, keep=0.25, seed=123)
    hub.faults.append(("/xet-write-token/", lambda: os.kill(process.pid, signal.SIGKILL)))
    process = subprocess.Popen([sys.executable, "-m", "hf_coreset", "push", run, repo_id])
    assert process.wait(120) == -signal.SIGKILL
    assert len(datasets.load_dataset(repo_id, split="train")) == 30
    push(run, repo_id)
    assert len(datasets.load_dataset(repo_id, split="train")) == 15


def test_push_succeeds_with_xet_disabled(hub, run, repo_id, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    push(run, repo_id)
    assert not any("xet" in request for request in hub.requests)
    assert len(datasets.load_dataset(repo_id, split="train")) == 30


def test_xet_error_without_reason_does_not_advise_logging_in(hub, run, repo_id):
    hub.faults += [("/xet-write-token/", lambda: None), ("/xet-write-token/", 403)]  # Only Xet's own request fails.
    with pytest.raises(CoresetError, match=r"403.*storage quota") as exception_info:
        push(run, repo_id)
    assert "login" not in str(exception_info.value)


@pytest.mark.parametrize("endpoint", ["/preupload/", "/xet-write-token/"])
def test_rate_limit_delay_during_upload_is_logged(endpoint, hub, run, repo_id, sleep_durations, capsys):
    hub.faults.append((endpoint, make_rate_limit_response(290)))
    push(run, repo_id)
    assert sleep_durations == [291]
    assert "in 5 min" in capsys.readouterr().out


def test_commit_that_omits_files_is_reported(hub, run, repo_id):
    hub.dropped_suffix = ".parquet"
    with pytest.raises(CoresetError, match="did not apply it to default/train-00000"):
        push(run, repo_id)
