"""The maps from the ids of pruned tables to their rows."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from serrate.embedding._modules.offered import require
from serrate.embedding._served.layout import round_up

_SLOTS_MULTIPLE = 32


def checked(maps: Sequence[Tensor | None], rows: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
    """Returns each table's map on the CPU. It is empty if the table is not pruned."""
    require(
        len(maps) == len(rows),
        f"index_remapping must have a map or None for each of {len(rows)} tables, got {len(maps)}",
    )
    for table, (each, count) in enumerate(zip(maps, rows, strict=True)):
        if each is None:
            continue
        name, most = f"index_remapping[{table}]", torch.iinfo(dtype).max
        require(
            each.dim() == 1 and not each.is_floating_point() and len(each) > 0,
            f"{name} must be a vector of integers, or None, got {each.dtype} of {[*each.shape]}",
        )
        require(max(len(each), count) <= most, f"{name} needs indices_dtype=torch.int64")
        low, high = map(int, each.aminmax())
        require(
            low >= -1 and high < count,
            f"{name} must have rows from 0 to {count - 1}, or -1, got {low} to {high}",
        )
    empty = torch.empty(0, device="cpu")
    return [(empty if each is None else each).to("cpu", dtype) for each in maps]


def _bounds(sizes: Sequence[int]) -> Tensor:
    return torch.tensor([0, *accumulate(sizes)], device="cpu")


def as_array(maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the entries, and where each table's begin."""
    return torch.cat(list(maps)), _bounds([*map(len, maps)])


def as_hashed(
    maps: Sequence[Tensor], rows: Sequence[int], load_factor: float
) -> tuple[Tensor, Tensor]:
    """Returns the slots, and where each table's begin."""
    require(
        0 < load_factor <= 1,
        f"pruning_hash_load_factor must be above 0 and at most 1, got {load_factor}",
    )
    capacities = [
        round_up(max(int(count / load_factor), int(each.ge(0).sum()), 1), _SLOTS_MULTIPLE)
        * (len(each) > 0)
        for each, count in zip(maps, rows, strict=True)
    ]
    (entries, offsets), bounds = as_array(maps), _bounds(capacities)
    slots = entries.new_full((sum(capacities), 2), -1)
    ids = torch.cat([torch.arange(len(each), device="cpu") for each in maps])
    torch.ops.serrate.pruned_hashmap_insert(ids, entries, offsets, slots, bounds)
    return slots, bounds


def rows_of(ids: Tensor, features: Tensor, maps: Tensor, bounds: Tensor) -> Tensor:
    """`features` has the position of each feature's first id, and `bounds` its map's two ends."""
    # The ops take adjoining maps, so an empty feature stands for each gap.
    offsets = features.repeat_interleave(2)[1:-1]
    ops = torch.ops.serrate
    look_up = ops.pruned_hashmap_lookup if maps.dim() == 2 else ops.pruned_array_lookup
    return look_up(ids, offsets, maps, bounds)
