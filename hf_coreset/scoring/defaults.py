"""Resolve the defaults of a run's options from the dataset, the model and the hardware."""

from typing import NamedTuple

from hf_coreset.algorithms.schedule import plan_schedule
from hf_coreset.devices import should_use_cpu
from hf_coreset.images.networks import Network, build_network, resolve_network_defaults
from hf_coreset.images.pretrained import resolve_model_name, resolve_model_revision
from hf_coreset.options import DEFAULT_EPOCHS, RunOptions
from hf_coreset.runs.manifest import Manifest, ModelRecord
from hf_coreset.training.probe import apply_probe_defaults, check_probe_options

RESOLVED_OPTION_NAMES = ("epochs", "window", "score_epoch", "image_size", "fit", "learning_rate", "bf16")


class ResolvedOptions(NamedTuple):
    options: RunOptions
    defaults: list[str]  # The names of the options that were unset.
    score_epochs: tuple[int, ...]  # `options.score_epoch` is the last of them.
    model: ModelRecord
    network: Network | None  # For size and time estimates. None for a linear probe.

    def apply_to(self, manifest: Manifest) -> Manifest:
        """Return `manifest` with these options, and with the values that were resolved together with them."""
        values = {"options": self.options, "defaults": self.defaults, "model": self.model}
        return manifest.replace_fields(**values, score_epochs=list(self.score_epochs))


def check_schedule(options: RunOptions) -> None:
    """Reject `options` that cannot train. This needs no dataset, so it can precede a long download."""
    check_probe_options(options)
    plan_schedule(options.epochs or DEFAULT_EPOCHS, options.scores, options.window, options.score_epoch)


def resolve_run_options(options: RunOptions) -> ResolvedOptions:
    """Resolve the unset `options`. Raise if the model is unusable."""
    defaults = [name for name in RESOLVED_OPTION_NAMES if getattr(options, name) is None]
    epochs = options.epochs or DEFAULT_EPOCHS
    schedule = plan_schedule(epochs, options.scores, options.window, options.score_epoch)
    values = options.get_values(RunOptions)
    values |= {"epochs": epochs, "window": schedule.window, "score_epoch": max(schedule.score_epochs, default=None)}
    values |= {name: resolve_model_name(values[name]) for name in ("model", "feature_model") if values[name]}
    if options.probe:
        if "model" in options.model_fields_set and not options.feature_model:
            values |= {"feature_model": values["model"], "feature_size": options.feature_size or options.image_size}
        model = ModelRecord(name=values["feature_model"] or "the default backbone")
        return ResolvedOptions(apply_probe_defaults(RunOptions(**values)), defaults, schedule.score_epochs, model, None)
    model = ModelRecord(name=values["model"], revision=resolve_model_revision(values["model"]))
    network = build_network(RunOptions(**values), 2, options.seed, model.revision)  # The class count may be unknown.
    values |= resolve_network_defaults(options, network, should_use_cpu(options))
    return ResolvedOptions(RunOptions(**values), defaults, schedule.score_epochs, model, network)
