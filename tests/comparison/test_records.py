import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hf_coreset import CoresetError, compare, select
from hf_coreset.comparison.records import TrialResult, load_records, update_records
from hf_coreset.comparison.verdicts import load_verdict
from hf_coreset.runs.store import load_run_state
from tests.support import factories


def read_verdict(run, name=None):
    return load_verdict(load_run_state(run), name)


def copy_stored_run(format_version, directory):
    """Return the run that the release with `format_version` wrote, and the content of its compare.json."""
    root = shutil.copytree(factories.ROOT / "tests" / "formats" / str(format_version), directory / "stored")
    run = root / "finished"
    for path in (run / "run.json", run / "compare.json"):
        path.write_text(path.read_text().replace("FIXTURES", root.as_posix()))
    return run, json.loads((run / "compare.json").read_text())


@pytest.mark.parametrize("content", ['{"cells": {"a": {"se', "[]", '{"cells": {"a": 1}}'])
def test_corrupt_file_error_includes_path_and_compare_rebuilds_it(content, run):
    (run / "compare.json").write_text(content)
    with pytest.raises(CoresetError, match=r"compare\.json.*hf-coreset compare"):
        read_verdict(run)
    assert compare(run, keep=0.5, seeds=1, epochs=1, budget="steps")["sentence"] == read_verdict(run).sentence


def test_concurrent_updates_lose_no_trial(run):
    def add_trial(seed):
        def get_changes(records):
            time.sleep(0.01)
            return {"trials": records.trials | {str(seed): TrialResult(seed=seed, steps=1, seconds=1)}}

        update_records(load_run_state(run), get_changes)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_trial, range(12)))
    assert len(load_records(load_run_state(run)).trials) == 12


def test_version_1_table_belongs_to_the_coreset_that_it_tested(tmp_path):
    run, stored = copy_stored_run(1, tmp_path)
    verdict = read_verdict(run)
    assert verdict.results == stored["results"] and read_verdict(run, "tiny") is None
    assert [row[4] for row in verdict.table[1:]] == ["75.0 ± 11.8", "75.0 ± 11.8", "100.0 ± 0.0", "66.7 ± 0.0"]
    assert verdict.command == "hf-coreset compare RUN --seeds 2" and str(run.parent) not in repr(verdict)

    comparison = compare(run, name="tiny", seeds=1)
    assert stored["cells"].items() <= comparison["cells"].items() and read_verdict(run) == verdict
    assert read_verdict(run, "tiny").results[1]["rows"] == 4
    select(run, keep=0.5, strategy="top")
    assert read_verdict(run) is None


def test_version_2_trainings_are_reused_and_preserved(tmp_path, no_training):
    run, stored = copy_stored_run(2, tmp_path)
    (evidence,) = stored["verdicts"].values()
    assert read_verdict(run).results == evidence["results"]
    comparison = compare(run, **evidence["given"])
    assert comparison["cells"] == stored["cells"]
    for result, expected in zip(comparison["results"], stored["results"], strict=True):
        assert result["metrics"] == expected["metrics"] and result.get("loss") == pytest.approx(expected.get("loss"))
