"""Add the subsets of a comparison to the `setups` in `compare.json`, where they accumulate across commands."""

from typing import Any

from hf_coreset.comparison.experiment import Experiment
from hf_coreset.comparison.history import compute_inputs_digest
from hf_coreset.comparison.planning import Subset
from hf_coreset.comparison.records import Records, SetupRecord, SubsetRecord, update_records
from hf_coreset.options import SelectionOptions, TrainingOptions
from hf_coreset.storage import compute_digest


def store_subsets(experiment: Experiment, set_key: str, subsets: list[Subset]) -> None:
    """Record the finished trainings of `subsets` as results on the evaluation set `set_key`."""
    setup_key = experiment.compute_setup_key(set_key)
    new_records = [_build_subset_record(experiment, subset) for subset in subsets]
    option_names = {*TrainingOptions.model_fields, "probe", "budget", "ood_dataset"} - {"seed"}
    options = {name: value for name, value in experiment.public_options.items() if name in option_names}

    def get_changes(records: Records) -> dict[str, Any]:
        stored = dict(records.setups[setup_key].subsets) if setup_key in records.setups else {}
        for record in new_records:
            key = compute_digest(record.subset, record.keep, record.soft_labels, sorted((record.choice or {}).items()))
            has_same_data = key in stored and stored[key].data_digest == record.data_digest
            trials = stored[key].trials | record.trials if has_same_data else record.trials
            stored[key] = record.model_copy(update={"trials": trials})
        setup = SetupRecord(
            options=options | ({"budget": None} if experiment.options.probe else {}),
            tested_on=str(experiment.evaluation.sets[set_key]),
            set_key=set_key,
            full_rows=int(experiment.training_run.table.usable_mask.sum()),
            subsets=stored,
        )
        return {"setups": records.setups | {setup_key: setup}}

    update_records(experiment.run, get_changes)


def _build_subset_record(experiment: Experiment, subset: Subset) -> SubsetRecord:
    table = experiment.training_run.table
    coreset = subset.coreset
    choice = coreset.options.get_values(SelectionOptions) if coreset else None
    data_digest = compute_digest(
        table.compute_subset_digest(table.usable_mask),
        experiment.soft_labels_digest if subset.soft_labels else None,
        *((coreset.row_indices, coreset.candidate_indices) if coreset else ()),
    )
    return SubsetRecord(
        subset=subset.name,
        keep=subset.fraction,
        rows=len(subset.jobs[0].row_indices),
        soft_labels=subset.soft_labels,
        choice=choice,
        inputs_digest=compute_inputs_digest(experiment.run, choice, subset.soft_labels),
        data_digest=data_digest,
        trials={job.seed: job.key for job in subset.jobs},
    )
