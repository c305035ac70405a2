"""RecIS's ops on a table of embeddings, in which each entry of a batch picks a row.

Picking rows and adding to rows are each other's gradient. A weight's gradient is a dot product.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from serrate._core import public
from serrate._core.autograd import ReverseOnly, differentiable_op, gradient_op
from serrate._core.registry import Kernel, size_or_unknown, traceable_op
from serrate._core.torch_internals import skip_gradients_of_integers
from serrate.jagged._ops.cuts import rows_like
from serrate.jagged._ops.reduce import shared_among

__all__ = [
    "gather",
    "gen_segment_indices_by_offset",
    "ragged_tile",
    "ragged_tile_back",
    "segment_mean",
    "segment_reduce_backward",
    "segment_reduce_forward",
    "segment_sum",
]

_ops = torch.ops.serrate
RECIS = public.Replaces("recis", "[Results repeat bit for bit](ragged.md#differences-from-recis)")


def _fake_pool(table: Tensor, _: Any, picks: Tensor, offsets: Tensor, mode: str) -> Tensor:
    return rows_like(table, picks.numel() if mode == "tile" else offsets.numel() - 1)


def _fake_tile(
    table: Tensor, batch: list[int], seq: list[int], indices: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    count = sum(size * length for size, length in zip(batch, seq, strict=False))
    features = indices.new_empty(3 * len(batch) + 3, dtype=torch.int64)
    return rows_like(table, count), features, indices.new_empty(count)


def _fake_tile_back(
    grad: Tensor, _: Tensor, num_rows: int, indices: Tensor, *__: Any
) -> tuple[Tensor, Tensor]:
    return rows_like(grad, num_rows), indices.new_empty(grad.shape[0])


def _picked(table: Tensor, picks: Tensor | None) -> Tensor:
    return table if picks is None else _ops.gather(picks, table)


def _pooled_dots(
    table: Tensor, pooled: Tensor, picks: Tensor, offsets: Tensor, mode: str
) -> Tensor:
    """For each entry, its row of the table times the pooled row that it counts toward."""
    if mode == "mean":
        pooled = shared_among(pooled, offsets.diff()[:, None])
    segments = None if mode == "tile" else _segment_ids(offsets, picks.numel())
    return (_picked(table, picks) * _picked(pooled, segments)).sum(1)


class _Weighted(ReverseOnly):
    """It takes some rows and perhaps weights, and then two lists of indices."""

    @staticmethod
    def forward(
        ctx: Any, kernel: Kernel, constants: tuple[Any, ...], rows: Tensor, weights: Tensor | None
    ) -> Tensor:
        # Only the weights' gradient needs the rows, which may be a whole table.
        needs_rows = weights is not None and weights.requires_grad
        ctx.save_for_backward(rows if needs_rows else None, weights, *constants[:2])
        ctx.shape, ctx.mode = rows.shape, constants[-1] if isinstance(constants[-1], str) else None
        return kernel(rows, weights, *constants)


class Pool(_Weighted):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, weights, picks, offsets = ctx.saved_tensors
        lists = picks, offsets
        for_table = _ops.segment_reduce_backward(grad, weights, *lists, ctx.shape[0], ctx.mode)
        return (
            None,
            None,
            for_table,
            table if table is None else _pooled_dots(table, grad, *lists, ctx.mode),
        )


class PoolGradient(_Weighted):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pooled, weights, picks, offsets = ctx.saved_tensors
        lists = picks, offsets
        for_pooled = _ops.segment_reduce_forward(grad, weights, *lists, ctx.mode)
        return (
            None,
            None,
            for_pooled,
            pooled if pooled is None else _pooled_dots(grad, pooled, *lists, ctx.mode),
        )


class SegmentSum(_Weighted):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        data, weights, picks, targets = ctx.saved_tensors
        if picks is None:  # Only gradients call it so, and they have no weights.
            return None, None, _picked(grad, targets), None
        for_data = _segment_sum(grad, weights, targets, picks, ctx.shape[0])
        dots = None if data is None else (_picked(data, picks) * _picked(grad, targets)).sum(1)
        return None, None, for_data, dots


class SegmentMean(ReverseOnly):
    @staticmethod
    def forward(
        ctx: Any, kernel: Kernel, constants: tuple[Any, ...], data: Tensor, weights: Tensor | None
    ) -> Tensor:
        shares = kernel(data, weights, *constants)
        ctx.save_for_backward(weights, shares, constants[0])
        ctx.shape, ctx.num_segments = data.shape, constants[1]
        return shares

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, shares, ids = ctx.saved_tensors
        zeros = grad[:0].sum().expand(ctx.shape)  # Unlike a constant, these stay in the graph.
        if weights is None:
            return None, None, zeros, None
        terms = torch.stack([weights, grad * shares], 1)
        sums, dots = _picked(_segment_sum(terms, None, None, ids, ctx.num_segments), ids).unbind(1)
        return None, None, zeros, ((grad - dots) / sums.where(sums != 0, 1)).where(sums != 0, 0)


class _Picking(ReverseOnly):
    """Its `forward` saves the picks, and the shape of the table."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        (picks,) = ctx.saved_tensors
        return None, None, _segment_sum(grad, None, None, picks.flatten(), ctx.shape[0])


