"""Recognize the defaults of earlier releases, so that repeating a command still finds the run that it wrote."""

from hf_coreset.algorithms.schedule import PAPER_SCORE_EPOCH
from hf_coreset.runs.manifest import Manifest


def list_former_defaults(manifest: Manifest) -> list[str]:
    """Return the options whose values were defaults when the run was scored. `manifest.defaults` may omit them."""
    epochs = manifest.options.epochs
    if manifest.score_epochs or epochs is None:
        return []
    return ["score_epoch"] if manifest.options.score_epoch == min(PAPER_SCORE_EPOCH, max(1, epochs // 2)) else []
