"""Find the part of an image dataset worth training on."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_coreset.commands.audit import audit as audit
    from hf_coreset.commands.compare import compare as compare
    from hf_coreset.commands.export import export as export
    from hf_coreset.commands.inspect import inspect as inspect
    from hf_coreset.commands.prune import prune as prune
    from hf_coreset.commands.push import push as push
    from hf_coreset.commands.report import report as report
    from hf_coreset.commands.review import review as review
    from hf_coreset.commands.score import score as score
    from hf_coreset.commands.select import select as select
    from hf_coreset.errors import CoresetError as CoresetError
    from hf_coreset.errors import CoresetWarning as CoresetWarning
    from hf_coreset.gradients.norms import gradient_norms as gradient_norms
    from hf_coreset.publishing.scores import apply_scores as apply_scores
    from hf_coreset.reporting.figures import data_map as data_map
    from hf_coreset.runs.dynamics import load_dynamics as load_dynamics
    from hf_coreset.scoring.callback import CoresetCallback as CoresetCallback
    from hf_coreset.selection.notebooks import load_run as load_run
    from hf_coreset.selection.notebooks import write_decisions as write_decisions
    from hf_coreset.selection.user_scores import add_score as add_score

# Each name is imported on first use: torch and transformers take seconds, and `--help` and `select` need neither.
_COMMANDS = ("audit", "compare", "export", "inspect", "prune", "push", "report", "review", "score", "select")
_MODULES = {name: f"commands.{name}" for name in _COMMANDS} | {
    "CoresetCallback": "scoring.callback",
    "CoresetError": "errors",
    "CoresetWarning": "errors",
    "add_score": "selection.user_scores",
    "apply_scores": "publishing.scores",
    "data_map": "reporting.figures",
    "gradient_norms": "gradients.norms",
    "load_dynamics": "runs.dynamics",
    "load_run": "selection.notebooks",
    "write_decisions": "selection.notebooks",
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