class Gather(_Picking):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: tuple[Any, ...], table: Tensor) -> Tensor:
        ctx.save_for_backward(*constants)
        ctx.shape = table.shape
        return kernel(table, *constants)


class Tile(_Picking):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: tuple[Any, ...], table: Tensor) -> Any:
        rows, features, picks = kernel(table, *constants)
        ctx.save_for_backward(picks)
        ctx.shape = table.shape
        skip_gradients_of_integers(ctx)
        return rows, features


class TileGradient(ReverseOnly):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: tuple[Any, ...], rows: Tensor) -> Any:
        sums, picks = kernel(rows, *constants)
        ctx.save_for_backward(picks)
        return (sums,)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, _picked(grad, *ctx.saved_tensors)


_segment_ids = traceable_op(
    "_gen_segment_indices_by_offset", lambda offsets, size: offsets.new_empty(size_or_unknown(size))
)
_gather = differentiable_op("_gather", lambda table, ids: rows_like(table, ids.numel()), Gather)
_pool = differentiable_op("_segment_reduce_forward", _fake_pool, Pool, 2)
_pool_gradient = differentiable_op(
    "_segment_reduce_backward", lambda grad, *args: rows_like(grad, args[-2]), PoolGradient, 2
)
_segment_sum = gradient_op(
    "_segment_sum", lambda data, *args: rows_like(data, args[-1]), SegmentSum, 2
)
_segment_mean = differentiable_op(
    "_segment_mean", lambda data, _, ids, __: data.new_empty(ids.shape), SegmentMean, 2
)
_tile = differentiable_op("_ragged_tile", _fake_tile, Tile)
_tile_back = differentiable_op("_ragged_tile_back", _fake_tile_back, TileGradient)


@public.composite("(Tensor ids, Tensor emb) -> Tensor", RECIS)
def gather(ids: Tensor, emb: Tensor) -> Tensor:
    """Returns the rows `ids` of a table, as `[ids.numel(), D]`. It has a gradient.

    Args:
        ids: Of any shape. Here and in RecIS's other ops on tables, -1 is a row of zeros.
        emb: `[N, D]`, of any dtype.

    Example:
        >>> ops.gather(tensor([1, -1, 1]), tensor([[5], [6]])).tolist()
        [[6], [0], [6]]
    """
    return _gather(emb, ids)


@public.composite("(Tensor offset) -> Tensor", RECIS)
def gen_segment_indices_by_offset(offset: Tensor) -> Tensor:
    """Returns the segment of each row, or -1 before the first. It waits for the GPU.

    Example:
        >>> ops.gen_segment_indices_by_offset(tensor([0, 2, 2, 3])).tolist()
        [0, 0, 2]
    """
    return _segment_ids(offset, None)


@public.composite(
    "(Tensor data, Tensor? weight, Tensor indices, Tensor segment_ids, Scalar num_segments) "
    "-> Tensor",
    RECIS,
)
def segment_sum(
    data: Tensor, weight: Tensor | None, indices: Tensor, segment_ids: Tensor, num_segments: int
) -> Tensor:
    """Adds `weight[k] * data[indices[k]]` to the row `segment_ids[k]` of `[num_segments, D]`.

    It has gradients. The segments may come in any order, and the sums repeat bit for bit.

    Args:
        data: Floats, `[N, D]`.
        weight: `[n]`, in the same dtype.
        indices: `[n]`, fewer than 2^31.

    Example:
        >>> ops.segment_sum(tensor([[5.0], [6]]), None, tensor([0, 1, 1]), tensor([1, 0, 1]), 2)
        tensor([[ 6.],
                [11.]])
    """
    if indices is None:
        raise RuntimeError("segment_sum: indices must be a tensor, got None")
    return _segment_sum(data, weight, indices, segment_ids, num_segments)


@public.composite(
    "(Tensor data, Tensor? weight, Tensor segment_ids, Scalar num_segments) -> Tensor", RECIS
)
def segment_mean(
    data: Tensor, weight: Tensor | None, segment_ids: Tensor, num_segments: int
) -> Tensor:
    """Divides each weight by the sum of its segment's, so that `segment_sum` takes a mean.

    It has a gradient. Where that sum is zero, so is the result.

    Args:
        data: The table, which gives only its dtype.
        weight: `[n]`, or ones by default.

    Example:
        >>> ops.segment_mean(torch.empty(0, 0), tensor([1.0, 5, 3]), tensor([0, 1, 0]), 2).tolist()
        [0.25, 1.0, 0.75]
    """
    return _segment_mean(data, weight, segment_ids, num_segments)


