"""Time every command and function with a tiny model on 16 px images, which isolates the overhead around the model.

Run it from the checkout, because it uses the tests' factories and mock Hub.
"""

import contextlib
import io
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.tables import print_header, print_row
from tests.support.mock_hub import MockHub

# The Hugging Face libraries read the Hub's address at import, so they are imported only after `main` has set it.

ROW_COUNTS = (1_000, 50_000)
TEST_ROW_COUNT = 500


def time_call(function, *args, **kwargs):
    start_time = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        function(*args, **kwargs)
    return time.perf_counter() - start_time


def time_command(*arguments):
    command = [sys.executable, "-m", "hf_coreset", *map(str, arguments)]
    return time_call(subprocess.run, command, check=True, capture_output=True)


def write_dataset(directory, train_row_count):
    """Write distinct images of smooth noise in three tints, so that the audit does its full work. Return `train`."""
    import datasets
    import numpy as np

    from tests.support import factories

    def create_split(row_count, seed):
        labels = np.arange(row_count) % 3
        noise = np.random.default_rng([train_row_count, seed]).integers(0, 200, (row_count, 8, 8, 3), np.uint8)
        pixels = (noise + 50 * np.eye(3, dtype=np.uint8)[labels, None, None]).repeat(2, 1).repeat(2, 2)
        images = [{"bytes": factories.encode_image(array), "path": f"{row}.png"} for row, array in enumerate(pixels)]
        return datasets.Dataset.from_dict({"img": images, "label": labels}, factories.make_dataset(1).features)

    splits = datasets.DatasetDict(train=create_split(train_row_count, 0), test=create_split(TEST_ROW_COUNT, 1))
    splits.save_to_disk(directory)
    return splits["train"]


def time_callback(train):
    import torch
    from transformers import PrinterCallback, Trainer

    from hf_coreset import CoresetCallback
    from tests.support import factories

    tensors = torch.utils.data.StackDataset(pixel_values=torch.randn(len(train), 3, 16, 16), label=train["label"][:])
    training_arguments = factories.make_training_arguments(num_train_epochs=3, per_device_train_batch_size=256)
    callback = CoresetCallback()
    trainer = Trainer(factories.make_resnet(), training_arguments, train_dataset=tensors, callbacks=[callback])
    trainer.remove_callback(PrinterCallback)
    yield "`Trainer.train()` with the callback", time_call(trainer.train)
    yield "`callback.coreset()`", time_call(callback.coreset, keep=0.5)
    yield "`callback.save()`", time_call(callback.save, f"saved-{len(train)}", train)


def time_interfaces(row_count):
    """Yield the name and the seconds of each interface. `audit`, `score` and `prune` start with an empty cache."""
    import hf_coreset
    from tests.support import factories

    data = f"data-{row_count}"
    run = f"run-{row_count}"
    repo_id = f"me/rows-{row_count}"
    train = write_dataset(data, row_count)
    backbone_options = {"feature_model": "model", "feature_size": 16}
    options = backbone_options | {"model": "model", "image_size": 16, "epochs": 3, "batch_size": 256}
    audit_options = backbone_options | {"cache_dir": f"audit-cache-{row_count}", "output_dir": f"audited-{row_count}"}
    score_options = options | {"cache_dir": f"score-cache-{row_count}", "output_dir": run}
    prune_flags = factories.format_flags(options | {"cache_dir": f"prune-cache-{row_count}"})
    search_options = {"keep": "auto", "probe": True, "seeds": 1, "name": "auto"}
    decisions_path = Path(f"decisions-{row_count}.csv")
    decisions_path.write_text("row,action\n" + "".join(f"{row},drop\n" for row in range(0, row_count, 50)))

    yield "`hf-coreset inspect`", time_command("inspect", data)
    yield "`audit()`", time_call(hf_coreset.audit, data, **audit_options)
    yield "`score()`", time_call(hf_coreset.score, data, **score_options)
    yield "`hf-coreset prune`", time_command("prune", data, *prune_flags)
    yield from time_callback(train)
    yield "`hf-coreset select --no-export`", time_command("select", run, "--no-export")
    yield "`hf-coreset select`", time_command("select", run)
    yield "`select(run, decisions=...)`", time_call(hf_coreset.select, run, decisions=decisions_path)
    yield "`load_run()`", time_call(hf_coreset.load_run, run)
    yield "`select(scored)`", time_call(hf_coreset.select, hf_coreset.load_run(run), keep=0.5)
    yield "`compare()`, one seed and epoch", time_call(hf_coreset.compare, run, keep=0.1, seeds=1, epochs=1)
    yield "`select(run, keep='auto', probe=True)`", time_call(hf_coreset.select, run, **search_options)
    yield "`hf-coreset report`", time_command("report", run)
    yield "`hf-coreset export`", time_command("export", run, f"export-{row_count}")
    yield "`hf-coreset push`", time_command("push", run, repo_id)
    yield "`push(scores_only=True)`", time_call(hf_coreset.push, run, repo_id, scores_only=True)
    yield "`apply_scores()`", time_call(hf_coreset.apply_scores, data, repo_id)
    yield "`prune(extend=run)`", time_call(hf_coreset.prune, data, extend=run, output_dir=f"extended-{row_count}")
    yield "`hf-coreset --help`", time_command("--help")


def main():
    with TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ |= MockHub().get_environment() | {"HF_HOME": directory}
        import hf_coreset
        from tests.support import factories

        for name in hf_coreset.__all__:  # Trigger the lazy imports before any call is timed.
            getattr(hf_coreset, name)
        factories.make_resnet().save_pretrained("model")
        print_header("Seconds", *(f"{row_count:,} rows" for row_count in ROW_COUNTS))
        for results in zip(*map(time_interfaces, ROW_COUNTS), strict=True):
            names, durations = zip(*results, strict=True)
            print_row(names[0], *(f"{seconds:.2f}" for seconds in durations))


if __name__ == "__main__":
    main()
