"""Detection of the image column and the label column."""

import pytest
from datasets import ClassLabel

from tests.support import factories
from tests.support.downloads import open_source

DATASET = factories.make_dataset(12)
IMAGES = DATASET.remove_columns("label")


def add_class_label(dataset, name):
    return dataset.add_column(name, [0, 1] * 6, feature=ClassLabel(names=["a", "b"]))


BEANS = factories.make_dataset(12, image="image", label="labels").add_column("image_file_path", ["x"] * 12)
EXPORTED_CORESET = add_class_label(DATASET.rename_column("label", "breed"), "suggested_label")
SCHEMAS = {
    "cifar10": (DATASET, "img", "label"),
    "cifar100": (add_class_label(DATASET, "coarse_label").rename_column("label", "fine_label"), "img", "fine_label"),
    "beans": (BEANS.select_columns(["image_file_path", "image", "labels"]), "image", "labels"),
    "oxford pets": (
        add_class_label(DATASET, "label_cat_dog").select_columns(["label_cat_dog", "img", "label"]),
        "img",
        "label",
    ),
    "exported coreset": (add_class_label(EXPORTED_CORESET, "original_breed"), "img", "breed"),
    "id and name": (IMAGES.add_column("breed_id", [7, 3] * 6).add_column("breed", ["x", "y"] * 6), "img", "breed"),
    "file metadata": (IMAGES.add_column("width", [16, 32] * 6).add_column("breed", list("xyz") * 4), "img", "breed"),
    "nonstandard names": (factories.make_dataset(12, image="scan", label="species"), "scan", "species"),
    "plain strings": (IMAGES.add_column("uid", range(12)).add_column("breed", ["x", "y"] * 6), "img", "breed"),
}


@pytest.mark.parametrize("schema", SCHEMAS)
def test_columns_are_detected_by_type_and_then_by_name(schema):
    dataset, image_column, label_column = SCHEMAS[schema]
    source = open_source(dataset)
    assert (source.image_column, source.label_column) == (image_column, label_column)
