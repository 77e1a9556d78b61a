"""Stored decisions apply to every later command."""

from pathlib import Path

import datasets
import numpy as np
import pytest

from hf_coreset import (
    CoresetError,
    CoresetWarning,
    apply_scores,
    audit,
    export,
    inspect,
    load_run,
    push,
    report,
    select,
    write_decisions,
)
from tests.support import factories
from tests.support.decisions import read_file_list, write_decisions_file


def test_decisions_count_toward_keep_and_persist(pets_run):
    forced_files = read_file_list(pets_run, "dropped")[:3]
    excluded_files = read_file_list(pets_run, "kept")[:3]
    decisions = write_decisions_file(
        *(f"{file},keep," for file in forced_files), *(f"{file},drop," for file in excluded_files)
    )
    for options, row_count in (
        ({"decisions": decisions}, 18),
        ({"keep": 0.25}, 9),
        ({"keep_rows": 30, "by": "el2n"}, 30),
    ):
        assert len(select(pets_run, **options)["train"]) == row_count
        kept_files = set(read_file_list(pets_run, "kept"))
        assert set(forced_files) <= kept_files and not kept_files & set(excluded_files)
    select(
        pets_run,
        decisions=write_decisions_file(f"{excluded_files[0]},keep,", f"{excluded_files[1]},undo,"),
        keep_rows=35,
    )
    assert read_file_list(pets_run, "dropped") == [excluded_files[2]]


def test_decisions_passed_to_report_update_every_coreset(pets_run):
    select(pets_run, keep=0.9, name="large")
    excluded_file = next(
        file for file in read_file_list(pets_run, "kept") if file in read_file_list(pets_run, "kept-large")
    )
    report(pets_run, decisions=write_decisions_file(f"{excluded_file},drop,"))
    assert excluded_file not in read_file_list(pets_run, "kept") + read_file_list(pets_run, "kept-large")
    exported = datasets.load_dataset("run/coreset-large", split="train")
    assert len(exported) == 32 and Path("pets", excluded_file).read_bytes() not in factories.get_image_bytes(
        exported, "image"
    )


def test_failed_selection_saves_no_decisions_and_changes_no_other_coreset(pets_run):
    select(pets_run, keep=0.9, name="large")
    expected_table = factories.read_score_table(pets_run)
    decisions = write_decisions_file(*(f"{file},keep," for file in read_file_list(pets_run, "dropped")[:3]))
    with pytest.raises(CoresetError, match="cannot be met"):
        select(pets_run, keep_rows=2, decisions=decisions)
    assert factories.read_score_table(pets_run) == expected_table


def test_relabelling_changes_export_but_not_source(pets_run):
    returned = select(pets_run, keep=1, decisions=write_decisions_file("train/red/00.png,relabel,blue"))["train"]
    for train in (returned, datasets.load_dataset("run/coreset", split="train")):
        changed = train.filter(lambda new, old: new != old, input_columns=["label", "original_label"])
        names = [train.features[column].int2str(changed[column][0]) for column in ("label", "original_label")]
        assert len(changed) == 1 and names == ["blue", "red"]
    assert (export(pets_run, "out") / "train/blue/00.png").read_bytes() == Path("pets/train/red/00.png").read_bytes()


@pytest.mark.parametrize(
    ("header", "line", "encoding"),
    [
        ("File;Action;Label", "train\\red\\00.png; Drop ;", "utf-8-sig"),
        ("row\taction", "24.0\tdrop", "utf-16"),
        ("note,action,file", "flou à gauche,DROP,00.png", "cp1252"),
        ("row,file,action", "3,/somewhere/pets/train/red/00.png,drop", "utf-8"),
    ],
)
def test_spreadsheet_dialects_and_encodings_are_accepted(header, line, encoding, pets_run):
    select(
        pets_run, keep_rows=35, export=False, decisions=write_decisions_file(line, "", header=header, encoding=encoding)
    )
    assert read_file_list(pets_run, "dropped") == ["train/red/00.png"]


