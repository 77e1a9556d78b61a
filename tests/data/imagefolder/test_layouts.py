"""An image directory is read correctly, or rejected with options that resolve the ambiguity."""

import os
import shutil
from itertools import product
from pathlib import Path

import datasets
import numpy as np
import pytest

from hf_coreset import CoresetError, export, prune
from hf_coreset.formatting import format_flags, quote_arguments
from tests.support import downloads, factories
from tests.support.downloads import (
    BIRDS,
    LAYOUTS,
    ROOT,
    Rejection,
    make_image_bytes,
    open_source,
    read_labels_by_split,
    write_file,
    write_images,
)


def assert_reads_as(expected, dataset=ROOT):
    """Assert the labels of `dataset`, or that it is rejected and that the suggested options work."""
    if not isinstance(expected, Rejection):
        assert read_labels_by_split(dataset) == expected
        return
    with pytest.raises(CoresetError, match=expected.message_pattern) as error:
        open_source(dataset)
    if expected.suggested_options:
        assert quote_arguments(*format_flags(expected.suggested_options)) in str(error.value)
        assert read_labels_by_split(dataset, **expected.suggested_options) == expected.expected_labels


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_from_directory(name):
    assert_reads_as(LAYOUTS[name]())


@pytest.mark.parametrize("name", list(LAYOUTS)[::4])
def test_layout_from_zip_file(name):
    expected = LAYOUTS[name]()
    assert_reads_as(expected, shutil.make_archive("download", "zip", ROOT))


@pytest.mark.parametrize("name", ["intel_scenes", "cub", "plant_pathology_in_one_directory", "photos_and_outlines"])
def test_layout_from_hub(name, hub, repo_id):
    expected = LAYOUTS[name]()
    hub.add_repo(
        repo_id, {path.relative_to(ROOT).as_posix(): path.read_bytes() for path in ROOT.rglob("*") if path.is_file()}
    )
    assert_reads_as(expected, repo_id)


def test_hub_files_named_test_are_training_rows(hub, repo_id):
    rows = write_images("{c}/a{n}.png", 18) | write_images("{c}/test_{n}.png", 6)
    hub.add_repo(repo_id, {path: make_image_bytes(path) for path in rows})
    assert read_labels_by_split(repo_id) == {"train": rows}


def test_dataset_card_declares_splits(hub, repo_id):
    expected = {"train": write_images("2023/{c}/{n}.png"), "later": write_images("2024/{c}/{n}.png", 6)}
    files = "  - {split: train, path: '2023/**'}\n  - {split: later, path: '2024/**'}"
    write_file("README.md", f"---\nconfigs:\n- config_name: default\n  data_files:\n{files}\n---\n")
    assert read_labels_by_split() == expected


DIRECTORY_TREES = {
    "a class named train": (["bus/1.png", "car/2.png", "train/3.png"], {"train": ["bus", "car", "train"]}),
    "split words in names": (
        ["flask/2.png", "flask/test_1.png", "test_tube/3.png"],
        {"train": ["flask", "flask", "test_tube"]},
    ),
    "a flat test split": (
        ["train/cat/1.png", "train/dog/2.png", "test/3.png"],
        {"train": ["cat", "dog"], "test": [None]},
    ),
    "a nested directory": (["cat/1.png", "dog/puppies/2.png"], {"train": ["cat", "dog"]}),
    "a class missing from val": (
        ["Train/a/1.png", "Train/b/2.png", "val/b/3.PNG"],
        {"train": ["a", "b"], "val": ["b"]},
    ),
    "a numbered test directory": (
        ["train/a/1.png", "train/b/2.png", "test1/3.png"],
        {"train": ["a", "b"], "test1": [None]},
    ),
    "a wrapper": (["pets/train/cat/1.png", "pets/train/dog/2.png"], {"train": ["cat", "dog"]}),
    "an image in the root": (["0.png", "cat/1.png", "dog/2.png"], {"train": [None, "cat", "dog"]}),
    "hidden and system files": (
        ["a/1.png", "b/2.png", "a/.3.png", ".git/4.png", "__MACOSX/a/5.png", "b/Thumbs.db"],
        {"train": ["a", "b"]},
    ),
}


