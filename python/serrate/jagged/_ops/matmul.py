"""The vector-matrix product `sums = weights @ values`, segment by segment.

It is linear in each of the three tensors, and there is a kernel for each from the other two. So
the gradients of any one kernel are the other two.
"""

from typing import Any

import torch
from torch import Tensor

from serrate._core import public
from serrate._core.autograd import ReverseOnly, differentiable_op, gradient_op
from serrate._core.registry import Kernel


def _fake_sums(v: Tensor, a_values: Tensor, a_offsets: Tensor) -> Tensor:
    # This has no branch, because the batch size may depend on the data. With no segments, there
    # are no vectors and one head.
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


_NAME = "_batched_dense_vec_jagged_2d_mul"
_product = differentiable_op(_NAME, _fake_sums, WeightedSums, 2)
_weights = gradient_op(f"{_NAME}_backward_v", _fake_gradient, DotProducts, 2)
_values = gradient_op(f"{_NAME}_backward_a_values", _fake_gradient, OuterProducts, 2)

_FBGEMM = public.Replaces("fbgemm", "[Widths are checked](jagged.md#differences-from-fbgemms-ops)")
_FACTORS = "Tensor v, Tensor a_values, Tensor a_offsets"


@public.composite(f"({_FACTORS}) -> Tensor", _FBGEMM)
def batched_dense_vec_jagged_2d_mul(v: Tensor, a_values: Tensor, a_offsets: Tensor) -> Tensor:
    """Computes a weighted sum of each segment's rows, for each of `H` heads. It has gradients.

    16-bit floats are multiplied and summed in float32, and rounded once.

    Args:
        v: The weights, `[B * H, N]`. Row `b * H + h` is for head `h` of segment `b`. A segment's
            rows beyond the first `N` are left out.
        a_values: `[R, H * D]`, in the dtype of `v`: float64, float32, float16, bfloat16, int32 or
            int64.
        a_offsets: `[B + 1]`. Segment `b` is `a_values[a_offsets[b]:a_offsets[b + 1]]`.

    Returns:
        `[B * H, D]` in that dtype.

    Example:
        >>> v, values = tensor([[10, 20], [30, 40]]), tensor([[1], [2], [3], [4]])
        >>> ops.batched_dense_vec_jagged_2d_mul(v, values, tensor([0, 1, 4])).tolist()
        [[10], [180]]
    """
    return _product(v, a_values, a_offsets)


@public.composite(f"({_FACTORS}) -> Tensor", _FBGEMM)
def batched_dense_vec_jagged_2d_mul_forward(
    v: Tensor, a_values: Tensor, a_offsets: Tensor
) -> Tensor:
    """The same as `batched_dense_vec_jagged_2d_mul`, under the name that traced graphs use.

    It turns `v [B * H, N]` and `a_values [R, H * D]` into `[B * H, D]` of the same dtype.

    Example:
        >>> v, values = tensor([[10, 20], [30, 40]]), tensor([[1], [2], [3], [4]])
        >>> ops.batched_dense_vec_jagged_2d_mul_forward(v, values, tensor([0, 1, 4])).tolist()
        [[10], [180]]
    """
    return _product(v, a_values, a_offsets)


@public.composite(f"(Tensor grad_output, {_FACTORS}) -> (Tensor, Tensor)", _FBGEMM)
def batched_dense_vec_jagged_2d_mul_backward(
    grad_output: Tensor, v: Tensor, a_values: Tensor, a_offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """Computes the gradients of `batched_dense_vec_jagged_2d_mul`.

    `grad_output` is `[B * H, D]`, in the dtype of the factors, which are those of the forward call.

    Returns:
        The gradients for `v` and for `a_values`, with their shapes and dtype.

    Example:
        >>> v, values = tensor([[10, 20], [30, 40]]), tensor([[1], [2], [3], [4]])
        >>> grad, offsets = tensor([[1], [1]]), tensor([0, 1, 4])
        >>> grads = ops.batched_dense_vec_jagged_2d_mul_backward(grad, v, values, offsets)
        >>> [each.tolist() for each in grads]
        [[[1, 0], [2, 3]], [[10], [30], [40], [0]]]
    """
    return (
        _weights(grad_output, a_values, a_offsets, v.shape),
        _values(grad_output, v, a_offsets, a_values.shape),
    )
