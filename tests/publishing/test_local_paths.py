"""Local directories are redacted from published strings, and distinct values stay distinct."""

import json
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_coreset.publishing.local_paths import PathRedactor

HOME = "/home/ada/lab"


def redact_columns(local_directories=(), **columns):
    table = pa.table(columns)
    batches = [table.slice(row, 1) for row in range(len(table))]
    redactor = PathRedactor.from_tables(batches, local_directories)
    result = pa.concat_tables(map(redactor.redact_table, batches))
    assert result.schema == table.schema
    return result.to_pydict()


def test_common_directory_is_removed_from_every_column_type():
    def make_columns(first, second, scheme):
        return {
            "plain": [first, second, None],
            "large": pa.array([first, "", second], pa.large_string()),
            "lists": [[first, second], None, []],
            "pairs": pa.array([[first, second], None, [second, None]], pa.list_(pa.string(), 2)),
            "structs": [{"at": [{"file": first, "size": 1}]}, None, {"at": [{"file": second, "size": 2}]}],
            "images": [{"bytes": b"/home/ada/lab/", "path": first}, {"bytes": None, "path": None}, None],
            "urls": [scheme + first, scheme + second, None],
            "json": pa.array([json.dumps({"from": first}), "{}", None], pa.json_()),
            "sentences": [f"Copied from {first}", f"zip://1.png::{second}", f"{first};{second}"],
            "repeats": pa.array([first, first, second]).dictionary_encode(),
        }

    redacted = redact_columns(**make_columns(f"{HOME}/a/scan.dcm", f"{HOME}/b/scan.dcm", "file://"))
    assert redacted == pa.table(make_columns("a/scan.dcm", "b/scan.dcm", "file:")).to_pydict()


def test_paths_in_datasets_json_feature_are_redacted():
    notes = [{"at": f"{HOME}/a/1.dcm", "odd": "\\/"}, {"at": f"{HOME}/b/1.dcm"}]
    stored = datasets.Dataset.from_dict({"notes": notes}, datasets.Features(notes=datasets.Json())).data["notes"]
    assert list(map(json.loads, redact_columns(notes=stored)["notes"])) == [
        {"at": "a/1.dcm", "odd": "\\/"},
        {"at": "b/1.dcm"},
    ]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["/m/01g317", "https://x.org/home/ada/1.png", "1/2", "cats / dogs", "a/home/ada/1.png"], None),
        (["C:\\Users\\ada\\my scans\\a\\1.dcm", "C:\\Users\\ada\\my scans\\b\\1.dcm"], ["a\\1.dcm", "b\\1.dcm"]),
        (["file:///C:/scans/a/1.dcm", "file:///C:/scans/b/1.dcm"], ["file:/a/1.dcm", "file:/b/1.dcm"]),
        (["/home/ada/1.dcm", "/Users/bob/2.dcm"], ["1.dcm", "2.dcm"]),
        (["/home/ada/1.dcm", "/home/bob/1.dcm"], ["local-1/1.dcm", "local-2/1.dcm"]),
        (["/home/ada/1.dcm", "1.dcm", "local-1/1.dcm"], ["local--1/1.dcm", "1.dcm", "local-1/1.dcm"]),
        (["file:/x/1.jpg", "file:///x/1.jpg"], ["file:local-1/1.jpg", "file://local-1/1.jpg"]),
        (["file:/scans/ada/a/1.jpg", "file:/scans/ada/b/1.jpg"], ["file:a/1.jpg", "file:b/1.jpg"]),
        (["file:C:/x/1.jpg", "file://C:/x/1.jpg"], ["file:local-1/1.jpg", "file://local-1/1.jpg"]),
        (["/gone/set/a/1.dcm", "/gone/set/b/1.dcm"], ["a/1.dcm", "b/1.dcm"]),
    ],
)
def test_redaction_of_path_formats_and_collisions(values, expected):
    assert redact_columns(["/gone/set"], values=values)["values"] == (expected or values)


ROOTS = ["", "local-1/", f"{HOME}/", "/home/bob/", f"file://{HOME}/", f"file://localhost{HOME}/", f"{Path.home()}/"]
ROOTS += [f"file:{HOME}/", f"file:localhost:{HOME}/"]
RELATIVE_PATHS = st.lists(st.sampled_from(["a", "b", "a b", "é"]), min_size=1, max_size=3).map("/".join)


@given(st.lists(st.builds(str.__add__, st.sampled_from(ROOTS), RELATIVE_PATHS), min_size=1, max_size=8))
def test_redaction_preserves_equality_and_distinctness(values):
    redacted = redact_columns(values=values)["values"]
    assert len(set(redacted)) == len(set(values)) == len(set(zip(values, redacted, strict=True)))
    assert not any(secret in value for value in redacted for secret in ("ada", "bob", str(Path.home())))
    assert all(
        value.rpartition("/")[2] == redacted_value.rpartition("/")[2].rpartition(":")[2]
        for value, redacted_value in zip(values, redacted, strict=True)
    )
