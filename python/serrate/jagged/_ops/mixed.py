"""The ops behind `serrate.jagged`'s adds and multiplies, which FBGEMM has only as Triton kernels.

Each takes two tensors of any dtypes, computes in the promoted one, and stores in that of the
first. Its last argument chooses between adding and multiplying.
"""

from typing import Any

import torch
from torch import Tensor

from serrate._core.autograd import ReverseOnly, differentiable_op
from serrate._core.registry import Kernel, composite_op, intercept_calls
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


for _schema, _fake, _function in (
    (
        "jagged_jagged_elementwise(Tensor x, Tensor y, bool multiply) -> Tensor",
        fake_like_first,
        JaggedJaggedElementwise,
    ),
    (
        "dense_to_jagged_elementwise(Tensor dense, Tensor jagged_values, Tensor[] jagged_offsets, "
        "bool multiply) -> Tensor",
        _fake_to_jagged,
        DenseToJaggedElementwise,
    ),
    (
        "jagged_to_dense_elementwise(Tensor jagged_values, Tensor operation_dense, "
        "Tensor[] jagged_offsets, SymInt[] jagged_max_lengths, float padding_value, bool multiply) "
        "-> Tensor",
        _fake_to_dense,
        JaggedToDenseElementwise,
    ),
):
    _name = _schema.partition("(")[0]
    composite_op(_schema)(differentiable_op(f"_{_name}", _fake, _function, 2))

intercept_calls("jagged_to_dense_elementwise", keeping_padding("jagged_to_dense_elementwise", 4))
