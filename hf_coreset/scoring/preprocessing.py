"""Decode and embed the images that a run needs, reusing what it or the previous run has stored."""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hf_coreset.config import TrainingConfig
from hf_coreset.console import logger
from hf_coreset.data.source import DatasetSource
from hf_coreset.devices import should_use_cpu
from hf_coreset.distributed import run_on_all_processes
from hf_coreset.errors import CoresetError
from hf_coreset.images.backbone import Backbone, choose_default_backbone, load_backbone
from hf_coreset.images.decoding import DECODER_VERSION, Shape
from hf_coreset.images.pretrained import ModelUnavailableError, resolve_model_name
from hf_coreset.options import DEFAULT_MODEL, RunOptions
from hf_coreset.preprocessing.pipeline import OutputSpec, preprocess_split
from hf_coreset.preprocessing.results import PreprocessedSplit, ReuseIndex
from hf_coreset.runs.manifest import Backbone as BackboneRecord
from hf_coreset.runs.manifest import Manifest
from hf_coreset.runs.split_artifacts import OutputName
from hf_coreset.runs.state import RunState
from hf_coreset.runs.store import RunStore
from hf_coreset.scoring.validation import find_unreadable_rows


class RunInputs(NamedTuple):
    pixels: PreprocessedSplit | None  # Of the training split. None unless a network is trained.
    features: dict[str, PreprocessedSplit]  # By split. Empty without an audit or a probe.


