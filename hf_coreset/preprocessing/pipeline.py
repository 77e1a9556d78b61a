"""One pass over the shards of a split, which stores their resized pixels and features in the cache.

A streamed shard is downloaded for this pass and deleted after it.
"""

import itertools
import os
import warnings
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hf_coreset.console import create_progress_bar, logger
from hf_coreset.data.row_index import RowIndex
from hf_coreset.data.shards import Shard, fetch_shards
from hf_coreset.data.source import DatasetSource
from hf_coreset.distributed import get_process_count, get_process_index, run_on_all_processes, run_on_main_process
from hf_coreset.images.decoding import Shape
from hf_coreset.images.value_ranges import ValueRange, combine_image_ranges
from hf_coreset.preprocessing import stages
from hf_coreset.preprocessing.results import OnDemandArray, PreprocessedSplit
from hf_coreset.preprocessing.stages import OutputSpec
from hf_coreset.storage import check_disk_space


def preprocess_split(
    source: DatasetSource,
    split: str,
    outputs: list[OutputSpec],
    row_indices: np.ndarray | None = None,
    value_range: ValueRange | None = None,
) -> list[PreprocessedSplit]:
    """Return one result for each of `outputs`, for the sorted `row_indices` of `split`, or for all rows if None.

    `value_range` scales images with more than 8 bits, and defaults to their combined range. Pixels that exceed the
    cache limit are decoded whenever they are read.
    """
    row_count = source.splits[split].estimated_row_count if row_indices is None else len(row_indices)
    # A streamed dataset has no random access, so its pixels must be stored.
    max_bytes = np.inf if source.provenance.is_streamed else run_on_main_process(source.cache.compute_size_limit)
    is_too_large = [not output.embedder and output.dtype.itemsize * row_count > max_bytes for output in outputs]
    # Storing one pixel for each image still identifies the unreadable rows.
    stored_outputs = [OutputSpec(Shape(1)) if is_too_large[index] else output for index, output in enumerate(outputs)]
    results = ShardProcessor(source, split, stored_outputs, row_indices).process_split(value_range)
    for output, result in itertools.compress(zip(outputs, results, strict=True), is_too_large):
        logger.info(f"The images of {split!r} exceed the cache, so they are decoded in every epoch. See --cache-gb.")
        images = source.splits[split].to_dataset().select_columns([source.image_column])
        index = source.load_index(split).table.combine_chunks()
        result.paths = []
        result.on_demand_array = OnDemandArray(images, output.shape, result.value_range, split, index)
    return results


@dataclass
class ShardTask:
    shard: Shard
    hashes: Any = None  # Of the images in `row_mask`. None until the shard has been indexed.
    row_mask: np.ndarray | None = None  # None selects all rows.
    value_range: ValueRange | None = None  # Set only for the second pass over a shard with high-depth images.


