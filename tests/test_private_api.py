"""Each private API of another library behaves as private_api.py assumes."""

import ast
import inspect
import sys
from pathlib import Path

import datasets
import pytest
import torch
from accelerate import Accelerator
from accelerate.hooks import ModelHook, add_hook_to_module
from accelerate.state import AcceleratorState
from kernels import use_kernel_forward_from_hub, use_kernelized_func
from transformers import Trainer, TrainerCallback
from transformers.activations import GELUActivation

from hf_coreset import private_api
from tests.support import factories
from tests.support.mock_kernels import ApproximateGelu, load_vit, map_gelu


def make_trainer(trainer_class=Trainer, **arguments):
    """Return a Trainer that trains for one step."""
    training_arguments = factories.make_training_arguments(max_steps=1, **arguments)
    return trainer_class(factories.make_resnet(), training_arguments, train_dataset=factories.make_tensor_dataset(8))


def test_get_row_indices():
    dataset = datasets.Dataset.from_dict({"x": [0, 1, 2, 3]})
    assert private_api.get_row_indices(dataset) is None
    assert private_api.get_row_indices(dataset.select([3, 0, 2]).select([2, 0])).to_pylist() == [2, 3]


def test_get_fingerprint():
    dataset = datasets.Dataset.from_dict({"x": [0, 1, 2, 3]})
    fingerprint = private_api.get_fingerprint(dataset.select([3, 0]))
    assert isinstance(fingerprint, str)
    assert fingerprint == private_api.get_fingerprint(dataset.select([3, 0]))
    assert fingerprint != private_api.get_fingerprint(dataset.select([0, 3]))


def test_remove_unused_columns():
    dataset = factories.make_tensor_dataset(3).add_column("note", ["x"] * 3)
    assert private_api.remove_unused_columns(make_trainer(), dataset).column_names == ["pixel_values", "label"]