@pytest.mark.parametrize("name", DIRECTORY_TREES)
def test_every_visible_image_becomes_a_row(name):
    files, expected = DIRECTORY_TREES[name]
    for file in files:
        write_file(file, make_image_bytes(file))
    assert {split: list(rows.values()) for split, rows in read_labels_by_split().items()} == expected
    assert not open_source().provenance.notes


def test_missing_labels_error_includes_advice():
    write_images("{c}/{n}.png", 2, classes=("train", "test"))
    with pytest.raises(CoresetError, match=r"one directory per class.*metadata\.csv"):
        open_source()


def test_train_directory_that_could_be_split_or_class_is_rejected():
    rows = write_images("train/{c}/{n}.png")
    write_images("other/{n}.png", 2)
    assert_reads_as(Rejection("a split or one of the classes", {"ignore": ["other"]}, {"train": rows}))


SPECIAL_NAMES = ["a::b", "[x]", "a*b?", "new\nline", "é 你好", "50%20"]


@pytest.mark.parametrize(
    ("name", "is_zipped"), [*product(SPECIAL_NAMES, (False, True)), (os.fsdecode(b"caf\xe9"), False)]
)
def test_special_characters_in_paths_are_literal(name, is_zipped):
    rows = write_images(f"{{c}}/{name}/{name}{{n}}.png", 3)
    dataset = shutil.make_archive("download", "zip", ROOT) if is_zipped else ROOT
    assert read_labels_by_split(dataset) == {"train": rows}
    shapes = [np.asarray(row["image"]).shape for row in open_source(dataset).to_datasets()["train"]]
    assert shapes == [(4, 4, 3)] * 3


@pytest.mark.parametrize("is_zipped", [False, True])
def test_coreset_includes_images_with_special_names(is_zipped, quick):
    names = SPECIAL_NAMES if is_zipped else [*SPECIAL_NAMES, os.fsdecode(b"caf\xe9")]
    files = [file for name in names for file in write_images(f"{{c}}/{name}{{n}}.png", 3)]
    dataset = shutil.make_archive("download", "zip", ROOT) if is_zipped else ROOT
    prune(dataset, keep=1, audit=False, output_dir="run", **quick)
    coreset = datasets.load_dataset("run/coreset", split="train")
    assert sorted(factories.get_image_bytes(coreset, "image")) == sorted(map(make_image_bytes, files))


def test_non_utf8_class_name_is_escaped():
    write_images("{c}/{n}.png", 4, classes=(os.fsdecode(b"caf\xe9"), "tea"))
    assert open_source().classes.names == ["caf\\xe9", "tea"]


def test_symlink_cycles_are_read_once():
    rows = write_images("{c}/{n}.png")
    for bird in BIRDS:
        (ROOT / bird / "up").symlink_to(Path.cwd())
        for other in BIRDS:
            (ROOT / bird / f"see_{other}").symlink_to(f"../{other}")
    assert read_labels_by_split() == {"train": rows}


def test_symlink_outside_dataset_is_followed():
    rows = write_images("{c}/{n}.png")
    (ROOT / "wren").rename("elsewhere")
    (ROOT / "wren").symlink_to("../elsewhere")
    assert read_labels_by_split() == {"train": rows}


def test_exports_are_readable_as_datasets(pets_run):
    export(pets_run, "exported")
    for dataset in ("exported", pets_run / "coreset"):
        source = open_source(dataset)
        assert {name: split.row_count for name, split in source.splits.items()} == {"train": 18, "test": 6}
        assert source.classes.names == sorted(factories.CLASS_NAMES)


def test_run_directory_inside_dataset_is_excluded():
    rows = write_images("{c}/{n}.png")
    write_file("runs/data/run.json", '{"format_version": 2}')
    write_file("runs/data/data-map.png", make_image_bytes(0))
    write_file("runs/data/kept.txt", list(rows)[:6])
    assert read_labels_by_split() == {"train": rows}


