"""Permuting and regrouping the columns of pooled embeddings."""

from collections.abc import Sequence

import torch
from torch import Tensor

from serrate._core.arguments import refusing_bare_strings
from serrate._core.autograd import linear_op
from serrate._core.registry import composite_op, intercept_calls, native_op

Names = Sequence[Sequence[str]]
Widths = Sequence[Sequence[int]]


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
    # Backwards, so that a key is that of the first tensor to have it.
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
_regroup_arguments = native_op("kt_regroup_arguments", _fake_regroup_arguments)


def permute_pooled_embs(pooled_embs: Tensor, *lists: Tensor) -> Tensor:
    return _permute_pooled([pooled_embs], lists, False)[0]


# In FBGEMM only two of these have a gradient.
for _suffix in ("", "_split", "_auto_grad", "_auto_grad_split"):
    composite_op(
        f"permute_pooled_embs{_suffix}(Tensor pooled_embs, Tensor offset_dim_list, "
        "Tensor permute_list, Tensor inv_offset_dim_list, Tensor inv_permute_list) -> Tensor"
    )(permute_pooled_embs)


@composite_op(
    "permute_multi_embedding(Tensor[] pooled_embs, Tensor permutes, Tensor in_shapes, "
    "Tensor out_shapes, SymInt[] out_lengths) -> Tensor[]"
)
def permute_multi_embedding(
    pooled_embs: list[Tensor],
    permutes: Tensor,
    in_shapes: Tensor,
    out_shapes: Tensor,
    out_lengths: list[int],
) -> list[Tensor]:
    return _permute_multi(pooled_embs, [permutes, in_shapes, out_shapes], out_lengths, False)


@composite_op(
    "regroup_keyed_tensor(Tensor[] pooled_embs, str[][] keys, int[][] lengths, str[][] groups) "
    "-> Tensor[]"
)
def regroup_keyed_tensor(
    pooled_embs: list[Tensor], keys: Names, lengths: Widths, groups: Names
) -> list[Tensor]:
    expected, actual = [(sum(each),) for each in lengths], [each.shape[1:] for each in pooled_embs]
    if not pooled_embs or actual != expected:
        raise RuntimeError(
            "regroup_keyed_tensor: pooled_embs must be one or more matrices whose widths are the "
            f"sums of lengths, {[width for (width,) in expected]}, "
            f"got shapes {[list(each.shape) for each in pooled_embs]}"
        )
    arguments = _regroup_arguments(pooled_embs[0], keys, lengths, groups)
    return permute_multi_embedding(pooled_embs, *arguments)


for _name in ("kt_regroup_arguments", "regroup_keyed_tensor"):
    intercept_calls(_name, refusing_bare_strings(_name, keys=1, groups=3))
