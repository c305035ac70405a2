"""The ops on ids alone."""

from typing import Any

import torch
from torch import Tensor

from serrate._core import public
from serrate._core.registry import native_op

_FBGEMM = public.Replaces("fbgemm", "[The tails of outputs are defined](indices.md)")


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


# `serrate.embedding.transpose_embedding_input` calls this.
native_op("_transpose_embedding_input__2022", _fake_transpose)


@public.native(lambda *args: _fake_unique(*args)[:3], _FBGEMM)
def get_unique_indices(
    linear_indices: Tensor, max_indices: int, compute_count: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Finds the distinct ids, without waiting for the GPU.

    Args:
        linear_indices: `[N]`, ids from 0 to `max_indices`. The padding -1 is sorted last.
        max_indices: The largest valid id. Only the bits that it has are sorted.
        compute_count: Whether to count each id.

    Returns:
        The distinct ids in order, `[N]` in the input's dtype; their number, int32 `[1]`; and their
        counts, int32 `[N]`, or None. Zeros fill the rest of both lists.

    Example:
        >>> [each.tolist() for each in ops.get_unique_indices(tensor([8, 3, 8, 5]), 8, True)]
        [[3, 5, 8, 0], [3], [1, 1, 2, 0]]
    """


@public.native(_fake_unique, _FBGEMM)
def get_unique_indices_with_inverse(
    linear_indices: Tensor,
    max_indices: int,
    compute_count: bool,
    compute_inverse_indices: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Runs `get_unique_indices`, and can also return the order that sorts the ids.

    Returns:
        The results of `get_unique_indices`, and with `compute_inverse_indices` the stable argsort
        of the input, int32 `[N]`. Despite the name, that is not an inverse map.

    Example:
        >>> results = ops.get_unique_indices_with_inverse(tensor([8, 3, 8, 5]), 8, True, True)
        >>> [each.tolist() for each in results]
        [[3, 5, 8, 0], [3], [1, 1, 2, 0], [1, 3, 0, 2]]
    """


@public.native(_fake_transpose, _FBGEMM)
def transpose_embedding_input(
    hash_size_cumsum: Tensor,
    total_hash_size_bits: int,
    indices: Tensor,
    offsets: Tensor,
    nobag: bool = False,
    vbe_b_t_map: Tensor | None = None,
    info_B_num_bits: int = 26,
    info_B_mask: int = 0,
    total_unique_indices: int = -1,
    is_index_select: bool = False,
    total_L_offsets: Tensor | None = None,
    fixed_L_per_warp: int = 0,
    num_warps_per_feature: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Sorts a batch's ids by their rows among all tables, to find the bags that read each row.

    Each id has an *info* that says where it came from. For the id at position `i`, in the bag of
    feature `t` and sample `b`, that is the int32 `t << info_B_num_bits | b`. A negative id, or one
    outside every bag, gets the row `hash_size_cumsum[T]` and the info -1.

    Args:
        hash_size_cumsum: `[T + 1]`, each feature's first row among all tables, then their total.
        total_hash_size_bits: The number of low bits of a row to sort on.
        indices: `[N]`, the ids. They are not checked against the tables' sizes.
        offsets: `[T * B + 1]`, where each bag starts, feature by feature.
        nobag: Whether the infos are the int64 `i * T + t` instead.
        vbe_b_t_map: For a variable batch, the info of each bag.
        info_B_num_bits: The bits of an info that hold the sample, as from `get_infos_metadata`.
        info_B_mask: It is ignored.
        total_unique_indices: The number of runs `M` to make room for, or -1 for `N`.
        is_index_select: Whether the infos are those of `nobag`, with `i` counted for each feature.
        total_L_offsets: With `is_index_select`, the position of each feature's first id.
        fixed_L_per_warp: It is ignored.
        num_warps_per_feature: It is ignored.

    Returns:
        Each id's row `[N]`; the sorted rows `[N]` and their infos `[N]`; the row `[M]` and the
        length `[M]` of each run of equal rows, then zeros; the number of runs `[1]`; and where each
        run starts `[M + 1]`, then `N`. Rows have the dtype of the ids. The last three are int32.

    Example:
        >>> bags = tensor([4, 2, 4]), tensor([0, 2, 3])
        >>> _, rows, samples, *runs = ops.transpose_embedding_input(tensor([0, 10]), 4, *bags)
        >>> rows.tolist(), samples.tolist(), [each.tolist() for each in runs]
        ([2, 4, 4], [0, 0, 1], [[2, 4, 0], [1, 2, 0], [2], [0, 1, 3, 3]])
    """


@public.composite("(Tensor unused, int B, int T) -> (int, int)", _FBGEMM)
def get_infos_metadata(unused: Tensor, B: int, T: int) -> tuple[int, int]:
    """Divides the 32 bits of an info of `transpose_embedding_input` between feature and sample.

    Args:
        unused: Any tensor.
        B: The batch size. The op raises if it does not fit its bits.
        T: The number of features.

    Returns:
        The number of bits that are left for the sample, and their mask.

    Example:
        >>> bits, mask = ops.get_infos_metadata(torch.empty(0), B=512, T=200)
        >>> bits, hex(mask)
        (24, '0xffffff')
    """
    if not 0 < T < 2**31:
        raise RuntimeError(f"get_infos_metadata: T must be from 1 to 2^31 - 1, got {T}")
    bits = 32 - T.bit_length()
    mask = (1 << bits) - 1
    if not 0 <= B <= mask:
        raise RuntimeError(
            f"get_infos_metadata: Not enough infos bits to accommodate T and B. For T = "
            f"{T}, B must be from 0 to {mask}, got {B}"
        )
    return bits, mask


@public.native(lambda *args: None, _FBGEMM)
def bounds_check_indices(
    rows_per_table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bounds_check_mode: int,
    warning: Tensor,
    weights: Tensor | None = None,
    B_offsets: Tensor | None = None,
    max_B: int = -1,
    b_t_map: Tensor | None = None,
    info_B_num_bits: int = -1,
    info_B_mask: int = -1,
    bounds_check_version: int = 1,
    prefetch_pipeline: bool = False,
) -> None:
    """Checks a batch's ids and offsets, and repairs them in place or raises.

    A bad id becomes 0. Each offset is clamped between the previous one and `N`, and the last
    becomes `N`. The arguments after `B_offsets` only tune FBGEMM's kernels, and are ignored.

    Args:
        rows_per_table: `[T]`, the number of rows of each feature's table.
        indices: `[N]`, the ids. Each must be -1 or a row of its table.
        offsets: `[T * B + 1]`, where each bag starts, feature by feature.
        bounds_check_mode: 0 (FATAL) raises, changes nothing, and waits for the GPU. 1 (WARNING)
            repairs, counts the faults and prints a line. 2 (IGNORE) only repairs.
        warning: int64 `[1]`, which WARNING sets to the number of faults.
        weights: `[N]`, of which only the length is checked.
        B_offsets: For a variable batch, `[T + 1]`, each feature's first bag.

    Example:
        >>> ids, offsets = tensor([1, 7, -1]), tensor([0, 2, 9])
        >>> ops.bounds_check_indices(tensor([5]), ids, offsets, 2, tensor([0]))
        >>> ids.tolist(), offsets.tolist()
        ([1, 0, -1], [0, 2, 3])
    """


@public.native(_fake_sort, replaces=None, no_derivative_for=("keys", "values"))
def radix_sort_pairs(
    keys: Tensor, values: Tensor, begin_bit: int = 0, end_bit: int | None = None
) -> tuple[Tensor, Tensor]:
    """Sorts pairs stably on a range of their keys' bits. There is no gradient.

    Args:
        keys: `[N]`, as int32 or int64. The type's top bit is a sign.
        values: `[N]`, as int32, int64, float32 or float64.
        begin_bit: The lowest bit that counts.
        end_bit: One more than the highest bit that counts, or None for all the rest.

    Returns:
        The sorted keys and their values, each in its input's shape and dtype.

    Example:
        >>> ops.radix_sort_pairs(tensor([6, 1, 4]), tensor([0, 1, 2]))
        (tensor([1, 4, 6]), tensor([1, 2, 0]))
    """


@public.native(_fake_sort, replaces=None, no_derivative_for=("keys", "values"))
def warp_bitonic_sort(
    keys: Tensor, values: Tensor, ascending: bool = True
) -> tuple[Tensor, Tensor]:
    """Sorts each row of 32 pairs stably by key. There is no gradient.

    Args:
        keys: `[..., 32]`, as int32, int64, float64, float32, float16 or bfloat16. NaN is largest.
        values: The same shape, in any of those dtypes.
        ascending: Whether the smallest key comes first.

    Returns:
        The sorted keys and their values, each in its input's shape and dtype.

    Example:
        >>> lanes = torch.arange(32)
        >>> ops.warp_bitonic_sort(lanes % 2, lanes, ascending=False)[1][:3].tolist()
        [1, 3, 5]
    """
