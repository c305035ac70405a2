"""The methods of `EmbeddingTables` that manage its keyed tables."""

import operator
from collections.abc import Mapping

import torch
from torch import Tensor

from serrate.nn._base import TableModule
from serrate.nn._kept import is_captured_on
from serrate.nn._keyed import changes as keyed_changes
from serrate.nn._keyed.table import KeyedWeight

#: Unless it is told otherwise, `reserve` makes room for this many candidates for each row.
_CANDIDATES_PER_ROW = 4


class KeyedMethods(TableModule):
    """All of these wait for the GPU. A *step* is an optimizer's `step()`, and the first is 0."""

    _names: list[str]

    def ids(self, table: str) -> Tensor:
        """Returns the ids that have rows in a keyed table, in the order of its weight's rows."""
        return self._keyed(table).ids()

    def num_steps(self) -> int:
        """Returns how many steps have trained the keyed tables."""
        return int(self._any_keyed().step)

    def reserve(self, table: str, rows: int, candidates: int | None = None) -> None:
        """Makes room for this many rows in all, so that the table need not grow later.

        A table cannot grow in a CUDA graph, so call this before the capture. If it makes the table
        grow after one, capture the graph again.

        Args:
            candidates: With a `min_count`, this many ids can wait for a row. The default is four
                for each row.
        """
        keyed = self._keyed(table)
        rows = _not_negative("rows", rows)
        if keyed.table.max_rows is not None and rows > keyed.table.max_rows:
            raise ValueError(f"rows must be at most max_rows, {keyed.table.max_rows}, got {rows}")
        if keyed.table.min_count == 1 and candidates:
            raise ValueError(f"the table {table!r} has no min_count, and so no candidates")
        if candidates is None:
            candidates = _CANDIDATES_PER_ROW * rows * (keyed.table.min_count > 1)
        with keyed.clock:
            keyed.reserve(
                *map(keyed.ranks.share_of, (rows, _not_negative("candidates", candidates)))
            )
            self._engine.plan_for(self._weights())

    def evict(self, table: str, *, unused_for: int | None = None, keep: int | None = None) -> int:
        """Frees rows with their optimizer state, and returns their number. Call it between steps.

        An id that comes back starts afresh. The counts of ids that wait for a row are dropped by
        the same rules. A CUDA graph stays valid.

        Args:
            unused_for: Frees the rows that none of the last so many steps has used.
            keep: Frees all but this many rows, of which it keeps the most recently used.
        """
        keyed = self._keyed(table)
        if unused_for is None and keep is None:
            raise TypeError("evict() needs unused_for or keep")
        unused_for = None if unused_for is None else _not_negative("unused_for", unused_for)
        keep = None if keep is None else keyed.ranks.share_of(_not_negative("keep", keep))
        return keyed.evict(unused_for=unused_for, keep=keep)

    def changes(self, since: int = 0) -> dict[str, Tensor]:
        """Returns what `apply_changes` needs to update a copy that is at the step `since`.

        The result has `since` and `step`, and for each keyed table `<table>.ids`, `<table>.weight`
        and `<table>.evicted`. A table without that last entry is there whole, as each plain one is.
        `<table>.run` and `<table>.checksum` tell a copy whether the changes are meant for it.
        """
        with self._any_keyed().clock:
            step = self.num_steps()
            if _not_negative("since", since) > step:
                raise ValueError(
                    f"since must be at most the present step, {step}, got {since}. A copy that is "
                    "ahead needs since=0"
                )
            changes = {
                "since": torch.tensor(since, device="cpu"),
                "step": torch.tensor(step, device="cpu"),
            }
            for name, weight in zip(self._names, self._weights(), strict=True):
                holder = self._modules[name]
                if isinstance(holder, KeyedWeight):
                    entries = self._changes_of(holder, since)
                else:
                    entries = {"weight": weight.detach().clone()}
                changes |= {f"{name}.{key}": tensor for key, tensor in entries.items()}
            return changes

    def _changes_of(self, table: KeyedWeight, since: int) -> dict[str, Tensor]:
        return keyed_changes.changes_of(table, since)

    @torch.no_grad()
    def apply_changes(self, changes: Mapping[str, Tensor]) -> None:
        """Brings this copy up to date. Lookups in other threads see all the changes or none.

        It raises, and changes nothing, if it has missed earlier changes, has had later ones, or
        comes from another run.
        """
        clock = self._any_keyed().clock
        with clock:
            tables = self._checked(changes)
            step = int(changes["step"])
            for name, entries in tables.items():
                holder = self._modules[name]
                if isinstance(holder, KeyedWeight):
                    keyed_changes.apply(holder, entries, max(step - 1, 0))
                else:
                    self.get_parameter(f"{name}.weight").copy_(entries["weight"])
            clock.step.fill_(step)

    def _checked(self, changes: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
        """Returns each table's changes, once it has room for them."""
        keyed = {self._names[number]: table for number, table in self._engine.keyed.items()}
        needed = {"since", "step", *(f"{name}.weight" for name in self._names)}
        needed |= {f"{name}.{key}" for name in keyed for key in ("ids", "run", "checksum")}
        evictions = changes.keys() & {f"{name}.evicted" for name in keyed}
        if changes.keys() - evictions != needed:
            raise ValueError(
                f"changes must have the entries {sorted(needed)}, got {sorted(changes)}"
            )
        since, step, own = int(changes["since"]), int(changes["step"]), self.num_steps()
        tables: dict[str, dict[str, Tensor]] = {name: {} for name in self._names}
        for name, _, key in (each.partition(".") for each in changes if "." in each):
            tables[name][key] = changes[f"{name}.{key}"]
        is_of_its_run = any(keyed_changes.is_of_its_run(keyed[it], tables[it]) for it in keyed)
        if (evictions and not since <= own <= step) or (is_of_its_run and step < own):
            raise ValueError(
                f"the changes lead from step {since} to {step}, but this copy is at step {own}. "
                f"Ask for changes(since={own})"
            )
        for (name, entries), weight in zip(tables.items(), self._weights(), strict=True):
            try:
                if name in keyed:
                    keyed_changes.prepare(keyed[name], entries)
                elif (shape := entries["weight"].shape) != weight.shape:
                    raise ValueError(
                        f"weight must have the shape {[*weight.shape]}, got {[*shape]}"
                    )
            except ValueError as error:
                raise ValueError(f"{name}.{error}") from None
        return tables

    def _keyed(self, name: str) -> KeyedWeight:
        table = self._modules.get(name)
        if not isinstance(table, KeyedWeight):
            names = [self._names[number] for number in self._engine.keyed]
            raise KeyError(f"{name!r} is not one of the keyed tables, which are {names}")
        if is_captured_on(table.weight.device):
            raise RuntimeError("a CUDA graph cannot manage a keyed table. Do that between replays")
        return table

    def _any_keyed(self) -> KeyedWeight:
        for number in self._engine.keyed:
            return self._keyed(self._names[number])
        raise RuntimeError("only a module with a keyed table counts steps. Copy its state_dict")


def _not_negative(name: str, value: int) -> int:
    if operator.index(value) < 0:
        raise ValueError(f"{name} must be at least 0, got {value}")
    return operator.index(value)
