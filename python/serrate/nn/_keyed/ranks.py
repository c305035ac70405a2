"""Says which rank has an id, and moves saved rows to the ranks that have their ids."""

from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from serrate._core.torch_internals import is_sharded_tensor, sharded_by_rows
from serrate.nn._keyed import saving
from serrate.nn._keyed.checkpoints import Ranks, resizable
from serrate.nn._keyed.table import KeyedWeight

#: This is 2^64 over the golden ratio, as an int64. Its multiples spread any pattern of ids evenly.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


class ManyRanks(Ranks):
    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)

    def owners_of(self, ids: Tensor) -> Tensor:
        return ((ids * _GOLDEN >> 33) & 2**31 - 1) * self.size >> 31

    def divide(self, table: KeyedWeight, device: torch.device) -> None:
        """Takes a table that is whole, and leaves it this rank's ids and the first rank's seed."""
        state = saving.state_of(table.to_empty(device=device) if table.weight.is_meta else table)
        state["seed"] = state["seed"].to(device)
        dist.broadcast(state["seed"], group=self.group, group_src=0)
        table.reset_parameters()
        table.to(device).ranks = self
        saving.load(table, state, is_assigned=False)

    def saved(self, rows: Tensor) -> Tensor:
        counts = [0] * self.size
        dist.all_gather_object(counts, len(rows), self.group)
        return resizable(self._joined(rows, counts), self._resized)

    def _resized(self, like: Any, count: int) -> Tensor:
        """Each rank reads an equal part of a checkpoint, whichever ids that has."""
        counts, own = [self._share(count, rank) for rank in range(self.size)], like.local_tensor()
        return self._joined(own.new_empty(counts[self.rank], *own.shape[1:]), counts)

    def _joined(self, own: Tensor, counts: list[int]) -> Tensor:
        return sharded_by_rows(own, [0, *accumulate(counts)], self.group)

    def received(self, *columns: Any, device: torch.device) -> list[Tensor]:
        if not is_sharded_tensor(columns[0]):
            is_own = self._owners_of_rows(columns[0].to(device)) == self.rank
            return super().received(*(it[is_own.to(it.device)] for it in columns), device=device)
        own = [column.local_tensor().to(device) for column in columns]
        owners, order = self._owners_of_rows(own[0]).sort(stable=True)
        sent = owners.bincount(minlength=self.size)
        dist.all_to_all_single(due := torch.empty_like(sent), sent, group=self.group)
        results = [each.new_empty(int(due.sum()), *each.shape[1:]) for each in own]
        for result, each in zip(results, own, strict=True):
            dist.all_to_all_single(result, each[order], due.tolist(), sent.tolist(), self.group)
        return results

    def _owners_of_rows(self, rows: Tensor) -> Tensor:
        return self.owners_of((rows if rows.dim() == 1 else rows[:, 0]).long())

    def share_of(self, count: int) -> int:
        return self._share(count, self.rank)

    def _share(self, count: int, rank: int) -> int:
        return count // self.size + (rank < count % self.size)

    def limit_for(self, max_rows: int, num_rows: int) -> int | None:
        """After a load from other ranks, some may have more than an equal share."""
        counts = [0] * self.size
        dist.all_gather_object(counts, num_rows, self.group)
        if all(count <= self._share(max_rows, rank) for rank, count in enumerate(counts)):
            return self.share_of(max_rows)
        return num_rows + self.share_of(left) if (left := max_rows - sum(counts)) >= 0 else None
