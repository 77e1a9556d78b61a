"""The Hugging Face libraries read their settings at import, so the mock Hub starts first."""

import atexit
import gc
import json
import multiprocessing
import os
import shutil
import tempfile
import threading
import uuid

import pytest

from tests.support.mock_hub import MockHub

HUB = MockHub()
HOME = tempfile.mkdtemp(prefix="hf-coreset-tests-")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
os.environ |= HUB.get_environment(use_xet=True)
os.environ |= {"HF_HOME": HOME, "OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ.pop("HF_HUB_OFFLINE", None)
if not os.environ.get("HF_CORESET_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Many tests compare bit for bit, which is reproducible only on a CPU.

import datasets  # noqa: E402
import hypothesis  # noqa: E402
import transformers  # noqa: E402

from tests.support import factories  # noqa: E402

# Each training ends with a garbage collection, which is faster with the libraries' objects frozen.
transformers.Trainer  # noqa: B018
gc.freeze()
atexit.register(gc.unfreeze)  # Extension modules report frozen objects as leaks at exit.

# Otherwise each data loader worker imports torch and transformers again, in every epoch.
multiprocessing.set_forkserver_preload(["hf_coreset.scoring.callback", "tests.support.factories"])
datasets.config.USE_PARQUET_EXPORT = False
hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hub():
    yield HUB
    HUB.reset()


@pytest.fixture
def stall_request(hub, monkeypatch):
    """Return a function that stalls the next request to an endpoint, and returns a check that the client gave up."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT", 0.25)
    test_finished = threading.Event()
    request_stalled = threading.Event()

    def block_request():
        request_stalled.set()
        test_finished.wait(60)
        request_stalled.clear()
        raise ConnectionAbortedError

    def stall_endpoint(endpoint):
        hub.faults.append((endpoint, block_request))
        return request_stalled.is_set

    yield stall_endpoint
    test_finished.set()


@pytest.fixture
def repo_id():
    return f"me/repo-{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models") / "tiny-resnet"
    factories.make_resnet().save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="session")
def quick(model):
    """Options that train a tiny model in under a second."""
    return {"model": model, "image_size": 16, "epochs": 3, "batch_size": 16, "learning_rate": 0.01}


@pytest.fixture(scope="session")
def session_run(tmp_path_factory, quick):
    from hf_coreset import prune

    directory = tmp_path_factory.mktemp("pruned") / "run"
    prune(factories.make_splits(), keep=0.5, output_dir=directory, **quick)
    return directory


@pytest.fixture
def run(session_run, tmp_path):
    """A private copy of a run with 30 of 60 rows selected."""
    return shutil.copytree(session_run, tmp_path / "run")


@pytest.fixture(scope="session")
def session_pets_directory(tmp_path_factory, quick):
    from hf_coreset import prune

    directory = tmp_path_factory.mktemp("pets")
    factories.write_class_directories(directory / "pets" / "train")
    for row in range(6):
        factories.write_image(
            directory / "pets" / "test" / factories.CLASS_NAMES[row % 3] / f"t{row}.png", row, 100 + row
        )
    prune(directory / "pets", keep=0.5, output_dir=directory / "run", **quick)
    return directory


@pytest.fixture
def pets_run(session_pets_directory, tmp_path):
    """`pets`, with 36 training and 6 test images in class directories, and its `run`, with 18 selected."""
    shutil.copytree(session_pets_directory, tmp_path, dirs_exist_ok=True)
    manifest = factories.read_manifest("run")
    manifest["source"]["origin"]["location"] = str(tmp_path / "pets")
    (tmp_path / "run" / "run.json").write_text(json.dumps(manifest))
    return tmp_path / "run"


@pytest.fixture
def no_training(monkeypatch):
    import transformers

    monkeypatch.setattr(transformers.Trainer, "train", lambda *args, **kwargs: pytest.fail("Training began."))
