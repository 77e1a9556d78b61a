"""Format a comparison as text. Every difference is subset minus baseline, so a positive value favors the subset."""

from pathlib import PurePath
from typing import Any

from hf_coreset.algorithms.intervals import Interval
from hf_coreset.algorithms.scores import SCORES
from hf_coreset.comparison.records import (
    BETTER_THAN_RANDOM,
    FULL_SUBSET,
    RANDOM_SUBSET,
    SAME_STEPS_SUBSET,
    SOFT_LABELS_SUFFIX,
    Evidence,
    SubsetResult,
    is_converged_probe,
)
from hf_coreset.formatting import format_count, format_duration, format_list, format_size, format_table

METRIC_LABELS = {
    "accuracy": "Accuracy",
    "mean_average_precision": "mAP",
    "plain_accuracy": "Plain accuracy",
    "plain_mean_average_precision": "Plain mAP",
    "macro_f1": "Macro F1",
    "worst_class_recall": "Worst-class recall",
    "ood_aupr": "OOD AUPR",
}
INCONCLUSIVE_POINTS = 2  # An interval that extends this far beyond the tolerance is inconclusive.
MIN_REPORTED_SPEEDUP = 1.05


def format_report(results: list[SubsetResult], best: Evidence) -> str:
    """Return the table of `results`, its caption, and the details of the coreset that the verdict describes."""
    coresets = [result for result in results if result.choice]
    caption = [format_caption(best)]
    if easy_columns := [*dict.fromkeys(filter(None, (find_easy_column(result.choice) for result in coresets)))]:
        caption.append(
            f"High values of {format_list(easy_columns)} mark easy rows, and top keeps those. "
            "--strategy window ranks by hardness."
        )
    details = format_details(best)
    if len(coresets) > 1:
        details.append(f"It was chosen from {len(coresets)} coresets on these rows, so its figures are optimistic.")
    return "\n".join([format_table(build_table(results)), " ".join(caption), "", *details])


def find_easy_column(choice: dict[str, Any] | None) -> str | None:
    """Return the `by` of the selection options `choice` if its strategy keeps the easiest rows by that score."""
    column = choice["by"] if choice and choice["strategy"] == "top" else None
    return column if column in SCORES and SCORES[column].low_is_hard else None


def format_sentence(evidence: Evidence) -> str:
    """Return the recommendation for the coreset, followed by the measurements that support it."""
    loss = evidence.coreset.loss
    fraction = format_percent(evidence.kept_rows / evidence.usable_rows)
    size = f"{evidence.kept_rows:,} of {evidence.usable_rows:,} rows ({fraction})"
    tolerance = f"the tolerance of {format_tolerance(evidence.tolerance)}"
    has_all_rows = evidence.coreset.rows == evidence.full.rows
    if evidence.is_search_failed:
        advice = f"Do not prune: no fraction was shown to be within {tolerance}, so keep the clean rows, {size}."
    elif has_all_rows:
        advice = f"Keep {size}: that is all the data."
    elif loss is None:  # Format version 1 stored no per-row outcomes, so it has no intervals.
        advice = f"The coreset has {size}."
    elif evidence.is_within_tolerance:
        advice = f"Keep {size}{', with soft labels' if evidence.coreset.soft_labels else ''}."
        return f"{advice} {_format_measurements(evidence)}{_format_qualifications(evidence, loss)}"
    elif loss.low > 0:
        advice = f"Do not prune to {size}: the decrease exceeds {tolerance}."
    else:
        advice = f"There are too few {loss.limited_by} to tell whether {size} are enough."
    return advice if has_all_rows and not evidence.coreset.soft_labels else f"{advice} {_format_measurements(evidence)}"


