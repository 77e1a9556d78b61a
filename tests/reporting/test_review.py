"""The review page in Chromium, from the server and from the report file: from marking a row to the coreset."""

import json
import shutil

import datasets
import numpy as np
import pytest

from hf_coreset import add_score, load_run, report, select
from hf_coreset.reporting import embedded_data
from hf_coreset.runs.store import load_run_state
from hf_coreset.storage import compute_digest
from tests.support import factories
from tests.support.decisions import write_decisions_file
from tests.support.review import (
    CLASS_NAMES,
    DUPLICATE_COUNT,
    FORMULA,
    MARKUP,
    MARKUP_FILE,
    TEMPLATE,
    Review,
    expect,
    get_row_index,
    make_image,
)

pytestmark = pytest.mark.filterwarnings("ignore:The decisions keep")
both_sources = pytest.mark.parametrize("kind", ["server", "file"])


def get_paths(container):
    return container.locator(".path").all_inner_texts()


def list_decisions(table, action):
    return [row for row, decision in enumerate(table["decision"]) if decision == action]


@both_sources
def test_marks_determine_the_coreset_and_can_be_undone(kind, open_review, audited_run, page):
    review = open_review(kind, audited_run)
    mislabelled = review.find_card("wrong_label", "mislabelled.png")
    mislabelled_row = get_row_index(mislabelled)
    mislabelled.press("s")
    mislabelled.press("k")
    blank = review.find_card("blank", MARKUP_FILE)
    blank_row = get_row_index(blank)
    blank.get_by_role("button", name="Keep").click()
    blank.press("r")
    page.keyboard.press("ArrowDown")  # From the first class to the second.
    page.keyboard.press("Enter")
    conflict = review.find_card("conflict", "conflict.png")
    assert get_paths(page.locator("#grid")) == [f"train/{MARKUP}/33.png", f"train/{FORMULA}/conflict.png"]
    correct_row, conflict_row = review.list_rows()
    conflict.press("r")
    page.keyboard.type("<img")
    page.keyboard.press("Enter")
    expect(page.locator('[data-view="conflict"] small')).to_have_text("done")
    leak = review.find_card("leak", "30.png")
    assert get_paths(page.locator("#grid")) == [f"train/{MARKUP}/30.png", f"test/{MARKUP}/leaked.png"]
    assert page.locator("#grid").get_by_role("button", name="Drop").count() == 1
    leak.press("k")
    assert "evaluation split" in leak.locator(".warning").inner_text() and "1 leak" in page.inner_text("#status-bar")
    page.locator("#status-bar").get_by_role("button", name="Undo").click()

    table = review.apply_marks()
    assert list_decisions(table, "keep") == sorted([mislabelled_row, blank_row])
    new_labels = {row: CLASS_NAMES[label] for row, label in enumerate(table["new_label"]) if label is not None}
    assert new_labels == {mislabelled_row: FORMULA, blank_row: FORMULA, conflict_row: MARKUP}
    is_kept = [table["in_coreset"][row] for row in (mislabelled_row, blank_row, correct_row, conflict_row)]
    assert is_kept == [True, True, True, False] and sum(table["in_coreset"]) == 60
    coreset = factories.read_manifest(audited_run)["coresets"]["default"]
    assert (coreset["seed"], coreset["min_per_class"]) == (3, 5)

    page.reload()
    blank = review.find_card("decided", MARKUP_FILE)
    assert blank.locator(".badge").inner_text() == "keep, relabel" and blank.locator(".status").inner_text() == "kept"
    blank.get_by_role("button", name="Undo").click()
    page.locator(f'.card[data-row="{mislabelled_row}"]').get_by_role("button", name="Keep").click()  # Only the keep.
    table = review.apply_marks()
    assert list_decisions(table, "keep") == [] and not table["in_coreset"][blank_row]
    assert [table["new_label"][row] for row in (blank_row, mislabelled_row)] == [None, 1]
    expect(review.find_card("blank", MARKUP_FILE).locator(".status")).to_have_text("dropped: blank")


