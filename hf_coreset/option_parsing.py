"""Merge and validate the options from keywords, flags and recipes."""

__lazy_modules__ = ["yaml", "hf_coreset.algorithms.scores", "hf_coreset.algorithms.strategies"]

from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from hf_coreset.algorithms.scores import get_history_scores, get_snapshot_fields
from hf_coreset.algorithms.strategies import STRATEGIES
from hf_coreset.errors import CoresetError, warn
from hf_coreset.formatting import format_flag
from hf_coreset.options import (
    COMMAND_OPTIONS,
    OPTIMIZER_OPTIONS,
    SIZE_OPTIONS,
    CompareOptions,
    Options,
    PruneOptions,
    RunOptions,
    ScoringOptions,
    SelectionOptions,
    SelectOptions,
)


def merge_option_layers[Merged: Options](options_class: type[Merged], *layers: Mapping[str, Any]) -> Merged:
    """Return the validated options of `options_class`. A later layer wins, and names of other classes are ignored."""
    values = {name: value for layer in layers for name, value in layer.items() if name in options_class.model_fields}
    try:
        return options_class(**values)
    except ValidationError as error:
        details = error.errors()[0]
        name = str(details["loc"][0])
        requirement = details["msg"].removeprefix("Input ").removeprefix("String ").removeprefix("Value error, ")
        description = options_class.model_fields[name].description
        message = f"{format_flag(name)} {requirement}, but it is {details['input']!r} ({name}: {description})."
        raise CoresetError(message) from None


def parse_options[Parsed: Options](options_class: type[Parsed], explicit_values: Mapping[str, Any]) -> Parsed:
    """Merge `explicit_values` over the recipe that their `config` names, and reject unknown names."""
    for name in explicit_values:
        if name not in options_class.model_fields:
            raise CoresetError(_describe_unknown_option(name, list(options_class.model_fields)))
    recipe = read_recipe(explicit_values["config"]) if explicit_values.get("config") else {}
    recipe = {name: value for name, value in recipe.items() if name in options_class.model_fields}
    # An explicit option also replaces any other recipe option that would take precedence over it.
    if options_class is CompareOptions and "model" in explicit_values:
        recipe.pop("target_model", None)
    size = _get_size_options(explicit_values) or _get_size_options(recipe)
    if len(size) > 1:
        raise CoresetError("--keep and --keep-rows both give the coreset's size. Pass one of them.")
    other_values = {name: value for name, value in {**recipe, **explicit_values}.items() if name not in SIZE_OPTIONS}
    options = merge_option_layers(options_class, other_values, size)
    options._argument_names = frozenset(explicit_values)
    return options


def _get_size_options(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in SIZE_OPTIONS if values.get(name) is not None}


def read_recipe(path: str | Path) -> dict[str, Any]:
    """Read a flat YAML file, which may hold the options of any command, and `dataset`."""
    try:
        recipe = yaml.safe_load(Path(path).read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise CoresetError(f"Cannot read the recipe {path}: {' '.join(str(error).split())}") from None
    if not isinstance(recipe, dict):
        raise CoresetError(f"Expected lines such as `keep: 0.5` in {path}, found a {type(recipe).__name__}.")
    recipe = {str(name).replace("-", "_"): value for name, value in recipe.items()}
    valid_names = ["dataset", *(name for options in COMMAND_OPTIONS.values() for name in options.model_fields)]
    for name in recipe:
        if name not in valid_names:
            raise CoresetError(f"{path}: {_describe_unknown_option(name, valid_names)}")
    return recipe


def _describe_unknown_option(name: str, valid_names: list[str]) -> str:
    if commands := [command for command, options in COMMAND_OPTIONS.items() if name in options.model_fields]:
        return f"The option {name!r} does not apply here. It belongs to {', '.join(commands)}."
    matches = get_close_matches(name.lower(), valid_names, n=1)
    advice = f"Did you mean {matches[0]!r}?" if matches else "See hf-coreset --help."
    return f"There is no option {name!r}. {advice}"


def warn_about_ineffective_options(options: Options) -> None:
    """Name each explicit option that another option disables. A recipe's are exempt: it serves several commands."""
    for name, reason in _find_ineffective_options(options).items():
        if name in options._argument_names and getattr(options, name) not in (None, False):
            warn(f"{format_flag(name)} has no effect {reason}.")


def _find_ineffective_options(options: Options) -> dict[str, str]:
    """Map each option that would be ignored to the reason."""
    reasons: dict[str, str] = {}
    if isinstance(options, RunOptions | CompareOptions) and options.probe:
        names = ["low_resolution"]
        names += ["augmentation"] if options.augmentation != "none" else []
        names += ["fit"] if options.fit != "whole" else []
        reasons |= dict.fromkeys(names, "on --probe, whose frozen backbone sees each uncropped image once")
    if isinstance(options, CompareOptions | SelectOptions | PruneOptions) and options.probe:
        names = ["budget", *(OPTIMIZER_OPTIONS if isinstance(options, CompareOptions) else ())]
        reasons |= dict.fromkeys(names, "on --probe, which is trained to convergence on every subset")
    if isinstance(options, RunOptions) and options.probe:
        if options.feature_model not in (None, options.model):
            reasons["model"] = "on the scores of --probe, which uses --feature-model"
        is_model_probed = "model" in options.model_fields_set and not options.feature_model
        if options.image_size != (options.feature_size or (options.image_size if is_model_probed else None)):
            reasons["image_size"] = "on the scores of --probe, which uses --feature-size"
    if isinstance(options, ScoringOptions):
        if not get_history_scores(options.scores):
            reasons |= dict.fromkeys(["window", "clean_view"], "without du among --scores")
        if not get_snapshot_fields(options.scores):
            reasons["score_epoch"] = "without el2n or grand among --scores"
    if isinstance(options, CompareOptions) and options.target_model not in (None, options.model):
        reasons["model"] = "in compare when --target-model is given"
    # With --extend, the strategy may still come from the previous run.
    if isinstance(options, SelectionOptions) and (options.strategy or not getattr(options, "extend", None)):
        for option_name in ("skip_hardest", "beta_c"):
            strategies = [name for name, strategy in STRATEGIES.items() if option_name in strategy.option_names]
            if options.strategy not in strategies:
                reasons[option_name] = f"unless --strategy is {' or '.join(strategies)}"
    return reasons
