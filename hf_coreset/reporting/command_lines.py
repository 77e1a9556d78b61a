"""Build the commands that the report and the dataset card show, from a run's stored options."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_coreset.formatting import format_command, format_flags
from hf_coreset.options import AuditOptions, MachineOptions, PruneOptions, RunOptions
from hf_coreset.runs.exports import has_export
from hf_coreset.runs.layout import DEFAULT_CORESET_NAME
from hf_coreset.runs.state import RunState
from hf_coreset.selection.run_scores import RunScores

ALWAYS_SHOWN_OPTIONS = ("model", "epochs", "keep", "seed")
# Another machine, or a later invocation, may resolve the defaults of these options differently.
UNSTABLE_DEFAULT_OPTIONS = ("revision", "audit", "bf16", "feature_model", "feature_size")
MACHINE_SPECIFIC_OPTIONS = {"output_dir", "stream", *MachineOptions.model_fields}


def build_reproduction_command(run: RunState, name: str | None) -> str | None:
    """Return the command lines that reproduce the coreset `name` on another machine, without local paths.

    Return None if there are none: if the user's Trainer produced the scores, or the coreset extends a previous one.
    """
    model = run.manifest.model
    if (model and model.own_trainer) or RunScores(run, name).get_previous_coreset_mask() is not None:
        return None
    run_options = _get_portable_options(run)
    scoring_arguments = ["score" if model else "audit", run.provenance.name]
    coreset = run.manifest.coresets.get(name or DEFAULT_CORESET_NAME)
    if coreset is None:
        return _format_posix_command(scoring_arguments, run_options)
    selection_options = coreset.selection_options.model_dump(mode="json")
    if coreset.keep_rows:
        del selection_options["keep"]
    if model and coreset.seed == run_options["seed"]:
        return _format_posix_command(["prune", run.provenance.name], selection_options | run_options)
    scoring_command = _format_posix_command([*scoring_arguments, "--output-dir", "run"], run_options)
    return f"{scoring_command}\n{_format_posix_command(['select', 'run'], selection_options)}"


def build_next_commands(run: RunState, name: str | None, *, is_shared: bool) -> dict[str, str]:
    """Return the commands that the page suggests for the coreset `name`. If `is_shared`, paths are placeholders."""
    source = "DATASET" if is_shared and run.dataset.moved_to else run.dataset.moved_to
    run_arguments = ["RUN" if is_shared else run.directory, *format_flags({"source": source})]
    coreset_arguments = [*run_arguments, *format_flags({"name": None if name == DEFAULT_CORESET_NAME else name})]
    if run.get_coreset_mask(name) is None:
        select_flags = ["--keep", "clean"] if run.manifest.is_audited else []
    else:  # With only `--decisions`, `select` reuses the coreset's stored options.
        select_flags = [] if has_export(run, name) else ["--no-export"]
    return {
        "audit": format_command("audit", *run_arguments),
        "search": format_command("select", *run_arguments, "--keep", "auto"),
        "select": format_command("select", *coreset_arguments, *select_flags),
        "compare": format_command("compare", *coreset_arguments),
        "report": format_command("report", *coreset_arguments),
        "review": format_command("review", *coreset_arguments),
    }


def redact_model_name(name: str) -> str:
    """Return a Hub model `name` unchanged, and only the last component of a local path."""
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not Path(name).exists()
    return name if is_hub_name else Path(name).name


def redact_directories(text: str, run: RunState) -> str:
    """Return `text` without the local directories of the run's dataset and label files."""
    paths = [Path(path).expanduser() for path in run.manifest.options.labels or ()]
    if run.provenance.kind != "hub" and run.provenance.location:
        paths.append(Path(run.provenance.location))
    directories = {parent for path in paths for parent in (path.parent, path.resolve().parent) if parent.name}
    for directory in sorted(map(str, directories), key=len, reverse=True):
        text = text.replace(directory + os.sep, "")
    return text


def _get_portable_options(run: RunState) -> dict[str, Any]:
    """Return the options of `run`, except machine-specific ones and defaults that resolve identically everywhere."""
    manifest = run.manifest
    options = manifest.options.get_values(RunOptions)
    options["revision"] = run.provenance.revision if run.provenance.kind == "hub" else None
    options["audit"] = manifest.is_audited
    if manifest.backbone:
        options |= {"feature_model": manifest.backbone.name, "feature_size": manifest.backbone.size}
    for name in ("model", "feature_model"):
        options[name] = options[name] and redact_model_name(options[name])
    for name in ("labels", "ignore"):
        options[name] = options[name] and [_redact_path(path, run.provenance.location) for path in options[name]]
    if options["probe"] and options["feature_model"]:  # A linear probe uses only `feature_model`.
        del options["model"]
    stable_defaults = set(manifest.defaults) - {*ALWAYS_SHOWN_OPTIONS, *UNSTABLE_DEFAULT_OPTIONS}
    names = set(options if manifest.model else AuditOptions.model_fields) - stable_defaults - MACHINE_SPECIFIC_OPTIONS
    return {name: value for name, value in options.items() if name in names}


def _redact_path(text: str, dataset_directory: str | None) -> str:
    """Return the path `text` relative to `dataset_directory`, or only its last component if it points elsewhere."""
    path = Path(text)
    if dataset_directory and path.is_relative_to(dataset_directory):
        return path.relative_to(dataset_directory).as_posix()
    return path.name if path.is_absolute() or text.startswith(("~", "..")) else text


def _format_posix_command(arguments: list[str], options: Mapping[str, Any]) -> str:
    """Return a command with the non-default `options`. It uses POSIX quoting everywhere, because it is published."""
    defaults = PruneOptions().model_dump(mode="json")
    shown = {name: value for name, value in options.items() if value != defaults[name] or name in ALWAYS_SHOWN_OPTIONS}
    return shlex.join(["hf-coreset", *arguments, *format_flags(shown)])
