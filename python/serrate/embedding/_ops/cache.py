"""The row cache's ops. Those that may round at random get their seed here, from PyTorch.

A *row* is an id's number among the `H` rows of all cached tables. The cache has `C` sets of 32
ways, and a way's *location* is `32 * set + way`.
"""

from typing import Any

import torch
from torch import Tensor

from serrate import _native
from serrate._core import public
from serrate._core.registry import native_op

_FBGEMM = public.Replaces(
    "fbgemm", "[Ties repeat, and bfloat16 and INT8 tables work](cache.md#the-ops)"
)


def _no_result(*args: Any) -> None:
    return None


def _fake_linearize(first_rows: Tensor, ids: Tensor, *rest: Any) -> Tensor:
    return first_rows.new_empty(ids.numel(), dtype=torch.int64)


def _fake_find_uncached(rows: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.numel(), dtype=torch.int32), rows.new_empty(rows.numel())


look_up = native_op("_lxu_cache_lookup", _no_result)
_lru_populate = native_op("_lru_cache_populate", _no_result)
_lfu_populate = native_op("_lfu_cache_populate", _no_result)
_flush = native_op("_lxu_cache_flush", _no_result)


def seed_for(tables: Tensor, source: torch.dtype, is_stochastic: bool) -> Tensor | None:
    """Draws a seed for stochastic rounding, if rows of dtype `source` lose bits in `tables`."""
    if not is_stochastic or tables.dtype in (torch.float32, source):
        return None
    return torch.randint(2**62, (1,), device=tables.device)


def _clamped(op: str, rows: Tensor, features: Tensor, num_rows: int) -> Tensor:
    """The sort reads only the bits that a valid row has, and would mix others up with those."""
    if features.numel() != num_rows:
        raise RuntimeError(
            f"{op}: cache_index_table_map must have total_cache_hash_size = {num_rows} entries, "
            f"got {features.numel()}"
        )
    if rows.dtype not in (torch.int32, torch.int64):
        return rows  # The kernel reports the wrong dtype.
    is_narrow = rows.dtype == torch.int32
    return rows.clamp(-1, min(num_rows, 2**31 - 1) if is_narrow else num_rows)


def _needed(op: str, name: str, tensor: Tensor | None, option: str, is_on: bool) -> Tensor | None:
    """FBGEMM's callers pass a placeholder while the option is off."""
    if is_on and tensor is None:
        raise RuntimeError(f"{op}: {option} needs {name}, got None")
    return tensor if is_on else None


@public.native(_fake_linearize, _FBGEMM)
def linearize_cache_indices(
    cache_hash_size_cumsum: Tensor,
    indices: Tensor,
    offsets: Tensor,
    B_offsets: Tensor | None = None,
    max_B: int = -1,
    indices_base_offset: int = 0,
) -> Tensor:
    """Gives each id its row, which is its number among the `H` rows of all cached tables.

    Args:
        cache_hash_size_cumsum: `[T + 1]`, the first row of each feature's table, or -1 if that is
            not cached, and then `H`.
        indices: `[N]`, the ids.
        offsets: `[T * B + 1]`, where each bag starts, feature by feature.
        B_offsets: For a variable batch, `[T + 1]`, each feature's first bag.
        max_B: It is ignored.
        indices_base_offset: The position of `indices[0]` in the batch, if these ids are a slice.

    Returns:
        int64 `[N]`. An id that is negative, or whose table is not cached, gets `H`.

    Example:
        >>> bags = tensor([3, 3, 3]), tensor([0, 1, 2, 3])
        >>> ops.linearize_cache_indices(tensor([0, -1, 10, 20]), *bags).tolist()
        [3, 20, 13]
    """