def test_iterate_train_calls():
    class StackInspector(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            calls.extend(private_api.iterate_train_calls())

    calls = []
    trainer = make_trainer(save_strategy="steps")
    trainer.add_callback(StackInspector())
    trainer.train()
    trainer.train(resume_from_checkpoint=True)
    assert calls == [(trainer, None), (trainer, "out/checkpoint-1")]


def test_get_checkpoint_directory():
    class SaveObservingTrainer(Trainer):
        def save_model(self, *args, **kwargs):
            super().save_model(*args, **kwargs)
            directories.append(private_api.get_checkpoint_directory(*args, **kwargs))
            assert not Path("out/checkpoint-1/trainer_state.json").exists() or len(directories) > 1

    directories = []
    trainer = make_trainer(SaveObservingTrainer, save_strategy="steps")
    trainer.train()
    trainer.save_model("final")
    assert directories == [Path("out/checkpoint-1"), None]


def test_use_one_gpu():
    arguments = factories.make_training_arguments()
    arguments._n_gpu = 4
    assert arguments.train_batch_size == 32
    private_api.use_one_gpu(arguments)
    assert (arguments.n_gpu, arguments.train_batch_size) == (1, 8)


@pytest.mark.parametrize("should_skip", [False, True])
def test_skip_gradient_norm(should_skip):
    trainer = make_trainer(max_grad_norm=0, logging_steps=1)
    if should_skip:
        private_api.skip_gradient_norm(trainer)
    trainer.train()
    logged_norm = trainer.state.log_history[0].get("grad_norm")
    assert logged_norm is None if should_skip else logged_norm > 0


def test_unwrap_compiled_model():
    model = torch.nn.Linear(2, 2)
    assert private_api.unwrap_compiled_model(torch.compile(model, backend="eager")) is model
    assert private_api.unwrap_compiled_model(model) is model


def test_get_original_forward():
    model = torch.nn.Linear(2, 2)
    inputs = torch.full((1, 2), 1.001)
    expected = model(inputs)
    assert private_api.get_original_forward(model) is None
    AcceleratorState._reset_state(True)
    try:
        Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    finally:
        AcceleratorState._reset_state(True)
    assert not torch.equal(model(inputs), expected)
    assert torch.equal(private_api.get_original_forward(model)(inputs), expected)


@pytest.mark.parametrize("has_accelerate_hook", [False, True])
def test_get_kernel_overrides(has_accelerate_hook):
    @use_kernel_forward_from_hub("GeLU")
    def apply_gelu(input):
        return torch.nn.functional.gelu(input)

    @use_kernelized_func(apply_gelu)
    class FunctionalGelu(torch.nn.Module):
        def forward(self, input):
            return apply_gelu(input)

    inputs = torch.linspace(-2, 2, 5)
    expected = torch.nn.functional.gelu(inputs)
    with map_gelu("cpu", ApproximateGelu, ApproximateGelu):
        model = load_vit(use_kernels=False)
        model.activations = torch.nn.ModuleList([GELUActivation(), FunctionalGelu()])
        for layer in model.activations if has_accelerate_hook else ():
            add_hook_to_module(layer, ModelHook())
        model.set_use_kernels(True)
        assert not any(torch.equal(layer(inputs), expected) for layer in model.activations)
        for module in model.modules():
            for override in private_api.get_kernel_overrides(module):
                setattr(*override)
        assert all(torch.equal(layer(inputs), expected) for layer in model.train().activations)


def test_get_tensor_version():
    tensor = torch.zeros(3)
    initial_version = private_api.get_tensor_version(tensor)
    tensor.add(1)
    assert private_api.get_tensor_version(tensor) == initial_version
    tensor[1:].add_(1)
    assert private_api.get_tensor_version(tensor) > initial_version


def test_is_under_vmap():
    batch = torch.zeros(2, 3)
    results = torch.vmap(lambda row: torch.tensor([private_api.is_under_vmap(value) for value in (row, batch)]))(batch)
    assert results[0].tolist() == [True, False]


def test_reshape_without_view():
    gradients = []
    reshaped = private_api.reshape_without_view(torch.tensor([1.0, -1.0], requires_grad=True) * 1, (2, 1))
    reshaped.register_hook(gradients.append)
    reshaped.relu_().sum().backward()
    assert gradients[0].tolist() == [[1], [0]]


@pytest.mark.parametrize("layer_class", [torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.SyncBatchNorm])
def test_is_batch_norm(layer_class):
    assert private_api.is_batch_norm(layer_class(2))
    assert not private_api.is_batch_norm(torch.nn.LayerNorm(2))


def test_has_cpu_bf16_support():
    assert private_api.has_cpu_bf16_support() is bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def test_every_function_has_a_test():
    functions = [name for name, _ in inspect.getmembers(private_api, inspect.isfunction) if not name.startswith("_")]
    assert [name for name in functions if not hasattr(sys.modules[__name__], f"test_{name}")] == []


def test_no_other_module_uses_private_names_of_a_library():
    """An attribute such as `x._y` counts as a library's unless the package itself defines that name."""
    paths = [path for path in (factories.ROOT / "hf_coreset").rglob("*.py") if path.name != "private_api.py"]
    defined = set()
    used = set()
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                    defined.add(name)
                case ast.AnnAssign(target=ast.Name(id=name)):
                    defined.add(name)
                case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                    defined.add(name)
                case ast.Attribute(attr=name):
                    used.add((name, path.name))
                case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(value=name), *_]):
                    used.add((name, path.name))
                case ast.ImportFrom(module=module, names=names):
                    used |= {(name, path.name) for name in (*module.split("."), *(alias.name for alias in names))}
    private = {(name, file) for name, file in used if name.startswith("_") and not name.startswith("__")}
    documented = {"_replace", "_asdict", "_repr_html_"}
    assert {(name, file) for name, file in private if name not in defined | documented} == set()
