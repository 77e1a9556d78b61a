"""Checkpoint completeness, revisions, Hub failures and remote code."""

import json
import socket
import time
from pathlib import Path

import numpy as np
import pytest
import transformers as hf
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from hf_coreset import CoresetError
from hf_coreset.images.backbone import load_backbone
from hf_coreset.images.networks import build_network
from hf_coreset.images.pretrained import resolve_model_revision
from hf_coreset.options import TrainingOptions
from tests.support import factories
from tests.support.models import (
    CPU_OPTIONS,
    FAMILIES,
    assert_trainable,
    cache_commit,
    load_network,
    make_noise,
    save_family,
    save_timm_model,
)


def remove_tensors(directory, should_remove):
    path = Path(directory, "model.safetensors")
    tensors = load_file(path)
    remaining = {name: tensor.clone() for name, tensor in tensors.items() if not should_remove(name)}
    assert len(remaining) < len(tensors)
    save_file(remaining, path, {"format": "pt"})


@pytest.mark.parametrize(
    ("create_checkpoint", "tensor_suffix"),
    [
        (lambda: save_family("vit"), "layernorm_before.weight"),
        (lambda: save_family("resnet"), "embedder.normalization.running_var"),
        (lambda: save_family("clip", auto_class=hf.AutoModel), "vision_model.embeddings.class_embedding"),
        (lambda: save_timm_model("test_vit"), "blocks.0.mlp.fc1.weight"),
    ],
    ids=["vit", "resnet-buffer", "clip", "timm"],
)
def test_checkpoint_that_lacks_one_body_tensor_is_rejected(create_checkpoint, tensor_suffix):
    remove_tensors(create_checkpoint(), lambda name: name.endswith(tensor_suffix))
    with pytest.raises(CoresetError, match=tensor_suffix):
        load_network("model")
    with pytest.raises(CoresetError, match=tensor_suffix):
        load_backbone("model", None, CPU_OPTIONS)


def test_checkpoint_with_a_mismatched_body_tensor_is_rejected():
    config = hf.AutoConfig.from_pretrained(save_family("vit"), image_size=64)
    config.save_pretrained("model")
    with pytest.raises(CoresetError, match="position_embeddings"):
        load_network("model")


@pytest.mark.parametrize("family", FAMILIES)
def test_checkpoint_without_a_head_is_accepted(family):
    assert_trainable(load_network(save_family(family, auto_class=hf.AutoModel)))


@pytest.mark.parametrize("architecture", ["levit_128s", "efficientvit_m0"])
def test_timm_checkpoint_with_a_composite_head_is_accepted(architecture):
    name = save_timm_model(architecture)
    remove_tensors(name, lambda tensor_name: tensor_name.startswith("head"))
    assert load_network(name).size == load_backbone(name, None, CPU_OPTIONS).size == 224


def test_checkpoint_without_unused_tensors_is_accepted():
    remove_tensors(save_family("dinov2"), lambda name: name.endswith("mask_token"))
    assert_trainable(load_network("model"))
    remove_tensors(save_timm_model("test_resnet"), lambda name: name.startswith("fc.") or "num_batches" in name)
    assert_trainable(load_network("model"))


def test_directory_revision_depends_only_on_content():
    for directory, seed in [("first", 0), ("copy", 0), ("other", 1)]:
        factories.make_resnet(seed).save_pretrained(directory)
    assert resolve_model_revision("first") == resolve_model_revision("copy") != resolve_model_revision("other")


def test_hub_commit_is_resolved_and_pinned(repo_id, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cache_commit(repo_id, "a" * 40, seed=0)
    pinned = resolve_model_revision(repo_id)
    before = load_backbone(repo_id, 16, CPU_OPTIONS)
    cache_commit(repo_id, "b" * 40, seed=1)
    after = load_backbone(repo_id, 16, CPU_OPTIONS)
    assert (pinned, before.revision, after.revision) == ("a" * 40, "a" * 40, "b" * 40)
    assert before.key != after.key
    np.testing.assert_array_equal(
        load_backbone(repo_id, 16, CPU_OPTIONS, pinned)(make_noise(16)), before(make_noise(16))
    )
    for revision, seed in [(pinned, 0), (None, 1)]:
        network = build_network(TrainingOptions(model=repo_id), 3, 0, revision)
        assert next(network.parameters()).equal(next(factories.make_resnet(seed).parameters()))


@pytest.mark.parametrize("failure", ["unknown", "offline", "no network"])
def test_unavailable_model_fails_without_retries(failure, repo_id, monkeypatch):
    def reject_connection(*args, **kwargs):
        raise ConnectionRefusedError

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", failure == "offline")
    if failure == "no network":
        monkeypatch.setattr(socket, "create_connection", reject_connection)
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("The request was retried."))
    with pytest.raises(CoresetError, match="not found" if failure == "unknown" else "cannot be reached"):
        load_backbone(repo_id, None, CPU_OPTIONS)


def test_remote_code_is_never_executed():
    Path("model").mkdir()
    Path("model/custom.py").write_text("open('ran', 'w').close()")
    Path("model/config.json").write_text(json.dumps({"model_type": "new", "auto_map": {"AutoConfig": "custom.Config"}}))
    with pytest.raises(CoresetError, match="custom code"):
        load_network("model")
    assert not Path("ran").exists()