@dataclass
class ShardProcessor:
    """Runs the stages on the shards of `split` for which the cache lacks one of `outputs`."""

    source: DatasetSource
    split: str
    outputs: list[OutputSpec]
    row_indices: np.ndarray | None

    def process_split(self, value_range: ValueRange | None) -> list[PreprocessedSplit]:
        """Process all shards. Those with high-depth images are processed again with the range of the entire split."""
        tasks = self._create_tasks()
        self._reserve_disk_space(tasks)
        self._distribute_tasks(tasks)
        if high_depth_tasks := [task for task in tasks if self._read_metadata(task)[0]["deep"]]:
            ranges = [image_range for task in high_depth_tasks for image_range in self._read_metadata(task)[0]["deep"]]
            value_range = value_range or combine_image_ranges(ranges)
            for task in high_depth_tasks:
                task.value_range = value_range
            self._distribute_tasks(high_depth_tasks)
        return self._collect_results(tasks, value_range)

    def _create_tasks(self) -> list[ShardTask]:
        shards = self.source.splits[self.split].shards
        if self.row_indices is None and self.split not in self.source.indexes:
            return list(map(ShardTask, shards))  # They are indexed during the pass, so a stream is downloaded once.
        index = self.source.load_index(self.split)
        rows = np.arange(len(index))
        row_mask = np.ones(len(index), bool) if self.row_indices is None else np.isin(rows, self.row_indices)
        boundaries = np.cumsum(index.count_rows_per_shard(len(shards)))
        parts = zip(shards, np.split(index.hashes, boundaries), np.split(row_mask, boundaries), strict=False)
        return [ShardTask(shard, hashes[mask], mask) for shard, hashes, mask in parts]

    def _reserve_disk_space(self, tasks: list[ShardTask]) -> None:
        cache = self.source.cache
        rows_per_shard = self.source.splits[self.split].estimated_row_count // max(1, len(tasks))
        pending_tasks = itertools.filterfalse(self._is_cached, tasks)
        row_count = sum(rows_per_shard if task.hashes is None else len(task.hashes) for task in pending_tasks)
        required_bytes = row_count * sum(output.dtype.itemsize for output in self.outputs)
        for output in self.outputs:
            for path in output.reuse_index.preprocessed.paths if output.reuse_index else ():
                cache.reserve_entry(path.parent.name)  # The pixels of the extended run are read after the eviction.
        cache.evict_to_fit(required_bytes)
        check_disk_space(cache.root, required_bytes, "The cache", "Free disk space, or pass another --cache-dir.")

    def _distribute_tasks(self, tasks: list[ShardTask]) -> None:
        """Divide `tasks` among all processes. Machines with separate caches then process the shards that they lack."""
        if get_process_count() > 1:
            for group_size in (get_process_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
                run_on_all_processes(partial(self._run_tasks, tasks[get_process_index() % group_size :: group_size]))
        run_on_all_processes(partial(self._run_tasks, tasks))

    def _run_tasks(self, tasks: list[ShardTask]) -> None:
        tasks = [task for task in tasks if not self._is_cached(task)]
        if not tasks:
            return
        action = "Embedding" if any(output.embedder for output in self.outputs) else "Decoding"
        total = None if any(task.hashes is None for task in tasks) else sum(len(task.hashes) for task in tasks)
        with create_progress_bar(f"{action} {self.split}", total=total, unit="row") as bar, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")
            for shard, task in zip(fetch_shards([task.shard for task in tasks]), tasks, strict=True):
                if task.hashes is None:
                    task.hashes = RowIndex(self.source.build_shard_index(self.split, shard)).hashes
                self._run_stages(task, bar)

    def _run_stages(self, task: ShardTask, progress_bar: Any) -> None:
        cache = self.source.cache
        keyed_outputs = zip(self._compute_keys(task), self.outputs, strict=True)
        missing = {key: output for key, output in keyed_outputs if not cache.read_metadata(key)}
        if not missing:  # Keys depend on content, so another dataset may have had the same images.
            return
        outputs = list(missing.values())
        reused_rows = np.stack([output.find_reused_rows(task.hashes) for output in outputs])
        split = self.source.splits[self.split]
        decode_mask = (reused_rows < 0).any(axis=0)
        files = stages.read_batches(split, task.shard, str(self.source.image_column), task.row_mask, decode_mask)
        decoded = stages.decode_batches(files, [output.shape for output in outputs], task.value_range)
        with closing(files), closing(decoded):  # After an error, release the shard's file before it is deleted.
            embedded = stages.embed_batches(decoded, outputs, reused_rows)
            stages.write_batches(embedded, missing, len(task.hashes), cache, progress_bar)

    def _collect_results(self, tasks: list[ShardTask], value_range: ValueRange | None) -> list[PreprocessedSplit]:
        rows = np.arange(len(self.source.load_index(self.split))) if self.row_indices is None else self.row_indices
        results = [PreprocessedSplit(rows, [], {}, value_range) for _ in self.outputs]
        start = 0
        for task in tasks:
            for result, key, metadata in zip(results, self._compute_keys(task), self._read_metadata(task), strict=True):
                result.unreadable_reasons |= {int(rows[start + row]): reason for row, reason in metadata["unreadable"]}
                result.embedding_seconds += metadata["seconds"]
                result.paths.append(self.source.cache.root / key / stages.ARRAY_FILE)
            start += len(task.hashes)
        return results

    def _is_cached(self, task: ShardTask) -> bool:
        if task.hashes is None and (table := self.source.find_shard_index(task.shard)) is not None:
            task.hashes = RowIndex(table).hashes
        return task.hashes is not None and all(self._read_metadata(task))

    def _read_metadata(self, task: ShardTask) -> list[Any]:
        """Return the metadata of the cache entry for each output, or None where the entry is missing."""
        return [self.source.cache.read_metadata(key) for key in self._compute_keys(task)]

    def _compute_keys(self, task: ShardTask) -> list[str]:
        return [output.compute_key(task.hashes, task.value_range) for output in self.outputs]
