"""The ops that permute and select segments. They share the gradient of `jagged_index_select`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from serrate._core import public
from serrate._core.autograd import ReverseOnly, differentiable_op
from serrate._core.registry import Kernel, size_or_unknown
from serrate.jagged._ops.select import index_add
from serrate.sparse._ops.rows import FBGEMM_SELECTION

Permuted = tuple[Tensor, Tensor, Tensor | None]

_FBGEMM = public.Replaces(
    "fbgemm",
    "[Bad lists are safe](sparse.md#bad-input), and "
    "[the 1D permutation has gradients too](sparse.md#differences-from-fbgemm)",
)


def _fake_moved(
    values: Tensor,
    weights: Tensor | None,
    lengths: Tensor,
    num_picks: int,
    num_segments: int | None,
    total: int | None,
) -> tuple[Tensor | None, ...]:
    """The last three results are the segments picked, and the output's and the input's offsets."""
    size = size_or_unknown(total)
    return (
        lengths,
        values.new_empty(size),
        None if weights is None else weights.new_empty(size, *weights.shape[1:]),
        values.new_empty(num_picks, dtype=torch.int32),
        values.new_empty(num_picks + 1, dtype=torch.int64),
        None if num_segments is None else values.new_empty(num_segments + 1, dtype=torch.int64),
    )


def _fake_permute_1d(
    values: Tensor, weights: Tensor | None, permute: Tensor, lengths: Tensor, total: int | None
) -> tuple[Tensor | None, ...]:
    permuted = lengths.new_empty(permute.shape)
    return _fake_moved(values, weights, permuted, permute.numel(), lengths.numel(), total)


def _fake_permute_2d(
    values: Tensor, weights: Tensor | None, permute: Tensor, lengths: Tensor, total: int | None
) -> tuple[Tensor | None, ...]:
    permuted = lengths.new_empty(permute.numel(), lengths.shape[1])
    return _fake_moved(values, weights, permuted, permute.numel(), lengths.shape[0], total)


def _num_keys(lengths: Tensor, batch_size: int) -> Any:
    return lengths.numel() // torch.sym_max(batch_size, 1)


def _fake_permute_flat_2d(
    values: Tensor,
    weights: Tensor | None,
    permute: Tensor,
    lengths: Tensor,
    stride: int,
    total: int | None,
) -> tuple[Tensor | None, ...]:
    permuted = lengths.new_empty(permute.numel() * stride)
    return _fake_moved(
        values, weights, permuted, permute.numel(), _num_keys(lengths, stride), total
    )


def _fake_select_by_key(
    values: Tensor,
    weights: Tensor | None,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: int,
    total: int | None,
) -> tuple[Tensor | None, ...]:
    num_picks = _num_keys(lengths, batch_size) * indices.numel()
    return _fake_moved(values, weights, lengths.new_empty(num_picks), num_picks, None, total)


def _fake_select_by_offsets(
    values: Tensor, indices: Tensor, source_ends: Tensor, output_ends: Tensor, total: int | None
) -> Tensor:
    return values.new_empty(size_or_unknown(total), values.shape[1])


def _fake_expand(permute: Tensor, source: Tensor, output: Tensor, size: int) -> Tensor:
    return permute.new_empty(size)


class MoveSegments(ReverseOnly):
    @staticmethod
    def forward(
        ctx: Any, kernel: Kernel, constants: tuple[Any, ...], values: Tensor, weights: Tensor | None
    ) -> Any:
        results = kernel(values, weights, *constants)
        segments, output_offsets, source_offsets = results[3:]
        source_offsets = constants[1] if source_offsets is None else source_offsets
        ctx.save_for_backward(segments, source_offsets, output_offsets)
        ctx.shapes = values.shape, None if weights is None else weights.shape
        ctx.set_materialize_grads(False)
        if weights is not None:
            moved = zip(results[1:3], ctx.needs_input_grad[2:], strict=True)
            ctx.mark_non_differentiable(*(result for result, is_needed in moved if not is_needed))
        return results[:3]

    @staticmethod
    def backward(
        ctx: Any, _: None, of_values: Tensor | None, of_weights: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        segments, source_offsets, output_offsets = ctx.saved_tensors
        selection = segments, source_offsets.long().contiguous(), output_offsets
        values_shape, weights_shape = ctx.shapes

        def add_up(grad: Tensor | None, shape: torch.Size) -> Tensor | None:
            if grad is None:
                return None
            rows = grad if grad.dim() == 2 else grad.unsqueeze(1)
            return index_add(rows, selection, values_shape.numel()).view(shape)

        return None, None, add_up(of_values, values_shape), add_up(of_weights, weights_shape)


class SelectByOffsets(ReverseOnly):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: tuple[Any, ...], values: Tensor) -> Tensor:
        ctx.save_for_backward(*constants[:3])
        ctx.values_shape = values.shape
        return kernel(values, *constants)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        indices, *ends = ctx.saved_tensors
        out_of_range = ends[0].numel()
        segments = indices.clamp(max=out_of_range).masked_fill(indices < 0, out_of_range).int()
        selection = segments, *(pad(each.long(), (1, 0)) for each in ends)
        return None, None, index_add(grad, selection, ctx.values_shape[0])


def _moving(name: str, fake: Kernel) -> Kernel:
    return differentiable_op(name, fake, MoveSegments, num_inputs=2)


_permute_1d = _moving("_permute_1D_sparse_data", _fake_permute_1d)
_permute_2d = _moving("_permute_2D_sparse_data", _fake_permute_2d)
_permute_flat_2d = _moving("_permute_2D_sparse_data_input1D", _fake_permute_flat_2d)
_select_by_key = _moving("_keyed_jagged_index_select_dim1", _fake_select_by_key)
_select_by_offsets = differentiable_op(
    "_jagged_index_select_2d_forward_v2", _fake_select_by_offsets, SelectByOffsets
)

_BAGS = "Tensor permute, Tensor lengths, Tensor values"
_OPTIONS = "Tensor? weights=None, SymInt? permuted_lengths_sum=None"


@public.composite(f"({_BAGS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor?)", _FBGEMM)
def permute_1D_sparse_data(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    """Reorders the segments of a vector. The values and the weights have gradients.

    Args:
        permute: `[n]`. Segment `j` of the output is segment `permute[j]` of the input, which may
            be repeated or left out.
        lengths: `[S]`, the number of values in each segment.
        values: `[N]`, of any dtype.
        weights: `[N]` or `[N, D]`, of any dtype. They move with the values.
        permuted_lengths_sum: The number of values to return. Without it, the op waits for the GPU.

    Returns:
        The lengths `[n]`, the values, and the weights or None, each in its input's dtype.

    Example:
        >>> values = tensor([10, 20, 21])
        >>> lengths, values, _ = ops.permute_1D_sparse_data(tensor([1, 0]), tensor([1, 2]), values)
        >>> lengths.tolist(), values.tolist()
        ([2, 1], [20, 21, 10])
    """
    return _permute_1d(values, weights, permute, lengths, permuted_lengths_sum)[:3]


@public.composite(f"({_BAGS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor?)", _FBGEMM)
def permute_2D_sparse_data(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    """Reorders the features of a batch of bags. The values and the weights have gradients.

    Args:
        permute: `[n]`. Feature `j` of the output is feature `permute[j]` of the input, which may
            be repeated or left out.
        lengths: `[T, B]`, the number of values in each bag.
        values: `[N]`, of any dtype.
        weights: `[N]` or `[N, D]`, of any dtype. They move with the values.
        permuted_lengths_sum: The number of values to return. Without it, the op waits for the GPU.

    Returns:
        The lengths `[n, B]`, the values, and the weights or None, each in its input's dtype.

    Example:
        >>> lengths, values = tensor([[1, 0], [2, 1]]), tensor([10, 20, 21, 22])
        >>> lengths, values, _ = ops.permute_2D_sparse_data(tensor([1, 0]), lengths, values)
        >>> lengths.tolist(), values.tolist()
        ([[2, 1], [1, 0]], [20, 21, 22, 10])
    """
    return _permute_2d(values, weights, permute, lengths, permuted_lengths_sum)[:3]


@public.composite(f"({_BAGS}, SymInt stride, {_OPTIONS}) -> (Tensor, Tensor, Tensor?)", _FBGEMM)
def permute_2D_sparse_data_input1D(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    stride: int,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> Permuted:
    """The same as `permute_2D_sparse_data`, for flat `lengths [T * B]` with `B = stride`.

    Returns:
        The lengths `[n * B]`, the values, and the weights or None, each in its input's dtype.

    Example:
        >>> lengths, values = tensor([1, 0, 2, 1]), tensor([10, 20, 21, 22])
        >>> results = ops.permute_2D_sparse_data_input1D(tensor([1, 0]), lengths, values, 2)
        >>> results[0].tolist(), results[1].tolist()
        ([2, 1, 1, 0], [20, 21, 22, 10])
    """
    return _permute_flat_2d(values, weights, permute, lengths, stride, permuted_lengths_sum)[:3]


@public.native(_fake_expand, _FBGEMM)
def expand_into_jagged_permute(
    permute: Tensor, input_offset: Tensor, output_offset: Tensor, output_size: int
) -> Tensor:
    """Turns a permutation of segments into the permutation of their elements.

    Args:
        permute: `[n]`. Segment `j` of the output is segment `permute[j]` of the input.
        input_offset: `[n + 1]`, where each segment starts in the input.
        output_offset: `[n + 1]`, where each segment starts in the output.
        output_size: The number of elements.

    Returns:
        `[output_size]` in the dtype of `permute`, with
        `out[output_offset[j] + i] = input_offset[permute[j]] + i`.

    Example:
        >>> offsets = tensor([0, 1, 3]), tensor([0, 2, 3])
        >>> ops.expand_into_jagged_permute(tensor([1, 0]), *offsets, 3).tolist()
        [1, 2, 0]
    """


@public.composite(
    "(Tensor values, Tensor lengths, Tensor offsets, Tensor indices, SymInt batch_size, "
    "Tensor? weights=None, SymInt? selected_lengths_sum=None) -> Tensor[]",
    FBGEMM_SELECTION,
)
def keyed_jagged_index_select_dim1(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: int,
    weights: Tensor | None = None,
    selected_lengths_sum: int | None = None,
) -> list[Tensor]:
    """Keeps the same samples' bags of every feature. The values and the weights have gradients.

    Args:
        values: `[N]`, of any dtype.
        lengths: `[T * B]`, the number of values in each bag, feature by feature.
        offsets: `[T * B + 1]`, where each bag starts.
        indices: `[n]`, the samples to keep. They may repeat.
        batch_size: The number of samples `B`.
        weights: `[N]`, of any dtype. They move with the values.
        selected_lengths_sum: The number of values to return. Without it, the op waits for the GPU.

    Returns:
        The values, the lengths `[T * n]` and any weights, each in its input's dtype.

    Example:
        >>> bags = tensor([10, 20, 21, 22]), tensor([1, 0, 2, 1]), tensor([0, 1, 1, 3, 4])
        >>> [each.tolist() for each in ops.keyed_jagged_index_select_dim1(*bags, tensor([0]), 2)]
        [[10, 20, 21], [1, 2]]
    """
    total = selected_lengths_sum
    moved = _select_by_key(values, weights, lengths, offsets, indices, batch_size, total)
    return [moved[1], moved[0]] if weights is None else [moved[1], moved[0], moved[2]]


# FBGEMM has `int?`, for which every new number of rows would compile again.
@public.composite(
    "(Tensor values, Tensor indices, Tensor input_offsets, Tensor output_offsets, "
    "SymInt? num_dense_output_rows=None) -> Tensor",
    FBGEMM_SELECTION,
)
def jagged_index_select_2d_forward_v2(
    values: Tensor,
    indices: Tensor,
    input_offsets: Tensor,
    output_offsets: Tensor,
    num_dense_output_rows: int | None = None,
) -> Tensor:
    """Concatenates chosen segments of a matrix, given both sides' offsets. It has a gradient.

    Args:
        values: `[R, D]`, of any dtype.
        indices: `[n]`, the segments to select. They may repeat.
        input_offsets: `[B]`, where each segment *ends* in `values`.
        output_offsets: `[n]`, where each selected segment *ends* in the result.
        num_dense_output_rows: The number of rows to return. Without it, the op waits for the GPU.

    Returns:
        `[num_dense_output_rows, D]`, in the dtype of `values`.

    Example:
        >>> values, ends = tensor([[1], [2], [3]]), (tensor([1, 3]), tensor([2, 3]))
        >>> ops.jagged_index_select_2d_forward_v2(values, tensor([1, 0]), *ends).tolist()
        [[2], [3], [1]]
    """
    return _select_by_offsets(values, indices, input_offsets, output_offsets, num_dense_output_rows)


@public.composite(
    "(Tensor permute, Tensor lengths, Tensor indices, Tensor? weights=None) "
    "-> (Tensor, Tensor, Tensor?)",
    _FBGEMM,
)
def permute_sparse_features(
    permute: Tensor, lengths: Tensor, indices: Tensor, weights: Tensor | None = None
) -> Permuted:
    """The same as `permute_2D_sparse_data` without a sum of lengths, so it waits for the GPU.

    Example:
        >>> lengths, ids = tensor([[1], [2]]), tensor([10, 20, 21])
        >>> ops.permute_sparse_features(tensor([1, 0]), lengths, ids)[1].tolist()
        [20, 21, 10]
    """
    return _permute_2d(indices, weights, permute, lengths, None)[:3]


@public.composite(
    "(Tensor permute, Tensor lengths, Tensor embeddings) -> (Tensor, Tensor)", _FBGEMM
)
def permute_sequence_embeddings(
    permute: Tensor, lengths: Tensor, embeddings: Tensor
) -> tuple[Tensor, Tensor]:
    """Reorders the features of `embeddings`, `[N]` or `[N, D]`, whose `lengths` are `[T, B]`.

    It has a gradient, and waits for the GPU.

    Returns:
        The lengths `[len(permute), B]`, and the embeddings.

    Example:
        >>> lengths, rows = tensor([[1], [2]]), tensor([[10], [20], [21]])
        >>> ops.permute_sequence_embeddings(tensor([1, 0]), lengths, rows)[1].tolist()
        [[20], [21], [10]]
    """
    if embeddings.dim() < 2:
        return _permute_2d(embeddings, None, permute, lengths, None)[:2]
    # Only weights may have rows, so they go along with values that nobody reads.
    unread = embeddings.new_zeros(embeddings.shape[0], dtype=torch.uint8)
    permuted_lengths, _, rows = _permute_2d(unread, embeddings, permute, lengths, None)[:3]
    return permuted_lengths, rows
