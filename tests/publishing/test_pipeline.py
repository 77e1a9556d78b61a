"""Complete pushes with the real Hub client and the mock Hub: dry runs, retries and error messages."""

import json
import shutil
import subprocess
from pathlib import Path

import datasets
import pytest

from hf_coreset import CoresetError, push, select
from hf_coreset.cli import main
from hf_coreset.hub import errors
from tests.support import factories
from tests.support.mock_hub import SCOPED_REPO_ID, ErrorResponse, make_rate_limit_response
from tests.support.publishing import read_card


def test_hub_dataset_is_pruned_and_its_coreset_loads_by_name(hub, repo_id, quick):
    factories.make_splits().push_to_hub(f"{repo_id}-source", private=True)
    assert (
        main(["prune", f"{repo_id}-source", "--keep", "0.5", "--push-to-hub", repo_id, *factories.format_flags(quick)])
        == 0
    )
    coreset = datasets.load_dataset(repo_id)
    assert coreset.num_rows == {"train": 30, "test": 18}
    assert hub.repos[repo_id].private
    assert coreset["train"].features["label"].names == factories.CLASS_NAMES
    assert set(factories.get_image_bytes(coreset["train"])) < set(factories.get_image_bytes(factories.make_dataset()))
    assert len(select(coreset, keep=0.5)["train"]) == 15


def test_dry_run_lists_files_and_uploads_none(hub, run, repo_id, capsys):
    push(run, repo_id, dry_run=True)
    assert repo_id not in hub.repos
    assert "default/train-00000-of-00001.parquet" in capsys.readouterr().out
    push(run, repo_id)
    assert (run / "upload/README.md").read_text() == read_card(hub, repo_id)


def test_dry_run_preserves_user_files(leaky_run, repo_id):
    dataset_directory = Path(shutil.move("pets", leaky_run / "upload"))
    original_contents = {path: path.is_file() and path.read_bytes() for path in dataset_directory.rglob("*")}
    push(leaky_run, repo_id, dry_run=True, source=dataset_directory)
    preview = leaky_run / "upload-preview/README.md"
    preview.write_text("User text.")
    push(leaky_run, repo_id, dry_run=True, source=dataset_directory)
    assert {path: path.is_file() and path.read_bytes() for path in dataset_directory.rglob("*")} == original_contents
    assert preview.read_text() == "User text."


def test_edited_file_list_is_reported(leaky_run, repo_id, capsys):
    with (leaky_run / "kept.txt").open("a") as kept_file:
        kept_file.write((leaky_run / "dropped.txt").read_text())
    with pytest.raises(CoresetError, match=r"kept\.txt was edited.*--decisions"):
        push(leaky_run, repo_id)
    select(leaky_run, keep=0.25)
    capsys.readouterr()
    push(leaky_run, repo_id)
    assert "kept.txt was edited" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("endpoint", "status"),
    [
        ("/commit/", 409),
        ("/commit/", 412),
        ("/commit/", 429),
        ("/commit/", 503),
        ("/repos/create", 503),
        ("whoami", 429),
    ],
)
def test_transient_errors_are_retried(endpoint, status, hub, run, repo_id):
    hub.faults += [(endpoint, status)] * 2
    push(run, repo_id)
    assert not hub.faults
    assert len(datasets.load_dataset(repo_id, split="train")) == 30


@pytest.mark.parametrize(("status", "failure_count"), [(401, 1), (403, 1), (503, errors.MAX_ATTEMPTS)])
def test_push_error_includes_retry_command(status, failure_count, hub, run, repo_id):
    hub.faults += [("/commit/", status)] * failure_count
    with pytest.raises(CoresetError, match=f"{status}.*hf-coreset push {run} {repo_id}"):
        push(run, repo_id)
    push(run, repo_id)
    assert len(datasets.load_dataset(repo_id, split="train")) == 30


def test_retry_after_and_html_error_page_are_retried(hub, run, repo_id, sleep_durations):
    hub.faults += [
        ("/commit/", make_rate_limit_response(280)),
        ("/commit/", ErrorResponse(503, headers={"Retry-After": "90"})),
    ]
    hub.faults += [("validate-yaml", lambda: None), ("validate-yaml", ErrorResponse(502, is_html=True))]
    push(run, repo_id)
    assert sleep_durations == [1, 281, 91]
    assert len(datasets.load_dataset(repo_id, split="train")) == 30


def test_quota_and_scope_errors_include_the_hub_reason(hub, run, repo_id, sleep_durations, monkeypatch):
    hub.quota = 0
    with pytest.raises(CoresetError, match=r"storage limit reached.*--scores-only"):
        push(run, repo_id)
    hub.quota = None
    hub.add_repo(SCOPED_REPO_ID, private=True)
    monkeypatch.setenv("HF_TOKEN", "hf_scoped")
    with pytest.raises(CoresetError, match=r"lacks the permission repo\.write"):
        push(run, repo_id)
    push(run, SCOPED_REPO_ID)
    assert sleep_durations == []
    assert len(datasets.load_dataset(SCOPED_REPO_ID, split="train")) == 30


@pytest.mark.parametrize("endpoint", ["whoami", "validate-yaml", "/repos/create", "/preupload/", "/commit/"])
def test_stalled_request_times_out_and_is_retried(endpoint, run, repo_id, stall_request):
    has_timed_out = stall_request(endpoint)
    push(run, repo_id)
    assert has_timed_out()
    assert len(datasets.load_dataset(repo_id, split="train")) == 30


def test_history_notice_appears_only_when_rows_are_removed(hub, run, repo_id, capsys):
    def push_and_check_notice(**options):
        capsys.readouterr()
        push(run, repo_id, **options)
        return "stay in the history" in capsys.readouterr().out

    assert not push_and_check_notice()
    assert not push_and_check_notice()
    select(run, keep=0.5, strategy="random")
    assert push_and_check_notice(dry_run=True)
    assert push_and_check_notice()
    select(run, keep=1.0)
    assert not push_and_check_notice()
    assert not push_and_check_notice(scores_only=True)
    assert push_and_check_notice(splits="train")

    manifest = json.loads(hub.repos[repo_id].files["hf_coreset.json"])
    del manifest["configs"]["default"]["published_rows"]  # Older releases did not record it.
    hub.repos[repo_id].add_commit(hub.repos[repo_id].files | {"hf_coreset.json": json.dumps(manifest).encode()})
    select(run, keep=0.5)
    assert push_and_check_notice()


def test_suggested_command_squashes_the_history(hub, run, repo_id, capsys):
    push(run, repo_id)
    select(run, keep=0.25)
    push(run, repo_id)
    subprocess.run(capsys.readouterr().out.splitlines()[-1], shell=True, check=True)
    assert len(hub.repos[repo_id].commits) == 1
    assert len(datasets.load_dataset(repo_id, split="train")) == 15
