"""The ops on ids and lengths, which have no gradient."""

from typing import Any

import torch
from torch import Tensor

from serrate._core.no_derivative import op_without_derivative
from serrate._core.registry import composite_op, native_op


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
    models = indices, weights, indices if bucketize_pos else None, indices if sequence else None
    per_id = (None if model is None else model.new_empty(indices.shape) for model in models)
    return lengths.new_empty(my_size * lengths.numel()), *per_id


def _fake_invert(permute: Tensor) -> Tensor:
    return permute.new_empty(permute.shape)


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


op_without_derivative("block_bucketize_sparse_features", _fake_bucketize, "weights")
op_without_derivative("segment_sum_csr", _fake_segment_sums, "values")
native_op("invert_permute", _fake_invert)
composite_op(
    "jagged_unique_indices(Tensor hash_size_cumsum, Tensor hash_size_offsets, Tensor offsets, "
    "Tensor indices) -> (Tensor, Tensor, Tensor, Tensor)"
)(native_op("_jagged_unique_indices", _fake_unique))