def format_details(evidence: Evidence) -> list[str]:
    """Return one line for the coreset against each baseline, and one for the payback of scoring."""
    full = evidence.full
    coreset = evidence.coreset
    savings = []
    if _has_fewer_steps(evidence) and coreset.seconds < full.seconds:
        savings.append(f"{format_seconds(full.seconds - coreset.seconds)} per training")
    if coreset.bytes_saved:
        savings.append(f"{format_size(coreset.bytes_saved)} of images")
    name = coreset.subset.removesuffix(SOFT_LABELS_SUFFIX)
    subject = f"{get_metric_label(full.metrics)} of {name} at {format_percent(coreset.keep)}"
    soft, hard = (" with soft labels", " with hard labels") if coreset.soft_labels else ("", "")
    difference = format_difference(coreset.percentage - full.percentage, coreset.loss and -coreset.loss)
    saving = f" It saves {' and '.join(savings)}." if savings else ""
    lines = [f"{subject}{soft} against all rows{hard}: {difference}.{saving}"]
    if random := evidence.find_baseline(RANDOM_SUBSET):
        difference = format_difference(coreset.percentage - random.percentage, coreset.over_random)
        lines.append(f"Against a random subset{soft}: {difference}; {coreset.verdict}.")
    if same_steps := evidence.find_baseline(SAME_STEPS_SUBSET):
        difference = format_difference(coreset.percentage - same_steps.percentage, coreset.over_same_steps)
        lines.append(f"Against all rows{soft} for the same steps: {difference}.")
    if gain := coreset.soft_label_gain:
        lines.append(f"Soft against hard labels on the random subset: {format_difference(gain.points, gain)}.")
    if coreset.payback and _has_fewer_steps(evidence) and evidence.is_within_tolerance:
        lines.append(f"Scoring pays off after {format_count(coreset.payback, 'training')}.")
    return lines


def build_table(results: list[SubsetResult]) -> list[list[str]]:
    """Return a header and one row of text for each of `results`, the first of which is that of all rows."""
    full = results[0]
    labels = [METRIC_LABELS[name] for name in full.metrics]
    table = [["Trained on", "Keep", "Steps", "Time", *labels, f"{get_metric_label(full.metrics)} minus full"]]
    has_many_coresets = sum(result.over_random is not None for result in results) > 1
    table[0] += ["Minus random"] if has_many_coresets else []
    for result in results:
        row = [result.subset, format_percent(result.keep), f"{result.steps:,}", format_seconds(result.seconds)]
        for metric in result.metrics.values():
            row.append(f"{100 * metric.mean:.1f}" + ("" if metric.spread is None else f" ± {100 * metric.spread:.1f}"))
        difference = "" if result is full else f"{result.percentage - full.percentage:+z.1f}"
        row.append(difference + (f" ({format_interval(-result.loss)})" if result.loss else ""))
        if has_many_coresets:
            lead = result.over_random
            row.append(f"{lead.points:+z.1f} ({format_interval(lead)})" if lead else "")
        table.append(row)
    return table


def format_caption(evidence: Evidence) -> str:
    options = evidence.options
    seed_count = options["seeds"]
    statistic = f"mean ± standard deviation of {seed_count} seeds" if seed_count > 1 else "one seed"
    units = f"Metrics are in percent ({statistic}), differences in percentage points."
    sentences = [f"Target: {format_setup(options)}, tested on {evidence.tested_on}.", units]
    if evidence.coreset.loss:
        sources = "test rows and seeds" if seed_count > 1 else "test rows only: pass --seeds 2 or more"
        sentences.append(f"Confidence intervals (CI) cover the variance between {sources}.")
    return " ".join([*sentences, *evidence.notes])


def format_setup(options: dict[str, Any]) -> str:
    budget = "trained to convergence" if is_converged_probe(options) else f"equal {options['budget']}"
    return f"{format_target(options)} at {options['image_size']} px, {budget}"


def format_target(options: dict[str, Any]) -> str:
    return ("a linear probe on " if options.get("probe") else "") + PurePath(options["model"]).name


