"""Stage 3: parse the non-image files as tables, and record for each unused table why it is not a label file."""

import codecs
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hf_coreset.data.columns import LABEL_WORDS
from hf_coreset.data.file_tree import FileTree, get_file_name, get_stem, get_suffix, is_image
from hf_coreset.data.imagefolder import label_files
from hf_coreset.data.imagefolder.cell_values import to_path
from hf_coreset.data.imagefolder.grids import Grid, read_grids
from hf_coreset.data.imagefolder.image_index import ImageIndex
from hf_coreset.data.imagefolder.label_files import LabelFile, join_by_id, match_images, score_references
from hf_coreset.data.path_arguments import resolve_path
from hf_coreset.data.split_names import has_word, infer_role
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_list, quote_arguments

TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx"}
UNSUPPORTED_SUFFIXES = {".xls", ".ods", ".mat", ".pkl", ".npy", ".npz", ".xml", ".h5", ".feather", ".db", ".sqlite"}
NON_TABLE_SUFFIXES = {
    *(".md", ".rst", ".pdf", ".html", ".py", ".ipynb", ".m", ".sh", ".yaml", ".yml", ".log", ".md5", ".sha256"),
    *(".zip", ".tar", ".gz", ".tgz", ".7z", ".rar", ".arrow", ".pt", ".pth", ".bin", ".safetensors", ".mp4", ".dcm"),
}
LABEL_FILE_WORDS = {"labels", "label", "annotations", "annotation", "annos", "truth", "groundtruth", "gt"}
MAX_TABLE_BYTES = 2 * 2**30
MAX_UNRECOGNIZED_FILE_BYTES = 16 * 2**20
MAX_FILES_PER_UNRECOGNIZED_SUFFIX = 50


@dataclass(frozen=True)
class UnusedTable:
    path: str
    reason: str
    line_count: int | None = None  # None if the file could not be parsed.
    has_image_paths: bool = False  # It lists image files, but none that is in the dataset.
    has_label_column: bool = False
    repeated_values: Set[str] = frozenset()  # The values of the columns that could be classes.


@dataclass(frozen=True)
class MetadataFiles:
    label_files: list[LabelFile]
    unused_tables: list[UnusedTable]
    sidecars: list[str]  # Files that describe a single image, such as its caption or its bounding boxes.


def parse_metadata_files(tree: FileTree, images: list[str], labels_option: Sequence[str]) -> MetadataFiles:
    """Classify the non-image files in `tree` by whether they list `images`.

    `labels_option` is the value of --labels. Those files may be outside `tree`, and each must be a label file.
    """
    explicit_paths = list(dict.fromkeys(_resolve_label_path(tree, argument) for argument in labels_option))
    paths = {path for path, size in tree.file_sizes.items() if size and not is_image(path)} - set(explicit_paths)
    sidecars = _find_sidecars([path for path in tree.file_sizes if path in paths], images)
    other_paths = sorted(paths - set(sidecars))
    unsupported_paths = [path for path in other_paths if get_suffix(path) in UNSUPPORTED_SUFFIXES]
    skipped = [UnusedTable(path, f"{path} has an unsupported format; save it as CSV.") for path in unsupported_paths]
    table_paths = [*explicit_paths, *_select_table_candidates(tree, other_paths)]
    files, unused_tables = _parse_tables(tree, images, table_paths, explicit_paths) if table_paths else ([], [])
    if reasons := [table.reason for table in unused_tables if table.path in explicit_paths]:
        raise CoresetError(f"{reasons[0]} The images are {format_list(images, 2)}.")
    return MetadataFiles(files, skipped + unused_tables, sidecars)


def has_label_file_name(path: str) -> bool:
    return has_word(get_stem(path), LABEL_FILE_WORDS)


def is_likely_label_file(path: str) -> bool:
    """Return whether `path` has a name such as `labels.csv`, `metadata.csv` or `train.csv`."""
    return has_label_file_name(path) or get_stem(path).lower() == "metadata" or infer_role(get_stem(path)) == "train"


