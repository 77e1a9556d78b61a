"""The `score` command."""

from datasets import Dataset, DatasetDict

from hf_coreset.commands.decorator import CommandResult, define_command
from hf_coreset.data.loading import DatasetLike
from hf_coreset.options import ScoreOptions
from hf_coreset.runs.added_columns import load_scored_splits, match_input_type
from hf_coreset.runs.extension import open_previous_run
from hf_coreset.scoring.pipeline import open_source, score_source


@define_command(ScoreOptions)
def score(dataset: DatasetLike, options: ScoreOptions) -> CommandResult[Dataset | DatasetDict]:
    """Fine-tune a model on a dataset, score and audit every row, and write a run directory.

    Calling it again with the same options continues an interrupted run, or reuses a finished one.

    Args:
        dataset: A Hub name, a local directory or file, a `Dataset` or a `DatasetDict`.

    Returns:
        The dataset with the scores and findings as columns: a `Dataset` for a `Dataset`, else a `DatasetDict`.

    Example:
        scored = score("uoft-cs/cifar10", output_dir="runs/cifar10")
        uncertain = scored["train"].filter(lambda du: du > 0.1, input_columns="du")
    """
    previous, options = open_previous_run(options)
    run = score_source(open_source(dataset, options), options, previous)
    next_command = ["select", run.directory, "--keep", 0.5]
    return CommandResult(lambda: match_input_type(dataset, run, load_scored_splits(run)), next_command)
