"""One table of a fixed size, wherever it lies."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from serrate.nn._memory import packed_copies, point_at
from serrate.nn._specs import INITIAL_RANGE, Table


class TableWeight(nn.Module):
    """Holds one table of an `EmbeddingTables` as its `weight`."""

    def __init__(self, table: Table, weight: Tensor) -> None:
        super().__init__()
        self.table, self.weight = table, nn.Parameter(weight)
        self._note_outline()

    def forward(self) -> Tensor:
        """A hook, such as pruning's, may first compute the weight."""
        return self.weight

    def reset_parameters(self) -> None:
        rows = self.weight.detach()
        if self.table.init is None:
            rows.uniform_(-INITIAL_RANGE, INITIAL_RANGE)
            return
        # An initialiser such as `torch.randn_like` returns its values.
        values = self.table.init(rows)
        if isinstance(values, Tensor) and values is not rows:
            rows.copy_(values.detach())

    def extra_repr(self) -> str:
        place = "" if self.table.place == "device" else f", place={self.table.place!r}"
        return f"{self.weight.shape[0]}, {self.weight.shape[1]}{place}"

    def _note_outline(self) -> None:
        """The compiler cannot trace a cached table, so it gets an empty one of the same kind."""
        weight = self.weight
        self._outline = torch.empty(0, weight.shape[1], dtype=weight.dtype, device=weight.device)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight" and isinstance(value, Tensor):
            self._note_outline()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "TableWeight":
        """A table on the host never passes through a GPU's memory, which it may not fit."""
        weight = self.weight
        like = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
        if self.table.place == "cached" and like.is_cpu and like.is_shared():
            raise RuntimeError(
                "processes cannot share a cached table, since each would have a cache of its own"
            )
        needs_packing = like.is_cuda or weight.is_cuda or hasattr(weight, "watcher")
        if self.table.place == "device" or not needs_packing:
            super()._apply(fn, recurse)
        elif (like.dtype, like.device) != (weight.dtype, weight.device):
            gradient, weight.grad = weight.grad, None
            (rows,) = packed_copies([weight], like.dtype, like.device)
            if weight.is_meta or rows.is_meta:
                self.weight = nn.Parameter(rows, weight.requires_grad)
            else:
                point_at(weight, rows)
            self.weight.grad = None if gradient is None else fn(gradient)
        self._note_outline()
        return self


def allocate(tables: Mapping[str, Table], device: torch.device) -> dict[str, Tensor]:
    """The cached tables of one dtype are made back to back, where the cache needs them."""
    weights = {}
    on_host: dict[object, list[str]] = {}
    for name, table in tables.items():
        is_on_host = table.place != "device"
        weights[name] = torch.empty(
            table.rows, table.dim, dtype=table.dtype, device="meta" if is_on_host else device
        )
        if is_on_host:
            buffer = weights[name].dtype if table.place == "cached" else name
            on_host.setdefault(buffer, []).append(name)
    for names in on_host.values():
        outlines = [weights[name] for name in names]
        weights.update(zip(names, packed_copies(outlines, outlines[0].dtype, device), strict=True))
    return weights
