"""FBGEMM's ops that allocate and view host memory. They are for set-up, not for a training step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from serrate._core import public
from serrate.embedding._ops import host_memory
from serrate.embedding._ops.host_memory import view_from

_FBGEMM = public.Replaces(
    "fbgemm",
    "[Managed memory is pinned, mapped host memory](embedding.md#tables-in-host-memory). An "
    "installed GPU build keeps these, because its advice and prefetch ops work only on what it has "
    "allocated itself",
    is_kept_by_gpu_build=True,
)


def _fake_new(like: Tensor, sizes: Sequence[int]) -> Tensor:
    return like.new_empty(sizes)


def _fake_new_unified(like: Tensor, sizes: Sequence[int], is_host_mapped: bool) -> Tensor:
    return like.new_empty([0] if like.is_cpu else sizes)


@public.native(_fake_new, _FBGEMM)
def new_host_mapped_tensor(self: Tensor, sizes: Sequence[int]) -> Tensor:
    """Allocates a GPU tensor in pinned host memory, which kernels read over the bus.

    Allocating takes time in proportion to the size, and freeing waits for the GPU.

    Args:
        self: A tensor with the dtype and the device to use. On the CPU the result is ordinary.
        sizes: The shape.

    Returns:
        An uninitialised tensor of that shape, dtype and device.

    Example:
        >>> table = ops.new_host_mapped_tensor(torch.empty(0, device="cuda"), [2, 3])
        >>> table.shape, table.is_cuda, ops.is_uvm_tensor(table)
        (torch.Size([2, 3]), True, True)
    """


@public.native(_fake_new, _FBGEMM)
def new_managed_tensor(self: Tensor, sizes: Sequence[int]) -> Tensor:
    """The same as `new_host_mapped_tensor`. Unlike managed memory, it never migrates to the GPU.

    It returns an uninitialised tensor of shape `sizes`, with the dtype and the device of `self`.

    Example:
        >>> table = ops.new_managed_tensor(torch.empty(0, device="cuda"), [2, 3])
        >>> table.shape, table.is_cuda, ops.is_uvm_tensor(table)
        (torch.Size([2, 3]), True, True)
    """


@public.native(_fake_new, _FBGEMM)
def new_vanilla_managed_tensor(self: Tensor, sizes: Sequence[int]) -> Tensor:
    """The same as `new_host_mapped_tensor`. Unlike managed memory, it never migrates to the GPU.

    It returns an uninitialised tensor of shape `sizes`, with the dtype and the device of `self`.

    Example:
        >>> table = ops.new_vanilla_managed_tensor(torch.empty(0, device="cuda"), [2, 3])
        >>> table.shape, table.is_cuda, ops.is_uvm_tensor(table)
        (torch.Size([2, 3]), True, True)
    """


@public.native(_fake_new_unified, _FBGEMM)
def new_unified_tensor(self: Tensor, sizes: Sequence[int], is_host_mapped: bool) -> Tensor:
    """The same as `new_host_mapped_tensor` on a GPU, whatever `is_host_mapped` says.

    It returns an uninitialised tensor of shape `sizes`, with the dtype and the device of `self`.
    On the CPU it returns an empty tensor, as FBGEMM does.

    Example:
        >>> table = ops.new_unified_tensor(torch.empty(0, device="cuda"), [2, 3], True)
        >>> table.shape, table.is_cuda, ops.is_uvm_tensor(table)
        (torch.Size([2, 3]), True, True)
    """


@public.composite("(Tensor t) -> bool", _FBGEMM)
def uvm_storage(t: Tensor) -> bool:
    """Tells whether a tensor of any shape and dtype is in mapped or managed memory.

    That is also true of a view of such memory from the CPU.

    Example:
        >>> table = ops.new_host_mapped_tensor(torch.empty(0, device="cuda"), [2])
        >>> ops.uvm_storage(ops.uvm_to_cpu(table)), ops.uvm_storage(torch.ones(2))
        (True, False)
    """
    return host_memory.uvm_storage(t)


@public.composite("(Tensor t) -> bool", _FBGEMM)
def is_uvm_tensor(t: Tensor) -> bool:
    """Tells whether a tensor of any shape and dtype is a GPU tensor in mapped or managed memory.

    Example:
        >>> table = ops.new_host_mapped_tensor(torch.empty(0, device="cuda"), [2])
        >>> ops.is_uvm_tensor(table), ops.is_uvm_tensor(ops.uvm_to_cpu(table))
        (True, False)
    """
    return t.is_cuda and host_memory.uvm_storage(t)


def _checked(op: str, name: str, tensor: Tensor) -> Tensor:
    if not host_memory.uvm_storage(tensor):
        raise RuntimeError(
            f"{op}: {name} must be in mapped or managed memory, as from new_host_mapped_tensor, "
            f"got an ordinary tensor on {tensor.device}"
        )
    return tensor


@public.composite("(Tensor t) -> Tensor", _FBGEMM, no_derivative_for=["t"])
def uvm_to_cpu(t: Tensor) -> Tensor:
    """Views a tensor in mapped or managed memory from the CPU. There is no gradient.

    The view has the shape, strides and dtype of `t`, and keeps the memory alive. It does not wait
    for kernels, so synchronise before you read or write through it.

    Example:
        >>> table = ops.new_host_mapped_tensor(torch.empty(0, device="cuda"), [2])
        >>> _ = ops.uvm_to_cpu(table).fill_(7)
        >>> table.tolist()
        [7.0, 7.0]
    """
    return view_from(torch.device("cpu"), _checked("uvm_to_cpu", "t", t))


@public.composite("(Tensor t) -> Tensor", _FBGEMM, no_derivative_for=["t"])
def uvm_to_cpu_clone(t: Tensor) -> Tensor:
    """Copies a tensor in mapped or managed memory to the CPU, once the current stream is done.

    The copy has the shape and the dtype of `t`. There is no gradient.

    Example:
        >>> table = ops.new_host_mapped_tensor(torch.empty(0, device="cuda"), [2])
        >>> ops.uvm_to_cpu_clone(table.fill_(7))
        tensor([7., 7.])
    """
    view = view_from(torch.device("cpu"), _checked("uvm_to_cpu_clone", "t", t))
    # `Tensor.cpu` would take the bytes over the bus, and gather strided ones on the GPU first.
    if t.is_cuda:
        torch.cuda.current_stream(t.device).synchronize()
    return view.clone()


@public.composite("(Tensor self, Tensor prototype) -> Tensor", _FBGEMM, no_derivative_for=["self"])
def uvm_to_device(self: Tensor, prototype: Tensor) -> Tensor:
    """Views a tensor in mapped or managed memory from the device of `prototype`.

    The view has the shape, strides and dtype of `self`, and keeps the memory alive. There is no
    gradient.

    Example:
        >>> table = ops.new_host_mapped_tensor(torch.empty(0, device="cuda"), [2])
        >>> view = ops.uvm_to_device(table, torch.empty(0))
        >>> view.device, view.data_ptr() == table.data_ptr()
        (device(type='cpu'), True)
    """
    return view_from(prototype.device, _checked("uvm_to_device", "self", self))
