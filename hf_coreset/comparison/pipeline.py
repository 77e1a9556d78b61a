"""Run a comparison: `plan_comparison` -> `run_jobs` -> `analyze_results` -> `format_report`."""

from typing import Any

from hf_coreset.comparison.accumulation import store_subsets
from hf_coreset.comparison.analysis import analyze_results, get_rank
from hf_coreset.comparison.coresets import Coreset
from hf_coreset.comparison.experiment import Experiment
from hf_coreset.comparison.formatting import format_report, format_sentence, format_target
from hf_coreset.comparison.planning import plan_comparison
from hf_coreset.comparison.records import Records, compute_verdict_key, load_records, update_records
from hf_coreset.comparison.result_files import write_result_files
from hf_coreset.comparison.trials import create_executor
from hf_coreset.console import logger
from hf_coreset.distributed import run_on_main_process
from hf_coreset.formatting import format_count


def compare_coresets(experiment: Experiment, coresets: list[Coreset]) -> tuple[Records, Coreset]:
    """Train, log the report and store the verdicts. Return the records, and the coreset of their sentence."""
    run = experiment.run
    plan = plan_comparison(experiment, coresets, load_records(run, collective=True).searched)

    executor = create_executor(experiment, plan.set_key)
    jobs = [job for subset in plan.subsets for job in subset.jobs]
    if pending_jobs := executor.list_pending(jobs):
        trainings = f"{format_count(len(pending_jobs), 'training')} of {format_target(experiment.public_options)}"
        logger.info(f"{trainings}, tested on {experiment.evaluation.sets[plan.set_key]}.")
    executor.run_jobs(jobs)
    store_subsets(experiment, plan.set_key, plan.subsets)

    trials = {subset: [executor.results[job.key] for job in subset.jobs] for subset in plan.subsets}
    results, evidence = analyze_results(experiment, plan, trials)
    best = min(evidence, key=lambda coreset: get_rank(evidence[coreset]))
    logger.info(f"\n{format_report(results, evidence[best])}")
    verdicts = {compute_verdict_key(run, coreset.mask): value for coreset, value in evidence.items()}
    searched = {coreset.options_key for coreset in coresets if coreset.is_searched}

    def get_changes(records: Records) -> dict[str, Any]:
        return {
            "options": experiment.recorded_options,
            "tested_on": evidence[best].tested_on,
            "results": results,
            "sentence": format_sentence(evidence[best]),
            "verdicts": records.verdicts | verdicts,
        } | ({"searched": sorted(searched.union(records.searched))} if searched else {})

    records = update_records(run, get_changes)
    summary = run_on_main_process(lambda: write_result_files(run))
    logger.info(f"\n{summary}")
    return records, best
