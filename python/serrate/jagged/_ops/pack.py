"""Pads segments that are given by their lengths: those of one tensor, or of several keys."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from serrate._core import public
from serrate._core.autograd import ReverseOnly, differentiable_op
from serrate._core.registry import Kernel
from serrate._core.torch_internals import skip_gradients_of_integers
from serrate.jagged._ops.convert import take
from serrate.jagged._ops.cuts import splice

__all__ = [
    "pack_segments",
    "pack_segments_backward",
    "stacked_jagged_1d_to_dense",
    "stacked_jagged_2d_to_dense",
    "stacked_jagged_2d_to_dense_backward",
    "stacked_jagged_2d_to_dense_forward",
]

_ops = torch.ops.serrate
_FBGEMM = public.Replaces(
    "fbgemm", "[Gradients are right for truncated segments](sequences.md#differences-from-fbgemm)"
)


def _fake_pack(values: Tensor, lengths: Tensor, max_length: int) -> Tensor:
    return values.new_empty(lengths.numel(), max_length, *values.shape[1:])


def _fake_unpack(data: Tensor, lengths: Tensor, num_rows: int, max_length: int) -> Tensor:
    return data.new_empty(num_rows, *data.shape[2:])


def _fake_pad_keys(
    values: Tensor, lengths: Tensor, key_offsets: list[int], max_lengths: list[int], padding: int
) -> list[Tensor]:
    num_keys, batch_size = lengths.shape
    dense = [values.new_empty(batch_size, each, *values.shape[1:]) for each in max_lengths]
    return [*dense, lengths.new_empty(num_keys, batch_size + 1)]


def _take_keys(
    dense: Sequence[Tensor], offsets: Sequence[Tensor], key_offsets: Sequence[int], num_rows: int
) -> Tensor:
    keys = zip(dense, offsets, pairwise(key_offsets), strict=True)
    rows = torch.cat([take(each, [level], end - start) for each, level, (start, end) in keys])
    if (key_offsets[0], key_offsets[-1]) == (0, num_rows):
        return rows
    # The rows of all keys are one segment among zeros.
    ends = torch.arange(2, device=rows.device) * rows.shape[0]
    return splice(rows, ends, None, ends + key_offsets[0], None, None, num_rows)


class Pack(ReverseOnly):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: tuple[Any, ...], values: Tensor) -> Tensor:
        ctx.save_for_backward(constants[0])
        ctx.shape = values.shape
        return kernel(values, *constants)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sizes = ctx.shape[0], grad.shape[1]
        return None, None, _ops.pack_segments_backward(grad, *ctx.saved_tensors, *sizes)


class Unpack(Pack):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, _ops.pack_segments(grad, *ctx.saved_tensors, ctx.shape[1])


class PadKeys(ReverseOnly):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: tuple[Any, ...], values: Tensor) -> Any:
        results = kernel(values, *constants)
        ctx.save_for_backward(results[-1])
        ctx.key_offsets, ctx.shape = constants[1], values.shape
        skip_gradients_of_integers(ctx)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        offsets = ctx.saved_tensors[0].unbind()
        return None, None, _take_keys(grads[:-1], offsets, ctx.key_offsets, ctx.shape[0])


_pack = differentiable_op("_pack_segments", _fake_pack, Pack)
_unpack = differentiable_op("_pack_segments_backward", _fake_unpack, Unpack)
_pad_keys = differentiable_op("_stacked_jagged_2d_to_dense", _fake_pad_keys, PadKeys)
_KEYS = "Tensor values, Tensor lengths, SymInt[] offset_per_key, SymInt[] max_lengths_per_key"


@public.composite("(Tensor t_in, Tensor lengths, SymInt max_length) -> Tensor", _FBGEMM)
def pack_segments(t_in: Tensor, lengths: Tensor, max_length: int) -> Tensor:
    """Pads each segment with zeros, or truncates it. It has a gradient.

    Args:
        t_in: `[R, ...]`, of any dtype.
        lengths: `[B]`.

    Returns:
        `[B, max_length, ...]`.

    Example:
        >>> ops.pack_segments(tensor([1, 2, 3, 4]), tensor([3, 1]), 2).tolist()
        [[1, 2], [4, 0]]
    """
    return _pack(t_in, lengths, max_length)


@public.composite(
    "(Tensor data, Tensor lengths, SymInt total_length, SymInt max_length) -> Tensor", _FBGEMM
)
def pack_segments_backward(
    data: Tensor, lengths: Tensor, total_length: int, max_length: int
) -> Tensor:
    """Turns `data [B, max_length, ...]` back into `[total_length, ...]`. Truncated rows are zeros.

    Example:
        >>> ops.pack_segments_backward(tensor([[1, 2], [4, 0]]), tensor([3, 1]), 4, 2).tolist()
        [1, 2, 0, 4]
    """
    return _unpack(data, lengths, total_length, max_length)


@public.composite(f"({_KEYS}, int padding_value=0) -> Tensor[]", _FBGEMM)
def stacked_jagged_2d_to_dense(
    values: Tensor,
    lengths: Tensor,
    offset_per_key: Sequence[int],
    max_lengths_per_key: Sequence[int],
    padding_value: int = 0,
) -> list[Tensor]:
    """Pads the segments of `T` keys, each to a length of its own. It has a gradient.

    Args:
        values: `[R, D]`, of any dtype, key by key.
        lengths: `[T, B]`.
        offset_per_key: Each key's first row, and then the end of the last.

    Returns:
        For each key, `[B, its max length, D]`.

    Example:
        >>> values, lengths = tensor([[1], [2], [3]]), tensor([[1], [2]])
        >>> dense = ops.stacked_jagged_2d_to_dense(values, lengths, [0, 1, 3], [2, 1])
        >>> [each.tolist() for each in dense]
        [[[[1], [0]]], [[[2]]]]
    """
    keys = lengths, offset_per_key, max_lengths_per_key
    return list(_pad_keys(values, *keys, padding_value)[:-1])


@public.composite(f"({_KEYS}, int padding_value) -> Tensor[]", _FBGEMM)
def stacked_jagged_1d_to_dense(
    values: Tensor,
    lengths: Tensor,
    offset_per_key: Sequence[int],
    max_lengths_per_key: Sequence[int],
    padding_value: int,
) -> list[Tensor]:
    """The same as `stacked_jagged_2d_to_dense`, from `[R]` to `[B, each key's max length]`.

    Example:
        >>> values, lengths = tensor([1, 2, 3]), tensor([[1], [2]])
        >>> dense = ops.stacked_jagged_1d_to_dense(values, lengths, [0, 1, 3], [2, 1], -1)
        >>> [each.tolist() for each in dense]
        [[[1, -1]], [[2]]]
    """
    keys = lengths, offset_per_key, max_lengths_per_key
    return list(_pad_keys(values, *keys, padding_value)[:-1])


@public.composite(f"({_KEYS}, int padding_value=0) -> (Tensor[], Tensor[])", _FBGEMM)
def stacked_jagged_2d_to_dense_forward(
    values: Tensor,
    lengths: Tensor,
    offset_per_key: Sequence[int],
    max_lengths_per_key: Sequence[int],
    padding_value: int = 0,
) -> tuple[list[Tensor], list[Tensor]]:
    """The same as `stacked_jagged_2d_to_dense`, but it also returns each key's `[B + 1]` offsets.

    Example:
        >>> values, lengths = tensor([[1], [2], [3]]), tensor([[1], [2]])
        >>> ops.stacked_jagged_2d_to_dense_forward(values, lengths, [0, 1, 3], [2, 1])[1]
        [tensor([0, 1]), tensor([0, 2])]
    """
    *dense, offsets = _pad_keys(values, lengths, offset_per_key, max_lengths_per_key, padding_value)
    return dense, torch.ops.aten.unbind_copy(offsets)


@public.composite(
    "(SymInt B, SymInt D, SymInt total_L, Tensor[] grad_padded_values_per_key, "
    "Tensor[] offsets_tensor_per_key, SymInt[] offset_per_key) -> Tensor",
    _FBGEMM,
)
def stacked_jagged_2d_to_dense_backward(
    B: int,
    D: int,
    total_L: int,
    grad_padded_values_per_key: Sequence[Tensor],
    offsets_tensor_per_key: Sequence[Tensor],
    offset_per_key: Sequence[int],
) -> Tensor:
    """Computes the gradient `[total_L, D]` of `stacked_jagged_2d_to_dense`.

    It takes each key's gradient `[B, its max length, D]`, and the offsets of the `_forward` op.

    Example:
        >>> grads, offsets = [tensor([[[5], [6]]]), tensor([[[7]]])], tensor([[0, 1], [0, 2]])
        >>> ops.stacked_jagged_2d_to_dense_backward(1, 1, 3, grads, [*offsets], [0, 1, 3]).tolist()
        [[5], [7], [0]]
    """
    op, grads = "stacked_jagged_2d_to_dense_backward", grad_padded_values_per_key
    if not 0 < len(grads) == len(offsets_tensor_per_key) == len(offset_per_key) - 1:
        raise RuntimeError(
            f"{op}: each of one or more keys needs a gradient, offsets and a first row, got "
            f"{len(grads)}, {len(offsets_tensor_per_key)} and {len(offset_per_key) - 1}"
        )
    if any(start > end for start, end in pairwise([0, *offset_per_key, total_L])):
        raise RuntimeError(
            f"{op}: offset_per_key must ascend within {total_L}, got {offset_per_key}"
        )
    if grads[0].is_meta:
        grads = [each.to("meta") for each in grads]
    for each in grads:
        if (each.dtype, each.dim(), each.shape[::2]) != (grads[0].dtype, 3, (B, D)):
            raise RuntimeError(
                f"{op}: each gradient must be {grads[0].dtype} of [{B}, L, {D}], got {each.dtype} "
                f"of {[*each.shape]}"
            )
        if each.device != (device := grads[0].device):
            raise RuntimeError(f"{op}: tensors must be on {device}, got {each.device}")
    return _take_keys(grads, offsets_tensor_per_key, offset_per_key, total_L)
