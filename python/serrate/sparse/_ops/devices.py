"""The ops that bring a sharded model's results to one device. PyTorch makes the copies."""

from collections.abc import Sequence

import torch
from torch import Tensor

from serrate._core import public

__all__ = ["all_to_one_device", "merge_pooled_embeddings", "sum_reduce_to_one"]

_FBGEMM = public.Replaces("fbgemm", "Any devices. They have gradients")


def _moved(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    # A copy to the host must have ended when the call returns.
    return [
        each.to(device, non_blocking=each.is_cuda and device.type == "cuda") for each in tensors
    ]


def _check_alike(op: str, tensors: Sequence[Tensor], free_dim: int | None) -> None:
    def outline(tensor: Tensor) -> tuple[object, ...]:
        return (
            tensor.dtype,
            tensor.dim(),
            [n for dim, n in enumerate(tensor.shape) if dim != free_dim],
        )

    if not tensors:
        raise RuntimeError(f"{op}: there must be at least one tensor, got none")
    for each in tensors:
        if outline(each) != outline(tensors[0]):
            raise RuntimeError(
                f"{op}: all tensors must fit the first, {tensors[0].dtype} of "
                f"{[*tensors[0].shape]}, got {each.dtype} of {[*each.shape]}"
            )


@public.composite("(Tensor[] input_tensors, Device target_device) -> Tensor[]", _FBGEMM)
def all_to_one_device(input_tensors: Sequence[Tensor], target_device: torch.device) -> list[Tensor]:
    """Copies each tensor to the device, unless it is there already.

    Example:
        >>> ops.all_to_one_device([tensor([1]), tensor([2])], torch.device("cpu"))
        [tensor([1]), tensor([2])]
    """
    return _moved(input_tensors, target_device)


@public.composite(
    "(Tensor[] pooled_embeddings, SymInt uncat_dim_size, Device target_device, SymInt cat_dim=1) "
    "-> Tensor",
    _FBGEMM,
)
def merge_pooled_embeddings(
    pooled_embeddings: Sequence[Tensor],
    uncat_dim_size: int,
    target_device: torch.device,
    cat_dim: int = 1,
) -> Tensor:
    """Joins matrices from any devices on one.

    Args:
        pooled_embeddings: Matrices of one dtype.
        uncat_dim_size: Their common size in the other dim.
        cat_dim: 0 or 1, the dim along which they are joined.

    Example:
        >>> parts = [tensor([[1]]), tensor([[2, 3]])]
        >>> ops.merge_pooled_embeddings(parts, 1, torch.device("cpu")).tolist()
        [[1, 2, 3]]
    """
    op = "merge_pooled_embeddings"
    if cat_dim not in (0, 1):
        raise RuntimeError(f"{op}: cat_dim must be 0 or 1, got {cat_dim}")
    _check_alike(op, pooled_embeddings, cat_dim)
    shape = [*pooled_embeddings[0].shape]
    if len(shape) != 2 or shape[1 - cat_dim] != uncat_dim_size:
        raise RuntimeError(
            f"{op}: each tensor must be a matrix of size {uncat_dim_size} in dim {1 - cat_dim}, "
            f"got {shape}"
        )
    return torch.cat(_moved(pooled_embeddings, target_device), cat_dim)


@public.composite("(Tensor[] input_tensors, Device target_device) -> Tensor", _FBGEMM)
def sum_reduce_to_one(input_tensors: Sequence[Tensor], target_device: torch.device) -> Tensor:
    """Adds tensors of one shape and dtype from any devices on one, in their order.

    Example:
        >>> ops.sum_reduce_to_one([tensor([1]), tensor([2])], torch.device("cpu")).tolist()
        [3]
    """
    _check_alike("sum_reduce_to_one", input_tensors, None)
    first, *others = _moved(input_tensors, target_device)
    try:
        return sum(others, first) if others else first.clone()
    except NotImplementedError:
        raise RuntimeError(f"sum_reduce_to_one: PyTorch cannot add {first.dtype}") from None
