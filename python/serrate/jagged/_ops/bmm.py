"""A matrix product for each segment. The gradients of either form are the two forms again."""

from typing import Any

import torch
from torch import Tensor

from serrate._core import public
from serrate._core.autograd import ReverseOnly, differentiable_op
from serrate._core.registry import Kernel
from serrate.jagged._ops.softmax import FBGEMM_IN_FLOAT32

__all__ = [
    "jagged_dense_bmm",
    "jagged_dense_bmm_forward",
    "jagged_jagged_bmm",
    "jagged_jagged_bmm_forward",
]

_ops = torch.ops.serrate


def _allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _fake_by_dense(left: Tensor, right: Tensor, *_: Any) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[2])


def _fake_by_jagged(left: Tensor, right: Tensor, offsets: Tensor, *_: Any) -> Tensor:
    return left.new_empty(offsets.numel() - 1, left.shape[1], right.shape[1])


class _Product(ReverseOnly):
    @staticmethod
    def forward(
        ctx: Any, kernel: Kernel, constants: tuple[Any, ...], left: Tensor, right: Tensor
    ) -> Tensor:
        offsets, ctx.max_length, _ = constants
        ctx.save_for_backward(left, right, offsets)
        return kernel(left, right, *constants)


class ByDense(_Product):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (left, right, offsets), (for_left, for_right) = ctx.saved_tensors, ctx.needs_input_grad[2:]
        by_dense, by_jagged = _ops.jagged_dense_bmm_forward, _ops.jagged_jagged_bmm_forward
        return (
            None,
            None,
            by_dense(grad, offsets, right.mT, ctx.max_length) if for_left else None,
            by_jagged(left, grad, offsets, ctx.max_length) if for_right else None,
        )


class ByJagged(_Product):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (left, right, offsets), (for_left, for_right) = ctx.saved_tensors, ctx.needs_input_grad[2:]
        by_dense = _ops.jagged_dense_bmm_forward
        return (
            None,
            None,
            by_dense(right, offsets, grad.mT, ctx.max_length) if for_left else None,
            by_dense(left, offsets, grad, ctx.max_length) if for_right else None,
        )


_by_dense = differentiable_op("_jagged_dense_bmm", _fake_by_dense, ByDense, 2)
_by_jagged = differentiable_op("_jagged_jagged_bmm", _fake_by_jagged, ByJagged, 2)
_BY_DENSE = "(Tensor x_values, Tensor x_offsets, Tensor y, SymInt max_L)"
_BY_JAGGED = "(Tensor x_values, Tensor y_values, Tensor x_offsets, SymInt max_L) -> Tensor"


@public.composite(f"{_BY_DENSE} -> (Tensor, Tensor)", FBGEMM_IN_FLOAT32)
def jagged_dense_bmm(
    x_values: Tensor, x_offsets: Tensor, y: Tensor, max_L: int
) -> tuple[Tensor, Tensor]:
    """Multiplies each segment by a matrix of its own. It has gradients.

    16-bit floats are summed in float32. On a GPU, float32 follows PyTorch's setting for TF32.

    Args:
        x_values: `[R, K]`, as floats.
        x_offsets: `[B + 1]`.
        y: `[B, K, N]`, in the same dtype.
        max_L: A segment's rows beyond this many get zeros. To keep all, pass `R`.

    Returns:
        `[R, N]`, and `x_offsets`.

    Example:
        >>> x, y = tensor([[1.0], [2], [3]]), tensor([[[10.0]], [[100]]])
        >>> ops.jagged_dense_bmm(x, tensor([0, 2, 3]), y, 3)[0].tolist()
        [[10.0], [20.0], [300.0]]
    """
    return _by_dense(x_values, y, x_offsets, max_L, _allows_tf32()), x_offsets


@public.composite(f"{_BY_DENSE} -> Tensor", FBGEMM_IN_FLOAT32)
def jagged_dense_bmm_forward(x_values: Tensor, x_offsets: Tensor, y: Tensor, max_L: int) -> Tensor:
    """The same as `jagged_dense_bmm`, but it returns only the values.

    Example:
        >>> x, y = tensor([[1.0], [2], [3]]), tensor([[[10.0]], [[100]]])
        >>> ops.jagged_dense_bmm_forward(x, tensor([0, 2, 3]), y, 1).tolist()
        [[10.0], [0.0], [300.0]]
    """
    return _by_dense(x_values, y, x_offsets, max_L, _allows_tf32())


@public.composite(_BY_JAGGED, FBGEMM_IN_FLOAT32)
def jagged_jagged_bmm(x_values: Tensor, y_values: Tensor, x_offsets: Tensor, max_L: int) -> Tensor:
    """Multiplies each segment of `x_values`, transposed, by that of `y_values`. It has gradients.

    16-bit floats are summed in float32. On a GPU, float32 follows PyTorch's setting for TF32.

    Args:
        x_values: `[R, M]`, as floats.
        y_values: `[R, N]`, in the same dtype.
        x_offsets: `[B + 1]`, for both.
        max_L: A segment's rows beyond this many take no part. To keep all, pass `R`.

    Returns:
        `[B, M, N]`, with zeros for an empty segment.

    Example:
        >>> x = tensor([[1.0], [2], [3]])
        >>> ops.jagged_jagged_bmm(x, x, tensor([0, 2, 3]), 3).tolist()
        [[[5.0]], [[9.0]]]
    """
    return _by_jagged(x_values, y_values, x_offsets, max_L, _allows_tf32())


@public.composite(_BY_JAGGED, FBGEMM_IN_FLOAT32)
def jagged_jagged_bmm_forward(
    x_values: Tensor, y_values: Tensor, x_offsets: Tensor, max_L: int
) -> Tensor:
    """The same as `jagged_jagged_bmm`, under the name that traced graphs use.

    Example:
        >>> x = tensor([[1.0], [2], [3]])
        >>> ops.jagged_jagged_bmm_forward(x, x, tensor([0, 2, 3]), 1).tolist()
        [[[1.0]], [[9.0]]]
    """
    return _by_jagged(x_values, y_values, x_offsets, max_L, _allows_tf32())
