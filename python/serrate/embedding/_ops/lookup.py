"""The six lookups without a gradient."""

from typing import Any

import torch
from torch import Tensor

from serrate._core import public
from serrate._core.registry import Kernel
from serrate._core.torch_internals import check
from serrate._native import embedding as native
from serrate.embedding._ops.int8 import FLOAT_DTYPES

_FBGEMM = public.Replaces(
    "fbgemm",
    "[Any width, bfloat16 and INT8 tables](embedding.md#the-six-lookups), and "
    "[bad ids are safe](embedding.md#bad-input)",
)
_INT8 = 2
_FLOATS = "dev_weights", "uvm_weights", "lxu_cache_weights", "indice_weights"


def fake_output(tables: Tensor, num_rows: int, dim: int, num_ranges: int, code: int) -> Tensor:
    """`code` is the `output_dtype`. An INT8 row has `num_ranges` pairs of a scale and a bias."""
    if code == _INT8:
        return tables.new_empty(num_rows, dim + native.RANGE_BYTES * num_ranges, dtype=torch.uint8)
    check(
        code in FLOAT_DTYPES,
        lambda: f"output_dtype must be 0 (FP32), 1 (FP16), 2 (INT8) or 5 (BF16), got {code}",
    )
    dtype = torch.float64 if tables.dtype == torch.float64 else FLOAT_DTYPES[code]
    return tables.new_empty(num_rows, dim, dtype=dtype)


def _fake_pooled(
    tables: Tensor,
    weights_offsets: Tensor,
    dim_offsets: Tensor,
    total_dim: int,
    max_dim: int,
    ids: Tensor,
    offsets: Tensor,
    *rest: Any,
) -> Tensor:
    *_, output_dtype, _is_experimental = rest
    num_features = weights_offsets.numel()
    check(num_features > 0, lambda: "weights_offsets must have at least one entry")
    batch_size = (offsets.numel() - 1) // num_features
    return fake_output(tables, batch_size, total_dim, num_features, output_dtype)


def _fake_unpooled(
    tables: Tensor, weights_offsets: Tensor, dim: int, ids: Tensor, *rest: Any
) -> Tensor:
    *_, output_dtype, _is_experimental = rest
    return fake_output(tables, ids.numel(), dim, 1, output_dtype)


def _split(fake: Kernel) -> Kernel:
    """Makes a split op's fake kernel from that of the dense op."""

    def fake_split(
        device: Tensor, host: Tensor, cache: Tensor, placements: Tensor, *rest: Any
    ) -> Any:
        return fake(host if device.numel() == 0 and host.numel() > 0 else device, *rest)

    return fake_split


@public.native(_fake_pooled, _FBGEMM, no_derivative_for=_FLOATS)
def dense_embedding_codegen_forward_unweighted_cuda(
    dev_weights: Tensor,
    weights_offsets: Tensor,
    D_offsets: Tensor,
    total_D: int,
    max_D: int,
    indices: Tensor,
    offsets: Tensor,
    pooling_mode: int,
    output_dtype: int,
    is_experimental: bool,
) -> Tensor:
    """Looks up the bags of `T` features and `B` samples, and pools each bag's rows.

    An empty bag gives zeros, and so does an id that is negative or leaves the buffer. There is no
    gradient: `serrate.embedding` has modules that train.

    Args:
        dev_weights: All tables, flattened and back to back, as float32, float16, bfloat16, float64,
            float8_e4m3fn, or uint8 for INT8 rows.
        weights_offsets: `[T]`, the element at which each feature's table starts.
        D_offsets: `[T + 1]`. Feature `t` has the output columns `D_offsets[t]:D_offsets[t + 1]`.
        total_D: The last of `D_offsets`.
        max_D: It is ignored.
        indices: `[N]`, the ids.
        offsets: `[T * B + 1]`, where each bag starts, feature by feature.
        pooling_mode: 0 for the sum or 1 for the mean.
        output_dtype: 0 for float32, 1 for float16, 2 for INT8 rows or 5 for bfloat16. float64
            tables need 0, and give float64.
        is_experimental: It is ignored.

    Returns:
        `[B, total_D]` in `output_dtype`, or uint8 `[B, total_D + 8 * T]` for INT8 rows.

    Example:
        >>> weights = tensor([1.0, 2, 3, 4, 10, 20])  # [[1, 2], [3, 4]] and [[10], [20]]
        >>> tables = weights, tensor([0, 4]), tensor([0, 2, 3]), 3, 2
        >>> bags = tensor([0, 1, 1]), tensor([0, 2, 3])
        >>> ops.dense_embedding_codegen_forward_unweighted_cuda(*tables, *bags, 0, 0, False)
        tensor([[ 4.,  6., 20.]])
    """


