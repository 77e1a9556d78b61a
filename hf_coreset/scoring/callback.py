"""`CoresetCallback`, which computes the scores for users' Trainers and for this package's trainings alike."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetInfo, Features
from torch.utils.data import Subset
from transformers import TrainerCallback, TrainerControl, TrainerState

from hf_coreset.algorithms.dynamics import Dynamics
from hf_coreset.algorithms.schedule import to_score_epochs
from hf_coreset.algorithms.scores import SCORE_NAMES, SCORES, get_score_columns
from hf_coreset.console import logger
from hf_coreset.data.columns import read_column
from hf_coreset.data.score_columns import ScoredDataset, attach_columns
from hf_coreset.distributed import get_process_count
from hf_coreset.errors import CoresetError
from hf_coreset.option_parsing import parse_options, warn_about_ineffective_options
from hf_coreset.options import ScoringOptions, SelectionOptions
from hf_coreset.recording.observer import Observer
from hf_coreset.recording.request import RecordingRequest
from hf_coreset.recording.trainer_hooks import find_running_trainer
from hf_coreset.scoring import dataset_matching
from hf_coreset.scoring.callback_results import CallbackResults
from hf_coreset.scoring.recorded_runs import save_recorded_run
from hf_coreset.scoring.soft_label_datasets import add_soft_labels
from hf_coreset.selection.selector import select_coreset


class CoresetCallback(TrainerCallback):
    """Score every training row while a `transformers.Trainer` trains on it, without changing the training.

    DU and the other history scores are read from the training forward pass. EL2N and GraNd need images without random
    augmentation. Those come from `clean_dataset` and `clean_collator`, or else from the transform of the Trainer's
    `eval_dataset` or from its image processor. If there is no such source, the two scores are omitted. Training
    fails with a `CoresetError` instead if they were requested explicitly.

    Args:
        scores: The scores to compute: any of `"du"`, `"el2n"` and `"grand"`. By default, all that can be computed.
        window: The number of epochs in a DU window. By default 10, or half of the epochs if there are 10 or fewer.
        score_epoch: The number of epochs completed before EL2N and GraNd are computed, as in their paper, or a list of
            such numbers to average over. By default, a quarter, half and three quarters of the first 20 epochs.
        clean_dataset: The training rows, in the same order, without random augmentation.
        clean_collator: The training collator without random augmentation or mixing.
        clean_view: Whether to read DU from an extra forward pass on unaugmented images, as its paper does. This is
            required under Mixup and CutMix.
        keep_features: Whether to keep the input of the model's classification head from the pass for EL2N and GraNd,
            on disk. These features give the columns `auto_priority` and `audit_flag`, and soft labels.

    Example:
        Train once, then train a new model on half of the rows:

            callback = CoresetCallback()
            Trainer(model, args, train_dataset=train, callbacks=[callback]).train()
            Trainer(new_model, args, train_dataset=callback.coreset(keep=0.5)).train()
    """

    def __init__(
        self,
        scores: Sequence[str] | None = None,
        *,
        window: int | None = None,
        score_epoch: int | Sequence[int] | None = None,
        clean_dataset: Any = None,
        clean_collator: Any = None,
        clean_view: bool = False,
        keep_features: bool = True,
    ) -> None:
        values = {"window": window, "clean_view": clean_view}
        options = parse_options(ScoringOptions, values if scores is None else values | {"scores": scores})
        self._request = RecordingRequest(
            **options.model_dump(exclude={"score_epoch"}),
            score_epochs=_parse_score_epochs(score_epoch),
            keep_features=keep_features,
            clean_dataset=clean_dataset,
            clean_collator=clean_collator,
            is_strict=clean_view or any(value is not None for value in (scores, score_epoch, clean_dataset)),
        )
        self._results: CallbackResults | None = None

    def coreset(self, keep: float | None = None, *, soft_labels: bool = False, **options: Any) -> Any:
        """Select a coreset of the Trainer's training set, ready for the next Trainer.

        The rows are those that `select(callback.attach(train))` keeps, in their original order.

        Args:
            keep: The fraction of rows to keep. By default 0.7. `"auto"` needs a run directory: call `save` first.
            soft_labels: Whether to add the column `soft_label`, with a probability for each output of the model. In
                distributed training, every process must make the call.
            **options: The selection options of `select`: `keep_rows`, `strategy`, `by`, `min_per_class`,
                `skip_hardest`, `beta_c` and `seed`.

        Returns:
            A `Dataset` with the columns and transform of the training set, or a `torch.utils.data.Subset` if the
            training set is a torch dataset.

        Example:
            Keep the 30% of rows with the highest DU:

                coreset = callback.coreset(keep=0.3, by="du")
        """
        selection_options = parse_options(SelectionOptions, options if keep is None else options | {"keep": keep})
        warn_about_ineffective_options(selection_options)
        if selection_options.keep == "auto":
            raise CoresetError(
                'Expected a fraction such as keep=0.5. keep="auto" needs a run directory: '
                'call select(callback.save("RUN", train), keep="auto").'
            )
        results = self._get_finished_results()
        row_indices = _select_row_indices(results, selection_options)
        dataset = results.observer.dataset
        coreset = dataset.select(row_indices) if isinstance(dataset, Dataset) else Subset(dataset, row_indices.tolist())
        return add_soft_labels(coreset, results.soft_labels, row_indices) if soft_labels else coreset

    def attach(self, dataset: Any, column_prefix: str = "", label_column: str | None = None) -> Dataset:
        """Add the scores, the priorities and the findings of the label-error check to the training set as columns.

        Args:
            dataset: The Trainer's training set, or the raw dataset from which `with_transform` or `map` derived it.
            column_prefix: A prefix for the names of the score columns.
            label_column: The name of the label column. By default, the column that matches the training labels.

        Returns:
            `dataset` with those columns, and without its transform or format. For a torch dataset, a `Dataset`
            with the columns `row` and `label` before them.

        Raises:
            CoresetError: If the length, the labels or the row order of `dataset` differ from the training set's.

        Example:
            Sort the rows from the most to the least uncertain:

                callback.attach(train).sort("du", reverse=True)
        """
        results = self._get_finished_results()
        labelled = dataset_matching.match_training_set(dataset, results.observer, label_column)
        columns = results.build_dataset_columns(labelled.targets, labelled.dataset.column_names, column_prefix or "")
        return attach_columns(labelled.dataset, columns, column_prefix, labelled.label_column)

    def save(
        self, output_dir: str | Path, dataset: Any, column_prefix: str = "", label_column: str | None = None
    ) -> Path:
        """Write a run directory for `select`, `audit`, `compare`, `report` and `push`. Only the main process writes.

        Args:
            output_dir: The run directory to create.
            dataset: The training set, which is saved together with the Trainer's `eval_dataset`. Alternatively a
                `DatasetDict` that contains the training set, of which every split is saved.
            column_prefix: A prefix for the names of the score columns.
            label_column: The name of the label column. By default, the column that matches the training labels.

        Returns:
            `output_dir` as a `Path`.

        Raises:
            CoresetError: If `dataset` does not have the training rows, or `output_dir` already holds a run.

        Example:
            Save the run and write its report:

                report(callback.save("RUN", train))
        """
        results = self._get_finished_results()
        if results.observer.should_write_run:
            save_recorded_run(Path(output_dir), dataset, results, column_prefix or "", label_column)
        return Path(output_dir)

    @property
    def dynamics(self) -> Dynamics:
        """The raw records of the epochs completed so far. Only the main process has them.

        Example:
            Read each row's label probability, as an array of shape `(epochs, rows)`:

                probability = callback.dynamics.read("probability")
        """
        return self._get_observer().dynamics

    @property
    def window(self) -> int:
        """The number of epochs in a DU window. The default depends on the completed epochs, not the planned ones."""
        return self._request.window or self._get_observer().window

    @property
    def score_epoch(self) -> int | None:
        """The last of `score_epochs`, or None if neither EL2N nor GraNd is computed."""
        return max(self.score_epochs, default=None)

    @property
    def score_epochs(self) -> tuple[int, ...]:
        """The numbers of completed epochs after which EL2N and GraNd are computed. A score is their geometric mean."""
        return self._get_observer().score_epochs

    @property
    def reliability(self) -> dict[str, float]:
        """Each score's estimated rank correlation with the score from another seed, once training has ended.

        Example:
            Rank by DU only if it would repeat:

                by = "du" if callback.reliability.get("du", 0) > 0.5 else None
        """
        return dict(self._get_observer().reliability)

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._results:  # The previous training may have ended in an exception, such as running out of memory.
            self._results.observer.hooks.close()
            self._results = None
        trainer, checkpoint = find_running_trainer()
        if state.global_step > 0 and checkpoint is None:
            raise CoresetError(
                f"Training resumes at step {state.global_step}, but its checkpoint cannot be found, so the earlier "
                'epochs would be missing from the scores. Call train(resume_from_checkpoint="DIRECTORY").'
            )
        index_key = f"_coreset_rows_{trainer.callback_handler.callbacks.index(self)}"
        self._results = CallbackResults(Observer(self._request, trainer, kwargs["train_dataloader"], index_key))
        if checkpoint and state.global_step > 0:
            self._results.observer.restore_checkpoint(checkpoint)

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._get_observer().end_step()

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._get_observer().end_truncated_epoch()
        if control.should_training_stop and not control.should_save:  # Otherwise `on_save` takes it, after saving.
            self._get_observer().take_pending_snapshot()

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        observer = self._get_observer()
        if observer.last_saved_step != state.global_step:  # A subclass has saved without calling `save_model`.
            observer.save_checkpoint(Path(args.output_dir, f"checkpoint-{state.global_step}"))
        if control.should_training_stop:  # By `on_train_end`, the best checkpoint may have replaced the weights.
            observer.take_pending_snapshot()

    def on_train_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._get_observer().end_training()
        if get_process_count() > 1:  # Only the main process has the features, and a script may call `coreset` in any.
            self._get_results().analyze_features()

    def _get_observer(self) -> Observer:
        return self._get_results().observer

    def _get_finished_results(self) -> CallbackResults:
        results = self._get_results()
        results.check_scores()
        return results

    def _get_results(self) -> CallbackResults:
        if self._results is None:
            raise CoresetError("Nothing was recorded. Pass this callback as Trainer(callbacks=[...]) and call train().")
        return self._results


def _parse_score_epochs(score_epoch: Any) -> tuple[int, ...]:
    """Validate one epoch, or each epoch of a sequence, as the option `score_epoch`."""
    values = np.ravel(np.array(score_epoch, object)).tolist()
    epochs = [parse_options(ScoringOptions, {"score_epoch": value}).score_epoch for value in values]
    return to_score_epochs([epoch for epoch in epochs if epoch is not None])


def _select_row_indices(results: CallbackResults, options: SelectionOptions) -> np.ndarray:
    """Return the rows that `select` keeps of the scored training set, which need not have a label column."""
    observer = results.observer
    labelled = dataset_matching.find_labels(observer.dataset, observer.recorder.labels)
    labelled = labelled or dataset_matching.build_index_dataset(observer.recorder.labels)
    # Load only the scalar columns. Attaching scores to a shuffled dataset would copy its images.
    scalar_columns = dataset_matching.list_scalar_columns(labelled.dataset.features)
    # This training replaces earlier scores, and the priorities that came from them.
    is_scored = not set(scalar_columns).isdisjoint(get_score_columns(observer.request.scores))
    replaced_names = SCORE_NAMES if is_scored else SCORES
    names = [*labelled.label_columns, *(name for name in scalar_columns if name not in replaced_names)]
    features = Features({name: labelled.dataset.features[name] for name in names})
    table = pa.table({name: read_column(labelled.dataset, name) for name in features})
    columns = results.build_dataset_columns(labelled.targets, names, "")
    scored = attach_columns(Dataset(table, DatasetInfo(features=features)), columns, "", labelled.label_column)
    selection = select_coreset(ScoredDataset(scored, None, "", ",".join(labelled.label_columns)), options)
    for note in selection.notes:
        logger.info(note)
    return np.flatnonzero(selection.mask)
