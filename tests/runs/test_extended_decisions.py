"""`--extend` carries decisions over to the new run."""

import shutil
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from hf_coreset import CoresetError, load_run, prune, score, select
from hf_coreset.images import decoding
from hf_coreset.runs.row_matching import RowIdentity, match_identities
from tests.support import factories
from tests.support.decisions import read_file_list, write_decisions_file


def test_extend_decodes_only_new_images_and_retains_decisions(pets_run, monkeypatch, capsys):
    excluded_file = read_file_list(pets_run, "kept")[0]
    forced_file = read_file_list(pets_run, "dropped")[-1]
    lines = [f"{excluded_file},drop,", f"{forced_file},keep,", "train/green/01.png,relabel,red"]
    select(pets_run, decisions=write_decisions_file(*lines))
    previous_files = read_file_list(pets_run, "kept")
    deleted_file = next(file for file in previous_files if file not in (forced_file, "train/green/01.png"))
    Path("pets", deleted_file).unlink()
    renamed_path = Path("pets", excluded_file).rename(Path("pets", excluded_file).with_name("renamed.png"))
    for row in range(9):
        factories.write_image(f"pets/train/{factories.CLASS_NAMES[row % 3]}/new-{row}.png", row, 500 + row)
    decoded_images = []
    decode_image = decoding._decode_image
    monkeypatch.setattr(
        decoding,
        "_decode_image",
        lambda data, *arguments: decoded_images.append(data) or decode_image(data, *arguments),
    )

    assert len(prune("pets", extend=pets_run, output_dir="new")["train"]) == 22
    kept_files = read_file_list("new", "kept")
    scored = load_run("new")["train"]
    assert len(decoded_images) == 9 and "9 images added, 1 removed" in capsys.readouterr().out
    assert np.mean([file in kept_files for file in previous_files if file != deleted_file]) >= 0.9
    assert forced_file in kept_files and renamed_path.relative_to("pets").as_posix() not in kept_files
    assert scored.features["label"].int2str(scored["label"][list(scored["file"]).index("train/green/01.png")]) == "red"
    with pytest.raises(CoresetError, match="another --output-dir"):
        prune("pets", extend="new", output_dir="new")


@pytest.mark.parametrize("duplicate", ["blue/duplicate.png", "red/0-duplicate.png"])
def test_extend_does_not_give_a_renamed_file_the_decision_of_its_deleted_duplicate(duplicate, quick):
    directory = factories.write_class_directories("pets")
    shutil.copy(directory / "red/00.png", directory / duplicate)
    prune(directory, audit=False, decisions=write_decisions_file(f"{duplicate},drop,"), output_dir="run", **quick)
    (directory / duplicate).unlink()
    (directory / "red/00.png").rename(directory / "red/renamed.png")
    prune(directory, extend="run", audit=False, output_dir="new")
    assert set(factories.read_score_table("new")["decision"]) == {None}


def test_extend_treats_rows_corrected_in_source_as_new_candidates(quick):
    dataset = factories.make_dataset(240)
    corrected_rows = list(range(12))
    noisy_labels = [(row + (row in corrected_rows)) % 3 for row in range(240)]
    mislabelled = factories.replace_column(dataset, "label", noisy_labels).cast(dataset.features)
    decisions = write_decisions_file(*(f"{row},drop" for row in corrected_rows), header="row,action")
    prune(mislabelled, keep=0.6, decisions=decisions, output_dir="run", **quick)
    # The rows stay outside the coreset, but without a decision.
    pq.write_table(pq.read_table("run/scores.parquet").drop_columns("decision"), "run/scores.parquet")
    prune(dataset, extend="run", output_dir="new")
    select("new", keep=0.6, name="reference")
    table = factories.read_score_table("new")
    assert any(table["in_coreset_reference"][:12])
    assert table["in_coreset"][:12] == table["in_coreset_reference"][:12]
    assert not any(table["new_image"])


def test_extend_scores_relabelled_rows_under_their_new_label(quick):
    dataset = factories.make_dataset()
    mislabelled = factories.replace_column(dataset, "label", [1, 2, 0, *dataset["label"][3:]]).cast(dataset.features)
    decisions = write_decisions_file(
        *(f"{row},relabel,{factories.CLASS_NAMES[row]}" for row in range(3)), header="row,action,label"
    )
    prune(mislabelled, decisions=decisions, output_dir="run", **quick)
    prune(mislabelled, extend="run", output_dir="extended")
    score(dataset, output_dir="corrected", **quick)
    extended = factories.read_score_table("extended")
    corrected = factories.read_score_table("corrected")
    for column in ("du", "confidence", "el2n", "grand", "label_quality", "audit_flag", "auto_priority"):
        assert extended[column] == corrected[column]
    assert (extended["label"][:3], extended["new_label"][:4]) == ([1, 2, 0], [0, 1, 2, None])


def test_extend_maps_relabellings_to_renamed_classes_unless_source_was_corrected(pets_run):
    select(pets_run, decisions=write_decisions_file("train/red/00.png,relabel,blue", "train/red/03.png,relabel,blue"))
    Path("pets/train/red/03.png").rename("pets/train/green/03.png")
    for directory in [*Path("pets").glob("*/red"), *Path("pets").glob("*/blue")]:
        directory.rename(directory.with_name(f"dark {directory.name}"))
    prune("pets", extend=pets_run, output_dir="new")
    _, line = Path("new/relabelled.csv").read_text(encoding="utf-8-sig").splitlines()
    assert line.startswith("train/dark red/00.png,dark blue,dark red,")


def test_matching_identical_images_takes_linear_time():
    def create_rows(directory):
        return [RowIdentity(b"hash", f"{directory}/{row}", f"{directory}{row}", "a", "a") for row in range(20_000)]

    start_time = time.process_time()
    matches = match_identities(create_rows("old"), create_rows("new"), np.zeros(20_000, bool))
    assert time.process_time() - start_time < 3  # A quadratic search takes over 15 s.
    assert matches.tolist() == list(range(20_000))
