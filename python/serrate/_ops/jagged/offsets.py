"""From lengths to offsets, and from offsets to positions."""

from torch import Tensor

from serrate._registry import native_op


def _fake_cumsum(t_in: Tensor) -> Tensor:
    return t_in.new_empty(t_in.shape)


def _fake_complete_cumsum(t_in: Tensor) -> Tensor:
    return t_in.new_empty(*t_in.shape[:-1], t_in.shape[-1] + 1)


def _fake_offsets_range(offsets: Tensor, range_size: int) -> Tensor:
    return offsets.new_empty(range_size)


native_op("asynchronous_inclusive_cumsum", _fake_cumsum)
native_op("asynchronous_exclusive_cumsum", _fake_cumsum)
native_op("asynchronous_complete_cumsum", _fake_complete_cumsum)
native_op("asynchronous_batched_complete_cumsum", _fake_complete_cumsum)
native_op("offsets_range", _fake_offsets_range)
