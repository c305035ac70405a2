"""Picking rows from many matrices at once."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from serrate._core.autograd import linear_op
from serrate._core.registry import composite_op


def _fake_group_select(
    sources: list[Tensor], indices: list[Tensor], num_rows: list[int], is_transposed: bool
) -> list[Tensor]:
    counts = num_rows if is_transposed else [each.numel() for each in indices]
    pairs = zip(sources, counts, strict=True)
    return [source.new_empty(count, *source.shape[1:]) for source, count in pairs]


def _fake_batch_select(
    sources: list[Tensor],
    indices: list[Tensor],
    counts: list[int],
    rows: list[int],
    widths: list[int],
    is_side_by_side: bool,
    is_transposed: bool,
) -> list[Tensor]:
    matrices = zip(rows if is_transposed else counts, widths, strict=True)
    return [sources[0].new_empty(sum(count * width for count, width in matrices))]


def _transpose_group(
    sources: Sequence[Tensor], num_rows: Sequence[int], is_transposed: bool
) -> tuple[list[int], bool]:
    return [source.shape[0] for source in sources], not is_transposed


def _transpose_batch(sources: Sequence[Tensor], *constants: Any) -> tuple[Any, ...]:
    return *constants[:-1], not constants[-1]


_group_select = linear_op("_group_index_select_dim0", _fake_group_select, _transpose_group)
_batch_select = linear_op("_batch_index_select_dim0", _fake_batch_select, _transpose_batch)


@composite_op("group_index_select_dim0(Tensor[] input_group, Tensor[] indices_group) -> Tensor[]")
def group_index_select_dim0(input_group: list[Tensor], indices_group: list[Tensor]) -> list[Tensor]:
    # The dispatcher finds no kernel for a call without tensors.
    if not input_group and not indices_group:
        return []
    return _group_select(input_group, indices_group, [], False)


@composite_op(
    "batch_index_select_dim0(Tensor inputs, Tensor indices, SymInt[] input_num_indices, "
    "SymInt[] input_rows, SymInt[] input_columns, bool permute_output_dim_0_1=False) -> Tensor"
)
def batch_index_select_dim0(
    inputs: Tensor,
    indices: Tensor,
    counts: list[int],
    rows: list[int],
    widths: list[int],
    is_side_by_side: bool = False,
) -> Tensor:
    return _batch_select([inputs], [indices], counts, rows, widths, is_side_by_side, False)[0]
