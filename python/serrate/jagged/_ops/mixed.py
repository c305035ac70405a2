"""The ops behind `serrate.jagged`'s adds and multiplies, which FBGEMM has only as Triton kernels.

Each takes two tensors of any dtypes, computes in the promoted one, and stores in that of the
first. Its last argument chooses between adding and multiplying.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from serrate._core import public
from serrate._core.autograd import ReverseOnly, differentiable_op
from serrate._core.registry import Kernel
from serrate.jagged._ops.convert import fake_to_dense, pad, take
from serrate.jagged._ops.elementwise import Constants, Gradients, fake_like_first, other_factors
from serrate.jagged._ops.padding import keeping_padding

_ops = torch.ops.serrate


def _forward(ctx: Any, kernel: Kernel, constants: Constants, left: Tensor, right: Tensor) -> Tensor:
    output = kernel(left, right, *constants)
    *layout, multiply = constants
    factors = other_factors(ctx, left, right) if multiply else (None, None)
    ctx.save_for_backward(*factors, *(layout[0] if layout else ()))
    ctx.left_shape, ctx.padding = left.shape, layout[1:]
    ctx.precision = torch.promote_types(left.dtype, right.dtype)
    return output


def _times(grad: Tensor, factor: Tensor | None, precision: torch.dtype) -> Tensor:
    """There is no factor in a sum, nor for a gradient that nobody needs."""
    return grad if factor is None else grad.to(precision) * factor


class JaggedJaggedElementwise(ReverseOnly):
    forward = staticmethod(_forward)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, y = ctx.saved_tensors
        return None, None, _times(grad, y, ctx.precision), _times(grad, x, ctx.precision)


class DenseToJaggedElementwise(ReverseOnly):
    forward = staticmethod(_forward)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        dense, values, *offsets = ctx.saved_tensors
        for_dense, for_values = None, grad
        if ctx.needs_input_grad[2]:
            rows = _times(grad, values, ctx.precision).to(grad.dtype)
            for_dense = pad(rows, offsets, ctx.left_shape)
        if dense is not None and ctx.precision == grad.dtype:
            for_values = _ops.dense_to_jagged_elementwise(dense, grad, offsets, True)
        elif dense is not None:
            rows = take(dense, offsets, grad.shape[0]).view_as(grad)
            for_values = _times(grad, rows, ctx.precision)
        return None, None, for_dense, for_values


class JaggedToDenseElementwise(ReverseOnly):
    forward = staticmethod(_forward)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        values, dense, *offsets = ctx.saved_tensors
        for_values, for_dense = None, grad
        if ctx.needs_input_grad[2]:
            num_rows = ctx.left_shape[0]
            factor = None if dense is None else take(dense, offsets, num_rows)
            for_values = _times(take(grad, offsets, num_rows), factor, ctx.precision)
        if values is not None and ctx.precision == grad.dtype:
            for_dense = _ops.jagged_to_dense_elementwise(values, grad, offsets, *ctx.padding, True)
        elif values is not None:
            padded = _ops.jagged_to_padded_dense(values, offsets, *ctx.padding)
            for_dense = _times(grad, padded, ctx.precision)
        return None, None, for_values, for_dense


def _fake_to_dense(values: Tensor, _dense: Tensor, offsets: Any, lengths: Any, *_: Any) -> Tensor:
    return fake_to_dense(values, offsets, lengths)


def _fake_to_jagged(dense: Tensor, values: Tensor, *_: Any) -> Tensor:
    return dense.new_empty(values.shape)


_jagged_jagged = differentiable_op(
    "_jagged_jagged_elementwise", fake_like_first, JaggedJaggedElementwise, 2
)
_to_jagged = differentiable_op(
    "_dense_to_jagged_elementwise", _fake_to_jagged, DenseToJaggedElementwise, 2
)
_to_dense = differentiable_op(
    "_jagged_to_dense_elementwise", _fake_to_dense, JaggedToDenseElementwise, 2
)


@public.composite("(Tensor x, Tensor y, bool multiply) -> Tensor", replaces=None)
def jagged_jagged_elementwise(x: Tensor, y: Tensor, multiply: bool) -> Tensor:
    """Adds or multiplies the values of two jagged tensors with equal offsets. It has gradients.

    Args:
        x: `[R, D]`, as float64, float32, float16, bfloat16, int32 or int64.
        y: `[R, D]`, in any of those dtypes.
        multiply: Whether to multiply instead of adding.

    Returns:
        `[R, D]`, computed in the promoted dtype and stored in that of `x`.

    Example:
        >>> ops.jagged_jagged_elementwise(tensor([[2, 3]]), tensor([[4, 5]]), True).tolist()
        [[8, 15]]
    """
    return _jagged_jagged(x, y, multiply)


@public.composite(
    "(Tensor dense, Tensor jagged_values, Tensor[] jagged_offsets, bool multiply) -> Tensor",
    replaces=None,
)
def dense_to_jagged_elementwise(
    dense: Tensor, jagged_values: Tensor, jagged_offsets: Sequence[Tensor], multiply: bool
) -> Tensor:
    """Runs `dense_to_jagged`, and adds or multiplies by jagged values. It has gradients.

    Args:
        dense: `[B, L1, .., Ln, D]`, as float64, float32, float16, bfloat16, int32 or int64.
        jagged_values: `[R, D]`, in any of those dtypes.
        jagged_offsets: One tensor for each level, as in `jagged_to_padded_dense`.
        multiply: Whether to multiply instead of adding.

    Returns:
        `[R, D]`, computed in the promoted dtype and stored in that of `dense`.

    Example:
        >>> x, y = tensor([[1], [2], [3], [4]]), tensor([[[10], [20]], [[30], [40]]])
        >>> offsets = [tensor([0, 1, 4])]
        >>> ops.dense_to_jagged_elementwise(y, x, offsets, False).tolist()
        [[11], [32], [43], [4]]
    """
    return _to_jagged(dense, jagged_values, jagged_offsets, multiply)


@public.composite(
    "(Tensor jagged_values, Tensor operation_dense, Tensor[] jagged_offsets, "
    "SymInt[] jagged_max_lengths, float padding_value, bool multiply) -> Tensor",
    replaces=None,
    interceptor=keeping_padding("jagged_to_dense_elementwise", position=4),
)
def jagged_to_dense_elementwise(
    jagged_values: Tensor,
    operation_dense: Tensor,
    jagged_offsets: Sequence[Tensor],
    jagged_max_lengths: Sequence[int],
    padding_value: float,
    multiply: bool,
) -> Tensor:
    """Runs `jagged_to_padded_dense`, and adds or multiplies by a dense tensor. It has gradients.

    Args:
        jagged_values: `[R, D]`, as float64, float32, float16, bfloat16, int32 or int64.
        operation_dense: `[B, L1, .., Ln, D]`, in any of those dtypes.
        jagged_offsets: One tensor for each level, as in `jagged_to_padded_dense`.
        jagged_max_lengths: The dense length of each level, `L1` to `Ln`.
        padding_value: The padding, to which the operation applies too.
        multiply: Whether to multiply instead of adding.

    Returns:
        `[B, L1, .., Ln, D]`, computed in the promoted dtype and stored in that of `jagged_values`.

    Example:
        >>> x, y = tensor([[1], [2], [3], [4]]), tensor([[[10], [20]], [[30], [40]]])
        >>> offsets = [tensor([0, 1, 4])]
        >>> ops.jagged_to_dense_elementwise(x, y, offsets, [2], 5, True).tolist()
        [[[10], [100]], [[60], [120]]]
    """
    return _to_dense(
        jagged_values, operation_dense, jagged_offsets, jagged_max_lengths, padding_value, multiply
    )
