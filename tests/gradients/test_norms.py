"""Per-row gradient norms match one backward pass per row in float64, for every layer rule and formula."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from hf_coreset import CoresetError, gradient_norms
from hf_coreset.gradients import norms, weight_norms
from tests.support import factories, oracle
from tests.support.gradient_models import MODELS, SequentialClassifier, assert_exact_norms, perturb_weights


class BranchingClassifier(SequentialClassifier):
    def forward(self, pixel_values):
        return self.layers(pixel_values if pixel_values.sum() > 0 else -pixel_values)


def add_classifier_head(convolution):
    head = nn.Linear(convolution.out_channels, 3)
    return SequentialClassifier(convolution, nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def reject_loop_fallback(*args):
    pytest.fail("The vmap path raised an error.")


@pytest.fixture
def no_loop_fallback(monkeypatch):
    monkeypatch.setattr(norms, "_compute_single_row", reject_loop_fallback)


@pytest.mark.parametrize("name", MODELS)
def test_vmap_path_is_exact(name, no_loop_fallback):
    torch.manual_seed(0)
    model = perturb_weights(MODELS[name]())
    for row_count in (1, 5):
        assert_exact_norms(model, {"pixel_values": torch.randn(row_count, 3, 32, 32)}, torch.randint(3, (row_count,)))


@pytest.mark.filterwarnings("ignore:GraNd takes one backward pass")
@pytest.mark.parametrize("has_mask", [False, True])
def test_bert_with_repeated_tokens_and_padding_is_exact(has_mask):
    ids = torch.tensor([[3, 4, 3, 3, 0], [5, 6, 7, 8, 9], [2, 2, 0, 0, 0]])
    inputs = {"input_ids": ids} | ({"attention_mask": (ids > 0).long()} if has_mask else {})
    assert_exact_norms(perturb_weights(factories.make_bert()), inputs, torch.tensor([0, 1, 2]))


def test_data_dependent_branch_falls_back_to_exact_loop():
    torch.manual_seed(0)
    model = BranchingClassifier(nn.Linear(4, 3))
    with pytest.warns(UserWarning, match="many times slower"):
        assert_exact_norms(model, {"pixel_values": torch.randn(6, 4)}, torch.randint(3, (6,)))


@pytest.mark.parametrize("name", ["resnet", "vit", "weight sharing"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_multi_hot_labels_use_binary_cross_entropy(name, dtype, no_loop_fallback):
    torch.manual_seed(0)
    labels = torch.tensor([[1, 0, 1], [0, 0, 0], [1, 1, 1], [0, 1, 0]]).to(dtype)
    assert_exact_norms(perturb_weights(MODELS[name]()), {"pixel_values": torch.randn(4, 3, 32, 32)}, labels)


def record_chunk_sizes(monkeypatch, error=None):
    """Return a list that receives the size of each chunk. A chunk of more than 3 rows raises `error`, if it is set."""
    chunk_sizes = []
    compute_with_vmap = norms._compute_with_vmap

    def compute_chunk(uncovered, model, inputs, labels, read_features):
        chunk_sizes.append(len(labels))
        if error and len(labels) > 3:
            raise error
        return compute_with_vmap(uncovered, model, inputs, labels, read_features)

    monkeypatch.setattr(norms, "_compute_with_vmap", compute_chunk)
    return chunk_sizes


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory."),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes."),
        RuntimeError("MPS backend out of memory"),
    ],
)
def test_out_of_memory_error_halves_chunk_size(error, monkeypatch, no_loop_fallback):
    chunk_sizes = record_chunk_sizes(monkeypatch, error)
    model = perturb_weights(factories.make_resnet())
    assert_exact_norms(model, {"pixel_values": torch.randn(12, 3, 8, 8)}, torch.randint(3, (12,)))
    assert chunk_sizes == [12, 6, 3, 3, 3, 3]


def test_chunk_size_respects_memory_limit(monkeypatch):
    chunk_sizes = record_chunk_sizes(monkeypatch)
    monkeypatch.setattr(norms, "CPU_CHUNK_BYTES", 100_000)
    model = perturb_weights(factories.make_resnet())
    assert_exact_norms(model, {"pixel_values": torch.randn(11, 3, 32, 32)}, torch.randint(3, (11,)))
    assert sum(chunk_sizes) == 11
    assert max(chunk_sizes) < 6


def test_cpu_allocator_error_counts_as_out_of_memory():
    with pytest.raises(RuntimeError) as error:
        torch.empty(2**60, dtype=torch.uint8)
    assert norms._is_out_of_memory(error.value)


def test_error_unrelated_to_vmap_is_raised():
    with pytest.raises(RuntimeError, match="out of bounds"):
        gradient_norms(factories.make_resnet(), {"pixel_values": torch.randn(2, 3, 8, 8)}, torch.tensor([0, 7]))


@given(
    st.sampled_from([(4, 8, 1), (4, 4, 4), (4, 8, 4), (6, 4, 2), (16, 32, 1)]),
    st.tuples(st.integers(1, 3), st.integers(1, 3)),
    st.integers(1, 3),
    st.sampled_from([0, 1, (2, 0), "same", "valid"]),
    st.integers(1, 2),
    st.sampled_from(["zeros", "reflect"]),
    st.booleans(),
)
@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
def test_any_convolution_is_exact(channels, kernel_size, stride, padding, dilation, padding_mode, use_onednn):
    torch.manual_seed(0)
    in_channels, out_channels, groups = channels
    stride = 1 if isinstance(padding, str) else stride
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, True, padding_mode)
    model = add_classifier_head(layer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weight_norms, "_should_use_onednn", lambda *args: use_onednn)
        patch.setattr(norms, "_compute_single_row", reject_loop_fallback)
        assert_exact_norms(model, {"pixel_values": torch.randn(3, in_channels, 7, 6)}, torch.tensor([0, 1, 2]))


# The input size, kernel size, stride, padding and dilation along one axis.
AXES = st.tuples(st.integers(1, 5), st.integers(1, 5), st.integers(1, 3), st.integers(0, 3), st.integers(1, 2))


@settings(max_examples=150)
@given(AXES, AXES, st.sampled_from([1, 2, 64]), st.sampled_from([0, 10**6]))
def test_any_convolution_of_small_feature_map_is_exact(vertical, horizontal, groups, addition_cost):
    for input_size, kernel_size, _, padding, dilation in (vertical, horizontal):
        assume(input_size + 2 * padding > dilation * (kernel_size - 1))
    torch.manual_seed(0)
    input_shape, *geometry = zip(vertical, horizontal, strict=True)
    model = add_classifier_head(nn.Conv2d(64, 64, *geometry, groups=groups))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weight_norms, "ADDITION_COST", addition_cost)  # Selects the Gram matrix of pixels or of patches.
        patch.setattr(weight_norms, "CPU_SLICE_VALUES", 2000)
        patch.setattr(norms, "_compute_single_row", reject_loop_fallback)
        assert_exact_norms(model, {"pixel_values": torch.randn(3, 64, *input_shape)}, torch.tensor([0, 1, 2]))


@pytest.mark.parametrize(
    "options", [{"size": (3, 7)}, {"size": (3, 4), "antialias": True}, {"scale_factor": 1.7, "align_corners": True}]
)
def test_resized_position_embeddings_are_exact(options, no_loop_fallback):
    class ResizingClassifier(SequentialClassifier):
        def forward(self, pixel_values):
            return self.layers(nn.functional.interpolate(self.grid, mode="bicubic", **options) * pixel_values)

    torch.manual_seed(0)
    model = ResizingClassifier(nn.Tanh(), nn.Flatten(), nn.LazyLinear(3))
    model.grid = nn.Parameter(torch.randn(1, 4, 6, 5))
    pixels = torch.randn(3, 4, 1, 1)
    model(pixels)  # Initializes the lazy layer.
    assert_exact_norms(model, {"pixel_values": pixels}, torch.tensor([0, 1, 2]))


@pytest.mark.parametrize("token_count", [150, 600])
def test_linear_layers_large_enough_for_onednn_are_exact(token_count, no_loop_fallback):
    torch.manual_seed(0)
    model = SequentialClassifier(nn.Linear(1400, 256), nn.Tanh(), nn.Flatten(), nn.Linear(256 * token_count, 3))
    assert_exact_norms(model, {"pixel_values": torch.randn(2, token_count, 1400)}, torch.tensor([0, 1]))


def test_strided_pointwise_convolution_with_few_channels_is_exact(monkeypatch, no_loop_fallback):
    """oneDNN's weight gradient can crash on this shape."""
    monkeypatch.setattr(weight_norms, "_should_use_onednn", lambda *args: True)
    torch.manual_seed(0)
    model = add_classifier_head(nn.Conv2d(8, 16, 1, 2))
    pixels = torch.randn(2, 8, 112, 112)
    _, expected = oracle.compute_el2n_and_grand(model, [{"pixel_values": image[None]} for image in pixels], [0, 1])
    inputs = {"pixel_values": pixels.contiguous(memory_format=torch.channels_last)}
    np.testing.assert_allclose(gradient_norms(model, inputs, torch.tensor([0, 1])), expected, rtol=1e-4)


