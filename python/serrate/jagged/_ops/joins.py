"""Joins jagged tensors segment by segment, and splits them. Each is the other's gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from serrate._core import public
from serrate._core.autograd import ReverseOnly, differentiable_list_op, differentiable_op
from serrate._core.registry import Kernel
from serrate._core.torch_internals import skip_gradients_of_integers
from serrate.jagged._ops.cuts import rows_like

__all__ = ["jagged_concat", "jagged_split"]

_ops = torch.ops.serrate


def _fake_concat(
    values: list[Tensor], offsets: list[Tensor], num_rows: int | None
) -> tuple[Tensor, Tensor]:
    total = sum(each.shape[0] for each in values)
    joined = max(offsets, key=lambda each: each.element_size()).new_empty(offsets[0].shape)
    return rows_like(values[0], total if num_rows is None else num_rows), joined


def _fake_split(values: Tensor, offsets: list[Tensor], num_rows: list[int] | None) -> list[Tensor]:
    counts: Sequence[int | None] = num_rows if num_rows else [None for _ in offsets]
    return [rows_like(values, count) for count in counts]


class Concat(ReverseOnly):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: tuple[Any, ...], *values: Tensor) -> Any:
        results = kernel(*values, *constants)
        ctx.save_for_backward(*constants[0])
        ctx.shapes = [each.shape for each in values]
        skip_gradients_of_integers(ctx)
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        sizes = [shape[0] for shape in ctx.shapes]
        return None, None, *_ops.jagged_split(grad, ctx.saved_tensors, sizes)


class Split(ReverseOnly):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: tuple[Any, ...], values: Tensor) -> Any:
        ctx.save_for_backward(*constants[0])
        ctx.shape = values.shape
        return tuple(kernel(values, *constants))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, _ops.jagged_concat(grads, ctx.saved_tensors, ctx.shape[0])[0]


_concat = differentiable_list_op("_jagged_concat", _fake_concat, Concat)
_split = differentiable_op("_jagged_split", _fake_split, Split)


@public.composite(
    "(Tensor[] values, Tensor[] offsets, SymInt? num_rows=None) -> (Tensor, Tensor)", None
)
def jagged_concat(
    values: Sequence[Tensor], offsets: Sequence[Tensor], num_rows: int | None = None
) -> tuple[Tensor, Tensor]:
    """Joins jagged tensors, so that each segment has the inputs' segments in turn.

    It has gradients, and never waits for the GPU.

    Args:
        values: Each is `[R]` or `[R, D]`, with its own `R` and all of one dtype.
        offsets: For each of them, `[B + 1]`.
        num_rows: The rows to return, at least as many as the segments have. Zeros fill the rest.
            By default there are as many as the inputs have together.

    Returns:
        The values, and their offsets from 0.

    Example:
        >>> history, candidates = tensor([1, 2, 3]), tensor([8, 9])
        >>> offsets = [tensor([0, 2, 3]), tensor([0, 1, 2])]
        >>> [each.tolist() for each in ops.jagged_concat([history, candidates], offsets)]
        [[1, 2, 8, 3, 9], [0, 3, 5]]
    """
    if not values and not offsets:
        raise RuntimeError("jagged_concat: there must be at least one jagged tensor, got none")
    return _concat(values, offsets, num_rows)


@public.composite("(Tensor values, Tensor[] offsets, SymInt[]? num_rows=None) -> Tensor[]", None)
def jagged_split(
    values: Tensor, offsets: Sequence[Tensor], num_rows: Sequence[int] | None = None
) -> list[Tensor]:
    """Takes apart what `jagged_concat` has joined. It has a gradient.

    Args:
        values: The joined values, `[R]` or `[R, D]`.
        offsets: Those of each part, `[B + 1]`.
        num_rows: The rows of each part, at least its last offset. Zeros fill the rest. Without
            these, the op waits for the GPU.

    Example:
        >>> offsets = [tensor([0, 2, 3]), tensor([0, 1, 2])]
        >>> [each.tolist() for each in ops.jagged_split(tensor([1, 2, 8, 3, 9]), offsets)]
        [[1, 2, 3], [8, 9]]
    """
    return list(_split(values, offsets, num_rows))
