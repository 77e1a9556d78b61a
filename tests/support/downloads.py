"""Tiny datasets in the layouts of well-known downloads and of users' directories, and helpers to read them.

Each function in `LAYOUTS` writes a dataset into `ROOT`. It returns the expected labels as {split: {path: label}}, with
None for an unlabelled image, or a `Rejection` if the dataset must be rejected without further options.
"""

import io
import json
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
from PIL import Image

from hf_coreset.data.cache import Cache
from hf_coreset.data.source import load_source
from hf_coreset.option_parsing import parse_options
from hf_coreset.options import ReadingOptions

ROOT = Path("data")
BIRDS = ("gull", "tern", "wren")
MULTI_LABELS = ("gull", "tern", "gull|tern", "wren", "tern|wren", "")
PARENT_DIRECTORY_OPTION = {"label_from_name": "([^/]+)/[^/]+$"}
LAYOUTS = {}


@dataclass(frozen=True)
class Rejection:
    message_pattern: str
    suggested_options: dict = field(default_factory=dict)  # The error message must contain them as flags.
    expected_labels: dict | None = None  # The result with `suggested_options`.


def open_source(dataset=ROOT, **options):
    """Return the `DatasetSource` of `dataset`, with a cache in the working directory."""
    return load_source(dataset, parse_options(ReadingOptions, options), Cache(Path("cache").absolute(), 10**9))


def read_labels_by_split(dataset=ROOT, **options):
    """Return the labels of `dataset` as {split: {path: label}}."""
    source = open_source(dataset, **options)
    labels = {}
    for split in source.splits:
        targets = source.read_targets(split)
        paths = source.load_index(split).raw_file_paths
        labels[split] = {
            path: targets.format_label(row) if targets.labelled_mask[row] else None for row, path in enumerate(paths)
        }
        assert len(labels[split]) == len(paths)
    return labels


def register_layout(write_layout):
    LAYOUTS[write_layout.__name__.removeprefix("write_")] = write_layout
    return write_layout


def write_file(path, content):
    """Write `content` to `path` under `ROOT`. It is bytes, text, or a list of lines, each a string or CSV cells."""
    if isinstance(content, list):
        content = "".join((line if isinstance(line, str) else ",".join(map(str, line))) + "\n" for line in content)
    (ROOT / path).parent.mkdir(parents=True, exist_ok=True)
    (ROOT / path).write_bytes(content if isinstance(content, bytes) else content.encode())


