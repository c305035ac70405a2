"""Adds and multiplies between jagged and dense tensors.

Autograd itself converts a gradient to its input's dtype, and sums it over broadcast dims.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from serrate._core import public
from serrate._core.autograd import ReverseOnly, differentiable_op, gradient_op
from serrate._core.registry import Kernel
from serrate.jagged._ops.convert import pad, take

_ops = torch.ops.serrate

_FBGEMM = public.Replaces(
    "fbgemm",
    "[Some gradients are corrected, and bool raises](jagged.md#differences-from-fbgemms-ops)",
)

Gradients = tuple[Tensor | None, ...]
Constants = tuple[Any, ...]


def fake_like_first(first: Tensor, *_: Any) -> Tensor:
    return first.new_empty(first.shape)


# The ops with a jagged output: `x + take(y)` and `x * take(y)`.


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


_add = differentiable_op(
    "_jagged_dense_elementwise_add_jagged_output", fake_like_first, JaggedDenseAdd, 2
)
_add_both = differentiable_op(
    "_jagged_dense_dense_elementwise_add_jagged_output", fake_like_first, JaggedDenseAdd, 3
)
_mul = differentiable_op("_jagged_dense_elementwise_mul", fake_like_first, JaggedDenseMul, 2)
_padded_product = gradient_op(
    "_jagged_dense_elementwise_mul_backward", _fake_padded_product, PaddedProduct, 2
)

_X = "Tensor x_values, Tensor[] x_offsets"


@public.composite(f"({_X}, Tensor y) -> (Tensor, Tensor[])", _FBGEMM)
def jagged_dense_elementwise_add_jagged_output(
    x_values: Tensor, x_offsets: Sequence[Tensor], y: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Adds to each jagged row the row at its position in a dense tensor. It has gradients.

    A row that has no position in `y` gets zero added.

    Args:
        x_values: `[R, D]`, as float64, float32, float16, bfloat16, int32 or int64.
        x_offsets: One tensor for each level, as in `jagged_to_padded_dense`.
        y: `[B, L1, .., Ln, D]`, in the same dtype.

    Returns:
        The sums, `[R, D]` in that dtype, and `x_offsets`.

    Example:
        >>> x, y = tensor([[1], [2], [3], [4]]), tensor([[[10], [20]], [[30], [40]]])
        >>> offsets = [tensor([0, 1, 4])]
        >>> ops.jagged_dense_elementwise_add_jagged_output(x, offsets, y)[0].tolist()
        [[11], [32], [43], [4]]
    """
    return _add(x_values, y, x_offsets), [*x_offsets]


