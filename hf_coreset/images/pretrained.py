"""Loads a pretrained model from the Hub or a local directory, at a pinned revision."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import file_exists, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError
from torch import nn
from transformers import AutoConfig

from hf_coreset.console import silence_libraries
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_list
from hf_coreset.hub.errors import get_status_code, is_transient_error, translate_load_error
from hf_coreset.storage import compute_files_digest

CONFIG_FILE = "config.json"
MODEL_FILE_SUFFIXES = (".json", ".safetensors", ".bin")
# Task-specific parts inside a model's body: poolers, the token of masked pretraining, and auxiliary classifiers.
OPTIONAL_COMPONENTS = {"pooler", "mask_token", "aux_head", "AuxLogits"}


class ModelUnavailableError(CoresetError):
    """A file of the model is not cached, and the Hub is unavailable, does not have it, or denies access to it."""


@contextmanager
def _wrap_model_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        translated_error = translate_load_error(error, "model", name)
        is_file_missing = "does not appear to have a file" in str(error)  # Offline, transformers chains no cause.
        if is_file_missing or is_transient_error(error) or get_status_code(error) in (401, 403, 404):
            raise ModelUnavailableError(str(translated_error)) from None
        raise translated_error from None


def resolve_model_revision(name: str) -> str | None:
    """Return the current Hub commit of `name` (offline, the cached one), or the digest of a local model's files."""
    if Path(name).is_dir():
        model_files = sorted(path for path in Path(name).iterdir() if path.suffix in MODEL_FILE_SUFFIXES)
        return compute_files_digest(*model_files)
    with _wrap_model_errors(name):
        with suppress(HfHubHTTPError):
            has_file(name, CONFIG_FILE, None)  # Without a network this fails fast, unlike a download, which retries.
        return Path(hf_hub_download(name, CONFIG_FILE)).parent.name  # A snapshot directory is named after its commit.


def has_file(name: str, file_name: str, revision: str | None) -> bool:
    """Return whether the model `name` has `file_name`. The Hub is queried only on a cache miss."""
    if Path(name).is_dir():
        return Path(name, file_name).is_file()
    cached = try_to_load_from_cache(name, file_name, revision=revision)  # A path, a sentinel for "absent", or None.
    return file_exists(name, file_name, revision=revision) if cached is None else isinstance(cached, str)


def load_config(name: str, revision: str | None) -> Any:
    if Path(name).is_dir() and not has_file(name, CONFIG_FILE, revision):
        raise CoresetError(f"The directory {name} has no {CONFIG_FILE}. Pass a model written by `save_pretrained`.")
    with _wrap_model_errors(name):
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    config.architectures = config.architectures or []  # With None, transformers cannot choose among DeiT's classifiers.
    if is_timm(config) and config.model_args:
        config.model_args.pop("num_classes", None)  # transformers passes it too, which would be a duplicate.
    return config


@silence_libraries()  # transformers would log a warning for every new head.
def load_weights(auto_class: Any, name: str, revision: str | None, config: Any) -> Any:
    """Load the model in float32. A head of another shape is reinitialized; missing body tensors are an error."""
    with _wrap_model_errors(name):
        model, loading_info = auto_class.from_pretrained(
            name,
            revision=revision,
            config=config,
            ignore_mismatched_sizes=True,
            dtype=torch.float32,
            output_loading_info=True,
            use_kernels=False,  # By default, transformers downloads activation kernels on CUDA.
        )
    unloaded_keys = {*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])}
    body_keys = _list_body_keys(model)
    if missing_keys := [key for key in body_keys if key in unloaded_keys]:  # transformers leaves them random.
        raise CoresetError(
            f"Expected the weights of a {type(model).__name__} in {name}, but outside its head {len(missing_keys)} of "
            f"{len(body_keys)} tensors are missing or have another shape ({format_list(missing_keys, 3)}). "
            "Pass a complete checkpoint."
        )
    return model


def _list_body_keys(model: Any) -> list[str]:
    """Return the state dict keys of the image encoder's learned tensors, without any head or text encoder."""
    body = getattr(model, "vision_model", model.base_model)
    if is_timm(model.config):
        network = model.timm_model  # As a backbone it has no classes, and so no head.
        classifier = network.get_classifier() if network.num_classes else ()
        heads = list(classifier) if isinstance(classifier, tuple) else [classifier]
        heads += [child for name, child in network.named_children() if name == "head" and network.num_classes]
    else:  # Perceiver keeps its output layer inside the base model.
        last_layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1:]
        heads = [layer for layer in last_layers if layer.out_features == model.config.num_labels]
    body_modules = set(body.modules()) - {module for head in heads for module in head.modules()}
    return [
        key
        for key, tensor in model.state_dict().items()
        if tensor.is_floating_point()
        and not OPTIONAL_COMPONENTS.intersection(key.split("."))
        and model.get_submodule(key.rpartition(".")[0]) in body_modules
    ]


def is_timm(config: Any) -> bool:
    return config.model_type == "timm_wrapper"


def get_vision_config(config: Any) -> Any:
    """Return the image encoder's part of `config`, which multimodal models such as CLIP nest."""
    return getattr(config, "vision_config", config)


def resolve_model_name(model: str) -> str:
    """Return `model`, as an absolute path if it is a directory, so that later commands work from any directory."""
    return str(Path(model).absolute()) if Path(model).is_dir() else model
