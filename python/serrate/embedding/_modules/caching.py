"""The split module's side of its row cache: its buffers, FBGEMM's methods, and when to flush."""

import logging
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from serrate.embedding._modules import storage
from serrate.embedding._modules.base import EmbeddingModule
from serrate.embedding._modules.cache import LOCK, Cache
from serrate.embedding._modules.cache_plan import CacheOptions, CachePlan
from serrate.embedding._modules.cache_stats import Statistics
from serrate.embedding._modules.enums import (
    EmbeddingLocation,
    RecordCacheMetrics,
    UVMCacheStatsIndex,
)
from serrate.embedding._modules.layout import require
from serrate.embedding._modules.optimizers import Settings
from serrate.embedding._modules.segments import lay_out_segments
from serrate.embedding._modules.tracing import uncompiled
from serrate.embedding._modules.watched import Watched, watch

_caches: "weakref.WeakSet[Cache]" = weakref.WeakSet()


def _not_loaded(plan: CachePlan) -> tuple[str, ...]:
    """So a checkpoint's cache may have another size or precision. LFU's counts are by row."""
    names = "cache_index_table_map", "lxu_cache_state", "lxu_cache_weights"
    return *names, "lxu_cache_locking_counter", *(() if plan.is_lfu else ("lxu_state",))


def flush_every_cache() -> None:
    """For whoever hands views of the tables straight to C++, where they are not watched."""
    for cache in list(_caches):
        cache.flush()


