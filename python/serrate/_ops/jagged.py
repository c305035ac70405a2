from typing import Any

import torch
from torch import Tensor

from serrate._autograd import differentiable
from serrate._registry import composite_op, native_op

# Jagged to dense. Each direction is the other's gradient, so gradients of any order work.


def _fake_to_dense(
    values: Tensor, offsets: list[Tensor], max_lengths: list[int], padding_value: float = 0.0
) -> Tensor:
    return values.new_empty(offsets[0].numel() - 1, *max_lengths, *values.shape[1:])


_to_dense_kernel = native_op("_jagged_to_padded_dense", _fake_to_dense)


class JaggedToPaddedDense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, constants: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(*constants[0])
        ctx.values_shape = values.shape
        return _to_dense_kernel(values, *constants)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        backward = torch.ops.serrate.jagged_to_padded_dense_backward.default
        return backward(grad, ctx.saved_tensors, ctx.values_shape[0]), None


_to_dense = differentiable(_to_dense_kernel, JaggedToPaddedDense)

for _name in ("jagged_to_padded_dense", "jagged_to_padded_dense_forward"):
    composite_op(
        f"{_name}(Tensor values, Tensor[] offsets, SymInt[] max_lengths, float padding_value=0) "
        "-> Tensor"
    )(_to_dense)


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


_to_jagged_kernel = native_op("_dense_to_jagged", _fake_to_jagged)


class DenseToJagged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, constants: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(*constants[0])
        ctx.dense_shape = dense.shape
        return _to_jagged_kernel(dense, *constants)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        backward = torch.ops.serrate.jagged_to_padded_dense.default
        return backward(grad, ctx.saved_tensors, ctx.dense_shape[1:-1]), None


_to_jagged = differentiable(_to_jagged_kernel, DenseToJagged)


@composite_op(
    "dense_to_jagged(Tensor dense, Tensor[] x_offsets, SymInt? total_L=None) -> (Tensor, Tensor[])"
)
def dense_to_jagged(
    dense: Tensor, x_offsets: list[Tensor], total_L: int | None = None
) -> tuple[Tensor, list[Tensor]]:
    # The offsets come back as the same objects, which a kernel may not do.
    return _to_jagged(dense, x_offsets, total_L), x_offsets


@composite_op(
    "dense_to_jagged_forward(Tensor dense, Tensor[] x_offsets, SymInt? total_L=None) -> Tensor"
)
def dense_to_jagged_forward(
    dense: Tensor, x_offsets: list[Tensor], total_L: int | None = None
) -> Tensor:
    return _to_jagged(dense, x_offsets, total_L)


# Prefix sums.


def _fake_cumsum(t_in: Tensor) -> Tensor:
    return t_in.new_empty(t_in.shape)


def _fake_complete_cumsum(t_in: Tensor) -> Tensor:
    return t_in.new_empty(*t_in.shape[:-1], t_in.shape[-1] + 1)


native_op("asynchronous_inclusive_cumsum", _fake_cumsum)
native_op("asynchronous_exclusive_cumsum", _fake_cumsum)
native_op("asynchronous_complete_cumsum", _fake_complete_cumsum)
