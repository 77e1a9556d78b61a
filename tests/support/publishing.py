"""Helpers for the tests that push to the mock Hub."""

import re

from hf_coreset import audit


def read_card(hub, repo_id):
    return hub.repos[repo_id].files["README.md"].decode()


def run_card_snippet(card):
    """Execute the first Python code block of `card`, and return its variables."""
    variables = {}
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], variables)
    return variables


def run_audit(dataset, quick, **options):
    """Audit `dataset` with the small model of the `quick` fixture."""
    return audit(dataset, feature_model=quick["model"], feature_size=16, **options)
