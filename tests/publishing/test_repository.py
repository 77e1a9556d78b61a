"""The checks that reject a push before it exposes, overwrites or silently omits data."""

import datasets
import pytest

from hf_coreset import CoresetError, prune, push, select
from tests.support import factories
from tests.support.hub_factories import add_source_repo, make_repo_id
from tests.support.publishing import run_audit


def test_public_repository_requires_public_option(hub, run, repo_id):
    push(run, repo_id, public=True)
    assert not hub.repos[repo_id].private
    with pytest.raises(CoresetError, match="--public"):
        push(run, repo_id)


def test_config_replaced_by_the_owner_is_not_overwritten(run, repo_id):
    push(run, repo_id)
    factories.make_dataset(6).push_to_hub(repo_id)
    with pytest.raises(CoresetError, match="did not write"):
        push(run, repo_id)


@pytest.mark.parametrize("pattern", ["*.parquet", "test-*", "default/", "*.png", "*.json"])
def test_gitignore_match_stops_the_push_before_any_commit(pattern, hub, run, repo_id):
    push(run, repo_id)
    repo = hub.repos[repo_id]
    repo.add_commit(repo.files | {".gitignore": pattern.encode()})
    previous_head = repo.head
    select(run, keep=0.25)
    with pytest.raises(CoresetError, match=r"\.gitignore of .* matches"):
        push(run, repo_id)
    assert repo.head == previous_head


def test_gitignore_match_of_temporary_paths_is_ignored(hub, run, repo_id):
    hub.add_repo(repo_id, {".gitignore": b"uploading/\n*.log"}, private=True)
    push(run, repo_id)
    assert datasets.load_dataset(repo_id).num_rows == {"train": 30, "test": 18}


@pytest.mark.parametrize(
    "scenario",
    ["source", "foreign data", "foreign namespace", "read token", "invalid token", "no token", "scoped token", "a/b/c"],
)
def test_access_is_checked_before_training(scenario, hub, source_id, repo_id, quick, no_training, monkeypatch):
    tokens = {"read token": "hf_reader", "invalid token": "hf_wrong", "no token": "", "scoped token": "hf_scoped"}
    monkeypatch.setenv("HF_TOKEN", tokens.get(scenario, "hf_writer"))
    if scenario == "foreign data":
        hub.add_repo(repo_id, {"train.csv": b"a\n1\n"}, private=True)
    target_id = {"source": source_id, "foreign namespace": "others/new", "a/b/c": "a/b/c"}.get(scenario, repo_id)
    expected_messages = {"source": "is the source", "foreign data": "did not write", "a/b/c": "ID such as me/name"}
    with pytest.raises(CoresetError, match=expected_messages.get(scenario, "hf auth login")):
        prune(source_id, push_to_hub=target_id, **quick)


@pytest.mark.parametrize("restriction", ["gated", "private"])
def test_restricted_source_requires_republish(restriction, hub, source_id, repo_id, quick):
    setattr(hub.repos[source_id], restriction, True)
    in_memory = datasets.load_dataset(source_id, keep_in_memory=True)
    for dataset in (source_id, in_memory, datasets.load_dataset(source_id).shuffle(0), run_audit(source_id, quick)):
        with pytest.raises(CoresetError, match=f"is {restriction}.*--scores-only"):
            prune(dataset, push_to_hub=repo_id, column_prefix="new_", **quick)
    assert repo_id not in hub.repos
    prune(source_id, push_to_hub=repo_id, republish=True, **quick)
    assert len(datasets.load_dataset(repo_id, split="train")) == 42


def test_renamed_source_is_checked_under_its_current_name(hub, repo_id, quick):
    source_id = add_source_repo(hub, owner="me", private=True)
    run_audit(source_id, quick, output_dir="run")
    select("run", keep=0.5)
    renamed_id = make_repo_id("team")
    hub.rename_repo(source_id, renamed_id)
    with pytest.raises(CoresetError, match=f"{renamed_id} is private"):
        push("run", repo_id)
    for target_id in (source_id, renamed_id):
        with pytest.raises(CoresetError, match="is the source"):
            push("run", target_id)
    team_repo_id = make_repo_id("team")
    push("run", team_repo_id)
    assert len(datasets.load_dataset(team_repo_id, split="train")) == 30


def test_unidentified_hub_source_requires_republish(repo_id, quick, no_training):
    dataset = factories.make_dataset()
    dataset.info.dataset_name = "never_cached"
    with pytest.raises(CoresetError, match=r"cannot be checked.*--republish"):
        prune(dataset, push_to_hub=repo_id, **quick)


def test_invalid_card_is_rejected_before_training(hub, repo_id, quick, no_training):
    hub.add_repo(repo_id, {"README.md": b"---\nlicense: Mine\n---\n"}, private=True)
    with pytest.raises(CoresetError, match='reject the card: "license" must be one of'):
        prune(factories.make_dataset(), push_to_hub=repo_id, **quick)


def test_gitignore_is_checked_before_training(hub, repo_id, quick, no_training):
    hub.add_repo(repo_id, {".gitignore": b"*.parquet"}, private=True)
    with pytest.raises(CoresetError, match=r"\.gitignore"):
        prune(factories.make_dataset(), push_to_hub=repo_id, **quick)