@pytest.mark.parametrize("pattern", ["extra [1]", "./extra [1]/", "data/extra [1]", "**/x*.png", "x?.png", "extra*"])
def test_ignore_accepts_names_paths_and_globs(pattern):
    rows = write_images("{c}/{n}.png")
    write_images("extra [1]/x{n}.png", 3)
    assert read_labels_by_split(ignore=pattern) == {"train": rows}
    assert "--ignore: 3 files" in open_source(ignore=pattern).provenance.notes[0]


@pytest.mark.parametrize(
    "pattern", [r"^\d+-(\w+)\.", r"-([a-z]+)$", r"(\d+)-(?P<label>[a-z]+)", "gull|tern|wren", r"all/\d+-(\w+)"]
)
def test_label_from_name_matches_name_stem_or_path(pattern):
    rows = write_images("all/{n}-{c}.png")
    assert read_labels_by_split(label_from_name=pattern) == {"train": rows}


def test_labels_option_accepts_one_list_per_class():
    rows = write_images("{n}.png")
    for bird in BIRDS:
        write_file(f"{bird}.txt", [path for path in rows if rows[path] == bird])
    assert read_labels_by_split(labels=[f"{bird}.txt" for bird in BIRDS]) == {"train": rows}


@pytest.mark.parametrize("path", ["meta/true.csv", "data/meta/true.csv", "true.csv", "outside.csv"])
def test_labels_path_is_relative_to_working_directory_or_dataset(path):
    rows = write_images("{n}.png")
    write_file("meta/true.csv", ["file,bird", *rows.items()])
    write_file("labels.csv", ["file,label", *((file, index % 2) for index, file in enumerate(rows))])
    shutil.copy(ROOT / "meta/true.csv", "outside.csv")
    assert read_labels_by_split(labels=path) == {"train": rows}


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [
        ({"ignore": "nothing"}, "--ignore 'nothing'"),
        ({"labels": "nothing.csv"}, "was not found"),
        ({"labels": "classes.txt"}, "names no image"),
        ({"label_from_name": "(unclosed"}, "not a regular expression"),
        ({"label_from_name": "zebra"}, "matches none of the file names"),
        ({"label_column": "lable"}, "one of: folder"),
    ],
)
def test_option_that_matches_nothing_is_rejected(options, message_pattern):
    write_images("{c}/{n}.png")
    write_file("classes.txt", list(BIRDS))
    with pytest.raises(CoresetError, match=message_pattern):
        open_source(**options)


@pytest.mark.parametrize("seed", range(60))
def test_random_layout_with_label_file(seed):
    """Combine a random directory layout, image reference style and table format."""
    random = np.random.default_rng(seed)

    def choose_one(*choices):
        return choices[random.integers(len(choices))]

    classes = choose_one(BIRDS, ("0", "1", "2"), ("red kite", "bus", "train"), ("None", "NA", "007"))
    directory = choose_one("{split}", "x/{split}_images", "images", "{split}/{split}")
    stem_pattern = choose_one("{n}", "p{n}", "a b {n:04}")
    start_indices = {"train": 0, "test": 0 if "{split}" in directory and choose_one(True, False) else 12}
    to_reference = choose_one(str, downloads.get_file_name, downloads.get_stem, "/mnt/old/{}".format)
    separator = choose_one(",", ";", "\t")
    header = choose_one(("file", "label"), ("Sample", "Kind"), None)
    column_step = choose_one(1, -1)
    table_path = choose_one("{}.csv", "meta/{}_list.txt", "{}_labels.tsv")
    encoding = choose_one("utf-8-sig", "utf-16", "cp1252")
    expected = []
    for split, start in start_indices.items():
        rows = write_images(f"{directory.format(split=split)}/{stem_pattern}.jpg", 12, start, classes)
        expected.append(rows)
        lines = [(to_reference(path), label) for path, label in random.permutation(list(rows.items())).tolist()]
        text = "".join(separator.join(cells[::column_step]) + "\r\n" for cells in [header, *lines] if cells)
        write_file(table_path.format(split), text.encode(encoding))
    assert list(read_labels_by_split().values()) == expected
