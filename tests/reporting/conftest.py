"""A run with every kind of finding, and a Chromium page that reviews it through the server or the report file."""

import re
import shutil
from contextlib import ExitStack

import pytest
from PIL import Image

from hf_coreset import audit, select
from tests.support import factories
from tests.support.review import CLASS_NAMES, DUPLICATE_COUNT, MARKUP_FILE, FileReview, ServerReview, make_image


@pytest.fixture(scope="session")
def shared_audited_run(tmp_path_factory, model):
    """108 training rows, with 15 duplicates, a leak, a conflict, a blank image and a label error. 60 are selected."""
    root = tmp_path_factory.mktemp("review") / "my photos"
    files = {f"train/{CLASS_NAMES[row % 3]}/{row:02d}.png": make_image(row, row) for row in range(90)}
    files |= {f"test/{CLASS_NAMES[row % 3]}/{row}.png": make_image(row, 2000 + row) for row in range(9)}
    files |= {
        f"train/{CLASS_NAMES[row % 3]}/duplicate-{row:02d}.png": make_image(row, row) for row in range(DUPLICATE_COUNT)
    }
    files[f"test/{CLASS_NAMES[0]}/leaked.png"] = make_image(30, 30)
    files[f"train/{CLASS_NAMES[1]}/conflict.png"] = make_image(33, 33)
    files[f"train/{CLASS_NAMES[2]}/{MARKUP_FILE}"] = factories.encode_image(Image.new("RGB", (16, 16), "white"))
    files[f"train/{CLASS_NAMES[0]}/mislabelled.png"] = make_image(1, 1000)
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    run = root.parent / "run"
    audit(root, output_dir=run, feature_model=model, feature_size=16)
    select(run, keep_rows=60, min_per_class=5, seed=3, export=False)
    return run


@pytest.fixture
def audited_run(shared_audited_run, tmp_path):
    return shutil.copytree(shared_audited_run, tmp_path / "my run")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not shutil.which("chromium"):
        pytest.skip("Needs Chromium on the PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """A browser page that fails the test on a script error, a console message, a dialog or an external request."""
    page = browser.new_context(viewport={"width": 1280, "height": 900}).new_page()
    errors = []
    page.context.set_default_timeout(30_000)
    page.on("pageerror", errors.append)
    page.on("console", errors.append)
    page.on("dialog", lambda dialog: (errors.append(dialog), dialog.dismiss()))
    local_url = re.compile(r"data:|blob:|file:.*\.html|http://127\.0\.0\.1:")
    page.on("request", lambda request: local_url.match(request.url) or errors.append(request.url))
    yield page
    page.context.close()
    assert errors == []


@pytest.fixture
def open_review(page):
    """Return a function that opens a run in `page`, from a "server" or a "file"."""
    with ExitStack() as stack:

        def open_run(kind, run):
            return FileReview(page, run) if kind == "file" else ServerReview(page, run, stack)

        yield open_run
        page.context.close()  # Before the server stops, so that no request fails.
