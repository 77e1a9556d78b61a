"""The command line. Its flags are generated from `options.py`, and a command is imported only when it runs."""

import argparse
import io
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

import hf_coreset
from hf_coreset.console import ignore_closed_pipes, logger
from hf_coreset.distributed import is_main_process, leave_process_group
from hf_coreset.errors import CoresetError, CoresetWarning
from hf_coreset.formatting import escape_surrogates, format_command, format_flag
from hf_coreset.option_parsing import parse_options, read_recipe
from hf_coreset.options import COMMAND_OPTIONS, Options, RegisteredName

SUMMARIES = {
    "prune": "score and audit a dataset, select a coreset, write a report and, if asked, push",
    "inspect": "show how a dataset is read; loads no model",
    "audit": "find duplicates, leaks, label errors, outliers and blanks, with no fine-tuning",
    "score": "train a model, and score and audit every row; the expensive step, needed once",
    "select": "select a coreset from a run's scores",
    "compare": "train on a coreset, on all rows and on a random subset, and compare their accuracy",
    "review": "browse every row in a local page, and keep, drop or relabel images",
    "report": "write report.html, the review page as one file to share",
    "export": "write a run's coreset as one directory for each class",
    "push": "publish a run's coreset on the Hub",
}
DATASET_COMMANDS = ("prune", "inspect", "audit", "score")


class CommandLine(NamedTuple):
    command: str
    arguments: list[str]
    options: Options
    explicit_values: dict[str, Any]  # The options as they were typed, without those of a recipe.


class ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CoresetError(f"{message}. See `{self.prog} --help`.")


def build_parser(words: Sequence[str]) -> ArgumentParser:
    """Return a parser with every command, but with flags only for the commands in `words`, to start faster."""
    parser = ArgumentParser(prog="hf-coreset", description="Find the part of an image dataset worth training on.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in SUMMARIES.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
        if name in DATASET_COMMANDS:
            help_text = "a Hub name, a directory or a file" + (", or a run directory" if name == "audit" else "")
            subparser.add_argument("dataset", nargs="?", metavar="DATASET", help=help_text)
        else:
            subparser.add_argument("run", metavar="RUN", help="a run directory")
        if name == "push":
            subparser.add_argument("repo_id", metavar="REPOSITORY", help="such as me/name")
        if name == "export":
            subparser.add_argument("directory", metavar="DIRECTORY", help="where the splits are written")
        if name in words:
            _add_flags(subparser, COMMAND_OPTIONS[name])
    return parser


def _add_flags(parser: argparse.ArgumentParser, options_class: type[Options]) -> None:
    for name, field in options_class.model_fields.items():
        type_parts = list(_flatten_type(field.annotation))
        choices, help_text = describe_option(field)
        metavar = f"{{{','.join(choices)}}}" if choices else name.rpartition("_")[2].upper()
        settings: dict[str, Any] = {"metavar": metavar}
        if bool in type_parts:
            settings = {"action": argparse.BooleanOptionalAction}
        elif any(get_origin(part) is Sequence for part in type_parts):
            settings |= {"nargs": "+", "action": "extend"}
        parser.add_argument(format_flag(name), help=help_text.replace("%", "%%"), **settings)


def describe_option(field: FieldInfo) -> tuple[list[str], str]:
    """Return an option's choices, if it has any, and its help text."""
    type_parts = list(_flatten_type(field.annotation))
    choices = [value for part in type_parts if get_origin(part) is Literal for value in get_args(part)]
    choices += [name for part in type_parts if isinstance(part, RegisteredName) for name in part.list_names()]
    default = " ".join(field.default) if isinstance(field.default, tuple) else field.default
    suffix = "" if default is None or isinstance(default, bool) else f" (default: {default})"
    # The description explains the words that an option such as --keep accepts besides a number.
    return [] if float in type_parts else choices, f"{field.description}{suffix}"


def _flatten_type(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _flatten_type(argument)


def parse_command_line(words: Sequence[str]) -> CommandLine:
    values = vars(build_parser(words).parse_args(words or ["--help"]))
    command = values.pop("command")
    if command in DATASET_COMMANDS and "dataset" not in values:
        values["dataset"] = read_recipe(values["config"]).get("dataset") if "config" in values else None
        if not values["dataset"]:
            raise CoresetError(
                f"Expected a dataset: a Hub name or a directory, as in `hf-coreset {command} uoft-cs/cifar10`."
            )
    arguments = [str(values.pop(name)) for name in ("dataset", "run", "repo_id", "directory") if name in values]
    return CommandLine(command, arguments, parse_options(COMMAND_OPTIONS[command], values), values)


def _show_warning(message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
    if category is CoresetWarning and is_main_process():
        print("warning:", escape_surrogates(str(message)), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Class and file names may not fit the terminal's encoding.
    with ignore_closed_pipes():
        return _run_command(sys.argv[1:] if argv is None else argv)


def _run_command(words: Sequence[str]) -> int:
    try:
        command_line = parse_command_line(words)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The libraries' warnings concern nothing that the user can change.
            warnings.simplefilter("default", CoresetWarning)
            warnings.showwarning = _show_warning
            command = getattr(hf_coreset, command_line.command)
            result = command.execute(*command_line.arguments, **command_line.explicit_values)
        if result.next_command:
            logger.info(f"Next: {format_command(*result.next_command)}")
        leave_process_group()
    except (CoresetError, OSError) as error:
        print("error:", " ".join(escape_surrogates(str(error)).splitlines()), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command again to continue.", file=sys.stderr)
        return 130
    return 0
