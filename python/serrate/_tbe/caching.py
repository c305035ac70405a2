"""The split module's side of its row cache: its buffers, FBGEMM's methods, and when to flush."""

import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from serrate._tbe.base import EmbeddingModule
from serrate._tbe.cache import Cache, uncompiled
from serrate._tbe.cache_plan import CacheOptions, CachePlan
from serrate._tbe.cache_stats import Statistics
from serrate._tbe.enums import EmbeddingLocation, RecordCacheMetrics, UVMCacheStatsIndex
from serrate._tbe.layout import require

_with_caches: "weakref.WeakSet[CachingModule]" = weakref.WeakSet()

#: What a checkpoint has of these is not loaded, so its cache may have another size or precision.
_NOT_LOADED = (
    "cache_index_table_map",
    "lxu_cache_state",
    "lxu_cache_weights",
    "lxu_cache_locking_counter",
)


def flush_every_cache() -> None:
    """For whoever is about to use views that were taken earlier."""
    for module in list(_with_caches):
        module.flush()


class CachingModule(EmbeddingModule):
    """Whatever shows the tables or replaces them flushes the cache first."""

    stochastic_rounding: bool
    _cache_plan: CachePlan | None = None

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: object = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Fetches a batch's rows on the current stream, so that its forward pass need not.

        Whatever streams the passes run on wait for it, so `forward_stream` is not needed.
        """
        if self._cache is not None:
            sizes = batch_size_per_feature_per_rank
            segments = (
                ([], 0) if sizes is None else self._lookup.segments(offsets, sizes, None, None)
            )
            uncompiled(self._cache.prefetch)((indices, offsets, *segments))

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
        return self._start_cache(plan)

    def _start_cache(self, plan: CachePlan) -> None:
        """It starts empty, and trusts nothing that its buffers hold."""
        device = self.current_device
        self._renew_on(device, [buffer.name for buffer in plan.buffers(plan.num_sets)])
        if device.type == "meta":
            self._cache = None
            return
        last_features = {table: feature for feature, table in enumerate(self._layout.table_of)}
        for table, first_row in enumerate(plan.first_rows):
            if first_row >= 0:
                rows = slice(first_row, first_row + self._layout.rows[table])
                self._tensor("cache_index_table_map")[rows] = last_features[table]
        # A captured graph has the addresses of the old one's tensors.
        if self._cache is None or self._cache.replaced_buffer():
            self._cache = Cache(self, plan, self._layout, self._parts[0])
        self._cache.forget()
        _with_caches.add(self)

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

    def _clear_cache(self) -> None:
        """Back to how it was constructed."""
        self.reset_cache_states()
        for name in ("cache_miss_counter", "lxu_cache_locking_counter", "table_wise_cache_miss"):
            if name in self._buffers:
                self._tensor(name).zero_()
        if self.gather_uvm_cache_stats:
            self.reset_uvm_cache_stats()

    def _settle(self) -> None:
        super()._settle()
        if self._cache_plan is not None:
            self._start_cache(self._cache_plan)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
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
            destination[f"{prefix}lxu_cache_state"] = self._tensor("lxu_cache_state").clone()

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        if self._cache_plan is None:
            return super()._load_from_state_dict(state_dict, prefix, *args)
        self.flush()
        names = _NOT_LOADED if self._cache_plan.is_lfu else (*_NOT_LOADED, "lxu_state")
        own = {prefix + name: self._tensor(name) for name in names if prefix + name in state_dict}
        errors: list[str] = args[-1]
        num_errors = len(errors)
        super()._load_from_state_dict({**state_dict, **own}, prefix, *args)
        tags, rows = (state_dict.get(f"{prefix}lxu_cache_{name}") for name in ("state", "weights"))
        if self._cache is None or tags is None or rows is None:
            return None
        if len(errors) == num_errors and not tags.is_meta:
            self._cache.write_back_saved(tags, rows)
        return None