@public.composite(
    "(Tensor(f!) weights, Tensor hash_size_cumsum, SymInt total_cache_hash_size, "
    "Tensor cache_index_table_map, Tensor weights_offsets, Tensor D_offsets, "
    "Tensor linear_cache_indices, Tensor(a!) lxu_cache_state, Tensor(b!) lxu_cache_weights, "
    "SymInt time_stamp, Tensor(c!) lru_state, bool stochastic_rounding, "
    "bool gather_cache_stats=False, Tensor(d!)? uvm_cache_stats=None, bool lock_cache_line=False, "
    "Tensor(e!)? lxu_cache_locking_counter=None) -> ()",
    _FBGEMM,
)
def lru_cache_populate(
    weights: Tensor,
    hash_size_cumsum: Tensor,
    total_cache_hash_size: int,
    cache_index_table_map: Tensor,
    weights_offsets: Tensor,
    D_offsets: Tensor,
    linear_cache_indices: Tensor,
    lxu_cache_state: Tensor,
    lxu_cache_weights: Tensor,
    time_stamp: int,
    lru_state: Tensor,
    stochastic_rounding: bool,
    gather_cache_stats: bool = False,
    uvm_cache_stats: Tensor | None = None,
    lock_cache_line: bool = False,
    lxu_cache_locking_counter: Tensor | None = None,
) -> None:
    """Brings a batch's rows into the cache, and evicts the least recently used ones.

    Hits get `time_stamp`. A set's misses, in ascending order, get its oldest ways that lack that
    stamp. An evicted row is written back to `weights`.

    Args:
        weights: The cached tables, flattened, contiguous and back to back.
        hash_size_cumsum: `[T + 1]`, as `cache_hash_size_cumsum` in `linearize_cache_indices`.
        total_cache_hash_size: The number of rows `H` of all cached tables.
        cache_index_table_map: `[H]`, a feature of each row's table.
        weights_offsets: `[T]`, the element at which each feature's table starts.
        D_offsets: `[T + 1]`, the prefix sums of the features' widths.
        linear_cache_indices: `[N]`, the rows. Those outside 0 to `H - 1` are ignored.
        lxu_cache_state: int64 `[C, 32]`, the row in each way of each set, or -1.
        lxu_cache_weights: Contiguous `[32 * C, width]`, as float32, float16 or bfloat16.
        time_stamp: The number of this step.
        lru_state: int64 `[C, 32]`, the stamp of each way's last use.
        stochastic_rounding: Whether a row that is written back to a narrower dtype rounds at
            random, with a seed from PyTorch's generator.
        gather_cache_stats: Whether to add to `uvm_cache_stats`.
        uvm_cache_stats: int32 `[6]`, the counts in the order of `UVMCacheStatsIndex`.
        lock_cache_line: Whether each way that is used gains a lock, and no locked way is evicted.
        lxu_cache_locking_counter: int32 `[C, 32]`, the number of locks on each way.

    Example:
        >>> table = torch.arange(8.0)  # It has 4 rows of 2 columns.
        >>> features, starts, dims = torch.zeros(4).int(), tensor([0]), tensor([0, 2])
        >>> state, cache = torch.full((1, 32), -1), torch.zeros(32, 2)
        >>> tables = table, tensor([0, 4]), 4, features, starts, dims
        >>> stamps = torch.zeros_like(state)
        >>> ops.lru_cache_populate(*tables, tensor([3, 1]), state, cache, 1, stamps, False)
        >>> state[0, :3].tolist(), cache[:2].tolist()
        ([1, 3, -1], [[2.0, 3.0], [6.0, 7.0]])
    """
    op = "lru_cache_populate"
    stats = _needed(
        op, "uvm_cache_stats", uvm_cache_stats, "gather_cache_stats", gather_cache_stats
    )
    locks = _needed(
        op,
        "lxu_cache_locking_counter",
        lxu_cache_locking_counter,
        "lock_cache_line",
        lock_cache_line,
    )
    rows = _clamped(op, linear_cache_indices, cache_index_table_map, total_cache_hash_size)
    seed = seed_for(weights, lxu_cache_weights.dtype, stochastic_rounding)
    tables = weights, hash_size_cumsum, cache_index_table_map, weights_offsets, D_offsets
    cache = lxu_cache_state, lxu_cache_weights, seed
    _lru_populate(*tables, *cache, rows, time_stamp, lru_state, stats, locks)


