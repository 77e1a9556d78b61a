import pytest

from hf_coreset.algorithms.intervals import Interval
from hf_coreset.comparison.formatting import build_table, format_details, format_sentence
from hf_coreset.comparison.records import Evidence, MetricSummary, SubsetResult

SIZE = "1,230 of 3,068 rows (40%)"
SPEEDUP = "Training on the coreset is 2.5 times as fast."


def make_result(subset, accuracy, row_count=1230, steps=4, **fields):
    metrics = {"accuracy": MetricSummary(mean=accuracy / 100, spread=None, values=[accuracy / 100])}
    return SubsetResult(subset=subset, keep=0.4, rows=row_count, steps=steps, seconds=steps, metrics=metrics, **fields)


def make_evidence(loss, random_accuracy, probe=False):
    """Return evidence in which all rows reach 90%. `loss` is all rows minus the coreset, as it is stored."""
    lead = 90 - loss.points - random_accuracy
    over_random = Interval(lead, lead - 5, lead + 5)
    results = [
        make_result("full", 90, row_count=3068, steps=10),
        make_result(
            "auto", 90 - loss.points, loss=loss, over_random=over_random, verdict="no clear difference", payback=6
        ),
        make_result("random", random_accuracy),
    ]
    options = {"model": "owner/net", "probe": probe}
    return Evidence(
        options=options, explicit_options={}, tested_on="", results=results, kept_rows=1230, usable_rows=3068
    )


def test_sentence_names_metric_target_and_baselines():
    assert format_sentence(make_evidence(Interval(-0.6, -2.5, 1.3), 87)) == (
        f"Keep {SIZE}. Accuracy of net: 90.6% against 90.0% on all rows "
        f"(+0.6 percentage points, 95% CI -1.3 to +2.5). A random subset of that size reaches 87.0%. {SPEEDUP}"
    )


@pytest.mark.parametrize(
    "loss, random_accuracy, opening, difference, ending",
    [
        ((0.4, -0.3, 1.1), 87, f"Keep {SIZE}.", "-0.4 percentage points, 95% CI -1.1 to +0.3", f"87.0%. {SPEEDUP}"),
        ((-0.8, -1.5, 0.1), 87, f"Keep {SIZE}.", "+0.8 percentage points, 95% CI -0.1 to +1.5", f"87.0%. {SPEEDUP}"),
        ((0.4, -0.3, 1.1), 89.5, f"Keep {SIZE}.", "-0.4", f"a random subset does as well. {SPEEDUP}"),
        ((0, -15, 15), 90, f"Keep {SIZE}.", "+0.0", f"There are too few test rows to tell for sure. {SPEEDUP}"),
        (
            (3.9, 2.1, 5.7),
            80,
            f"Do not prune to {SIZE}: the decrease exceeds the tolerance of 1 percentage point.",
            "-3.9 percentage points, 95% CI -5.7 to -2.1",
            "reaches 80.0%.",
        ),
        ((3.9, -2, 9.8), 80, f"There are too few test rows to tell whether {SIZE}", "-3.9", "reaches 80.0%."),
    ],
)
def test_sentence_depends_on_tolerance_and_interval(loss, random_accuracy, opening, difference, ending):
    evidence = make_evidence(Interval(*loss), random_accuracy)
    sentence = format_sentence(evidence)
    assert sentence.startswith(opening) and f"({difference}" in sentence and sentence.endswith(ending)
    assert any("pays off" in line for line in format_details(evidence)) == (loss[0] <= 1)


def test_probe_has_no_speedup_or_payback():
    evidence = make_evidence(Interval(-0.6, -2.5, 1.3), 87, probe=True)
    sentence = format_sentence(evidence)
    assert "Accuracy of a linear probe on net" in sentence and sentence.endswith("reaches 87.0%.")
    assert not any("pays off" in line or "per training" in line for line in format_details(evidence))


@pytest.mark.parametrize(
    "random_accuracy, verdict, gains, ending",
    [
        (89.5, "no clear difference", (9.5, 0.5), " So a random subset with soft labels does as well."),
        (88, "no clear difference", (8, 2), " The selection is not clearly better than random."),
        (80, "better than random", (0, 10), ""),
    ],
)
def test_sentence_divides_the_gain_between_soft_labels_and_selection(random_accuracy, verdict, gains, ending):
    results = [
        make_result("full", 90, row_count=3068),
        make_result("auto, soft labels", 90, soft_labels=True, loss=Interval(0, -1, 1), verdict=verdict),
        make_result("random, soft labels", random_accuracy, soft_labels=True),
        make_result("random", 80),
        make_result("full, soft labels", 93, row_count=3068, soft_labels=True),
    ]
    sentence = format_sentence(make_evidence(Interval(0, -1, 1), 0).model_copy(update={"results": results}))
    assert sentence.startswith(f"Keep {SIZE}, with soft labels.") and "90.0% on all rows with hard labels" in sentence
    assert f"all rows reach 93.0% and a random subset of that size {random_accuracy:.1f}%" in sentence
    assert sentence.endswith(f"for {gains[0]:+.1f} percentage points and the selection for {gains[1]:+.1f}.{ending}")


def test_table_and_details_show_subset_minus_baseline():
    evidence = make_evidence(Interval(3.9, 2.1, 5.7), 80)
    differences = [row[-1] for row in build_table(evidence.results)]
    assert differences == ["Accuracy minus full", "", "-3.9 (95% CI -5.7 to -2.1)", "-10.0"]
    against_full, against_random = format_details(evidence)
    assert "against all rows: -3.9 percentage points, 95% CI -5.7 to -2.1." in against_full
    assert "random subset: +6.1 percentage points, 95% CI +1.1 to +11.1" in against_random