@public.native(_fake_pooled, _FBGEMM, no_derivative_for=_FLOATS)
def dense_embedding_codegen_forward_weighted_cuda(
    dev_weights: Tensor,
    weights_offsets: Tensor,
    D_offsets: Tensor,
    total_D: int,
    max_D: int,
    indices: Tensor,
    offsets: Tensor,
    pooling_mode: int,
    indice_weights: Tensor,
    output_dtype: int,
    is_experimental: bool,
) -> Tensor:
    """Runs `dense_embedding_codegen_forward_unweighted_cuda` with each row times its id's weight.

    `indice_weights [N]` has a float for each id. The mean still divides by the bag's length.

    Returns:
        `[B, total_D]` in `output_dtype`, or uint8 `[B, total_D + 8 * T]` for INT8 rows.

    Example:
        >>> weights = tensor([1.0, 2, 3, 4, 10, 20])  # [[1, 2], [3, 4]] and [[10], [20]]
        >>> tables = weights, tensor([0, 4]), tensor([0, 2, 3]), 3, 2
        >>> bags = tensor([0, 1, 1]), tensor([0, 2, 3])
        >>> factors = tensor([2.0, 0, -1])
        >>> ops.dense_embedding_codegen_forward_weighted_cuda(*tables, *bags, 0, factors, 0, False)
        tensor([[  2.,   4., -20.]])
    """


@public.native(_fake_unpooled, _FBGEMM, no_derivative_for=_FLOATS)
def dense_embedding_nobag_codegen_forward_unweighted_cuda(
    dev_weights: Tensor,
    weights_offsets: Tensor,
    D: int,
    indices: Tensor,
    offsets: Tensor,
    output_dtype: int,
    is_experimental: bool,
) -> Tensor:
    """Looks up the row of each id, without pooling. There is no gradient.

    Every table has the width `D`, and `offsets` only assigns the ids to features. The other
    arguments are those of `dense_embedding_codegen_forward_unweighted_cuda`.

    Returns:
        `[N, D]` in `output_dtype`, or uint8 `[N, D + 8]` for INT8 rows.

    Example:
        >>> table = tensor([1.0, 2, 3, 4]), tensor([0]), 2
        >>> bags = tensor([1, 0]), tensor([0, 2])
        >>> look_up = ops.dense_embedding_nobag_codegen_forward_unweighted_cuda
        >>> look_up(*table, *bags, 0, False).tolist()
        [[3.0, 4.0], [1.0, 2.0]]
    """


@public.native(_split(_fake_pooled), _FBGEMM, no_derivative_for=_FLOATS)
def split_embedding_codegen_forward_unweighted_cuda(
    dev_weights: Tensor,
    uvm_weights: Tensor,
    lxu_cache_weights: Tensor,
    weights_placements: Tensor,
    weights_offsets: Tensor,
    D_offsets: Tensor,
    total_D: int,
    max_D: int,
    indices: Tensor,
    offsets: Tensor,
    pooling_mode: int,
    lxu_cache_locations: Tensor,
    uvm_cache_stats: Tensor,
    output_dtype: int,
    is_experimental: bool,
) -> Tensor:
    """Pools bags whose rows are on the device, in host memory or in the row cache.

    Pass any empty tensor for a buffer that you do not use, but keep `dev_weights` on the op's
    device. The arguments that are not listed are those of
    `dense_embedding_codegen_forward_unweighted_cuda`. There is no gradient.

    Args:
        uvm_weights: More tables of the same dtype, usually from `new_host_mapped_tensor`.
        lxu_cache_weights: The cache, `[rows, width]`, as float32, float16 or bfloat16, or as
            float64 for such tables. A feature reads the front of a row.
        weights_placements: `[T]`, with 0 for a table in `dev_weights` and anything else for one in
            `uvm_weights`. With 2, its rows may be cached.
        lxu_cache_locations: `[N]`, each id's row in the cache, or -1 for a miss.
        uvm_cache_stats: It is ignored.

    Returns:
        `[B, total_D]` in `output_dtype`, or uint8 `[B, total_D + 8 * T]` for INT8 rows.

    Example:
        >>> table, cache = tensor([1.0, 2, 3, 4]), tensor([[10.0, 20]])  # The rows have 2 columns.
        >>> tables = torch.empty(0), table, cache, tensor([2]), tensor([0])
        >>> bags, locations = (tensor([0, 1]), tensor([0, 2])), tensor([-1, 0])
        >>> ops.split_embedding_codegen_forward_unweighted_cuda(
        ...     *tables, tensor([0, 2]), 2, 2, *bags, 0, locations, torch.empty(0), 0, False
        ... )
        tensor([[11., 22.]])
    """


