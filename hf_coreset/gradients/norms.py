"""Exact per-row gradient norms (GraNd) for any classifier.

The forward pass runs under `vmap`, so rows cannot affect each other, and one ordinary backward pass follows. A layer
that has a rule, and is the only user of its parameters, gets its norm from its input and output gradient. Every other
parameter is expanded per row, so that autograd returns one gradient per row.
"""

import math
import warnings
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hf_coreset import private_api
from hf_coreset.errors import CoresetError, summarize_error, warn
from hf_coreset.gradients import objectives
from hf_coreset.gradients.head_inputs import FeatureReader, read_no_features
from hf_coreset.gradients.interception import LayerInterceptor, OutsideVmap
from hf_coreset.gradients.isolation import use_exact_evaluation
from hf_coreset.gradients.layer_rules import LayerCall
from hf_coreset.gradients.weight_norms import map_row_slices, sum_squares

CPU_CHUNK_BYTES = 768 * 2**20
CPU_TENSOR_BYTES = 20 * 2**20  # glibc maps new pages for every larger block, and page faults outweigh the arithmetic.
GPU_CHUNK_BYTES = 32 * 2**30

type Inputs = Mapping[str, Any]
type Parameters = dict[str, nn.Parameter]
type RowValues = tuple[Tensor, Tensor, Tensor]  # GraNd or its square, EL2N, and features.


def gradient_norms(model: nn.Module, inputs: Mapping[str, Any], labels: Tensor) -> Tensor:
    """Compute GraNd: the L2 norm of each row's loss gradient over all trainable parameters.

    The result is exact for any classifier. The model runs in eval mode without autocast, TF32 or Hub kernels. Its
    mode, weights and gradients are left unchanged, and so is the global random state. Rows are processed in chunks
    that bound memory. A forward pass that `torch.vmap` cannot run takes one backward pass per row, with a warning.

    Args:
        model: A classifier that returns logits of shape `(rows, classes)`: as a tensor, under the key `logits`, or
            in a tuple.
        inputs: The keyword arguments of `model`. The first axis of every tensor is the row.
        labels: One integer class per row, for cross-entropy, or one multi-hot vector per row, for binary
            cross-entropy summed over the classes.

    Returns:
        A tensor with one norm per row, on the device of `model`.

    Raises:
        CoresetError: If `model` has no trainable parameter, or `labels` has no class or multi-hot vector per row.

    Example:
        Score eight rows:

            batch = train[:8]
            norms = gradient_norms(model, {"pixel_values": batch["pixel_values"]}, batch["label"])
    """
    return compute_grand_and_el2n(model, inputs, labels)[0]


