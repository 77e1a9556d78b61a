"""The content of the report, `suspects.csv`, the summary and the figures. test_review.py tests it in a browser."""

import base64
import csv
import html
import io
import json
import re
import shlex
import shutil
import zlib

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import spearmanr

from hf_coreset import CoresetError, audit, cli, compare, data_map, prune, report, select
from hf_coreset.algorithms.scores import SCORES
from hf_coreset.reporting import figures, thumbnails
from hf_coreset.reporting.duplicate_groups import RowId
from hf_coreset.reporting.summaries import summarize_run
from hf_coreset.reporting.views import interleave_classes
from hf_coreset.runs.store import load_run_state
from tests.support import factories

CLASS_NAMES = ["</script><img src=x onerror=alert(1)>", "=SUM(A1)|**b**", "$\\frac{$ {{7*7}} [a](b)"]


@pytest.fixture(scope="module")
def audit_options(model):
    return {"feature_model": model, "feature_size": 16}


@pytest.fixture(scope="module")
def mislabelled():
    """A dataset whose class names look like markup, with a label error in row 0."""
    return factories.make_dataset(90, names=CLASS_NAMES).map(
        lambda label, row: {"label": label if row else 1}, with_indices=True, input_columns="label"
    )


def read_page_text(path):
    return html.unescape(path.read_text().partition('<script id="data"')[0])


def read_script_data(path):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', path.read_text())[1])


def read_view_rows(path, key):
    content = base64.b64decode(read_script_data(path)["columns"][f"view:{key}"])
    return np.frombuffer(zlib.decompress(content), "<i4").tolist()


def read_view_description(path, key):
    return next(view["description"] for view in read_script_data(path)["overview"]["views"] if view["key"] == key)


