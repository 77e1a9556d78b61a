"""Open runs of format version 1. A run is upgraded in memory when read, and on disk when a command first writes."""

import csv
import io
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import ClassLabel, Features, Image

from hf_coreset.data.cache import Cache
from hf_coreset.data.file_tree import is_image, scan_local_tree
from hf_coreset.data.loading import build_image_split, load_splits
from hf_coreset.data.reading_version import StoredReadingOptions
from hf_coreset.data.source import DatasetSource
from hf_coreset.errors import CoresetError
from hf_coreset.runs.artifact_registry import ArtifactRegistry
from hf_coreset.runs.file_lists import build_file_lists
from hf_coreset.runs.layout import DEFAULT_CORESET_NAME, SCORES_FILE, add_coreset_suffix
from hf_coreset.runs.manifest import Manifest, SourceMetadata
from hf_coreset.runs.score_table import ScoreTable
from hf_coreset.runs.source_metadata import describe_source
from hf_coreset.runs.split_artifacts import read_table
from hf_coreset.runs.state import RunDataset, RunState
from hf_coreset.storage import has_content, wrap_read_errors

COMPARED_OPTIONS = ("seed", "by", "skip_hardest", "beta_c", "keep")
# Stored in migrated manifests and compared by value, so the text must not change.
MISREAD_NOTE = (
    "An earlier release misread this folder. The run keeps those rows and labels, and no other split or column."
)


def upgrade_manifest(content: dict[str, Any], run_directory: Path) -> dict[str, Any]:
    """Add the values that a version 1 `run.json` left implicit."""
    options = content["options"]
    return content | {
        "coresets": {name: coreset | {"format_version": 1} for name, coreset in content["coresets"].items()},
        # Version 1 had no --fit, and trained for ten epochs by default.
        "options": options | {"fit": "crop", "column_prefix": options.get("column_prefix") or None},
        "defaults": ["fit", *(["epochs", "window", "score_epoch"] if options.get("epochs") == 10 else [])],
        "is_finished": (run_directory / SCORES_FILE).exists() or bool(content["coresets"]),
    }


def migrate_directory(manifest: Manifest, table: ScoreTable | None, dataset: RunDataset) -> Manifest:
    """Write the indexes and the artifact registry, which version 1 lacks, and return the completed manifest."""
    file_lists: dict[str, bytes] = {}
    with suppress(CoresetError):  # Without the source, the file lists count as the user's.
        if MISREAD_NOTE not in dataset.source.provenance.notes:
            manifest = manifest.replace_fields(source=describe_source(dataset.source, manifest.options))
        for split, index in dataset.source.indexes.items():
            dataset.artifacts.save_index(split, index)
        for name in manifest.coresets:
            file_lists |= build_file_lists(RunState(manifest, table, dataset), name) if table else {}
    directory = dataset.run_directory
    paths = [directory / name for name, content in file_lists.items() if has_content(directory / name, content)]
    for name in {DEFAULT_CORESET_NAME, *manifest.coresets}:
        export_directory = directory / add_coreset_suffix("coreset", name)
        if (export_directory / ".rows").is_file():
            paths += [export_directory / ".rows", *export_directory.glob("data/*-?????-of-?????.parquet")]
        report_path = directory / f"{add_coreset_suffix('report', name)}.html"
        if report_path.is_file() and b"hf_coreset" in report_path.read_bytes().replace(b"-", b"_"):
            paths.append(report_path)
    with suppress(OSError, ValueError, KeyError):
        if table and _is_unedited_suspects_file(directory / "suspects.csv", table.arrow):
            paths.append(directory / "suspects.csv")
    ArtifactRegistry.from_directory(directory).register_files(path.relative_to(directory).as_posix() for path in paths)
    return manifest


