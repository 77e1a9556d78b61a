import inspect
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

import hf_coreset
from hf_coreset import CoresetError, select
from hf_coreset.cli import main, parse_command_line
from hf_coreset.formatting import format_command, format_flag
from hf_coreset.options import COMMAND_OPTIONS
from hf_coreset.training import jobs
from tests.support import factories


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["me/no-such-dataset"], "was not found"),
        (["./no/such/directory"], "was not found"),
        (["data", "--label-column", "nope"], "no column 'nope'"),
        (["data", "--keep", "50"], "--keep should be less than or equal to 1"),
        (["data", "--keep", "half"], "--keep should be a valid number"),
        (["data", "--keep", "nan"], "--keep should be"),
        (["data", "--keep", "0.001"], "keeps none"),
        (["data", "--by", "nope"], "no numeric column"),
        (["data", "--scores", "el2n", "--strategy", "beta"], "needs the score dual"),
        (["data", "--window", "3"], "window must be from 2 to 2"),
        (["data", "--public"], "--push-to-hub"),
        (["data", "--tolerance", "2"], "--keep auto"),
        (["data", "--keep", "clean", "--no-audit"], "--no-audit"),
        (["data", "--keep", "0.5", "--keep-rows", "3"], "Pass one of them"),
        (["data", "--keep-rows", "37"], "36 usable rows"),
        (["data", "--splits", "test"], "no split 'test'"),
        (["data", "--group-column", "site"], "no column 'site'"),
        (["data", "--decisions", "nope.csv"], "nope.csv is missing"),
        (["data", "--extend", "nowhere"], "no run.json"),
        (["data", "--batch_size", "8"], "unrecognized"),
        (["data", "--scores", "nope"], "--scores should be 'du', 'el2n' or 'grand', but it is 'nope'"),
        (["data", "--nope"], "unrecognized"),
        (["data", "--config", "nope.yaml"], "Cannot read the recipe"),
        ([], "Expected a dataset"),
    ],
)
def test_invalid_input_prints_one_error_line_before_training(words, expected, quick, no_training, capsys):
    factories.write_class_directories("data")
    assert main(["prune", *words, *factories.format_flags(quick)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and expected in line


def test_flags_override_recipe_in_any_order():
    Path("recipe.yaml").write_bytes(
        b"\xef\xbb\xbfdataset: me/x\r\nepochs: 7\r\nlearning-rate: 1e-3\r\nkeep: 0.2\r\nfrom_scratch: true\r\n"
    )
    recipe = ["--config", "recipe.yaml"]
    flags = ["--epochs=4", "--no-from-scratch", "--batch-size", "8"]
    for words in (recipe + flags, flags + recipe):
        _, arguments, options, _ = parse_command_line(["score", *words])
        assert arguments == ["me/x"]
        assert (options.epochs, options.from_scratch, options.learning_rate, options.batch_size) == (4, False, 0.001, 8)


def test_misspelled_recipe_option_error_suggests_name(capsys):
    Path("recipe.yaml").write_text("epoch: 7\n")
    assert main(["score", "data", "--config", "recipe.yaml"]) == 2
    assert "Did you mean 'epochs'" in capsys.readouterr().err


@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_help_lists_every_option(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    text = capsys.readouterr().out
    assert all(format_flag(name) in text for name in COMMAND_OPTIONS[command].model_fields)


@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_function_signature_and_docstring_list_every_option(command):
    function = getattr(hf_coreset, command)
    for name, field in COMMAND_OPTIONS[command].model_fields.items():
        assert name in inspect.signature(function).parameters and field.description in function.__doc__


def test_inapplicable_option_is_rejected(run):
    for scored, option in (
        (run, {"label_column": "x"}),
        (factories.make_dataset(), {"name": "x"}),
        (run, {"epochs": 2}),
    ):
        with pytest.raises(CoresetError, match=next(iter(option)).replace("_", ".")):
            select(scored, **option)


@pytest.mark.parametrize("command", ["compare", "report", "load_run", "load_dynamics"])
def test_dataset_passed_as_run_raises_coreset_error(command):
    with pytest.raises(CoresetError, match="path of a run directory, found a Dataset"):
        getattr(hf_coreset, command)(factories.make_dataset(3))


def test_coreset_warnings_are_printed(quick, capsys):
    shuffled = factories.replace_column(factories.make_dataset(300), "label", [row // 3 % 3 for row in range(300)])
    shuffled.save_to_disk("data")
    assert main(["score", "data", "--no-audit", *factories.format_flags(quick | {"learning_rate": 1e-9})]) == 0
    assert "warning: The model performs near chance level" in capsys.readouterr().err


def test_rank_variable_without_process_group_does_not_silence_output(run, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "1")
    assert main(["select", str(run), "--keep", "0.1"]) == 0 and "Kept 6 of 60" in capsys.readouterr().out


def test_commands_are_quoted_for_windows(monkeypatch):
    monkeypatch.setattr("hf_coreset.formatting.ON_WINDOWS", True)
    line = format_command("select", r"C:\my runs\a", r"runs\b", "a&b")
    assert line == r'hf-coreset select "C:\my runs\a" runs\b "a&b"'


def test_commands_without_training_do_not_import_torch(run):
    script = f"""
import sys
from hf_coreset.cli import main
try:
    main(["prune", "--help"])
except SystemExit:
    pass
assert not {{"numpy", "datasets"}} & set(sys.modules)
assert main(["select", {str(run)!r}, "--keep", "0.3"]) == main(["report", {str(run)!r}]) == 0
assert main(["export", {str(run)!r}, "out"]) == main(["inspect", "out"]) == 0
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    assert "Kept 18 of 60" in factories.run_python("-c", script).stdout


def test_prune_prints_few_lines_and_no_library_output(quick):
    factories.write_class_directories("data")
    process = factories.run_python("-m", "hf_coreset", "prune", "data", "--keep", 0.5, *factories.format_flags(quick))
    lines = process.stdout.splitlines()
    assert len(lines) <= 13 and "Kept 18 of 36" in process.stdout and lines[-1] == "Next: hf-coreset compare runs/data"
    assert all("%|" in line for line in process.stderr.replace("\x1b[A", "").splitlines() if line.strip())


def test_keyboard_interrupt_message_explains_how_to_continue(quick, monkeypatch, capsys):
    def raise_interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr(jobs, "build_trainer", raise_interrupt)
    factories.write_class_directories("data")
    assert main(["score", "data", "--output-dir", "run", *factories.format_flags(quick)]) == 130
    assert main(["select", "run"]) == 2
    assert capsys.readouterr().err.count("again to continue") == 2


def run_with_closed_stdout(*arguments):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as pipe:
        command = [sys.executable, "-m", "hf_coreset", *map(str, arguments)]
        return subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True, timeout=300)


def test_closed_pipe_prints_no_error_and_the_command_finishes(run):
    Path("decisions.csv").write_text("row,action\n0,drop\n")
    for arguments in (["--help"], ["select", run, "--keep", 0.1, "--decisions", "decisions.csv"]):
        process = run_with_closed_stdout(*arguments)
        assert (process.returncode, process.stderr) == (0, "")
    assert sum(factories.read_score_table(run)["in_coreset"]) == 6


def test_logger_level_silences_python_output(run, capsys, caplog):
    select(run, keep=0.1)
    assert "Kept 6 of 60" in capsys.readouterr().out
    with caplog.at_level(logging.WARNING, "hf_coreset"):
        select(run, keep=0.2)
    assert capsys.readouterr().out == ""
