"""Turns the raw ids of a lookup into rows, and first makes room for those that may be new."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from serrate._core.torch_internals import saved_tensor_hooks
from serrate.embedding._modules.tracing import is_repeated_pass
from serrate.nn import _ops
from serrate.nn._kept import is_captured_on
from serrate.nn._keyed.table import KeyedWeight

#: The host does not know how many ids are new, so tables grow as if all were. It waits to learn
#: more only if its guess would cost more memory than this.
_ALLOWANCE_BYTES = 2**30
#: The GPU always keeps this many lookups queued, so it never idles while the host waits.
_MIN_QUEUED = 2


class Admission(NamedTuple):
    """What one call may change."""

    stamps: bool
    #: Each table has the most ids that it may admit.
    counts: Sequence[int]


class KeyedFeatures:
    """The features of a lookup, of which some read keyed tables."""

    def __init__(self, table_of: Sequence[int], keyed: Mapping[int, KeyedWeight]) -> None:
        numbers = {table: n for n, table in enumerate(dict.fromkeys(filter(keyed.get, table_of)))}
        self.tables = [keyed[table] for table in numbers]
        self.clock = self.tables[0].clock
        self._numbers = [numbers.get(table) for table in table_of]
        rules = [
            _rule(numbers[table], keyed[table].table.padding_id)
            if table in keyed
            else _rule(-1, -1)
            for table in table_of
        ]
        self.rules = torch.tensor(rules, dtype=torch.int64, device=self.tables[0].weight.device)

    def prepare(
        self, counts: Sequence[int] | None, ids: Tensor, offsets: Tensor | None, is_recorded: bool
    ) -> Admission:
        """`counts` has each feature's number of ids. Without them, these ids are all features'."""
        admits = [is_recorded and each.training and _trains(each) for each in self.tables]
        if is_recorded and _is_recomputed():
            admits = [False] * len(admits)
        if is_captured_on(ids.device):
            self._check_capture(admits)

        def by_table(counts: Sequence[int] | None) -> list[int]:
            sums = [0 if counts else ids.numel()] * len(self.tables)
            for number, count in zip(self._numbers, counts or (), strict=False):
                if number is not None:
                    sums[number] += count
            return [total * is_on for total, is_on in zip(sums, admits, strict=True)]

        sums = by_table(counts)
        if short := self._short_of_room(sums):
            if counts is None and offsets is not None and _bytes_of(short) > _ALLOWANCE_BYTES:
                starts = offsets[:: (len(offsets) - 1) // len(self._numbers)]
                sums = by_table(starts.clamp(0, ids.numel()).diff().clamp(min=0).tolist())
            self._make_room(sums)
        return Admission(is_recorded, sums)

    def rows_of(
        self, ids: Tensor, offsets: Tensor, are_unsound: Tensor | None, admission: Admission
    ) -> Tensor:
        min_counts = [
            each.table.min_count if count else 0
            for each, count in zip(self.tables, admission.counts, strict=True)
        ]
        arguments = arguments_of(self.tables, admission.counts, min_counts)
        self.clock.is_due |= admission.stamps
        step = self.clock.step if admission.stamps else None
        return _ops.keyed_rows(arguments, ids, offsets, self.rules, are_unsound, step)

    def _check_capture(self, admits: Sequence[bool]) -> None:
        for table, is_admitting in zip(self.tables, admits, strict=True):
            can_grow = table.capacity < table.limit or table.table.min_count > 1
            if is_admitting and can_grow and not table.is_reserved:
                raise RuntimeError(
                    "a keyed table cannot grow in a CUDA graph. Before the capture, call "
                    f"reserve({table.index.name!r}, rows) with all the rows that it will need"
                )
        for table in self.tables:
            table.is_captured = True

    def _short_of_room(self, counts: Sequence[int]) -> list[tuple[KeyedWeight, int]]:
        return [
            (table, count)
            for table, count in zip(self.tables, counts, strict=True)
            if count and not table.is_captured and _lacks_room(table, count)
        ]

    def _make_room(self, counts: Sequence[int]) -> None:
        while short := self._short_of_room(counts):
            queued = [(table, table.index.num_queued()) for table, _ in short]
            is_far_ahead = any(table.index.num_queued() > _MIN_QUEUED * n for table, n in short)
            if not is_far_ahead or _bytes_of(queued) <= _ALLOWANCE_BYTES or _is_idle(short[0][0]):
                break
            time.sleep(0)
        for table, count in short:
            table.make_room(*_needs(table, count))


def arguments_of(
    tables: Sequence[KeyedWeight], counts: Sequence[int], min_counts: Sequence[int]
) -> _ops.KeyedTables:
    """Also notes that each table is sent that many ids."""
    indexes = [table.index for table in tables]
    for index, count in zip(indexes, counts, strict=True):
        index.num_sent += count
    return _ops.KeyedTables(
        [index.slots for index in indexes],
        [index.counters for index in indexes],
        [index.report for index in indexes],
        [table._parameters["weight"] for table in tables],  # type: ignore[misc]
        [table.limit for table in tables],
        min_counts,
        [index.num_sent for index in indexes],
        [table.table.init_range for table in tables],
    )


def _rule(table: int, padding: int | None) -> list[int]:
    """Returns an `IdRule` of `csrc/embedding/batch/id_rules.cuh`."""
    return [table, padding is not None, padding or 0]


def _trains(table: KeyedWeight) -> bool:
    if (trains := table._parameters["weight"].requires_grad) and table.is_replicated:  # type: ignore[union-attr]
        refuse_replication("DistributedDataParallel", table)
    return trains


def refuse_replication(wrapper: str, table: KeyedWeight) -> None:
    raise RuntimeError(
        f"{wrapper} cannot follow the keyed table {table.index.name!r}, whose copies would give an "
        "id different rows. For several ranks, use serrate.nn.sharding"
    )


def _is_recomputed() -> bool:
    """Whether checkpointing repeats a call that has counted its ids. The reentrant kind has not."""
    return is_repeated_pass() and saved_tensor_hooks() is not None


def _needs(table: KeyedWeight, count: int) -> tuple[int, int]:
    """Returns the most rows and candidates that the table has after so many more ids."""
    index = table._index
    candidates = index.most_candidates() + count if table.table.min_count > 1 else 0
    return min(index.most_rows() + count, table.limit), candidates


def _lacks_room(table: KeyedWeight, count: int) -> bool:
    rows, candidates = _needs(table, count)
    return rows > table.capacity or candidates > table.candidate_room


def _bytes_of(rows: Sequence[tuple[KeyedWeight, int]]) -> int:
    return sum(count * table.table.dim * table.weight.itemsize for table, count in rows)


def _is_idle(table: KeyedWeight) -> bool:
    device = table.weight.device
    return device.type != "cuda" or torch.cuda.current_stream(device).query()
