"""Random shifts, flips and crops."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from hf_coreset.images.augmentation import augment_batch
from tests.support.models import make_pixels


@pytest.mark.parametrize("augmentation", ["shift", "shift-flip"])
def test_shift_equals_a_window_of_the_edge_padded_image(augmentation):
    torch.manual_seed(0)
    pixels = make_pixels()
    matches = set()
    for image, shifted in zip(pixels.numpy(), augment_batch(pixels, augmentation).movedim(1, -1).numpy(), strict=True):
        padded = np.pad(image, [(2, 2), (2, 2), (0, 0)], mode="edge")
        windows = {
            (y, x, step): padded[y : y + 16, x : x + 16][:, ::step] for y, x in np.ndindex(5, 5) for step in (1, -1)
        }
        (match,) = (key for key, window in windows.items() if (window == shifted).all())
        matches.add(match)
    assert len(matches) > 10
    assert {step for _, _, step in matches} == ({1, -1} if augmentation == "shift-flip" else {1})


def test_shift_offsets_are_integers_and_vary_per_image():
    torch.manual_seed(0)
    image = torch.randint(256, (16, 16, 3), dtype=torch.uint8)
    padded = np.pad(image, ((2, 2), (2, 2), (0, 0)), "edge")
    possible = {padded[y : y + 16, x : x + 16].tobytes() for y in range(5) for x in range(5)}
    augmented = augment_batch(image.expand(400, -1, -1, -1), "shift").permute(0, 2, 3, 1).byte()
    assert {shifted.numpy().tobytes() for shifted in augmented} == possible


@pytest.mark.parametrize("augmentation", ["shift-flip", "crop-flip"])
def test_flip_mirrors_about_half_of_the_images(augmentation):
    torch.manual_seed(0)
    ramp = (torch.arange(16, dtype=torch.uint8) * 16).view(1, 1, 16, 1).expand(400, 16, 16, 3)
    augmented = augment_batch(ramp, augmentation)
    assert augmented.shape == (400, 3, 16, 16) and 160 < (augmented[:, 0, 0, 0] > augmented[:, 0, 0, -1]).sum() < 240


def test_crop_has_no_dark_border_without_border_padding(monkeypatch):
    grid_sample = functional.grid_sample

    def sample_without_padding_mode(images, grid, *, align_corners):
        return grid_sample(images, grid, align_corners=align_corners)

    monkeypatch.setattr(functional, "grid_sample", sample_without_padding_mode)
    torch.manual_seed(0)
    white = torch.full((500, 8, 8, 3), 255, dtype=torch.uint8)
    assert augment_batch(white, "crop-flip").min() > 254.99
    ramp = augment_batch(white * torch.linspace(0, 1, 8)[:, None], "crop-flip")
    spans = (ramp[:, 0, 0, -1] - ramp[:, 0, 0, 0]) / 255
    assert 0.4 < (spans > 0).float().mean() < 0.6
    assert 0.35 < spans.abs().min() < 0.55 and spans.abs().max() > 0.95
