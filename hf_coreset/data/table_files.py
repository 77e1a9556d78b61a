"""Assign the Parquet, Arrow or WebDataset files of a dataset to its splits."""

import re
from collections import Counter, defaultdict
from itertools import chain, islice

from datasets import SplitInfo

from hf_coreset.data.columns import find_image_column
from hf_coreset.data.file_tree import FileTree, get_stem, get_suffix, is_image
from hf_coreset.data.schemas import merge_features
from hf_coreset.data.shards import FileShard
from hf_coreset.data.split_names import ROLES, find_role_word, infer_role
from hf_coreset.data.splits import Split
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_list
from hf_coreset.hub.card_metadata import DatasetConfig, resolve_config_name

TABLE_SUFFIXES = (".parquet", ".arrow", ".tar")
MAX_CARD_IMAGES = 5  # A dataset of tables may include a few image files for its card.
CONVERTED_FILE = re.compile(r"(?P<config>[^/]+)/(?P<partial>partial-)?(?P<split>[^/]+?)(-part\d+)?/\d{4}\.parquet")
SHARD_NUMBER = re.compile(r"[\W\d_]+(of[\W\d_]+)?$")


def has_few_images(tree: FileTree) -> bool:
    return len(list(islice(filter(is_image, tree.file_sizes), MAX_CARD_IMAGES + 1))) <= MAX_CARD_IMAGES


def is_table_dataset(tree: FileTree) -> bool:
    """Return whether the images of `tree` are in tables. Beside image files, a table without images is a label file."""
    files = _list_table_files(tree)
    if not files or not any(map(is_image, tree.file_sizes)):
        return bool(files)
    shard = FileShard(tree, files[0])
    if _is_plain_archive(shard):
        return has_few_images(tree)
    try:
        find_image_column(shard.features, lambda _: None, None)
    except CoresetError:
        return has_few_images(tree) and shard.metadata.estimated_row_count > MAX_CARD_IMAGES
    return True


def find_converted_config(
    dataset_name: str, tree: FileTree, config_name: str | None
) -> tuple[DatasetConfig | None, list[str]]:
    """Return the config of the Hub's Parquet conversion, or None for any other `tree`, and notes for the user.

    The conversion has no card. It has a directory for each config and split.
    """
    files = _list_table_files(tree)
    matches = list(filter(None, map(CONVERTED_FILE.fullmatch, files)))
    if not files or len(matches) < len(files):
        return None, []
    name = resolve_config_name(dataset_name, list(dict.fromkeys(match["config"] for match in matches)), config_name)
    matches = [match for match in matches if match["config"] == name]
    config = DatasetConfig(name)
    for match in matches:
        config.split_patterns.setdefault(match["split"], []).append(re.escape(match.string))
    partial_splits = list(dict.fromkeys(match["split"] for match in matches if match["partial"]))
    note = f"This Parquet copy is partial: it has only the first 5 GB of {format_list(partial_splits)}"
    return config, [note] if partial_splits else []


def read_table_files(tree: FileTree, config: DatasetConfig) -> dict[str, Split]:
    """Return the splits of `tree`, training first. `config` assigns files to splits, or else their paths do."""
    split_shards: dict[str, list[FileShard]] = defaultdict(list)
    for file, inferred_split in _infer_file_splits(_list_table_files(tree)).items():
        for declared_split in config.match_splits(file):
            split_shards[declared_split or inferred_split].append(FileShard(tree, file))
    first_shards = [shards[0] for shards in split_shards.values()]
    if not tree.open_remote and (archive := next(filter(_is_plain_archive, first_shards), None)):
        raise CoresetError(
            f"Expected WebDataset shards with labels, but {archive.file} holds only images. "
            "If it is a plain archive, unpack each one into a separate directory."
        )
    # A card's features apply to all splits, so they would hide files that assign different ids to the classes.
    declared = config.info.features
    if declared and all(shard.metadata.features == first_shards[0].metadata.features for shard in first_shards):
        for shard in chain(*split_shards.values()):
            shard.declared_features = declared
    names = sorted(split_shards, key=lambda name: infer_role(name) != "train")
    return {name: _build_split(split_shards[name], (config.info.splits or {}).get(name)) for name in names}


def _build_split(shards: list[FileShard], split_info: SplitInfo | None) -> Split:
    """Return a split whose schema merges those of the first shard and of all local shards other than tar files."""
    inspected_shards = [shards[0], *(shard for shard in shards[1:] if not shard.needs_download and not shard.is_tar)]
    features = merge_features({shard.file: shard.features for shard in inspected_shards}, None)
    return Split([*shards], features, declared_row_count=(split_info.num_examples or None) if split_info else None)


def _is_plain_archive(shard: FileShard) -> bool:
    """Return whether `shard` is a tar file that contains only images."""
    return shard.is_tar and all(name.startswith("__") or is_image(f".{name}") for name in shard.features)


def _list_table_files(tree: FileTree) -> list[str]:
    """Return the table files that have the most frequent suffix."""
    files = [file for file in tree.file_sizes if file.lower().endswith(TABLE_SUFFIXES)]
    dominant_suffixes = [suffix for suffix, _ in Counter(map(get_suffix, files)).most_common(1)]
    return [file for file in files if get_suffix(file) in dominant_suffixes]


def _infer_file_splits(files: list[str]) -> dict[str, str]:
    """Return the split of each file. One that names no split gets a split named after its stem, unless none does."""
    splits = {file: _infer_split_name(file) for file in files}
    if not any(splits.values()):
        return dict.fromkeys(files, "train")
    return {file: split or SHARD_NUMBER.sub("", get_stem(file)) or "other" for file, split in splits.items()}


def _infer_split_name(file: str) -> str | None:
    """Return the name that `datasets` gives to the split of `file`."""
    if match := re.fullmatch(r"data/(\w+(\.\w+)*)-\d{5}-of-\d{5}[^/]*", file):
        return match[1]
    word = next(filter(None, map(find_role_word, [*file.split("/")[:-1], get_stem(file)])), None)
    return word and ("test" if word.startswith("eval") else ROLES[word])
