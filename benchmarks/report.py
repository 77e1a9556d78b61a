"""Time the review page in Chromium, from the server and from the report file, for a synthetic run with many findings.

Every audit flag is set on 1% of the rows. The file's images are noise, which compresses worst. The server reads the
dataset's own images, which are single pixels, so its times exclude decoding photos.
"""

import io
import shutil
import statistics
import tempfile
import time
from argparse import ArgumentParser
from pathlib import Path
from unittest.mock import patch

import datasets
import numpy as np
import pyarrow as pa
from PIL import Image
from playwright.sync_api import sync_playwright

from benchmarks.tables import print_header, print_row
from hf_coreset import select
from hf_coreset.algorithms.flags import Flag
from hf_coreset.algorithms.scores import SCORE_NAMES
from hf_coreset.console import silence_libraries
from hf_coreset.data.cache import Cache
from hf_coreset.data.score_columns import encode_flags
from hf_coreset.data.source import load_source
from hf_coreset.options import RunOptions
from hf_coreset.reporting import thumbnails
from hf_coreset.reporting.html_report import write_report
from hf_coreset.reporting.server.application import serve_session
from hf_coreset.reporting.server.session import ReviewSession
from hf_coreset.runs.creation import initialize_run
from hf_coreset.runs.manifest import Manifest, ModelRecord
from hf_coreset.runs.score_table import ScoreTable
from hf_coreset.runs.source_metadata import describe_source
from hf_coreset.runs.split_artifacts import DUPLICATE_GROUPS_FILE
from hf_coreset.runs.store import RunStore, load_run_state

CLASS_COUNT = 1000
IS_RENDERED = """() => {
  const thumbnails = [...document.querySelectorAll("#grid .thumbnail")];
  return thumbnails.length && thumbnails.every((thumbnail) => thumbnail.firstChild?.complete);
}"""
RNG = np.random.default_rng(0)


def create_noise_previews(run, split, row_indices, side):
    """Replace `load_previews`: a million photos would not fit on the disk, so the dataset holds single pixels."""
    return {index: Image.fromarray(RNG.integers(0, 256, (side, side, 3), np.uint8)) for index in row_indices}


def create_split(name, row_count):
    buffer = io.BytesIO()
    Image.new("RGB", (1, 1)).save(buffer, "PNG")
    labels = RNG.integers(CLASS_COUNT, size=row_count)
    paths = [f"{name}/class {label}/IMG_{index:07d}.png" for index, label in enumerate(labels)]
    images = pa.StructArray.from_arrays([pa.repeat(buffer.getvalue(), row_count), pa.array(paths)], ["bytes", "path"])
    label_feature = datasets.ClassLabel(names=[f"class {label}" for label in range(CLASS_COUNT)])
    info = datasets.DatasetInfo(features=datasets.Features(image=datasets.Image(), label=label_feature))
    return datasets.Dataset(pa.table({"image": images, "label": labels}), info, fingerprint=name)


def create_findings(row_count, rows_per_flag):
    """Return the flag and the duplicate group of every row. The leaks are in the groups 0 to `rows_per_flag` - 1."""
    shuffled_indices = RNG.permutation(row_count)[: len(Flag) * rows_per_flag]
    indices_by_flag = dict(zip(Flag, shuffled_indices.reshape(len(Flag), rows_per_flag), strict=True))
    flags = np.zeros(row_count, np.int8)
    for flag, row_indices in indices_by_flag.items():
        flags[row_indices] = flag
    offsets = np.arange(rows_per_flag)
    groups = np.full(row_count, -1)
    groups[indices_by_flag[Flag.LEAK]] = offsets
    groups[indices_by_flag[Flag.COPY]] = rows_per_flag + offsets
    groups[indices_by_flag[Flag.NONE]] = rows_per_flag + offsets  # The rows that the duplicates repeat.
    groups[indices_by_flag[Flag.CONFLICT]] = 2 * rows_per_flag + offsets // 2
    return flags, groups