def read_suspects(run):
    with (run / "suspects.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("is_audited", [True, False])
def test_label_error_is_first_suspect_and_class_names_are_escaped(
    mislabelled, quick, audit_options, tmp_path, is_audited
):
    run = tmp_path / "run"
    prune(
        mislabelled,
        keep=0.5,
        output_dir=run,
        **quick | {"epochs": 6},
        **audit_options if is_audited else {"audit": False},
    )
    table = factories.read_score_table(run)
    records = read_suspects(run)
    assert list(records[0]) == ["row", "file", "label", "predicted", "aum", "confidence", "path", "kept"]
    assert list(records[0].values())[:4] == ["0", "0.png", f"'{CLASS_NAMES[1]}", CLASS_NAMES[0]]
    if is_audited:
        expected = [row for row in table["row"] if table["audit_flag"][row] == "wrong_label"]
    else:
        expected = [row for row in table["row"] if table["predicted"][row] != table["label"][row]]
    expected.sort(key=table["aum"].__getitem__)
    assert [(record["row"], record["kept"]) for record in records] == [
        (str(row), str(table["in_coreset"][row])) for row in expected
    ]
    page = run / "report.html"
    assert (
        sorted(read_view_rows(page, "wrong_label")) == sorted(expected)
        and read_script_data(page)["overview"]["classes"] == CLASS_NAMES
    )
    assert CLASS_NAMES[0] not in page.read_text() and ("hf-coreset audit" in read_page_text(page)) != is_audited


def test_edited_suspects_file_is_not_overwritten(run):
    annotated = (run / "suspects.csv").read_text() + "my note\n"
    (run / "suspects.csv").write_text(annotated)
    report(run)
    assert (run / "suspects.csv").read_text() == annotated


def test_verdict_is_shown_only_for_the_compared_rows(run):
    assert "hf-coreset compare RUN" in read_page_text(report(run))
    sentence = compare(run, seeds=2)["sentence"]
    assert f'<p id="verdict">{sentence}</p>' in read_page_text(report(run))
    select(run, keep=0.7)
    assert (
        "No verdict yet" in read_page_text(report(run))
        and summarize_run(load_run_state(run), None)["comparison"] is None
    )


def test_correlation_table_matches_spearman(run):
    table = factories.read_score_table(run)
    table_row = re.search(r"<tr><th [^>]*>du</th>(.*?)</tr>", read_page_text(run / "report.html"), re.DOTALL)[1]
    assert re.findall(r">(-?\d\.\d\d)<", table_row)[:2] == ["1.00", f"{spearmanr(table['du'], table['el2n'])[0]:.2f}"]


def test_unlabelled_audit_shows_duplicates(audit_options, tmp_path):
    dataset = factories.make_dataset(30).remove_columns("label")
    audit(datasets.concatenate_datasets([dataset, dataset.select([4])]), output_dir=tmp_path / "run", **audit_options)
    page = report(tmp_path / "run")
    assert read_view_rows(page, "copy") == [30] and read_suspects(tmp_path / "run") == []
    assert "no labels to train on" in read_page_text(page) and "--keep clean" in read_page_text(page)


def test_multi_label_rows_are_shown_without_label_checks(quick, audit_options, tmp_path, open_review):
    dataset = factories.replace_column(factories.make_dataset(30), "label", [["a", "b"], ["b"], ["c"]] * 10)
    prune(dataset, keep=0.5, output_dir=tmp_path / "run", **quick | audit_options)
    page = tmp_path / "run" / "report.html"
    assert "does not support multi-label" in read_view_description(page, "wrong_label")
    assert read_suspects(tmp_path / "run") == []
    review = open_review("file", tmp_path / "run")
    review.set_filters(**{"class": "1"})
    assert review.list_rows() == [row for row in range(30) if row % 3 < 2]
    assert review.page.locator(".label").first.inner_text() == "a, b"
    assert review.page.locator("#grid").get_by_role("button", name="Relabel").count() == 0


def test_unlearned_class_has_a_view(run):
    manifest = factories.read_manifest(run)
    (run / "run.json").write_text(json.dumps(manifest | {"unlearned_classes": [2]}))
    page = report(run)
    assert "never learned 1 class: blue" in read_view_description(page, "unlearned")
    assert read_view_rows(page, "unlearned") == list(range(2, 60, 3))


def test_callback_run_without_images_has_cards_without_thumbnails(tmp_path):
    from transformers import Trainer

    from hf_coreset import CoresetCallback

    dataset = factories.make_tensor_dataset()
    callback = CoresetCallback(scores=["du"])
    Trainer(
        factories.make_resnet(), factories.make_training_arguments(), train_dataset=dataset, callbacks=[callback]
    ).train()
    callback.save(tmp_path / "run", dataset)
    page = report(tmp_path / "run")
    assert "no images to train on" in read_page_text(page) and "Data map" in read_page_text(page)
    assert len(read_script_data(page)["records"]) == len(dataset) and "<data " not in page.read_text()


def test_report_supports_format_version_1(tmp_path):
    fixtures = factories.ROOT / "tests/formats/1"
    run = shutil.copytree(fixtures / "finished", tmp_path / "run")
    page = report(run, source=fixtures / "pets")
    assert page == run / "report.html" and page.read_text().count("<data ") == 18
    assert str(tmp_path) not in page.read_text() and str(fixtures) not in page.read_text()
    with (fixtures / "finished/suspects.csv").open() as file:
        assert [list(record.values())[:6] for record in read_suspects(run)] == list(csv.reader(file))[1:]
    assert [record["path"] for record in read_suspects(run)] == ["train/blue/02.png", "train/blue/14.png"]
    assert "--no-audit" in read_page_text(page)


@pytest.mark.parametrize("command", ["prune", "audit"])
def test_summary_has_no_local_path_and_its_command_reproduces_coreset(command, quick, audit_options, tmp_path):
    directory = factories.write_images(tmp_path / "photos", *(f"{row}.png" for row in range(30)), "excluded/0.png")
    (tmp_path / "labels.csv").write_text("file,kind\n" + "".join(f"{row}.png,{'abc'[row % 3]}\n" for row in range(30)))
    options = audit_options | {
        "labels": tmp_path / "labels.csv",
        "ignore": "excluded",
        "output_dir": tmp_path / "original",
    }
    if command == "prune":
        prune(directory, keep_rows=12, **quick | options)
    else:
        audit(directory, **options)
        select(tmp_path / "original", keep=0.4, seed=5)
    summary = summarize_run(load_run_state(tmp_path / "original"), None)
    assert str(tmp_path.parent) not in json.dumps(summary) + report(tmp_path / "original").read_text()
    assert not re.search("--window|--fit|--image-column|--label-column|--split", summary["command"])
    assert ("bf16" in summary["command"]) == (command == "prune")  # Its default depends on the hardware.
    shutil.copytree(quick["model"], "tiny-resnet")
    for line in summary["command"].splitlines():
        assert not cli.main(shlex.split(line)[1:])
    reproduced_run = "runs/photos" if command == "prune" else "run"
    assert (
        factories.read_score_table(reproduced_run)["in_coreset"] == factories.read_score_table("original")["in_coreset"]
    )


def test_extended_coreset_has_no_reproduction_command(run, tmp_path):
    prune(factories.make_splits(row_count=66), extend=run, output_dir=tmp_path / "extended")
    assert summarize_run(load_run_state(tmp_path / "extended"), None)["command"] is None


def test_summary_counts_decisions(run, tmp_path):
    (tmp_path / "decisions.csv").write_text("row,action,label\n0,relabel,blue\n1,keep,\n2,drop,\n")
    report(run, decisions=tmp_path / "decisions.csv")
    summary = summarize_run(load_run_state(run), None)
    table = factories.read_score_table(run)
    kept_counts = np.bincount(np.array([2, *table["label"][1:]])[table["in_coreset"]])
    assert (summary["relabelled"], summary["decided"]) == (1, 2)
    assert summary["classes"] == [
        [name, 20, count] for name, count in zip(factories.CLASS_NAMES, kept_counts, strict=True)
    ]


def test_noise_thumbnails_are_downscaled_to_byte_budget(run, monkeypatch):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8))
    monkeypatch.setattr(
        thumbnails, "load_previews", lambda run, split, rows, side: dict.fromkeys(rows, noise.resize((side, side)))
    )
    monkeypatch.setattr(thumbnails, "MAX_TOTAL_BYTES", 35_000)
    urls = thumbnails.encode_thumbnails_within_budget(
        load_run_state(run), {RowId("train", row): 1 for row in range(10)}
    )
    files = [base64.b64decode(url.partition(",")[2]) for url in urls.values()]
    assert max(map(len, files)) <= 3_500 and Image.open(io.BytesIO(files[0])).width > 64


