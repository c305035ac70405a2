"""Conversions between jagged and dense. Each direction is the other's gradient."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from serrate._core import public
from serrate._core.autograd import ReverseOnly, differentiable_op
from serrate._core.registry import Kernel
from serrate.jagged._ops.padding import keeping_padding

_ops = torch.ops.serrate

_FBGEMM = public.Replaces(
    "fbgemm",
    "[Rows outside the offsets belong to no segment](jagged.md#differences-from-fbgemms-ops)",
)


def pad(values: Tensor, offsets: Sequence[Tensor], dense_shape: Sequence[int]) -> Tensor:
    """The gradient for a dense tensor whose jagged rows were taken."""
    rows = values.unsqueeze(-1) if values.dim() == 1 else values
    return _ops.jagged_to_padded_dense.default(rows, offsets, dense_shape[1:-1])


def take(dense: Tensor, offsets: Sequence[Tensor], num_rows: int) -> Tensor:
    """The gradient for jagged values that were padded."""
    return _ops.jagged_to_padded_dense_backward.default(dense, offsets, num_rows)


# Jagged to dense.


def fake_to_dense(
    values: Tensor, offsets: list[Tensor], max_lengths: list[int], padding_value: float = 0.0
) -> Tensor:
    return values.new_empty(offsets[0].numel() - 1, *max_lengths, *values.shape[1:])


def _fake_one_level_to_dense(
    values: Tensor, offsets: Tensor, max_sequence_length: int, padding_value: int = 0
) -> Tensor:
    return fake_to_dense(values, [offsets], [max_sequence_length])


class JaggedToPaddedDense(ReverseOnly):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: tuple[Any, ...], values: Tensor) -> Tensor:
        offsets = constants[0]
        ctx.save_for_backward(*(offsets if isinstance(offsets, list) else [offsets]))
        ctx.values_shape = values.shape
        return kernel(values, *constants)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, take(grad, ctx.saved_tensors, ctx.values_shape[0])


_to_dense = differentiable_op("_jagged_to_padded_dense", fake_to_dense, JaggedToPaddedDense)
differentiable_op("_jagged_to_padded_dense__no_default", fake_to_dense, JaggedToPaddedDense)
_2d_to_dense = differentiable_op(
    "_jagged_2d_to_dense", _fake_one_level_to_dense, JaggedToPaddedDense
)
_1d_to_dense = differentiable_op(
    "_jagged_1d_to_dense", _fake_one_level_to_dense, JaggedToPaddedDense
)

_TO_DENSE = (
    "(Tensor values, Tensor[] offsets, SymInt[] max_lengths, float padding_value=0) -> Tensor"
)
_keeping_padding = partial(
    keeping_padding, position=3, for_negative_zero=_ops._jagged_to_padded_dense__no_default
)


@public.composite(_TO_DENSE, _FBGEMM, interceptor=_keeping_padding("jagged_to_padded_dense"))
def jagged_to_padded_dense(
    values: Tensor,
    offsets: Sequence[Tensor],
    max_lengths: Sequence[int],
    padding_value: float = 0.0,
) -> Tensor:
    """Pads or truncates each segment of a jagged tensor to a fixed length.

    A long segment keeps its first entries, and a short one is padded on the right. A row that gets
    no dense position is *dropped*, and its gradient is zero.

    Args:
        values: `[R, D]` or `[R]`, of any dtype.
        offsets: One tensor for each of 1 to 8 levels. The first is `[B + 1]`. Each level indexes
            the segments of the next, and the last indexes the rows of `values`.
        max_lengths: The dense length of each level, `L1` to `Ln`.
        padding_value: It is converted to the dtype of `values`. For int64 values, an integer that
            no double holds raises: `jagged_1d_to_dense` takes those.

    Returns:
        `[B, L1, .., Ln, D]` in the dtype of `values`. It has no `D` if `values` has none.

    Example:
        >>> ops.jagged_to_padded_dense(tensor([1, 2, 3, 4]), [tensor([0, 1, 4])], [2], -1).tolist()
        [[1, -1], [2, 3]]
    """
    return _to_dense(values, offsets, max_lengths, padding_value)


@public.composite(
    _TO_DENSE, _FBGEMM, interceptor=_keeping_padding("jagged_to_padded_dense_forward")
)
def jagged_to_padded_dense_forward(
    values: Tensor,
    offsets: Sequence[Tensor],
    max_lengths: Sequence[int],
    padding_value: float = 0.0,
) -> Tensor:
    """The same as `jagged_to_padded_dense`, under the name that FBGEMM's traced graphs use.

    It turns `values [R, D]` into `[B, L1, .., Ln, D]` of the same dtype.

    Example:
        >>> ops.jagged_to_padded_dense_forward(tensor([1, 2, 3]), [tensor([0, 1, 3])], [2]).tolist()
        [[1, 0], [2, 3]]
    """
    return _to_dense(values, offsets, max_lengths, padding_value)


@public.composite("(Tensor values, Tensor offsets, SymInt max_sequence_length) -> Tensor", _FBGEMM)
def jagged_2d_to_dense(values: Tensor, offsets: Tensor, max_sequence_length: int) -> Tensor:
    """Pads each segment of a matrix with rows of zeros, or truncates it. It has a gradient.

    Args:
        values: `[R, D]`, of any dtype.
        offsets: `[B + 1]`. Segment `b` is `values[offsets[b]:offsets[b + 1]]`.
        max_sequence_length: The dense length `L`.

    Returns:
        `[B, L, D]` in the dtype of `values`.

    Example:
        >>> ops.jagged_2d_to_dense(tensor([[1, 2], [3, 4], [5, 6]]), tensor([0, 1, 3]), 2).tolist()
        [[[1, 2], [0, 0]], [[3, 4], [5, 6]]]
    """
    return _2d_to_dense(values, offsets, max_sequence_length)


@public.composite(
    "(Tensor values, Tensor offsets, SymInt max_sequence_length, int padding_value) -> Tensor",
    _FBGEMM,
)
def jagged_1d_to_dense(
    values: Tensor, offsets: Tensor, max_sequence_length: int, padding_value: int
) -> Tensor:
    """Pads each segment of a vector with an integer, or truncates it. It has a gradient.

    Args:
        values: `[R]`, of any dtype.
        offsets: `[B + 1]`. Segment `b` is `values[offsets[b]:offsets[b + 1]]`.
        max_sequence_length: The dense length `L`.
        padding_value: Any int64. It reaches int64 values exactly.

    Returns:
        `[B, L]` in the dtype of `values`.

    Example:
        >>> ops.jagged_1d_to_dense(tensor([1, 2, 3, 4]), tensor([0, 1, 4]), 2, 9).tolist()
        [[1, 9], [2, 3]]
    """
    return _1d_to_dense(values, offsets, max_sequence_length, padding_value)


@public.composite("(Tensor grad_output, Tensor[] offsets, SymInt total_L) -> Tensor", _FBGEMM)
def jagged_to_padded_dense_backward(
    grad_output: Tensor, offsets: Sequence[Tensor], total_L: int
) -> Tensor:
    """Computes the gradient of `jagged_to_padded_dense` for its values.

    Args:
        grad_output: `[B, L1, .., Ln, D]`, of any dtype. It has no `D` if the values were 1-D.
        offsets: The offsets of the forward call.
        total_L: The number of rows `R` of the values.

    Returns:
        `[R, D]` or `[R]` in the dtype of `grad_output`, with zeros in dropped rows.

    Example:
        >>> grad = tensor([[10, 20], [30, 40]])
        >>> ops.jagged_to_padded_dense_backward(grad, [tensor([0, 1, 4])], 4).tolist()
        [10, 30, 40, 0]
    """
    if grad_output.dim() == len(offsets) + 1:  # The values were 1-D.
        return _to_jagged(grad_output.unsqueeze(-1), offsets, total_L).squeeze(-1)
    return _to_jagged(grad_output, offsets, total_L)


# Dense to jagged.


def _fake_to_jagged(dense: Tensor, x_offsets: list[Tensor], total_L: int | None) -> Tensor:
    num_rows = torch.library.get_ctx().new_dynamic_size() if total_L is None else total_L
    return dense.new_empty(num_rows, dense.shape[-1])


class DenseToJagged(ReverseOnly):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: tuple[Any, ...], dense: Tensor) -> Tensor:
        ctx.save_for_backward(*constants[0])
        ctx.dense_shape = dense.shape
        return kernel(dense, *constants)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *outer, last = ctx.saved_tensors
        # `total_L` may have cut the rows short, and the CPU refuses offsets beyond them.
        if grad.is_cpu:
            last = last.clamp(max=grad.shape[0])
        return None, None, pad(grad, [*outer, last], ctx.dense_shape)


_to_jagged = differentiable_op("_dense_to_jagged", _fake_to_jagged, DenseToJagged)

_TO_JAGGED = "Tensor dense, Tensor[] x_offsets, SymInt? total_L=None"


@public.composite(f"({_TO_JAGGED}) -> (Tensor, Tensor[])", _FBGEMM)
def dense_to_jagged(
    dense: Tensor, x_offsets: Sequence[Tensor], total_L: int | None = None
) -> tuple[Tensor, list[Tensor]]:
    """Takes the rows of each segment out of a padded tensor. It has a gradient.

    Args:
        dense: `[B, L1, .., Ln, D]`, of any dtype.
        x_offsets: One tensor for each level, as in `jagged_to_padded_dense`.
        total_L: The number of rows `R` to return. Without it, the op reads the last offset, which
            waits for the GPU.

    Returns:
        The values, `[R, D]` in the dtype of `dense`, and `x_offsets`. A row that has no position
        in `dense` is zero.

    Example:
        >>> dense = tensor([[[10], [20]], [[30], [40]]])
        >>> values, offsets = ops.dense_to_jagged(dense, [tensor([0, 1, 4])])
        >>> values.tolist()
        [[10], [30], [40], [0]]
    """
    return _to_jagged(dense, x_offsets, total_L), [*x_offsets]


@public.composite(f"({_TO_JAGGED}) -> Tensor", _FBGEMM)
def dense_to_jagged_forward(
    dense: Tensor, x_offsets: Sequence[Tensor], total_L: int | None = None
) -> Tensor:
    """The same as `dense_to_jagged`, but returns only the values.

    It turns `dense [B, L1, .., Ln, D]` into `[R, D]` of the same dtype.

    Example:
        >>> dense = tensor([[[10], [20]], [[30], [40]]])
        >>> ops.dense_to_jagged_forward(dense, [tensor([0, 1, 3])], 3).tolist()
        [[10], [30], [40]]
    """
    return _to_jagged(dense, x_offsets, total_L)
