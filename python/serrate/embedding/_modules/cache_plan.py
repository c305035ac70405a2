"""Decides how large a module's row cache is, and which buffers it takes."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from serrate._native import embedding as native
from serrate.embedding._modules.layout import Layout
from serrate.embedding._modules.offered import FLOATS, refuse_unless, require
from serrate.embedding._modules.state import Slot, constant
from serrate.embedding.enums import CacheAlgorithm, SparseType

#: The rest is for the allocator's rounding, and for a step's own tensors.
_MAX_SHARE_OF_MEMORY = 0.9


class CacheOptions(NamedTuple):
    """The constructor's arguments for the cache."""

    algorithm: CacheAlgorithm
    sets: int
    precision: SparseType | None
    prefetch_pipeline: bool
    load_factor: float = 0.0
    reserved_memory: float = 0.0


class CachePlan:
    def __init__(self, layout: Layout, options: CacheOptions, device: torch.device) -> None:
        self.layout, self._options, keys = layout, options, layout.cache_keys
        self.num_rows = keys.num_rows
        self.width = max(
            dim for dim, key in zip(layout.dims, keys.first_keys, strict=True) if key >= 0
        )
        self.precision = _cache_precision(options.precision, layout.config.precision)
        self.is_lfu = CacheAlgorithm(options.algorithm) == CacheAlgorithm.LFU
        #: The states that have a value for each column, and so would cross the bus.
        self.states = [part.name for part in layout.parts[1:] if len(part.shapes[0]) == 2]
        self.num_sets = (
            options.sets
            if options.sets > 0
            else sets_for(
                self.num_rows, options.load_factor, options.reserved_memory, device, self._bytes_for
            )
        )
        require(
            self.num_sets <= native.MAX_SETS,
            f"cache_sets must be at most 2^26, got {self.num_sets}",
        )
        #: A checkpoint's cache may have another size or precision. LFU's counts go by row.
        self.not_loaded = [
            "cache_index_table_map",
            "lxu_cache_state",
            "lxu_cache_weights",
            "lxu_cache_locking_counter",
            *([] if self.is_lfu else ["lxu_state"]),
        ]

    def options(self) -> dict[str, Any]:
        """Returns what a pickled module stores, which gives this very plan on any device."""
        algorithm = CacheAlgorithm(self._options.algorithm)
        return self._options._replace(
            algorithm=algorithm, sets=self.num_sets, precision=self.precision
        )._asdict()

    def slots(self, num_sets: int | None = None) -> Iterator[Slot]:
        """Yields FBGEMM's buffers in the order of its `state_dict`, and then ours."""
        layout, num_sets = self.layout, self.num_sets if num_sets is None else num_sets
        ways, rows = (num_sets, native.WAYS), (num_sets * native.WAYS, self.width)
        yield constant(
            "cache_hash_size_cumsum",
            [*layout.per_feature(layout.cache_keys.first_keys), self.num_rows],
        )
        yield Slot(
            "cache_index_table_map",
            (self.num_rows,),
            torch.int32,
            self.fill_with_features,
            is_constant=True,
        )
        yield Slot("lxu_cache_state", ways)
        yield Slot("lxu_cache_weights", rows, self.precision.as_dtype())
        yield Slot("lxu_state", (self.num_rows + 1,) if self.is_lfu else ways)
        yield Slot("cache_miss_counter", (2,))
        # It stays zero, since the stamps hold the rows that a batch still needs.
        yield Slot(
            "lxu_cache_locking_counter",
            ways if self._options.prefetch_pipeline else (0, 0),
            torch.int32,
        )
        yield Slot("_cache_changed", ways, torch.int32, is_saved=False)
        yield Slot("_cache_clock", (1,), is_saved=False)
        if self.is_lfu:
            yield Slot("_cache_stamps", ways, is_saved=False)
        for state in self.states:
            yield Slot(f"_cache_{state}", rows, torch.float32, is_saved=False)

    # Only this mode may write the buffers of a module that was made in it.
    @torch.inference_mode()
    def fill_with_features(self, feature_of_row: Tensor) -> None:
        layout = self.layout
        last_features = {table: feature for feature, table in enumerate(layout.table_of)}
        for table, feature in last_features.items():
            if (first_row := layout.cache_keys.first_keys[table]) >= 0:
                feature_of_row[first_row : first_row + layout.rows[table]] = feature

    def _bytes_for(self, num_sets: int) -> int:
        return sum(math.prod(slot.shape) * slot.dtype.itemsize for slot in self.slots(num_sets))


def sets_for(
    num_rows: int,
    load_factor: float,
    reserved_memory: float,
    device: torch.device,
    bytes_for: Callable[[int], int],
) -> int:
    """Returns the sets that hold this share of the rows, or as many as the device has room for."""
    require(load_factor > 0, f"cache_load_factor must be positive, got {load_factor}")
    wanted = min(max(-(-int(num_rows * load_factor) // native.WAYS), 1), native.MAX_SETS)
    if (left := _bytes_left(device)) is None:
        return wanted
    budget = int((left - reserved_memory) * _MAX_SHARE_OF_MEMORY)
    fixed, least = bytes_for(0), bytes_for(1)
    require(
        budget >= least,
        f"the cache needs at least {least} bytes of {device}, but may take only {budget} "
        "beside what is in use and cache_reserved_memory",
    )
    return min(wanted, (budget - fixed) // (least - fixed))


def _cache_precision(wanted: SparseType | None, of_tables: SparseType) -> SparseType:
    """A cache holds floats, also for INT8 tables."""
    if wanted is None or SparseType(wanted) == SparseType.INT8:
        return of_tables if of_tables in FLOATS else SparseType.FP32
    refuse_unless("cache_precision", SparseType(wanted), FLOATS)
    return SparseType(wanted)


def _bytes_left(device: torch.device) -> int | None:
    """Returns what PyTorch may still allocate on a GPU."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    reachable = min(free + torch.cuda.memory_reserved(device), allowed)
    return reachable - torch.cuda.memory_allocated(device)
