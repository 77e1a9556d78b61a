"""Format values for messages, tables and shell commands."""

__lazy_modules__ = ["subprocess", "tqdm"]

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

ON_WINDOWS = os.name == "nt"


def escape_surrogates(text: str) -> str:
    """Escape the bytes of a file name that are not UTF-8. Python decodes them to surrogates, which cannot print."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe to a cell that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell


def quote_arguments(*words: Any) -> str:
    """Join `words`, quoted for this platform's shell."""
    if not ON_WINDOWS:
        return shlex.join(map(str, words))
    quoted = (subprocess.list2cmdline([str(word)]) for word in words)
    return " ".join(f'"{word}"' if word[0] != '"' and set(word) & set("&|<>^();,'$`") else word for word in quoted)


def format_command(*words: Any) -> str:
    return quote_arguments("hf-coreset", *words)


def format_list(items: Sequence[Any], max_items: int = 8) -> str:
    text = ", ".join(str(item) for item in items[:max_items])
    return f"{text} and {len(items) - max_items:,} more" if len(items) > max_items else text or "none"


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_table(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def format_size(byte_count: float) -> str:
    return tqdm.format_sizeof(byte_count, "B")


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_flags(values: Mapping[str, Any]) -> list[str]:
    """Return the command-line arguments that set the options in `values`."""
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(format_flag(name if value else f"no_{name}"))
        elif value is not None:
            words += [format_flag(name), *map(str, value if isinstance(value, list | tuple | set) else [value])]
    return words
