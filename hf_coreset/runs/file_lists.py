"""Write the coreset of an image directory as lists of file paths."""

import csv
import io
import os

import numpy as np

from hf_coreset.console import logger
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import escape_formula, format_command, format_count, format_flags, format_list
from hf_coreset.runs.artifact_registry import ArtifactRegistry
from hf_coreset.runs.layout import SCORES_FILE, add_coreset_suffix
from hf_coreset.runs.state import RunState


def build_file_lists(run: RunState, name: str | None) -> dict[str, bytes]:
    """Return each list by file name. Unscored images are not in `dropped.txt`, which users may delete by."""
    mask = run.get_coreset_mask(name)
    if run.provenance.kind != "images" or mask is None:
        return {}
    paths = run.dataset.load_index(run.split).raw_file_paths
    # An unescaped line break would turn one path into two others.
    lines = np.array([os.fsencode(path).replace(b"\n", b"\\n") + b"\n" for path in paths], object)
    masks = {"kept": mask, "dropped": run.table.usable_mask & ~mask, "unscored": ~run.table.usable_mask & ~mask}
    return {f"{add_coreset_suffix(stem, name)}.txt": b"".join(lines[row_mask]) for stem, row_mask in masks.items()}


def write_file_lists(run: RunState, name: str | None, mask: np.ndarray) -> None:
    """Write the lists, within a transaction. A path implies the source's class, so new labels get a CSV file."""
    if run.provenance.kind != "images":
        return
    registry = ArtifactRegistry.from_directory(run.directory)
    for file_name, content in build_file_lists(run, name).items():
        registry.write_file(file_name, content)
    csv_name = f"{add_coreset_suffix('relabelled', name)}.csv"
    relabelled_rows = np.flatnonzero(run.table.relabelled_mask).tolist()
    if relabelled_rows:
        path = registry.write_file(csv_name, _encode_relabelled_rows(run, relabelled_rows, mask))
        file_count = format_count(len(relabelled_rows), "file")
        logger.info(f"The file lists show the source's paths. {path} has the new label of {file_count}.")
    elif csv_name in registry.files:
        registry.remove_files([csv_name])


def _encode_relabelled_rows(run: RunState, row_indices: list[int], mask: np.ndarray) -> bytes:
    paths = run.dataset.load_index(run.split).file_paths
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["file", "label", "original_label", "kept"])
    for row in row_indices:
        cells = (paths[row], run.table.targets.format_label(row), run.table.original_targets.format_label(row))
        writer.writerow([*map(escape_formula, cells), mask[row]])
    return text.getvalue().encode("utf-8-sig")


def check_file_lists(run: RunState, name: str | None) -> None:
    """Reject a list that was edited after the last selection: the user probably meant to change the coreset."""
    registry = ArtifactRegistry.from_directory(run.directory)
    edited_paths = []
    for file_name, content in build_file_lists(run, name).items():
        path = run.directory / file_name
        differs = path.is_file() and set(path.read_bytes().splitlines()) != set(content.splitlines())
        if differs and not registry.is_unchanged(file_name):
            edited_paths.append(path)
    if not edited_paths:
        return
    command = format_command("select", run.directory, "--decisions", "FILE", *format_flags({"name": name}))
    message = (
        f"{format_list(edited_paths)} was edited, but the coreset is not read from such a list. To override rows, put "
        f"them into a table with the columns file and action (keep or drop), and run `{command}`."
    )
    scores_path = run.directory / SCORES_FILE
    selection_time = scores_path.stat().st_mtime_ns if scores_path.exists() else 0
    if max(path.stat().st_mtime_ns for path in edited_paths) >= selection_time:
        raise CoresetError(f"{message} To continue with the coreset as it is, move the list elsewhere.")
    logger.info(message)
