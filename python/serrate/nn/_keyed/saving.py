"""The `state_dict` of a keyed table, which has only the rows in use."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from serrate.nn._keyed.checkpoints import copy_to_save
from serrate.nn._keyed.index import Entries
from serrate.nn._keyed.states import UNPLACED, RowState, Saved, placed, states_of

if TYPE_CHECKING:
    from serrate.nn._keyed.table import KeyedWeight

#: A load needs only the first two.
NAMES = "ids", "weight", "last_steps", "candidates", "seed", "step"


def state_of(table: "KeyedWeight") -> dict[str, Tensor]:
    table.index.raise_first()
    table.clock.last_copied = table.clock.num_ticks
    ids, last_steps, candidates = table.entries()
    rows = {"ids": ids, "weight": copy_to_save(table.weight[: len(ids)]), "last_steps": last_steps}
    if table.table.min_count > 1:
        rows["candidates"] = candidates
    state = {name: table.ranks.saved(each) for name, each in rows.items()}
    return state | {"seed": table.seed.clone(), "step": table.step.clone()}


@torch.no_grad()
def load(table: "KeyedWeight", given: Mapping[str, Any], is_assigned: bool) -> None:
    """An id that stays keeps its optimizer state. A ValueError begins with an entry's name."""
    check_rows(given["ids"], {"weight": (given["weight"], [table.table.dim])})
    if table.weight.is_meta or is_assigned:
        _adopt_kind_of(given["weight"], table)
    entries, rows, step = _own_part(table, given)
    count, max_rows = len(entries.ids), table.table.max_rows
    if (limit := table.ranks.limit_for(max_rows, count) if max_rows else table.limit) is None:
        raise ValueError(f"ids must be at most max_rows, {max_rows}, got {given['ids'].shape[0]}")

    old_ids, slots = table.ids(), entries.as_slots()
    if len(slots[:, 0].unique()) < len(slots):
        raise ValueError("ids must be distinct")
    table.make_room(count, len(entries.candidates))
    states = states_of(table.weight)
    aligned = [_aligned(state, old_ids, entries.ids, table.capacity) for state in states]
    rows = rows.to(table.weight)

    table.weight[:count], table.weight[count:], table.limit = rows, 0, limit
    for state, values in zip(states, aligned, strict=True):
        state.tensor.copy_(values)
    table.index.refill(slots, count)
    table.index.seed.copy_(given.get("seed", table.seed))
    table.clock.step.copy_(step)
    table.history.is_rewritten = True
    table.history.start_run()
    table.note_move()


def check_rows(ids: Any, others: Mapping[str, tuple[Any, list[int]]]) -> None:
    """Each of the others comes with the shape of its rows."""
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32) or ids.dim() != 1:
        found = f"{ids.dtype} of {[*ids.shape]}" if isinstance(ids, Tensor) else type(ids).__name__
        raise ValueError(f"ids must be a 1-D tensor of int64 or int32, got {found}")
    for name, (tensor, row_shape) in others.items():
        if [*tensor.shape] != (shape := [ids.shape[0], *row_shape]):
            raise ValueError(f"{name} must have the shape {shape}, got {[*tensor.shape]}")


def _adopt_kind_of(rows: Tensor, table: "KeyedWeight") -> None:
    weight = table.weight
    if (weight.device, weight.dtype) != (rows.device, rows.dtype):
        zeros = torch.zeros(weight.shape, dtype=rows.dtype, device=rows.device)
        table.weight = nn.Parameter(
            zeros if weight.is_meta else weight.to(zeros), weight.requires_grad
        )
        table.note_outline()


def _own_part(table: "KeyedWeight", given: Mapping[str, Any]) -> tuple[Entries, Tensor, Tensor]:
    """Returns the entries and the rows of this rank, and the step."""
    device, ranks = table.index.slots.device, table.ranks
    step = given.get("step", table.step).to(device, torch.int64, copy=True)
    if "last_steps" in given:
        check_rows(given["ids"], {"last_steps": (given["last_steps"], [])})
    columns = (given[name] for name in NAMES[:3] if name in given)
    ids, rows, *stamps = ranks.received(*columns, device=device)
    last_steps = stamps[0].to(ids) if stamps else step.expand(len(ids))

    candidates = ids.new_empty(0, 3)
    if "candidates" in given and table.table.min_count > 1:
        if given["candidates"].shape[1:] != (3,):
            raise ValueError(f"candidates must have 3 columns, got {[*given['candidates'].shape]}")
        candidates = ranks.received(given["candidates"], device=device)[0].clone()
        candidates[:, 1].clamp_(1, table.table.min_count)
    return Entries(ids, last_steps, candidates), rows, step


def _aligned(state: RowState, old_ids: Tensor, ids: Tensor, capacity: int) -> Tensor:
    saved = state.owner.get(UNPLACED)
    if saved is None or state.name not in saved.states:
        saved = Saved(old_ids, {state.name: state.tensor[: len(old_ids)]})
    if state.tensor.is_meta:
        return state.tensor
    return placed(saved.states[state.name], _positions(saved.ids, ids), capacity, state.initial)


def _positions(wanted: Tensor, ids: Tensor) -> Tensor:
    """Returns the position of each wanted id among these, or -1."""
    if len(ids) == 0:
        return torch.full_like(wanted, -1, device=ids.device)
    wanted, (in_order, positions) = wanted.to(ids), ids.sort()
    nearest = torch.searchsorted(in_order, wanted).clamp_(max=len(ids) - 1)
    return positions[nearest].where(in_order[nearest] == wanted, -1)
