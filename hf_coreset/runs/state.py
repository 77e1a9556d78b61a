"""An immutable snapshot of a scored run, with read access to the dataset that it was scored on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from hf_coreset.data.cache import Cache
from hf_coreset.data.provenance import Provenance
from hf_coreset.data.row_index import RowIndex
from hf_coreset.data.score_columns import to_nullable_array
from hf_coreset.data.soft_label_column import SoftLabelTable
from hf_coreset.data.source import DatasetSource
from hf_coreset.data.targets import Classes, Targets
from hf_coreset.errors import CoresetError
from hf_coreset.formatting import format_list
from hf_coreset.preprocessing.results import PreprocessedSplit
from hf_coreset.runs.layout import DEFAULT_CORESET_NAME, SOURCE_DIRECTORY, add_coreset_suffix
from hf_coreset.runs.manifest import Manifest
from hf_coreset.runs.score_table import USER_SCORE_PREFIX, ScoreTable, set_columns
from hf_coreset.runs.split_artifacts import DUPLICATE_GROUPS_FILE, SplitArtifacts


@dataclass(frozen=True, eq=False)
class RunDataset:
    """The source is opened on first use, because many commands need only what the run stores about it."""

    run_directory: Path
    provenance: Provenance
    moved_to: str | None  # The `--source` option.
    open_source: Callable[["RunDataset"], DatasetSource]
    fitted_soft_labels: dict[str, SoftLabelTable] = field(default_factory=dict)  # A cache for `load_soft_labels`.
    _indexes: dict[str, RowIndex] = field(default_factory=dict)

    @cached_property
    def source(self) -> DatasetSource:
        """The dataset itself. Raises `CoresetError` if it is missing or has changed."""
        return self.open_source(self)

    @property
    def artifacts(self) -> SplitArtifacts:
        return SplitArtifacts(self.run_directory)

    @property
    def location(self) -> str:
        if self.provenance.kind == "memory":
            return self.moved_to or str(self.run_directory / SOURCE_DIRECTORY)
        return self.moved_to or self.provenance.location or ""

    @property
    def is_missing(self) -> bool:
        return self.provenance.kind != "hub" and not self.moved_to and not Path(self.location).exists()

    def check_unchanged(self) -> None:
        """Raise `CoresetError` if a local dataset has changed. A Hub dataset is pinned to a commit."""
        if self.provenance.kind != "hub" and not self.is_missing:
            _ = self.source

    def load_index(self, split: str) -> RowIndex:
        if split not in self._indexes:
            self._indexes[split] = self.artifacts.load_index(split) or self.source.load_index(split)
        return self._indexes[split]

    def load_file_paths(self, split: str) -> list[str]:
        """Return each image's path within the dataset, or "" if it has none."""
        return self.load_index(split).display_paths

    def load_features(self, split: str) -> PreprocessedSplit | None:
        return self.artifacts.load_preprocessed(split, "features")


@dataclass(frozen=True, eq=False)
class RunState:
    """The `replace_*` methods return a new state, which only `RunStore` can save."""

    manifest: Manifest
    table: ScoreTable
    dataset: RunDataset

    @property
    def directory(self) -> Path:
        return self.dataset.run_directory

    @property
    def split(self) -> str:
        return self.manifest.source.split

    @property
    def classes(self) -> Classes:
        return self.manifest.source.classes

    @property
    def provenance(self) -> Provenance:
        return self.manifest.source.origin

    def get_coreset_mask(self, name: str | None) -> np.ndarray | None:
        """Return the rows of the coreset `name`, or None if it is the default coreset and was never selected."""
        column = add_coreset_suffix("in_coreset", name, "_")
        if (name or DEFAULT_CORESET_NAME) in self.manifest.coresets and self.table.has_column(column):
            return self.table.arrow[column].to_numpy()
        if name not in (None, DEFAULT_CORESET_NAME):
            names = format_list([*self.manifest.coresets])
            raise CoresetError(f"{self.directory} has no coreset named {name!r}, only: {names}.")
        return None

    def get_sampled_row_indices(self) -> np.ndarray | None:
        """Return the rows that `--max-rows` sampled, or None if the run has all rows."""
        if (self.manifest.options.max_rows or np.inf) >= (self.table.original_targets.strata >= 0).sum():
            return None
        unreadable_rows = np.array([entry.row for entry in self.manifest.unreadable], np.int64)
        return np.union1d(np.flatnonzero(self.table.usable_mask), unreadable_rows)

    def load_targets(self, split: str) -> Targets:
        return self.table.targets if split == self.split else self.dataset.source.read_targets(split)

    def load_duplicate_groups(self, split: str) -> np.ndarray:
        if split == self.split:
            return self.table.get_integers("copy_group")
        if not self.manifest.is_audited:
            return np.full(len(self.dataset.load_index(split)), -1)
        return self.dataset.artifacts.load_groups(split, DUPLICATE_GROUPS_FILE)

    def replace_columns(self, columns: Mapping[str, pa.Array | pa.ChunkedArray]) -> Self:
        return replace(self, table=ScoreTable(set_columns(self.table.arrow, columns), self.classes))

    def replace_user_score(self, name: str, values: np.ndarray) -> Self:
        return self.replace_columns({USER_SCORE_PREFIX + name: to_nullable_array(values)})

    def replace_manifest_fields(self, **values: Any) -> Self:
        return replace(self, manifest=self.manifest.replace_fields(**values))

    def replace_cache(self, cache: Cache) -> Self:
        source = self.dataset.source.replace_cache(cache)
        return replace(self, dataset=replace(self.dataset, open_source=lambda _: source))
