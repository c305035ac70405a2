"""Moving segments. The gradient adds their copies back up, as that of `jagged_index_select`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from serrate._core.autograd import ReverseOnly, differentiable_op
from serrate._core.registry import Kernel, composite_op, native_op
from serrate.jagged._ops.select import index_add

Permuted = tuple[Tensor, Tensor, Tensor | None]


def _size(given: int | None) -> Any:
    return torch.library.get_ctx().new_dynamic_size() if given is None else given


def _fake_moved(
    values: Tensor,
    weights: Tensor | None,
    lengths: Tensor,
    num_picks: int,
    num_segments: int | None,
    total: int | None,
) -> tuple[Tensor | None, ...]:
    """The last three say what was picked: `Moved` in `src/sparse/segments/mod.rs`."""
    size = _size(total)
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
    return values.new_empty(_size(total), values.shape[1])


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
    return differentiable_op(name, fake, MoveSegments, num_sources=2)


_permute_1d = _moving("_permute_1D_sparse_data", _fake_permute_1d)
_permute_2d = _moving("_permute_2D_sparse_data", _fake_permute_2d)
_permute_flat_2d = _moving("_permute_2D_sparse_data_input1D", _fake_permute_flat_2d)
_select_by_key = _moving("_keyed_jagged_index_select_dim1", _fake_select_by_key)
_select_by_offsets = differentiable_op(
    "_jagged_index_select_2d_forward_v2", _fake_select_by_offsets, SelectByOffsets
)
native_op("expand_into_jagged_permute", _fake_expand)


@composite_op(
    "permute_1D_sparse_data(Tensor permute, Tensor lengths, Tensor values, Tensor? weights=None, "
    "SymInt? permuted_lengths_sum=None) -> (Tensor, Tensor, Tensor?)"
)
def permute_1d(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    total: int | None = None,
) -> Permuted:
    return _permute_1d(values, weights, permute, lengths, total)[:3]


@composite_op(
    "permute_2D_sparse_data(Tensor permute, Tensor lengths, Tensor values, Tensor? weights=None, "
    "SymInt? permuted_lengths_sum=None) -> (Tensor, Tensor, Tensor?)"
)
def permute_2d(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    total: int | None = None,
) -> Permuted:
    return _permute_2d(values, weights, permute, lengths, total)[:3]


@composite_op(
    "permute_2D_sparse_data_input1D(Tensor permute, Tensor lengths, Tensor values, SymInt stride, "
    "Tensor? weights=None, SymInt? permuted_lengths_sum=None) -> (Tensor, Tensor, Tensor?)"
)
def permute_flat_2d(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    stride: int,
    weights: Tensor | None = None,
    total: int | None = None,
) -> Permuted:
    return _permute_flat_2d(values, weights, permute, lengths, stride, total)[:3]


@composite_op(
    "keyed_jagged_index_select_dim1(Tensor values, Tensor lengths, Tensor offsets, Tensor indices, "
    "SymInt batch_size, Tensor? weights=None, SymInt? selected_lengths_sum=None) -> Tensor[]"
)
def select_by_key(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: int,
    weights: Tensor | None = None,
    total: int | None = None,
) -> list[Tensor]:
    moved = _select_by_key(values, weights, lengths, offsets, indices, batch_size, total)
    return [moved[1], moved[0]] if weights is None else [moved[1], moved[0], moved[2]]


# FBGEMM has `int?`, for which every new number of rows would compile again.
@composite_op(
    "jagged_index_select_2d_forward_v2(Tensor values, Tensor indices, Tensor input_offsets, "
    "Tensor output_offsets, SymInt? num_dense_output_rows=None) -> Tensor"
)
def select_by_offsets(
    values: Tensor,
    indices: Tensor,
    source_ends: Tensor,
    output_ends: Tensor,
    total: int | None = None,
) -> Tensor:
    return _select_by_offsets(values, indices, source_ends, output_ends, total)
