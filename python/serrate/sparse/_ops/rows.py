"""The ops that select rows from many matrices at once."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from serrate._core import public
from serrate._core.autograd import linear_op

FBGEMM_SELECTION = public.Replaces(
    "fbgemm", "[Gradients repeat bit for bit](sparse.md#differences-from-fbgemm)"
)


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


@public.composite("(Tensor[] input_group, Tensor[] indices_group) -> Tensor[]", FBGEMM_SELECTION)
def group_index_select_dim0(
    input_group: Sequence[Tensor], indices_group: Sequence[Tensor]
) -> list[Tensor]:
    """Runs `index_select` on dim 0 for each of many tensors at once. It has gradients.

    Args:
        input_group: Tensors `[rows, ...]` of one dtype.
        indices_group: For each of them, the rows to select, `[n]`.

    Returns:
        A tensor `[n, ...]` for each input, in its dtype.

    Example:
        >>> inputs = [tensor([[1, 2], [3, 4]]), tensor([[5], [6]])]
        >>> results = ops.group_index_select_dim0(inputs, [tensor([1]), tensor([0, 0])])
        >>> [each.tolist() for each in results]
        [[[3, 4]], [[5], [5]]]
    """
    # The dispatcher finds no kernel for a call without tensors.
    if not input_group and not indices_group:
        return []
    return _group_select(input_group, indices_group, [], False)


@public.composite(
    "(Tensor inputs, Tensor indices, SymInt[] input_num_indices, SymInt[] input_rows, "
    "SymInt[] input_columns, bool permute_output_dim_0_1=False) -> Tensor",
    FBGEMM_SELECTION,
)
def batch_index_select_dim0(
    inputs: Tensor,
    indices: Tensor,
    input_num_indices: Sequence[int],
    input_rows: Sequence[int],
    input_columns: Sequence[int],
    permute_output_dim_0_1: bool = False,
) -> Tensor:
    """Selects rows from each of many matrices that lie in one tensor. It has a gradient.

    Args:
        inputs: The flattened matrices, one after the other.
        indices: The rows to select, `[sum(input_num_indices)]`, matrix by matrix.
        input_num_indices: The number of rows to select from each matrix.
        input_rows: The number of rows of each matrix.
        input_columns: The number of columns of each matrix.
        permute_output_dim_0_1: Whether the results lie side by side, as `[n, sum(input_columns)]`,
            and not one after the other. Every matrix must then have `n` indices.

    Returns:
        The flattened results, in the dtype of `inputs`.

    Example:
        >>> inputs = tensor([1, 2, 3, 4, 5, 6])  # [[1, 2], [3, 4]] and [[5], [6]]
        >>> ops.batch_index_select_dim0(inputs, tensor([1, 0]), [1, 1], [2, 2], [2, 1]).tolist()
        [3, 4, 5]
    """
    sizes = input_num_indices, input_rows, input_columns
    return _batch_select([inputs], [indices], *sizes, permute_output_dim_0_1, False)[0]


@public.composite(
    "(Tensor input, Tensor indices, SymInt? consecutive_range_start=0, "
    "SymInt? consecutive_range_length=0, bool? skip_indices_sorting_fwd=None) -> Tensor",
    FBGEMM_SELECTION,
)
def index_select_dim0(
    input: Tensor,
    indices: Tensor,
    consecutive_range_start: int | None = 0,
    consecutive_range_length: int | None = 0,
    skip_indices_sorting_fwd: bool | None = None,
) -> Tensor:
    """Selects the rows `indices [n]` of `input [rows, ...]`. It has a gradient.

    The last three arguments are hints that spare FBGEMM a sort, and change no result.

    Example:
        >>> ops.index_select_dim0(tensor([[1, 2], [3, 4]]), tensor([1, 1])).tolist()
        [[3, 4], [3, 4]]
    """
    return _group_select([input], [indices], [], False)[0]