def test_invalid_lines_are_all_reported_and_run_is_unchanged(pets_run):
    table_before = factories.read_score_table(pets_run)
    lines = ["00.png,keep,", "nope.png,drop,", "01.png,relabel,purple", "02.png,delete,", "00.png,drop,"]
    with pytest.raises(CoresetError, match=r"line 3.*nope\.png.*line 4.*purple.*line 5.*delete.*line 6 contradicts"):
        select(pets_run, decisions=write_decisions_file(*lines))
    with pytest.raises(CoresetError, match="Expected the columns"):
        select(pets_run, decisions=write_decisions_file("00.png,1", header="name,ok"))
    with pytest.raises(CoresetError, match="cannot be met"):
        select(pets_run, keep_rows=1, decisions=write_decisions_file("00.png,keep,", "01.png,keep,"))
    assert factories.read_score_table(pets_run) == table_before


def test_conflicts_and_duplicates_keep_one_row(model):
    directory = factories.write_class_directories("pets")
    (directory / "blue" / "duplicate.png").write_bytes((directory / "red" / "00.png").read_bytes())
    (directory / "red" / "duplicate.png").write_bytes((directory / "red" / "03.png").read_bytes())
    audit(directory, feature_model=model, output_dir="run")
    select("run", keep="clean")
    assert {"blue/duplicate.png", "red/00.png"} <= set(read_file_list("run", "dropped"))
    select("run", decisions=write_decisions_file("blue/duplicate.png,drop,"))
    assert "red/00.png" in read_file_list("run", "kept") and "blue/duplicate.png" in read_file_list("run", "dropped")
    select("run", decisions=write_decisions_file("red/03.png,drop,"))
    assert "red/duplicate.png" in read_file_list("run", "kept")
    for line in ("blue/duplicate.png,drop,", "blue/duplicate.png,relabel,red"):
        select("run", keep_rows=3, export=False, decisions=write_decisions_file(line))
        assert "red/00.png" in read_file_list("run", "kept")


def test_export_rejects_edited_file_list(pets_run):
    (pets_run / "kept.txt").write_text("train/red/00.png\n")
    with pytest.raises(CoresetError, match=r"kept\.txt was edited.*--decisions"):
        export(pets_run, "out")


def test_write_decisions_makes_subset_the_coreset(pets_run):
    scored = load_run(pets_run)["train"]
    kept_files = [file for file, is_kept in zip(scored["file"], scored["in_coreset"], strict=True) if is_kept]
    assert kept_files == read_file_list("run", "kept")
    subset = scored.select(np.argsort(scored["du"][:])[:7])
    select(pets_run, decisions=write_decisions(pets_run, subset, "subset.csv"))
    assert sorted(read_file_list(pets_run, "kept")) == sorted(subset["file"])


def get_kept_files(scored, **options):
    coreset = select(scored, **options)
    return set((coreset["train"] if isinstance(coreset, datasets.DatasetDict) else coreset)["file"])


def test_selecting_from_load_run_applies_the_decisions(pets_run):
    assert set(load_run(pets_run)["train"]["decision"]) == {None}
    forced_files = read_file_list(pets_run, "dropped")[:3]
    excluded_files = read_file_list(pets_run, "kept")[:3]
    select(
        pets_run,
        decisions=write_decisions_file(
            *(f"{file},keep," for file in forced_files), *(f"{file},drop," for file in excluded_files)
        ),
    )
    scored = load_run(pets_run)
    decisions = {
        file: value for file, value in zip(scored["train"]["file"], scored["train"]["decision"], strict=True) if value
    }
    assert decisions == dict.fromkeys(forced_files, "keep") | dict.fromkeys(excluded_files, "drop")
    assert get_kept_files(scored, keep=0.5) == set(read_file_list(pets_run, "kept"))
    assert get_kept_files(scored["train"], keep_rows=3) == set(forced_files)
    assert get_kept_files(scored["train"].shuffle(0), keep_rows=33).isdisjoint(excluded_files)


