"""The ops that permute and regroup the columns of pooled embeddings."""

from collections.abc import Sequence

import torch
from torch import Tensor

from serrate._core import public
from serrate._core.arguments import refusing_bare_strings
from serrate._core.autograd import linear_op
from serrate._core.torch_internals import direct_callable

Names = Sequence[Sequence[str]]
Widths = Sequence[Sequence[int]]

_FBGEMM = public.Replaces(
    "fbgemm", "[All have gradients, and an unused key's is zero](sparse.md#differences-from-fbgemm)"
)


def _fake_permute_pooled(
    sources: list[Tensor], lists: list[Tensor], is_transposed: bool
) -> list[Tensor]:
    return [sources[0].new_empty(sources[0].shape)]


def _fake_permute_multi(
    sources: list[Tensor], tables: list[Tensor], widths: list[int], is_transposed: bool
) -> list[Tensor]:
    return [sources[0].new_empty(sources[0].shape[0], width) for width in widths]


def _fake_regroup_arguments(
    embs: Tensor, keys: Names, lengths: Widths, groups: Names
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    # The pairs are reversed because a key that two tensors have belongs to the first.
    pairs = [pair for each in zip(keys, lengths, strict=True) for pair in zip(*each, strict=True)]
    width_of = dict(reversed(pairs))
    return (
        embs.new_empty(sum(map(len, groups)), 6, dtype=torch.int32),
        embs.new_empty(len(keys), dtype=torch.int32),
        embs.new_empty(len(groups), dtype=torch.int32),
        [sum(width_of[key] for key in group) for group in groups],
    )


def _swap_widths(
    sources: Sequence[Tensor], widths: Sequence[int], is_transposed: bool
) -> tuple[list[int], bool]:
    return [source.shape[1] for source in sources], not is_transposed


_permute_pooled = linear_op(
    "_permute_pooled_embs", _fake_permute_pooled, lambda _, is_transposed: [not is_transposed]
)
_permute_multi = linear_op("_permute_multi_embedding", _fake_permute_multi, _swap_widths)

_PERMUTE_POOLED = (
    "(Tensor pooled_embs, Tensor offset_dim_list, Tensor permute_list, Tensor inv_offset_dim_list, "
    "Tensor inv_permute_list) -> Tensor"
)


@public.composite(_PERMUTE_POOLED, _FBGEMM)
def permute_pooled_embs(
    pooled_embs: Tensor,
    offset_dim_list: Tensor,
    permute_list: Tensor,
    inv_offset_dim_list: Tensor,
    inv_permute_list: Tensor,
) -> Tensor:
    """Reorders the features of a matrix, each of which is a range of columns. It has a gradient.

    `serrate.sparse.PermutePooledEmbeddings` makes the four lists from the features' widths.

    Args:
        pooled_embs: `[B, total_D]`, as float64, float32, float16, bfloat16, int32 or int64.
        offset_dim_list: `[T + 1]`, the first column of each feature in the input, then `total_D`.
        permute_list: `[T]`. Feature `j` of the output is feature `permute_list[j]` of the input.
        inv_offset_dim_list: `[T + 1]`, the same offsets for the output.
        inv_permute_list: `[T]`, the inverse of `permute_list`.

    Returns:
        `[B, total_D]`, in the dtype of `pooled_embs`.

    Example:
        >>> lists = tensor([0, 1, 3]), tensor([1, 0]), tensor([0, 2, 3]), tensor([1, 0])
        >>> ops.permute_pooled_embs(tensor([[1, 2, 3]]), *lists).tolist()
        [[2, 3, 1]]
    """
    lists = offset_dim_list, permute_list, inv_offset_dim_list, inv_permute_list
    return _permute_pooled([pooled_embs], lists, False)[0]


@public.composite(_PERMUTE_POOLED, _FBGEMM)
def permute_pooled_embs_split(
    pooled_embs: Tensor,
    offset_dim_list: Tensor,
    permute_list: Tensor,
    inv_offset_dim_list: Tensor,
    inv_permute_list: Tensor,
) -> Tensor:
    """The same as `permute_pooled_embs`, under a second name of FBGEMM's.

    It permutes the features of `[B, total_D]`, keeps that shape and the dtype, and has a gradient.

    Example:
        >>> lists = tensor([0, 1, 3]), tensor([1, 0]), tensor([0, 2, 3]), tensor([1, 0])
        >>> ops.permute_pooled_embs_split(tensor([[1, 2, 3]]), *lists).tolist()
        [[2, 3, 1]]
    """
    lists = offset_dim_list, permute_list, inv_offset_dim_list, inv_permute_list
    return _permute_pooled([pooled_embs], lists, False)[0]


@public.composite(_PERMUTE_POOLED, _FBGEMM)
def permute_pooled_embs_auto_grad(
    pooled_embs: Tensor,
    offset_dim_list: Tensor,
    permute_list: Tensor,
    inv_offset_dim_list: Tensor,
    inv_permute_list: Tensor,
) -> Tensor:
    """The same as `permute_pooled_embs`, under the name that has a gradient in FBGEMM.

    It permutes the features of `[B, total_D]`, keeps that shape and the dtype, and has a gradient.

    Example:
        >>> lists = tensor([0, 1, 3]), tensor([1, 0]), tensor([0, 2, 3]), tensor([1, 0])
        >>> ops.permute_pooled_embs_auto_grad(tensor([[1, 2, 3]]), *lists).tolist()
        [[2, 3, 1]]
    """
    lists = offset_dim_list, permute_list, inv_offset_dim_list, inv_permute_list
    return _permute_pooled([pooled_embs], lists, False)[0]


@public.composite(_PERMUTE_POOLED, _FBGEMM)
def permute_pooled_embs_auto_grad_split(
    pooled_embs: Tensor,
    offset_dim_list: Tensor,
    permute_list: Tensor,
    inv_offset_dim_list: Tensor,
    inv_permute_list: Tensor,
) -> Tensor:
    """The same as `permute_pooled_embs`, under a second name that has a gradient in FBGEMM.

    It permutes the features of `[B, total_D]`, keeps that shape and the dtype, and has a gradient.

    Example:
        >>> lists = tensor([0, 1, 3]), tensor([1, 0]), tensor([0, 2, 3]), tensor([1, 0])
        >>> ops.permute_pooled_embs_auto_grad_split(tensor([[1, 2, 3]]), *lists).tolist()
        [[2, 3, 1]]
    """
    lists = offset_dim_list, permute_list, inv_offset_dim_list, inv_permute_list
    return _permute_pooled([pooled_embs], lists, False)[0]


@public.native(
    _fake_regroup_arguments,
    _FBGEMM,
    interceptor=refusing_bare_strings("kt_regroup_arguments", keys=1, groups=3),
)
def kt_regroup_arguments(
    embs: Tensor, keys: Names, lengths: Widths, groups: Names
) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    """Computes the last four arguments of `permute_multi_embedding`, which can then be reused.

    `embs` gives only the device. The other arguments are those of `regroup_keyed_tensor`.

    Returns:
        Three int32 tensors and a list. `permutes [n, 6]` has a row for each key of each group: the
        input, the output, the first column in each, the width, and a link that only FBGEMM reads.
        Then come the inputs' widths, the outputs' widths, and the latter again as the list.

    Example:
        >>> plan = ops.kt_regroup_arguments(tensor([]), [["a", "b"]], [[1, 2]], [["b"], ["a"]])
        >>> [each.tolist() for each in plan[:3]], plan[3]
        ([[[0, 0, 1, 0, 2, 0], [0, 1, 0, 0, 1, 0]], [3], [2, 1]], [2, 1])
    """


@public.composite(
    "(Tensor[] pooled_embs, Tensor permutes, Tensor in_shapes, Tensor out_shapes, "
    "SymInt[] out_lengths) -> Tensor[]",
    _FBGEMM,
)
def permute_multi_embedding(
    pooled_embs: Sequence[Tensor],
    permutes: Tensor,
    in_shapes: Tensor,
    out_shapes: Tensor,
    out_lengths: Sequence[int],
) -> list[Tensor]:
    """Copies features from several matrices into several others. It has gradients.

    Args:
        pooled_embs: Matrices `[B, width]` of one dtype: float64, float32, float16, bfloat16, int32
            or int64.
        permutes: `[n, 6]`, the features to copy, from `kt_regroup_arguments`.
        in_shapes: The width of each input, from the same call.
        out_shapes: The width of each output, from the same call.
        out_lengths: The widths of the outputs again, on the host.

    Returns:
        A matrix `[B, out_lengths[i]]` for each output, in the dtype of the inputs.

    Example:
        >>> embs = tensor([[1, 2, 3]])
        >>> plan = ops.kt_regroup_arguments(embs, [["a", "b"]], [[1, 2]], [["b"], ["a"]])
        >>> [each.tolist() for each in ops.permute_multi_embedding([embs], *plan)]
        [[[2, 3]], [[1]]]
    """
    return _permute_multi(pooled_embs, [permutes, in_shapes, out_shapes], out_lengths, False)


_regroup_arguments = direct_callable(torch.ops.serrate.kt_regroup_arguments.default)


@public.composite(
    "(Tensor[] pooled_embs, str[][] keys, int[][] lengths, str[][] groups) -> Tensor[]",
    _FBGEMM,
    interceptor=refusing_bare_strings("regroup_keyed_tensor", keys=1, groups=3),
)
def regroup_keyed_tensor(
    pooled_embs: Sequence[Tensor], keys: Names, lengths: Widths, groups: Names
) -> list[Tensor]:
    """Makes a matrix for each group of named features. It has gradients.

    It runs `kt_regroup_arguments` and then `permute_multi_embedding`.

    Args:
        pooled_embs: Matrices `[B, width]` of one dtype: float64, float32, float16, bfloat16, int32
            or int64.
        keys: The names of each matrix's features. A name that two matrices have is the first one's.
        lengths: The widths of each matrix's features.
        groups: The names of each output's features. A name may be in several groups, or in none.

    Returns:
        A matrix `[B, sum of its widths]` for each group, in the dtype of the inputs.

    Example:
        >>> embs, groups = [tensor([[1, 2, 3]]), tensor([[4]])], [["c", "a"], ["b"]]
        >>> results = ops.regroup_keyed_tensor(embs, [["a", "b"], ["c"]], [[1, 2], [1]], groups)
        >>> [each.tolist() for each in results]
        [[[4, 1]], [[2, 3]]]
    """
    expected, actual = [(sum(each),) for each in lengths], [each.shape[1:] for each in pooled_embs]
    if not pooled_embs or actual != expected:
        raise RuntimeError(
            "regroup_keyed_tensor: pooled_embs must be one or more matrices whose widths are the "
            f"sums of lengths, {[width for (width,) in expected]}, "
            f"got shapes {[list(each.shape) for each in pooled_embs]}"
        )
    *tables, widths = _regroup_arguments(pooled_embs[0], keys, lengths, groups)
    return _permute_multi(pooled_embs, tables, widths, False)