def create_run(directory, row_count):
    """Write an audited run with random scores and a 50% coreset under `directory`, and return its state."""
    rows_per_flag = row_count // 100
    options = RunOptions(epochs=10, cache_dir=directory / "cache")
    splits = datasets.DatasetDict(train=create_split("train", row_count), test=create_split("test", rows_per_flag))
    source = load_source(splits, options, Cache.from_options(options))
    model = ModelRecord(name=options.model)
    manifest = Manifest(options=options, source=describe_source(source, options), model=model, is_audited=True)
    store = RunStore(directory / "run", source=source)
    initialize_run(store, manifest, source)
    store.artifacts.save_groups("test", DUPLICATE_GROUPS_FILE, np.arange(rows_per_flag))

    flags, groups = create_findings(row_count, rows_per_flag)
    columns = {name: RNG.random(row_count, np.float32) for name in (*SCORE_NAMES, "label_quality")}
    columns |= {"copy_group": groups, "suggested_label": RNG.integers(CLASS_COUNT, size=row_count)}
    run = store.build_state(manifest.replace_fields(is_finished=True), ScoreTable.from_scores(source.targets, columns))
    store.run_transaction(lambda: store.save_state(run.replace_columns({"audit_flag": encode_flags(flags)})))
    select(store.directory, keep=0.5, export=False)
    return load_run_state(store.directory)


def time_action(page, action):
    """Return the seconds until the page has rendered the list that `action` requests, with its images."""
    page.evaluate("document.querySelector('#grid')?.replaceChildren()")
    start_time = time.perf_counter()
    action()
    page.wait_for_function(IS_RENDERED, polling=10)
    return time.perf_counter() - start_time


def drag_on_map(page):
    box = page.locator("#map").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] - 20, box["y"] + box["height"] / 2)
    page.mouse.up()


def time_page(browser, url):
    """Return the seconds of each action by its name. Each one is the first after loading, so it fetches its columns."""
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    actions = {
        "Duplicates": lambda: page.click('[data-view="copy"]'),
        "Most uncertain": lambda: page.click('[data-view="uncertain"]'),
        "Filter by class": lambda: page.select_option('[name="class"]', "7"),
        "Filter by flag": lambda: page.select_option('[name="flag"]', "outlier"),
        "Filter by reason": lambda: page.select_option('[name="reason"]', "low_priority"),
        "Filter by decision": lambda: page.select_option('[name="decision"]', "undecided"),
        "Sort by a score": lambda: page.select_option('[name="sort"]', "score:el2n"),
        "Search by file name": lambda: page.fill("#search", "img_00"),
        "Select a region": lambda: drag_on_map(page),
    }
    load_seconds = []
    seconds = {}
    for name, action in actions.items():
        page.goto("about:blank")
        load_seconds.append(time_action(page, lambda: page.goto(url, wait_until="commit")))
        page.wait_for_load_state()
        page.wait_for_selector("#class-chart", state="attached")
        seconds[name] = time_action(page, action)
    seconds = {"First screen": statistics.median(load_seconds)} | seconds
    card = page.locator("#grid .card").first
    start_time = time.perf_counter()
    card.press("d")
    page.wait_for_selector('.card[data-mark="drop"]')
    seconds["Mark shown"] = time.perf_counter() - start_time
    page.wait_for_function("() => !document.querySelector('#save-status').textContent.match(/^Saving/)", polling=10)
    seconds["Mark saved, with the new coreset shown"] = time.perf_counter() - start_time
    page.close()
    return seconds


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    row_count = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as directory, silence_libraries(), sync_playwright() as playwright:
        run = create_run(Path(directory), row_count)
        start_time = time.perf_counter()
        with patch.object(thumbnails, "load_previews", create_noise_previews):
            path = write_report(run, None)
        write_seconds = time.perf_counter() - start_time
        megabytes = path.stat().st_size / 1e6
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        file_seconds = time_page(browser, path.as_uri())
        start_time = time.perf_counter()
        with serve_session(ReviewSession(load_run_state(run.directory), None), 0) as guard:
            start_seconds = time.perf_counter() - start_time
            server_seconds = time_page(browser, guard.url)
    finding_count = sum(run.table.count_findings().values())
    print(f"{row_count:,} rows with {finding_count:,} findings. report.html has {megabytes:.1f} MB.")
    print_header("Step", "review", "report.html")
    print_row("Start the server, or write the file", f"{start_seconds:.1f} s", f"{write_seconds:.1f} s")
    for name, seconds in server_seconds.items():
        print_row(name, f"{seconds:.2f} s", "" if name.startswith("Mark saved") else f"{file_seconds[name]:.2f} s")


if __name__ == "__main__":
    main()
