"""Interrupted and distributed trainings give the scores of an uninterrupted one."""

import json
import os
import signal
import socket
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from scipy.stats import gmean
from torchvision.transforms.functional import to_pil_image, to_tensor
from transformers import Trainer, TrainerCallback

from hf_coreset import CoresetCallback, CoresetError, load_dynamics, score
from hf_coreset.algorithms.dynamics import Dynamics
from hf_coreset.recording import checkpoints
from hf_coreset.runs.store import load_run_state
from hf_coreset.training.callbacks import TrainingProgress
from tests.support import factories, oracle
from tests.support.callback_training import (
    DATASET,
    LABELS,
    MULTI_HOT,
    PIXELS,
    TORCH_DATASET,
    StopAtStep,
    assert_same_weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:The model performs near chance level", "ignore:Training ends before")
CHECKPOINT_ARGUMENTS = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}


def make_trainer(build, callbacks, directory="out", data=TORCH_DATASET, **settings):
    return Trainer(
        build(),
        factories.make_training_arguments(directory, **CHECKPOINT_ARGUMENTS | settings),
        train_dataset=data,
        callbacks=callbacks,
    )


@pytest.mark.filterwarnings("ignore:Trainer restored only part")
@pytest.mark.parametrize(
    ("build", "step"),
    [(factories.make_resnet, 4), (factories.make_resnet, 15), (factories.make_resnet, 18), (factories.make_vit, 11)],
)
def test_resumed_trainer_gives_same_scores(build, step):
    """An epoch has 7 steps, so 15 resumes from the last step of the epoch that the snapshot follows."""
    uninterrupted = make_trainer(build, [expected := CoresetCallback()], "uninterrupted", save_strategy="no")
    uninterrupted.train()
    with pytest.raises(KeyboardInterrupt):
        make_trainer(build, [StopAtStep(step, KeyboardInterrupt), CoresetCallback()], save_steps=step - 1).train()
    Path("out").rename("moved")
    resumed = make_trainer(lambda: build(seed=9), [callback := CoresetCallback()], save_strategy="no")
    resumed.train(resume_from_checkpoint=f"moved/checkpoint-{step - 1}")
    assert_same_weights(resumed.model, uninterrupted.model)
    assert callback.attach(DATASET).to_dict() == expected.attach(DATASET).to_dict()


@pytest.mark.parametrize(("callbacks", "pattern"), [([], "found none"), ([CoresetCallback(["du"])], "other settings")])
def test_resume_without_matching_records_is_rejected(callbacks, pattern):
    make_trainer(factories.make_resnet, [*callbacks, StopAtStep(2)]).train()
    with pytest.raises(CoresetError, match=pattern):
        make_trainer(factories.make_resnet, [CoresetCallback()]).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("strategy", ["epoch", "steps"])
@pytest.mark.parametrize("failing_event", ["on_prediction_step", "on_save"])
def test_resume_after_a_failure_around_saving(strategy, failing_event):
    def raise_at_second_checkpoint(args, state, control, **kwargs):
        if state.global_step == 14:
            raise MemoryError

    def create_trainer(callbacks, output_directory="out"):
        settings = {"save_strategy": strategy, "eval_strategy": strategy, "save_steps": 7, "eval_steps": 7}
        arguments = factories.make_training_arguments(output_directory, save_total_limit=1, **settings)
        return Trainer(
            factories.make_resnet(),
            arguments,
            train_dataset=TORCH_DATASET,
            eval_dataset=TORCH_DATASET,
            callbacks=callbacks,
        )

    failing_callback = TrainerCallback()
    setattr(failing_callback, failing_event, raise_at_second_checkpoint)
    expected = CoresetCallback()
    create_trainer([expected], "uninterrupted").train()
    with pytest.raises(MemoryError):
        create_trainer([failing_callback, CoresetCallback()]).train()
    callback = CoresetCallback()
    create_trainer([callback]).train(resume_from_checkpoint=True)
    assert callback.attach(DATASET).to_dict() == expected.attach(DATASET).to_dict()


def test_no_checkpoint_is_created_when_the_trainer_cancels_a_save():
    class CancelSave(TrainerCallback):
        def on_epoch_end(self, args, state, control, **kwargs):
            control.should_save = False

    make_trainer(factories.make_resnet, [CoresetCallback(), CancelSave()], save_strategy="epoch").train()
    assert list(Path("out").glob("checkpoint-*")) == []


