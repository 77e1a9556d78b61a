"""Choose the names under which a dataset's splits are published."""

from collections.abc import Iterable

from hf_coreset.data.parquet_writer import assign_split_stems
from hf_coreset.data.split_names import infer_role, is_evaluation_split
from hf_coreset.publishing.manifest import ConfigRecord


def assign_published_names(splits: list[str], scored_split: str, records: Iterable[ConfigRecord]) -> dict[str, str]:
    """Return the published name of each of `splits`: `train`, `validation` or `test` where that is unambiguous.

    `records` are those of the target repository. If it has a split already, that split keeps its name there.
    """
    image_records = [record for record in records if record.content_type != "scores"]
    published_names = {name for record in image_records for name in record.splits}
    source_stems = assign_split_stems(splits)
    new_names = _find_standard_names(splits, scored_split)
    if any(source_stems[split] in published_names for split in new_names):
        new_names = {}
    for record in image_records:
        for split, name in record.renamed_splits.items():
            if split in splits and name not in splits:
                new_names = {other: new_name for other, new_name in new_names.items() if new_name != name}
                new_names[split] = name
    stems = assign_split_stems(new_names.get(split, split) for split in splits)
    return {split: stems[new_names.get(split, split)] for split in splits}


def _find_standard_names(splits: list[str], scored_split: str) -> dict[str, str]:
    """Return the standard name of each split that is the only one with its role, unless another has that name."""
    splits_by_role = {
        role: [split for split in splits if infer_role(split) == role] for role in ("train", "validation", "test")
    }
    if not is_evaluation_split(scored_split):
        splits_by_role["train"] = [scored_split]
    return {names[0]: role for role, names in splits_by_role.items() if len(names) == 1 and role not in splits}
