"""The ops on ids alone."""

from typing import Any

import torch
from torch import Tensor

from serrate._core.no_derivative import op_without_derivative
from serrate._core.registry import composite_op, native_op


def _int32(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.int32)


def _fake_unique(
    ids: Tensor, max_id: int, wants_counts: bool, wants_positions: bool = False
) -> tuple[Tensor | None, ...]:
    size = ids.numel()
    optional = (_int32(ids, size) if wanted else None for wanted in (wants_counts, wants_positions))
    return ids.new_empty(size), _int32(ids, 1), *optional


def _fake_transpose(
    first_rows: Tensor,
    row_bits: int,
    ids: Tensor,
    offsets: Tensor,
    is_unpooled: bool = False,
    bag_infos: Tensor | None = None,
    sample_bits: int = 26,
    sample_mask: int = 0,
    num_runs: int = -1,
    is_index_select: bool = False,
    *rest: Any,
) -> tuple[Tensor, ...]:
    size = ids.numel()
    ids = first_rows.new_empty(0, dtype=ids.dtype)  # The first tensor decides the device.
    capacity = size if num_runs == -1 else num_runs
    infos = ids.new_empty(
        size, dtype=torch.int64 if is_unpooled or is_index_select else torch.int32
    )
    runs = ids.new_empty(capacity), _int32(ids, capacity), _int32(ids, 1), _int32(ids, capacity + 1)
    return ids.new_empty(size), ids.new_empty(size), infos, *runs


def _fake_sort(keys: Tensor, values: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return keys.new_empty(keys.shape), values.new_empty(keys.shape)


def _fake_find_uncached(rows: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _int32(rows, rows.numel()), rows.new_empty(rows.numel())


native_op("get_unique_indices", lambda *args: _fake_unique(*args)[:3])
native_op("get_unique_indices_with_inverse", _fake_unique)
native_op("transpose_embedding_input", _fake_transpose)
native_op("_transpose_embedding_input__2022", _fake_transpose)
op_without_derivative("radix_sort_pairs", _fake_sort, "keys", "values")
op_without_derivative("warp_bitonic_sort", _fake_sort, "keys", "values")
native_op("lru_cache_find_uncached", _fake_find_uncached)
native_op("bounds_check_indices", lambda *args: None)


@composite_op("get_infos_metadata(Tensor unused, int B, int T) -> (int, int)")
def get_infos_metadata(unused: Tensor, batch_size: int, num_features: int) -> tuple[int, int]:
    """How many of an info's 32 bits are left for the sample, and their mask."""
    if not 0 < num_features < 2**31:
        raise RuntimeError(f"get_infos_metadata: T must be from 1 to 2^31 - 1, got {num_features}")
    bits = 32 - num_features.bit_length()
    mask = (1 << bits) - 1
    if not 0 <= batch_size <= mask:
        raise RuntimeError(
            f"get_infos_metadata: Not enough infos bits to accommodate T and B. For T = "
            f"{num_features}, B must be from 0 to {mask}, got {batch_size}"
        )
    return bits, mask