def get_metric_label(metrics: dict[str, Any]) -> str:
    """Return the label of the primary metric, which is the first of `metrics`."""
    return METRIC_LABELS[next(iter(metrics))]


def format_difference(points: float, interval: Interval | None) -> str:
    """Return for example "+0.6 percentage points, 95% CI -1.3 to +2.5"."""
    return f"{points:+z.1f} percentage points" + (f", {format_interval(interval)}" if interval else "")


def format_interval(interval: Interval) -> str:
    return f"95% CI {interval.low:+z.1f} to {interval.high:+z.1f}"


def format_tolerance(points: float) -> str:
    return f"{points:g} percentage point{'' if points == 1 else 's'}"


def format_percent(fraction: float) -> str:
    """Return an integer percentage, with decimals only below 10% or where rounding would give 100%."""
    return f"{100 * fraction:.0f}%" if 0.095 <= fraction < 0.995 else f"{100 * fraction:.3g}%"


def format_seconds(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 10 else format_duration(seconds)


def _format_measurements(evidence: Evidence) -> str:
    coreset = evidence.coreset
    random = evidence.find_baseline(RANDOM_SUBSET)
    difference = format_difference(coreset.percentage - evidence.full.percentage, coreset.loss and -coreset.loss)
    subject = f"{get_metric_label(evidence.full.metrics)} of {format_target(evidence.options)}"
    values = f"{coreset.percentage:.1f}% against {evidence.full.percentage:.1f}% on all rows"
    if coreset.soft_labels:
        return f"{subject}: {values} with hard labels ({difference}). {_format_attribution(evidence)}"
    baseline = f" A random subset of that size reaches {random.percentage:.1f}%." if random else ""
    return f"{subject}: {values} ({difference}).{baseline}"


def _format_attribution(evidence: Evidence) -> str:
    """Return the baselines of a coreset with soft labels, and how much the labels and the selection each contribute."""
    coreset = evidence.coreset
    full = evidence.find_baseline(FULL_SUBSET)
    random = evidence.find_baseline(RANDOM_SUBSET)
    hard_random = evidence.find_result(RANDOM_SUBSET)
    assert full and random and hard_random, "A comparison with soft labels has these baselines."
    return (
        f"With the same soft labels, all rows reach {full.percentage:.1f}% and a random subset of that size "
        f"{random.percentage:.1f}%. Against the {hard_random.percentage:.1f}% of that subset with hard labels, the "
        f"soft labels account for {random.percentage - hard_random.percentage:+z.1f} percentage points and the "
        f"selection for {coreset.percentage - random.percentage:+z.1f}."
    )


def _has_fewer_steps(evidence: Evidence) -> bool:
    """Return False for a probe: its fit takes seconds, which say nothing about the cost of training a network."""
    return evidence.coreset.steps < evidence.full.steps and not evidence.options.get("probe")


def _format_qualifications(evidence: Evidence, loss: Interval) -> str:
    """Return the caveat and the speedup of a coreset within the tolerance, each after a space, if there are any."""
    random = evidence.find_baseline(RANDOM_SUBSET)
    is_random_acceptable = random and evidence.full.percentage - random.percentage <= evidence.tolerance
    text = ""
    if loss.high > evidence.tolerance + INCONCLUSIVE_POINTS:
        text = f" There are too few {loss.limited_by} to tell for sure."
    elif is_random_acceptable and evidence.coreset.verdict != BETTER_THAN_RANDOM:
        text = f" So a random subset{' with soft labels' if evidence.coreset.soft_labels else ''} does as well."
    elif evidence.coreset.soft_labels and evidence.coreset.verdict != BETTER_THAN_RANDOM:
        text = " The selection is not clearly better than random."
    speedup = evidence.full.seconds / evidence.coreset.seconds
    if _has_fewer_steps(evidence) and speedup >= MIN_REPORTED_SPEEDUP:
        text += f" Training on the coreset is {speedup:.1f} times as fast."
    return text
