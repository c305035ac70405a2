"""What an optimizer does for keyed tables, whose rows come, move and go."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from serrate.nn._kept import is_captured_on
from serrate.nn._keyed.checkpoints import copy_to_save
from serrate.nn._keyed.saving import check_rows
from serrate.nn._keyed.states import UNPLACED, Saved, placed
from serrate.nn._keyed.table import KeyedWeight
from serrate.nn._registry import keyed_tables
from serrate.optim._state import Slot


def saved_state(table: KeyedWeight, state: dict[str, Any]) -> dict[str, Any]:
    """It has the rows in use and their ids, so it fits the table whatever its rows are by then."""
    with table.clock:
        ids = table.ids()
        rows = {
            name: copy_to_save(each[: len(ids)])
            for name, each in state.items()
            if name not in ("step", UNPLACED)
        }
    rows = {"ids": ids, **rows} if rows else {}
    return {"step": state["step"]} | {name: table.ranks.saved(each) for name, each in rows.items()}


def loaded_state(
    table: KeyedWeight, slots: Sequence[Slot], saved: dict[str, Any]
) -> dict[str, Any]:
    """Gives each id its state. That of any other id waits, in case the table is loaded next."""
    weight, names = table.weight, [slot.name for slot in slots if slot.name in saved]
    if not names:
        return {}
    if "ids" not in saved:
        raise ValueError("the state of a keyed table must have 'ids', but this is a plain table's")
    shapes = {slot.name: [*slot.shape_for(weight, is_table=True)[1:]] for slot in slots}
    check_rows(saved["ids"], {name: (saved[name], shapes[name]) for name in names})
    columns = (saved[name] for name in ("ids", *names))
    ids, *values = table.ranks.received(*columns, device=table.index.slots.device)
    own, rows = Saved(ids, dict(zip(names, values, strict=True))), table.find(ids)
    state: dict[str, Any] = {
        slot.name: placed(own.states[slot.name], rows, table.capacity, slot.initial)
        for slot in slots
        if slot.name in names
    }
    return state | ({UNPLACED: own} if (rows < 0).any() else {})


@contextmanager
def updating(trained: Iterable[tuple[Tensor, Tensor, dict[str, Any]]]) -> Iterator[None]:
    """Takes the tables of a step, with their gradients and their states."""
    known, tables = keyed_tables(), []
    for weight, gradient, state in trained if known else ():
        if table := known.get(id(weight)):
            table.history.note_other_writes(weight)
            state.pop(UNPLACED, None)
            tables.append((table, weight, gradient))
    yield
    for table, weight, gradient in tables:
        table.history.note_update(weight, gradient)
        # The lookups of a replayed graph tell the host nothing.
        table.clock.is_due |= table.is_captured and not is_captured_on(weight.device)
    for clock in {table.clock for table, *_ in tables if table.clock.is_due}:
        clock.tick()
