"""The row cache's ops. Those that may round at random get their seed here, from PyTorch."""

from typing import Any

import torch
from torch import Tensor

from serrate._core.registry import composite_op, native_op


def _no_result(*args: Any) -> None:
    return None


def _fake_linearize(first_rows: Tensor, ids: Tensor, *rest: Any) -> Tensor:
    return first_rows.new_empty(ids.numel(), dtype=torch.int64)


native_op("linearize_cache_indices", _fake_linearize)
native_op("lxu_cache_locking_counter_decrement", _no_result)
look_up = native_op("_lxu_cache_lookup", _no_result)
_lru_populate = native_op("_lru_cache_populate", _no_result)
_lfu_populate = native_op("_lfu_cache_populate", _no_result)
_flush = native_op("_lxu_cache_flush", _no_result)


def seed_for(tables: Tensor, source: torch.dtype, is_stochastic: bool) -> Tensor | None:
    """Only if rows of the dtype `source` can lose bits when they are stored in `tables`."""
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
        return rows  # The op words that error.
    is_narrow = rows.dtype == torch.int32
    return rows.clamp(-1, min(num_rows, 2**31 - 1) if is_narrow else num_rows)


def _needed(op: str, name: str, tensor: Tensor | None, option: str, is_on: bool) -> Tensor | None:
    """FBGEMM's callers pass a placeholder while the option is off."""
    if is_on and tensor is None:
        raise RuntimeError(f"{op}: {option} needs {name}, got None")
    return tensor if is_on else None


@composite_op(
    "lru_cache_populate(Tensor(f!) weights, Tensor hash_size_cumsum, SymInt total_cache_hash_size, "
    "Tensor cache_index_table_map, Tensor weights_offsets, Tensor D_offsets, "
    "Tensor linear_cache_indices, Tensor(a!) lxu_cache_state, Tensor(b!) lxu_cache_weights, "
    "SymInt time_stamp, Tensor(c!) lru_state, bool stochastic_rounding, "
    "bool gather_cache_stats=False, Tensor(d!)? uvm_cache_stats=None, bool lock_cache_line=False, "
    "Tensor(e!)? lxu_cache_locking_counter=None) -> ()"
)
def lru_cache_populate(
    tables: Tensor,
    first_rows: Tensor,
    num_rows: int,
    features: Tensor,
    starts: Tensor,
    dim_offsets: Tensor,
    rows: Tensor,
    state: Tensor,
    cached: Tensor,
    stamp: int,
    stamps: Tensor,
    is_stochastic: bool,
    gathers_stats: bool = False,
    stats: Tensor | None = None,
    takes_locks: bool = False,
    locks: Tensor | None = None,
) -> None:
    op = "lru_cache_populate"
    stats = _needed(op, "uvm_cache_stats", stats, "gather_cache_stats", gathers_stats)
    locks = _needed(op, "lxu_cache_locking_counter", locks, "lock_cache_line", takes_locks)
    rows, seed = (
        _clamped(op, rows, features, num_rows),
        seed_for(tables, cached.dtype, is_stochastic),
    )
    cache = tables, first_rows, features, starts, dim_offsets, state, cached, seed
    _lru_populate(*cache, rows, stamp, stamps, stats, locks)


@composite_op(
    "lfu_cache_populate(Tensor(d!) weights, Tensor cache_hash_size_cumsum, "
    "SymInt total_cache_hash_size, Tensor cache_index_table_map, Tensor weights_offsets, "
    "Tensor D_offsets, Tensor linear_cache_indices, Tensor(a!) lxu_cache_state, "
    "Tensor(b!) lxu_cache_weights, Tensor(c!) lfu_state, bool stochastic_rounding) -> ()"
)
def lfu_cache_populate(
    tables: Tensor,
    first_rows: Tensor,
    num_rows: int,
    features: Tensor,
    starts: Tensor,
    dim_offsets: Tensor,
    rows: Tensor,
    state: Tensor,
    cached: Tensor,
    counts: Tensor,
    is_stochastic: bool,
) -> None:
    rows = _clamped("lfu_cache_populate", rows, features, num_rows)
    cache = tables, first_rows, features, starts, dim_offsets, state, cached
    _lfu_populate(*cache, seed_for(tables, cached.dtype, is_stochastic), rows, counts)


@composite_op(
    "lxu_cache_flush(Tensor(a!) uvm_weights, Tensor cache_hash_size_cumsum, "
    "Tensor cache_index_table_map, Tensor weights_offsets, Tensor D_offsets, SymInt total_D, "
    "Tensor(b!) lxu_cache_state, Tensor(c!) lxu_cache_weights, bool stochastic_rounding) -> ()"
)
def lxu_cache_flush(
    tables: Tensor,
    first_rows: Tensor,
    features: Tensor,
    starts: Tensor,
    dim_offsets: Tensor,
    total_dim: int,
    state: Tensor,
    cached: Tensor,
    is_stochastic: bool,
) -> None:
    seed = seed_for(tables, cached.dtype, is_stochastic)
    _flush(tables, first_rows, features, starts, dim_offsets, state, cached, seed)


@composite_op(
    "lxu_cache_lookup(Tensor linear_cache_indices, Tensor lxu_cache_state, "
    "SymInt invalid_index=-1, bool gather_cache_stats=False, Tensor(a!)? uvm_cache_stats=None, "
    "Tensor? num_uniq_cache_indices=None, Tensor(b!)? lxu_cache_locations_output=None) -> Tensor"
)
def lxu_cache_lookup(
    rows: Tensor,
    state: Tensor,
    invalid_row: int = -1,
    gathers_stats: bool = False,
    stats: Tensor | None = None,
    num_rows: Tensor | None = None,
    locations: Tensor | None = None,
) -> Tensor:
    op = "lxu_cache_lookup"
    if gathers_stats and num_rows is not None:
        raise RuntimeError(f"{op}: gather_cache_stats cannot go with num_uniq_cache_indices")
    stats = _needed(op, "uvm_cache_stats", stats, "gather_cache_stats", gathers_stats)
    if locations is None:
        locations = rows.new_empty(rows.shape, dtype=torch.int32)
        if num_rows is not None:
            locations.fill_(-1)
    look_up(rows, state, invalid_row, stats, num_rows, locations)
    return locations


@composite_op("lxu_cache_slot(int h_in, int C) -> int")
def lxu_cache_slot(row: int, num_sets: int) -> int:
    """The row's set, as `csrc/embedding/cache/tags.cuh` finds it."""
    if num_sets < 1:
        raise RuntimeError(f"lxu_cache_slot: C must be positive, got {num_sets}")
    bits = row % 2**64
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        bits = (bits ^ bits >> 33) * factor % 2**64
    return (bits ^ bits >> 33) % num_sets
