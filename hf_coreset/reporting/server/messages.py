"""Validate the messages that a page sends over its WebSocket."""

from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError

from hf_coreset.algorithms.flags import Action
from hf_coreset.errors import CoresetError
from hf_coreset.runs.decisions import Decisions
from hf_coreset.runs.state import RunState


class Mark(BaseModel):
    """A change to one training row. An omitted field stays as the run has it, so two tabs can change different ones."""

    model_config = ConfigDict(extra="forbid", strict=True)

    row: NonNegativeInt
    action: Literal["keep", "drop"] | None = None  # None removes the decision.
    label: int = -1  # A class index. -1 restores the source's label.


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    id: int  # The reply repeats it.
    marks: list[Mark] = []
    export: bool = False  # Whether to write the deferred exports now.


def parse_message(text: str) -> Message:
    try:
        return Message.model_validate_json(text)
    except ValidationError as error:
        details = error.errors()[0]
        raise CoresetError(f"Invalid message at {'.'.join(map(str, details['loc']))!r}: {details['msg']}.") from None


def build_decisions(marks: Iterable[Mark], run: RunState) -> Decisions:
    """Return `marks` as decisions, where later ones win. Raise `CoresetError` if one does not apply to `run`."""
    decisions = Decisions()
    class_count = 0 if run.classes.is_multi_label else len(run.classes.names)
    for mark in marks:
        if mark.row >= len(run.table):
            raise CoresetError(f"Expected a row from 0 to {len(run.table) - 1}, found {mark.row}.")
        if not -1 <= mark.label < class_count:
            raise CoresetError(f"Row {mark.row} cannot be relabelled to the class index {mark.label}.")
        if (mark.action == "keep" or mark.label >= 0) and not run.table.usable_mask[mark.row]:
            raise CoresetError(f"Row {mark.row} has no scores, so it cannot be kept or relabelled.")
        if "action" in mark.model_fields_set:
            decisions.actions[mark.row] = Action[(mark.action or "none").upper()]
        if "label" in mark.model_fields_set:
            decisions.labels[mark.row] = mark.label
    return decisions
