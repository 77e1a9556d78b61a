"""Summarize a run for the report and the dataset card, and render their templates."""

import html
import json
import re
from typing import Any

import jinja2
import numpy as np

from hf_coreset.algorithms.flags import Action
from hf_coreset.algorithms.outliers import MIN_OUTLIER_ROW_COUNT
from hf_coreset.comparison.verdicts import load_verdict
from hf_coreset.reporting.command_lines import build_reproduction_command, redact_model_name
from hf_coreset.runs.layout import DEFAULT_CORESET_NAME
from hf_coreset.runs.state import RunState

TRAINING_OPTIONS = ("epochs", "image_size", "window", "score_epoch", "probe")


def summarize_run(run: RunState, name: str | None) -> dict[str, Any]:
    """Return a JSON-serializable summary of `run` and its coreset `name`.

    `push` publishes and stores it, so it must contain no local path, and its keys must not change.
    """
    manifest = run.manifest
    mask = run.get_coreset_mask(name)
    coreset = manifest.coresets.get(name or DEFAULT_CORESET_NAME)
    verdict = load_verdict(run, name)
    counts_before = run.table.original_targets.count_rows_per_class().tolist()
    counts_after = run.table.targets.count_rows_per_class(run.table.usable_mask if mask is None else mask).tolist()
    score_epochs = {"score_epochs": list(manifest.get_score_epochs())}
    return {
        "source": run.provenance.name,
        "on_hub": run.provenance.hub_name is not None,
        "config": run.provenance.config,
        "revision": run.provenance.revision,
        "split": run.split,
        "rows": len(run.table),
        "usable": int(run.table.usable_mask.sum()),
        "choice": coreset.model_dump(mode="json") if coreset else None,
        "model": redact_model_name(manifest.model.name) if manifest.model else None,
        "own_trainer": bool(manifest.model and manifest.model.own_trainer),
        "backbone": redact_model_name(manifest.backbone.name) if manifest.backbone else None,
        "training": {key: getattr(manifest.options, key) for key in TRAINING_OPTIONS} | score_epochs,
        "seeds": list(range(manifest.options.seed, manifest.options.seed + manifest.options.runs)),
        "classes": list(map(list, zip(run.classes.names, counts_before, counts_after, strict=True))),
        "findings": run.table.count_findings(before_decisions=True) if manifest.is_audited else None,
        "audit": _describe_audit_scope(run) if manifest.is_audited else None,
        "relabelled": int(run.table.relabelled_mask.sum()),
        "decided": int(np.count_nonzero(run.table.actions != Action.NONE)),
        "command": build_reproduction_command(run, name),
        "sentence": verdict.sentence if verdict else None,
        "comparison": verdict and {"table": verdict.table, "caption": verdict.caption, "command": verdict.command},
    }


def _describe_audit_scope(run: RunState) -> dict[str, Any]:
    """Return the number of audited rows, and for each check that could not run, the reason."""
    sampled_rows = run.get_sampled_row_indices()
    row_count = len(run.table if sampled_rows is None else sampled_rows)
    skipped_checks = {}
    if not run.manifest.evaluation_splits:
        skipped_checks["leak"] = "without an evaluation split"
    if not run.table.original_targets.labelled_mask.any():
        skipped_checks |= dict.fromkeys(["conflict", "wrong_label"], "without labels")
    elif not run.classes.is_multi_label and np.isnan(run.table.label_quality).all():
        skipped_checks["wrong_label"] = "with fewer than two classes"
    if row_count < MIN_OUTLIER_ROW_COUNT:
        skipped_checks["outlier"] = f"with fewer than {MIN_OUTLIER_ROW_COUNT} rows"
    return {"row_count": row_count, "skipped_checks": skipped_checks}


def render_template(template: str, **values: Any) -> str:
    """Render the file `template` from `hf_coreset/templates` with the variables `values`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hf_coreset"),
        autoescape=template.endswith(".html"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": "{:,}".format, "literal": json.dumps}
    environment.filters |= {"text": _escape_markdown, "fenced": _format_code_block}
    return environment.get_template(template).render(values)


def _escape_markdown(value: Any) -> str:
    """Return `value` as literal Markdown text that cannot open a tag, link, formula or table cell."""
    text = html.escape(" ".join(str(value).split()), quote=False)
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", text)


def _format_code_block(code: str, language: str) -> str:
    """Return `code` in a Markdown fence that is longer than any sequence of backticks in it."""
    fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", code))])
    return f"{fence}{language}\n{code.strip()}\n{fence}"
