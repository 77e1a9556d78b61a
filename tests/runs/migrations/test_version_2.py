"""Runs of format version 2 open completely. tests/formats/2 was written by that release."""

import shutil

import pytest

from hf_coreset import audit, compare, load_run, prune, report, score, select
from tests.support import factories

OPTIONS = {"model": "model", "image_size": 16, "epochs": 3, "batch_size": 9, "learning_rate": 0.01}


@pytest.fixture(autouse=True)
def copy_stored_run(tmp_path):
    shutil.copytree(factories.ROOT / "tests" / "formats" / "2", tmp_path, dirs_exist_ok=True)
    for path in tmp_path.glob("finished/*.json"):
        path.write_text(path.read_text().replace("FIXTURES", str(tmp_path)))


def count_conflicts(run):
    """That release's audit flagged three scratched products and their intact photos as conflicts."""
    return factories.read_score_table(run)["audit_flag"].count("conflict")


def test_run_opens_with_its_scores_flags_and_trainings(no_training):
    stored_table = factories.read_score_table("finished")
    train = load_run("finished")["train"]
    assert all(list(train[name]) == stored_table[name] for name in ("du", "audit_flag", "copy_group", "in_coreset"))
    assert len(compare("finished", seeds=1, epochs=1)["results"]) == 4
    assert report("finished").exists() and factories.read_score_table("finished") == stored_table


def test_selection_keeps_a_class_that_the_stored_audit_flagged(capsys):
    assert count_conflicts("finished") == 6
    assert 1 in select("finished", keep=0.5)["train"]["label"]
    assert "hf-coreset audit finished" in capsys.readouterr().out


@pytest.mark.parametrize(
    "repeat_audit", [lambda: audit("finished"), lambda: score("products", output_dir="finished", **OPTIONS)]
)
def test_new_audit_clears_the_flags_and_keeps_scores_and_coreset(repeat_audit, no_training):
    stored_table = factories.read_score_table("finished")
    repeat_audit()
    assert count_conflicts("finished") == 0
    assert all(
        factories.read_score_table("finished")[name] == stored_table[name] for name in ("du", "grand", "in_coreset")
    )


def test_extension_does_not_mix_pixel_hashes_of_two_decoders():
    shutil.copy("products/train/good/07.jpg", "products/train/good/copy.jpg")
    prune("products", extend="finished", output_dir="extended", duplicates="exact")
    assert count_conflicts("extended") == 0 and factories.read_score_table("extended")["audit_flag"].count("copy") == 1


def test_first_write_raises_format_version_to_3():
    load_run("finished")
    stored_manifest = factories.read_manifest("finished")
    report("finished")
    manifest = factories.read_manifest("finished")
    assert (stored_manifest["format_version"], manifest["format_version"]) == (2, 3)
    assert all(manifest[key] == stored_manifest[key] for key in ("coresets", "timings", "model", "backbone"))
