"""Tensors on a GPU whose memory is the host's, and views of that memory from other devices.

The views are made here because the C ABI cannot give a storage another device than its address has.
"""

import torch
from torch import Tensor

from serrate._core.registry import native_op
from serrate._core.torch_internals import storage_at_address

# This attribute of a view's storage holds the storage that owns the memory. PyTorch keeps a
# storage's attributes for as long as any tensor uses it.
_OWNER = "_serrate_owner"

_is_in_host_memory = native_op("_is_uvm_tensor", lambda tensor: False)


def view_from(device: torch.device, tensor: Tensor) -> Tensor:
    """Returns the same memory as a tensor on `device`, which must be able to address it."""
    owner = tensor.untyped_storage()
    storage = storage_at_address(owner.data_ptr(), device, owner.nbytes())
    setattr(storage, _OWNER, owner)
    view = torch.empty(0, dtype=tensor.dtype, device=device)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def uvm_storage(tensor: Tensor) -> bool:
    """Whether the memory is mapped or managed. Unlike the op, this flushes no row cache."""
    storage = tensor.untyped_storage()
    if hasattr(storage, _OWNER):
        return True
    # An empty view has no address, but its storage has.
    return storage.device.type == "cuda" and _is_in_host_memory(
        torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    )
