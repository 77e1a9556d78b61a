"""Label files in the formats and dialects that spreadsheets and scripts write."""

import json

import pandas as pd
import pytest

from hf_coreset import CoresetError
from tests.support.downloads import make_image_bytes, open_source, read_labels_by_split, write_file


def write_dataset(content, path="metadata.csv"):
    """Write three images, and `content` as their label file at `path`."""
    for stem in "abc":
        write_file(f"images/{stem}.png", make_image_bytes(stem))
    write_file(path, content)


def read_training_labels(**options):
    return list(read_labels_by_split(**options)["train"].values())


PLAIN_CSV = "file_name,label\nimages/a.png,None\nimages/b.png,bénin\nimages/c.png,NA\n"
CSV_VARIANTS = {
    "plain": PLAIN_CSV,
    "byte-order mark": "\ufeff" + PLAIN_CSV,
    "Windows-1252": PLAIN_CSV.encode("cp1252"),
    "UTF-16": PLAIN_CSV.replace(",", "\t").encode("utf-16"),
    "semicolons": PLAIN_CSV.replace(",", ";"),
    "tabs": PLAIN_CSV.replace(",", "\t"),
    "spaces": PLAIN_CSV.replace(",", "   "),
    "CRLF": PLAIN_CSV.replace("\n", "\r\n"),
    "CR": PLAIN_CSV.replace("\n", "\r"),
    "no trailing newline": PLAIN_CSV.rstrip(),
    "quotes": "\n".join(f'"{line}"'.replace(",", '","') for line in PLAIN_CSV.splitlines()),
    "empty rows": "\n" + PLAIN_CSV.replace("\n", "\n,\n\n"),
    "padded cells": PLAIN_CSV.replace(",", " , ").replace("\n", " \n"),
    "header case": PLAIN_CSV.replace("file_name,label", "File Name,LABEL"),
    "unusual header": PLAIN_CSV.replace("file_name,label", "Aufnahme,Befund"),
    "no header": PLAIN_CSV.partition("\n")[2],
    "header twice": PLAIN_CSV.replace("images/b", "file_name,label\nimages/b"),
    "title": "My labels,\n" + PLAIN_CSV,
    "title of two cells": "Exported,2024-05-01\n\n" + PLAIN_CSV,
    "Excel's separator line": "sep=;\n" + PLAIN_CSV.replace(",", ";"),
    "R's row names": PLAIN_CSV.replace("file_name,label", "label,site").replace("\n", ",x\n").replace("site,x", "site"),
    "trailing separators": PLAIN_CSV.replace("\n", ",,\n"),
    "backslashes": PLAIN_CSV.replace("images/", ".\\images\\"),
    "bare stems": PLAIN_CSV.replace("images/", "").replace(".png", ""),
    "converted images": PLAIN_CSV.replace(".png", ".tiff"),
    "URLs": PLAIN_CSV.replace("images/", "https://example.org/v2/").replace(".png", ".png?size=2"),
    "repeated line": PLAIN_CSV + "images/a.png,None\n",
}


@pytest.mark.parametrize("name", CSV_VARIANTS)
def test_csv_variant_has_same_labels(name):
    write_dataset(CSV_VARIANTS[name])
    assert read_training_labels() == ["None", "bénin", "NA"]
    assert open_source().provenance.notes == ["The labels are from metadata.csv"]


def test_json_lines_label_file():
    lines = [
        json.dumps({"file_name": f"images/{name}.png", "label": label})
        for name, label in zip("abc", (2, 1, 2), strict=True)
    ]
    write_dataset("\r\n".join(lines) + "\n\n", "metadata.jsonl")
    assert read_training_labels() == ["2", "1", "2"]


def test_parquet_strings_remain_strings():
    write_dataset(pd.DataFrame({"uid": list("abc"), "label": ["007", "7", "007"]}).to_parquet(), "labels.parquet")
    assert read_training_labels() == read_training_labels(labels="labels.parquet") == ["007", "7", "007"]


def test_blank_unlisted_and_missing_files_are_counted():
    write_dataset("file_name,label\nimages/gone.png,1\nimages/a.png,1\nimages/b.png,5.0\nimages/c.png,\n")
    write_file("images/d.png", make_image_bytes("d"))
    write_file("notes.txt", "to do")
    assert read_training_labels() == ["1", "5", None, None]
    assert all(name in " ".join(open_source().provenance.notes) for name in ("gone.png", "d.png", "notes.txt"))


def test_other_columns_are_converted_losslessly():
    write_dataset(
        "file_name,label,Image,Zip Code,version,count\na.png,x,front,007,1.10,3\nb.png,y,back,12,1.1,\nc.png,x,,1,2,5\n"
    )
    assert open_source().to_datasets()["train"].remove_columns("image").to_dict() == {
        "image_original": ["front", "back", None],
        "zip_code": ["007", "12", "1"],
        "version": ["1.10", "1.1", "2"],
        "count": [3, None, 5],
        "label": ["x", "y", "x"],
    }


def test_split_column_defines_splits():
    write_dataset("file_name,label,split\na.png,x,train\nb.png,y,train\nc.png,x,Test\n")
    assert {name: len(rows) for name, rows in read_labels_by_split().items()} == {"train": 2, "test": 1}


def test_multi_label_test_split_of_empty_cells_is_unlabelled():
    write_dataset(
        "file,labels,split\na.png,x|y,train\nb.png,,train\nc.png,y,train\n0.png,,test\n1.png,,test\n2.png,,test\n"
    )
    for number in range(3):
        write_file(f"images/{number}.png", make_image_bytes(number))
    assert [list(rows.values()) for rows in read_labels_by_split().values()] == [["x|y", "", "y"], [None] * 3]


def test_regression_targets_are_rejected():
    write_dataset("file_name,label\na.png,0.50\nb.png,0.71\nc.png,1.25\n")
    with pytest.raises(CoresetError, match="regression"):
        read_training_labels()


@pytest.mark.parametrize(
    ("content", "message_pattern"),
    [
        (PLAIN_CSV + "images/a.png,mild\n", "Keep one"),
        (PLAIN_CSV.replace("bénin", "mild, or worse"), "line 3"),
        (PLAIN_CSV.replace("bénin", '"mild'), "after line 2 is never closed"),
        (PLAIN_CSV.replace("label", "label,Label"), "'label' twice"),
        (PLAIN_CSV.replace(".png", "_2.png"), "Correct the paths"),
    ],
)
def test_invalid_label_file_error_includes_cause(content, message_pattern):
    write_dataset(content)
    with pytest.raises(CoresetError, match=message_pattern):
        open_source()