@both_sources
def test_dropping_duplicates_never_loses_an_image(kind, open_review, audited_run, page):
    select(audited_run, keep="clean", export=False)
    review = open_review(kind, audited_run)
    review.open_view("copy")
    duplicates = review.list_all_rows()
    assert len(duplicates) == DUPLICATE_COUNT
    review.open_view("copy")
    originals = review.list_rows(".reference")
    page.locator("#grid .reference").first.press("d")  # An original, which promotes its duplicate.
    for _ in range(12):  # The last one is on the second page.
        page.keyboard.press("d")
    expect(page.locator('[data-view="copy"] small')).to_have_text("2 left")
    page.locator(".accept").first.click()
    expect(page.locator('[data-view="copy"] small')).to_have_text("done")
    page.keyboard.press("z")
    expect(page.locator('[data-view="copy"] small')).to_have_text("2 left")
    page.keyboard.press("p")
    page.keyboard.press("a")
    expect(page.locator("#status-bar .message")).to_have_text("Nothing on this page is left to review.")
    review.find_card("conflict", "conflict.png").press("d")
    page.keyboard.press("a")
    correct_row, conflict_row = review.list_rows()

    table = review.apply_marks()
    assert list_decisions(table, "drop") == sorted([originals[0], *duplicates[1:13], conflict_row])
    assert all(table["in_coreset"][row] for row in [duplicates[0], *originals[1:], correct_row])


@both_sources
def test_filters_sorting_and_map_match_the_run(kind, open_review, run, page):
    add_score(run, "mine", np.r_[1e30, np.nan, np.random.default_rng(0).normal(size=58)])
    select(run, decisions=write_decisions_file("5,drop", header="row,action"), export=False)
    frame = load_run(run)["train"].remove_columns("img").to_pandas()
    review = open_review(kind, run)
    review.set_filters(sort="score:mine", order="descending")
    assert review.list_all_rows() == frame.sort_values("mine", ascending=False).row.tolist()
    assert "add_score" in page.inner_text("#score-description")
    review.set_filters(sort="", order="", reason="low_priority", **{"class": "1"})
    assert review.list_rows() == frame.query("drop_reason == 'low_priority' and label == 1").row.tolist()
    page.go_back()
    assert page.input_value('[name="class"]') == ""
    assert review.list_all_rows() == frame.query("drop_reason == 'low_priority'").row.tolist()
    review.set_filters(reason="", decision="drop")
    assert review.list_rows() == [5] and page.inner_text("#grid .status") == "dropped: decision"
    review.set_filters(decision="", score="mine")
    page.fill('[name="max"]', "-0.5")
    expect(page.locator("#grid .card")).to_have_count(len(frame.query("mine <= -0.5")))
    assert review.list_rows() == frame.query("mine <= -0.5").row.tolist()
    page.click("#clear-filters")
    page.fill("#search", "7.PNG")
    expect(page.locator("#grid .card")).to_have_count(6)
    assert review.list_rows() == [7, 17, 27, 37, 47, 57]

    review.open_view("outlier")
    box = page.locator("#map").bounding_box()
    page.mouse.move(box["x"] + 2, box["y"] + 2)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] + 5, box["y"] + 10 + (box["height"] - 34) / 2)  # Without the margins.
    page.mouse.up()
    midpoint = (frame.confidence.min() + frame.confidence.max()) / 2
    assert review.list_all_rows() == frame.row[frame.confidence > midpoint].tolist()

    review.open_view("easiest")
    assert set(review.list_rows()[:3]) == set(frame.groupby("label").aum.idxmax())
    expect(page.locator("#class-chart tr")).to_have_count(4)
    header, *lines = [line.locator("th, td").all_text_contents() for line in page.locator("#class-chart tr").all()]
    expected = frame.query("drop_reason == 'low_priority'").groupby("label").size().tolist()
    assert [int(cells[header.index("low priority")]) for cells in lines] == expected
    assert "1 extreme value" in page.text_content(".histograms figure:last-child")


