"""Verify the documentation's code examples, commands and links, and that its generated pages are current."""

import re
import shlex
from pathlib import Path

import pytest
from transformers import Trainer

import hf_coreset
from docs.generate_reference import render_pages
from hf_coreset import prune
from hf_coreset.cli import parse_command_line
from hf_coreset.options import TrainingOptions
from tests.support import factories

DOCS_DIRECTORY = factories.ROOT / "docs"
API_PAGE = DOCS_DIRECTORY / "api.md"
USER_PAGES = [factories.ROOT / "README.md", *sorted(DOCS_DIRECTORY.glob("*.md"))]
ALL_PAGES = [*USER_PAGES, factories.ROOT / "CONTRIBUTING.md", factories.ROOT / "CHANGELOG.md"]


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.fixture
def default_model(model):
    """Link the tiny model under the default model's name, because a local directory takes precedence over the Hub."""
    Path("timm").mkdir()
    Path(TrainingOptions().model).symlink_to(model)


# The API page's examples are fragments. test_tutorial.py runs the snippet that needs an image processor.
SNIPPETS = [
    pytest.param(snippet, id=page.name)
    for page in USER_PAGES
    for snippet in extract_code_blocks(page, "python")
    if page != API_PAGE and "processor" not in snippet
]


@pytest.mark.parametrize("snippet", SNIPPETS)
def test_python_snippet_runs(snippet, hub, default_model, run):
    splits = factories.make_splits(row_count=30)
    files = {f"data/{name}-0.parquet": factories.encode_parquet(split) for name, split in splits.items()}
    hub.add_repo("uoft-cs/cifar10", files)
    if "apply_scores" in snippet:
        prune("uoft-cs/cifar10", epochs=3, scores_only=True, push_to_hub="me/scores")
    if "load_run" in snippet:
        run.rename("RUN")
    predefined_variables = {
        "Trainer": Trainer,
        "model": factories.make_resnet(),
        "args": factories.make_training_arguments(),
        "train": factories.make_tensor_dataset(),
    }
    namespace = dict(predefined_variables)
    exec(snippet, namespace)
    assert len(namespace) > len(predefined_variables) + 2


@pytest.mark.parametrize("page", USER_PAGES, ids=lambda page: page.name)
def test_shell_commands_parse(page, monkeypatch):
    monkeypatch.chdir(factories.ROOT)
    script = "\n".join(extract_code_blocks(page, "sh"))
    for command in re.findall(r"(?:^hf-coreset|-m hf_coreset) (.*)", script, re.MULTILINE):
        assert parse_command_line(shlex.split(command, comments=True))


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        assert not anchor or anchor in list_anchors(path)


def test_documented_benchmark_modules_exist():
    text = (DOCS_DIRECTORY / "benchmarks.md").read_text(encoding="utf-8")
    module_names = set(re.findall(r"-m benchmarks\.(\w+)", text))
    assert module_names
    assert module_names <= {path.stem for path in (factories.ROOT / "benchmarks").glob("*.py")}


def test_generated_pages_are_current():
    for file_name, expected_content in render_pages().items():
        assert (DOCS_DIRECTORY / file_name).read_text(encoding="utf-8") == expected_content, "Run `make docs`."


def test_api_page_lists_every_public_name():
    assert {name.lower() for name in hf_coreset.__all__} <= set(list_anchors(API_PAGE))


def test_api_page_examples_compile():
    for example in extract_code_blocks(API_PAGE, "python"):
        compile(example, API_PAGE, "exec")
