"""Write the report: a self-contained HTML page that works offline, and `suspects.csv`."""

from pathlib import Path

from hf_coreset.comparison.result_files import write_result_files
from hf_coreset.console import logger
from hf_coreset.reporting.embedded_data import build_embedded_data
from hf_coreset.reporting.label_errors import encode_suspects_csv
from hf_coreset.reporting.page import PageRenderer
from hf_coreset.reporting.page_data import PageData
from hf_coreset.runs.layout import add_coreset_suffix
from hf_coreset.runs.state import RunState
from hf_coreset.runs.store import RunStore


def write_report(run: RunState, name: str | None) -> Path:
    """Write the report of the coreset `name` and `suspects.csv` to `run.directory`, and return the report's path."""
    data = PageData(run, name)
    page = PageRenderer(data, is_shared=True).render_page(build_embedded_data(data))
    store = RunStore.from_state(run)
    store.write_artifact("suspects.csv", encode_suspects_csv(run, data.mask))
    write_result_files(run)  # Without the results that new scores or decisions have outdated.
    path = store.write_artifact(f"{add_coreset_suffix('report', name)}.html", page.encode())
    logger.info(f"Wrote the report to {path}.")
    return path
