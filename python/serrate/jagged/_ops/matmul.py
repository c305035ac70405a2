"""The vector-matrix product `sums = weights @ values`, segment by segment.

It is linear in each of the three tensors, and there is a kernel for each from the other two. So
the gradients of any one kernel are the other two.
"""

from typing import Any

import torch
from torch import Tensor

from serrate._core.autograd import ReverseOnly, differentiable_op, gradient_op
from serrate._core.registry import Kernel, composite_op


def _fake_sums(v: Tensor, a_values: Tensor, a_offsets: Tensor) -> Tensor:
    # Without a branch, which a batch size that depends on the data could not take. With no
    # segments, there are no vectors and one head.
    batch_size = a_offsets.numel() - 1
    num_vectors = v.shape[0] * torch.sym_min(batch_size, 1)
    num_heads = torch.sym_max(num_vectors // torch.sym_max(batch_size, 1), 1)
    return v.new_empty(num_vectors, a_values.shape[1] // num_heads)


def _fake_gradient(grad_output: Tensor, _factor: Tensor, _offsets: Tensor, shape: Any) -> Tensor:
    return grad_output.new_empty(shape)


def _forward(
    ctx: Any, kernel: Kernel, constants: tuple[Any, ...], left: Tensor, right: Tensor
) -> Tensor:
    ctx.save_for_backward(left, right, constants[0])
    return kernel(left, right, *constants)


def _sums(weights: Tensor, values: Tensor, offsets: Tensor) -> Tensor:
    return torch.ops.serrate.batched_dense_vec_jagged_2d_mul.default(weights, values, offsets)


class WeightedSums(ReverseOnly):
    forward = staticmethod(_forward)

    @staticmethod
    def backward(ctx: Any, sums: Tensor) -> tuple[Tensor | None, ...]:
        weights, values, offsets = ctx.saved_tensors
        for_weights, for_values = ctx.needs_input_grad[2:]
        return (
            None,
            None,
            _weights(sums, values, offsets, weights.shape) if for_weights else None,
            _values(sums, weights, offsets, values.shape) if for_values else None,
        )


class DotProducts(ReverseOnly):
    forward = staticmethod(_forward)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        sums, values, offsets = ctx.saved_tensors
        for_values = _values(sums, weights, offsets, values.shape)
        return None, None, _sums(weights, values, offsets), for_values


class OuterProducts(ReverseOnly):
    forward = staticmethod(_forward)

    @staticmethod
    def backward(ctx: Any, values: Tensor) -> tuple[Tensor | None, ...]:
        sums, weights, offsets = ctx.saved_tensors
        for_weights = _weights(sums, values, offsets, weights.shape)
        return None, None, _sums(weights, values, offsets), for_weights


_NAME = "batched_dense_vec_jagged_2d_mul"
_product = differentiable_op(f"_{_NAME}", _fake_sums, WeightedSums, 2)
_weights = gradient_op(f"_{_NAME}_backward_v", _fake_gradient, DotProducts, 2)
_values = gradient_op(f"_{_NAME}_backward_a_values", _fake_gradient, OuterProducts, 2)

for _name in (_NAME, f"{_NAME}_forward"):
    composite_op(f"{_name}(Tensor v, Tensor a_values, Tensor a_offsets) -> Tensor")(_product)


@composite_op(
    f"{_NAME}_backward(Tensor grad_output, Tensor v, Tensor a_values, Tensor a_offsets) "
    "-> (Tensor, Tensor)"
)
def batched_dense_vec_jagged_2d_mul_backward(
    grad_output: Tensor, v: Tensor, a_values: Tensor, a_offsets: Tensor
) -> tuple[Tensor, Tensor]:
    return (
        _weights(grad_output, a_values, a_offsets, v.shape),
        _values(grad_output, v, a_offsets, a_values.shape),
    )
