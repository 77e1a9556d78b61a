"""The names of the files in a run directory. docs/run-format.md describes their contents."""

MANIFEST_FILE = "run.json"
SCORES_FILE = "scores.parquet"
COMPARISON_FILE = "compare.json"
CHECKPOINTS_DIRECTORY = "checkpoints"
DYNAMICS_DIRECTORY = "dynamics"
HOLDOUT_DIRECTORY = "holdout"
INTERNAL_DIRECTORY = "internal"
SOURCE_DIRECTORY = "source"
DEFAULT_CORESET_NAME = "default"
# These are overwritten without consulting the artifact registry, so a new run's directory must not have them.
RESERVED_PATTERNS = (
    *(MANIFEST_FILE, SCORES_FILE, COMPARISON_FILE, "coreset", "coreset-*"),
    *(CHECKPOINTS_DIRECTORY, DYNAMICS_DIRECTORY, HOLDOUT_DIRECTORY, INTERNAL_DIRECTORY, SOURCE_DIRECTORY),
)


def add_coreset_suffix(base_name: str, coreset_name: str | None, separator: str = "-") -> str:
    """Return `base_name` for the default coreset, and for example `report-small` for the coreset `small`."""
    return base_name if coreset_name in (None, DEFAULT_CORESET_NAME) else f"{base_name}{separator}{coreset_name}"
