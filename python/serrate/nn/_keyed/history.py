"""Remembers what the stamps in an index cannot tell of a table's changes."""

import secrets
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from serrate.embedding._modules.storage import version_of
from serrate.nn._gradient import contents_of
from serrate.nn._keyed.clock import Clock


class History:
    """It is never saved, so the first changes after a load are the whole table."""

    def __init__(self, clock: Clock, weight: Tensor) -> None:
        self._clock, self._version = clock, version_of(weight)
        #: The clock's `num_ticks` at the oldest lookup in the gradient.
        self._oldest_lookup, self._is_update_due = 0, False
        #: Whether rows have changed that no lookup has stamped.
        self.is_rewritten = False
        #: The changes since any earlier step are the whole table.
        self._complete_from = 1
        self._evictions: deque[tuple[int, Tensor]] = deque()
        self._num_evicted = 0
        self.start_run()

    def start_run(self) -> None:
        """After a load, the same step numbers stand for other values."""
        self.run = secrets.randbits(63)
        #: A copy remembers the runs, one for each rank, whose changes it has last applied.
        self.source: list[int] | None = None

    def note_gradient(self, weight: Tensor, num_ticks: int) -> None:
        """A lookup from that time is about to add to the gradient."""
        contents = contents_of(weight.grad)
        is_first = contents is None or contents.kept is None
        self._oldest_lookup = num_ticks if is_first else min(self._oldest_lookup, num_ticks)
        self._is_update_due = True

    def has_unused_gradient(self, weight: Tensor) -> bool:
        return self._is_update_due and _is_kept_eagerly(weight.grad)

    def drop_gradient(self, weight: Tensor) -> None:
        """A CUDA graph's gradient stays, since each replay makes it anew."""
        if (contents := contents_of(weight.grad)) and _is_kept_eagerly(weight.grad):
            contents.kept = None
        self._is_update_due = False

    def note_update(self, weight: Tensor, gradient: Tensor) -> None:
        """Its rows have stamps, unless it is dense or older than the last copy of the table."""
        is_late = self._clock.last_copied > self._oldest_lookup and _is_kept_eagerly(gradient)
        self.is_rewritten |= is_late or contents_of(gradient) is None
        self._version, self._is_update_due = version_of(weight), False

    def note_other_writes(self, weight: Tensor) -> None:
        if (version := version_of(weight)) != self._version:
            self._version, self.is_rewritten = version, True

    @contextmanager
    def own_writes(self, weight: Tensor) -> Iterator[None]:
        self.note_other_writes(weight)
        yield
        self._version = version_of(weight)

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


def _is_kept_eagerly(gradient: Tensor | None) -> bool:
    contents = contents_of(gradient)
    return bool(contents and contents.kept and not contents.kept.is_captured)
