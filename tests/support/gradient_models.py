"""Small models of many architectures, and a comparison of their gradient norms with the reference."""

import numpy as np
import peft
import timm
import torch
import transformers
from torch import nn

from hf_coreset.gradients.norms import compute_grand_and_el2n
from tests.support import factories, oracle


class SequentialClassifier(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, pixel_values):
        return self.layers(pixel_values)


class WeightSharingClassifier(nn.Module):
    """Has tied weights, a layer called twice, a weight used outside its layer, an unused layer and in-place updates."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(32, 6)
        self.head = nn.Linear(6, 3)
        self.first, self.tied, self.repeated, self.exposed, self.unused = (nn.Linear(6, 6) for _ in range(5))
        self.tied.weight = self.first.weight
        self.attention = nn.MultiheadAttention(6, 2)

    def forward(self, pixel_values):
        x = self.stem(pixel_values.flatten(1, 2)).relu_().transpose(0, 1)  # The batch is not the first axis.
        y = self.tied(self.first(x).tanh())
        y += self.repeated(self.repeated(x)) + self.exposed(x) * self.exposed.weight.sum()
        return self.head(self.attention(y, y, y)[0].mean(0))


def make_transformers_model(model_type, **options):
    config = transformers.AutoConfig.for_model(model_type, **options)
    config.num_labels = 3
    return transformers.AutoModelForImageClassification.from_config(config)


def make_timm_model(name, **options):
    return SequentialClassifier(timm.create_model(name, num_classes=3, **options))


def make_frozen_resnet():
    model = factories.make_resnet()
    model.resnet.embedder.requires_grad_(False)
    model.classifier[1].weight.requires_grad_(False)
    return model


def make_lora_vit():
    config = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["classifier"])
    return peft.get_peft_model(factories.make_vit(image_size=32), config)


MODELS = {
    "resnet": factories.make_resnet,
    "mobilenet": lambda: make_transformers_model("mobilenet_v2", depth_multiplier=0.1, finegrained_output=False),
    "convnext": lambda: make_transformers_model("convnext", num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
    "vit": lambda: factories.make_vit(image_size=32, patch_size=8),
    "dinov2": lambda: make_transformers_model(
        "dinov2", hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=64, patch_size=8
    ),
    "swin": lambda: make_transformers_model(
        "swin", image_size=32, embed_dim=8, depths=[2, 1], num_heads=[1, 2], window_size=4
    ),
    "timm wrapper": lambda: make_transformers_model("timm_wrapper", architecture="test_resnet"),
    "timm efficientnet": lambda: make_timm_model("test_efficientnet"),
    "timm group norm": lambda: make_timm_model("test_efficientnet_gn"),
    "timm standardized weights": lambda: make_timm_model("test_nfnet"),
    "timm vit": lambda: make_timm_model("test_vit", img_size=32, depth=2),
    "timm beit": lambda: make_timm_model("beit_base_patch16_224", img_size=32, embed_dim=16, depth=1, num_heads=2),
    "timm cached biases": lambda: make_timm_model(
        "tiny_vit_5m_224", embed_dims=[8, 16, 16, 16], depths=[1] * 4, num_heads=[1] * 4
    ),
    "frozen layers": make_frozen_resnet,
    "lora": make_lora_vit,
    "weight sharing": WeightSharingClassifier,
}


def perturb_weights(model):
    """Move the parameters and BatchNorm statistics of `model` off their initial zeros and ones, and return it."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.running_mean.normal_(0, 0.1)
                module.running_var.uniform_(0.5, 1.5)
    return model


def assert_exact_norms(model, inputs, labels):
    rows = [{name: values[row : row + 1] for name, values in inputs.items()} for row in range(len(labels))]
    expected_el2n, expected_grand = oracle.compute_el2n_and_grand(model, rows, labels)
    grand, el2n, _ = compute_grand_and_el2n(model, inputs, labels)
    np.testing.assert_allclose(grand.cpu(), expected_grand, rtol=1e-4)
    np.testing.assert_allclose(el2n.cpu(), expected_el2n, rtol=1e-4)
