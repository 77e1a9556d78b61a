"""The `inspect` command, and the dataset summary that every command prints first."""

import json

from datasets import DatasetDict

from hf_coreset import inspect
from hf_coreset.data.inspection import describe_dataset
from tests.support import factories
from tests.support.downloads import LAYOUTS, ROOT, open_source, write_file, write_images


def test_inspect_shows_splits_classes_and_excluded_files(capsys):
    LAYOUTS["intel_scenes"]()
    write_images("seg_train/seg_train/gull/extra{n}.jpg", 2)
    write_file("notes.pdf", "to do")
    description = inspect(ROOT)
    assert capsys.readouterr().out.splitlines() == [
        "data: images in image, labels in label; 3 classes (gull, tern, wren)",
        "  seg_train: 14 rows, training",
        "  seg_pred: 4 rows (all unlabelled), carried along",
        "  seg_test: 6 rows, evaluation",
        "  Excluded as neither images nor label files: 1 file (notes.pdf)",
        "",
        "class  seg_train  seg_test",
        "gull   6          2",
        "tern   4          2",
        "wren   4          2",
    ]
    assert json.loads(json.dumps(description)) == description
    assert description["splits"]["seg_train"]["class_counts"] == {"gull": 6, "tern": 4, "wren": 4}


def test_split_without_training_classes_is_not_used_for_evaluation():
    write_images("train/{c}/{n}.jpg")
    write_images("test/{c}/{n}.jpg", classes=("owl", "jay"))
    assert describe_dataset(open_source())[2] == "  test: 12 rows, carried along"


def test_eval_split_option_marks_an_evaluation_split():
    source = open_source(
        DatasetDict(train=factories.make_dataset(12), test=factories.make_dataset(6), extra=factories.make_dataset(3))
    )
    assert describe_dataset(source)[2:] == ["  test: 6 rows, evaluation", "  extra: 3 rows, carried along"]
    assert describe_dataset(source, "extra")[2:] == ["  test: 6 rows, evaluation", "  extra: 3 rows, evaluation"]


def test_multi_label_dataset_is_reported(capsys):
    LAYOUTS["labels_joined_by_spaces"]()
    description = inspect(ROOT)
    assert description["multi_label"] and "multi-label" in capsys.readouterr().out
    assert description["splits"]["train"]["class_counts"] == {"gull": 4, "tern": 6, "wren": 4}


def test_hub_dataset_is_counted_without_downloading_it(hub, repo_id):
    factories.make_splits().push_to_hub(repo_id)
    assert inspect(repo_id)["splits"]["test"]["class_counts"] == dict.fromkeys(factories.CLASS_NAMES, 6)
    source = open_source(repo_id)
    assert describe_dataset(source)[1:] == ["  train: 60 rows, training", "  test: 18 rows, evaluation"]
    assert not any(split.is_local for split in source.splits.values())


def test_inspect_loads_no_model():
    LAYOUTS["cub"]()
    program = "import sys, hf_coreset; hf_coreset.inspect('data'); print({'torch', 'transformers'} & set(sys.modules))"
    assert factories.run_python("-c", program).stdout.splitlines()[-1] == "set()"
