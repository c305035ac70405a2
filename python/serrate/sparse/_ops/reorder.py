"""The ops that turn a batch of requests, each with its own ads, into one batch of features.

A request has its `T` features one after the other, and each of those has a bag for each of its ads.
In the result, a feature has the bags of all ads.
"""

from typing import Any

import torch
from torch import Tensor

from serrate._core import public
from serrate._core.autograd import ReverseOnly, differentiable_op
from serrate._core.registry import Kernel
from serrate.jagged._ops.select import index_add

__all__ = [
    "reorder_batched_ad_indices",
    "reorder_batched_ad_lengths",
    "reorder_batched_sequence_embeddings",
]

_FBGEMM = public.Replaces("fbgemm", "The values have a gradient, and the lengths are integers")


def _fake_lengths(
    lengths: Tensor,
    batch_offsets: Tensor,
    num_ads: int,
    is_broadcast: bool = False,
    max_batch_size: int = 0,
) -> Tensor:
    per_feature = batch_offsets.numel() - 1 if is_broadcast else num_ads
    num_features = lengths.numel() // torch.sym_max(per_feature, 1)
    return lengths.new_empty(num_features * torch.sym_max(num_ads, max_batch_size))


def _fake_values(
    values: Tensor,
    offsets: Tensor,
    new_offsets: Tensor,
    batch_offsets: Tensor,
    num_ads: int,
    size: int | None,
) -> tuple[Tensor | None, ...]:
    """The last three results are the segments picked, and the input's and the output's offsets."""
    rows = values.new_empty(values.shape[0] if size is None else size, *values.shape[1:])
    count = new_offsets.numel() - 1
    if size is not None:
        return rows, values.new_empty(count, dtype=torch.int32), None, None
    count = count // torch.sym_max(num_ads, 1) * (batch_offsets.numel() - 1)
    lists = (values.new_empty(count + 1, dtype=torch.int64) for _ in range(2))
    return rows, values.new_empty(count, dtype=torch.int32), *lists


class Reorder(ReverseOnly):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: tuple[Any, ...], values: Tensor) -> Any:
        rows, picks, *offsets = kernel(values, *constants)
        ctx.save_for_backward(picks, *(constants[:2] if offsets[0] is None else offsets))
        ctx.shape = values.shape
        return (rows,)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        picks, *offsets = ctx.saved_tensors
        selection = picks, *(each.long().contiguous() for each in offsets)
        rows = grad if grad.dim() == 2 else grad.unsqueeze(1)
        return None, None, index_add(rows, selection, ctx.shape[0]).view(ctx.shape)


_reorder = differentiable_op("_reorder_batched_ad_indices", _fake_values, Reorder)


@public.native(_fake_lengths, _FBGEMM)
def reorder_batched_ad_lengths(
    cat_ad_lengths: Tensor,
    batch_offsets: Tensor,
    num_ads_in_batch: int,
    broadcast_lengths: bool = False,
    max_batch_size: int = 0,
) -> Tensor:
    """Reorders the lengths of bags from request, feature and ad to feature, request and ad.

    Args:
        cat_ad_lengths: `[T * num_ads_in_batch]`, as int32 or int64.
        batch_offsets: `[requests + 1]`, the first ad of each request and then the number of ads.
        broadcast_lengths: Whether a request has one bag of each feature, for all its ads.
        max_batch_size: Unless this is 0, empty bags pad each feature to this many.

    Example:
        >>> ops.reorder_batched_ad_lengths(torch.arange(1, 7), tensor([0, 2, 3]), 3).tolist()
        [1, 2, 5, 3, 4, 6]
    """


@public.composite(
    "(Tensor cat_ad_offsets, Tensor cat_ad_indices, Tensor reordered_cat_ad_offsets, "
    "Tensor batch_offsets, SymInt num_ads_in_batch, bool broadcast_indices=False, "
    "SymInt num_indices_after_broadcast=-1) -> Tensor",
    _FBGEMM,
)
def reorder_batched_ad_indices(
    cat_ad_offsets: Tensor,
    cat_ad_indices: Tensor,
    reordered_cat_ad_offsets: Tensor,
    batch_offsets: Tensor,
    num_ads_in_batch: int,
    broadcast_indices: bool = False,
    num_indices_after_broadcast: int = -1,
) -> Tensor:
    """Reorders the bags whose lengths `reorder_batched_ad_lengths` has. It has a gradient.

    Args:
        cat_ad_offsets: The offsets of the lengths before.
        cat_ad_indices: `[N]`, ids or weights of any dtype.
        reordered_cat_ad_offsets: The offsets of the lengths after.
        num_indices_after_broadcast: The size of the result, which a broadcast needs.

    Example:
        >>> before, after = tensor([0, 1, 3]), tensor([0, 1, 2, 4, 6])
        >>> ids, requests = tensor([7, 8, 9]), tensor([0, 2])
        >>> ops.reorder_batched_ad_indices(before, ids, after, requests, 2, True, 6).tolist()
        [7, 7, 8, 9, 8, 9]
    """
    offsets = cat_ad_offsets, reordered_cat_ad_offsets, batch_offsets
    size = num_indices_after_broadcast if broadcast_indices else None
    return _reorder(cat_ad_indices, *offsets, num_ads_in_batch, size)[0]


@public.composite(
    "(Tensor cat_sequence_embeddings_offsets, Tensor cat_sequence_embeddings, "
    "Tensor reordered_cat_sequence_embeddings_offsets, Tensor batch_offsets, "
    "SymInt num_items_in_batch) -> Tensor",
    _FBGEMM,
)
def reorder_batched_sequence_embeddings(
    cat_sequence_embeddings_offsets: Tensor,
    cat_sequence_embeddings: Tensor,
    reordered_cat_sequence_embeddings_offsets: Tensor,
    batch_offsets: Tensor,
    num_items_in_batch: int,
) -> Tensor:
    """The same as `reorder_batched_ad_indices` without a broadcast, for rows `[N, D]`.

    Example:
        >>> offsets, rows = torch.arange(5), tensor([[1], [2], [3], [4]])
        >>> ops.reorder_batched_sequence_embeddings(offsets, rows, offsets, offsets[:3], 2).tolist()
        [[1], [3], [2], [4]]
    """
    offsets = cat_sequence_embeddings_offsets, reordered_cat_sequence_embeddings_offsets
    return _reorder(cat_sequence_embeddings, *offsets, batch_offsets, num_items_in_batch, None)[0]