def test_norm_of_confident_row_does_not_round_to_zero():
    model = SequentialClassifier(nn.Linear(1, 2, bias=False))
    model.layers[0].weight.data = torch.tensor([[10.0], [-10.0]])
    norm = gradient_norms(model, {"pixel_values": torch.ones(1, 1)}, torch.tensor([0]))
    assert norm.item() == pytest.approx(2**0.5 * np.exp(-20), rel=1e-4)


def test_model_and_random_state_are_unchanged():
    model = factories.make_resnet().train()
    pixels = torch.randn(4, 3, 8, 8)
    labels = torch.tensor([0, 1, 2, 0])
    model(pixels, labels).loss.backward()
    model.classifier.eval()

    def get_state():
        gradients = [parameter.grad for parameter in model.parameters()]
        tensors = [*model.state_dict().values(), *gradients, torch.get_rng_state()]
        return [tensor.tolist() for tensor in tensors], [module.training for module in model.modules()]

    initial_state = get_state()
    with torch.no_grad(), torch.autocast("cpu"):
        autocast_norms = gradient_norms(model, {"pixel_values": pixels}, labels)
    assert get_state() == initial_state
    assert torch.equal(autocast_norms, gradient_norms(model, {"pixel_values": pixels}, labels))


@pytest.mark.parametrize("labels", [[0, 1], [0.5] * 4, [[0.7, 0.3, 0.0]] * 4])
def test_labels_other_than_one_class_per_row_are_rejected(labels):
    with pytest.raises(CoresetError, match="one integer label"):
        gradient_norms(factories.make_resnet(), {"pixel_values": torch.randn(4, 3, 8, 8)}, torch.tensor(labels))
