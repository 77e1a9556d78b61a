"""Inputs that reading version 1 misread are read correctly, and the runs that it stored of them still open."""

import io
import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import datasets
import pytest

from hf_coreset import CoresetError, apply_scores, load_run, select
from tests.support import factories
from tests.support.downloads import (
    BIRDS,
    ROOT,
    get_stem,
    make_image_bytes,
    open_source,
    read_labels_by_split,
    write_file,
    write_images,
)
from tests.support.labels import format_labels

OAK_SPELLINGS = ["red oak", "red\xa0oak", "red\u202foak", "red  oak", "red oak\u200b", "red oak"]
STORED_RUNS = factories.ROOT / "tests" / "formats" / "2" / "misread-runs.zip"


def write_zip_without_utf8_flag(path, files):
    """`zipfile` sets the flag for any non-ASCII name, so ASCII names of equal length are replaced afterwards."""
    placeholders = {name: f"<{number}>".ljust(len(name.encode()), "_") for number, name in enumerate(files)}
    with zipfile.ZipFile(path, "w") as archive:
        for name in files:
            archive.writestr(placeholders[name], make_image_bytes(name))
    content = Path(path).read_bytes()
    for name, placeholder in placeholders.items():
        content = content.replace(placeholder.encode(), name.encode())
    Path(path).write_bytes(content)


