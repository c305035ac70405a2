"""Tensors on a GPU whose memory is the host's, and views of that memory from other devices.

The views are made here because the C ABI cannot give a storage another device than its address has.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from serrate._core.no_derivative import refuse_derivatives
from serrate._core.registry import composite_op, native_op
from serrate._core.torch_internals import storage_at_address

# On the storage of a view: the storage that owns the memory. PyTorch keeps a storage's attributes
# for as long as any tensor uses it.
_OWNER = "_serrate_owner"


def _fake_new(like: Tensor, sizes: Sequence[int]) -> Tensor:
    return like.new_empty(sizes)


def _fake_new_unified(like: Tensor, sizes: Sequence[int], is_host_mapped: bool) -> Tensor:
    return like.new_empty([0] if like.is_cpu else sizes)


for _kind in ("host_mapped", "managed", "vanilla_managed"):
    native_op(f"new_{_kind}_tensor", _fake_new)
native_op("new_unified_tensor", _fake_new_unified)
_is_in_host_memory = native_op("_is_uvm_tensor", lambda tensor: False)


def view_from(device: torch.device, tensor: Tensor) -> Tensor:
    """The same memory as a tensor on `device`, which must be able to address it."""
    owner = tensor.untyped_storage()
    storage = storage_at_address(owner.data_ptr(), device, owner.nbytes())
    setattr(storage, _OWNER, owner)
    view = torch.empty(0, dtype=tensor.dtype, device=device)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


@composite_op("uvm_storage(Tensor t) -> bool")
def uvm_storage(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    if hasattr(storage, _OWNER):
        return True
    # An empty view has no address, but its storage has.
    return storage.device.type == "cuda" and _is_in_host_memory(
        torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    )


@composite_op("is_uvm_tensor(Tensor t) -> bool")
def is_uvm_tensor(tensor: Tensor) -> bool:
    return tensor.is_cuda and uvm_storage(tensor)


def _checked(op: str, name: str, tensor: Tensor) -> Tensor:
    if not uvm_storage(tensor):
        raise RuntimeError(
            f"{op}: {name} must be in mapped or managed memory, as from new_host_mapped_tensor, "
            f"got an ordinary tensor on {tensor.device}"
        )
    return tensor


@composite_op("uvm_to_cpu(Tensor t) -> Tensor")
def uvm_to_cpu(tensor: Tensor) -> Tensor:
    return view_from(torch.device("cpu"), _checked("uvm_to_cpu", "t", tensor))


@composite_op("uvm_to_cpu_clone(Tensor t) -> Tensor")
def uvm_to_cpu_clone(tensor: Tensor) -> Tensor:
    view = view_from(torch.device("cpu"), _checked("uvm_to_cpu_clone", "t", tensor))
    # `Tensor.cpu` would take the bytes over the bus, and gather strided ones on the GPU first.
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
    return view.clone()


@composite_op("uvm_to_device(Tensor self, Tensor prototype) -> Tensor")
def uvm_to_device(tensor: Tensor, prototype: Tensor) -> Tensor:
    return view_from(prototype.device, _checked("uvm_to_device", "self", tensor))


for _name in ("uvm_to_cpu", "uvm_to_cpu_clone", "uvm_to_device"):
    refuse_derivatives(_name, "t", "self")
