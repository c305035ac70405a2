"""Between jagged and dense. Each direction is the other's gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from serrate._core.autograd import ReverseOnly, differentiable_op
from serrate._core.registry import Kernel, composite_op, intercept_calls
from serrate.jagged._ops.padding import keeping_padding

_ops = torch.ops.serrate


def pad(values: Tensor, offsets: Sequence[Tensor], dense_shape: Sequence[int]) -> Tensor:
    """The gradient for a dense tensor whose jagged rows were taken."""
    rows = values.unsqueeze(-1) if values.dim() == 1 else values
    return _ops.jagged_to_padded_dense.default(rows, offsets, dense_shape[1:-1])


def take(dense: Tensor, offsets: Sequence[Tensor], num_rows: int) -> Tensor:
    """The gradient for jagged values that were padded."""
    return _ops.jagged_to_padded_dense_backward.default(dense, offsets, num_rows)


# Jagged to dense.


def fake_to_dense(
    values: Tensor, offsets: list[Tensor], max_lengths: list[int], padding_value: float = 0.0
) -> Tensor:
    return values.new_empty(offsets[0].numel() - 1, *max_lengths, *values.shape[1:])


def _fake_one_level_to_dense(
    values: Tensor, offsets: Tensor, max_sequence_length: int, padding_value: int = 0
) -> Tensor:
    return fake_to_dense(values, [offsets], [max_sequence_length])


class JaggedToPaddedDense(ReverseOnly):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: tuple[Any, ...], values: Tensor) -> Tensor:
        offsets = constants[0]
        ctx.save_for_backward(*(offsets if isinstance(offsets, list) else [offsets]))
        ctx.values_shape = values.shape
        return kernel(values, *constants)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, take(grad, ctx.saved_tensors, ctx.values_shape[0])


_to_dense = differentiable_op("_jagged_to_padded_dense", fake_to_dense, JaggedToPaddedDense)
differentiable_op("_jagged_to_padded_dense__no_default", fake_to_dense, JaggedToPaddedDense)

for _name in ("jagged_to_padded_dense", "jagged_to_padded_dense_forward"):
    composite_op(
        f"{_name}(Tensor values, Tensor[] offsets, SymInt[] max_lengths, float padding_value=0) "
        "-> Tensor"
    )(_to_dense)
    intercept_calls(_name, keeping_padding(_name, 3, _ops._jagged_to_padded_dense__no_default))

composite_op(
    "jagged_2d_to_dense(Tensor values, Tensor offsets, SymInt max_sequence_length) -> Tensor"
)(differentiable_op("_jagged_2d_to_dense", _fake_one_level_to_dense, JaggedToPaddedDense))

composite_op(
    "jagged_1d_to_dense(Tensor values, Tensor offsets, SymInt max_sequence_length, "
    "int padding_value) -> Tensor"
)(differentiable_op("_jagged_1d_to_dense", _fake_one_level_to_dense, JaggedToPaddedDense))


@composite_op(
    "jagged_to_padded_dense_backward(Tensor grad_output, Tensor[] offsets, SymInt total_L) "
    "-> Tensor"
)
def jagged_to_padded_dense_backward(
    grad_output: Tensor, offsets: list[Tensor], total_L: int
) -> Tensor:
    if grad_output.dim() == len(offsets) + 1:  # The values were 1-D.
        return _to_jagged(grad_output.unsqueeze(-1), offsets, total_L).squeeze(-1)
    return _to_jagged(grad_output, offsets, total_L)


# Dense to jagged.


def _fake_to_jagged(dense: Tensor, x_offsets: list[Tensor], total_L: int | None) -> Tensor:
    num_rows = torch.library.get_ctx().new_dynamic_size() if total_L is None else total_L
    return dense.new_empty(num_rows, dense.shape[-1])


class DenseToJagged(ReverseOnly):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, constants: tuple[Any, ...], dense: Tensor) -> Tensor:
        ctx.save_for_backward(*constants[0])
        ctx.dense_shape = dense.shape
        return kernel(dense, *constants)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *outer, last = ctx.saved_tensors
        # `total_L` may have cut the rows short, and the CPU refuses offsets beyond them.
        if grad.is_cpu:
            last = last.clamp(max=grad.shape[0])
        return None, None, pad(grad, [*outer, last], ctx.dense_shape)


_to_jagged = differentiable_op("_dense_to_jagged", _fake_to_jagged, DenseToJagged)


@composite_op(
    "dense_to_jagged(Tensor dense, Tensor[] x_offsets, SymInt? total_L=None) -> (Tensor, Tensor[])"
)
def dense_to_jagged(
    dense: Tensor, x_offsets: list[Tensor], total_L: int | None = None
) -> tuple[Tensor, list[Tensor]]:
    return _to_jagged(dense, x_offsets, total_L), x_offsets


@composite_op(
    "dense_to_jagged_forward(Tensor dense, Tensor[] x_offsets, SymInt? total_L=None) -> Tensor"
)
def dense_to_jagged_forward(
    dense: Tensor, x_offsets: list[Tensor], total_L: int | None = None
) -> Tensor:
    return _to_jagged(dense, x_offsets, total_L)
