"""Write options.md from the option declarations, and api.md from the public docstrings. Run by `make docs`."""

import inspect
import re
from pathlib import Path
from textwrap import dedent
from typing import Any, TypeAliasType

import hf_coreset
from hf_coreset.algorithms.dynamics import Dynamics
from hf_coreset.cli import describe_option
from hf_coreset.formatting import format_flag
from hf_coreset.options import COMMAND_OPTIONS

OPTIONS_HEADER = """\
# Options

This page lists every option and the commands that accept it. In Python and in recipes, write a name with underscores:
`--image-size` is `image_size`. Every boolean flag has a `--no-` form, such as `--no-audit`.

`make docs` generates this page from `hf_coreset/options.py`.

| Option | Description | Commands |
|---|---|---|"""
API_HEADER = """\
# API reference

Import these names from `hf_coreset`. `Dynamics` objects are returned by `load_dynamics` and `CoresetCallback.dynamics`.
All other modules and names are internal. `make docs` generates this page from the docstrings."""
MODULE_PREFIX = re.compile(r"\b(?:[a-z_]+\.)+(?=[A-Z])")
SECTION_HEADING = re.compile(r"^(Args|Attributes|Returns|Raises|Example|Options):\n", re.MULTILINE)


def render_options_page() -> str:
    commands_by_option: dict[tuple[str, str], list[str]] = {}
    for command, options_class in COMMAND_OPTIONS.items():
        for name, field in options_class.model_fields.items():
            choices, description = describe_option(field)
            if choices:
                description += ": " + ", ".join(f"`{choice}`" for choice in choices)
            commands_by_option.setdefault((name, description), []).append(command)
    table_rows = [
        f"| `{format_flag(name)}` | {description} | {', '.join(commands)} |"
        for (name, description), commands in sorted(commands_by_option.items())
    ]
    return "\n".join([OPTIONS_HEADER, *table_rows, ""])


def render_api_page() -> str:
    definitions = {name: getattr(hf_coreset, name) for name in hf_coreset.__all__} | {"Dynamics": Dynamics}
    functions = sorted(name for name in definitions if name.islower() and name not in COMMAND_OPTIONS)
    groups = {
        "Commands": list(COMMAND_OPTIONS),
        "Functions": functions,
        "Classes": sorted(name for name in definitions if not name.islower()),
    }
    index = [f"- {title}: " + ", ".join(f"[`{name}`](#{name.lower()})" for name in groups[title]) for title in groups]
    blocks = [API_HEADER, "\n".join(index)]
    for title, names in groups.items():
        blocks.append(f"## {title}")
        for name in names:
            blocks += render_definition(name, definitions[name], "###")
            for member_name, member in find_public_members(definitions[name]).items():
                blocks += render_definition(f"{name}.{member_name}", member, "####")
    return "\n\n".join(blocks) + "\n"


def find_public_members(definition: Any) -> dict[str, Any]:
    """Return a class's properties, and the methods that have an example. Other methods are internal or hooks."""
    members = vars(definition) if inspect.isclass(definition) else {}
    return {
        name: member
        for name, member in members.items()
        if not name.startswith("_")
        and (isinstance(member, property) or (inspect.isfunction(member) and "Example:" in (member.__doc__ or "")))
    }


def render_definition(name: str, definition: Any, heading_marker: str) -> list[str]:
    summary, *sections = SECTION_HEADING.split(inspect.getdoc(definition) or "")
    blocks = [f"{heading_marker} {name}", f"```text\n{format_signature(name, definition)}\n```", summary.strip()]
    for title, indented_body in zip(sections[::2], sections[1::2], strict=True):
        body = dedent(indented_body).strip()
        if title == "Options":
            blocks.append(f"**Options:** those of `{name}` in [Options](options.md), as keyword arguments.")
        elif title == "Example":
            blocks += render_example(body)
        elif title == "Returns":
            blocks.append(f"**Returns:** {body}")
        else:
            entries = re.sub(r"^(\S+):", r"- `\1`:", body.replace("\n    ", "\n  "), flags=re.MULTILINE)
            blocks += [f"**{'Parameters' if title == 'Args' else title}:**", entries]
    return [block for block in blocks if block]


def render_example(body: str) -> list[str]:
    """Render `body`, which is either code, or an introduction followed by an indented code block."""
    introduction, separator, code = body.partition(":\n\n")
    if not separator:
        return ["**Example:**", f"```python\n{body}\n```"]
    return [f"**Example:** {introduction}:", f"```python\n{dedent(code)}\n```"]


def format_signature(name: str, definition: Any) -> str:
    if isinstance(definition, property):
        text = f"{name}: {inspect.formatannotation(inspect.signature(definition.fget).return_annotation)}"
    elif inspect.isclass(definition) and issubclass(definition, Exception):
        text = f"class {name}({definition.__base__.__name__})"
    else:
        signature = inspect.signature(definition)
        parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
        if name in COMMAND_OPTIONS:
            parameters = [parameter for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY]
            parameters.append(inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD))
        parameters = [expand_type_alias(parameter) for parameter in parameters]
        return_annotation = signature.empty if inspect.isclass(definition) else signature.return_annotation
        text = name + inspect.Signature(parameters, return_annotation=return_annotation).format(max_width=100)
    return MODULE_PREFIX.sub("", text).replace("'", '"')


def expand_type_alias(parameter: inspect.Parameter) -> inspect.Parameter:
    is_alias = isinstance(parameter.annotation, TypeAliasType)
    return parameter.replace(annotation=parameter.annotation.__value__) if is_alias else parameter


def render_pages() -> dict[str, str]:
    return {"options.md": render_options_page(), "api.md": render_api_page()}


if __name__ == "__main__":
    for file_name, content in render_pages().items():
        Path(__file__).with_name(file_name).write_text(content, encoding="utf-8")