def create_tar(rows):
    """Each member takes 1,024 bytes with its header, and each row has two members."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for row in rows:
            for suffix, content in (("png", make_image_bytes(row)), ("cls", str(row % 3).encode())):
                member = tarfile.TarInfo(f"{row}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def test_zip_with_unflagged_utf8_names():
    rows = {f"{name}/{number}.png": name for number, name in enumerate(["café", "猫", "ёж"] * 2)}
    write_zip_without_utf8_flag("data.zip", rows)
    assert read_labels_by_split("data.zip") == {"train": rows}
    assert [row["image"].size for row in open_source("data.zip").to_datasets()["train"]] == [(4, 4)] * 6


def test_zip_with_cp437_names():
    write_zip_without_utf8_flag("data.zip", ["caf#/1.png", "tea/2.png"])
    Path("data.zip").write_bytes(Path("data.zip").read_bytes().replace(b"caf#", "café".encode("cp437")))
    assert open_source("data.zip").classes.names == ["café", "tea"]


def write_ids_and_names(source_type, id_column, name_column, names=("crane", "hen", "crane", "owl")):
    files = list(write_images("{n}.png", 16))
    columns = {id_column: [row % 4 for row in range(16)], name_column: [names[row % 4] for row in range(16)]}
    if source_type == "csv":
        write_file("labels.csv", [("file", *columns), *zip(files, *columns.values(), strict=True)])
        return ROOT
    return datasets.Dataset.from_dict({"image": list(map(make_image_bytes, files)), **columns})


@pytest.mark.parametrize("source_type", ["csv", "dataset"])
@pytest.mark.parametrize("columns", [("class_id", "class_name"), ("label_idx", "label"), ("category_id", "category")])
def test_class_ids_with_one_name_stay_distinct(source_type, columns):
    source = open_source(write_ids_and_names(source_type, *columns))
    assert (source.label_column, source.targets.count_rows_per_class().tolist()) == (columns[0], [4, 4, 4, 4])


@pytest.mark.parametrize("source_type", ["csv", "dataset"])
def test_label_that_merges_the_ids_of_another_column_is_ambiguous(source_type):
    dataset = write_ids_and_names(source_type, "class_id", "label")
    with pytest.raises(CoresetError, match=r"label.*class_id.*--label-column"):
        open_source(dataset)
    assert open_source(dataset, label_column="label").classes.names == ["crane", "hen", "owl"]


@pytest.mark.parametrize("names", [("cat", "cat", "dog", "dog"), ("a", "b", "c", "d")])
def test_coarse_or_unique_class_names_stay_the_label(names):
    assert open_source(write_ids_and_names("csv", "class_id", "label", names)).classes.names == sorted(set(names))


def test_label_file_that_merges_id_directories_is_ambiguous():
    names = {"n01": "crane", "n02": "hen", "n03": "crane"}
    rows = write_images("{c}/{n}.png", classes=list(names))
    write_file("labels.csv", ["file,label", *((path, names[class_id]) for path, class_id in rows.items())])
    with pytest.raises(CoresetError, match=r"--label-column folder.*--labels labels\.csv"):
        open_source()
    assert read_labels_by_split(label_column="folder") == {"train": rows}
    assert open_source(labels="labels.csv").classes.names == ["crane", "hen"]


def test_fiftyone_classes_with_one_name_stay_distinct():
    labels = {get_stem(path): row % 3 for row, path in enumerate(write_images("data/a{n}.jpg"))}
    write_file("labels.json", json.dumps({"classes": ["crane", "crane", "crane (2)"], "labels": labels}))
    assert open_source().classes.names == ["crane", "crane (2)", "crane (3)"]


def test_label_file_spellings_are_one_class_and_other_columns_are_unchanged():
    labels = [*OAK_SPELLINGS, "elm", "elm"]
    for number in range(8):
        write_file(f"{number}\xa0a.png", make_image_bytes(number))
    write_file(
        "labels.csv",
        ["file,label,note", *((f"{index}\xa0a.png", label, "5\xa0kg") for index, label in enumerate(labels))],
    )
    train = open_source().to_datasets()["train"]
    assert list(train["label"]) == ["red oak"] * 6 + ["elm"] * 2
    assert set(train["note"]) == {"5\xa0kg"}


def test_label_column_spellings_are_one_class_and_the_column_is_unchanged():
    labels = [*OAK_SPELLINGS, " red oak", "caf\xe9", "cafe\u0301", None]
    source = open_source(factories.replace_column(factories.make_dataset(10), "label", labels))
    assert format_labels(source) == ["red oak"] * 7 + ["café"] * 2 + [None]
    assert list(source.to_datasets()["train"]["label"]) == labels


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([["red oak"], ["elm", "red\xa0oak"], None, []], ["red oak", "elm|red oak", None, ""]),
        (["a", "b", "a\xa0b", "a b"], ["a", "b", "a|b", "a|b"]),
    ],
)
def test_no_break_space_in_multi_label_cells(labels, expected):
    assert format_labels(open_source(factories.replace_column(factories.make_dataset(4), "label", labels))) == expected


def test_directory_spellings_are_one_class():
    write_images("train/{c}/{n}.png", 4, classes=("red oak", "elm"))
    write_images("test/{c}/{n}.png", 2, 4, classes=("red\xa0oak", "elm"))
    assert sorted(read_labels_by_split()["test"].values()) == ["elm", "red oak"]


@pytest.mark.parametrize("source_type", ["directory", "zip", "hub"])
def test_decimal_class_directory_is_read_and_hidden_images_are_counted(source_type, hub, repo_id):
    rows = write_images("{c}/{n}.png", classes=(".22 cal", ".308", "9mm"))
    write_images("{c}/{n}.png", 6, classes=(".2024-backup", ".old", ".ipynb_checkpoints"))
    dataset = ROOT
    if source_type == "zip":
        dataset = shutil.make_archive("download", "zip", ROOT)
    elif source_type == "hub":
        hub.add_repo(repo_id, {path.relative_to(ROOT).as_posix(): path.read_bytes() for path in ROOT.rglob("*.png")})
        dataset = repo_id
    assert read_labels_by_split(dataset) == {"train": rows}
    (note,) = open_source(dataset).provenance.notes
    assert "directory is hidden: 4 images (.2024-backup/0.png" in note


@pytest.mark.parametrize(
    "create_target", [BIRDS.index, str, lambda label: {"label": BIRDS.index(label), "confidence": 0.5}]
)
def test_fiftyone_labels_have_their_class_names(create_target):
    rows = write_images("data/a{n}.jpg")
    labels = {get_stem(path): create_target(label) for path, label in rows.items()} | {"a0": None}
    write_file("labels.json", json.dumps({"classes": BIRDS, "labels": labels}))
    assert read_labels_by_split() == {"train": rows | {"data/a0.jpg": None}}


def test_concatenated_tar_files_are_read_completely():
    write_file("train-0.tar", create_tar(range(10)) + create_tar(range(10, 12)) + create_tar(range(12, 30)))
    assert list(open_source().to_datasets()["train"]["cls"]) == [row % 3 for row in range(30)]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[:20480],
        lambda content: content[: 20480 + 100],
        lambda content: content[: 20480 + 520],
        lambda content: content[:20480] + b"x" * 512 + content[20480 + 512 :],
        lambda content: content + create_tar(range(20, 30))[:100],
    ],
    ids=["between members", "within a header", "within a member", "invalid header", "second archive"],
)
def test_truncated_or_corrupt_tar_file_is_rejected(corrupt):
    write_file("train-0.tar", corrupt(create_tar(range(20))))
    with pytest.raises(CoresetError, match=r"Cannot read train-0\.tar"):
        open_source().load_index("train")


def test_constant_box_columns_are_not_reported_as_placeholder_labels():
    train = write_images("train/{c}/images/{c}_{i}.JPEG")
    validation = write_images("val/images/val_{n}.JPEG", 6)
    lines = [f"{Path(path).name}\t{label}\t0\t0\t63\t63" for path, label in validation.items()]
    write_file("val/val_annotations.txt", lines)
    assert read_labels_by_split() == {"train": train, "val": validation}
    assert not any("placeholder" in note for note in open_source().provenance.notes)


def test_constant_test_label_is_reported_as_a_placeholder():
    train = write_images("train/{n}.png")
    test = write_images("test/{n}.png", 6, 12)
    write_file("labels.csv", ["file,label", *train.items(), *((path, "gull") for path in test)])
    assert "Every label of test is gull, a placeholder, so it is unlabelled" in open_source().provenance.notes


@pytest.mark.parametrize(
    ("name", "row_count", "class_count"),
    [
        ("unflagged.zip", 12, 3),
        ("shared-class-name-in-csv", 12, 2),
        ("shared-class-name-in-parquet", 12, 2),
        ("no-break-space-in-csv", 12, 3),
        ("no-break-space-in-parquet", 12, 3),
        ("decimal-directory", 8, 2),
        ("fiftyone", 12, 3),
        ("concatenated-tar", 12, 3),
        ("truncated-tar", 12, 3),
    ],
)
def test_run_stored_under_reading_version_1_opens_with_its_rows(name, row_count, class_count, tmp_path):
    """The archive has each source and its audited run, as written by the release with reading version 1."""
    shutil.unpack_archive(STORED_RUNS)
    run = Path("runs", name)
    manifest = factories.read_manifest(run)
    manifest["source"]["origin"]["location"] = str(tmp_path / "sources" / name)
    (run / "run.json").write_text(json.dumps(manifest))
    stored = factories.read_score_table(run)

    train = load_run(run)["train"]
    assert len(train) == row_count
    assert list(train["auto_priority"]) == stored["auto_priority"]
    assert list(apply_scores(Path("sources", name), run)["train"]["auto_priority"]) == stored["auto_priority"]
    select(run, keep=1)
    assert len(datasets.load_dataset(f"{run}/coreset", split="train")) == row_count - stored["label"].count(None)
    assert len(factories.read_manifest(run)["source"]["classes"]["names"]) == class_count
    assert factories.read_score_table(run)["label"] == stored["label"]
