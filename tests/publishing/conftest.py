import shutil

import pytest

from hf_coreset import prune
from tests.support import factories
from tests.support.hub_factories import add_source_repo, mock_sleep


@pytest.fixture(autouse=True)
def sleep_durations(monkeypatch):
    return mock_sleep(monkeypatch)


@pytest.fixture
def source_id(hub):
    return add_source_repo(hub)


@pytest.fixture(scope="session")
def leaky_run_template(tmp_path_factory, quick):
    root = tmp_path_factory.mktemp("leaky")
    paths = [f"{'test' if row < 6 else 'train'}/{factories.CLASS_NAMES[row % 3]}/{row:02d}.png" for row in range(30)]
    factories.write_images(root / "pets", *paths)
    shutil.copy(root / "pets/test/red/00.png", root / "pets/train/red/06.png")
    prune(root / "pets", keep=0.5, output_dir=root / "run", **quick)
    return root


@pytest.fixture
def leaky_run(leaky_run_template, tmp_path):
    """A private copy of a run with one leaked test image. Pass `source="pets"` to use the copy of its dataset."""
    shutil.copytree(leaky_run_template, tmp_path, dirs_exist_ok=True)
    return tmp_path / "run"
