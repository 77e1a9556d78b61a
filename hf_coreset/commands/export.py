"""The `export` command."""

from pathlib import Path

from hf_coreset.commands.decorator import CommandResult, define_command
from hf_coreset.options import ExportOptions
from hf_coreset.selection.class_directories import export_class_directories
from hf_coreset.selection.coresets import open_with_decisions


@define_command(ExportOptions)
def export(run: str | Path, folder: str | Path, options: ExportOptions) -> CommandResult[Path]:
    """Write a run's coreset as `folder/SPLIT/CLASS/FILE`, the layout that torchvision's `ImageFolder` reads.

    Images keep their original bytes, and other splits are exported in full. No existing file is overwritten.

    Args:
        run: The run directory.
        folder: The output directory.

    Returns:
        The path of the output directory.

    Example:
        output_directory = export("runs/photos", "coreset")
        train = torchvision.datasets.ImageFolder(output_directory / "train")
    """
    output_directory = Path(folder).expanduser()
    export_class_directories(open_with_decisions(run, options), output_directory, options)
    return CommandResult(lambda: output_directory)