@public.native(_split(_fake_pooled), _FBGEMM, no_derivative_for=_FLOATS)
def split_embedding_codegen_forward_weighted_cuda(
    dev_weights: Tensor,
    uvm_weights: Tensor,
    lxu_cache_weights: Tensor,
    weights_placements: Tensor,
    weights_offsets: Tensor,
    D_offsets: Tensor,
    total_D: int,
    max_D: int,
    indices: Tensor,
    offsets: Tensor,
    pooling_mode: int,
    indice_weights: Tensor,
    lxu_cache_locations: Tensor,
    uvm_cache_stats: Tensor,
    output_dtype: int,
    is_experimental: bool,
) -> Tensor:
    """Runs `split_embedding_codegen_forward_unweighted_cuda` with each row times its id's weight.

    `indice_weights [N]` has a float for each id. The mean still divides by the bag's length.

    Returns:
        `[B, total_D]` in `output_dtype`, or uint8 `[B, total_D + 8 * T]` for INT8 rows.

    Example:
        >>> table, cache = tensor([1.0, 2, 3, 4]), tensor([[10.0, 20]])  # The rows have 2 columns.
        >>> tables = torch.empty(0), table, cache, tensor([2]), tensor([0])
        >>> bags, locations = (tensor([0, 1]), tensor([0, 2])), tensor([-1, 0])
        >>> factors, stats = tensor([1.0, 2]), torch.empty(0)
        >>> ops.split_embedding_codegen_forward_weighted_cuda(
        ...     *tables, tensor([0, 2]), 2, 2, *bags, 0, factors, locations, stats, 0, False
        ... )
        tensor([[21., 42.]])
    """


@public.native(_split(_fake_unpooled), _FBGEMM, no_derivative_for=_FLOATS)
def split_embedding_nobag_codegen_forward_unweighted_cuda(
    dev_weights: Tensor,
    uvm_weights: Tensor,
    lxu_cache_weights: Tensor,
    weights_placements: Tensor,
    weights_offsets: Tensor,
    D: int,
    indices: Tensor,
    offsets: Tensor,
    lxu_cache_locations: Tensor,
    uvm_cache_stats: Tensor,
    output_dtype: int,
    is_experimental: bool,
) -> Tensor:
    """Looks up the row of each id, on the device, in host memory or in the row cache.

    Every table has the width `D`, and `offsets` only assigns the ids to features. The other
    arguments are those of `split_embedding_codegen_forward_unweighted_cuda`.

    Returns:
        `[N, D]` in `output_dtype`, or uint8 `[N, D + 8]` for INT8 rows.

    Example:
        >>> table, cache = tensor([1.0, 2, 3, 4]), tensor([[10.0, 20]])  # The rows have 2 columns.
        >>> tables = torch.empty(0), table, cache, tensor([2]), tensor([0])
        >>> bags, locations = (tensor([0, 1]), tensor([0, 2])), tensor([-1, 0])
        >>> ops.split_embedding_nobag_codegen_forward_unweighted_cuda(
        ...     *tables, 2, *bags, locations, torch.empty(0), 0, False
        ... ).tolist()
        [[1.0, 2.0], [10.0, 20.0]]
    """
