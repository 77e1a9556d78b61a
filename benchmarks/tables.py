"""Print Markdown tables one row at a time, so that a long benchmark shows its partial results."""

import statistics


def print_header(*columns):
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def format_mean(values):
    """Return the mean of `values`, followed by their standard deviation unless all are equal."""
    deviation = f" ± {statistics.stdev(values):.1f}" if len(set(values)) > 1 else ""
    return f"{statistics.fmean(values):.1f}{deviation}"
