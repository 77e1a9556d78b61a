"""The pooled features of each model family equal what its own layers compute, with and without `vmap`."""

import peft
import pytest
import timm
import torch
from torch import nn

from hf_coreset.gradients.head_inputs import capture_head_inputs
from hf_coreset.gradients.norms import compute_grand_and_el2n
from hf_coreset.gradients.objectives import extract_logits
from tests.support import factories

PIXELS = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class CosineHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(5, 3))

    def forward(self, input):
        return nn.functional.normalize(input) @ self.prototypes


def make_resnet():
    model = factories.make_resnet()
    return model, "pixel_values", lambda: model.resnet(PIXELS).pooler_output.flatten(1)


def make_timm_model():
    model = timm.create_model("test_efficientnet", num_classes=3)
    return model, "x", lambda: model.forward_head(model.forward_features(PIXELS), pre_logits=True)


def make_adapted_vit(**config):
    vit = factories.make_vit()
    model = peft.get_peft_model(vit, peft.LoraConfig(r=2, **config))
    return model, "pixel_values", lambda: vit.vit(PIXELS).last_hidden_state[:, 0]


def make_mlp_head():
    """The hidden layer has as many outputs as the head."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 3), nn.Linear(3, 6), nn.ReLU(inplace=True), nn.Linear(6, 3))
    return model, "input", lambda: model[:-1](PIXELS)


def make_convolutional_head():
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Conv2d(5, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return model, "input", lambda: model[0](PIXELS).mean((2, 3))


def make_cosine_head():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 5), CosineHead()), "input", lambda: torch.empty(4, 0)


CASES = {
    "transformers": make_resnet,
    "timm": make_timm_model,
    "lora with a saved head": lambda: make_adapted_vit(target_modules="all-linear", modules_to_save=["classifier"]),
    "lora on the head": lambda: make_adapted_vit(target_modules=["classifier"]),
    "mlp head": make_mlp_head,
    "convolutional head": make_convolutional_head,
    "no head": make_cosine_head,
}


@pytest.mark.parametrize("case", CASES)
def test_features_are_the_input_of_the_head(case):
    model, key, compute_expected = CASES[case]()
    model.eval()
    with capture_head_inputs(model) as read_features:
        plain_features = read_features(extract_logits(model(**{key: PIXELS})))
        *_, mapped_features = compute_grand_and_el2n(model, {key: PIXELS}, torch.tensor([0, 1, 2, 0]), read_features)
    torch.testing.assert_close(plain_features, compute_expected())
    torch.testing.assert_close(mapped_features, compute_expected())
    assert not any(module._forward_hooks for module in model.modules())
