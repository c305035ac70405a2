"""The index of a keyed table, with its counters. `csrc/embedding/keyed/` has their formats."""

import ctypes
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from serrate.embedding._modules.flag import host_words
from serrate.nn import _ops

#: Every bit of an empty slot is set, so that its row is this too.
_EMPTY = -1
_STAMP_BITS = 2**32 - 1
_NUM_ROWS, _NUM_CANDIDATES, _NUM_REFUSED, _INDEX_SIZE, _SEED = range(_NUM_COUNTERS := 5)


class Entries(NamedTuple):
    """The ids of an index. A *candidate* has been seen, but too rarely for a row."""

    #: These two are in the order of the rows.
    ids: Tensor
    last_steps: Tensor
    #: Each candidate has its id, its count and its last step. They are in the order of the ids.
    candidates: Tensor

    def as_slots(self) -> Tensor:
        ids, counts, last_steps = self.candidates.unbind(1)
        rows = torch.cat([torch.arange(len(self.ids), device=ids.device), _EMPTY - counts])
        stamps = torch.cat([self.last_steps, last_steps])
        return torch.stack([torch.cat([self.ids, ids]), stamps << 32 | rows & _STAMP_BITS], 1)


class _Report(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("not_rows", "not_candidates", "num_sent", "num_refused", "has_moved")
    )


def empty_slots(num_entries: int, device: torch.device) -> Tensor:
    return torch.full((2 * num_entries, 2), _EMPTY, dtype=torch.int64, device=device)


class KeyIndex:
    """It holds no parameter, since a table's gradient holds it through the bank."""

    _num_warned: int

    @torch.inference_mode(False)
    def __init__(self, name: str, room: int, seed: int) -> None:
        self.name, self.slots = name, empty_slots(room, torch.device("cpu"))
        self.counters = torch.zeros(_NUM_COUNTERS, dtype=torch.int64, device="cpu")
        self.counters[_INDEX_SIZE], self.counters[_SEED] = len(self.slots), seed
        self._start_reports()

    @property
    def room(self) -> int:
        """The rows and the candidates share room for this many ids."""
        return len(self.slots) // 2

    @property
    def seed(self) -> Tensor:
        return self.counters[_SEED]

    def num_rows(self) -> int:
        return int(self.counters[_NUM_ROWS])

    def num_candidates(self) -> int:
        return int(self.counters[_NUM_CANDIDATES])

    def num_refused(self) -> int:
        return int(self.counters[_NUM_REFUSED])

    def most_rows(self) -> int:
        """There will be no more when all queued lookups have run. This waits for nothing."""
        return int(self.num_sent - self._report.not_rows)

    def most_candidates(self) -> int:
        return int(self.num_sent - self._report.not_candidates)

    def num_queued(self) -> int:
        """Returns the number of ids in the lookups that have yet to run."""
        return int(self.num_sent - self._report.num_sent)

    def raise_first(self) -> None:
        report = self._report
        if report.has_moved:
            report.has_moved = 0
            raise RuntimeError(
                f"a CUDA graph from before reserve() has been replayed, so the table {self.name!r} "
                "read zeros and trained nothing. Capture the graph again"
            )
        if report.num_refused > 2 * self._num_warned:
            self._num_warned = report.num_refused
            warnings.warn(
                f"the table {self.name!r} has had no room for {report.num_refused} new ids, which "
                "read zeros and trained nothing. Call evict() or raise max_rows, or reserve() more "
                "rows for a CUDA graph",
                RuntimeWarning,
                stacklevel=2,
            )

    def entries(self, step: Tensor) -> Entries:
        used = self.slots[self.slots.view(torch.int32)[:, 2] != _EMPTY]
        ids, (rows, stamps) = used[:, 0], used.view(torch.int32)[:, 2:].long().unbind(1)
        last_steps = step - (step - stamps & _STAMP_BITS)
        has_row = rows >= 0
        by_row = has_row.nonzero()[:, 0][rows[has_row].argsort()]
        candidates = torch.stack([each[~has_row] for each in (ids, _EMPTY - rows, last_steps)], 1)
        return Entries(ids[by_row], last_steps[by_row], candidates[candidates[:, 0].argsort()])

    def refill(self, slots: Tensor, num_rows: int) -> None:
        """Replaces all entries in place, so that a CUDA graph stays valid. The GPU must be idle."""
        _ops.insert_keys(self.slots.fill_(_EMPTY), slots)
        self.counters[_NUM_ROWS].fill_(num_rows)
        self.counters[_NUM_CANDIDATES].fill_(len(slots) - num_rows)
        self.recount()

    def move_into(self, slots: Tensor) -> None:
        _ops.insert_keys(slots, self.slots)
        self.counters[_INDEX_SIZE].fill_(len(slots))
        # An exported program shares this tensor and the weight, which must stay in step.
        self.slots.data = slots

    @torch.inference_mode(False)
    def move_to(self, device: torch.device) -> None:
        self.slots.data, self.counters = self.slots.to(device), self.counters.to(device)
        self._start_reports()

    def recount(self) -> None:
        """Waits for the GPU, and makes the host's bounds exact."""
        num_rows, num_candidates, *_ = self.counters.tolist()
        self._report.not_rows = self.num_sent - num_rows
        self._report.not_candidates = self.num_sent - num_candidates
        self._report.num_sent = self.num_sent

    def _start_reports(self) -> None:
        self._on_host, self.report = host_words(self.slots.device, len(_Report._fields_))
        self._report = _Report.from_address(self._on_host.data_ptr())
        #: The host has queued this many ids for admission.
        self.num_sent = 0
        self._num_warned = self.num_refused()
        self.recount()

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name, "slots": self.slots, "counters": self.counters}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_reports()