def make_image_bytes(seed):
    pixels = np.random.default_rng(zlib.crc32(ascii(seed).encode())).integers(0, 256, (4, 4, 3), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def write_images(pattern, count=12, start=0, classes=BIRDS):
    """Write `count` images that cycle through `classes`, and return {path: label}.

    The fields of the path `pattern` are {n}: the image's index from `start`, {c}: its class name, {k}: its class id,
    and {i}: its index within the class.
    """
    rows = {}
    for index in range(start, start + count):
        index_in_class, class_id = divmod(index, len(classes))
        rows[pattern.format(n=index, i=index_in_class, k=class_id, c=classes[class_id])] = classes[class_id]
    for path in rows:
        write_file(path, make_image_bytes(path))
    return rows


def drop_labels(rows):
    return dict.fromkeys(rows)


def label_by_directory(rows):
    return {path: Path(path).parent.name for path in rows}


def to_class_ids(rows):
    return {path: str(BIRDS.index(label)) for path, label in rows.items()}


def get_file_name(path):
    return Path(path).name


def get_stem(path):
    return Path(path).stem


def encode_multi_hot(label, on=1, off=0):
    return [on if bird in label.split("|") else off for bird in BIRDS]


def enumerate_rows(rows):
    return [(index, path, label) for index, (path, label) in enumerate(rows.items())]


# Class directories


@register_layout
def write_caltech():
    for bird in BIRDS:
        for index in range(4):
            write_file(f"Annotations/{bird}/annotation_{index:04}.mat", b"MATLAB")
    return {"train": write_images("101_ObjectCategories/{c}/image_{i:04}.jpg")}


@register_layout
def write_intel_scenes():
    return {
        "seg_train": write_images("seg_train/seg_train/{c}/{n}.jpg"),
        "seg_test": write_images("seg_test/seg_test/{c}/{n}.jpg", 6, 12),
        "seg_pred": drop_labels(write_images("seg_pred/seg_pred/{n}.jpg", 4, 18)),
    }


@register_layout
def write_plant_diseases_with_test_directory_at_root():
    return {
        "train": write_images("Augmented/Augmented/train/{c}/{n}.jpg"),
        "valid": write_images("Augmented/Augmented/valid/{c}/{n}.jpg", 6, 12),
        "test": drop_labels(write_images("test/test/{n}.jpg", 4, 18)),
    }


@register_layout
def write_flowers_with_numbered_classes():
    write_file("cat_to_name.json", json.dumps(dict(enumerate(BIRDS))))
    write_file("classes.csv", ["id,label", *enumerate(BIRDS)])
    write_file("train_log.csv", ["epoch,loss", *((index, 1 / (index + 1)) for index in range(3))])
    return {
        "train": to_class_ids(write_images("flowers/train/{k}/{i}.jpg")),
        "valid": to_class_ids(write_images("flowers/valid/{k}/{i}.jpg", 6)),
    }


@register_layout
def write_brain_scans_next_to_their_duplicate():
    rows = write_images("{c}/{n}.jpg", classes=("no", "yes"))
    for path in rows:
        write_file(f"brain_tumor_dataset/{path}", make_image_bytes(path))
    return {"train": rows}


@register_layout
def write_subdirectory_whose_files_have_same_names_and_sizes():
    return {"train": write_images("{c}/{i}.png") | write_images("gull/young/{i}.png", 4, classes=("gull",))}


@register_layout
def write_radiographs_with_masks_per_class():
    write_images("{c}/masks/{c}-{i}.png")
    for bird in BIRDS:
        write_file(
            f"{bird}.metadata.csv",
            ["FILE NAME,FORMAT,SIZE,URL", *((f"{bird}-{index}", "PNG", 256, index % 2) for index in range(4))],
        )
    return {"train": write_images("{c}/images/{c}-{i}.png")}


@register_layout
def write_ultrasound_with_masks_next_to_images():
    write_images("{c}/{c} ({i})_mask.png")
    return {"train": write_images("{c}/{c} ({i}).png")}


@register_layout
def write_faces_with_and_without_mask():
    return {"train": write_images("{c}/{i}.jpg", classes=("mask", "no_mask"))}


@register_layout
def write_faces_whose_names_end_in_mask():
    return {
        "train": write_images("bare/{n}.jpg", classes=("bare",)) | write_images("worn/{n}_mask.jpg", 12, 6, ("worn",))
    }


@register_layout
def write_faces_with_two_types_of_mask():
    return {"train": write_images("train/{c}/{i}.jpg", classes=("with_mask", "without_mask", "incorrect_mask"))}


@register_layout
def write_classes_called_valid_and_invalid():
    return {"train": write_images("{c}/{n}.jpg", classes=("valid", "invalid"))}


@register_layout
def write_vehicles_in_splits():
    classes = ("bus", "car", "train")
    return {
        "train": write_images("train/{c}/{n}.jpg", classes=classes),
        "test": write_images("test/{c}/{n}.jpg", 6, 12, classes),
    }


@register_layout
def write_splits_within_classes():
    return {"train": write_images("{c}/train/{n}.jpg"), "test": write_images("{c}/test/{n}.jpg", 6, 12)}


@register_layout
def write_classes_within_parts():
    return {"train": write_images("part_1/{c}/{n}.jpg") | write_images("part_2/{c}/{n}.jpg", 6, 12)}


@register_layout
def write_patients_within_classes():
    return {"train": write_images("{c}/patient{i}/scan.png")}


@register_layout
def write_uppercase_test_split():
    test = write_images("TEST/{c}/{n}.jpg", 6, 12, ("Gull", "Tern", "Wren"))
    return {
        "training": write_images("Training/{c}/{n}.jpg"),
        "test": {path: label.lower() for path, label in test.items()},
    }


@register_layout
def write_test_split_next_to_unnamed_one():
    return {"train": write_images("main/{c}/{n}.jpg"), "public_test": write_images("public_test/{c}/{n}.jpg", 6, 12)}


@register_layout
def write_class_directories_next_to_unlabelled_images():
    return {"train": write_images("{c}/{n}.jpg"), "unlabeled": drop_labels(write_images("unlabeled/{n}.jpg", 4, 12))}


@register_layout
def write_class_directories_with_credits():
    rows = write_images("{c}/{n}.jpg")
    write_file(
        "credits.csv",
        ["file,photographer,license", *((path, "ab"[index % 2], "CC") for index, path, _ in enumerate_rows(rows))],
    )
    write_file("README.txt", "See gull/0.jpg")
    write_file("md5sums.txt", [f"{zlib.crc32(path.encode()):x}  {path}" for path in rows])
    return {"train": rows}


@register_layout
def write_class_directories_with_predictions():
    train = write_images("train/{c}/{n}.jpg")
    test = write_images("test/{c}/{n}.jpg", 6, 12)
    write_file(
        "predictions.csv", ["file,label", *((path, BIRDS[index // 2]) for index, path, _ in enumerate_rows(test))]
    )
    return {"train": train, "test": test}


@register_layout
def write_class_directories_with_few_corrections():
    rows = write_images("{c}/{n}.jpg")
    write_file("fixes.csv", ["file,label", "gull/0.jpg,wren"])
    return {"train": rows | {"gull/0.jpg": "wren"}}


@register_layout
def write_class_directories_with_boxes():
    rows = write_images("{c}/{n}.jpg")
    boxes = (
        (path, index % 4, 2, 30 + side, 40, part)
        for index, path, _ in enumerate_rows(rows)
        for side, part in enumerate(("beak", "wing"))
    )
    write_file("boxes.csv", ["filename,x,y,w,h,class", *boxes])
    return {"train": rows}


@register_layout
def write_one_zip_file_per_split():
    expected = {}
    for split, start in (("train", 0), ("test", 12)):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for index in range(start, start + 6):
                archive.writestr(f"{BIRDS[index % 3]}/{index}.jpg", make_image_bytes(index))
        write_file(f"{split}.zip", buffer.getvalue())
        expected[split] = {
            f"{split}/{BIRDS[index % 3]}/{index}.jpg": BIRDS[index % 3] for index in range(start, start + 6)
        }
    return expected


@register_layout
def write_validation_within_training_directory():
    return {"train": write_images("train/{c}/{n}.jpg"), "val": write_images("train/val/{c}/{n}.jpg", 6, 12)}


@register_layout
def write_class_directories_next_to_non_tables():
    for file, content in {
        "labels.csv": "\n",
        "blob": bytes(range(256)),
        "a.json": "[]",
        "b.json": "{}",
        "c.json": "3",
    }.items():
        write_file(file, content)
    write_file("labels.txt", [f"{class_id} {bird}" for class_id, bird in enumerate(BIRDS)])
    return {"train": to_class_ids(write_images("{k}/{i}.jpg"))}


# Class directories with lists


@register_layout
def write_cub():
    rows = write_images("CUB/images/00{k}.{c}/{c}_{n:04}.jpg", 18)
    write_images("CUB/segmentations/00{k}.{c}/{c}_{n:04}.png", 18)
    lines = enumerate_rows(rows)
    write_file("CUB/images.txt", [f"{index + 1} {path.removeprefix('CUB/images/')}" for index, path, _ in lines])
    write_file("CUB/image_class_labels.txt", [f"{index + 1} {BIRDS.index(label) + 1}" for index, _, label in lines])
    write_file("CUB/train_test_split.txt", [f"{index + 1} {int(index < 12)}" for index, _, _ in lines])
    write_file(
        "CUB/bounding_boxes.txt", [f"{index + 1} {index % 2}2.0 {index % 4}7.0 30.0 40.0" for index, _, _ in lines]
    )
    write_file("CUB/classes.txt", [f"{class_id + 1} 00{class_id}.{bird}" for class_id, bird in enumerate(BIRDS)])
    labels = list(label_by_directory(rows).items())
    return {"train": dict(labels[:12]), "test": dict(labels[12:])}


@register_layout
def write_stanford_cars_with_same_names_in_both_splits():
    expected = {split: write_images(f"car_data/car_data/{split}/{{c}}/{{n:05}}.jpg") for split in ("train", "test")}
    for split, rows in expected.items():
        write_file(
            f"anno_{split}.csv",
            [(get_file_name(path), index % 2 + 5, 7, 30, 40, index % 3 + 1) for index, path, _ in enumerate_rows(rows)],
        )
    write_file("names.csv", list(BIRDS))
    return expected


@register_layout
def write_indoor_scenes_with_unlisted_images():
    expected = {
        split: write_images("Images/{c}/{n}.jpg", 6, start)
        for split, start in (("train", 0), ("test", 6), ("unlisted", 12))
    }
    write_file("TrainImages.txt", [path.removeprefix("Images/") for path in expected["train"]])
    write_file("TestImages.txt", [path.removeprefix("Images/") for path in expected["test"]])
    return expected


@register_layout
def write_only_list_of_test_images():
    train = write_images("{c}/{i}.jpg", classes=("red kite", "sea gull"))
    test = write_images("{c}/{i}.jpg", 4, 12, ("red kite", "sea gull"))
    write_file("testing_list.txt", list(test))
    return {"train": train, "testing": test}


@register_layout
def write_lists_in_directories_named_as_splits():
    expected = {"train": write_images("images/{c}/{n}.jpg"), "val": write_images("images/{c}/{n}.jpg", 6, 12)}
    for split, rows in expected.items():
        write_file(f"lists/{split}/files.idx", list(rows))
    return expected


@register_layout
def write_trainval_next_to_its_parts():
    expected = {
        split: write_images("images/{c}/{n}.jpg", 6, start) for split, start in (("train", 0), ("val", 6), ("test", 12))
    }
    for split, rows in (*expected.items(), ("trainval", expected["train"] | expected["val"])):
        write_file(f"{split}.txt", [get_stem(path) for path in rows])
    return expected


@register_layout
def write_splits_under_json_keys():
    expected = {"train": write_images("images/{c}/{n}.jpg"), "test": write_images("images/{c}/{n}.jpg", 6, 12)}
    lines = {
        split: [[path, BIRDS.index(label), label] for path, label in rows.items()] for split, rows in expected.items()
    }
    write_file("split_zhou.json", json.dumps(lines))
    return expected


@register_layout
def write_lists_of_files_under_json_keys():
    expected = {"train": write_images("{c}/{n}.jpg", 6), "test": write_images("{c}/{n}.jpg", 6, 12)}
    write_file("splits.json", json.dumps({split: list(rows) for split, rows in expected.items()}))
    return expected


@register_layout
def write_imagenette():
    train = write_images("train/{c}/{n}.JPEG")
    val = write_images("val/{c}/{n}.JPEG", 6, 12)
    lines = ((path, label, BIRDS[index // 2 % 3], path in val) for index, path, label in enumerate_rows(train | val))
    write_file("noisy_imagenette.csv", ["path,noisy_labels_0,noisy_labels_50,is_valid", *lines])
    return {"train": train, "valid": val}


@register_layout
def write_imagenet_with_numbers_for_validation():
    train = write_images("train/{c}/{c}_{n}.JPEG")
    val = write_images("val/ILSVRC_val_{n}.JPEG", 6)
    write_file("train.txt", [f"{path[6:]} {label}" for path, label in to_class_ids(train).items()])
    write_file("val.txt", [f"{get_file_name(path)} {label}" for path, label in to_class_ids(val).items()])
    return {"train": train, "val": val}


@register_layout
def write_imagenet_with_line_numbers_in_lists():
    train = write_images("Data/train/{c}/{c}_{n}.JPEG")
    val = write_images("Data/val/ILSVRC_val_{n}.JPEG", 6)
    write_file(
        "ImageSets/train_cls.txt",
        [f"{label}/{get_stem(path)} {index + 1}" for index, path, label in enumerate_rows(train)],
    )
    write_file("ImageSets/val.txt", [f"{get_stem(path)} {index + 1}" for index, path, _ in enumerate_rows(val)])
    return {"train": train, "val": drop_labels(val)}


@register_layout
def write_distracted_drivers():
    train = write_images("imgs/train/c{k}/img_{n}.jpg")
    test = write_images("imgs/test/img_{n}.jpg", 6, 12)
    write_file(
        "driver_imgs_list.csv",
        [
            "subject,classname,img",
            *((f"p{index % 2}", f"c{index % 3}", get_file_name(path)) for index, path, _ in enumerate_rows(train)),
        ],
    )
    write_file("sample_submission.csv", ["img,c0,c1,c2", *((get_file_name(path), 0.1, 0.1, 0.1) for path in test)])
    return {"train": label_by_directory(train), "test": drop_labels(test)}


@register_layout
def write_gtsrb_on_kaggle():
    expected = {
        "train": write_images("Train/{k}/0000{k}_{n}.png"),
        "test": write_images("Test/{n:05}.png", 6),
        "meta": write_images("Meta/{k}.png", 3),
    }
    for split, rows in expected.items():
        write_file(
            f"{split.title()}.csv",
            [
                "Width,Height,ClassId,Path",
                *((index % 2, 30, index % 3, path) for index, path, _ in enumerate_rows(rows)),
            ],
        )
    return {split: to_class_ids(rows) for split, rows in expected.items()}


@register_layout
def write_gtsrb_with_table_per_class():
    train = write_images("Final_Training/Images/0000{k}/{i:05}.ppm")
    test = write_images("Final_Test/Images/{n:05}.ppm", 6)
    for class_id in range(3):
        write_file(
            f"Final_Training/Images/0000{class_id}/GT-0000{class_id}.csv",
            ["Filename;Width;ClassId", *(f"{index:05}.ppm;3{index};{class_id}" for index in range(4))],
        )
    write_file(
        "GT-final_test.csv",
        [
            "Filename;Width;ClassId",
            *(f"{get_file_name(path)};30;{index % 3}" for index, path, _ in enumerate_rows(test)),
        ],
    )
    return {"final_training": to_class_ids(train), "final_test": to_class_ids(test)}


@register_layout
def write_numbered_directories_with_table_for_test_images():
    train = write_images("train/0000{k}/{n}.png")
    test = write_images("test/{n}.png", 6, 12)
    write_file(
        "answers.csv",
        [
            "file,channels,class",
            *((get_file_name(path), 1 + index // 3, index % 3) for index, path, _ in enumerate_rows(test)),
        ],
    )
    return {
        "train": label_by_directory(train),
        "test": {path: f"0000{class_id}" for path, class_id in to_class_ids(test).items()},
    }


@register_layout
def write_eurosat_with_index_column():
    expected = {
        "train": write_images("EuroSAT/{c}/{c}_{n}.jpg"),
        "validation": write_images("EuroSAT/{c}/{c}_{n}.jpg", 6, 12),
    }
    for split, rows in expected.items():
        write_file(
            f"EuroSAT/{split}.csv",
            [
                ",Filename,Label,ClassName",
                *((index, path[8:], index % 3, label) for index, path, label in enumerate_rows(rows)),
            ],
        )
    return {split: to_class_ids(rows) for split, rows in expected.items()}


# Label files


@register_layout
def write_isic_with_ground_truth_and_metadata():
    rows = write_images("ISIC_2019_Training_Input/ISIC_{n:07}.jpg")
    write_images("ISIC_2019_Training_Input/ISIC_{n:07}_superpixels.png")
    ground_truth = ((get_stem(path), *encode_multi_hot(label, on=1.0, off=0.0), 0.0) for path, label in rows.items())
    write_file("ISIC_2019_Training_GroundTruth.csv", [("image", *BIRDS, "UNK"), *ground_truth])
    write_file(
        "ISIC_2019_Training_Metadata.csv",
        [
            "image,age,sex",
            *((get_stem(path), 50 + index % 4, "fm"[index % 2]) for index, path, _ in enumerate_rows(rows)),
        ],
    )
    return {"train": rows}


@register_layout
def write_melanoma_with_test_table_that_has_no_target():
    train = write_images("jpeg/train/ISIC_{n}.jpg", classes="01")
    test = write_images("jpeg/test/ISIC_{n}.jpg", 6, 12)
    write_file(
        "train.csv",
        [
            "image_name,sex,diagnosis,target",
            *((get_stem(path), index // 6, BIRDS[index % 3], label) for index, path, label in enumerate_rows(train)),
        ],
    )
    write_file(
        "test.csv", ["image_name,sex", *((get_stem(path), index % 2) for index, path, _ in enumerate_rows(test))]
    )
    return {"train": train, "test": drop_labels(test)}


@register_layout
def write_plant_pathology_in_one_directory():
    train = write_images("images/Train_{n}.jpg")
    test = write_images("images/Test_{n}.jpg", 6)
    write_file(
        "train.csv",
        [("image_id", *BIRDS), *((get_stem(path), *encode_multi_hot(label)) for path, label in train.items())],
    )
    write_file("test.csv", ["image_id", *map(get_stem, test)])
    write_file("sample_submission.csv", [("image_id", *BIRDS), *((get_stem(path), 0.25, 0.25, 0.25) for path in test)])
    return {"train": train, "test": drop_labels(test)}


@register_layout
def write_cifar_on_kaggle_with_same_numbers_in_both_splits():
    train = write_images("train/{n}.png", start=1)
    test = write_images("test/{n}.png", 24, 1)
    write_file("labels.csv", ["id,label", *((get_stem(path), label) for path, label in train.items())])
    write_file(
        "sampleSubmission.csv",
        ["id,label", *((get_stem(path), BIRDS[index // 8]) for index, path, _ in enumerate_rows(test))],
    )
    return {"train": train, "test": drop_labels(test)}


@register_layout
def write_missing_image_whose_name_is_in_test_split():
    train = write_images("train/{n}.png")
    test = write_images("test/{n}.png", 13)
    write_file("train.csv", ["id,label", *((get_stem(path), label) for path, label in train.items()), "12,gull"])
    return {"train": train, "test": drop_labels(test)}


@register_layout
def write_placeholder_within_only_table():
    train = to_class_ids(write_images("images/{n}.jpg"))
    test = write_images("images/{n}.jpg", 6, 12)
    lines = [
        *((path, label, "Training") for path, label in train.items()),
        *((path, "?", "PublicTest") for path in test),
    ]
    write_file("data.csv", ["path,emotion,Usage", *lines])
    return {"training": train, "publictest": drop_labels(test)}


@register_layout
def write_unusual_value_in_split_column():
    expected = {
        split: write_images("{n}.jpg", 6, start) for split, start in (("train", 0), ("test", 6), ("hold_out", 12))
    }
    lines = ((path, label, split.replace("_", "-")) for split, rows in expected.items() for path, label in rows.items())
    write_file("metadata.csv", ["file_name,label,split", *lines])
    return expected


@register_layout
def write_table_whose_classes_include_train():
    rows = write_images("{n}.jpg", classes=("bus", "train", "test"))
    write_file("metadata.csv", ["file_name,label", *rows.items()])
    return {"train": rows}


@register_layout
def write_whales_whose_label_is_called_id():
    rows = write_images("train/{n:08x}.jpg", start=2700, classes=[f"w_{letter}" for letter in "abcdefgh"])
    write_file("train.csv", ["Image,Id", *((get_file_name(path), label) for path, label in rows.items())])
    return {"train": rows}


@register_layout
def write_test_table_with_different_titles():
    train = write_images("train/{n}.jpg")
    test = write_images("test/{n}.jpg", 6, 12)
    write_file(
        "train.csv",
        [
            "file,species_id,species",
            *((get_file_name(path), index % 3, label) for index, path, label in enumerate_rows(train)),
        ],
    )
    write_file("solution.txt", [f"{get_file_name(path)} {label}" for path, label in test.items()])
    return {"train": train, "test": test}


@register_layout
def write_table_for_training_and_class_directories_for_testing():
    train = write_images("train/{n}.jpg")
    test = write_images("test/{c}/{n}.jpg", 6, 12)
    write_file("train.csv", ["file,label", *((get_file_name(path), label) for path, label in train.items())])
    return {"train": train, "test": test}


@register_layout
def write_one_table_for_images_and_test_directories():
    train = write_images("images/a{n}.jpg")
    test = write_images("test/a{n}.jpg", 6, 12)
    write_file("labels.csv", ["file,label", *((get_file_name(path), label) for path, label in (train | test).items())])
    return {"train": train, "test": test}


@register_layout
def write_list_whose_labels_have_spaces():
    rows = write_images("images/{n:07}.jpg", classes=("Boeing 707", "Boeing 737 MAX", "Spitfire"))
    write_file("images_variant_train.txt", [f"{get_stem(path)} {label}" for path, label in rows.items()])
    return {"train": rows}


@register_layout
def write_list_whose_files_have_spaces():
    rows = write_images("my photos/shot {n}.jpg")
    write_file("index", [f"{path} {label}" for path, label in rows.items()])
    return {"train": rows}


@register_layout
def write_label_before_path():
    rows = write_images("images/a{n}.jpg")
    write_file("list.csv", [f"{label};/home/someone/else/{get_file_name(path)}" for path, label in rows.items()])
    return {"train": rows}


@register_layout
def write_directory_and_file_in_separate_columns():
    rows = write_images("roll{k}/{i}.jpg", classes=("a", "b", "c"))
    rows = {path: BIRDS[index // 4] for index, path, _ in enumerate_rows(rows)}
    write_file("labels.csv", ["roll,frame,label", *((*path.split("/"), label) for path, label in rows.items())])
    return {"train": rows}


@register_layout
def write_dates_as_directories():
    rows = write_images("2024-05-01/a{n}.jpg") | write_images("2024-05-02/a{n}.jpg", 6, 12)
    write_file("survey.csv", ["photo,bird", *rows.items()])
    return {"train": rows}


@register_layout
def write_sites_as_directories_that_table_repeats():
    rows = write_images("north/a{n}.jpg") | write_images("south/a{n}.jpg", 6, 12)
    write_file("survey.csv", ["photo,site,bird", *((path, path[:5], label) for path, label in rows.items())])
    return {"train": rows}


@register_layout
def write_ids_without_zero_padding():
    rows = write_images("images/{n:05}.png")
    write_file(
        "labels.csv", ["row,image,label", *((11 - index, index, label) for index, _, label in enumerate_rows(rows))]
    )
    return {"train": rows}


@register_layout
def write_version_numbers_as_classes():
    rows = write_images("{n}.jpg", classes=("1.1", "1.10", "2.0"))
    write_file("labels.csv", ["file,label", *rows.items()])
    return {"train": rows}


@register_layout
def write_one_sheet_per_split():
    expected = {"train": write_images("{n}.jpg"), "test": write_images("{n}.jpg", 6, 12)}
    workbook = openpyxl.Workbook()
    for split, rows in expected.items():
        sheet = workbook.create_sheet(split.title())
        for line in (["Bird survey"], ["Photo", "Species"], *rows.items()):
            sheet.append(line)
    workbook.save(ROOT / "survey.xlsx")
    return expected


@register_layout
def write_parquet_file_of_ids_and_splits():
    expected = {"train": write_images("images/a{n}.jpg"), "test": write_images("images/a{n}.jpg", 6, 12)}
    lines = [(get_stem(path), label, split) for split, rows in expected.items() for path, label in rows.items()]
    pd.DataFrame(lines, columns=["uid", "bird", "subset"]).to_parquet(ROOT / "index.parquet")
    return expected


@register_layout
def write_label_studio_json():
    rows = write_images("images/a{n}.jpg")
    tasks = [
        {
            "id": index,
            "data": {"image": f"/data/upload/3/0f3a9b2c-{get_file_name(path)}"},
            "annotations": [
                {"completed_by": index % 2, "result": [{"type": "choices", "value": {"choices": [label]}}]}
            ],
            "predictions": [{"result": [{"value": {"choices": [BIRDS[index // 4]]}}]}],
            "meta": {},
        }
        for index, path, label in enumerate_rows(rows)
    ]
    write_file("project-3.json", json.dumps(tasks))
    return {"train": rows}


@register_layout
def write_coco_style_ids_that_are_not_names():
    rows = write_images("train/{n}.jpg")
    content = {
        "images": [
            {"id": 11 - index, "file_name": get_file_name(path), "width": 4} for index, path, _ in enumerate_rows(rows)
        ],
        "annotations": [{"id": index, "image_id": 11 - index, "category_id": index % 3} for index in range(12)],
        "categories": [{"id": class_id, "name": bird} for class_id, bird in enumerate(BIRDS)],
    }
    write_file("annotations/train.json", json.dumps(content))
    return {"train": to_class_ids(rows)}


def make_json_layout(to_document):
    def write_layout():
        rows = write_images("images/a{n}.jpg")
        write_file(
            "dataset.json", json.dumps(to_document({get_file_name(path): label for path, label in rows.items()}))
        )
        return {"train": rows}

    return write_layout


LAYOUTS |= {
    "json_of_labels_by_file": make_json_layout(dict),
    "json_of_records_by_file": make_json_layout(lambda rows: {file: {"bird": label} for file, label in rows.items()}),
    "json_of_files_by_class": make_json_layout(
        lambda rows: {label: [file for file in rows if rows[file] == label] for label in BIRDS}
    ),
    "json_of_pairs_under_key": make_json_layout(lambda rows: {"labels": list(rows.items())}),
    "json_of_labels_under_key": make_json_layout(lambda rows: {"version": 2, "labels": rows}),
    "json_of_columns": make_json_layout(lambda rows: pd.DataFrame(rows.items(), columns=["file", "bird"]).to_dict()),
}


@register_layout
def write_table_per_batch_whose_names_repeat():
    rows = {}
    for day, classes in (("day1", BIRDS), ("day2", BIRDS[::-1])):
        batch = write_images(f"images/{day}/p{{n}}.jpg", classes=classes)
        write_file(f"sheets/{day}.csv", ["id,y", *((get_file_name(path), label) for path, label in batch.items())])
        rows |= batch
    return {"train": rows}


@register_layout
def write_training_list_next_to_labels_for_all():
    train = write_images("a{n}.jpg")
    unlisted = write_images("a{n}.jpg", 6, 12)
    write_file("train.txt", list(train))
    write_file("labels.csv", ["file,label", *(train | unlisted).items()])
    return {"train": train, "unlisted": unlisted}


@register_layout
def write_boolean_test_column():
    train = write_images("a{n}.jpg")
    test = write_images("a{n}.jpg", 6, 12)
    write_file("all.csv", ["file,label,test", *((path, label, path in test) for path, label in (train | test).items())])
    return {"train": train, "test": test}


@register_layout
def write_placeholder_for_test_images_in_class_directories():
    train = write_images("train/{c}/{n}.jpg")
    test = write_images("test/{c}/{n}.jpg", 6, 12)
    write_file("test.csv", ["file,label", *((get_file_name(path), "gull") for path in test)])
    return {"train": train, "test": test}


@register_layout
def write_pets_with_numbers_for_breeds_and_species():
    expected = {"train": write_images("images/{c}_{n}.jpg"), "test": write_images("images/{c}_{n}.jpg", 6, 12)}
    write_images("annotations/trimaps/{c}_{n}.png", 18)
    for rows, sheet in zip(expected.values(), ("trainval", "test"), strict=True):
        lines = [
            f"{get_stem(path)} {index % 3 + 1} {1 + (index % 3 > 0)} {index % 3 or 1}"
            for index, path, _ in enumerate_rows(rows)
        ]
        write_file(f"annotations/{sheet}.txt", ["#Image CLASS-ID SPECIES BREED ID", *lines])
    return expected


@register_layout
def write_one_hot_as_numpy_saves_it():
    rows = write_images("a{n}.jpg")
    write_file(
        "y.csv",
        [
            ("file", *BIRDS),
            *((path, *encode_multi_hot(label, on="1.0e+00", off="0.0e+00")) for path, label in rows.items()),
        ],
    )
    return {"train": rows}


# Multi-label datasets


@register_layout
def write_chest_x_rays():
    classes = ("No Finding", "Edema", "Edema|Mass", "Mass")
    train = write_images("images_001/images/{n:08}_000.png", classes=classes)
    test = write_images("images_002/images/{n:08}_000.png", 4, 12, classes)
    lines = (
        (get_file_name(path), label, index // 2, "FM"[index % 2], "")
        for index, path, label in enumerate_rows(train | test)
    )
    write_file("Data_Entry_2017.csv", ["Image Index,Finding Labels,Patient ID,Patient Gender,", *lines])
    boxes = (
        (get_file_name(path), label, 10.5, 20, 30, 40) for path in list(train)[2::4] for label in ("Edema", "Mass")
    )
    write_file("BBox_List_2017.csv", ["Image Index,Finding Label,Bbox [x,y,w,h],,,", *boxes])
    write_file("train_val_list.txt", list(map(get_file_name, train)))
    write_file("test_list.txt", list(map(get_file_name, test)))
    return {"train": train, "test": test}


def make_multi_label_layout(header, to_cells):
    def write_layout():
        rows = write_images("train-jpg/train_{n}.jpg", classes=MULTI_LABELS)
        write_file("train_v2.csv", [header, *((get_stem(path), *to_cells(label)) for path, label in rows.items())])
        return {"train": rows}

    return write_layout


LAYOUTS |= {
    "labels_joined_by_spaces": make_multi_label_layout("image_name,tags", lambda label: [label.replace("|", " ")]),
    "labels_joined_by_commas": make_multi_label_layout("id,labels", lambda label: [f'"{label.replace("|", ", ")}"']),
    "labels_joined_by_semicolons": make_multi_label_layout("id,birds", lambda label: [label.replace("|", ";")]),
    "labels_as_python_lists": make_multi_label_layout(
        "id,birds", lambda label: [f'"{label.split("|") if label else []}"']
    ),
    "labels_as_numpy_arrays": make_multi_label_layout(
        "id,birds", lambda label: [np.array(label.split("|") if label else [])]
    ),
    "column_per_label": make_multi_label_layout(("id", *BIRDS), encode_multi_hot),
    "column_of_booleans_per_label": make_multi_label_layout(
        ("id", *BIRDS), lambda label: encode_multi_hot(label, on="TRUE", off="FALSE")
    ),
    "column_per_label_with_gaps": make_multi_label_layout(
        ("id", *BIRDS), lambda label: encode_multi_hot(label, off="" if label else -1)
    ),
}


@register_layout
def write_pascal_voc_with_lists_per_class():
    expected = {
        "train": write_images("JPEGImages/2007_{n}.jpg", classes=MULTI_LABELS),
        "val": write_images("JPEGImages/2007_{n}.jpg", 6, 12, MULTI_LABELS),
    }
    write_images("SegmentationClass/2007_{n}.png", 6)
    for split, rows in (*expected.items(), ("trainval", expected["train"] | expected["val"])):
        for bird in BIRDS:
            write_file(
                f"ImageSets/Main/{bird}_{split}.txt",
                [f"{get_stem(path)} {' 1' if bird in rows[path] else '-1'}" for path in rows],
            )
    return expected


@register_layout
def write_automl_with_cell_per_label():
    expected = {
        "train": write_images("a{n}.jpg", classes=MULTI_LABELS[:5]),
        "test": write_images("a{n}.jpg", 5, 15, MULTI_LABELS[:5]),
    }
    lines = (
        (split.upper(), f"gs://bucket/{path}", *label.split("|"))
        for split, rows in expected.items()
        for path, label in rows.items()
    )
    write_file("all.csv", list(lines))
    return expected


@register_layout
def write_label_studio_csv_with_multiple_choices():
    rows = write_images("a{n}.jpg", classes=MULTI_LABELS[:5])
    cells = [json.dumps({"choices": label.split("|")}) if "|" in label else label for label in rows.values()]
    pd.DataFrame({"image": list(rows), "choice": cells}).to_csv(ROOT / "export.csv")
    return {"train": rows}


# File names


@register_layout
def write_names_without_separator():
    return {"train": write_images("dataset2/{c}{n}.jpg")}


@register_layout
def write_names_within_batches():
    return {"train": write_images("batch_1/{c}_{n}.jpg") | write_images("batch_2/{c}_{n}.jpg", 6, 12)}


@register_layout
def write_names_in_both_splits():
    return {"train": write_images("train/{c} ({n}).jpg"), "val": write_images("val/{c} ({n}).jpg", 6, 12)}


# Ambiguous or unlabelled datasets


@register_layout
def write_textures_with_ten_alternative_splits():
    rows = list(write_images("dtd/images/{c}/{c}_{n:04}.jpg", 18).items())
    for fold in (1, 2, 3):
        for offset, split in enumerate(("train", "val", "test")):
            start = (fold - 1 + offset) % 3 * 6
            write_file(f"dtd/labels/{split}{fold}.txt", [path[11:] for path, _ in rows[start : start + 6]])
    write_file(
        "dtd/labels/labels_joint_anno.txt",
        [f"{path[11:]} {label} {'gull' * (label == 'wren')}" for path, label in rows],
    )
    lists = [f"dtd/labels/{split}1.txt" for split in ("test", "train", "val")]
    return Rejection(
        "different splits",
        {"labels": lists},
        {"train": dict(rows[:6]), "val": dict(rows[6:12]), "test": dict(rows[12:])},
    )


@register_layout
def write_two_tables_with_different_splits():
    rows = list(write_images("{c}/{n}.jpg").items())
    for fold in (0, 1):
        write_file(
            f"fold{fold}.csv",
            [
                "file,split",
                *((path, "test" if index // 6 == fold else "train") for index, (path, _) in enumerate(rows)),
            ],
        )
    return Rejection("to the split", {"labels": ["fold0.csv"]}, {"train": dict(rows[6:]), "test": dict(rows[:6])})


@register_layout
def write_aircraft_with_two_levels_of_labels():
    expected = {"train": write_images("images/{n:07}.jpg"), "test": write_images("images/{n:07}.jpg", 6, 12)}
    for split, rows in expected.items():
        write_file(f"images_family_{split}.txt", [f"{get_stem(path)} {label}" for path, label in rows.items()])
        write_file(
            f"images_variant_{split}.txt",
            [f"{get_stem(path)} {label}-{index % 2}" for index, path, label in enumerate_rows(rows)],
        )
    return Rejection("could be the label", {"label_column": "family"}, expected)


@register_layout
def write_ham10000():
    rows = write_images("HAM_images_part_1/ISIC_{n}.jpg") | write_images("HAM_images_part_2/ISIC_{n}.jpg", 6, 12)
    for path in rows:
        write_file(path.replace("HAM", "ham"), make_image_bytes(path))
    write_file(
        "HAM_metadata.csv",
        [
            "lesion_id,image_id,dx,sex",
            *((f"L{index}", get_stem(path), label, "fm"[index % 2]) for index, path, label in enumerate_rows(rows)),
        ],
    )
    write_file("hmnist_8_8_L.csv", ["pixel0,pixel1,label", *((index, 2 * index, index % 3) for index in range(18))])
    return Rejection(r"dx \(gull, tern, wren\), sex", {"label_column": "dx"}, {"train": rows})


@register_layout
def write_chexpert():
    rows = write_images("train/patient{n}/study1/view1.jpg", classes=MULTI_LABELS)
    lines = (
        (f"CheXpert-v1.0/{path}", "FM"[index % 2], *encode_multi_hot(label, on=1.0, off=0.0))
        for index, path, label in enumerate_rows(rows)
    )
    write_file("train.csv", [("Path", "Sex", *BIRDS), *lines])
    return Rejection("a column for each", {"label_column": "gull,tern,wren"}, {"train": rows})


@register_layout
def write_one_hot_columns_next_to_flag():
    rows = write_images("{n}.jpg")
    write_file(
        "labels.csv",
        [
            ("file", *BIRDS, "blurry"),
            *((path, *encode_multi_hot(label), index // 8) for index, path, label in enumerate_rows(rows)),
        ],
    )
    return Rejection("a column for each", {"label_column": "gull,tern,wren"}, {"train": rows})


@register_layout
def write_one_line_per_label():
    rows = write_images("{n}.jpg", classes=MULTI_LABELS[:5])
    write_file(
        "labels.csv", ["file,label", *((path, label) for path, labels in rows.items() for label in labels.split("|"))]
    )
    return Rejection("Keep one", {"multi_label": True}, {"train": rows})


@register_layout
def write_two_versions_of_labels():
    rows = write_images("{n}.jpg")
    write_file("labels.csv", ["file,label", *rows.items()])
    write_file("labels_old.csv", ["file,label", *(rows | {"3.jpg": "wren"}).items()])
    return Rejection("labels_old.csv has 'wren'", {"labels": ["labels.csv"]}, {"train": rows})


@register_layout
def write_answer_template_in_same_directory():
    train = write_images("{n}.jpg")
    test = write_images("{n}.jpg", 6, 12)
    write_file("labels.csv", ["file,label", *train.items()])
    write_file("template.csv", ["file,label", *((path, "gull") for path in test)])
    return Rejection("placeholder", {"ignore": ["template.csv"]}, {"train": train | drop_labels(test)})


@register_layout
def write_directories_that_are_locations_next_to_table():
    rows = write_images("marsh/{n}.jpg") | write_images("shore/{n}.jpg", 6, 12)
    write_file("survey.csv", ["photo,bird", *rows.items()])
    return Rejection("could be the directories", {"labels": ["survey.csv"]}, {"train": rows})


@register_layout
def write_class_directories_next_to_table_of_weather():
    rows = write_images("{c}/{n}.jpg")
    write_file(
        "survey.csv",
        ["photo,weather", *((path, ("sun", "rain")[index % 2]) for index, path, _ in enumerate_rows(rows))],
    )
    return Rejection("could be the directories", {"label_column": "folder"}, {"train": rows})


@register_layout
def write_numbered_directories_next_to_table_with_wrong_paths():
    rows = write_images("{k}/{n}.jpg")
    write_file("survey.csv", ["photo,bird", *((f"DSC{index}.jpg", label) for index, _, label in enumerate_rows(rows))])
    return Rejection("was not used", {"ignore": ["survey.csv"]}, {"train": to_class_ids(rows)})


@register_layout
def write_stanford_dogs_with_matlab_lists():
    write_file("lists/train_list.mat", b"MATLAB")
    return Rejection(
        "save it as CSV", {"ignore": ["lists/train_list.mat"]}, {"train": write_images("Images/{c}/{n}.jpg")}
    )


@register_layout
def write_domains_that_contain_classes():
    return Rejection(
        "the same subdirectories",
        PARENT_DIRECTORY_OPTION,
        {"train": write_images("photo/images/{c}/{n}.jpg") | write_images("sketch/images/{c}/{n}.jpg")},
    )


@register_layout
def write_patients_that_contain_classes():
    rows = write_images("8863/{k}/{n}.png") | write_images("8864/{k}/{n}.png", 6, 12)
    return Rejection("the same subdirectories", PARENT_DIRECTORY_OPTION, {"train": to_class_ids(rows)})


@register_layout
def write_scenes_under_their_initials():
    rows = write_images("SUN/{c[0]}/{c}/sun_{n}.jpg", classes=("abbey", "alley/wet", "bakery"))
    return Rejection("initials", {"label_from_name": "(?:^|/)[^/]/(.+)/[^/]+$"}, {"train": rows})


@register_layout
def write_mvtec():
    train = write_images("{c}/train/good/{i:03}.png")
    test = write_images("{c}/test/good/{i:03}.png", 3) | write_images("{c}/test/broken/{i:03}.png", 6)
    write_images("{c}/ground_truth/broken/{i:03}_mask.png", 6)
    return Rejection("may not be classes", {"label_from_name": "^([^/]+)/"}, {"train": train, "test": test})


@register_layout
def write_photos_and_outlines():
    write_images("outlines/{c}_{n}.png")
    return Rejection("same names", {"ignore": ["outlines"]}, {"train": write_images("shots/{c}_{n}.jpg")})


@register_layout
def write_paired_images_in_one_format():
    rows = write_images("day/{c}_{n}.jpg")
    write_images("night/{c}_{n}.jpg")
    return Rejection("same names", {"ignore": ["night"]}, {"train": rows})


@register_layout
def write_dataset_next_to_its_figures_for_paper():
    write_images("paper/plot{n}.png", 2)
    return Rejection("a separate dataset", {"ignore": ["paper"]}, {"train": write_images("birds/{c}/{n}.jpg")})


@register_layout
def write_class_directories_next_to_thumbnails():
    write_images("thumbnails/t{n}.jpg")
    return Rejection("a type of file", {"ignore": ["thumbnails"]}, {"train": write_images("{c}/{n}.jpg")})


@register_layout
def write_flat_test_directory_next_to_classes():
    expected = {"train": write_images("{c}/{n}.jpg"), "test": drop_labels(write_images("test/{n}.jpg", 6, 12))}
    return Rejection("a split or one of the classes", {"label_column": "folder"}, expected)


@register_layout
def write_classes_called_control_and_test():
    rows = write_images("{c}/{n}.jpg", classes=("control", "test"))
    return Rejection("a split or one of the classes", {"label_from_name": "^([^/]+)/"}, {"train": rows})


@register_layout
def write_same_names_in_two_formats():
    rows = write_images("rgb/{n}.jpg")
    write_images("bands/{n}.tif")
    write_file("labels.csv", ["id,label", *((get_stem(path), label) for path, label in rows.items())])
    return Rejection(
        "could be bands/0.tif, rgb/0.jpg",
        {"ignore": ["rgb"]},
        {"train": {f"bands/{get_stem(path)}.tif": label for path, label in rows.items()}},
    )


@register_layout
def write_wordnet_ids_in_names():
    return Rejection(
        "no labels", {"label_from_name": "^(.+)_"}, {"train": write_images("{c}_{n}.JPEG", classes=("n0144", "n0153"))}
    )


@register_layout
def write_flowers_with_labels_in_matlab():
    write_images("jpg/image_{n:05}.jpg")
    write_file("imagelabels.mat", b"MATLAB")
    return Rejection("no labels.*imagelabels.mat")


@register_layout
def write_names_from_two_cameras():
    write_images("{c}_{n}.jpg", classes=("IMG", "DSC"))
    return Rejection("no labels")


@register_layout
def write_parts_without_labels():
    write_images("images_part_{k}/{n}.jpg")
    return Rejection("no labels")


@register_layout
def write_captions_without_labels():
    rows = write_images("{n}.jpg")
    write_file(
        "metadata.jsonl",
        [json.dumps({"file_name": path, "text": f"bird {index}"}) for index, path, _ in enumerate_rows(rows)],
    )
    return Rejection("no labels")


@register_layout
def write_yolo():
    for path in write_images("images/train/{n}.jpg") | write_images("images/val/{n}.jpg", 6, 12):
        write_file(path.replace("images", "labels").replace(".jpg", ".txt"), "0 0.5 0.5 0.2 0.2")
    return Rejection("no labels")


@register_layout
def write_images_and_masks_for_segmentation():
    write_images("train_images/{n}.jpg")
    write_images("train_masks/{n}.png")
    return Rejection("no labels")


@register_layout
def write_photos_and_masks_that_differ_only_in_pixels():
    write_images("slides/{n}.png")
    for index in range(12):
        Image.new("L", (8, 8), index).save(buffer := io.BytesIO(), "PNG")
        write_file(f"nuclei/{index}.png", buffer.getvalue())
    return Rejection("same names.*--ignore nuclei")


@register_layout
def write_paired_images_with_stem_suffix():
    write_images("scans/p{n}.png")
    write_images("lesions/p{n}_lesion.png")
    return Rejection("same names.*--ignore lesions")


@register_layout
def write_gallery_and_query():
    write_images("{c}/{n}.jpg", classes=("gallery", "query"))
    return Rejection("named as splits")


@register_layout
def write_directory_per_image():
    write_images("study_{n}_x{k}a/im.jpg")
    return Rejection("a single image")


@register_layout
def write_locations_next_to_table_with_other_ids():
    rows = write_images("north/{n}.jpg") | write_images("south/{n}.jpg", 6, 12)
    write_file("survey.csv", ["code,bird", *((f"X-{index}", label) for index, _, label in enumerate_rows(rows))])
    return Rejection("was not used", {"ignore": ["survey.csv"]}, {"train": label_by_directory(rows)})
