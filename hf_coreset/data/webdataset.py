"""Read WebDataset shards: consecutive tar members with one stem form a row, and their suffixes are its columns."""

import io
import tarfile
from collections.abc import Iterator
from itertools import groupby, islice
from typing import IO, Any

import numpy as np
import pyarrow as pa
from datasets import Features, Image, Json
from datasets.packaged_modules.webdataset.webdataset import WebDataset

from hf_coreset.data.file_tree import get_file_name, get_suffix, is_image
from hf_coreset.errors import CoresetError, summarize_error
from hf_coreset.formatting import format_list

INFERENCE_ROW_COUNT = 8
ZERO_BLOCK = bytes(tarfile.BLOCKSIZE)
type Sample = dict[str, bytes]  # A row's file contents by column name, including `__key__` and `__url__`.


def infer_features(stream: IO[bytes], file: str, reading_version: int) -> tuple[Features, int]:
    """Return the features of the first `INFERENCE_ROW_COUNT` rows of the tar `file`, and the number of rows read."""
    samples = list(islice(_read_samples(stream, file, reading_version), INFERENCE_ROW_COUNT))
    columns = dict.fromkeys(column for sample in samples for column in sample)
    return Features({column: _infer_feature(column, samples, file) for column in columns}), len(samples)


def read_tables(
    stream: IO[bytes], file: str, features: Features, batch_size: int, reading_version: int
) -> Iterator[pa.Table]:
    """Yield the rows of the tar `file` in batches. A row that `features` cannot hold exactly raises an error."""
    schema = features.arrow_schema
    remaining_samples = _read_samples(stream, file, reading_version)
    while samples := list(islice(remaining_samples, batch_size)):
        if extra_columns := {column for sample in samples for column in sample} - set(features):
            names = format_list(sorted(extra_columns))
            raise CoresetError(f"Expected the same files for every row of {file}, but only some rows have {names}.")
        yield pa.table([_build_column(field, features[field.name], samples, file) for field in schema], schema=schema)


def _open_archives(stream: IO[bytes], reading_version: int) -> Iterator[tarfile.TarFile]:
    """Yield each of the concatenated archives in `stream`. The caller must read one to its end before the next.

    `tarfile` stops without an error at a truncated or corrupt header, so the end-of-archive marker is checked here.
    """
    while True:
        start = stream.tell()
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            yield archive
        if reading_version < 2:
            return
        end = stream.seek(start + archive.offset)
        if stream.read(tarfile.BLOCKSIZE) != ZERO_BLOCK:
            raise tarfile.ReadError(f"no member header or end-of-archive marker at byte {end:,}.")
        block = ZERO_BLOCK
        while block and not block.strip(b"\0"):
            block = stream.read(tarfile.BLOCKSIZE)
        if not block:
            return
        stream.seek(-len(block), io.SEEK_CUR)


def _read_samples(stream: IO[bytes], file: str, reading_version: int) -> Iterator[Sample]:
    for archive in _open_archives(stream, reading_version):
        members = filter(_is_sample_member, archive)
        for key, group in groupby(members, lambda member: member.name.removesuffix(f".{_get_column(member)}")):
            sample = {_get_column(member): (archive.extractfile(member) or io.BytesIO()).read() for member in group}
            yield sample | {"__key__": key.encode(errors="backslashreplace"), "__url__": file.encode()}


def _is_sample_member(member: tarfile.TarInfo) -> bool:
    return member.isfile() and bool(_get_column(member)) and not get_file_name(member.name).startswith(".")


def _get_column(member: tarfile.TarInfo) -> str:
    """Return the part of the member's file name after the first dot."""
    return get_file_name(member.name).partition(".")[2]


def _infer_feature(column: str, samples: list[Sample], file: str) -> Any:
    if is_image(f".{column}"):
        return Image()
    # Stored as text, a JSON object keeps keys and types that the first rows lack. `datasets` decodes it.
    if get_suffix(f".{column}") in (".json", ".jsn") and any(b"{" in sample.get(column, b"") for sample in samples):
        return Json()
    return Features.from_arrow_schema(pa.schema({column: _decode_values(column, samples, file).type}))[column]


def _build_column(field: pa.Field, feature: Any, samples: list[Sample], file: str) -> pa.Array:
    if isinstance(feature, Image):
        return pa.array([_build_image_cell(field.name, sample) for sample in samples], field.type)
    if isinstance(feature, Json):
        return pa.array([sample.get(field.name) for sample in samples], pa.string()).cast(field.type)
    values = _decode_values(field.name, samples, file)
    if not _can_promote(values.type, field.type):
        raise CoresetError(
            f"Expected one type for the .{field.name} files of {file}, found {field.type} and later {values.type}."
        )
    return values.cast(field.type)


def _build_image_cell(column: str, sample: Sample) -> dict[str, Any] | None:
    return {"bytes": sample[column], "path": f"{sample['__key__'].decode()}.{column}"} if column in sample else None


def _decode_values(column: str, samples: list[Sample], file: str) -> pa.Array:
    extension = "txt" if column in ("__key__", "__url__") else column.rpartition(".")[2].lower()
    decode = WebDataset.DECODERS.get(extension, bytes)
    try:
        values = [decode(sample[column]) if column in sample else None for sample in samples]
        return pa.array([value.tolist() if isinstance(value, np.ndarray) else value for value in values])
    except (ValueError, TypeError) as error:
        raise CoresetError(f"Cannot read the .{column} files of {file}: {summarize_error(error)}") from None


def _can_promote(source_type: pa.DataType, target_type: pa.DataType) -> bool:
    """Return whether `target_type` can hold every value of `source_type`."""
    target_schema = pa.schema({"value": target_type})
    try:
        schemas = [target_schema, pa.schema({"value": source_type})]
        return pa.unify_schemas(schemas, promote_options="permissive") == target_schema
    except pa.ArrowException:
        return False
