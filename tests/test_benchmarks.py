"""The benchmarks use the package's internals and are too slow for the suite, so check that their names resolve."""

import importlib
import pkgutil

import pytest

import benchmarks

MODULE_NAMES = sorted(module.name for module in pkgutil.iter_modules(benchmarks.__path__))
# These modules import the libraries of the `bench` extra, which the `dev` extra does not install.
PEER_LIBRARY_MODULES = ("duplicates", "label_errors")


@pytest.mark.parametrize("name", [name for name in MODULE_NAMES if name not in PEER_LIBRARY_MODULES])
def test_benchmark_module_imports(name):
    importlib.import_module(f"benchmarks.{name}")


def test_selection_constant_patches_have_existing_targets():
    from benchmarks.selection_constants import create_patches

    for variant_patch in create_patches().values():
        with variant_patch:  # Raises AttributeError if the patched name does not exist.
            pass