def _parse_tables(
    tree: FileTree, images: list[str], paths: list[str], explicit_paths: list[str]
) -> tuple[list[LabelFile], list[UnusedTable]]:
    tree.fetch_files([path for path in paths if path in tree.file_sizes])
    index = ImageIndex(images)
    score_lines = partial(score_references, index=index)
    matches: dict[str, list[tuple[Grid, LabelFile | None]]] = {}
    unused_tables = []
    for path in paths:
        is_explicit = path in explicit_paths
        is_required = get_suffix(path) in TABLE_SUFFIXES and is_likely_label_file(path)
        try:
            grids = read_grids(path, _read_file(tree, path), score_lines, is_explicit, tree.reading_version)
            is_required = True  # match_images raises only for a table that lists the images.
            matches[path] = [(grid, match_images(path, grid, index, is_explicit)) for grid in grids]
        except CoresetError as error:
            if is_explicit:
                raise
            if is_required and not explicit_paths:  # With --labels, errors in other files are not fatal.
                advice = f"If the file is not needed, pass {quote_arguments('--ignore', path)}."
                raise CoresetError(f"{error} {advice}") from None
            unused_tables.append(UnusedTable(path, str(error)))

    id_files = [file for pairs in matches.values() for _, file in pairs if file and not file.has_numeric_references]
    all_files: list[LabelFile] = []
    for path, pairs in matches.items():
        # Ids that another table maps to images take precedence over numbers that match file names.
        files = []
        for grid, file in pairs:
            is_final = file and not file.has_numeric_references
            files.append(file if is_final else join_by_id(path, grid, id_files, path in explicit_paths) or file)
        all_files += filter(None, files)
        if not any(files):
            unused_tables.append(_describe_unused_table(path, [grid for grid, _ in pairs]))
    return all_files, unused_tables


def _read_file(tree: FileTree, path: str) -> bytes:
    try:
        return tree.read_bytes(path) if path in tree.file_sizes else Path(path).read_bytes()
    except OSError as error:
        raise CoresetError(f"Cannot read {path}: {error.strerror}.") from None


def _resolve_label_path(tree: FileTree, argument: str) -> str:
    """Return the path of the --labels `argument` in `tree`, or else its absolute local path."""
    for path in (argument.replace("\\", "/").removeprefix("./"), tree.find_relative_path(argument)):
        if path in tree.file_sizes:
            return path
    if Path(argument).expanduser().is_file():
        return resolve_path(Path(argument).expanduser()).as_posix()
    matching_paths = [path for path in tree.file_sizes if path.endswith(f"/{argument}")]
    if len(matching_paths) == 1:
        return matching_paths[0]
    tables = matching_paths or [path for path in tree.file_sizes if get_suffix(path) in TABLE_SUFFIXES]
    raise CoresetError(f"--labels {argument} was not found locally or in the dataset. Tables: {format_list(tables)}.")


def _find_sidecars(paths: list[str], images: list[str]) -> list[str]:
    """Return the `paths` that are named after an image, if at least three of them have the same suffix.

    The minimum keeps `train.csv` from being the sidecar of a `train.png`.
    """
    image_names = {name for image in images for name in (get_file_name(image), get_stem(image))} if paths else set()
    candidates = [path for path in paths if get_stem(path) in image_names]
    suffix_counts = Counter(map(get_suffix, candidates))
    return [path for path in candidates if suffix_counts[get_suffix(path)] > 2]


def _select_table_candidates(tree: FileTree, paths: list[str]) -> list[str]:
    """Return the `paths` to parse. A list may have any suffix, so a few small text files of any type are included."""
    suffix_counts = Counter(map(get_suffix, paths))

    def is_candidate(path: str) -> bool:
        suffix = get_suffix(path)
        if has_word(get_stem(path), ("readme", "license")) or suffix in NON_TABLE_SUFFIXES | UNSUPPORTED_SUFFIXES:
            return False
        if suffix in TABLE_SUFFIXES:
            return tree.file_sizes[path] <= MAX_TABLE_BYTES
        is_small = tree.file_sizes[path] <= MAX_UNRECOGNIZED_FILE_BYTES
        return is_small and suffix_counts[suffix] <= MAX_FILES_PER_UNRECOGNIZED_SUFFIX and _is_text_file(tree, path)

    return list(filter(is_candidate, paths))


def _is_text_file(tree: FileTree, path: str) -> bool:
    try:
        prefix = tree.read_bytes(path, 1024)
    except OSError:
        return False
    return b"\0" not in prefix or prefix.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def _describe_unused_table(path: str, grids: list[Grid]) -> UnusedTable:
    grid = max(grids, key=lambda grid: len(grid.lines), default=Grid([]))
    if not grid.lines:
        return UnusedTable(path, f"{path} has no lines.", line_count=0)
    titles = list(map(str, grid.header or grid.lines[0].cells))
    last_cells = grid.lines[-1].cells
    is_log = any(has_word(title, label_files.COUNTER_WORDS) for title in titles)
    columns = [] if is_log else label_files.collect_distinct_values(grid.lines if grid.header else grid.lines[1:])
    return UnusedTable(
        path,
        f"{path} names no image of the dataset; its last line is {format_list(last_cells, 4)[:80]!r}. "
        "Correct the paths if it is a label file.",
        line_count=len(grid.lines),
        has_image_paths=any(is_image(to_path(cell)) for cell in last_cells),
        has_label_column=any(has_word(title, LABEL_WORDS) for title in titles),
        repeated_values={value for values in columns if 2 <= len(values) <= len(grid.lines) / 2 for value in values},
    )
