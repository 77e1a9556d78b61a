"""Read the labels of a `DatasetSource` for assertions."""


def format_labels(source):
    """Return each training row's class names joined by `|`, or None for an unlabelled row."""
    targets = source.targets
    return [targets.format_label(row) if targets.labelled_mask[row] else None for row in range(len(targets))]
