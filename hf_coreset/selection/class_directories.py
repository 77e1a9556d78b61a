"""Export a coreset as one directory per class, with each image's original bytes."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from pathlib import Path, PurePosixPath

import numpy as np

from hf_coreset.console import create_progress_bar, logger
from hf_coreset.data.splits import extract_image_bytes
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import escape_formula, format_command, format_count, format_list
from hf_coreset.images.frames import open_raster
from hf_coreset.options import ExportOptions
from hf_coreset.runs.creation import check_outside_dataset
from hf_coreset.runs.exports import estimate_export_bytes, read_source_batches, resolve_splits
from hf_coreset.runs.file_lists import check_file_lists
from hf_coreset.runs.state import RunState
from hf_coreset.storage import add_entries_atomically, check_disk_space, check_names_unused

# The suffixes that torchvision's `ImageFolder` accepts. Pillow then detects the format from the content.
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
WINDOWS_RESERVED_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
MAX_NAME_BYTES = 200
UNLABELLED_DIRECTORY = "unlabelled"


def export_class_directories(run: RunState, output_directory: Path, options: ExportOptions) -> None:
    """Write the coreset `options.name` and the other `options.splits` to `output_directory/SPLIT/CLASS/FILE`."""
    mask = _get_exportable_mask(run, options.name)
    splits = resolve_splits(run, options.splits)
    split_allocator = _NameAllocator()
    split_directories = {split: split_allocator.allocate_name(split) for split in splits}
    class_allocator = _NameAllocator()
    # Allocate valid names first, so that only the names that sanitizing changes get a numeric suffix.
    class_names = sorted(run.classes.names, key=lambda name: _sanitize_name(name) != name)
    class_directories = {name: class_allocator.allocate_name(name) for name in class_names}
    needs_class_list = list(class_directories.values()) != class_names

    check_outside_dataset(output_directory, run.provenance)
    if output_directory.is_file():
        raise CoresetError(f"Expected a directory to export to, but {output_directory} is a file. Pass another path.")
    check_names_unused(output_directory, [*split_directories.values(), *["classes.csv"] * needs_class_list])
    advice = "Free some space, or pass another directory."
    check_disk_space(output_directory, estimate_export_bytes(run, mask, splits), "The export", advice)

    image_count = 0
    with add_entries_atomically(output_directory) as root:
        for split, name in split_directories.items():
            # `ImageFolder` would read unlabelled rows as a class, so beside labelled rows they get a separate split.
            unlabelled_name = split_allocator.allocate_name(f"{name}_{UNLABELLED_DIRECTORY}")
            has_labels = (run.load_targets(split).single_labels >= 0).any()
            directories = [root / name / class_directories[class_name] for class_name in run.classes.names]
            directories.append(root / (unlabelled_name if has_labels else name) / UNLABELLED_DIRECTORY)
            image_count += _write_split(run, split, mask if split == run.split else None, directories)
        if needs_class_list:
            records = [map(escape_formula, (directory, name)) for name, directory in class_directories.items()]
            with (root / "classes.csv").open("w", encoding="utf-8-sig", newline="") as file:
                csv.writer(file).writerows([("folder", "class"), *records])
    location = f"{output_directory}, under {format_list([*split_directories.values()])}"
    note = " classes.csv maps the directory names to class names." if needs_class_list else ""
    logger.info(f"Wrote {format_count(image_count, 'image')} to {location}.{note}")


def _sanitize_name(name: str) -> str:
    """Return `name` as a single path component that is valid on Linux, macOS and Windows."""
    name = re.sub(r'[<>:"/\\|?*\x00-\x1f\x7f]', "_", unicodedata.normalize("NFC", name))
    name = name.encode(errors="replace")[:MAX_NAME_BYTES].decode(errors="ignore")
    name = re.sub(r"^[. ]|[. ]$", "_", name)
    return f"_{name}" if not name or WINDOWS_RESERVED_NAME.fullmatch(name) else name


class _NameAllocator:
    """Allocates sanitized names for one directory that are unique even on a case-insensitive file system."""

    def __init__(self) -> None:
        self.counters: dict[str, Iterator[int]] = {}  # By allocated name: the numbers to try after a collision.

    def allocate_name(self, stem: str, suffix: str = "") -> str:
        name = _sanitize_name(stem) + suffix
        if name.casefold() in self.counters:
            candidates = (f"{_sanitize_name(stem)}-{number}{suffix}" for number in self.counters[name.casefold()])
            name = next(candidate for candidate in candidates if candidate.casefold() not in self.counters)
        self.counters[name.casefold()] = count(2)
        return name


def _get_exportable_mask(run: RunState, name: str | None) -> np.ndarray:
    select_command = format_command("select", run.directory)
    if (mask := run.get_coreset_mask(name)) is None:
        raise CoresetError(f"{run.directory} has no coreset yet. Run `{select_command} --keep 0.5`.")
    if run.manifest.source.image_column is None:
        raise CoresetError("Class directories hold images, but the dataset saved with this run has no image column.")
    if run.classes.is_multi_label:
        raise CoresetError(
            "A multi-label dataset cannot be exported as class directories, because a file is in only one directory. "
            f"Use the Parquet files that `{select_command}` writes."
        )
    check_file_lists(run, name)
    return mask


def _write_split(run: RunState, split: str, mask: np.ndarray | None, directories: list[Path]) -> int:
    """Write the rows of `split` that are in `mask` (default: all), and return the number of images written.

    `directories` has one path for each class, and a last one for label index -1 (unlabelled).
    """
    labels = run.load_targets(split).single_labels
    file_paths = run.dataset.load_file_paths(split)
    allocators: dict[int, _NameAllocator] = defaultdict(_NameAllocator)
    image_count = 0
    unreadable_files = []
    for row_indices, table in create_progress_bar(f"Writing {split}", read_source_batches(run, split, mask)):
        images = extract_image_bytes(table[run.manifest.source.image_column])
        for row, content in zip(row_indices.tolist(), images, strict=True):
            if (name_parts := _infer_stem_and_suffix(file_paths[row] or str(row), content)) is None:
                unreadable_files.append(file_paths[row] or f"row {row}")
                continue
            label = labels[row]
            if label not in allocators:
                directories[label].mkdir(parents=True)
            (directories[label] / allocators[label].allocate_name(*name_parts)).write_bytes(content)
            image_count += 1
    if unreadable_files:
        logger.info(f"Skipped unreadable images in {split}: {format_list(unreadable_files)}.")
    present_labels = set(np.unique(labels if mask is None else labels[mask]).tolist()) - {-1}
    missing = [name for label, name in enumerate(run.classes.names) if label not in present_labels]
    if present_labels and missing:
        logger.info(f"{split} has no image of {format_list(missing)}, so ImageFolder numbers its classes differently.")
    return image_count


def _infer_stem_and_suffix(file_path: str, content: bytes) -> tuple[str, str] | None:
    """Return a file name whose suffix is in `IMAGE_SUFFIXES`, or None if `content` is not a readable image."""
    path = PurePosixPath(file_path.replace("\\", "/"))
    try:
        suffix = f".{(open_raster(content).format or '').lower()}"
    except Exception:  # Pillow's plugins raise OSError, ValueError and others for a corrupt header.
        return None
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return path.stem, path.suffix
    return path.name, suffix if suffix in IMAGE_SUFFIXES else ".png"
