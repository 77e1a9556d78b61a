"""Five synthetic datasets whose distinct images look alike, with planted duplicates. No threshold was tuned on them."""

import io
from itertools import pairwise

import numpy as np
import PIL.Image
from datasets import ClassLabel, Dataset, Features, Image
from PIL import ImageDraw, ImageFilter, ImageFont

ROW_COUNT = 300
DUPLICATE_COUNT = 40
CLASS_COUNT = 3


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def simulate_camera(image, rng):
    """Add a camera's jitter, blur, exposure and noise, and return a JPEG."""
    moved = image.rotate(0, PIL.Image.Resampling.BICUBIC, translate=rng.uniform(-3, 3, 2).tolist(), fillcolor="gray")
    pixels = np.asarray(moved.filter(ImageFilter.GaussianBlur(0.6))) * rng.uniform(0.9, 1.05)
    pixels = (pixels + rng.normal(0, 3, pixels.shape)).clip(0, 255).astype(np.uint8)
    return encode_image(PIL.Image.fromarray(pixels), "JPEG", quality=90)


def draw_circuit_board(index, rng):
    """Draw one of five designs. A board has a serial number, and is intact, lacks a part or has a solder bridge."""
    layout = np.random.default_rng(index % 5)
    image = PIL.Image.new("RGB", (480, 360), (20, 100, 50))
    draw = ImageDraw.Draw(image)
    parts = (layout.integers(1, (15, 10), (40, 2)) * 30).tolist()
    for (left, top), (right, bottom) in pairwise(parts):
        draw.line((left, top, right, top, right, bottom), (50, 150, 80), 2)
    faulty_part = parts[rng.integers(len(parts))]
    for left, top in parts:
        draw.rectangle((left - 9, top - 4, left + 9, top + 4), "silver")
        if index % CLASS_COUNT != 1 or [left, top] != faulty_part:
            draw.rectangle((left - 5, top - 4, left + 5, top + 4), (30, 30, 30))
    if index % CLASS_COUNT == 2:
        draw.circle((faulty_part[0] + 12, faulty_part[1] + 5), 4, "silver")
    draw.text((20, 325), f"SN {rng.integers(10**6):06d}", "white", ImageFont.load_default(16))
    return simulate_camera(image, rng)


def draw_screenshot(index, rng):
    """Draw a settings screen. The clock and the switches vary, and the class is the status line."""
    image = PIL.Image.new("RGB", (360, 640), "white")
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(16)
    draw.rectangle((0, 0, 360, 70), (40, 80, 160))
    draw.text((12, 6), f"{8 + index // 60}:{index % 60:02d}", "white", font)
    draw.text((12, 40), "Settings", "white", font)
    for line_index, name in enumerate(["Wi-Fi", "Bluetooth", "Location", "Sound", "Dark mode", "Backup"]):
        top = 100 + 70 * line_index
        is_on = rng.random() < 0.8
        draw.text((20, top), name, "black", font)
        draw.rounded_rectangle((290, top, 334, top + 22), 11, "seagreen" if is_on else "lightgray")
        draw.circle((323 if is_on else 301, top + 11), 8, "white")
        draw.line((20, top + 45, 340, top + 45), "lightgray")
    draw.text((20, 590), ("Synced", "Syncing...", "Sync failed")[index % CLASS_COUNT], "dimgray", font)
    return encode_image(image)


def draw_gauge(index, rng):
    """Draw one of four dials, at one of 75 readings that are 3.2 degrees apart. The class is the range."""
    dial_index = index % 4
    image = PIL.Image.fromarray(np.random.default_rng(dial_index).integers(60, 140, (8, 8, 3), np.uint8)).resize(
        (320, 320)
    )
    draw = ImageDraw.Draw(image)
    draw.circle((160, 160), 120 + 8 * dial_index, "ivory", "black", 5)

    def compute_point(reading, radius):
        angle = np.radians(150 + 240 * reading)
        return 160 + radius * np.cos(angle), 160 + radius * np.sin(angle)

    for tick in range(11):
        draw.line([compute_point(tick / 10, 100), compute_point(tick / 10, 114)], "black", 2)
        draw.text(compute_point(tick / 10, 86), str(10 * tick), "black", ImageFont.load_default(14), "mm")
    step = index // CLASS_COUNT // 4 + 25 * (index % CLASS_COUNT)
    draw.line([(160, 160), compute_point(step / 75, 98)], "darkred", 3)
    return simulate_camera(image, rng)


def draw_board_game(index, rng):
    """Draw one of ten games of Go, after one of 30 consecutive moves. The class is the phase of the game."""
    game_index, position_index = divmod(index // CLASS_COUNT, 10)
    move_count = 20 + 10 * (index % CLASS_COUNT) + position_index
    image = PIL.Image.new("RGB", (280, 280), "burlywood")
    draw = ImageDraw.Draw(image)
    for offset in range(20, 261, 20):
        draw.line((20, offset, 260, offset), "black")
        draw.line((offset, 20, offset, 260), "black")
    for move, point in enumerate(np.random.default_rng(game_index).permutation(169)[:move_count].tolist()):
        draw.circle((20 + 20 * (point % 13), 20 + 20 * (point // 13)), 9, ("black", "white")[move % 2])
    return encode_image(image)


def draw_microscopy_field(index, rng):
    """Draw a dark field with a fixed illumination pattern. The class is no cell, one dim cell, or several."""
    y, x = np.indices((256, 256))
    pixels = 14 - np.hypot(y - 128, x - 128) / 40
    for center_y, center_x in rng.uniform(10, 246, ((0, 1, 6)[index % CLASS_COUNT], 2)):
        pixels += rng.uniform(25, 120) * np.exp(-((y - center_y) ** 2 + (x - center_x) ** 2) / 18)
    pixels = (pixels + rng.normal(0, 1.5, pixels.shape))[..., None] * (0.3, 1, 0.4)
    return encode_image(PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))


GENERATORS = {
    "Circuit boards": draw_circuit_board,
    "Screenshots": draw_screenshot,
    "Gauges": draw_gauge,
    "Go positions": draw_board_game,
    "Microscopy": draw_microscopy_field,
}
REENCODINGS = [
    lambda image: encode_image(image, "BMP"),
    lambda image: encode_image(image, "JPEG", quality=70),
    lambda image: encode_image(image, "WEBP"),
    lambda image: encode_image(image.resize((image.width * 3 // 4, image.height * 3 // 4)), "JPEG", quality=85),
]


def create_dataset(name):
    """Return the dataset, and the index of every row's original. An original maps to itself."""
    rng = np.random.default_rng(0)
    files = [GENERATORS[name](index, rng) for index in range(ROW_COUNT)]
    duplicated_indices = rng.permutation(ROW_COUNT)[:DUPLICATE_COUNT]
    for position, index in enumerate(duplicated_indices):
        files.append(REENCODINGS[position % len(REENCODINGS)](PIL.Image.open(io.BytesIO(files[index]))))
    source_indices = np.append(np.arange(ROW_COUNT), duplicated_indices)
    columns = {"image": files, "label": (source_indices % CLASS_COUNT).tolist()}
    return Dataset.from_dict(columns, Features(image=Image(), label=ClassLabel(CLASS_COUNT))), source_indices
