"""RecIS's fused feature transforms, which handle many columns in one launch.

As in RecIS, the `_gpu` functions insist on CUDA tensors. On the CPU, call `torch.ops.serrate`.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

__all__ = ["fused_bucketize_gpu", "fused_uint64_mod_gpu"]


def fused_bucketize_gpu(values: list[Tensor], boundaries: list[Tensor]) -> list[Tensor]:
    """Per float32 column, `torch.bucketize(values[i].flatten(), boundaries[i], right=True)`."""

    def check() -> None:
        if len(values) != len(boundaries):
            raise AssertionError("values and boundaries must have the same length")
        _assert_cuda(values)
        _assert_dtype([*values, *boundaries], torch.float32)
        _assert_cuda(boundaries)

    op = torch.ops.serrate.fused_bucketized.default
    return _call_checked(op, values, boundaries, torch.float32, check)


def fused_uint64_mod_gpu(values: list[Tensor], mods: list[int] | Tensor) -> list[Tensor]:
    """For each int64 column, `values[i] % mods[i]` with both sides read as uint64."""

    def check() -> None:
        _assert_cuda(values)
        _assert_dtype(values, torch.int64)

    if not isinstance(mods, Tensor):
        # From the host they travel with the launch, while an upload would wait for the stream.
        mods = torch.tensor(mods, dtype=torch.int64, device="cpu")
    op = torch.ops.serrate.fused_uint64_mod.default
    return _call_checked(op, values, mods, torch.int64, check)


def _call_checked(
    op: Callable[..., list[Tensor]],
    values: list[Tensor],
    parameters: object,
    dtype: torch.dtype,
    check: Callable[[], None],
) -> list[Tensor]:
    """Calls `op`, and runs `check` only to word an error as RecIS does.

    The op holds every tensor to the dtype and device of the first. A Python loop over hundreds of
    columns would take longer than the op itself.
    """
    if not (values and values[0].is_cuda and values[0].dtype == dtype):
        check()
    try:
        return op(values, parameters)
    except RuntimeError:
        check()
        raise


def _assert_cuda(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_cuda:
            raise AssertionError(f"tensors must be on cuda, but got {tensor.device.type}")


def _assert_dtype(tensors: Sequence[Tensor], dtype: torch.dtype) -> None:
    for tensor in tensors:
        if tensor.dtype != dtype:
            raise AssertionError(f"tensors must be {dtype}, but got {tensor.dtype}")
