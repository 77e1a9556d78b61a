"""Each option takes effect, or causes a warning or an error."""

import warnings
from pathlib import Path

import datasets
import numpy as np
import pytest
import transformers
from huggingface_hub import constants

from hf_coreset import CoresetError, audit, compare, score, select
from hf_coreset.errors import CoresetWarning
from hf_coreset.option_parsing import merge_option_layers, parse_options
from hf_coreset.options import CompareOptions
from hf_coreset.scoring import preprocessing
from tests.support import factories
from tests.support.models import cache_commit

RANDOM_VALUES = np.random.default_rng(0).random((2, 100), np.float32)
TABLE = datasets.Dataset.from_dict({"id": range(100), "label": [0, 1] * 50})
SCORED = TABLE.add_column("el2n", RANDOM_VALUES[0])


def write_recipe(text):
    Path("recipe.yaml").write_text(text)
    return "recipe.yaml"


@pytest.mark.parametrize(
    ("recipe", "options", "expected_row_count"),
    [
        ("keep_rows: 5", {"keep": 0.7}, 70),
        ("keep_rows: 5", {"keep": 0.5}, 50),
        ("keep_rows: 5", {"keep": None}, 5),
        ("keep: 0.2", {"keep_rows": 5}, 5),
        ("keep: 0.2", {"keep_rows": None}, 20),
        ("keep: 0.2", {"keep": None}, 20),
    ],
)
def test_explicit_size_overrides_the_recipe(recipe, options, expected_row_count):
    assert len(select(SCORED, config=write_recipe(recipe), **options)) == expected_row_count


@pytest.mark.parametrize(("recipe", "options"), [("keep: 0.5\nkeep_rows: 5", {}), ("", {"keep": 0.7, "keep_rows": 5})])
def test_two_sizes_in_one_layer_are_rejected(recipe, options):
    with pytest.raises(CoresetError, match="Pass one of them"):
        select(SCORED, config=write_recipe(recipe), **options)


def test_explicit_model_overrides_the_recipes_target_model_in_compare():
    options = parse_options(CompareOptions, {"config": write_recipe("target_model: old"), "model": "new"})
    assert (options.model, options.target_model) == ("new", None)


@pytest.fixture
def optimizers(monkeypatch):
    """The class name and peak learning rate of each optimizer that a Trainer creates."""
    records = []
    create_optimizer = transformers.Trainer.create_optimizer

    def record_optimizer(*args, **kwargs):
        optimizer = create_optimizer(*args, **kwargs)
        records.append((type(optimizer).__name__.lower(), optimizer.param_groups[0]["lr"]))
        return optimizer

    monkeypatch.setattr(transformers.Trainer, "create_optimizer", record_optimizer)
    return records


@pytest.mark.parametrize(
    ("options", "expected"), [({}, ("adamw", 1e-3)), ({"optim": "sgd", "learning_rate": 0.05}, ("sgd", 0.05))]
)
def test_probe_trains_with_the_recorded_optimizer(options, expected, model, optimizers):
    score(factories.make_dataset(18), probe=True, model=model, image_size=16, epochs=3, output_dir="run", **options)
    recorded = factories.read_manifest("run")["options"]
    assert optimizers == [expected] == [(recorded["optim"], recorded["learning_rate"])]


@pytest.mark.parametrize(
    ("command", "name", "value"),
    [(compare, "epochs", 3), (compare, "optim", "sgd"), (compare, "budget", "steps"), (select, "budget", "steps")],
)
def test_probe_target_warns_about_optimizer_options_and_budget(command, name, value):
    warnings.simplefilter("error", CoresetWarning)
    with pytest.raises(CoresetWarning, match=f"^--{name} has no effect on --probe"):
        command("run", keep="auto", probe=True, **{name: value})


@pytest.mark.parametrize(
    ("options", "ignored_flag"),
    [
        ({"probe": True, "augmentation": "crop-flip"}, "--augmentation"),
        ({"probe": True, "fit": "crop"}, "--fit"),
        ({"probe": True, "feature_model": "other"}, "--model"),
        ({"probe": True, "feature_size": 32}, "--image-size"),
        ({"scores": "el2n", "window": 2}, "--window"),
        ({"scores": "du", "score_epoch": 1}, "--score-epoch"),
    ],
)
def test_score_warns_about_an_option_without_effect(options, ignored_flag, quick, no_training):
    warnings.simplefilter("error", CoresetWarning)  # Stops the command there. pytest restores the filters.
    with pytest.raises(CoresetWarning, match=f"^{ignored_flag} has no effect"):
        score(factories.make_dataset(18), **quick | options)