def _is_unedited_suspects_file(path: Path, table: pa.Table) -> bool:
    """Return whether the file has version 1's columns, and one line for each misclassified row, by ascending AUM."""
    header, *lines = csv.reader(io.StringIO(path.read_text(encoding="utf-8-sig")))
    scored_rows = table.filter(table["aum"].is_valid()).sort_by("aum").to_pylist()
    misclassified_rows = [row for row in scored_rows if row["predicted"] != row["label"]]
    names: dict[int, str] = {}
    return header == ["row", "file", "label", "predicted", "aum", "confidence"] and all(
        [line[0], *line[4:]] == [str(row["row"]), f"{row['aum']:.4g}", f"{row['confidence']:.4g}"]
        and line[2:4] == [names.setdefault(row["label"], line[2]), names.setdefault(row["predicted"], line[3])]
        for line, row in zip(lines, misclassified_rows, strict=True)
    )


def find_misread_source(manifest: Manifest, dataset: RunDataset, cache: Cache) -> DatasetSource | None:
    """Rebuild the training split of an image directory that version 1 parsed incorrectly, or return None.

    Such a split was all the images under one subdirectory, which its digest identifies. The run has its labels.
    """
    metadata = manifest.source
    directory = Path(dataset.location)
    may_be_misread = metadata.reading is None and metadata.origin.kind == "images" and manifest.is_finished
    if not may_be_misread or not directory.exists():
        return None
    with wrap_read_errors(dataset.run_directory / SCORES_FILE, "Restore it."):
        labels = read_table(dataset.run_directory / SCORES_FILE)["label"].cast(pa.int64())
    tree = scan_local_tree(directory.expanduser().resolve()).with_reading_version(metadata.reading_version)
    images_by_directory = defaultdict(list)
    for image in filter(is_image, tree.file_sizes):
        for parent in Path(image).parents:
            images_by_directory[parent].append(image)
    image_column = str(metadata.image_column)
    label_column = str(metadata.label_column)
    features = Features({image_column: Image(), label_column: ClassLabel(names=metadata.classes.names)})
    provenance = metadata.origin.model_copy(update={"notes": [MISREAD_NOTE]})
    for images in filter(lambda images: len(images) == metadata.rows, images_by_directory.values()):
        split = build_image_split(tree, images, pa.table({label_column: labels}), features)
        source = DatasetSource({metadata.split: split}, provenance, metadata.split, image_column, label_column, cache)
        labels_match_paths = all(
            label is None or metadata.classes.names[label] in Path(image).parts
            for image, label in zip(images, labels.to_pylist(), strict=True)
        )
        # If the current rules find the same rows with other labels, then the user has changed those labels.
        if source.digest == metadata.digest and (labels_match_paths or not _has_same_row_count(metadata, directory)):
            return source
    return None


def _has_same_row_count(metadata: SourceMetadata, directory: Path) -> bool:
    options = StoredReadingOptions(reading_version=metadata.reading_version)
    try:
        splits = load_splits(directory, options, Path()).splits
        return splits[metadata.split].row_count == metadata.rows
    except (CoresetError, KeyError):
        return False


def upgrade_comparison(
    content: dict[str, Any], coresets: list[dict[str, Any]], shared_evidence: dict[str, Any]
) -> dict[str, Any]:
    """Return `content` with the `verdicts` that version 1 lacked. Its trainings stay unchanged.

    Version 1 stored a coreset's options but not its rows, so only a coreset that it also selected can match a result.
    `coresets` has the `run.json` entry of each such coreset, plus its `verdict_key`. `shared_evidence` has the keys
    that all verdicts have in common: `options`, `given`, `tested_on` and `usable_rows`.
    """
    full, *results = content["results"]
    verdicts = {}
    for coreset in coresets:
        for result in results:
            if _is_result_of(result, coreset):
                baselines = [other for other in results if not other.get("choice") and other["keep"] == result["keep"]]
                evidence = {"results": [full, result, *baselines], "kept_rows": coreset["rows"]}
                verdicts[coreset["verdict_key"]] = shared_evidence | evidence
    return content | {"verdicts": verdicts}


def _is_result_of(result: dict[str, Any], coreset: dict[str, Any]) -> bool:
    if not result.get("choice") or result["subset"].partition(" by ")[0] != coreset["strategy"]:
        return False
    return all(result["choice"][name] == coreset[name] for name in COMPARED_OPTIONS)