def test_removed_callback_writes_into_no_later_checkpoint():
    training = make_trainer(factories.make_resnet, [CoresetCallback(), StopAtStep(1, KeyboardInterrupt)], save_steps=28)
    with pytest.raises(KeyboardInterrupt):
        training.train()
    training.remove_callback(CoresetCallback)
    training.remove_callback(StopAtStep)
    training.train()
    assert Path("out/checkpoint-28").exists() and not Path("out/checkpoint-28/coreset").exists()


def change_one_pixel(pixels):
    pixels = pixels.clone()
    pixels[17, 0, 0, 0] += 1
    return pixels


def make_arrow_dataset(pixels):
    return datasets.Dataset.from_dict({"pixel_values": pixels, "label": LABELS}).with_format("torch")


def make_torch_dataset(pixels):
    return torch.utils.data.StackDataset(pixel_values=pixels, label=LABELS.tolist())


def make_file_dataset(pixels):
    """Write the images to a new directory on each call."""
    directory = tempfile.mkdtemp(dir=".")
    paths = [Path(directory, f"{row}.png") for row in range(len(pixels))]
    for path, image in zip(paths, pixels, strict=True):
        to_pil_image(image.sigmoid()).save(path)
    table = datasets.Dataset.from_dict({"image": list(map(str, paths)), "label": LABELS})
    return table.cast_column("image", datasets.Image()).with_transform(
        lambda batch: {"pixel_values": list(map(to_tensor, batch["image"])), "label": batch["label"]}
    )


@pytest.mark.parametrize("build", [make_arrow_dataset, make_torch_dataset, make_file_dataset])
def test_checkpoint_resumes_only_on_same_pixels(build):
    def make_pixel_trainer(pixels, *callbacks):
        arguments = factories.make_training_arguments(**CHECKPOINT_ARGUMENTS, remove_unused_columns=False)
        return Trainer(
            factories.make_resnet(), arguments, train_dataset=build(pixels), callbacks=[*callbacks, CoresetCallback()]
        )

    make_pixel_trainer(PIXELS, StopAtStep(2)).train()
    with pytest.raises(CoresetError, match="recorded on other data"):
        make_pixel_trainer(change_one_pixel(PIXELS)).train(resume_from_checkpoint=True)
    assert make_pixel_trainer(PIXELS, StopAtStep(3)).train(resume_from_checkpoint=True).global_step == 3


def test_dataset_with_random_generator_trains_unchanged_and_resumes():
    class NoisyDataset(torch.utils.data.Dataset):
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def __len__(self):
            return len(TORCH_DATASET)

        def __getitem__(self, row):
            return {"pixel_values": PIXELS[row] + self.rng.random(), "label": int(LABELS[row])}

    def train_model(*callbacks, steps=3, resume=False):
        training = make_trainer(
            factories.make_resnet,
            [*callbacks, StopAtStep(steps)],
            data=torch.utils.data.Subset(NoisyDataset(), range(50)),
        )
        assert training.train(resume_from_checkpoint=resume).global_step == steps
        return training.model

    assert_same_weights(train_model(), train_model(CoresetCallback(["du"])))
    train_model(CoresetCallback(["du"]), steps=4, resume=True)


def test_multi_label_training_resumes_mid_epoch():
    data = torch.utils.data.StackDataset(pixel_values=PIXELS, labels=MULTI_HOT)
    make_trainer(
        factories.make_resnet, [expected := CoresetCallback()], "uninterrupted", data, save_strategy="no"
    ).train()
    with pytest.raises(KeyboardInterrupt):
        make_trainer(factories.make_resnet, [StopAtStep(4, KeyboardInterrupt), CoresetCallback()], data=data).train()
    make_trainer(factories.make_resnet, [callback := CoresetCallback()], data=data, save_steps=99).train(
        resume_from_checkpoint=True
    )
    assert callback.attach(data).to_dict() == expected.attach(data).to_dict()