@public.composite(
    "(Tensor emb, Tensor? weight, Tensor reverse_indices, Tensor offsets, str mode) -> Tensor",
    RECIS,
)
def segment_reduce_forward(
    emb: Tensor, weight: Tensor | None, reverse_indices: Tensor, offsets: Tensor, mode: str
) -> Tensor:
    """Pools the rows `weight[k] * emb[reverse_indices[k]]` of each segment. It has gradients.

    Args:
        emb: Floats, `[N, D]`.
        weight: `[n]`, in the same dtype.
        offsets: `[B + 1]`.
        mode: `"sum"`, or `"mean"`, which divides by the segment's length. Both give `[B, D]`, with
            zeros for an empty segment. `"tile"` returns all `n` rows.

    Example:
        >>> table, picks = tensor([[5.0], [6]]), tensor([0, 1, 1])
        >>> ops.segment_reduce_forward(table, None, picks, tensor([0, 2, 3]), "mean").tolist()
        [[5.5], [6.0]]
    """
    return _pool(emb, weight, reverse_indices, offsets, mode)


@public.composite(
    "(Tensor grad, Tensor? weight, Tensor reverse_indices, Tensor offsets, SymInt unique_size, "
    "str mode) -> Tensor",
    RECIS,
)
def segment_reduce_backward(
    grad: Tensor,
    weight: Tensor | None,
    reverse_indices: Tensor,
    offsets: Tensor,
    unique_size: int,
    mode: str,
) -> Tensor:
    """Computes the gradient `[unique_size, D]` of `segment_reduce_forward` for its table.

    Example:
        >>> grad, picks = tensor([[2.0], [7]]), tensor([0, 1, 1])
        >>> ops.segment_reduce_backward(grad, None, picks, tensor([0, 2, 3]), 2, "mean").tolist()
        [[1.0], [8.0]]
    """
    return _pool_gradient(grad, weight, reverse_indices, offsets, unique_size, mode)


@public.composite(
    "(SymInt[] batch, SymInt[] seq, Tensor indices, Tensor offset, Tensor table, "
    "Tensor? left_pad=None) -> Tensor[]",
    RECIS,
)
def ragged_tile(
    batch: Sequence[int],
    seq: Sequence[int],
    indices: Tensor,
    offset: Tensor,
    table: Tensor,
    left_pad: Tensor | None = None,
) -> list[Tensor]:
    """Looks up the first rows of each segment, and pads them with zeros. It has a gradient.

    Args:
        batch: Each feature's number of segments. The features take the segments in turn.
        seq: Each feature's number of rows for a segment.
        indices: `[n]`, the row of the table that each entry picks.
        offset: `[sum(batch) + 1]`.
        table: `[N, D]`, of any dtype.
        left_pad: bool `[features]`. True puts the zeros first.

    Returns:
        The rows, `[sum(batch * seq), D]`, and the `batch_seq` that `ragged_tile_back` takes.

    Example:
        >>> entries, table = (tensor([0, 1, 1, 1]), tensor([0, 3, 4])), tensor([[5], [6]])
        >>> ops.ragged_tile([2], [2], *entries, table)[0].tolist()
        [[5], [6], [6], [0]]
    """
    return list(_tile(table, batch, seq, indices, offset, left_pad)[:2])


@public.composite(
    "(Tensor batch_seq, SymInt[] batch_info, Tensor indices, Tensor offset, Tensor dy, "
    "Tensor left_pad) -> Tensor",
    RECIS,
)
def ragged_tile_back(
    batch_seq: Tensor,
    batch_info: Sequence[int],
    indices: Tensor,
    offset: Tensor,
    dy: Tensor,
    left_pad: Tensor,
) -> Tensor:
    """Computes the gradient of `ragged_tile` for its table.

    Args:
        batch_info: The table's number of rows, and three hints that only RecIS's kernel needs.

    Example:
        >>> batch_seq, entries = tensor([0, 0, 0, 1, 2, 2]), (tensor([1]), tensor([0, 1]))
        >>> dy = tensor([[5.0], [6]])
        >>> ops.ragged_tile_back(batch_seq, [2, 1, 1, 2], *entries, dy, tensor([True])).tolist()
        [[0.0], [6.0]]
    """
    if len(batch_info) != 4:
        raise RuntimeError(f"ragged_tile_back: batch_info must have 4 entries, got {batch_info}")
    if left_pad is None:
        raise RuntimeError("ragged_tile_back: left_pad must be a tensor, got None")
    return _tile_back(dy, batch_seq, batch_info[0], indices, offset, left_pad)[0]
