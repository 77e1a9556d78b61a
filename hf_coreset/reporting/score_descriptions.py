"""List the scores that the page offers, with an explanation of each."""

import numpy as np

from hf_coreset.algorithms.scores import PRIORITY, SCORES
from hf_coreset.runs.state import RunState

OTHER_DESCRIPTIONS = {
    PRIORITY: "The row's rank within its class for the auto strategy. Rows near 1 are kept first; flagged rows have 0.",
    "label_quality": "How well the image fits its label, from 0 to 1. Low values mark likely label errors.",
}


def collect_scores(run: RunState) -> dict[str, np.ndarray]:
    """Return the run's scores, the label quality and the user's scores, if they have any finite value."""
    columns = run.table.scores | {"label_quality": run.table.label_quality} | run.table.user_scores
    return {name: values for name, values in columns.items() if np.isfinite(values).any()}


def describe_score(run: RunState, name: str) -> str:
    if name not in SCORES:
        return OTHER_DESCRIPTIONS.get(name, "A score that was stored with add_score.")
    description = f"{SCORES[name].description}. {'Low' if SCORES[name].low_is_hard else 'High'} values mark hard rows."
    if (reliability := run.manifest.reliability.get(name)) is not None:
        description += f" Reliability {reliability:.2f}: its estimated rank correlation with another seed's."
    return description
