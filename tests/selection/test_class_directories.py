"""`export` writes a coreset as class directories that torchvision's `ImageFolder` reads."""

import csv
from pathlib import Path

import numpy as np
import pytest
from datasets import ClassLabel, Dataset
from torchvision.datasets import ImageFolder

from hf_coreset import CoresetError, audit, export, select
from tests.support import factories


@pytest.fixture(scope="module")
def audit_options(model):
    """Options for an audit, which creates a run without training."""
    return {"feature_model": model, "feature_size": 16}


def test_export_writes_kept_files_and_complete_other_splits(pets_run):
    export(pets_run, "out")
    written_files = sorted(path.relative_to("out").as_posix() for path in Path("out").rglob("*.png"))
    test_files = [path.relative_to("pets").as_posix() for path in Path("pets/test").rglob("*.png")]
    assert written_files == sorted([*(pets_run / "kept.txt").read_text().splitlines(), *test_files])
    assert all(Path("out", name).read_bytes() == Path("pets", name).read_bytes() for name in written_files)
    assert ImageFolder("out/train").classes == sorted(factories.CLASS_NAMES)
    assert [path.name for path in export(pets_run, "only", splits="train").iterdir()] == ["train"]


def test_names_are_sanitized_and_unique_and_listed_in_classes_csv(audit_options):
    names = ["T-shirt/top", "T-shirt_top", "..", "CON", "cat", "Cat", "=1+1"]
    dataset = factories.make_dataset(28, names=names)
    cells = [{"bytes": file, "path": "../../same.gif"} for file in factories.get_image_bytes(dataset)]
    audit(
        Dataset.from_dict({"img": cells, "label": dataset["label"][:]}, dataset.features),
        output_dir="run",
        **audit_options,
    )
    select("run", keep=1)
    exported = ImageFolder(export("run", "deep/out") / "train")
    with Path("deep/out/classes.csv").open(encoding="utf-8-sig") as file:
        class_by_directory = {
            record["folder"].lstrip("'"): record["class"].lstrip("'") for record in csv.DictReader(file)
        }
    class_by_content = {
        Path(path).read_bytes(): class_by_directory[exported.classes[label]] for path, label in exported.samples
    }
    assert class_by_content == {file: names[row % 7] for row, file in enumerate(factories.get_image_bytes(dataset))}
    assert len({name.casefold() for name in exported.classes}) == 7 and [*Path("deep").iterdir()] == [Path("deep/out")]


def test_export_does_not_overwrite_existing_files(pets_run):
    output_directory = factories.write_images("out", "train/red/00.png", "notes.png")
    with pytest.raises(CoresetError, match="already has train"):
        export(pets_run, output_directory)
    with pytest.raises(CoresetError, match="part of the dataset"):
        export(pets_run, "pets/small")
    export(pets_run, output_directory, splits="test")
    assert sorted(path.name for path in output_directory.iterdir()) == ["notes.png", "test", "train"]


def test_unlabelled_rows_are_not_exported_as_a_class(audit_options):
    splits = factories.make_splits(row_count=18)
    test = factories.replace_column(splits["test"], "label", [-1, *np.arange(1, 18) % 3])
    splits["test"] = test.cast_column("label", ClassLabel(names=factories.CLASS_NAMES))
    audit(splits, output_dir="run", **audit_options)
    select("run", keep=1)
    export("run", "out")
    assert (
        ImageFolder("out/test").classes == sorted(factories.CLASS_NAMES)
        and len(ImageFolder("out/test_unlabelled")) == 1
    )


@pytest.mark.parametrize("byte_count", [3, 20, 100, 300])
def test_jpeg_with_truncated_header_is_reported_and_skipped(byte_count, audit_options, capsys):
    factories.write_class_directories("pets/train", 4)
    factories.write_images("pets/test", "red/a.png", "blue/b.png")
    Path("pets/test/red/truncated.jpg").write_bytes(
        factories.encode_image(np.zeros((16, 16, 3), np.uint8), "JPEG")[:byte_count]
    )
    audit("pets", output_dir="run", **audit_options)
    select("run", keep=1)
    capsys.readouterr()
    assert len(ImageFolder(export("run", "out") / "test")) == 2
    assert "test/red/truncated.jpg" in capsys.readouterr().out
