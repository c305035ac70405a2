"""Remembers what the stamps in an index cannot tell of a table's changes."""

from collections import deque

import torch
from torch import Tensor


class History:
    """It is never saved, so the first changes after a load are the whole table."""

    def __init__(self) -> None:
        #: Whether rows have changed that no lookup has stamped.
        self.is_rewritten = False
        #: The changes since any earlier step are the whole table.
        self._complete_from = 1
        self._evictions: deque[tuple[int, Tensor]] = deque()
        self._num_evicted = 0

    def add_eviction(self, step: int, ids: Tensor, most_ids: int) -> None:
        """The oldest evictions are forgotten once there are more ids than that."""
        self._evictions.append((step, ids))
        self._num_evicted += len(ids)
        while self._num_evicted > most_ids:
            oldest, forgotten = self._evictions.popleft()
            self._num_evicted -= len(forgotten)
            self._complete_from = max(self._complete_from, oldest + 1)

    def evicted_since(self, since: int, now: int) -> Tensor | None:
        """Returns None if only the whole table can bring a copy from that step up to date."""
        if self.is_rewritten:
            self._complete_from, self.is_rewritten = now + 1, False
        if since < self._complete_from:
            return None
        nothing = torch.empty(0, dtype=torch.int64, device="cpu")
        return torch.cat([nothing, *(ids for step, ids in self._evictions if step >= since)])