@public.composite(
    "(Tensor(d!) weights, Tensor cache_hash_size_cumsum, SymInt total_cache_hash_size, "
    "Tensor cache_index_table_map, Tensor weights_offsets, Tensor D_offsets, "
    "Tensor linear_cache_indices, Tensor(a!) lxu_cache_state, Tensor(b!) lxu_cache_weights, "
    "Tensor(c!) lfu_state, bool stochastic_rounding) -> ()",
    _FBGEMM,
)
def lfu_cache_populate(
    weights: Tensor,
    cache_hash_size_cumsum: Tensor,
    total_cache_hash_size: int,
    cache_index_table_map: Tensor,
    weights_offsets: Tensor,
    D_offsets: Tensor,
    linear_cache_indices: Tensor,
    lxu_cache_state: Tensor,
    lxu_cache_weights: Tensor,
    lfu_state: Tensor,
    stochastic_rounding: bool,
) -> None:
    """Brings a batch's rows into the cache, and evicts the least frequently used ones.

    It counts the uses of each row in `lfu_state`, int64 `[H + 1]`. A set's commonest misses get the
    ways of its rarest rows, unless those are commoner. An evicted row is written back to `weights`.
    The other arguments are those of `lru_cache_populate`.

    Example:
        >>> table = torch.arange(8.0)  # It has 4 rows of 2 columns.
        >>> features, starts, dims = torch.zeros(4).int(), tensor([0]), tensor([0, 2])
        >>> state, cache = torch.full((1, 32), -1), torch.zeros(32, 2)
        >>> tables = table, tensor([0, 4]), 4, features, starts, dims
        >>> counts = torch.zeros(5, dtype=torch.int64)
        >>> ops.lfu_cache_populate(*tables, tensor([3, 1, 3]), state, cache, counts, False)
        >>> state[0, :3].tolist(), counts.tolist()
        ([3, 1, -1], [0, 1, 0, 2, 0])
    """
    op = "lfu_cache_populate"
    rows = _clamped(op, linear_cache_indices, cache_index_table_map, total_cache_hash_size)
    seed = seed_for(weights, lxu_cache_weights.dtype, stochastic_rounding)
    tables = weights, cache_hash_size_cumsum, cache_index_table_map, weights_offsets, D_offsets
    _lfu_populate(*tables, lxu_cache_state, lxu_cache_weights, seed, rows, lfu_state)


@public.composite(
    "(Tensor(a!) uvm_weights, Tensor cache_hash_size_cumsum, Tensor cache_index_table_map, "
    "Tensor weights_offsets, Tensor D_offsets, SymInt total_D, Tensor(b!) lxu_cache_state, "
    "Tensor(c!) lxu_cache_weights, bool stochastic_rounding) -> ()",
    _FBGEMM,
)
def lxu_cache_flush(
    uvm_weights: Tensor,
    cache_hash_size_cumsum: Tensor,
    cache_index_table_map: Tensor,
    weights_offsets: Tensor,
    D_offsets: Tensor,
    total_D: int,
    lxu_cache_state: Tensor,
    lxu_cache_weights: Tensor,
    stochastic_rounding: bool,
) -> None:
    """Writes every cached row back to its table in `uvm_weights`, and leaves it cached.

    `total_D` is ignored. The other arguments have the shapes and dtypes of `lru_cache_populate`.

    Example:
        >>> table = torch.arange(8.0)  # It has 4 rows of 2 columns.
        >>> features, starts, dims = torch.zeros(4).int(), tensor([0]), tensor([0, 2])
        >>> state, cache = torch.full((1, 32), -1), torch.zeros(32, 2)
        >>> state[0, 0], cache[0] = 1, -1.0
        >>> tables = table, tensor([0, 4]), features, starts, dims, 2
        >>> ops.lxu_cache_flush(*tables, state, cache, False)
        >>> table.tolist()
        [0.0, 1.0, -1.0, -1.0, 4.0, 5.0, 6.0, 7.0]
    """
    seed = seed_for(uvm_weights, lxu_cache_weights.dtype, stochastic_rounding)
    tables = uvm_weights, cache_hash_size_cumsum, cache_index_table_map, weights_offsets, D_offsets
    _flush(*tables, lxu_cache_state, lxu_cache_weights, seed)


