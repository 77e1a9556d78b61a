"""Time the `hf-coreset inspect` process, on directory layouts that it accepts and on layouts that it rejects."""

import statistics
import subprocess
import sys
import time
from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from PIL import Image

from benchmarks.tables import print_header, print_row

CLASS_COUNT = 100


class Layout(NamedTuple):
    image_paths: list[str]
    text_files: dict[str, list[str]]  # The lines, by file name.


def create_class_directories(file_count):
    paths = [
        f"{'test' if index % 7 == 0 else 'train'}/kind_{index % CLASS_COUNT}/{index}.jpg" for index in range(file_count)
    ]
    return Layout(paths, {})


def create_labelled_file_names(file_count):
    return Layout([f"train/{('cat', 'dog')[index % 2]}.{index}.jpg" for index in range(file_count)], {})


def create_label_file(file_count, header="id,label,patient,age"):
    lines = [f"scan_{index},kind_{index % CLASS_COUNT},{index // 3},{20 + index % 60}" for index in range(file_count)]
    return Layout([f"images/scan_{index}.jpg" for index in range(file_count)], {"train.csv": [header, *lines]})


def create_split_lists(file_count):
    """Return a layout in which all classes have the same file names."""
    stems = [f"kind_{index % CLASS_COUNT}/{index // CLASS_COUNT}" for index in range(file_count)]
    split_lists = {"train.txt": stems[file_count // 5 :], "test.txt": stems[: file_count // 5]}
    return Layout([f"images/{stem}.jpg" for stem in stems], split_lists)


def create_paired_directories(file_count):
    patterns = ("shots/{}.jpg", "edges/{}.png")
    return Layout([pattern.format(index) for pattern in patterns for index in range(file_count // 2)], {})


LAYOUTS = {
    "Class directories": create_class_directories,
    "Classes in file names": create_labelled_file_names,
    "Label file": create_label_file,
    "Split lists": create_split_lists,
    "Paired directories": create_paired_directories,
    "Ambiguous label column": lambda file_count: create_label_file(file_count, "id,species,nest,age"),
}


def write_layout(directory, layout):
    """Write the images as hard links to one file, which are much faster to create and to delete."""
    link_target = Path(directory, ".image.jpg")
    Image.new("RGB", (8, 8)).save(link_target)
    for parent in {Path(directory, path).parent for path in layout.image_paths}:
        parent.mkdir(parents=True, exist_ok=True)
    for path in layout.image_paths:
        Path(directory, path).hardlink_to(link_target)
    for name, lines in layout.text_files.items():
        Path(directory, name).write_text("\n".join(lines))


def time_inspect(directory):
    """Return the seconds that inspecting `directory` takes, and the outcome."""
    start_time = time.perf_counter()
    process = subprocess.run([sys.executable, "-m", "hf_coreset", "inspect", directory], capture_output=True, text=True)
    if "Traceback" in process.stderr:
        sys.exit(process.stderr)
    return time.perf_counter() - start_time, "rejected" if process.returncode else "accepted"


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=25_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print_header("Layout", "Outcome", "Median seconds")
    for name, create_layout in LAYOUTS.items():
        with TemporaryDirectory() as directory:
            write_layout(directory, create_layout(arguments.files))
            seconds, outcomes = zip(*(time_inspect(directory) for _ in range(arguments.repeats)), strict=True)
        print_row(name, outcomes[0], f"{statistics.median(seconds):.1f}")


if __name__ == "__main__":
    main()
