"""Adds and multiplies between jagged and dense tensors.

Autograd itself converts a gradient to its input's dtype, and sums it over broadcast dims.
"""

from typing import Any

import torch
from torch import Tensor

from serrate._core.autograd import ReverseOnly, differentiable_op, gradient_op
from serrate._core.registry import Kernel, composite_op
from serrate.jagged._ops.convert import pad, take

_ops = torch.ops.serrate

Gradients = tuple[Tensor | None, ...]
Constants = tuple[Any, ...]


def fake_like_first(first: Tensor, *_: Any) -> Tensor:
    return first.new_empty(first.shape)


# A jagged output: `x + take(y)` and `x * take(y)`.


class JaggedDenseAdd(ReverseOnly):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: Constants, x: Tensor, *ys: Tensor) -> Tensor:
        output = kernel(x, *ys, *constants)
        ctx.save_for_backward(*constants[0])
        ctx.y_shape = ys[0].shape
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        for_ys = ctx.needs_input_grad[3:]
        padded = pad(grad, ctx.saved_tensors, ctx.y_shape) if any(for_ys) else None
        return None, None, grad, *(padded if is_needed else None for is_needed in for_ys)


class JaggedDenseMul(ReverseOnly):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: Constants, x: Tensor, y: Tensor) -> Tensor:
        output = kernel(x, y, *constants)
        ctx.y_shape = y.shape
        ctx.save_for_backward(*other_factors(ctx, x, y), *constants[0])
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, y, *offsets = ctx.saved_tensors
        for_x = None if y is None else _ops.jagged_dense_elementwise_mul_forward(grad, offsets, y)
        for_y = None if x is None else _padded_product(grad, x, offsets, ctx.y_shape)
        return None, None, for_x, for_y


class PaddedProduct(ReverseOnly):
    forward = staticmethod(JaggedDenseMul.forward)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        left, right, *offsets = ctx.saved_tensors
        multiply = _ops.jagged_dense_elementwise_mul_forward.default
        return None, None, *(x if x is None else multiply(x, offsets, grad) for x in (right, left))


def other_factors(ctx: Any, left: Tensor, right: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """A factor is kept only for the other's gradient, since a dense one is large."""
    for_left, for_right = ctx.needs_input_grad[2:]
    return left if for_right else None, right if for_left else None


def _fake_padded_product(grad: Tensor, _x: Tensor, _offsets: Any, y_shape: Any) -> Tensor:
    return grad.new_empty(y_shape)


_ADD = "jagged_dense_elementwise_add_jagged_output"
_ADD_BOTH = "jagged_dense_dense_elementwise_add_jagged_output"
_MUL = "jagged_dense_elementwise_mul"
_X = "Tensor x_values, Tensor[] x_offsets"

_add = differentiable_op(f"_{_ADD}", fake_like_first, JaggedDenseAdd, 2)
_add_both = differentiable_op(f"_{_ADD_BOTH}", fake_like_first, JaggedDenseAdd, 3)
_mul = differentiable_op(f"_{_MUL}", fake_like_first, JaggedDenseMul, 2)
_padded_product = gradient_op(f"_{_MUL}_backward", _fake_padded_product, PaddedProduct, 2)


@composite_op(f"{_ADD}({_X}, Tensor y) -> (Tensor, Tensor[])")
def add(x: Tensor, offsets: list[Tensor], y: Tensor) -> tuple[Tensor, list[Tensor]]:
    return _add(x, y, offsets), offsets


@composite_op(f"{_ADD_BOTH}({_X}, Tensor y_0, Tensor y_1) -> (Tensor, Tensor[])")
def add_both(
    x: Tensor, offsets: list[Tensor], y_0: Tensor, y_1: Tensor
) -> tuple[Tensor, list[Tensor]]:
    return _add_both(x, y_0, y_1, offsets), offsets


@composite_op(f"{_ADD_BOTH}_forward({_X}, Tensor y_0, Tensor y_1) -> Tensor")
def add_both_forward(x: Tensor, offsets: list[Tensor], y_0: Tensor, y_1: Tensor) -> Tensor:
    return _add_both(x, y_0, y_1, offsets)


@composite_op(f"{_MUL}({_X}, Tensor y) -> (Tensor, Tensor[])")
def mul(x: Tensor, offsets: list[Tensor], y: Tensor) -> tuple[Tensor, list[Tensor]]:
    return _mul(x, y, offsets), offsets


@composite_op(f"{_MUL}_forward({_X}, Tensor y) -> Tensor")
def mul_forward(x: Tensor, offsets: list[Tensor], y: Tensor) -> Tensor:
    return _mul(x, y, offsets)


@composite_op(
    f"{_MUL}_backward(Tensor grad_output, Tensor[] x_offsets, Tensor y, Tensor x_values) "
    "-> (Tensor, Tensor)"
)
def mul_backward(
    grad: Tensor, offsets: list[Tensor], y: Tensor, x: Tensor
) -> tuple[Tensor, Tensor]:
    for_y = _padded_product(grad, x, offsets, y.shape)
    return _mul(grad, y, offsets), for_y


# A dense output: `pad(x) + y`.


def _fake_add_to_dense(x: Tensor, y: Tensor, offsets: list[Tensor]) -> Tensor:
    padded_shape = (offsets[0].numel() - 1, *y.shape[1:-1], x.shape[1] if x.dim() > 1 else 1)
    shape = torch.broadcast_shapes(padded_shape, y.shape)
    return x.new_empty(shape, dtype=torch.promote_types(x.dtype, y.dtype))


class JaggedDenseAddToDense(ReverseOnly):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: Constants, x: Tensor, y: Tensor) -> Tensor:
        output = kernel(x, y, *constants)
        ctx.save_for_backward(*constants[0])
        ctx.x_shape = x.shape
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        if not ctx.needs_input_grad[2]:
            return None, None, None, grad
        offsets = ctx.saved_tensors
        samples = grad.sum_to_size(offsets[0].numel() - 1, *grad.shape[1:])
        rows = take(samples, offsets, ctx.x_shape[0])
        return None, None, rows.sum(-1) if len(ctx.x_shape) == 1 else rows, grad


_add_to_dense = differentiable_op(
    "_jagged_dense_elementwise_add", _fake_add_to_dense, JaggedDenseAddToDense, 2
)


@composite_op(f"jagged_dense_elementwise_add({_X}, Tensor y) -> Tensor")
def add_to_dense(x: Tensor, offsets: list[Tensor], y: Tensor) -> Tensor:
    return _add_to_dense(x, y, offsets)