def test_select_warns_only_about_parameters_of_another_strategy():
    with pytest.warns(CoresetWarning, match="--skip-hardest has no effect"):
        select(SCORED, skip_hardest=0.2)
    with pytest.warns(CoresetWarning, match="--beta-c has no effect"):
        select(SCORED, strategy="ccs", beta_c=2)
    with warnings.catch_warnings(action="error", category=CoresetWarning):
        select(SCORED, strategy="ccs", skip_hardest=0.2)
        select(SCORED, config=write_recipe("skip_hardest: 0.2"))


@pytest.fixture
def default_backbone(repo_id, monkeypatch):
    """The cached snapshot of a tiny model, which replaces the default backbone."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(preprocessing, "choose_default_backbone", lambda *args: (repo_id, 16))
    return cache_commit(repo_id, "a" * 40, seed=0)


def test_corrupt_default_backbone_is_reported_and_not_replaced(default_backbone, quick):
    (default_backbone / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(CoresetError, match="Cannot load the model me/"):
        score(factories.make_dataset(18), **quick)


def test_invalid_feature_size_does_not_replace_the_default_backbone(default_backbone, quick):
    factories.make_vit(image_size=16, patch_size=8).save_pretrained(default_backbone)
    with pytest.raises(CoresetError, match="cannot take 4 px"):
        score(factories.make_dataset(18), feature_size=4, **quick)
    with pytest.raises(CoresetError, match=r"--feature-size 16\.$"):
        audit(factories.make_dataset(18), feature_size=4)


@pytest.mark.parametrize(
    ("missing_file", "reason"), [("config.json", "cannot be reached"), ("model.safetensors", "model.safetensors")]
)
def test_unavailable_default_backbone_is_replaced_with_the_reason(
    missing_file, reason, default_backbone, quick, capsys
):
    (default_backbone / missing_file).unlink()
    score(factories.make_dataset(18), output_dir="run", **quick)
    assert factories.read_manifest("run")["backbone"]["name"] == quick["model"]
    assert reason in capsys.readouterr().out


@pytest.mark.parametrize("column", ["urdu", "prix_du", "is_grand", "residual", "traum", "model_variability"])
def test_user_column_is_not_taken_for_a_score(column):
    values = RANDOM_VALUES[1].astype(float)
    with pytest.raises(CoresetError, match="needs the score"):
        select(TABLE.add_column(column, values), keep=0.5)
    assert list(select(SCORED.add_column(column, values), keep=0.5)["id"]) == list(select(SCORED, keep=0.5)["id"])


def test_several_user_columns_do_not_outvote_a_real_score():
    table = SCORED.add_column("model_confidence", RANDOM_VALUES[1]).add_column("model_variability", RANDOM_VALUES[1])
    assert list(select(table, keep=0.5)["id"]) == list(select(SCORED, keep=0.5)["id"])


@pytest.mark.parametrize(("prefix", "name"), [("new_", "du"), ("new_", "grand"), ("new", "el2n")])
def test_prefix_of_a_single_score_is_found(prefix, name):
    table = TABLE.add_column(prefix + name, RANDOM_VALUES[0]).add_column("urdu", RANDOM_VALUES[1])
    expected = select(TABLE.add_column(name, RANDOM_VALUES[0]), keep=0.5)
    assert list(select(table, keep=0.5)["id"]) == list(expected["id"])


def test_mistyped_prefix_does_not_hide_the_audit_flags():
    audited = SCORED.add_column("audit_flag", ["blank"] + [None] * 99)
    with pytest.raises(CoresetError, match="column_prefix='typo_'"):
        select(audited, keep=0.5, column_prefix="typo_")


def test_later_layer_overrides_and_other_commands_options_are_ignored():
    options = merge_option_layers(CompareOptions, {"epochs": 2, "seeds": 5, "runs": 3}, {"epochs": 4})
    assert options.get_explicit_values(CompareOptions) == {"epochs": 4, "seeds": 5}
    with pytest.raises(CoresetError, match="--epochs should be greater than or equal to 1, but it is 0"):
        merge_option_layers(CompareOptions, {"epochs": 2}, {"epochs": 0})
