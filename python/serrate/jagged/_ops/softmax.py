"""The softmax down each segment, and its gradient."""

from typing import Any

import torch
from torch import Tensor

from serrate._core import public
from serrate._core.autograd import ReverseOnly, differentiable_op
from serrate._core.registry import Kernel
from serrate.jagged._ops.cuts import splice

__all__ = ["jagged_softmax", "jagged_softmax_backward", "jagged_softmax_forward"]

_ops = torch.ops.serrate
FBGEMM_IN_FLOAT32 = public.Replaces(
    "fbgemm", "[Sums are float32, and dropped rows zero](sequences.md#differences-from-fbgemm)"
)


def _fake(values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape)


class Softmax(ReverseOnly):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: tuple[Any, ...], values: Tensor) -> Tensor:
        offsets, ctx.max_length = constants
        ctx.save_for_backward(output := kernel(values, *constants), offsets)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, _ops.jagged_softmax_backward(grad, *ctx.saved_tensors, ctx.max_length)


class SoftmaxGradient(ReverseOnly):
    @staticmethod
    def forward(
        ctx: Any, kernel: Kernel, constants: tuple[Any, ...], grad: Tensor, output: Tensor
    ) -> Tensor:
        offsets, ctx.max_length = constants
        ctx.save_for_backward(grad, output, offsets)
        return kernel(grad, output, *constants)

    @staticmethod
    def backward(ctx: Any, second: Tensor) -> tuple[Tensor | None, ...]:
        first, output, offsets = ctx.saved_tensors

        def kept(rows: Tensor) -> Tensor:
            return splice(rows, offsets, None, offsets, None, ctx.max_length, rows.shape[0])

        def dot(rows: Tensor) -> Tensor:
            sums = _ops.jagged_reduce(kept(rows * output), offsets, "sum")
            return _ops.jagged_broadcast(sums, offsets, rows.shape[0])

        for_first = _ops.jagged_softmax_backward(second, output, offsets, ctx.max_length)
        return None, None, for_first, kept(second * (first - dot(first)) - first * dot(second))


_softmax = differentiable_op("_jagged_softmax", _fake, Softmax)
_gradient = differentiable_op("_jagged_softmax_backward", _fake, SoftmaxGradient, 2)
_SEGMENTS = "Tensor x_offsets, SymInt max_L"


@public.composite(f"(Tensor values, {_SEGMENTS}) -> (Tensor, Tensor)", FBGEMM_IN_FLOAT32)
def jagged_softmax(values: Tensor, x_offsets: Tensor, max_L: int) -> tuple[Tensor, Tensor]:
    """Computes the softmax down the rows of each segment, for each column. It has a gradient.

    Args:
        values: `[R]` or `[R, D]`, as floats.
        x_offsets: `[B + 1]`.
        max_L: A segment's rows beyond this many take no part, and get zeros. To keep all, pass `R`.

    Returns:
        A tensor like `values`, and `x_offsets`.

    Example:
        >>> ops.jagged_softmax(tensor([4.0, 4, 9]), tensor([0, 2, 3]), 3)[0].tolist()
        [0.5, 0.5, 1.0]
    """
    return _softmax(values, x_offsets, max_L), x_offsets


@public.composite(f"(Tensor values, {_SEGMENTS}) -> Tensor", FBGEMM_IN_FLOAT32)
def jagged_softmax_forward(values: Tensor, x_offsets: Tensor, max_L: int) -> Tensor:
    """The same as `jagged_softmax`, but it returns only the values.

    Example:
        >>> ops.jagged_softmax_forward(tensor([4.0, 4, 9]), tensor([0, 2, 3]), 1).tolist()
        [1.0, 0.0, 1.0]
    """
    return _softmax(values, x_offsets, max_L)


@public.composite(f"(Tensor grad_output, Tensor output, {_SEGMENTS}) -> Tensor", FBGEMM_IN_FLOAT32)
def jagged_softmax_backward(
    grad_output: Tensor, output: Tensor, x_offsets: Tensor, max_L: int
) -> Tensor:
    """Computes the gradient of `jagged_softmax`, from its `output` and that one's gradient.

    Example:
        >>> grad, output = tensor([1.0, 0]), tensor([0.5, 0.5])
        >>> ops.jagged_softmax_backward(grad, output, tensor([0, 2]), 2).tolist()
        [0.25, -0.25]
    """
    return _gradient(grad_output, output, x_offsets, max_L)
