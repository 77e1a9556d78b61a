"""The `push` command."""

from pathlib import Path

from hf_coreset.commands.decorator import CommandResult, define_command
from hf_coreset.options import PushOptions
from hf_coreset.publishing.pipeline import push_run
from hf_coreset.selection.coresets import open_with_decisions


@define_command(PushOptions)
def push(run: str | Path, repo_id: str, options: PushOptions) -> CommandResult[str]:
    """Publish a run's coreset, or only its scores, as a dataset repository on the Hugging Face Hub.

    A new repository is private unless `public=True`. Readers see the previous data or the new data, never a mixture.
    After a failure, the same call finishes the push.

    Args:
        run: The run directory, as written by `score`, `audit` or `prune`.
        repo_id: The target repository, such as `me/name`. It is created if it does not exist.

    Returns:
        The URL of the repository.

    Example:
        from hf_coreset import push

        push("runs/cifar10", "me/cifar10-coreset")
        push("runs/cifar10", "me/cifar10-scores", scores_only=True, public=True)
    """
    url = push_run(open_with_decisions(run, options), repo_id, options)
    return CommandResult(lambda: url)