@both_sources
def test_viewer_explains_low_priority_and_marks_across_pages(kind, open_review, run, page):
    review = open_review(kind, run)
    review.set_filters(reason="low_priority")
    row = review.list_rows()[0]
    frame = load_run(run)["train"].remove_columns("img").to_pandas()
    members = frame[frame.label == frame.label[row]]
    rank = (members.auto_priority >= frame.auto_priority[row]).sum()
    explanation = page.locator(".explanation").first.inner_text()
    assert f"ranks {rank} of 20" in explanation and f"only {members.in_coreset.sum()} fit" in explanation
    page.get_by_role("button", name="Similar kept rows").first.click()
    expect(page.locator(".similar img")).to_have_count(4)
    features = load_run_state(run).dataset.load_features("train").open_array("features")[np.arange(60)].astype(float)
    features = (features - features.mean(0)) / (features.std(0) + 0.1 * features.std(0).mean())
    is_candidate = frame.in_coreset & (frame.label == frame.label[row])
    cosines = np.where(is_candidate, features @ features[row] / np.linalg.norm(features, axis=1), -np.inf)
    assert [*map(get_row_index, page.locator(".similar figure").all())] == np.argsort(-cosines)[:4].tolist()
    page.keyboard.press("Escape")

    review.open_view("all")
    page.locator("#grid .thumbnail").last.click()
    page.keyboard.press("d")
    page.keyboard.press("k")
    expect(page.locator("#viewer .card")).to_have_attribute("data-row", "25")
    page.keyboard.press("Escape")
    expect(page.locator("#grid .card:focus")).to_have_attribute("data-row", "25")
    page.locator(".pager .next").last.click()
    page.keyboard.press("d")  # The keys work after paging with the pointer.
    expect(page.locator("#status-bar .message")).to_have_text("Dropped row 48.")
    table = review.apply_marks()
    assert (list_decisions(table, "drop"), list_decisions(table, "keep")) == ([23, 48], [24])


def test_server_shows_changes_of_other_tabs_and_commands_and_updates_the_export(open_review, audited_run, page):
    select(audited_run, keep=1)
    review = open_review("server", audited_run)
    other_page = page.context.new_page()
    other_review = Review(other_page, audited_run, review.url)
    row = get_row_index(review.find_card("wrong_label", "mislabelled.png"))
    other_review.find_card("wrong_label", "mislabelled.png").press("k")
    page.locator(f'.card[data-row="{row}"]').press("s")
    select(audited_run, decisions=write_decisions_file("0,drop", header="row,action"))
    for tab in (page, other_page):
        expect(tab.locator(f'.card[data-row="{row}"] .badge')).to_have_text("keep, relabel")
        expect(tab.locator("#size")).to_contain_text("107 of 108 rows kept")
    review.apply_marks()
    expect(page.locator("#export-status")).to_be_empty()
    exported = datasets.load_dataset(str(audited_run / "coreset"), split="train")
    labels = dict(zip(factories.get_image_bytes(exported, "image"), exported["label"], strict=True))
    assert len(exported) == 107 and CLASS_NAMES[labels[make_image(1, 1000)]] == FORMULA


