"""The functions of FBGEMM's Triton jagged module, with gradients, on the GPU and the CPU.

A jagged tensor is `values [R, D]` with a list of offsets, one per level. Its dense form is
`[B, L1, .., Ln, D]`, and a row without a dense position is *dropped*.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from serrate.jagged import _ops  # noqa: F401  It registers the ops.

__all__ = [
    "batched_dense_vec_jagged_2d_matmul",
    "dense_to_jagged",
    "jagged_dense_elementwise_add_dense_output",
    "jagged_dense_elementwise_add_jagged_output",
    "jagged_dense_elementwise_mul_jagged_output",
    "jagged_to_dense",
    "tensor_elementwise_add",
    "tensor_elementwise_mul",
    "triton_jagged_add_jagged",
    "triton_jagged_mul_jagged",
]

_UPSTREAM_MODULE = "fbgemm_gpu.triton.jagged.triton_jagged_tensor_ops"
_torch_ops = torch.ops.serrate
_NARROW_INTEGERS = frozenset((torch.int8, torch.uint8, torch.int16))
_Operation = str | Callable[[Tensor, Tensor], Tensor]


def tensor_elementwise_add(x: Tensor, y: Tensor) -> Tensor:
    """Returns `x + y`. As an `operation_function`, it means `"add"`."""
    return x + y


def tensor_elementwise_mul(x: Tensor, y: Tensor) -> Tensor:
    """Returns `x * y`. As an `operation_function`, it means `"mul"`."""
    return x * y


def triton_jagged_add_jagged(x: Tensor, y: Tensor) -> Tensor:
    """Returns `x + y` for two matrices of one shape, in the dtype of `x`."""
    _check_matrices(x, y)
    return _combine(_torch_ops.jagged_jagged_elementwise.default, x, y, False)


def triton_jagged_mul_jagged(x: Tensor, y: Tensor) -> Tensor:
    """Returns `x * y` for two matrices of one shape, in the dtype of `x`."""
    _check_matrices(x, y)
    return _combine(_torch_ops.jagged_jagged_elementwise.default, x, y, True)


def batched_dense_vec_jagged_2d_matmul(dense: Tensor, values: Tensor, offset: Tensor) -> Tensor:
    """Sums each segment's first N rows of `values [R, H * D]`, weighted by `dense [B * H, N]`.

    Each of the H heads has weights of its own. Returns `[B * H, D]`, in the dtype of `values`.
    """
    matmul = _torch_ops.batched_dense_vec_jagged_2d_mul.default
    if dense.dtype == values.dtype:
        return matmul(dense, values, offset)
    precision = torch.promote_types(dense.dtype, values.dtype)
    return matmul(dense.to(precision), values.to(precision), offset).to(values.dtype)


def jagged_to_dense(
    jagged_values: Tensor,
    jagged_offsets: list[Tensor],
    jagged_max_lengths: Sequence[int],
    padding_value: float = 0.0,
    operation_function: _Operation | None = None,
    operation_dense: Tensor | None = None,
) -> Tensor:
    """Returns the dense form of `jagged_values`, in their dtype.

    With `operation_function`, `"add"` or `"mul"`, it is then combined with `operation_dense`,
    padding included.
    """
    layout = jagged_offsets, jagged_max_lengths, padding_value
    if operation_function is None:
        return _torch_ops.jagged_to_padded_dense.default(jagged_values, *layout)
    multiply = _multiplies(operation_function)
    dense = _required("operation_dense", operation_dense)
    return _combine(
        _torch_ops.jagged_to_dense_elementwise.default, jagged_values, dense, *layout, multiply
    )


def dense_to_jagged(
    dense: Tensor,
    jagged_offsets: list[Tensor],
    operation_function: _Operation | None = None,
    operation_jagged_values: Tensor | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """Returns the jagged rows of `dense`, in its dtype, and the offsets. Dropped rows are zero.

    With `operation_function`, `"add"` or `"mul"`, they are then combined with
    `operation_jagged_values`. Without it, their number is the last offset, which waits for the GPU.
    """
    if operation_function is None:
        return _torch_ops.dense_to_jagged_forward.default(dense, jagged_offsets), jagged_offsets
    multiply = _multiplies(operation_function)
    values = _required("operation_jagged_values", operation_jagged_values)
    combined = _combine(
        _torch_ops.dense_to_jagged_elementwise.default, dense, values, jagged_offsets, multiply
    )
    return combined, jagged_offsets


def jagged_dense_elementwise_add_dense_output(
    jagged_values: Tensor, jagged_offsets: list[Tensor], dense: Tensor
) -> Tensor:
    """Adds `dense` to the dense form of `jagged_values`. It promotes and broadcasts as `+` does."""
    add = _torch_ops.jagged_dense_elementwise_add.default
    if not _has_narrow_integers(jagged_values, dense):
        return add(jagged_values, jagged_offsets, dense)
    sums = add(_widened(jagged_values), jagged_offsets, _widened(dense))
    return sums.to(torch.promote_types(jagged_values.dtype, dense.dtype))


def jagged_dense_elementwise_add_jagged_output(
    jagged_values: Tensor | None, jagged_offsets: list[Tensor], dense: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Adds the rows of `dense` to `jagged_values`, in its dtype. Dropped rows keep their value."""
    return dense_to_jagged(dense, jagged_offsets, "add", _required("jagged_values", jagged_values))


def jagged_dense_elementwise_mul_jagged_output(
    jagged_values: Tensor | None, jagged_offsets: list[Tensor], dense: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Multiplies `jagged_values` by the rows of `dense`, in its dtype, and dropped rows by zero."""
    return dense_to_jagged(dense, jagged_offsets, "mul", _required("jagged_values", jagged_values))


def _combine(op: Callable[..., Tensor], first: Tensor, second: Tensor, *rest: object) -> Tensor:
    """The kernels have no narrow integers. Sums and products in int32 wrap to the same ones."""
    if not _has_narrow_integers(first, second):
        return op(first, second, *rest)
    return op(_widened(first), _widened(second), *rest).to(first.dtype)


def _has_narrow_integers(first: Tensor, second: Tensor) -> bool:
    return first.dtype in _NARROW_INTEGERS or second.dtype in _NARROW_INTEGERS


def _widened(tensor: Tensor) -> Tensor:
    return tensor.int() if tensor.dtype in _NARROW_INTEGERS else tensor


def _check_matrices(x: Tensor, y: Tensor) -> None:
    # Traced sizes may depend on the data, and then only the op can compare them.
    if not torch.compiler.is_compiling() and x.shape != y.shape:
        raise AssertionError(
            f"x and y must have one shape, got {list(x.shape)} and {list(y.shape)}"
        )
    if x.dim() != 2:
        raise ValueError(f"x and y must be 2-D, got shape {list(x.shape)}")


def _multiplies(operation: _Operation) -> bool:
    name: object = operation
    # Where FBGEMM is installed, its module keeps its own two functions.
    if callable(operation) and getattr(operation, "__module__", "") in (__name__, _UPSTREAM_MODULE):
        name = operation.__name__.removeprefix("tensor_elementwise_")
    if name in ("add", "mul"):
        return name == "mul"
    raise ValueError(
        'operation_function must be "add", "mul", tensor_elementwise_add or '
        f"tensor_elementwise_mul, got {operation!r}"
    )


def _required(name: str, tensor: Tensor | None) -> Tensor:
    if tensor is None:
        raise RuntimeError(f"{name} must be a tensor, got None")
    return tensor