def test_resume_without_discoverable_checkpoint_is_rejected():
    class CustomTrainer(Trainer):
        def train(self, directory):
            self._train_batch_size = self.args.train_batch_size
            self._inner_training_loop(self._train_batch_size, self.args, directory)

    make_trainer(factories.make_resnet, [CoresetCallback(), StopAtStep(2)]).train()
    resumed = CustomTrainer(
        factories.make_resnet(),
        factories.make_training_arguments(),
        train_dataset=TORCH_DATASET,
        callbacks=[CoresetCallback()],
    )
    with pytest.raises(CoresetError, match="checkpoint cannot be found"):
        resumed.train("out/checkpoint-2")


@pytest.mark.parametrize("name", ["run-0-epoch-0001.npy", "open-epoch.npz", "state.json"])
def test_corrupt_checkpoint_error_includes_file_name(name):
    make_trainer(factories.make_resnet, [CoresetCallback(["du"]), StopAtStep(9)], save_steps=9).train()
    path = Path("out/checkpoint-9/coreset", name)
    path.write_bytes(path.read_bytes()[:150])
    with pytest.raises(CoresetError, match=name):
        make_trainer(factories.make_resnet, [CoresetCallback(["du"])]).train(resume_from_checkpoint=True)


def test_version_1_checkpoint_opens():
    checkpoint = factories.ROOT / "tests" / "formats/1/interrupted/checkpoints/run-0/checkpoint-3"
    settings = {"scores": ["du", "el2n", "grand"], "clean_view": False, "score_epoch": 1, "rows": 18}
    saved = checkpoints.restore_checkpoint(
        checkpoint, settings | {"steps_per_epoch": 2}, "any", 1, dynamics := Dynamics(Path())
    )
    assert np.isfinite(dynamics.read("grand")).sum() == np.isfinite(dynamics.read("probability")).sum() == 18
    assert np.isfinite(saved.records["probability"]).sum() == 9  # The first step of the second epoch.
    assert np.bincount(saved.labels.ids).tolist() == [6, 6, 6] and not saved.labels.set_ids


def test_checkpoint_with_one_default_snapshot_resumes_with_that_snapshot():
    """Format version 2 took one snapshot by default, at half of the epochs."""
    make_trainer(
        factories.make_resnet, [expected := CoresetCallback(score_epoch=2)], "other", save_strategy="no"
    ).train()
    with pytest.raises(KeyboardInterrupt):
        callbacks = [StopAtStep(10, KeyboardInterrupt), CoresetCallback(score_epoch=2)]
        make_trainer(factories.make_resnet, callbacks, save_steps=9).train()
    path = Path("out/checkpoint-9/coreset/state.json")
    state = json.loads(path.read_text())
    state["settings"]["score_epoch"] = None
    path.write_text(json.dumps(state | {"format_version": 2, "score_epoch": 2}))
    make_trainer(factories.make_resnet, [callback := CoresetCallback()], save_strategy="no").train("out/checkpoint-9")
    assert callback.score_epochs == (2,)
    assert callback.attach(DATASET).to_dict() == expected.attach(DATASET).to_dict()


def test_default_snapshots_are_not_reused_for_an_explicit_score_epoch(run, quick, no_training):
    assert factories.read_manifest(run)["score_epochs"] == [1, 2, 3]
    el2n = load_dynamics(run)[0].read("el2n")
    assert len(el2n) == 3
    np.testing.assert_allclose(factories.read_score_table(run)["el2n"], gmean(el2n), rtol=1e-5)
    with pytest.raises(CoresetError, match="--score-epoch was 1, 2, 3, now 3"):
        score(factories.make_splits(), output_dir=run, score_epoch=3, **quick)


def test_killed_command_continues_in_new_process(quick, capsys):
    directory = factories.write_class_directories("data")
    options = quick | {"epochs": 4, "runs": 2}
    arguments = ["score", directory, "--output-dir", "run", *factories.format_flags(options)]
    killed = factories.run_python(
        factories.SCRIPTS_DIRECTORY / "killed.py",
        "hf_coreset.training.callbacks:TrainingProgress.on_step_end",
        20,
        *arguments,
        check=False,
    )
    assert killed.returncode == -signal.SIGKILL
    first_run = {path: path.stat().st_mtime_ns for path in Path("run/dynamics").iterdir()}
    score(directory, output_dir="run", **options)
    assert "Continuing from" in capsys.readouterr().out
    assert len(first_run) == 4 and all(path.stat().st_mtime_ns == time for path, time in first_run.items())
    score(directory, output_dir="uninterrupted", **options)
    assert factories.read_score_table("run") == factories.read_score_table("uninterrupted")


