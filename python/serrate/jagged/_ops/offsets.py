"""Prefix sums, which turn lengths into offsets, and the op that turns offsets into positions."""

import math
from collections.abc import Sequence

from torch import Tensor

from serrate._core import public
from serrate._core.registry import native_op, size_or_unknown

_FBGEMM = public.Replaces(
    "fbgemm",
    "[int32 and int64, and sums of floats on the CPU](jagged.md#lengths-offsets-and-positions)",
)


def _fake_cumsum(t_in: Tensor) -> Tensor:
    return t_in.new_empty(t_in.shape)


def _fake_complete_cumsum(t_in: Tensor) -> Tensor:
    return t_in.new_empty(*t_in.shape[:-1], t_in.shape[-1] + 1)


@public.native(_fake_cumsum, _FBGEMM, no_derivative_for=["t_in"])
def asynchronous_inclusive_cumsum(t_in: Tensor) -> Tensor:
    """Sums each element with all before it, which turns lengths into the segments' ends.

    Args:
        t_in: Any shape, summed as if it were flat. It is int32 or int64, whose sums wrap. The CPU
            also takes floats, without a gradient.

    Returns:
        The sums, with the shape and the dtype of `t_in`.

    Example:
        >>> ops.asynchronous_inclusive_cumsum(tensor([2, 0, 3])).tolist()
        [2, 2, 5]
    """


@public.native(_fake_cumsum, _FBGEMM, no_derivative_for=["t_in"])
def asynchronous_exclusive_cumsum(t_in: Tensor) -> Tensor:
    """Sums all elements before each one, which turns lengths into the segments' starts.

    Args:
        t_in: Any shape, summed as if it were flat. It is int32 or int64, whose sums wrap. The CPU
            also takes floats, without a gradient.

    Returns:
        The sums, with the shape and the dtype of `t_in`.

    Example:
        >>> ops.asynchronous_exclusive_cumsum(tensor([2, 0, 3])).tolist()
        [0, 2, 2]
    """


@public.native(_fake_complete_cumsum, _FBGEMM, no_derivative_for=["t_in"])
def asynchronous_complete_cumsum(t_in: Tensor) -> Tensor:
    """Turns lengths into offsets: a zero, and then the running sums.

    Args:
        t_in: `[n]`, or `[T, n]` to sum each row on its own. It is int32 or int64, whose sums wrap.
            The CPU also takes floats, without a gradient.

    Returns:
        `[n + 1]` or `[T, n + 1]`, in the dtype of `t_in`.

    Example:
        >>> ops.asynchronous_complete_cumsum(tensor([2, 0, 3])).tolist()
        [0, 2, 2, 5]
    """


@public.native(_fake_complete_cumsum, _FBGEMM, no_derivative_for=["values"])
def asynchronous_batched_complete_cumsum(values: Tensor) -> Tensor:
    """Turns each row of lengths into offsets: a zero, and then the running sums.

    Args:
        values: `[T, n]`, as int32 or int64, whose sums wrap. The CPU also takes floats, without a
            gradient.

    Returns:
        `[T, n + 1]`, in the dtype of `values`.

    Example:
        >>> ops.asynchronous_batched_complete_cumsum(tensor([[2, 0, 3], [1, 1, 1]])).tolist()
        [[0, 2, 2, 5], [0, 1, 2, 3]]
    """


@public.native(lambda offsets, range_size: offsets.new_empty(range_size), _FBGEMM)
def offsets_range(offsets: Tensor, range_size: int) -> Tensor:
    """Gives each element its position within its segment.

    Args:
        offsets: `[B]`, the start of each segment, as int32 or int64.
        range_size: The number of elements, which is also the end of the last segment.

    Returns:
        `[range_size]`, in the dtype of `offsets`. Elements before the first start get 0.

    Example:
        >>> ops.offsets_range(tensor([0, 2, 2]), 5).tolist()
        [0, 1, 0, 1, 2]
    """


def _fake_lengths_range(lengths: Tensor, shape: list[int] | None) -> Tensor:
    return lengths.new_empty(size_or_unknown(None if shape is None else math.prod(shape)))


_lengths_range = native_op("_lengths_range", _fake_lengths_range)


@public.composite("(Tensor t_in, SymInt[]? shape=None) -> Tensor", _FBGEMM)
def lengths_range(t_in: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """Counts from 0 within each segment.

    Args:
        t_in: `[B]`, the lengths, as int32 or int64.
        shape: Any sizes whose product is the sum of the lengths. Without them, the op waits for
            the GPU.

    Returns:
        A vector of that many elements, in the dtype of `t_in`.

    Example:
        >>> ops.lengths_range(tensor([2, 0, 3]), [5]).tolist()
        [0, 1, 0, 1, 2]
    """
    return _lengths_range(t_in, shape)


@public.composite("(Tensor lengths) -> Tensor", _FBGEMM)
def repeat_arange(lengths: Tensor) -> Tensor:
    """The same as `lengths_range` without a shape, so it waits for the GPU.

    Example:
        >>> ops.repeat_arange(tensor([2, 0, 3])).tolist()
        [0, 1, 0, 1, 2]
    """
    return _lengths_range(lengths, None)
