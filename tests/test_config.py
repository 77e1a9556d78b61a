import pytest

from hf_coreset.config import PROBE_LEARNING_RATE, ScoringConfig, TrainingConfig
from hf_coreset.options import RunOptions
from hf_coreset.scoring.defaults import resolve_run_options


def test_resolved_options_give_a_complete_config(model):
    resolved = resolve_run_options(RunOptions(model=model, runs=2, scores=["du"]))
    config = ScoringConfig.from_options(resolved.options, resolved.model.revision)
    assert (config.training_count, config.scores, config.window, config.score_epochs) == (2, ("du",), 5, ())
    assert (config.training.epochs, config.training.dataloader_num_workers) == (10, 0)
    assert (config.training.network.image_size, config.training.network.revision) == (64, resolved.model.revision)


def test_probe_config_has_no_network():
    config = TrainingConfig.from_options(RunOptions(probe=True, epochs=3))
    assert (config.network, config.learning_rate, config.bf16) == (None, PROBE_LEARNING_RATE, False)


def test_unresolved_option_error_includes_its_name():
    with pytest.raises(ValueError, match="image_size"):
        TrainingConfig.from_options(RunOptions())