def test_score_resumes_mid_epoch(quick, monkeypatch):
    def raise_interrupt(self, args, state, control, **kwargs):
        control.should_save = state.global_step == 6
        if state.global_step == 7:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingProgress, "on_step_end", raise_interrupt)
        score(factories.make_dataset(), output_dir="run", **quick)
    assert Path("run/checkpoints/run-0/checkpoint-6").exists()
    assert (
        score(factories.make_dataset(), output_dir="run", **quick).to_dict()
        == score(factories.make_dataset(), **quick).to_dict()
    )


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_two_processes_give_one_score_per_row():
    environment = os.environ | {"PYTHONPATH": str(factories.ROOT)}
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port"]
    factories.run_python(*launch, find_free_port(), factories.SCRIPTS_DIRECTORY / "two_processes.py", env=environment)
    first, second = (torch.load(f"rank-{rank}.pt", weights_only=False) for rank in (0, 1))
    assert first["scored"] == second["scored"] == first["resumed"]
    assert first["fetched"] == second["fetched"] == 4 * 25  # Three snapshots and one after resuming, all shared.

    recorder = oracle.ReferenceRecorder(factories.make_resnet(), PIXELS, LABELS)
    recorder.weights = first["weights"]
    # Padding shows some rows to both processes, and the earlier step counts.
    recorder.logits = [merge_first_logits(*epoch) for epoch in zip(first["logits"], second["logits"], strict=True)]
    oracle.assert_scores(
        first["scored"],
        recorder.compute_history_scores(2) | recorder.compute_snapshot_scores(factories.make_resnet(), 1, 2, 3),
    )
    np.testing.assert_array_equal(factories.read_score_table("run")["du"], first["scored"]["du"])

    assert first["soft_labels"] == second["soft_labels"] and None not in first["scored"]["auto_priority"]
    model = factories.make_resnet().eval()
    model.load_state_dict(recorder.weights[1])
    features = load_run_state("run").dataset.load_features("train").open_array("features")[range(50)]
    np.testing.assert_allclose(features, model.resnet(PIXELS).pooler_output.flatten(1).detach(), rtol=2e-3, atol=1e-5)


def test_prune_after_audit_when_only_the_main_process_sees_the_run(model):
    factories.make_splits().save_to_disk("data")
    environment = os.environ | {"PYTHONPATH": str(factories.ROOT)}
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port"]
    script = factories.SCRIPTS_DIRECTORY / "separate_directories.py"
    factories.run_python(*launch, find_free_port(), script, model, env=environment)
    assert sum(factories.read_score_table("rank-0/run")["in_coreset"]) == 30


def merge_first_logits(*processes):
    observations = [
        (position, row, logits) for seen in processes for position, (row, logits) in enumerate(seen.items())
    ]
    return {row: logits for _, row, logits in sorted(observations, key=lambda observation: -observation[0])}


def test_prune_distributes_work_under_accelerate_launch(quick):
    factories.make_splits().save_to_disk("data")
    Path("accelerate.yaml").write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\nnum_processes: 2\n"
    )
    launch = ["-m", "accelerate.commands.launch", "--config_file", "accelerate.yaml", "--main_process_port"]
    arguments = ["prune", "data", "--keep", 0.5, "--use-cpu", "--cache-dir", "cache", *factories.format_flags(quick)]
    process = factories.run_python(*launch, find_free_port(), factories.SCRIPTS_DIRECTORY / "counted.py", *arguments)
    assert process.stdout.count("30 of 60") == 1 and "CoresetCallback" not in process.stdout
    assert np.isfinite(load_dynamics("runs/data")[0].read("probability")).all()
    assert None not in factories.read_score_table("runs/data")["grand"] and list(Path("runs").iterdir()) == [
        Path("runs/data")
    ]
    # Of 60 training and 18 test rows, in shards of 10.
    counts = [json.loads(Path(f"counts-{rank}.json").read_text()) for rank in (0, 1)]
    assert counts == [{"decoded": 40, "embedded": 40}, {"decoded": 38, "embedded": 38}]
