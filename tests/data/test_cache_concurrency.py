"""Concurrent writes to the cache. Spawned processes import this module, so it must not import torch."""

import multiprocessing

from hf_coreset.data.cache import Cache


def add_entries(root, barrier):
    cache = Cache(root, 10**9)
    for key in (f"{index:032x}" for index in range(1000)):
        with cache.add_entry(key, {}) as directory:
            (directory / "file").write_text(key)
            barrier.wait(timeout=60)
        assert (root / key / "file").read_text() == key


def test_processes_can_add_equal_entries_concurrently(tmp_path):
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(2)
    processes = [context.Process(target=add_entries, args=[tmp_path, barrier]) for _ in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