@public.composite(f"({_X}, Tensor y_0, Tensor y_1) -> (Tensor, Tensor[])", _FBGEMM)
def jagged_dense_dense_elementwise_add_jagged_output(
    x_values: Tensor, x_offsets: Sequence[Tensor], y_0: Tensor, y_1: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Adds two dense tensors to a jagged one, and rounds after each add. It has gradients.

    Args:
        x_values: `[R, D]`, as float64, float32, float16, bfloat16, int32 or int64.
        x_offsets: One tensor for each level, as in `jagged_to_padded_dense`.
        y_0: `[B, L1, .., Ln, D]`, in the same dtype.
        y_1: Like `y_0`. Beside bfloat16 it may be float32, and is then rounded first.

    Returns:
        The sums, `[R, D]` in the dtype of `x_values`, and `x_offsets`.

    Example:
        >>> x, y = tensor([[1], [2], [3], [4]]), tensor([[[10], [20]], [[30], [40]]])
        >>> offsets = [tensor([0, 1, 4])]
        >>> ops.jagged_dense_dense_elementwise_add_jagged_output(x, offsets, y, y)[0].tolist()
        [[21], [62], [83], [4]]
    """
    return _add_both(x_values, y_0, y_1, x_offsets), [*x_offsets]


@public.composite(f"({_X}, Tensor y_0, Tensor y_1) -> Tensor", _FBGEMM)
def jagged_dense_dense_elementwise_add_jagged_output_forward(
    x_values: Tensor, x_offsets: Sequence[Tensor], y_0: Tensor, y_1: Tensor
) -> Tensor:
    """The same as `jagged_dense_dense_elementwise_add_jagged_output`, but returns only the sums.

    They have the shape `[R, D]` and the dtype of `x_values`.

    Example:
        >>> x, y = tensor([[1], [2], [3], [4]]), tensor([[[10], [20]], [[30], [40]]])
        >>> offsets = [tensor([0, 1, 4])]
        >>> ops.jagged_dense_dense_elementwise_add_jagged_output_forward(x, offsets, y, y).tolist()
        [[21], [62], [83], [4]]
    """
    return _add_both(x_values, y_0, y_1, x_offsets)


@public.composite(f"({_X}, Tensor y) -> (Tensor, Tensor[])", _FBGEMM)
def jagged_dense_elementwise_mul(
    x_values: Tensor, x_offsets: Sequence[Tensor], y: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Multiplies each jagged row by the row at its position in a dense tensor. It has gradients.

    A row that has no position in `y` is multiplied by zero.

    Args:
        x_values: `[R, D]`, as float64, float32, float16, bfloat16, int32 or int64.
        x_offsets: One tensor for each level, as in `jagged_to_padded_dense`.
        y: `[B, L1, .., Ln, D]`, in the same dtype.

    Returns:
        The products, `[R, D]` in that dtype, and `x_offsets`.

    Example:
        >>> x, y = tensor([[1], [2], [3], [4]]), tensor([[[10], [20]], [[30], [40]]])
        >>> offsets = [tensor([0, 1, 4])]
        >>> ops.jagged_dense_elementwise_mul(x, offsets, y)[0].tolist()
        [[10], [60], [120], [0]]
    """
    return _mul(x_values, y, x_offsets), [*x_offsets]


@public.composite(f"({_X}, Tensor y) -> Tensor", _FBGEMM)
def jagged_dense_elementwise_mul_forward(
    x_values: Tensor, x_offsets: Sequence[Tensor], y: Tensor
) -> Tensor:
    """The same as `jagged_dense_elementwise_mul`, but returns only the products.

    They have the shape `[R, D]` and the dtype of `x_values`.

    Example:
        >>> x, y = tensor([[1], [2], [3], [4]]), tensor([[[10], [20]], [[30], [40]]])
        >>> offsets = [tensor([0, 1, 4])]
        >>> ops.jagged_dense_elementwise_mul_forward(x, offsets, y).tolist()
        [[10], [60], [120], [0]]
    """
    return _mul(x_values, y, x_offsets)


@public.composite(
    "(Tensor grad_output, Tensor[] x_offsets, Tensor y, Tensor x_values) -> (Tensor, Tensor)",
    _FBGEMM,
)
def jagged_dense_elementwise_mul_backward(
    grad_output: Tensor, x_offsets: Sequence[Tensor], y: Tensor, x_values: Tensor
) -> tuple[Tensor, Tensor]:
    """Computes the gradients of `jagged_dense_elementwise_mul`.

    `grad_output` is `[R, D]`, in the dtype of the others, which are those of the forward call.

    Returns:
        The gradients for `x_values` and for `y`, with their shapes and dtype.

    Example:
        >>> x, y = tensor([[1], [2], [3], [4]]), tensor([[[10], [20]], [[30], [40]]])
        >>> offsets = [tensor([0, 1, 4])]
        >>> grads = ops.jagged_dense_elementwise_mul_backward(torch.ones_like(x), offsets, y, x)
        >>> [grad.flatten().tolist() for grad in grads]
        [[10, 30, 40, 0], [1, 0, 2, 3]]
    """
    for_y = _padded_product(grad_output, x_values, x_offsets, y.shape)
    return _mul(grad_output, y, x_offsets), for_y


# The op with a dense output: `pad(x) + y`.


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


@public.composite(f"({_X}, Tensor y) -> Tensor", _FBGEMM)
def jagged_dense_elementwise_add(
    x_values: Tensor, x_offsets: Sequence[Tensor], y: Tensor
) -> Tensor:
    """Pads a jagged tensor with zeros and adds a dense one, in one pass. It has gradients.

    Args:
        x_values: `[R, D]`, as float64, float32, float16, bfloat16, int32 or int64.
        x_offsets: One tensor for each level, as in `jagged_to_padded_dense`.
        y: `[B, L1, .., Ln, D]`, in any of those dtypes. The first and the last dim broadcast.

    Returns:
        `[B, L1, .., Ln, D]`, in the dtype that PyTorch promotes the two to.

    Example:
        >>> x, y = tensor([[1], [2], [3], [4]]), tensor([[[10], [20]], [[30], [40]]])
        >>> offsets = [tensor([0, 1, 4])]
        >>> ops.jagged_dense_elementwise_add(x, offsets, y).tolist()
        [[[11], [20]], [[32], [43]]]
    """
    return _add_to_dense(x_values, y, x_offsets)
