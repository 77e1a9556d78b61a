"""The methods that the selection benchmarks compare: the package's strategies, ablations of `auto`, and herding."""

from functools import cached_property

import numpy as np

from hf_coreset.algorithms.features import NormalizedFeatures
from hf_coreset.algorithms.flags import DROPPED_FIRST
from hf_coreset.algorithms.gradient_matching import compute_priorities
from hf_coreset.algorithms.scores import PRIORITY
from hf_coreset.options import SelectionOptions
from hf_coreset.runs.dynamics import load_finished_dynamics
from hf_coreset.selection.run_scores import RunScores
from hf_coreset.selection.selector import select_coreset

DEFAULT_METHODS = ("random", "auto")
ABLATIONS = ("no-scores", "no-margin", "no-features")
PUBLISHED_METHODS = ("top", "top-el2n", "top-grand", "ccs", "beta")  # STRATEGY, or STRATEGY-BY.
OPTIONAL_METHODS = ("window", "herding", *ABLATIONS, *PUBLISHED_METHODS)


class FeaturelessScores(RunScores):
    """A run's scores without the priority and the audit's flags, as after `--no-audit`."""

    def __init__(self, run):
        super().__init__(run)
        del self.columns[PRIORITY]

    def get_flags(self):
        return None


def select_row_indices(scores, **options):
    return np.flatnonzero(select_coreset(scores, SelectionOptions(**options)).mask)


class SubsetSelector:
    """Selects row indices of `run`, without storing a coreset."""

    def __init__(self, run):
        self.run = run
        self.clean_indices = np.flatnonzero(run.table.usable_mask & ~np.isin(run.table.flags, DROPPED_FIRST))
        self.strata = run.table.targets.strata[self.clean_indices]

    def select_rows(self, method, keep, seed):
        """Return the fraction `keep` of the rows. As in `compare`, only the method `random` depends on `seed`."""
        match method:
            case "herding":
                return self.select_by_priority(self.herding_priorities, keep)
            case "no-scores":
                return self.select_by_priority(self.priorities_without_scores, keep)
            case "no-margin":
                return self.select_by_priority(self.priorities_without_margin, keep)
            case "no-features":
                return select_row_indices(FeaturelessScores(self.run), keep=keep)
        strategy, _, column = method.partition("-")
        seed = seed if method == "random" else 0
        return select_row_indices(RunScores(self.run), keep=keep, seed=seed, strategy=strategy, by=column or None)

    def select_by_priority(self, priorities, keep):
        """Select with the flags and class budgets of `auto`, but order the rows of each class by `priorities`."""
        scores = RunScores(self.run)
        scores.columns[PRIORITY] = priorities
        return select_row_indices(scores, keep=keep)

    def recompute_priorities(self, score_names=("du", "confidence", "aum")):
        """Return the priorities of `auto` from the features and the scores `score_names` only."""
        run = self.run
        scores = {name: run.table.scores[name] for name in score_names}
        dynamics = load_finished_dynamics(run.directory, run.manifest) if score_names else []
        priorities = compute_priorities(
            self.features, self.strata, scores, run.manifest.reliability, dynamics, self.clean_indices, len(run.table)
        )
        return np.nan_to_num(priorities)

    @cached_property
    def priorities_without_scores(self):
        return self.recompute_priorities(())

    @cached_property
    def priorities_without_margin(self):
        return self.recompute_priorities(("du", "confidence"))

    @cached_property
    def features(self):
        features = self.run.dataset.load_features(self.run.split).open_array("features")
        return NormalizedFeatures(features, self.clean_indices)

    @cached_property
    def herding_priorities(self):
        """Herding (Welling, 2009) per class: the next row brings the subset's mean closest to the class mean."""
        priorities = np.zeros(len(self.run.table))
        for stratum in np.unique(self.strata):
            members = np.flatnonzero(self.strata == stratum)
            centered = self.features[members] - self.features[members].mean(axis=0)
            gram_matrix = centered @ centered.T
            # For each row, the squared norm of the selected rows' sum with that row added, up to a constant.
            squared_norms = gram_matrix.diagonal().copy()
            for priority in range(len(members), 0, -1):
                best_index = squared_norms.argmin()
                priorities[self.clean_indices[members[best_index]]] = priority
                squared_norms += 2 * gram_matrix[best_index]
                squared_norms[best_index] = np.inf
        return priorities
