"""Load the verdict on a recorded coreset, for reports and dataset cards. Nothing here imports torch."""

from dataclasses import dataclass
from typing import Any

from hf_coreset.comparison.formatting import build_table, format_caption, format_details, format_sentence
from hf_coreset.comparison.records import load_evidence
from hf_coreset.formatting import format_command, format_flags
from hf_coreset.runs.layout import DEFAULT_CORESET_NAME
from hf_coreset.runs.state import RunState


@dataclass(frozen=True)
class Verdict:
    """A comparison as plain text, without local paths."""

    sentence: str
    table: list[list[str]]  # The first row is the header.
    caption: str
    command: str
    results: list[dict[str, Any]]  # As in `compare.json`. The first entry of `metrics` is the primary metric.


def load_verdict(run: RunState, name: str | None) -> Verdict | None:
    """Return the last verdict on exactly the rows and labels of the coreset `name`, or None if there is none."""
    evidence = load_evidence(run, name)
    if evidence is None:
        return None
    flags = format_flags({"name": None if name == DEFAULT_CORESET_NAME else name, **evidence.explicit_options})
    return Verdict(
        sentence=format_sentence(evidence),
        table=build_table(evidence.results),
        caption=" ".join([format_caption(evidence), *format_details(evidence)]),
        command=format_command("compare", "RUN", *flags),
        results=[result.to_json() for result in evidence.results],
    )
