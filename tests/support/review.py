"""Drive the review page in Chromium, in the same way for the server and for the report file."""

import csv
import shlex
from pathlib import Path

import numpy as np

from hf_coreset import cli, report
from hf_coreset.reporting.server.application import serve_session
from hf_coreset.reporting.server.session import ReviewSession
from hf_coreset.runs.store import load_run_state
from tests.support import factories

MARKUP, FORMULA, TEMPLATE = CLASS_NAMES = ["<img src=x onerror=alert(1)>", '=SUM(A1), "b"', "{{7*7}} <!-- é"]
MARKUP_FILE = "<b onmouseover=alert(1)>&amp; $x.png"
DUPLICATE_COUNT = 15


def make_image(label, seed):
    """Return a noise image whose tint is strong enough for an untrained backbone to separate the classes."""
    pixels = np.random.default_rng(seed).integers(0, 120, (16, 16, 3), np.uint8)
    pixels[..., label % 3] += 130
    return factories.encode_image(pixels)


def get_row_index(card):
    return int(card.get_attribute("data-row"))


def expect(locator):
    """Return Playwright's assertions on `locator`, with a timeout that suits a busy machine."""
    from playwright import sync_api

    sync_api.expect.set_options(timeout=30_000)
    return sync_api.expect(locator)


class Review:
    def __init__(self, page, run, url):
        self.page = page
        self.run = run
        self.url = url
        page.goto(url)
        self.wait_for_list()

    def wait_for_list(self):
        self.page.wait_for_selector('#results[aria-busy="false"]')

    def open_view(self, key):
        self.page.click(f'[data-view="{key}"]')
        self.wait_for_list()

    def set_filters(self, **values):
        for name, value in values.items():
            self.page.select_option(f'#filters [name="{name}"]', value)
        self.wait_for_list()

    def find_card(self, view, file):
        self.open_view(view)
        return self.page.locator("#grid .card").filter(has=self.page.get_by_text(file)).first

    def list_rows(self, selector=".card:not(.reference)"):
        """Return the row indices on the current page."""
        self.wait_for_list()
        return self.page.locator(f"#grid {selector}").evaluate_all("cards => cards.map(card => +card.dataset.row)")

    def list_all_rows(self):
        rows = self.list_rows()
        while self.page.locator(".pager .next").first.is_enabled():
            self.page.keyboard.press("n")
            rows += self.list_rows()
        return rows


class ServerReview(Review):
    def __init__(self, page, run, stack):
        guard = stack.enter_context(serve_session(ReviewSession(load_run_state(run), None), 0))
        super().__init__(page, run, guard.url)

    def apply_marks(self):
        """Wait until the marks are in the run, and return its score table."""
        expect(self.page.locator("#save-status")).to_have_text("All marks are saved")
        return factories.read_score_table(self.run)


class FileReview(Review):
    def __init__(self, page, run):
        super().__init__(page, run, report(run).as_uri())

    def download_decisions(self):
        with self.page.expect_download() as event:
            self.page.get_by_role("button", name="Download decisions").click()
        path = Path(event.value.suggested_filename)
        event.value.save_as(path)
        with path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def apply_marks(self):
        """Download the marks, run the displayed commands, open the new report, and return the run's score table."""
        self.download_decisions()
        for line in self.page.inner_text("#after-download pre").splitlines():
            assert not cli.main(shlex.split(line.replace("~/Downloads/", ""))[1:])
        self.page.reload()
        self.wait_for_list()
        assert self.page.is_hidden("#download")
        return factories.read_score_table(self.run)
