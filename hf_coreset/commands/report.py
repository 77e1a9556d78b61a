"""The `report` command."""

from pathlib import Path

from hf_coreset.commands.decorator import CommandResult, define_command
from hf_coreset.options import OpenRunOptions
from hf_coreset.reporting.html_report import write_report
from hf_coreset.selection.coresets import open_with_decisions


@define_command(OpenRunOptions)
def report(run: str | Path, options: OpenRunOptions) -> CommandResult[Path]:
    """Write `report.html` and `suspects.csv` to a run directory.

    The report is a self-contained page for reviewing the audit findings, the scores and the coreset. `suspects.csv`
    lists all likely label errors.

    Args:
        run: The run directory.

    Returns:
        The path of the page, which is `report-NAME.html` for a named coreset.

    Example:
        webbrowser.open(report("runs/photos").resolve().as_uri())
    """
    path = write_report(open_with_decisions(run, options), options.name)
    return CommandResult(lambda: path)
