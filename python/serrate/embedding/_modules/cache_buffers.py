"""Joins a row cache to its module's buffers, which a loader may have replaced."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from serrate.embedding._modules import storage
from serrate.embedding._modules.cache import Cache
from serrate.embedding._modules.cache_stats import Statistics
from serrate.embedding._modules.state import State, tensor_of
from serrate.embedding._modules.watched import Watched, watch


def attach(cache: Cache, module: nn.Module, state: State) -> None:
    """From now on, any use of the cached tables and their states flushes the cache."""
    for name in (f"{part}_uvm" for part in ("weights", *cache.plan.states)):
        buffer = tensor_of(module, name)
        if isinstance(buffer, Watched) and buffer.watcher is not cache:
            # Two caches in front of one table would each miss the other's updates.
            buffer = storage.copy_of(buffer, is_on_host=name in state.on_host)
        module._parameters.pop(name, None)
        module._buffers[name] = watch(buffer, cache)
    cache.bind(partial(tensor_of, module), _statistics_of(module))


def discard_foreign(cache: Cache, module: nn.Module) -> tuple[Tensor | None, Tensor | None]:
    """Discards a cache that a loader assigned. Its tags and rows override the tables'."""

    def is_foreign(name: str) -> bool:
        return not cache.is_bound_to(name, tensor_of(module, name))

    tags = rows = None
    if is_foreign("lxu_cache_state"):
        tags, rows = tensor_of(module, "lxu_cache_state"), tensor_of(module, "lxu_cache_weights")
    for slot in cache.plan.slots():
        if (slot.name in cache.plan.not_loaded or not slot.is_saved) and is_foreign(slot.name):
            module._buffers[slot.name] = torch.empty(slot.shape, dtype=slot.dtype, device="meta")
    return tags, rows


def _statistics_of(module: Any) -> Statistics | None:
    gathers = module.gather_uvm_cache_stats
    counts_misses, by_feature = module.record_cache_metrics
    if not (gathers or counts_misses or by_feature):
        return None
    return Statistics(
        latest=module.local_uvm_cache_stats if gathers else None,
        totals=module.uvm_cache_stats if gathers else None,
        misses=module.cache_miss_counter if counts_misses else None,
        misses_by_feature=module.table_wise_cache_miss if by_feature else None,
    )
