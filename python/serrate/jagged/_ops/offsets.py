"""From lengths to offsets, and from offsets to positions."""

from torch import Tensor

from serrate._core.no_derivative import op_without_derivative
from serrate._core.registry import native_op


def _fake_cumsum(t_in: Tensor) -> Tensor:
    return t_in.new_empty(t_in.shape)


def _fake_complete_cumsum(t_in: Tensor) -> Tensor:
    return t_in.new_empty(*t_in.shape[:-1], t_in.shape[-1] + 1)


def _fake_offsets_range(offsets: Tensor, range_size: int) -> Tensor:
    return offsets.new_empty(range_size)


op_without_derivative("asynchronous_inclusive_cumsum", _fake_cumsum, "t_in")
op_without_derivative("asynchronous_exclusive_cumsum", _fake_cumsum, "t_in")
op_without_derivative("asynchronous_complete_cumsum", _fake_complete_cumsum, "t_in")
op_without_derivative("asynchronous_batched_complete_cumsum", _fake_complete_cumsum, "values")
native_op("offsets_range", _fake_offsets_range)
