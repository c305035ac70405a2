"""Keeps buffers in the host's memory, and cuts them into tables."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from serrate._core.torch_internals import write_count
from serrate._native import embedding as native
from serrate.embedding._modules.layout import Part
from serrate.embedding._ops.host_memory import uvm_storage, view_from

_CPU = torch.device("cpu")


def host_zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The zeros for a GPU are in the host's memory."""
    if device.type != "cuda" or size == 0:
        return torch.zeros(size, dtype=dtype, device=device)
    # The pages come from the system, and so are zero.
    like = torch.empty(0, dtype=dtype, device=device)
    return torch.ops.serrate.new_host_mapped_tensor(like, [size])


def seen_from_cpu(tensor: Tensor) -> Tensor:
    """Returns a CPU view of a GPU's tensor in host memory, and any other tensor as it is."""
    if not (tensor.is_cuda and uvm_storage(tensor)):
        return tensor
    torch.cuda.synchronize(tensor.device)
    return view_from(_CPU, tensor)


def kept_on_host(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns the values of a flat buffer for use on `device`, in no GPU's memory."""
    if tensor.device == device and (not tensor.is_cuda or tensor.numel() == 0):
        return tensor
    if tensor.is_meta or tensor.numel() == 0 or device.type == "meta":
        return host_zeros(tensor.numel(), tensor.dtype, device)
    if device.type != "cuda":
        return seen_from_cpu(tensor).to(device)
    if uvm_storage(tensor):
        return tensor if tensor.device == device else view_from(device, seen_from_cpu(tensor))
    buffer = host_zeros(tensor.numel(), tensor.dtype, device)
    seen_from_cpu(buffer).copy_(tensor)
    return buffer


def copy_of(buffer: Tensor, is_on_host: bool) -> Tensor:
    if not is_on_host:
        return buffer.clone()
    return host_zeros(buffer.numel(), buffer.dtype, buffer.device).copy_(buffer)


def split(part: Part, buffer_named: Callable[[str], Tensor]) -> list[Tensor]:
    """Returns a detached view of each table."""
    views = []
    for table, (start, shape) in enumerate(zip(part.starts, part.shapes, strict=True)):
        flat = buffer_named(part.buffer_of(table)).detach().view(-1)
        views.append(flat.narrow(0, start, math.prod(shape)).view(shape))
    return views


def fill_uniformly(table: Tensor, low: float, high: float) -> None:
    if table.dtype != torch.uint8:
        table.uniform_(low, high)
        return
    # The floats are four times the table's size, so they are made in chunks.
    for rows in table.split(max(2**26 // table.shape[1], 1)):
        floats = torch.empty(
            len(rows), rows.shape[1] - native.RANGE_BYTES, dtype=torch.float32, device=table.device
        )
        rows.copy_(torch.ops.serrate.FloatToFused8BitRowwiseQuantized(floats.uniform_(low, high)))


def version_of(tensor: Tensor) -> int:
    """A tensor that was made in inference mode counts no writes."""
    return 0 if tensor.is_inference() else write_count(tensor)


def is_frozen(tables: Tensor) -> bool:
    """Only tables on the CPU are a parameter. `requires_grad` says nothing of a buffer."""
    return type(tables) is nn.Parameter and not tables.requires_grad