class CachingModule(EmbeddingModule):
    """Its cached tables and their states are watched, so any use of them flushes the cache."""

    _cache: Cache | None = None
    _cache_plan: CachePlan | None = None
    _settings: Settings
    lxu_cache_state: Tensor

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: object = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> None:
        """Fetches a batch's rows on the current stream, so that its forward pass need not.

        Whatever streams the passes run on wait for it, so `forward_stream` is not needed.
        """
        if self._cache_plan is not None:
            uncompiled(self._prefetch)(indices, offsets, batch_size_per_feature_per_rank)

    def flush(self) -> None:
        """Writes back the cached rows that have changed, and empties the cache."""
        if self._cache is not None:
            self._cache.flush()

    def reset_cache_states(self) -> None:
        """Flushes, and also forgets how often each row was used."""
        if self._cache is not None:
            self._cache.flush()
            self._cache.forget_counts()

    def get_cache_miss_counter(self) -> Tensor:
        """The batches that had a miss, and their distinct misses."""
        if self._cache_plan is None:
            return torch.zeros(2, dtype=torch.int64, device=self.current_device)
        return self._counts("cache_miss_counter")

    def get_table_wise_cache_miss(self) -> Tensor:
        """The distinct misses of each feature."""
        return self._counts("table_wise_cache_miss")

    def get_uvm_cache_stats(self, use_local_cache: bool = False) -> Tensor:
        """By `UVMCacheStatsIndex`: the totals, or the last batch's counts."""
        require(
            self.gather_uvm_cache_stats,
            "gather_uvm_cache_stats should be set to true to access uvm cache stats.",
        )
        return self._counts("local_uvm_cache_stats" if use_local_cache else "uvm_cache_stats")

    def reset_uvm_cache_stats(self) -> None:
        self.get_uvm_cache_stats().zero_()
        self.get_uvm_cache_stats(use_local_cache=True).zero_()
        self._printed_stats = [0] * len(UVMCacheStatsIndex)

    def print_uvm_cache_stats(self, use_local_cache: bool = False) -> None:
        """Logs the means per batch since it last did so, or the last batch's counts."""
        counts = self.get_uvm_cache_stats(use_local_cache).tolist()
        if not use_local_cache:
            earlier, self._printed_stats = self._printed_stats, counts
            counts = [now - then for now, then in zip(counts, earlier, strict=True)]
        num_calls, *others = counts
        names = [index.name.removeprefix("num_") for index in UVMCacheStatsIndex][1:]
        means = {name: count / max(num_calls, 1) for name, count in zip(names, others, strict=True)}
        logging.getLogger("serrate").info("uvm_cache_stats=%s", {"N_called": num_calls, **means})

    def _prefetch(self, ids: Tensor, offsets: Tensor, batch_sizes: list[list[int]] | None) -> None:
        if not self._is_settled:
            self._settle_for_a_call()
        if self._cache is not None:
            self._cache.check_is_bound_to(self._tensor)
            layout = self._layout.feature_dims, self._layout.is_pooled
            bags = ids, offsets, *lay_out_segments(offsets, batch_sizes, *layout)
            self._cache.prefetch(bags, self._shared_lookup.reports_faults)

    def _register_cache(
        self, options: CacheOptions, metrics: Sequence[bool] | None, gathers_stats: bool | None
    ) -> None:
        """In the order of FBGEMM's `state_dict`."""
        layout, weights = self._layout, self._parts[0]
        self.cache_algorithm, self.prefetch_pipeline = options.algorithm, options.prefetch_pipeline
        self.record_cache_metrics = RecordCacheMetrics(*metrics or (False, False))
        self.gather_uvm_cache_stats = bool(gathers_stats)
        by_feature = self.record_cache_metrics.record_tablewise_cache_miss
        self._add_zeros("table_wise_cache_miss", len(layout.table_of) if by_feature else 0)
        if gathers_stats:
            self._add_zeros("uvm_cache_stats", len(UVMCacheStatsIndex))
            self._add_zeros("local_uvm_cache_stats", len(UVMCacheStatsIndex), dtype=torch.int32)
            self.reset_uvm_cache_stats()

        tables = zip(layout.rows, weights.placements, strict=True)
        if not any(rows and place == EmbeddingLocation.MANAGED_CACHING for rows, place in tables):
            return self._add_zeros("lxu_cache_weights", 0, 0, dtype=weights.dtype)
        plan = self._cache_plan = CachePlan(layout, self._parts, options, self.current_device)
        self.total_cache_hash_size, self.max_D_cache = plan.num_rows, plan.width
        self._describe(
            "cache_hash_size_cumsum", [*layout.per_feature(plan.first_rows), plan.num_rows]
        )
        for name, shape, dtype, is_saved in plan.buffers(plan.num_sets):
            self._add_zeros(name, *shape, dtype=dtype, is_saved=is_saved)
        return None

    def _start_cache(self, plan: CachePlan) -> None:
        last_features = {table: feature for feature, table in enumerate(self._layout.table_of)}
        with torch.inference_mode():
            for table, first_row in enumerate(plan.first_rows):
                if first_row >= 0:
                    rows = slice(first_row, first_row + self._layout.rows[table])
                    self._tensor("cache_index_table_map")[rows] = last_features[table]
        if self._cache is None:
            self._cache = Cache(plan, self._layout, self._parts[0], self._settings)
            _caches.add(self._cache)
        for name in ("weights", *plan.states):
            self._watch(f"{name}_uvm", self._cache)
        # It is weak, so that dropping the module frees its tables at once.
        statistics = weakref.WeakMethod(self._statistics)
        self._cache.statistics = lambda: (statistics() or (lambda: None))()
        self._cache.bind(self._tensor)

    def _watch(self, name: str, cache: Cache) -> None:
        buffer = self._tensor(name)
        if isinstance(buffer, Watched) and buffer.watcher is not cache:
            # Two caches in front of one table would each miss the other's updates.
            buffer = storage.copy_of(buffer, is_on_host=name in self._buffers_on_host)
        self._parameters.pop(name, None)
        self._buffers[name] = watch(buffer, cache)

    def _counts(self, name: str) -> Tensor:
        """A prefetch on another stream may be adding to them."""
        if self._cache is not None:
            self._cache.hand_over()
        return self._tensor(name)

    def _statistics(self) -> Statistics | None:
        gathers = self.gather_uvm_cache_stats
        counts_misses, by_feature = self.record_cache_metrics
        if not (gathers or counts_misses or by_feature):
            return None
        return Statistics(
            latest=self._tensor("local_uvm_cache_stats") if gathers else None,
            totals=self._tensor("uvm_cache_stats") if gathers else None,
            misses=self._tensor("cache_miss_counter") if counts_misses else None,
            misses_by_feature=self._tensor("table_wise_cache_miss") if by_feature else None,
        )

    def _constant_names(self) -> Collection[str]:
        return *super()._constant_names(), "cache_index_table_map"

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if self._cache_plan is not None and isinstance(value, Tensor) and name in self._buffers:
            self._is_settled = False

    def reset_parameters(self) -> None:
        with LOCK:
            if self._cache is not None:
                self._cache.forget()
            super().reset_parameters()
        if self.gather_uvm_cache_stats:
            self.reset_uvm_cache_stats()

    def _adopt(self) -> None:
        """A loader's cache is not taken over, but the rows in it override the tables."""
        plan, tags, rows = self._cache_plan, None, None
        if plan is not None and not any(self._tensor(n).is_meta for n in self._learned_names()):
            self.flush()
            if not self._is_own("lxu_cache_state"):
                tags, rows = self._tensor("lxu_cache_state"), self._tensor("lxu_cache_weights")
            for name, shape, dtype, is_saved in plan.buffers(plan.num_sets):
                if (name in _not_loaded(plan) or not is_saved) and not self._is_own(name):
                    self._buffers[name] = torch.empty(shape, dtype=dtype, device="meta")
        super()._adopt()
        self._write_back(tags, rows)

    def _is_own(self, name: str) -> bool:
        return self._cache is not None and self._cache.is_bound_to(name, self._tensor(name))

    def _write_back(self, tags: Tensor | None, rows: Tensor | None) -> None:
        if self._cache is None or tags is None or rows is None or tags.is_meta or rows.is_meta:
            return
        # Tags that a loader has merely allocated repeat a row, or name none.
        held = tags[tags != -1]
        if len(held.unique()) == len(held) and held.lt(self.total_cache_hash_size).all():
            self._cache.write_back_saved(tags, rows)

    def _settle(self) -> None:
        with LOCK if self._cache_plan else nullcontext():
            self.flush()
            super()._settle()
            if self._cache_plan is not None and self._is_settled:
                self._start_cache(self._cache_plan)
            elif self.current_device.type == "meta":
                self._cache = None
            if "_shared_lookup" in vars(self):
                self._shared_lookup.cache = self._cache

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        with LOCK if self._cache_plan else nullcontext():
            self.flush()
            return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        return {**super().__getstate__(), "_cache": None}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        self.flush()
        super()._save_to_state_dict(destination, prefix, *args)
        if self._cache is not None:
            # A checkpoint may be read into these tensors, and its tags must not go live.
            destination[f"{prefix}lxu_cache_state"] = torch.full_like(self.lxu_cache_state, -1)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        if self._cache_plan is None:
            return super()._load_from_state_dict(state_dict, prefix, *args)
        names = _not_loaded(self._cache_plan)
        own = {prefix + name: self._tensor(name) for name in names if prefix + name in state_dict}
        tags, rows = (state_dict.get(f"{prefix}lxu_cache_{name}") for name in ("state", "weights"))
        errors: list[str] = args[-1]
        num_errors = len(errors)
        with LOCK:
            self.flush()
            super()._load_from_state_dict({**state_dict, **own}, prefix, *args)
            if len(errors) == num_errors:
                self._write_back(tags, rows)
        return None
