"""Process ranks, and work that one process does for all.

This module does not import torch: a process that has not imported it is not in a process group.
"""

import gc
import sys
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from functools import lru_cache
from typing import Any

_is_main_only = ContextVar("is_main_only", default=False)


def _get_distributed_module() -> Any:
    """Return `torch.distributed` if this process has joined a group, else None. `RANK` alone may be left over."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def get_process_count() -> int:
    return distributed.get_world_size() if (distributed := _get_distributed_module()) else 1


def get_process_index() -> int:
    return distributed.get_rank() if (distributed := _get_distributed_module()) else 0


def is_main_process() -> bool:
    return get_process_index() == 0


def run_on_all_processes[Result](function: Callable[[], Result]) -> list[Result]:
    """Call `function` in every process, with no timeout. Each gets all the results, or the first exception."""
    if get_process_count() == 1 or _is_main_only.get():
        return [function()]
    distributed = _get_distributed_module()
    outcomes: list[Any] = [None] * get_process_count()
    group = _get_long_timeout_group(distributed.group.WORLD)
    try:
        result = function()
    except Exception as error:
        distributed.all_gather_object(outcomes, (None, error), group)
        raise
    distributed.all_gather_object(outcomes, (result, None), group)
    if errors := [exception for _, exception in outcomes if exception is not None]:
        raise errors[0]
    return [value for value, _ in outcomes]


def run_on_main_process[Result](function: Callable[[], Result]) -> Result:
    """Call `function` in the main process only. Every process gets its result or exception. Calls may be nested."""

    def call_if_main() -> Any:
        token = _is_main_only.set(True)
        try:
            return function() if is_main_process() else None
        finally:
            _is_main_only.reset(token)

    return run_on_all_processes(call_if_main)[0]


@lru_cache(maxsize=1)
def _get_long_timeout_group(world: Any) -> Any:
    """NCCL aborts a process after a wait of ten minutes, and a download or an export can take hours."""
    return _get_distributed_module().new_group(backend="gloo", timeout=timedelta(days=30))


def leave_process_group() -> None:
    """Destroy the group. Its threads can otherwise abort an exiting process, and the launcher then kills the others."""
    if distributed := _get_distributed_module():
        _get_long_timeout_group.cache_clear()
        gc.collect()  # A finished Trainer still refers to the group.
        distributed.destroy_process_group()
