"""Choose the directory of a new run, or find the run to continue, and write its first files."""

import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from hf_coreset.data.provenance import Provenance
from hf_coreset.data.source import DatasetSource
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_command, format_flag, format_list
from hf_coreset.options import FeatureOptions, HoldoutOptions, RunOptions
from hf_coreset.runs.layout import MANIFEST_FILE, RESERVED_PATTERNS, SOURCE_DIRECTORY
from hf_coreset.runs.manifest import Manifest
from hf_coreset.runs.migrations.former_defaults import list_former_defaults
from hf_coreset.runs.saved_source import has_saved_source, save_source
from hf_coreset.runs.source_metadata import find_difference
from hf_coreset.runs.store import RunStore


def choose_run_directory(
    requested: Manifest, source: DatasetSource, extended_directory: Path | None = None
) -> tuple[Path, Manifest | None]:
    """Return an unused directory and None, or the directory and manifest of a run with the same data and options.

    Failing a run with the same `runs`, the one with the most trainings that does not exceed it is continued, unless
    it is in `extended_directory`, which `--extend` leaves unchanged.
    """
    output_directory = requested.options.output_dir
    candidates = [Path(output_directory).expanduser()] if output_directory else _generate_directories(source.provenance)
    matches: list[tuple[Path, Manifest]] = []
    for directory in candidates:
        check_outside_dataset(directory, source.provenance)
        try:
            if not (directory / MANIFEST_FILE).exists():
                check_directory_unused(directory)
                break
            stored = _load_matching_manifest(RunStore(directory), requested, source)
            if not _changes_training_count(stored, requested):
                return directory, stored
            if extended_directory is None or directory.resolve() != extended_directory.resolve():
                matches.append((directory, stored))
        except CoresetError:
            if output_directory:
                raise
    return max(matches, key=lambda match: len(match[1].timings.runs)) if matches else (directory, None)


def check_output_directory(directory: Path, provenance: Provenance) -> None:
    """Run the checks of `choose_run_directory` that do not read the data."""
    check_outside_dataset(directory, provenance)
    if not (directory / MANIFEST_FILE).exists():
        check_directory_unused(directory)


def check_outside_dataset(directory: Path, provenance: Provenance) -> None:
    if provenance.kind in ("folder", "images") and directory.resolve().is_relative_to(str(provenance.location)):
        raise CoresetError(f"The directory {directory} would become part of the dataset. Choose one outside it.")


def check_directory_unused(directory: Path) -> None:
    """A run may share `directory` with other files, such as a Trainer's, but not with any that it would replace."""
    if directory.is_file():
        raise CoresetError(f"Expected a directory for the run, but {directory} is a file. Pass another --output-dir.")
    names = [path.name for pattern in RESERVED_PATTERNS for path in directory.glob(pattern)]
    if names:
        raise CoresetError(
            f"{directory} has files that a run would replace ({format_list(names, 3)}). Pass another --output-dir."
        )


def initialize_run(store: RunStore, requested: Manifest, source: DatasetSource) -> Manifest:
    """Write the manifest and the row indexes. A continued run keeps its results, and gets the dataset's location."""

    def write_files() -> Manifest:
        is_continued = (store.directory / MANIFEST_FILE).exists()
        manifest = _merge_manifests(store.load_manifest(), requested) if is_continued else requested
        store.save_manifest(manifest)
        if source.provenance.kind == "memory" and not has_saved_source(store.directory / SOURCE_DIRECTORY):
            save_source(store.directory / SOURCE_DIRECTORY, source.to_datasets())
        for split, index in source.indexes.items():
            store.artifacts.save_index(split, index)
        return manifest

    return store.run_transaction(write_files)