@given(st.lists(st.integers(0, 4), max_size=30))
def test_interleave_classes_is_round_robin(labels):
    row_indices = np.arange(len(labels))[::-1]
    expected = sorted(row_indices, key=lambda row: labels[row + 1 :].count(labels[row]))
    assert interleave_classes(row_indices, np.array(labels, int)).tolist() == expected


def test_data_map_plots_every_row_and_colors_kept_rows(run):
    table = factories.read_score_table(run)
    points = data_map(run).axes[0].collections[0]
    expected = sorted(zip(table["variability"], table["confidence"], table["in_coreset"], strict=True))
    is_blue = points.get_facecolors()[:, 2] > 0.5
    assert sorted(zip(*np.transpose(points.get_offsets()).tolist(), is_blue.tolist(), strict=True)) == expected


def test_data_map_samples_large_dataset():
    values = np.random.default_rng(0).random(100_000)
    scored = datasets.Dataset.from_dict({"confidence": values, "variability": values / 2})
    assert (
        len(data_map(scored, keep=0.5, by="confidence").axes[0].collections[0].get_offsets()) == figures.MAX_POINT_COUNT
    )
    with pytest.raises(CoresetError, match="confidence and variability"):
        data_map(scored.remove_columns("confidence"))


@pytest.mark.parametrize("shape", [(1, 1000), (1000, 1)])
def test_report_shows_one_pixel_wide_image(shape, audit_options):
    files = factories.get_image_bytes(factories.make_dataset(12))
    files[0] = files[3] = factories.encode_image(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
    audit(factories.replace_images(factories.make_dataset(12), files), output_dir="run", **audit_options)
    urls = re.findall(r"data:image/jpeg;base64,([\w+/=]+)", report("run").read_text(encoding="utf-8"))
    sizes = [Image.open(io.BytesIO(base64.b64decode(url))).size for url in urls]
    assert ((384, 1) if shape[0] == 1 else (1, 384)) in sizes


def test_histograms_have_score_descriptions(run):
    assert f"Reliability {factories.read_manifest(run)['reliability']['du']:.2f}" in read_page_text(run / "report.html")
    assert f"{SCORES['aum'].description}. Low values mark hard rows." in read_page_text(run / "report.html")
