"""Lays out a batch whose size varies between features and ranks. TorchScript compiles this file."""

import torch
from torch import Tensor


def lay_out_segments(
    offsets: Tensor, batch_sizes: list[list[int]] | None, feature_dims: list[int], is_pooled: bool
) -> tuple[list[Tensor], int]:
    """Returns each segment's first bag and its start in the output, and the output's size."""
    segments: list[Tensor] = []
    if batch_sizes is None:
        return segments, 0
    if not is_pooled:
        raise AssertionError("Variable batch size TBE support is enabled for pooled TBE only")
    lengths = [len(sizes) for sizes in batch_sizes]
    if len(lengths) != len(feature_dims) or min(lengths) != max(lengths):
        raise ValueError(
            f"batch_size_per_feature_per_rank must have a list for each of the {len(feature_dims)} "
            f"features, all of one length, got lengths {lengths}"
        )
    flat: list[int] = []
    output_size = 0
    for feature, sizes in enumerate(batch_sizes):
        flat.extend(sizes)
        output_size += sum(sizes) * feature_dims[feature]
    first_bags, starts = torch.ops.serrate._embedding_forward__segments(offsets, flat, feature_dims)
    return [first_bags, starts], output_size


def placed_segments(
    segments: list[Tensor], batch_sizes: list[list[int]], output_starts: Tensor
) -> list[Tensor]:
    """With the starts that the caller has chosen."""
    expected = [len(batch_sizes[0]), len(batch_sizes)]
    if list(output_starts.shape) != expected:
        raise ValueError(
            f"vbe_output_offsets must have the shape {expected}, for the ranks and the features, "
            f"got {list(output_starts.shape)}"
        )
    return [segments[0], output_starts.flatten()]
