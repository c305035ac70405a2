"""One row for each segment, and back. A sum and a broadcast are each other's gradient."""

from typing import Any

import torch
from torch import Tensor

from serrate._core import public
from serrate._core.autograd import ReverseOnly, differentiable_op
from serrate._core.registry import Kernel
from serrate.jagged._ops.cuts import rows_like

__all__ = ["jagged_broadcast", "jagged_reduce"]

_ops = torch.ops.serrate


def shared_among(grad: Tensor, counts: Tensor) -> Tensor:
    """Divides in float32 or wider, since a 16-bit float cannot hold every count."""
    wide = torch.promote_types(grad.dtype, torch.float32)
    return (grad.to(wide) / counts.clamp(min=1)).to(grad.dtype)


class Reduce(ReverseOnly):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: tuple[Any, ...], values: Tensor) -> Tensor:
        offsets, ctx.mode = constants
        results = kernel(values, *constants)
        ctx.save_for_backward(offsets, *[values, results] * (ctx.mode == "max"))
        ctx.shape = values.shape
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        offsets, *of_max = ctx.saved_tensors
        num_rows = ctx.shape[0]
        if ctx.mode == "mean":
            grad = shared_among(grad, offsets.diff().view(-1, *[1] * (grad.dim() - 1)))
        if ctx.mode != "max":
            return None, None, _ops.jagged_broadcast(grad, offsets, num_rows)
        values, maxima = (each.detach() for each in of_max)
        is_max = (values == _ops.jagged_broadcast(maxima, offsets, num_rows)) | values.isnan()
        grad = shared_among(grad, _ops.jagged_reduce(is_max.int(), offsets, "sum"))
        return None, None, _ops.jagged_broadcast(grad, offsets, num_rows).where(is_max, 0)


class Broadcast(ReverseOnly):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: tuple[Any, ...], dense: Tensor) -> Tensor:
        ctx.save_for_backward(constants[0])
        return kernel(dense, *constants)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, _ops.jagged_reduce(grad, *ctx.saved_tensors, "sum")


_reduce = differentiable_op(
    "_jagged_reduce", lambda values, offsets, _: rows_like(values, offsets.numel() - 1), Reduce
)
_broadcast = differentiable_op(
    "_jagged_broadcast", lambda dense, _, num_rows: rows_like(dense, num_rows), Broadcast
)


@public.composite("(Tensor values, Tensor offsets, str mode) -> Tensor", None)
def jagged_reduce(values: Tensor, offsets: Tensor, mode: str) -> Tensor:
    """Reduces each segment to one row. An empty one gives zeros. It has a gradient.

    16-bit floats are summed in float32. Equal maxima share their gradient, as in `torch.amax`.

    Args:
        values: `[R]` or `[R, D]`, as floats. The sum and the maximum take int32 and int64 too.
        offsets: `[B + 1]`.
        mode: `"sum"`, `"mean"` or `"max"`.

    Returns:
        `[B]` or `[B, D]`, in the dtype of `values`.

    Example:
        >>> ops.jagged_reduce(tensor([1.0, 2, 7]), tensor([0, 2, 2, 3]), "mean").tolist()
        [1.5, 0.0, 7.0]
    """
    return _reduce(values, offsets, mode)


@public.composite("(Tensor dense, Tensor offsets, SymInt? num_rows=None) -> Tensor", None)
def jagged_broadcast(dense: Tensor, offsets: Tensor, num_rows: int | None = None) -> Tensor:
    """Repeats row `b` of `dense` for each row of segment `b`. It has a gradient.

    Args:
        dense: `[B]` or `[B, D]`, of any dtype.
        offsets: `[B + 1]`.
        num_rows: The rows to return, at least the last offset. Those outside the offsets are
            zeros. Without it, the op waits for the GPU.

    Example:
        >>> ops.jagged_broadcast(tensor([5, 6, 7]), tensor([0, 2, 2, 3])).tolist()
        [5, 5, 7]
    """
    return _broadcast(dense, offsets, num_rows)
