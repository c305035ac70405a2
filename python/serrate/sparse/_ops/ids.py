"""The ops on ids and lengths, which have no gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from serrate._core import public
from serrate._core.registry import native_op

_FBGEMM = public.Replaces(
    "fbgemm",
    "[The order within a bag is kept](sparse.md#differences-from-fbgemm), and "
    "[bad lists are safe](sparse.md#bad-input)",
)


def _fake_bucketize(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor | None = None,
    *options: Any,
) -> tuple[Tensor | None, ...]:
    like = indices, weights, indices if bucketize_pos else None, indices if sequence else None
    per_id = (None if each is None else each.new_empty(indices.shape) for each in like)
    return lengths.new_empty(my_size * lengths.numel()), *per_id


def _fake_bucketize_with_ranks(*args: Any) -> tuple[Tensor | None, ...]:
    _, indices, *options = args
    return *_fake_bucketize(*args), indices.new_empty(indices.shape) if any(options[8:9]) else None


def _fake_segment_sums(batch_size: int, csr_seg: Tensor, values: Tensor) -> Tensor:
    return values.new_empty(csr_seg.numel() - 1)


def _fake_unique(
    first_ids: Tensor, first_features: Tensor, offsets: Tensor, indices: Tensor
) -> tuple[Tensor, ...]:
    return (
        offsets.new_empty(offsets.numel() - 1),
        offsets.new_empty(offsets.shape),
        indices.new_empty(torch.library.get_ctx().new_dynamic_size()),
        indices.new_empty(indices.shape, dtype=torch.int64),
    )


_unique = native_op("_jagged_unique_indices", _fake_unique)


@public.native(_fake_bucketize, _FBGEMM, no_derivative_for=["weights"])
def block_bucketize_sparse_features(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor | None = None,
    batch_size_per_feature: Tensor | None = None,
    max_B: int = -1,
    block_bucketize_pos: Sequence[Tensor] | None = None,
    keep_orig_idx: bool = False,
    total_num_blocks: Tensor | None = None,
    keep_orig_idx_per_feature: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Splits every bag among the ranks of a row-wise sharded table, and keeps the order within it.

    With a block size `S`, an id `x` below `S * W` goes to rank `x // S` as `x % S`. Any other, read
    as unsigned, goes to rank `x % W` as `x // W`. `docs/reference/sparse.md` has the rules for the
    options.

    Args:
        lengths: `[T * B]`, the number of ids in each bag, feature by feature.
        indices: `[N]`, the ids.
        bucketize_pos: Whether to return each id's old position in its bag.
        sequence: Whether to return each old id's position among the new ids.
        block_sizes: `[T]`, the block size `S` of each feature.
        my_size: The number of ranks `W`.
        weights: `[N]`, a number for each id. It moves with the id, without a gradient.
        batch_size_per_feature: `[T]`, the number of bags of each feature, if those differ.
        max_B: It is ignored.
        block_bucketize_pos: For each feature, `W + 1` bounds that replace the equal blocks.
        keep_orig_idx: Whether the ids keep their values.
        total_num_blocks: `[T]`, the number of blocks of each feature, if that is not `W`.
        keep_orig_idx_per_feature: bool `[T]`, which is `keep_orig_idx` for each feature.

    Returns:
        The lengths, `[W * len(lengths)]` rank by rank, and in that order the ids and the weights,
        each in its input's dtype. Then the two lists of positions, `[N]` in the dtype of the ids.
        What was not given or asked for is None.

    Example:
        >>> lengths, ids, *_ = ops.block_bucketize_sparse_features(
        ...     tensor([3, 1]), tensor([7, 2, 5, 11]), False, False, tensor([5]), 2
        ... )
        >>> lengths.tolist(), ids.tolist()
        ([1, 0, 2, 1], [2, 2, 0, 5])
    """


@public.native(_fake_bucketize_with_ranks, _FBGEMM, no_derivative_for=["weights"])
def block_bucketize_sparse_features_inference(
    lengths: Tensor,
    indices: Tensor,
    bucketize_pos: bool,
    sequence: bool,
    block_sizes: Tensor,
    my_size: int,
    weights: Tensor | None = None,
    batch_size_per_feature: Tensor | None = None,
    max_B: int = -1,
    block_bucketize_pos: Sequence[Tensor] | None = None,
    return_bucket_mapping: bool = False,
    keep_orig_idx: bool = False,
    total_num_blocks: Tensor | None = None,
    keep_orig_idx_per_feature: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """Does what `block_bucketize_sparse_features` does, and can also tell each id's rank.

    Args:
        return_bucket_mapping: Whether the sixth result is `[N]`, the ranks in the order and the
            dtype of `indices`, or else None.

    Example:
        >>> lengths, ids, sizes = tensor([3, 1]), tensor([7, 2, 5, 11]), tensor([5])
        >>> ops.block_bucketize_sparse_features_inference(
        ...     lengths, ids, False, True, sizes, 2, return_bucket_mapping=True
        ... )[5].tolist()
        [1, 0, 1, 1]
    """


@public.native(_fake_segment_sums, _FBGEMM, no_derivative_for=["values"])
def segment_sum_csr(batch_size: int, csr_seg: Tensor, values: Tensor) -> Tensor:
    """Sums each segment of a vector. There is no gradient.

    Args:
        batch_size: The number of values in one unit of `csr_seg`.
        csr_seg: `[n + 1]`. Segment `j` goes from `csr_seg[j] * batch_size` to the next one's start.
        values: `[N]`, as float64, float32, float16, bfloat16, int32 or int64.

    Returns:
        `[n]`, in the dtype of `values`.

    Example:
        >>> ops.segment_sum_csr(2, tensor([0, 1, 3]), tensor([1, 2, 3, 4, 5, 6])).tolist()
        [3, 18]
    """


@public.native(lambda permute: permute.new_empty(permute.shape), _FBGEMM)
def invert_permute(permute: Tensor) -> Tensor:
    """Inverts a permutation, so that `out[permute[i]] = i`.

    Args:
        permute: `[n]`, as int32 or int64, with each number from 0 to `n - 1` once.

    Returns:
        `[n]`, in the dtype of `permute`.

    Example:
        >>> ops.invert_permute(tensor([2, 0, 1])).tolist()
        [1, 2, 0]
    """


@public.composite(
    "(Tensor hash_size_cumsum, Tensor hash_size_offsets, Tensor offsets, Tensor indices) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _FBGEMM,
)
def jagged_unique_indices(
    hash_size_cumsum: Tensor, hash_size_offsets: Tensor, offsets: Tensor, indices: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Reduces a batch to each table's distinct ids, which are sorted and spread over its bags.

    It waits for the GPU twice.

    Args:
        hash_size_cumsum: `[T + 1]`, each feature's first row among all tables, then their total.
        hash_size_offsets: Each table's first feature, and then `T`.
        offsets: `[T * B + 1]`, where each bag starts, feature by feature.
        indices: `[N]`, the ids.

    Returns:
        The new lengths `[T * B]` and offsets `[T * B + 1]`, in the dtype of `offsets`; the distinct
        ids, in the dtype of `indices`; and int64 `[N]`, each old id's position among those.

    Example:
        >>> results = ops.jagged_unique_indices(
        ...     tensor([0, 10]), tensor([0, 1]), tensor([0, 3, 4]), tensor([7, 2, 7, 5])
        ... )
        >>> [each.tolist() for each in results]
        [[2, 1], [0, 2, 3], [2, 5, 7], [2, 0, 2, 1]]
    """
    return _unique(hash_size_cumsum, hash_size_offsets, offsets, indices)
