"""The `inspect` command."""

from dataclasses import asdict
from typing import Any

from hf_coreset.commands.decorator import CommandResult, define_command
from hf_coreset.console import logger
from hf_coreset.data.cache import Cache
from hf_coreset.data.inspection import summarize_dataset
from hf_coreset.data.loading import DatasetLike
from hf_coreset.data.source import load_source
from hf_coreset.formatting import format_flags
from hf_coreset.options import InspectOptions, MachineOptions


@define_command(InspectOptions)
def inspect(dataset: DatasetLike, options: InspectOptions) -> CommandResult[dict[str, Any]]:
    """Show how a dataset is read: its splits, its classes and the files that are excluded. No model is loaded.

    Args:
        dataset: A Hub dataset id, a local directory or file, a `Dataset` or a `DatasetDict`.

    Returns:
        A JSON-serializable dict with the keys `dataset`, `split`, `image_column`, `label_column`, `classes`,
        `multi_label`, `splits` and `notes`. `splits` maps each split to its `rows`, `role`, `unlabelled`,
        `empty_labels` and `class_counts`. A count is None if it would require downloading the split.

    Example:
        summary = hf_coreset.inspect("pets")
        print(summary["splits"]["train"]["class_counts"])
    """
    source = load_source(dataset, options, Cache.from_options(MachineOptions()))
    summary = summarize_dataset(source, options.eval_split, is_thorough=True)
    for line in summary.format_lines():
        logger.info(line)
    if table := summary.format_class_table():
        logger.info(f"\n{table}")
    description = {
        "dataset": source.provenance.name,
        "split": source.split,
        "image_column": source.image_column,
        "label_column": source.label_column,
        "classes": summary.classes.names,
        "multi_label": summary.classes.is_multi_label,
        "splits": {name: asdict(split) for name, split in summary.splits.items()},
        "notes": source.provenance.notes,
    }
    next_command = ["prune", dataset, *format_flags(options.get_explicit_values(InspectOptions))]
    return CommandResult(lambda: description, next_command)
