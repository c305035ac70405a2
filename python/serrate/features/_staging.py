"""Joins the chunks of many tensors, and brings all of one dtype to a GPU in one copy."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

# The kernels' widest access, in elements of one byte.
_ALIGNMENT = 16


class Ends(NamedTuple):
    """The offsets of a chunk, without the first."""

    tensor: Tensor
    first: int
    last: int


class _Part(NamedTuple):
    source: Tensor
    shift: int = 0


class Staging:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._planned: list[tuple[torch.dtype, list[_Part]]] = []

    def add(self, chunks: Sequence[Tensor]) -> int:
        """Returns the place that the chunks' concatenation has in the result of `copy`."""
        self._planned.append((chunks[0].dtype, [_Part(chunk) for chunk in chunks]))
        return len(self._planned) - 1

    def add_offsets(self, chunks: Sequence[Ends]) -> int:
        """The same for offsets, which begin at 0 and go on from chunk to chunk."""
        parts, total = [_Part(torch.zeros(1, dtype=torch.int32, device="cpu"))], 0
        for ends, first, last in chunks:
            parts.append(_Part(ends, total - first))
            total += last - first
        self._planned.append((torch.int32 if total < 2**31 else torch.int64, parts))
        return len(self._planned) - 1

    def copy(self) -> list[Tensor]:
        is_gpu = self.device.type == "cuda"
        groups = defaultdict(list)
        for place, (dtype, _) in enumerate(self._planned):
            groups[dtype, None if is_gpu else place].append(place)

        tensors = {}
        for (dtype, _), places in groups.items():
            lists = [self._planned[place][1] for place in places]
            sizes = [sum(part.source.numel() for part in parts) for parts in lists]
            starts = [0, *accumulate(size + -size % _ALIGNMENT for size in sizes[:-1])]
            # A copy from pinned memory does not wait, and PyTorch keeps that memory until it ends.
            host = torch.empty(starts[-1] + sizes[-1], dtype=dtype, device="cpu", pin_memory=is_gpu)
            for start, parts in zip(starts, lists, strict=True):
                _fill(host[start:], parts)
            whole = host.to(self.device, non_blocking=True)
            for place, start, size in zip(places, starts, sizes, strict=True):
                tensors[place] = whole[start : start + size]
        return [tensors[place] for place in range(len(tensors))]


def _fill(target: Tensor, parts: Sequence[_Part]) -> None:
    sizes = [part.source.numel() for part in parts]
    for (source, shift), own in zip(parts, target[: sum(sizes)].split(sizes), strict=True):
        if shift:
            torch.add(source.to(torch.promote_types(source.dtype, own.dtype)), shift, out=own)
        else:
            own.copy_(source)
