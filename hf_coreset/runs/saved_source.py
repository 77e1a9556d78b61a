"""Save a dataset that was passed as a Python object: record its Arrow files if they are persistent, else copy it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, DatasetDict, concatenate_datasets, load_from_disk

from hf_coreset import private_api
from hf_coreset.data.columns import list_image_columns
from hf_coreset.data.provenance import find_arrow_files
from hf_coreset.data.shards import ROWS_PER_BATCH
from hf_coreset.errors import CoresetError
from hf_coreset.storage import compute_files_fingerprint, read_json, replace_atomically, wrap_read_errors, write_json

SPLITS_FILE = "splits.json"


def estimate_copy_bytes(splits: DatasetDict) -> int:
    copied_splits = [dataset for dataset in splits.values() if not _find_persistent_files(dataset)]
    return sum(dataset.data.nbytes * len(dataset) // max(1, len(dataset.data)) for dataset in copied_splits)


def save_source(directory: Path, splits: DatasetDict) -> None:
    with replace_atomically(directory) as temporary_directory:
        temporary_directory.mkdir()
        files_by_split = {}
        for split_index, (name, dataset) in enumerate(splits.items()):
            paths = _find_persistent_files(dataset)
            files_by_split[name] = [str(path) for path in paths] if paths else [f"{split_index}.arrow"]
            if not paths:
                _copy_dataset(dataset, temporary_directory / f"{split_index}.arrow")
            elif (row_indices := private_api.get_row_indices(dataset)) is not None:
                np.save(temporary_directory / f"{split_index}-rows.npy", row_indices.to_numpy())
        content = {"splits": files_by_split, "stamp": _compute_fingerprint(files_by_split, splits)}
        write_json(temporary_directory / SPLITS_FILE, content)


def has_saved_source(directory: Path) -> bool:
    try:
        return bool(load_saved_source(directory, ""))
    except CoresetError:
        return False


def load_saved_source(directory: Path, advice: str) -> DatasetDict:
    with wrap_read_errors(directory, advice):
        if (directory / "dataset_dict.json").exists():  # Format version 1.
            return load_from_disk(directory)
        files_by_split = read_json(directory / SPLITS_FILE)["splits"]
    splits = DatasetDict()
    for split_index, (name, files) in enumerate(files_by_split.items()):
        parts = []
        for file in files:
            with wrap_read_errors(directory / file, advice):
                parts.append(Dataset.from_file(str(directory / file)))
        splits[name] = concatenate_datasets(parts) if len(parts) > 1 else parts[0]
        indices_path = directory / f"{split_index}-rows.npy"
        if indices_path.exists():
            with wrap_read_errors(indices_path, advice):
                splits[name] = splits[name].select(np.load(indices_path), keep_in_memory=True)
    return splits


def has_unchanged_files(directory: Path, splits: DatasetDict) -> bool:
    """Return whether the files outside the run have the sizes and times that `save_source` recorded."""
    content = read_json(directory / SPLITS_FILE) if (directory / SPLITS_FILE).exists() else {}
    return bool(content.get("stamp")) and content["stamp"] == _compute_fingerprint(content["splits"], splits)


def _compute_fingerprint(files_by_split: dict[str, list[str]], splits: DatasetDict) -> str | None:
    """Return None if an image is missing or is not a local file."""
    arrow_files = [file for files in files_by_split.values() for file in files if Path(file).is_absolute()]
    image_files = [Path(path).absolute() for dataset in splits.values() for path in _list_image_paths(dataset)]
    with suppress(OSError):
        return compute_files_fingerprint([*arrow_files, *image_files])
    return None


def _find_persistent_files(dataset: Dataset) -> list[Path] | None:
    """Return None for the output of `map` or `filter`, which users delete, and for a temporary cache."""
    paths = find_arrow_files(dataset)
    is_temporary = any(path.name.startswith("cache-") or "hf_datasets-" in str(path) for path in paths or ())
    return None if is_temporary or any(map(_is_relative, _list_image_paths(dataset))) else paths


def _list_image_paths(dataset: Dataset) -> list[str]:
    """Return the paths of the images that are stored without their bytes."""
    paths = []
    for name in list_image_columns(dataset.features):
        images = dataset.data.column(name)
        has_no_bytes = pc.struct_field(images, "bytes").is_null()
        paths += pc.struct_field(images, "path").filter(has_no_bytes).drop_null().to_pylist()
    return paths


def _is_relative(path: str) -> bool:
    return "://" not in path and not Path(path).is_absolute()


def _copy_dataset(dataset: Dataset, path: Path) -> None:
    """Write the rows as an Arrow stream. Image files are not copied, but their paths become absolute."""
    schema = dataset.features.arrow_schema
    has_relative_paths = any(map(_is_relative, _list_image_paths(dataset)))
    with pa.ipc.new_stream(path, schema) as writer:
        for batch in dataset.with_format("arrow").iter(ROWS_PER_BATCH):
            for name in list_image_columns(dataset.features) if has_relative_paths else ():
                images = pa.array(map(_make_path_absolute, batch[name].to_pylist()), batch[name].type)
                batch = batch.set_column(batch.column_names.index(name), batch.field(name), images)
            writer.write_table(batch.cast(schema))


def _make_path_absolute(image: dict[str, Any] | None) -> dict[str, Any] | None:
    if image and image["bytes"] is None and image["path"] and _is_relative(image["path"]):
        return {"bytes": None, "path": str(Path(image["path"]).absolute())}
    return image