@public.composite(
    "(Tensor linear_cache_indices, Tensor lxu_cache_state, SymInt invalid_index=-1, "
    "bool gather_cache_stats=False, Tensor(a!)? uvm_cache_stats=None, "
    "Tensor? num_uniq_cache_indices=None, Tensor(b!)? lxu_cache_locations_output=None) -> Tensor",
    _FBGEMM,
)
def lxu_cache_lookup(
    linear_cache_indices: Tensor,
    lxu_cache_state: Tensor,
    invalid_index: int = -1,
    gather_cache_stats: bool = False,
    uvm_cache_stats: Tensor | None = None,
    num_uniq_cache_indices: Tensor | None = None,
    lxu_cache_locations_output: Tensor | None = None,
) -> Tensor:
    """Finds each row's location in the cache, which is `32 * set + way`.

    Args:
        linear_cache_indices: `[N]`, the rows, as from `linearize_cache_indices`.
        lxu_cache_state: int64 `[C, 32]`, the row in each way of each set, or -1.
        invalid_index: A row that is never searched for, usually `H`.
        gather_cache_stats: Whether to add the misses to `uvm_cache_stats`.
        uvm_cache_stats: int32 `[6]`, the counts in the order of `UVMCacheStatsIndex`.
        num_uniq_cache_indices: `[1]`, the number of rows to search for. Later locations are -1, or
            stay as they were in a given output. It cannot go with `gather_cache_stats`.
        lxu_cache_locations_output: int32 `[N]`, to be written and returned.

    Returns:
        int32 `[N]`, with -1 for a miss.

    Example:
        >>> state = torch.full((1, 32), -1)
        >>> state[0, 5] = 70
        >>> ops.lxu_cache_lookup(tensor([70, 71]), state).tolist()
        [5, -1]
    """
    op, rows, num_rows = "lxu_cache_lookup", linear_cache_indices, num_uniq_cache_indices
    if gather_cache_stats and num_rows is not None:
        raise RuntimeError(f"{op}: gather_cache_stats cannot go with num_uniq_cache_indices")
    stats = _needed(
        op, "uvm_cache_stats", uvm_cache_stats, "gather_cache_stats", gather_cache_stats
    )
    if (locations := lxu_cache_locations_output) is None:
        locations = rows.new_empty(rows.shape, dtype=torch.int32)
        if num_rows is not None:
            locations.fill_(-1)
    look_up(rows, lxu_cache_state, invalid_index, stats, num_rows, locations)
    return locations


@public.native(_no_result, _FBGEMM)
def lxu_cache_locking_counter_decrement(
    lxu_cache_locking_counter: Tensor, lxu_cache_locations: Tensor
) -> None:
    """Takes one lock off each distinct location, in place.

    Args:
        lxu_cache_locking_counter: int32 `[C, 32]`, the number of locks on each way.
        lxu_cache_locations: `[N]`, as from `lxu_cache_lookup`. A miss is ignored.

    Example:
        >>> locks = torch.full((1, 32), 2, dtype=torch.int32)
        >>> ops.lxu_cache_locking_counter_decrement(locks, tensor([1, 1, -1]).int())
        >>> locks[0, :3].tolist()
        [2, 1, 2]
    """


@public.native(_fake_find_uncached, replaces=None)
def lru_cache_find_uncached(
    unique_indices: Tensor,
    unique_indices_length: Tensor,
    max_indices: int,
    lxu_cache_state: Tensor,
    time_stamp: int,
    lru_state: Tensor,
) -> tuple[Tensor, Tensor]:
    """Stamps the rows that the cache holds, and sorts the missing ones by their set.

    Args:
        unique_indices: `[N]`, distinct rows, as from `get_unique_indices`.
        unique_indices_length: `[1]`, the number of those that count.
        max_indices: The row of ids that are not cached, which is skipped like negative ones.
        lxu_cache_state: int64 `[C, 32]`, the row in each way of each set, or -1.
        time_stamp: The number of this step.
        lru_state: int64 `[C, 32]`, in which each hit gets `time_stamp`.

    Returns:
        Sets, int32 `[N]`, and rows, `[N]` in the input's dtype. The misses come first, by set. All
        other entries follow in their input order, with the set `C`.

    Example:
        >>> state, stamps = torch.full((1, 32), -1), torch.zeros(1, 32, dtype=torch.int64)
        >>> state[0, 0] = 5
        >>> rows, count = tensor([5, 4]), tensor([2])
        >>> sets, rows = ops.lru_cache_find_uncached(rows, count, 6, state, 7, stamps)
        >>> sets.tolist(), rows.tolist(), stamps[0, 0].item()
        ([0, 1], [4, 5], 7)
    """


@public.composite("(int h_in, int C) -> int", _FBGEMM)
def lxu_cache_slot(h_in: int, C: int) -> int:
    """Returns the set of the row `h_in` in a cache of `C` sets, with the kernels' hash.

    The op takes and returns no tensor, so `torch.compile` cannot keep it in a graph.

    Example:
        >>> ops.lxu_cache_slot(0, 8), ops.lxu_cache_slot(12345, 1)
        (0, 0)
    """
    if C < 1:
        raise RuntimeError(f"lxu_cache_slot: C must be positive, got {C}")
    return _native.embedding.cache_set(h_in, C)
