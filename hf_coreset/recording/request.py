"""The validated arguments of `CoresetCallback`."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RecordingRequest:
    scores: tuple[str, ...]
    window: int | None
    score_epochs: tuple[int, ...]  # Empty for the default.
    clean_view: bool
    keep_features: bool
    clean_dataset: Any
    clean_collator: Any
    is_strict: bool  # The user passed `scores` or an argument that needs a clean view, so no score may be omitted.
