"""Render the review page, which is the same for `report.html` and for `review`, and its two replaceable parts."""

import base64
import hashlib
from functools import partial
from importlib import resources
from typing import Any

import numpy as np

from hf_coreset.comparison.curves import draw_run_curves
from hf_coreset.formatting import escape_surrogates
from hf_coreset.reporting.command_lines import build_next_commands, redact_directories
from hf_coreset.reporting.embedded_data import EmbeddedData
from hf_coreset.reporting.figures import encode_png
from hf_coreset.reporting.page_data import MAX_PLOTTED_ROW_COUNT, PageData
from hf_coreset.reporting.reason_descriptions import REASONS
from hf_coreset.reporting.score_descriptions import describe_score
from hf_coreset.reporting.statistics import compute_histogram, compute_rank_correlations, count_rows_by_class_and_reason
from hf_coreset.reporting.summaries import render_template, summarize_run
from hf_coreset.reporting.thumbnails import encode_data_url

# In `templates/scripts`. They are concatenated into one module, so a file can use the names of all others.
SCRIPT_NAMES = (
    *("dom", "sources", "browser_marks", "decisions_file", "server_marks", "table", "progress", "query"),
    *("cards", "list", "viewer", "picker", "marking", "filters", "data_map", "status_bar", "main"),
)


class PageRenderer:
    """Renders `data`. If `is_shared`, the page is a file that others may get, so it has no local path."""

    def __init__(self, data: PageData, *, is_shared: bool) -> None:
        self.data = data
        self.context = {
            "manifest": data.run.manifest,
            "summary": summarize_run(data.run, data.name),
            "commands": build_next_commands(data.run, data.name, is_shared=is_shared),
            "is_shared": is_shared,
        }

    def render_page(self, embedded_data: EmbeddedData | None = None) -> str:
        directory = resources.files("hf_coreset") / "templates" / "scripts"
        script = "\n".join((directory / f"{name}.js").read_text(encoding="utf-8") for name in SCRIPT_NAMES)
        return self._render_file(
            "report.html",
            embedded_data=embedded_data and embedded_data.values,
            image_urls=embedded_data.image_urls if embedded_data else {},
            statistics=self.render_statistics() if embedded_data else "",
            max_plotted_row_count=MAX_PLOTTED_ROW_COUNT,
            script=script,
            # The page's content security policy allows only the script with this hash.
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )

    def render_summary(self) -> str:
        return self._render_file("report_summary.html")

    def render_statistics(self) -> str:
        data = self.data
        run = data.run
        curves = draw_run_curves(run, data.name)
        kept_mask = data.reason_codes == 0
        return self._render_file(
            "report_statistics.html",
            accuracy_url=curves and encode_data_url("png", encode_png(curves)),
            reasons=REASONS,
            used_reason_codes=np.flatnonzero(np.bincount(data.reason_codes)).tolist(),
            class_counts=count_rows_by_class_and_reason(run.table.targets, data.reason_codes),
            histograms={name: compute_histogram(values, kept_mask) for name, values in data.scores.items()},
            score_descriptions={name: describe_score(run, name) for name in data.scores},
            correlations=compute_rank_correlations(data.scores),
            unlabelled_indices=np.flatnonzero(run.table.targets.strata < 0),
            redact_directories=partial(redact_directories, run=run),
            file_paths=run.dataset.load_file_paths(run.split),
        )

    def _render_file(self, template: str, **values: Any) -> str:
        return escape_surrogates(render_template(template, **self.context, **values))