@dataclass
class RunPreprocessor:
    source: DatasetSource
    options: RunOptions  # Resolved, if `is_trained`.
    is_trained: bool = False
    previous: RunState | None = None  # The run that `--extend` names.
    _backbone: Backbone | None = None

    @property
    def pixel_shape(self) -> Shape | None:
        network = TrainingConfig.from_options(self.options).network if self.is_trained else None
        return Shape(network.image_size, network.fit) if network else None

    @property
    def embedded_splits(self) -> list[str]:
        if self.options.audit:
            return list(dict.fromkeys([self.source.split, *self.source.splits]))
        return [self.source.split] if self.options.probe else []

    def estimate_row_count(self, split: str) -> int:
        row_count = self.source.splits[split].estimated_row_count
        return min(row_count, self.options.max_rows or row_count) if split == self.source.split else row_count

    def get_backbone(self, record: BackboneRecord | None = None) -> Backbone:
        """Return the backbone in `record`, else the requested one, else the previous run's, else the default."""
        if record is None and self.previous and not (self.options.feature_model or self.options.feature_size):
            record = self.previous.manifest.backbone
        if record and (self._backbone is None or self._backbone.key != record.key):
            self._backbone = load_backbone(record.name, record.size, self.options, record.revision)
            if self._backbone.key != record.key:
                raise CoresetError(f"The weights of {record.name} have changed since they were used. Start a new run.")
        self._backbone = self._backbone or self._load_new_backbone()
        return self._backbone

    def fill_cache(self) -> None:
        """Preprocess the training split before the run exists, so that one download yields labels and images."""
        specs = self._plan_outputs(self.source.split, None, needs_pixels=True, needs_features=True)
        preprocess_split(self.source, self.source.split, list(specs.values()))

    def preprocess_splits(self, store: RunStore, sampled_rows: np.ndarray | None, needs_pixels: bool) -> RunInputs:
        """Preprocess each split, store its features in the run, and record the results in the manifest."""
        start_time = time.perf_counter()
        manifest = store.load_manifest()
        pixels = None
        features = {}
        unreadable_rows = manifest.unreadable
        # The scores depend on the value range that training used. Without scores, an old decoder's range is dropped.
        is_range_fixed = manifest.timings.runs or _load_stored_features(store, self.source.split)
        value_range = manifest.value_range if is_range_fixed else None
        for split in dict.fromkeys([self.source.split, *self.embedded_splits]):
            stored_features = _load_stored_features(store, split) if manifest.backbone else None
            specs = self._plan_outputs(split, manifest.backbone, needs_pixels, needs_features=not stored_features)
            outputs = {}
            if specs:
                row_indices = sampled_rows if split == self.source.split else None
                results = preprocess_split(self.source, split, list(specs.values()), row_indices, value_range)
                outputs = dict(zip(specs, results, strict=True))
                if split == self.source.split:
                    pixels = outputs.get("pixels")
                    value_range = results[0].value_range
                    unreadable_rows = find_unreadable_rows(self.source, results[0])
                store.execute(partial(self._save_outputs, store, split, outputs))
            if split in self.embedded_splits:
                features[split] = stored_features or outputs["features"]
        if value_range and value_range != manifest.value_range:
            black, white = value_range
            logger.info(f"Images with over 8 bits are scaled from {black:g} (black) to {white:g} (white).")
        # Features from the cache count with the time that computing them took.
        seconds = max(time.perf_counter() - start_time, sum(output.embedding_seconds for output in features.values()))

        def record_results(manifest: Manifest) -> Manifest:
            if self._backbone and not manifest.backbone:
                record = BackboneRecord.model_validate(self._backbone, from_attributes=True)
                manifest = manifest.replace_fields(backbone=record)
            manifest = manifest.replace_timings(preparation=max(manifest.timings.preparation, seconds))
            return manifest.replace_fields(unreadable=unreadable_rows, value_range=value_range)

        store.update_manifest(record_results)
        return RunInputs(pixels, features)

    def _load_new_backbone(self) -> Backbone:
        options = self.options
        if options.feature_model:
            return load_backbone(resolve_model_name(options.feature_model), options.feature_size, options)
        row_count = sum(map(self.estimate_row_count, self.source.splits))
        name, size = choose_default_backbone(row_count, should_use_cpu(options))
        try:
            return load_backbone(name, options.feature_size or size, options)
        except ModelUnavailableError as error:
            if options.model == DEFAULT_MODEL and not self.is_trained:
                raise CoresetError(f"{error} Or name a backbone that you have, with --feature-model.") from None
            logger.info(str(error))
        fallback_name = Path(options.model).name
        logger.info(f"{name} cannot be fetched, so the features come from {fallback_name}. See --feature-model.")
        return load_backbone(options.model, options.feature_size or options.image_size, options)

    def _plan_outputs(
        self, split: str, backbone_record: BackboneRecord | None, needs_pixels: bool, needs_features: bool
    ) -> dict[OutputName, OutputSpec]:
        specs: dict[OutputName, OutputSpec] = {}
        previous = self.previous.manifest if self.previous else None
        shape = self.pixel_shape
        if shape and needs_pixels and split == self.source.split:
            is_reusable = previous and (previous.options.image_size, previous.options.fit) == (shape.size, shape.fit)
            reuse_index = self._load_reuse_index(split, "pixels") if is_reusable else None
            specs["pixels"] = OutputSpec(shape, reuse_index=reuse_index)
        if needs_features and split in self.embedded_splits:
            backbone = self.get_backbone(backbone_record)
            has_same_backbone = previous and previous.backbone and previous.backbone.key == backbone.key
            reuse_index = self._load_reuse_index(split, "features") if has_same_backbone else None
            specs["features"] = OutputSpec.from_embedder(backbone, reuse_index)
        return specs

    def _load_reuse_index(self, split: str, output_name: OutputName) -> ReuseIndex | None:
        """Return None for images of over 8 bits, because new images may widen their value range."""
        if self.previous is None or self.previous.manifest.value_range:
            return None
        output = self.previous.dataset.artifacts.load_preprocessed(split, output_name)
        index = self.previous.dataset.artifacts.load_index(split)
        return ReuseIndex(output, index.hashes) if output and index and _is_current(output) else None

    def _save_outputs(self, store: RunStore, split: str, outputs: dict[OutputName, PreprocessedSplit]) -> None:
        if store.artifacts.load_index(split) is None:
            store.artifacts.save_index(split, self.source.load_index(split))
        for output_name, output in outputs.items():
            store.artifacts.save_preprocessed(split, output_name, output)


def _load_stored_features(store: RunStore, split: str) -> PreprocessedSplit | None:
    """Return None unless all processes can read the features, because they must all preprocess the same splits."""
    features = store.artifacts.load_preprocessed(split, "features")
    return features if all(run_on_all_processes(lambda: _is_current(features))) else None


def _is_current(output: PreprocessedSplit | None) -> bool:
    """Pixel hashes of different decoder versions cannot be compared."""
    return output is not None and output.decoder_version == DECODER_VERSION
