"""Keeps tables in the host's memory, and puts the row cache in front of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from serrate.embedding._modules import storage
from serrate.embedding._modules.cache import Cache
from serrate.embedding._modules.cache_plan import CacheOptions, CachePlan
from serrate.embedding._modules.layout import Layout
from serrate.embedding._modules.watched import Watched, unwatched
from serrate.embedding._ops.host_memory import uvm_storage
from serrate.embedding.enums import CacheAlgorithm


class CachedWeight(Watched, nn.Parameter):
    """A table that flushes its row cache before any use. A copy is an ordinary parameter."""

    watcher: Cache

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = host_copy(flushed(self))
        return memo.setdefault(id(self), nn.Parameter(copy, self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(flushed(self), self.requires_grad).__reduce_ex__(protocol)


def flushed(weight: Tensor) -> Tensor:
    """Returns the table as an ordinary tensor that has every update."""
    if isinstance(weight, CachedWeight):
        weight.watcher.flush()
    return unwatched(weight)


def is_mapped(tensor: Tensor) -> bool:
    """Whether a GPU reaches this tensor over the bus."""
    return tensor.is_cuda and uvm_storage(unwatched(tensor))


def queue_upload(
    values: Sequence[int], device: torch.device, dtype: torch.dtype = torch.int64
) -> Tensor:
    """Unlike `torch.tensor`, this does not wait. So only the current stream may read it yet."""
    on_host = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return on_host.to(device, non_blocking=True)


def host_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return storage.host_zeros(torch.Size(shape).numel(), dtype, device).view(shape)


def host_copy(tensor: Tensor) -> Tensor:
    return host_zeros(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)


@torch.inference_mode(False)
def packed_copies(
    weights: Sequence[Tensor], dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    """Copies tables into one buffer for use on `device`, in no GPU's memory."""
    sizes = [weight.numel() for weight in weights]
    flat = storage.host_zeros(sum(sizes), dtype, device)
    copies = [rows.view(each.shape) for rows, each in zip(flat.split(sizes), weights, strict=True)]
    for copy, weight in zip(copies, weights, strict=True):
        if not weight.is_meta:
            # Between two views of the host's memory, PyTorch would convert on the GPU.
            storage.seen_from_cpu(copy).copy_(storage.seen_from_cpu(flushed(weight)))
    return copies


def point_at(weight: Tensor, rows: Tensor) -> None:
    """Changes a parameter in place, since an optimizer may hold it."""
    if isinstance(weight, CachedWeight):
        weight.watcher.flush()
        del weight.watcher
        weight.__class__ = nn.Parameter  # type: ignore[assignment]
    weight.data = rows


def settle_on_host(weights: Sequence[Tensor]) -> Tensor:
    """Puts these tables back to back in the host's memory, and returns their buffer."""
    tables = [*map(flushed, weights)]
    first, end = tables[0], tables[0].data_ptr()
    is_settled = first.is_cpu or is_mapped(first)
    for table in tables:
        is_neighbour = table.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        is_settled &= is_neighbour and table.data_ptr() == end and table.is_contiguous()
        end += table.nbytes
    # The cache reads whole vectors from the start of its buffer.
    if not is_settled or first.data_ptr() % 16:
        tables = packed_copies(weights, first.dtype, first.device)
        for weight, table in zip(weights, tables, strict=True):
            point_at(weight, table)
    return tables[0].as_strided([sum(table.numel() for table in tables)], [1])


class RowCache:
    """The cache of some tables, with the buffers that a module of FBGEMM's would hold."""

    def __init__(self, layout: Layout, weights: Sequence[Tensor], num_rows: float) -> None:
        self.tables, device = settle_on_host(weights), weights[0].device
        load_factor = num_rows / layout.cache_keys.num_rows
        plan = CachePlan(
            layout, CacheOptions(CacheAlgorithm.LRU, 0, None, False, load_factor), device
        )
        self._buffers = {
            "weights_uvm": self.tables,
            "weights_offsets": torch.tensor(
                layout.per_feature(layout.parts[0].starts), device=device
            ),
            "D_offsets": torch.tensor(layout.dim_offsets, device=device),
        }
        for slot in plan.slots():
            self._buffers[slot.name] = torch.empty(slot.shape, dtype=slot.dtype, device=device)
            slot.fill(self._buffers[slot.name])
        self.cache = Cache(plan, None)
        self.cache.bind(self._buffers.__getitem__, None)
        for weight in weights:
            weight.__class__ = CachedWeight
            vars(weight)["watcher"] = self.cache
