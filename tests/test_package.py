"""The package's contents, import structure and public documentation."""

import ast
import graphlib
import inspect
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

import hf_coreset
from tests.support import factories

PACKAGE_DIRECTORY = factories.ROOT / "hf_coreset"
# A layer imports only from itself and the layers before it. Names in one string share a layer.
LAYERS = [
    "errors formatting distributed console storage private_api",
    "algorithms",
    "options option_parsing config devices",
    *("gradients", "hub", "images", "data", "preprocessing", "recording", "training", "runs"),
    *("auditing selection", "scoring", "comparison", "reporting", "publishing", "commands"),
    "__init__ cli __main__",
]


@pytest.fixture(scope="module")
def imports_by_module():
    """The absolute names that each module imports, including those inside functions and under TYPE_CHECKING."""
    imports = {}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        names = set()
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 12))):
            if isinstance(node, ast.ImportFrom):
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
        imports[".".join(path.relative_to(factories.ROOT).with_suffix("").parts)] = names
    return imports


def test_wheel_contains_every_package_file():
    (wheel,) = WheelBuilder(str(factories.ROOT)).build(directory=str(Path.cwd()), versions=["standard"])
    paths = [path for path in PACKAGE_DIRECTORY.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    expected = {path.relative_to(factories.ROOT).as_posix() for path in paths}
    assert {"hf_coreset/py.typed", "hf_coreset/templates/card.md"} <= expected <= set(zipfile.ZipFile(wheel).namelist())


def test_modules_import_only_from_lower_layers(imports_by_module):
    levels = {name: level for level, layer in enumerate(LAYERS) for name in layer.split()}
    violations = [
        (module, name)
        for module, names in imports_by_module.items()
        for name in names & imports_by_module.keys()
        if levels[name.split(".")[1]] > levels[module.split(".")[1]]
    ]
    assert violations == []


def test_modules_have_no_import_cycle(imports_by_module):
    graph = {module: names & imports_by_module.keys() for module, names in imports_by_module.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)  # Raises CycleError otherwise.


def test_algorithms_import_no_model_or_dataset_library(imports_by_module):
    modules = [module for module in imports_by_module if module.startswith("hf_coreset.algorithms.")]
    libraries = {name.split(".")[0] for module in modules for name in imports_by_module[module]}
    assert "numpy" in libraries
    assert libraries.isdisjoint(["torch", "datasets", "PIL", "huggingface_hub"])


@pytest.mark.parametrize("name", [name for name in hf_coreset.__all__ if name.islower()])
def test_public_function_documents_its_arguments_and_result(name):
    docstring = inspect.getdoc(getattr(hf_coreset, name)).replace("**", "")
    assert all(f"\n{section}:\n" in docstring for section in ("Args", "Returns", "Example"))
    for parameter in inspect.signature(getattr(hf_coreset, name)).parameters:
        assert f"\n    {parameter}: " in docstring.replace("    **", "    ")