def compute_grand_and_el2n(
    model: nn.Module, inputs: Inputs, labels: Tensor, read_features: FeatureReader = read_no_features
) -> RowValues:
    """Return each row's GraNd, EL2N and result of `read_features`. See `gradient_norms` for the other arguments."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise CoresetError("GraNd needs trainable parameters, but none has requires_grad=True.")
    labels = torch.as_tensor(labels)
    row_counts = {len(value) for value in inputs.values() if _has_rows(value)}
    if not objectives.is_classification(labels) or row_counts != {len(labels)} or not len(labels):
        raise CoresetError(
            f"Expected one integer label or one multi-hot vector for each of {sorted(row_counts)} rows, "
            f"found {labels.dtype} labels of shape {tuple(labels.shape)}."
            + ("" if objectives.is_classification(labels) else f" {objectives.explain_unsupported_labels(labels)}")
        )
    with use_exact_evaluation(model) as device, torch.inference_mode(False), torch.enable_grad():
        labels = (labels.squeeze(1) if labels.ndim == 2 else labels).to(device, torch.int64)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # vmap loops over some small operations.
            squared_norms, el2n, features = _compute_in_chunks(model, inputs, labels, read_features)
        _clear_eval_caches(model)
    return squared_norms.sqrt(), el2n, features


def _compute_in_chunks(model: nn.Module, inputs: Inputs, labels: Tensor, read_features: FeatureReader) -> RowValues:
    """Return the values with squared GraNd. Halve the chunks if memory runs out, and loop over rows if `vmap` fails."""
    uncovered, max_chunk_size = _plan_chunks(model, _slice_rows(inputs, slice(1), labels.device), labels.device)
    chunk_size = math.ceil(len(labels) / math.ceil(len(labels) / max_chunk_size))  # Chunks of equal size.
    start = 0
    results = []
    vmap_error = None
    while start < len(labels):
        chunk = slice(start, start + chunk_size)
        compute_chunk = _compute_single_row if vmap_error else partial(_compute_with_vmap, uncovered)
        try:
            results.append(
                compute_chunk(model, _slice_rows(inputs, chunk, labels.device), labels[chunk], read_features)
            )
            start += chunk_size
        except (RuntimeError, ValueError, TypeError, MemoryError) as error:
            if _is_out_of_memory(error) and chunk_size > 1:
                chunk_size //= 2
            elif vmap_error:
                raise
            else:  # For example, vmap rejects data-dependent control flow.
                vmap_error = summarize_error(error).partition(". ")[0]
                chunk_size = 1
    if vmap_error:
        warn(f"GraNd takes one backward pass for each row, which is exact but many times slower ({vmap_error}).")
    squared_norms, el2n, features = zip(*results, strict=True)
    return torch.cat(squared_norms), torch.cat(el2n), torch.cat(features)


def _is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is a failed allocation. On CPU and MPS devices, torch raises a plain `RuntimeError`."""
    has_message = any(phrase in str(error).lower() for phrase in ("out of memory", "can't allocate"))
    return has_message or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _plan_chunks(model: nn.Module, row_inputs: Inputs, device: torch.device) -> tuple[Parameters, int]:
    """Trace one row, and return the parameters that no rule covers and the number of rows that fit into a chunk."""
    calls: list[LayerCall] = []
    saved_bytes: dict[int, int] = {}  # Of each tensor saved for the backward pass, by storage address.

    def record_size(tensor: Tensor) -> Tensor:
        saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.nbytes
        return tensor.detach()

    with LayerInterceptor(calls.append), torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        logits = objectives.extract_logits(_clear_eval_caches(model)(**row_inputs))
    uncovered = _find_uncovered_parameters(model, calls, logits)
    for parameter in model.parameters():
        saved_bytes.pop(parameter.untyped_storage().data_ptr(), None)
    row_bytes = max(1, sum(saved_bytes.values()) + 3 * sum(parameter.nbytes for parameter in uncovered.values()))
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        chunk_size = min(GPU_CHUNK_BYTES, (torch.cuda.mem_get_info(device)[0] + cached_bytes) // 4) // row_bytes
    else:
        chunk_size = min(CPU_CHUNK_BYTES // row_bytes, CPU_TENSOR_BYTES // max([logits.nbytes, *saved_bytes.values()]))
    return uncovered, max(1, chunk_size)


def _find_uncovered_parameters(model: nn.Module, calls: list[LayerCall], logits: Tensor) -> Parameters:
    """Return the trainable parameters that no rule covers. A rule covers a call that alone uses its parameters."""
    use_counts = _count_leaf_uses(logits)
    call_parameter_ids = [[id(parameter) for parameter in call.trainable_parameters] for call in calls]
    call_counts = Counter(key for ids in call_parameter_ids for key in ids)
    exclusive_ids = {key for key, count in call_counts.items() if count == use_counts[key] == 1}
    covered_ids = {key for ids in call_parameter_ids if exclusive_ids.issuperset(ids) for key in ids}
    parameters = model.named_parameters()
    return {name: value for name, value in parameters if value.requires_grad and id(value) not in covered_ids}


def _count_leaf_uses(logits: Tensor) -> Counter[int]:
    """Count the edges of the autograd graph that end at each leaf tensor, by the tensor's `id`."""
    use_counts: Counter[int] = Counter()
    pending = [logits.grad_fn] if logits.grad_fn else []
    visited = set(pending)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and hasattr(node, "variable"):
                use_counts[id(node.variable)] += 1
            elif node is not None and node not in visited:
                visited.add(node)
                pending.append(node)
    return use_counts


def _compute_with_vmap(
    uncovered: Parameters, model: nn.Module, inputs: Any, labels: Tensor, read_features: FeatureReader
) -> RowValues:
    squared_norms: list[Tensor] = []
    # This is added to the outputs of the first layers, so its gradient needs a backward pass through every layer.
    anchor = torch.zeros((), device=labels.device, requires_grad=True)
    expanded = {
        name: value.detach().expand(len(labels), *value.shape).requires_grad_() for name, value in uncovered.items()
    }

    def forward_row(row_inputs: dict[str, Tensor], parameters: dict[str, Tensor], label: Tensor) -> tuple[Tensor, ...]:
        def run_outside_vmap(call: LayerCall) -> Tensor:
            # `label` is batched, so the vmap rule also runs for an input that all rows have in common (positions).
            return OutsideVmap.apply(lambda x, _: _run_layer(call, x, anchor, squared_norms), call.input, label)

        with LayerInterceptor(run_outside_vmap):
            logits = objectives.extract_logits(torch.func.functional_call(model, parameters, (), inputs | row_inputs))
        return logits[0], read_features(logits)[0]

    _clear_eval_caches(model)
    single_row_batches = {name: value[:, None] for name, value in inputs.items() if _has_rows(value)}
    logits, features = torch.vmap(forward_row)(single_row_batches, expanded, labels)
    errors = objectives.compute_error_vectors(logits, labels)
    _, *gradients = torch.autograd.grad(logits, [anchor, *expanded.values()], errors, allow_unused=True)
    squared_norms += [map_row_slices(sum_squares, _upcast_half(value)) for value in gradients if value is not None]
    return torch.stack(squared_norms).sum(0), errors.norm(dim=1), features


def _run_layer(call: LayerCall, x: Tensor, anchor: Tensor, squared_norms: list[Tensor]) -> Tensor:
    """Run `call` on all rows of `x` with detached parameters. The backward pass appends to `squared_norms`."""
    batch_shape = x.shape[: x.ndim - call.feature_ndim]
    flat_input = x.reshape(-1, *x.shape[len(batch_shape) :])
    weight, bias = (None if tensor is None else tensor.detach() for tensor in (call.weight, call.bias))
    output = call.run_forward(flat_input, weight, bias)
    saved_inputs = [flat_input.detach()]  # The hook pops it, which frees it during the backward pass.

    def collect_norms(gradient: Tensor) -> None:
        tensors = saved_inputs.pop(), gradient.flatten(0, len(batch_shape) - 1)
        per_row = (_upcast_half(tensor).unflatten(0, (batch_shape[0], -1)) for tensor in tensors)
        squared_norms.append(map_row_slices(call.compute_squared_norm, *per_row))

    if call.trainable_parameters and not output.requires_grad:
        output.add_(anchor)
    # An in-place activation may follow, and must not bypass the hook.
    output = private_api.reshape_without_view(output, (*batch_shape, *output.shape[1:]))
    if call.trainable_parameters:
        output.register_hook(collect_norms)
    return output


def _compute_single_row(model: nn.Module, inputs: Inputs, labels: Tensor, read_features: FeatureReader) -> RowValues:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    logits = objectives.extract_logits(_clear_eval_caches(model)(**inputs))
    errors = objectives.compute_error_vectors(logits, labels)
    gradients = torch.autograd.grad(logits, parameters, errors, allow_unused=True)
    terms = [sum_squares(_upcast_half(value.to_dense())[None]) for value in gradients if value is not None]
    return torch.cat(terms).sum()[None], errors.norm()[None], read_features(logits)


def _clear_eval_caches(model: nn.Module) -> nn.Module:
    """Drop the tensors that models such as LeViT derive from parameters and cache in eval mode, hiding gradients."""
    return model.train().eval()


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _slice_rows(inputs: Inputs, rows: slice, device: torch.device) -> dict[str, Any]:
    return {name: value[rows].detach().to(device) if _has_rows(value) else value for name, value in inputs.items()}


def _upcast_half(values: Tensor) -> Tensor:
    return values.float() if values.dtype in (torch.float16, torch.bfloat16) else values