def test_older_report_keeps_marks_of_newer_one_and_applied_undo_is_cleared(open_review, audited_run, page, monkeypatch):
    monkeypatch.setattr(embedded_data, "MAX_IMAGE_COUNT", 16)
    old_page = page.context.new_page()
    old_review = Review(old_page, audited_run, report(audited_run).as_uri())
    old_review.open_view("copy")
    first_rows = old_review.list_rows()
    assert f"{len(first_rows)} of {DUPLICATE_COUNT}" in old_page.inner_text("#list-title")
    assert "hf-coreset review" in old_page.inner_text("#truncation")
    lines = [f"{row},drop" for row in first_rows]
    select(audited_run, decisions=write_decisions_file(*lines, header="row,action"), export=False)

    review = open_review("file", audited_run)
    review.open_view("decided")
    undone_row = review.list_rows()[0]
    page.locator("#grid .card").first.press("u")
    review.open_view("copy")
    new_row = next(row for row in review.list_rows() if row not in first_rows)  # The next report continues.
    page.locator(f'.card[data-row="{new_row}"]').press("k")
    expect(old_page.locator("#save-status")).to_have_text("2 new marks")
    old_review.find_card("blank", MARKUP_FILE).press("d")
    expect(page.locator("#save-status")).to_have_text("3 new marks")
    monkeypatch.setattr(embedded_data, "MAX_IMAGE_COUNT", 1)  # The last report does not list the undone row.
    table = review.apply_marks()
    assert table["decision"][undone_row] is None and table["decision"][new_row] == "keep"


def test_marks_of_earlier_release_are_imported_and_scoped_to_one_run(open_review, audited_run, page):
    review = open_review("file", audited_run)
    row = get_row_index(review.find_card("blank", MARKUP_FILE))
    key = "hf-coreset:" + compute_digest(str(audited_run.resolve()), load_run_state(audited_run).manifest.source.digest)
    file = f"train/{TEMPLATE}/{MARKUP_FILE}"
    mark = {"row": row, "file": file, "action": "relabel", "label": FORMULA, "stored": f'[null,["{TEMPLATE}"]]'}
    applied_mark = mark | {"row": 0, "action": "undo", "stored": json.dumps(["drop", [MARKUP]])}
    marks = json.dumps({f"hash:{row}": mark, "hash:0": applied_mark})
    page.evaluate("([key, marks]) => localStorage.setItem(key, marks)", [key, marks])
    page.reload()
    assert review.download_decisions() == [{"row": str(row), "file": file, "action": "relabel", "label": f"'{FORMULA}"}]
    entry = json.loads(page.evaluate("key => localStorage.getItem(key)", f"{key}:mark:{row}"))
    assert entry.pop("time") and entry == {  # Browsers hold this format, so it must not change.
        **{"file": file, "action": None, "label": 1, "stored": [None, -1]},
        **{"needsUndo": False, "isDownloaded": True},
    }
    page.locator("#grid .card").press("u")  # The downloaded file may have been applied.
    assert [record["action"] for record in review.download_decisions()] == ["undo"]
    open_review("file", shutil.copytree(audited_run, audited_run.with_name("other")))
    assert page.is_hidden("#status-bar")


def test_phone_layout_has_whole_paths_large_targets_and_paging_below_the_list(open_review, audited_run, page):
    page.set_viewport_size({"width": 360, "height": 640})
    review = open_review("file", audited_run)
    review.open_view("copy")
    page.locator("#grid .card").first.get_by_role("button", name="Drop").click()
    assert page.locator("#verdict").bounding_box()["y"] < 640
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert all(name in page.inner_text("body") for name in CLASS_NAMES)
    expect(page.locator("#grid img")).to_have_count(24)
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator(".path").evaluate_all(
        "paths => paths.every(path => path.scrollHeight <= path.clientHeight + 1)"
    )
    controls = page.locator("button:visible, select:visible, input:visible")
    assert controls.evaluate_all("all => Math.min(...all.flatMap(one => [one.offsetWidth, one.offsetHeight]))") >= 44
    assert page.locator(".pager").last.bounding_box()["y"] > page.locator("#grid .card").last.bounding_box()["y"]
    page.locator(".pager .next").last.click()
    expect(page.locator("#grid .entry")).to_have_count(3)
    expect(page.locator("#grid .card").first).to_be_in_viewport()
