"""Build the data that `report.html` embeds: compressed columns, and the records and images of the rows that fit."""

import base64
import time
import zlib
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from hf_coreset.algorithms.flags import Action
from hf_coreset.reporting.duplicate_groups import RowId
from hf_coreset.reporting.page_data import PageData, encode_column, join_paths
from hf_coreset.reporting.similar_rows import SimilarRowFinder
from hf_coreset.reporting.thumbnails import encode_thumbnails_within_budget
from hf_coreset.storage import compute_digest

MAX_IMAGE_COUNT = 4000
FINDING_IMAGE_WEIGHT = 4  # A finding is judged by its details, so its image gets this multiple of another's bytes.


class EmbeddedData(NamedTuple):
    values: dict[str, Any]  # JSON for `EmbeddedSource` in `sources.js`.
    image_urls: dict[str, str]  # By "split index-row", in row order, so that the first page's images are parsed first.


def build_embedded_data(data: PageData) -> EmbeddedData:
    run = data.run
    columns = {name: read_column() for name, read_column in data.column_readers.items()}
    weights = _choose_rows(data, [rows for name, rows in columns.items() if name.startswith("view:")])
    listed_rows = np.array(sorted(row for split, row in weights if split == run.split), np.int64)
    is_listed = np.isin(np.arange(len(run.table)), listed_rows)

    # Constants compress to almost nothing, so a large run stays small, and a column is still indexed by row.
    is_needed = is_listed | columns["plotted"] | (columns["group"] >= 0)
    columns |= {name: np.where(is_needed, columns[name], np.nan) for name in columns if name.startswith("score:")}
    paths = run.dataset.load_file_paths(run.split)
    columns["paths"] = join_paths([path * listed for path, listed in zip(paths, is_listed.tolist(), strict=True)])
    columns["label"] = np.where(is_needed, columns["label"], -1)
    columns["listed"] = is_listed

    similar_rows = {}
    if data.mask is not None:
        dropped_rows = np.flatnonzero(is_listed & ~data.mask)
        finder = SimilarRowFinder(run)
        similar_rows = finder.find_similar_rows(dropped_rows, is_listed & data.mask, run.table.targets.strata)
    images = encode_thumbnails_within_budget(run, weights)
    image_urls = {f"{data.split_names.index(split)}-{row}": url for (split, row), url in sorted(images.items())}
    values = {
        # Part of the localStorage keys. A browser may use one store for all local files, so it must identify the run.
        "runId": compute_digest(str(run.directory.resolve()), run.manifest.source.digest),
        "runName": run.directory.resolve().name,
        "createdAt": int(time.time() * 1000),
        "overview": data.overview,
        "columns": {name: _compress_column(name, column) for name, column in columns.items()},
        "records": {row: data.build_record(row) for row in listed_rows.tolist()},
        "similarRows": similar_rows,
    }
    return EmbeddedData(values, image_urls)


def _choose_rows(data: PageData, view_rows: list[np.ndarray]) -> dict[RowId, int]:
    """Return at most `MAX_IMAGE_COUNT` rows, with the weight of each image.

    Rows are taken in turn from each view and from the decided, dropped and kept rows, so that no list uses the entire
    budget. A view's undecided rows come first, so that the next report continues where the user stopped.
    """
    run = data.run
    is_decided = (run.table.actions != Action.NONE) | run.table.relabelled_mask
    shuffled_rows = np.random.default_rng(0).permutation(len(run.table))
    masks = (is_decided, data.reason_codes != 0, data.reason_codes == 0)
    lists = [(rows[np.argsort(is_decided[rows], kind="stable")], FINDING_IMAGE_WEIGHT) for rows in view_rows]
    lists += [(shuffled_rows[mask[shuffled_rows]], 1) for mask in masks]
    queue = deque((iter(rows[:MAX_IMAGE_COUNT].tolist()), weight) for rows, weight in lists)
    weights: dict[RowId, int] = {}
    while queue:
        rows, weight = queue.popleft()
        if (row := next(rows, None)) is None:
            continue
        row_ids = [RowId(run.split, row), *data.duplicates.find_references(row)[0]]
        if len(weights) + sum(row_id not in weights for row_id in row_ids) <= MAX_IMAGE_COUNT:
            weights |= {row_id: max(weight, weights.get(row_id, 0)) for row_id in row_ids}
            queue.append((rows, weight))
    return weights


def _compress_column(name: str, values: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(encode_column(name, values))).decode()
