import re
import shlex

import pytest

from hf_coreset import compare, prune
from hf_coreset.cli import parse_command_line
from hf_coreset.option_parsing import read_recipe
from tests.support import factories

RECIPE_PATHS = sorted((factories.ROOT / "recipes").glob("*.yaml"))
for_each_recipe = pytest.mark.parametrize("path", RECIPE_PATHS, ids=lambda path: path.stem)


@for_each_recipe
def test_recipe_runs_on_tiny_dataset(path, quick):
    recipe = read_recipe(path)
    schedule = {name: value for name, value in {"window": 2, "score_epoch": 1}.items() if name in recipe}
    coreset = prune(factories.make_splits(), config=path, output_dir="run", runs=2, **schedule, **quick)
    assert len(coreset["train"]) == round(60 * recipe["keep"])
    assert "verdict" in compare("run", config=path, seeds=1, **quick)["results"][1]


@for_each_recipe
def test_commands_in_recipe_comments_parse(path, monkeypatch):
    monkeypatch.chdir(factories.ROOT)
    commands = re.findall(r"(?:hf-coreset|-m hf_coreset) (.*)", path.read_text())
    command_lines = [parse_command_line(shlex.split(command)) for command in commands]
    assert command_lines[0].arguments == [read_recipe(path)["dataset"]]
