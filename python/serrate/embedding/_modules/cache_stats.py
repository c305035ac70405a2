"""Counts a cache's hits and misses, as FBGEMM's modules do on request."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from serrate.embedding._modules.ops import Batch
from serrate.embedding.enums import UVMCacheStatsIndex


@dataclass(frozen=True)
class Statistics:
    """Each is a buffer of the module, or None if it is not wanted."""

    latest: Tensor | None
    totals: Tensor | None
    #: The batches that had a miss, and their distinct misses. Any further two count the distinct
    #: rows and the ids.
    misses: Tensor | None
    misses_by_feature: Tensor | None

    @contextmanager
    def of_batch(
        self,
        rows: Tensor,
        num_rows: int,
        batch: Batch,
        look_up: Callable[[Tensor, Tensor | None], Tensor],
    ) -> Iterator[Tensor]:
        """Surrounds the op that takes in `rows`, and gives that its `uvm_cache_stats`."""
        if self.misses_by_feature is not None:
            is_miss = (look_up(rows, None) < 0) & (rows != num_rows)
            _count_by_feature(self.misses_by_feature, rows, is_miss, num_rows, batch)
        if self.latest is None:
            latest = rows.new_zeros(len(UVMCacheStatsIndex), dtype=torch.int32)
        else:
            latest = self.latest.zero_()
        yield latest
        if self.totals is not None:
            look_up(rows, latest)
            self.totals.add_(latest)
        if self.misses is not None:
            num_misses = latest[UVMCacheStatsIndex.num_unique_misses]
            asked = (
                latest[UVMCacheStatsIndex.num_unique_indices],
                latest[UVMCacheStatsIndex.num_requested_indices],
            )
            counts = [num_misses.sign(), num_misses, *asked]
            self.misses.add_(torch.stack(counts[: len(self.misses)]))


def _count_by_feature(
    counts: Tensor, rows: Tensor, is_miss: Tensor, num_rows: int, batch: Batch
) -> None:
    """A row that two features miss counts for both."""
    offsets = batch.offsets if batch.first_bags is None else batch.offsets[batch.first_bags]
    stride = (len(offsets) - 1) // len(counts)
    if stride == 0:
        return
    positions = torch.arange(len(rows), device=rows.device)
    features = torch.searchsorted(offsets[stride:-1:stride].contiguous(), positions, right=True)
    pairs = torch.where(is_miss, features * num_rows + rows, -1).sort().values
    is_new = pairs.diff(prepend=pairs.new_full((1,), -1)) != 0
    counts.index_add_(0, pairs.clamp(min=0) // num_rows, is_new.long())
