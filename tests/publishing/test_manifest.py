"""Repositories and runs of older format versions. Each directory in tests/formats was written by that release."""

import json
import shutil
from pathlib import Path

import datasets
import pytest
from huggingface_hub import DatasetCard

from hf_coreset import CoresetError, apply_scores, push
from hf_coreset.publishing.cards import END_MARKER, START_MARKER
from hf_coreset.publishing.manifest import encode_manifest, parse_manifest
from hf_coreset.publishing.scores import INDEX_COLUMNS
from tests.support import factories
from tests.support.publishing import read_card

VERSION_1 = factories.ROOT / "tests/formats/1"
VERSION_2 = factories.ROOT / "tests/formats/2"


def add_stored_repo(hub, repo_id, directory):
    files = {path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*.*")}
    return hub.add_repo(repo_id, files, private=True)


def test_version_1_scores_are_applied_and_can_be_replaced(hub, run, repo_id):
    add_stored_repo(hub, repo_id, VERSION_1 / "pushed")
    stored = datasets.load_dataset(repo_id, "scores", split="train")
    push(run, repo_id)
    applied = apply_scores(VERSION_1 / "pets", repo_id)["train"]
    assert all(list(applied[name]) == list(stored[name]) for name in ("du", "el2n", "grand", "in_coreset"))
    assert "## Config scores" in read_card(hub, repo_id)
    assert "## Config default" in read_card(hub, repo_id)
    push(run, repo_id, scores_only=True)
    assert len(apply_scores(factories.make_dataset(), repo_id)) == 60
    assert json.loads(hub.repos[repo_id].files["hf_coreset.json"])["format_version"] == 2


def test_version_1_run_is_pushed_with_its_recorded_rows(hub, repo_id):
    run = shutil.copytree(VERSION_1 / "finished", "run")
    exported = datasets.load_dataset(str(VERSION_1 / "finished/coreset"), split="train")
    push(run, repo_id, source=VERSION_1 / "pets")
    pushed = datasets.load_dataset(repo_id, split="train")
    assert factories.get_image_bytes(pushed, "image") == factories.get_image_bytes(exported, "image")


def test_version_2_scores_are_applied_with_labels_and_decisions(hub, repo_id):
    add_stored_repo(hub, repo_id, VERSION_2 / "pushed")
    stored = datasets.load_dataset(repo_id, "scores", split="train")
    applied = apply_scores(VERSION_2 / "products", repo_id)
    attached_columns = [name for name in stored.column_names if name not in INDEX_COLUMNS]
    assert {"du", "audit_flag", "copy_group", "decision", "in_coreset"} <= set(attached_columns)
    assert applied["train"].select_columns(attached_columns)[:] == stored.select_columns(attached_columns)[:]
    assert applied["train"][0]["original_label"] == 0
    assert applied["train"][0]["label"] == 1
    assert list(applied["test"]["in_coreset"]) == [True] * 4


def test_version_2_manifest_round_trips_with_its_stored_keys():
    text = (VERSION_2 / "pushed/hf_coreset.json").read_text(encoding="utf-8")
    assert json.loads(encode_manifest(parse_manifest(text, "me/products"))) == json.loads(text)


@pytest.mark.parametrize("directory", [VERSION_1, VERSION_2], ids=["version 1", "version 2"])
def test_card_of_an_older_release_is_recognized_and_updated(directory, hub, run, repo_id):
    repo = add_stored_repo(hub, repo_id, directory / "pushed")
    edited_card = read_card(hub, repo_id).replace("<!--", "Above.\n\n<!--", 1) + "\nBelow.\n"
    repo.add_commit(repo.files | {"README.md": edited_card.encode()})
    push(run, repo_id)
    card = read_card(hub, repo_id)
    for fragment in ("Above.", "Below.", START_MARKER, END_MARKER, "## Config default", "## Config scores"):
        assert card.count(fragment) == 1
    assert card.index("Above.") < card.index(START_MARKER) < card.index(END_MARKER) < card.index("Below.")
    assert DatasetCard(card).data["tags"] == ["coreset", "hf-coreset"]
    assert datasets.load_dataset(repo_id).num_rows == {"train": 30, "test": 18}


def test_manifest_of_a_newer_format_is_rejected():
    with pytest.raises(CoresetError, match=r"format version 99\. Upgrade"):
        parse_manifest('{"format_version": 99, "configs": {}}', "me/name")


def test_apply_scores_does_not_write_to_a_version_1_run():
    run = Path(shutil.copytree(VERSION_1 / "finished", "run"))
    manifest = json.loads((run / "run.json").read_text())
    manifest["source"]["origin"]["location"] = str(VERSION_1 / "pets")
    (run / "run.json").write_text(json.dumps(manifest))

    def read_files():
        return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}

    original_files = read_files()
    assert len(apply_scores(VERSION_1 / "pets", run)["train"]) == 18
    assert read_files() == original_files