def _merge_manifests(stored: Manifest, requested: Manifest) -> Manifest:
    """Take the requested options that do not affect the result, or all of them if training follows an audit."""
    # A stored group column is never unset, because comparisons would then leak between groups.
    holdout_values = stored.options.get_values(HoldoutOptions)
    kept_options = {name: value for name, value in holdout_values.items() if getattr(requested.options, name) is None}
    if requested.model and not stored.model:
        stored = stored.replace_fields(defaults=requested.defaults, model=requested.model, is_finished=False)
        stored = stored.replace_fields(score_epochs=requested.score_epochs)
    else:
        kept_options |= stored.options.get_result_values(RunOptions)
    if _changes_training_count(stored, requested) and "runs" in kept_options:
        del kept_options["runs"]
        stored = stored.replace_fields(is_finished=False)  # Its table has the scores of another number of trainings.
    if stored.is_audited and stored.timings.runs and not stored.is_finished and not requested.options.audit:
        # The audit depends on the scores, so it is repeated and not dropped.
        kept_options |= {"audit": True, "duplicates": stored.options.duplicates}
    return stored.replace_fields(source=requested.source, options=requested.options.model_copy(update=kept_options))


def _changes_training_count(stored: Manifest, requested: Manifest) -> bool:
    return bool(stored.model and requested.model) and stored.options.runs != requested.options.runs


def _generate_directories(provenance: Provenance) -> Iterator[Path]:
    name = re.sub(r"[^\w.-]+", "-", provenance.name.rpartition("/")[2]).strip(".") or "dataset"
    return (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))


def _load_matching_manifest(store: RunStore, requested: Manifest, source: DatasetSource) -> Manifest:
    stored = store.load_manifest()
    difference = find_difference(stored.source, source) or _find_changed_hub_split(store, stored, source)
    if difference:
        command = format_command("prune", source.provenance.location or "DATASET", "--extend", store.directory)
        raise CoresetError(
            f"{store.directory} holds another run (the data differs: {difference}). Pass another --output-dir, or "
            f"carry its work over with `{command}`."
        )
    changes = _describe_changed_options(stored, requested)
    if changes:
        raise CoresetError(
            f"{store.directory} holds another run ({format_list(changes, 3)}). "
            "Pass another --output-dir, or the same options."
        )
    training_count = len(stored.timings.runs)
    if requested.model and requested.options.runs < training_count:
        raise CoresetError(
            f"{store.directory} holds another run (--runs was {stored.options.runs}, now {requested.options.runs}), "
            f"whose finished trainings are never discarded. Pass --runs {training_count} or more, or another "
            "--output-dir."
        )
    return stored


def _find_changed_hub_split(store: RunStore, stored: Manifest, source: DatasetSource) -> str | None:
    """The manifest has no digests of a Hub dataset's other splits, so compare their indexes between commits."""
    if stored.source.origin.kind != "hub" or stored.source.origin.revision == source.provenance.revision:
        return None
    for name in source.splits:
        stored_index = store.artifacts.load_index(name)
        if stored_index and stored_index.content_digest != source.load_index(name).content_digest:
            return f"its split {name!r} has changed"
    return None


def _describe_changed_options(stored: Manifest, requested: Manifest) -> list[str]:
    old_values = stored.options.get_result_values(RunOptions)
    new_values = requested.options.get_result_values(RunOptions)
    for values, manifest in ((old_values, stored), (new_values, requested)):
        values["score_epoch"] = ", ".join(map(str, manifest.get_score_epochs())) or None
    names = list(new_values)
    if requested.model is None or stored.model is None:  # An audit and a training of the same rows can share a run.
        names = ["max_rows", "column_prefix", *FeatureOptions.model_fields]
        names += ["seed"] if new_values["max_rows"] else []
    # The stored value holds for an option that was resolved automatically both times, and for an unnamed backbone.
    ignored_names = {*stored.defaults, *list_former_defaults(stored)} & set(requested.defaults)
    if not (stored.model and stored.model.own_trainer):  # A run can get further trainings, unless they were a user's.
        ignored_names.add("runs")
    ignored_names |= {name for name in FeatureOptions.model_fields if new_values[name] is None or not stored.backbone}
    if stored.backbone:
        old_values |= {"feature_model": stored.backbone.name, "feature_size": stored.backbone.size}
    changes = [
        f"{format_flag(name)} was {old_values[name]}, now {new_values[name]}"
        for name in names
        if name not in ignored_names and old_values[name] != new_values[name]
    ]
    if stored.model and requested.model and stored.model.revision not in (None, requested.model.revision):
        return changes or ["the model's weights differ"]
    return changes
