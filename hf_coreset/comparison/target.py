"""The target is the model that a coreset is meant for. Resolve its options, and preprocess its inputs."""

from dataclasses import dataclass
from typing import Any

from hf_coreset.config import TrainingConfig
from hf_coreset.data.source import DatasetSource
from hf_coreset.data.split_names import list_evaluation_splits
from hf_coreset.devices import should_use_cpu
from hf_coreset.images.backbone import Backbone, load_backbone
from hf_coreset.images.decoding import Shape
from hf_coreset.images.networks import build_network, resolve_network_defaults
from hf_coreset.images.pretrained import resolve_model_name, resolve_model_revision
from hf_coreset.option_parsing import merge_option_layers
from hf_coreset.options import DEFAULT_EPOCHS, DEFAULT_MODEL, CompareOptions, HoldoutOptions, TrainingOptions
from hf_coreset.preprocessing.pipeline import OutputSpec, preprocess_split
from hf_coreset.preprocessing.results import PreprocessedSplit
from hf_coreset.runs.manifest import Backbone as BackboneRecord
from hf_coreset.runs.state import RunState
from hf_coreset.training.probe import apply_probe_defaults, check_probe_options

# The options of scoring that another model does not inherit, and those that a probe does not inherit from a fine-tune.
MODEL_SPECIFIC_OPTIONS = ("learning_rate", "image_size", "bf16", "from_scratch", "low_resolution")
FINE_TUNING_OPTIONS = ("learning_rate", "optim", "bf16", "from_scratch", "low_resolution")


@dataclass(frozen=True)
class Target:
    """A network to fine-tune or, if `backbone` is set, a linear probe on its frozen features."""

    options: CompareOptions  # With all defaults resolved.
    revision: str | None
    backbone: Backbone | None


def get_scoring_values(run: RunState) -> dict[str, Any]:
    """Return the options of scoring that a target may inherit. Defaults that scoring resolved are resolved again."""
    options = run.manifest.options
    values = options.get_values(TrainingOptions) | options.get_values(HoldoutOptions) | {"probe": options.probe}
    excluded_names = [*run.manifest.defaults, "bf16", "use_cpu"]
    if options.eval_split in list_evaluation_splits(run.dataset.source.splits)[:1]:
        excluded_names.append("eval_split")  # Format version 1 recorded this default as if it were explicit.
    return {name: value for name, value in values.items() if name not in excluded_names}


def resolve_target_options(
    scoring_values: dict[str, Any], explicit_values: dict[str, Any], stored_backbone: BackboneRecord | None = None
) -> CompareOptions:
    """Merge `explicit_values` over the `scoring_values` that apply to the target.

    A probe defaults to the model and image size of `stored_backbone`, so that it can use the run's stored features.
    """
    is_probe = explicit_values.get("probe", False)
    backbone = stored_backbone if is_probe else None
    scoring_model = scoring_values.get("model", DEFAULT_MODEL)
    default_model = backbone.name if backbone else scoring_model
    model = explicit_values.get("target_model") or explicit_values.get("model", default_model)
    excluded_names = [] if is_same_model(model, scoring_model) else list(MODEL_SPECIFIC_OPTIONS)
    if is_probe and not scoring_values["probe"]:
        excluded_names += FINE_TUNING_OPTIONS
    inherited = {name: value for name, value in scoring_values.items() if name not in excluded_names}
    feature_size = {"image_size": backbone.size} if backbone and is_same_model(model, backbone.name) else {}
    target = {"model": model, "probe": is_probe}
    return merge_option_layers(CompareOptions, inherited, feature_size, explicit_values, target)


def is_same_model(first_name: str, second_name: str) -> bool:
    return resolve_model_name(first_name) == resolve_model_name(second_name)


def load_target(options: CompareOptions, class_count: int) -> Target:
    """Load the model to resolve the defaults that depend on it. Raise `CoresetError` if it cannot be trained."""
    check_probe_options(options)
    revision = resolve_model_revision(options.model)
    options = options.model_copy(update={"epochs": options.epochs or DEFAULT_EPOCHS})
    if options.probe:
        backbone = load_backbone(options.model, options.image_size, options, revision)
        options = apply_probe_defaults(options.model_copy(update={"image_size": backbone.size}))
        return Target(options, revision, backbone)
    network = build_network(options, class_count, options.seed, revision)
    defaults = resolve_network_defaults(options, network, should_use_cpu(options))
    return Target(options.model_copy(update=defaults), revision, None)


def load_inputs(run: RunState, target: Target, split: str, source: DatasetSource | None = None) -> PreprocessedSplit:
    """Return the pixels or features that `target` needs for `split` of the run's dataset, or of another `source`."""
    backbone = target.backbone
    row_indices = None
    if source is None:
        stored = run.manifest.backbone
        if backbone and stored and backbone.key == stored.key and (features := run.dataset.load_features(split)):
            return features
        source = run.dataset.source
        row_indices = run.get_sampled_row_indices() if split == run.split else None
    if network := TrainingConfig.from_options(target.options).network:
        output = OutputSpec(Shape(network.image_size, network.fit))
    else:
        assert backbone is not None, "A target without a network is a linear probe."
        output = OutputSpec.from_embedder(backbone)
    return preprocess_split(source, split, [output], row_indices, run.manifest.value_range)[0]