def test_selecting_from_published_scores_applies_the_decisions(pets_run, hub, repo_id):
    excluded_files = read_file_list(pets_run, "kept")[:3]
    select(pets_run, decisions=write_decisions_file(*(f"{file},drop," for file in excluded_files)))
    push(pets_run, repo_id, scores_only=True)
    push(pets_run, f"{repo_id}-images", include_scored=True)
    expected = [image.tobytes() for image in select(pets_run, keep=0.5)["train"]["image"]]
    for scored in (
        apply_scores("pets", pets_run),
        apply_scores("pets", repo_id, column_prefix="new_"),
        datasets.load_dataset(f"{repo_id}-images", "scored"),
    ):
        assert [image.tobytes() for image in select(scored, keep=0.5)["train"]["image"]] == expected


@pytest.mark.parametrize("prefix", [None, "new_"])
def test_decision_column_of_the_source_is_neither_overwritten_nor_applied(prefix, model):
    dataset = factories.make_dataset(18).add_column("decision", ["drop"] * 18)
    audit(dataset, feature_model=model, column_prefix=prefix, output_dir="run")
    assert len(select(load_run("run"), keep=1)["train"]) == 18
    select("run", keep_rows=17, decisions=write_decisions_file("4,drop", header="row,action"))
    coreset = select(load_run("run"), keep_rows=17)["train"]
    assert 4 not in list(coreset["row"])
    assert set(coreset["decision"]) == {"drop"}


def test_added_decision_column_is_not_a_label_candidate():
    dataset = factories.make_dataset(12).remove_columns("label").add_column("kind", ["x", "y", "z"] * 4)
    dataset = dataset.add_column("du", np.linspace(0.1, 0.9, 12)).add_column("decision", ["keep", "drop"] * 6)
    assert inspect(dataset)["label_column"] == "kind"


def test_relabelled_files_are_listed_with_their_new_label(pets_run, capsys):
    select(pets_run, keep=1, decisions=write_decisions_file("train/red/00.png,relabel,blue"))
    lines = (pets_run / "relabelled.csv").read_text(encoding="utf-8-sig").splitlines()
    assert lines == ["file,label,original_label,kept", "train/red/00.png,blue,red,True"]
    assert "relabelled.csv" in capsys.readouterr().out
    select(pets_run, decisions=write_decisions_file("train/red/00.png,undo,"))
    assert not (pets_run / "relabelled.csv").exists()


def read_decision(run, file):
    """Return the action and the class name of the row of `file`."""
    train = load_run(run)["train"]
    row = list(train["file"]).index(file)
    return train["decision"][row], train.features["label"].int2str(train["label"][row])


def test_relabelling_and_keeping_are_independent(pets_run):
    file = "train/red/00.png"
    for lines, expected in (
        (["keep,"], ("keep", "red")),
        (["relabel,blue"], ("keep", "blue")),
        (["drop,"], ("drop", "blue")),
        (["relabel,green"], (None, "green")),  # Relabelling has always undone a drop.
        (["keep,"], ("keep", "green")),
        (["relabel,blue", "undo,"], (None, "blue")),
        (["keep,", "undo,"], ("keep", "red")),
        (["drop,", "relabel,blue"], ("drop", "blue")),
        (["Relabel+Keep,green"], ("keep", "green")),
    ):
        select(pets_run, export=False, decisions=write_decisions_file(*(f"{file},{line}" for line in lines)))
        assert read_decision(pets_run, file) == expected
    with pytest.warns(CoresetWarning, match="relabel keep"):
        select(pets_run, export=False, decisions=write_decisions_file(f"{file},keep,blue"))
    assert read_decision(pets_run, file) == ("keep", "green")
