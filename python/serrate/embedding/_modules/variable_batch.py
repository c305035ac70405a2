"""Lays out a batch whose size varies between features and ranks. TorchScript compiles this file."""

from typing import NamedTuple

import torch
from torch import Tensor


class Segments(NamedTuple):
    """A segment is the bags that one rank has for one feature. A batch of one size has none."""

    first_bags: Tensor | None
    output_starts: Tensor | None
    output_size: int


def lay_out_segments(
    offsets: Tensor, batch_sizes: list[list[int]] | None, feature_dims: list[int], is_pooled: bool
) -> Segments:
    if batch_sizes is None:
        return Segments(None, None, 0)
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
    return Segments(first_bags, starts, output_size)


def placed_segments(
    segments: Segments,
    batch_sizes: list[list[int]] | None,
    output: Tensor | None,
    output_starts: Tensor | None,
) -> Segments:
    """Puts the segments where the caller wants them, in a buffer of its own."""
    if output is None or output_starts is None or batch_sizes is None:
        raise AssertionError(
            "vbe_output, vbe_output_offsets and batch_size_per_feature_per_rank must come together"
        )
    expected = [len(batch_sizes[0]), len(batch_sizes)]
    if list(output_starts.shape) != expected:
        raise ValueError(
            f"vbe_output_offsets must have the shape {expected}, for the ranks and the features, "
            f"got {list(output_starts.shape)}"
        )
    return Segments(segments.first_bags, output_starts.flatten(), output.numel())
