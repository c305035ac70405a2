"""Which rows a module's cache serves, how large it is, and which buffers it takes."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from serrate.embedding._modules.enums import CacheAlgorithm, EmbeddingLocation, SparseType
from serrate.embedding._modules.layout import Layout, Part, require
from serrate.embedding._modules.offered import FLOATS, refuse_unless

WAYS = 32
#: So that a location fits an int32.
MAX_SETS = 2**31 // WAYS
#: The rest is for the allocator's rounding, and for a step's own tensors.
_MAX_SHARE_OF_MEMORY = 0.9


class CacheOptions(NamedTuple):
    """The constructor's arguments."""

    algorithm: CacheAlgorithm
    load_factor: float
    sets: int
    reserved_memory: float
    precision: SparseType | None
    prefetch_pipeline: bool


class BufferPlan(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_saved: bool = True


def cache_dtype(precision: SparseType | None, table_dtype: torch.dtype) -> torch.dtype:
    """A cache holds floats, also for INT8 tables."""
    if precision is None or SparseType(precision) == SparseType.INT8:
        return torch.float32 if table_dtype == torch.uint8 else table_dtype
    refuse_unless("cache_precision", SparseType(precision), FLOATS)
    return SparseType(precision).as_dtype()


class CachePlan:
    def __init__(
        self, layout: Layout, parts: Sequence[Part], options: CacheOptions, device: torch.device
    ) -> None:
        is_cached = [place == EmbeddingLocation.MANAGED_CACHING for place in parts[0].placements]
        rows = [count * wanted for count, wanted in zip(layout.rows, is_cached, strict=True)]
        *firsts, self.num_rows = 0, *accumulate(rows)
        #: Per table, counting the cached ones alone. It is -1 for the others.
        self.first_rows = [
            at if wanted else -1 for at, wanted in zip(firsts, is_cached, strict=True)
        ]
        self.width = max(dim for dim, wanted in zip(layout.dims, is_cached, strict=True) if wanted)
        self.dtype = cache_dtype(options.precision, parts[0].dtype)
        self.is_lfu = CacheAlgorithm(options.algorithm) == CacheAlgorithm.LFU
        #: The states that have a value for each column, and so would cross the bus.
        self.states = [part.name for part in parts[1:] if len(part.shapes[0]) == 2]
        self._has_locks = options.prefetch_pipeline
        self.num_sets = options.sets if options.sets > 0 else self._sets_for(options, device)
        require(self.num_sets <= MAX_SETS, f"cache_sets must be at most 2^26, got {self.num_sets}")

    def buffers(self, num_sets: int) -> Iterator[BufferPlan]:
        """FBGEMM's, in the order of its `state_dict`, and then ours."""
        ways, rows = (num_sets, WAYS), (num_sets * WAYS, self.width)
        yield BufferPlan("cache_index_table_map", (self.num_rows,), torch.int32)
        yield BufferPlan("lxu_cache_state", ways, torch.int64)
        yield BufferPlan("lxu_cache_weights", rows, self.dtype)
        yield BufferPlan("lxu_state", (self.num_rows + 1,) if self.is_lfu else ways, torch.int64)
        yield BufferPlan("cache_miss_counter", (2,), torch.int64)
        # It stays zero: the stamps hold the rows that a batch still needs.
        yield BufferPlan(
            "lxu_cache_locking_counter", ways if self._has_locks else (0, 0), torch.int32
        )
        yield BufferPlan("_cache_changed", ways, torch.int32, is_saved=False)
        yield BufferPlan("_cache_clock", (1,), torch.int64, is_saved=False)
        if self.is_lfu:
            yield BufferPlan("_cache_stamps", ways, torch.int64, is_saved=False)
        for state in self.states:
            yield BufferPlan(f"_cache_{state}", rows, torch.float32, is_saved=False)

    def _bytes_for(self, num_sets: int) -> int:
        return sum(torch.Size(b.shape).numel() * b.dtype.itemsize for b in self.buffers(num_sets))

    def _sets_for(self, options: CacheOptions, device: torch.device) -> int:
        load_factor = options.load_factor
        require(load_factor > 0, f"cache_load_factor must be positive, got {load_factor}")
        wanted = min(max(-(-int(self.num_rows * load_factor) // WAYS), 1), MAX_SETS)
        if (left := _bytes_left(device)) is None:
            return wanted
        budget = int((left - options.reserved_memory) * _MAX_SHARE_OF_MEMORY)
        fixed, least = self._bytes_for(0), self._bytes_for(1)
        require(
            budget >= least,
            f"the cache needs at least {least} bytes of {device}, but may take only {budget} "
            "beside what is in use and cache_reserved_memory",
        )
        return min(wanted, (budget - fixed) // (least - fixed))


def _bytes_left(device: torch.device) -> int | None:
    """What PyTorch may still allocate on a GPU."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    reachable = min(free + torch.cuda.memory_reserved(device), allowed)
    return reachable - torch.cuda.memory_allocated(device)
