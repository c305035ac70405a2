"""Takes the changes of one keyed table, and brings a copy of it up to date with them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from serrate.nn import _ops
from serrate.nn._keyed.checkpoints import copy_to_save
from serrate.nn._keyed.rows import arguments_of
from serrate.nn._keyed.saving import check_rows
from serrate.nn._keyed.table import KeyedWeight


def changes_of(table: KeyedWeight, since: int) -> dict[str, Tensor]:
    """Without the entry `evicted`, they are the whole table."""
    table.index.raise_first()
    table.history.note_other_writes(table.weight)
    table.clock.last_copied = table.clock.num_ticks
    ids, last_steps, _ = table.entries()
    origin = {"run": ids.new_tensor([table.history.run]), "checksum": _checksum(ids)[None]}
    if (evicted := table.history.evicted_since(since, int(table.step))) is None:
        return {"ids": ids, "weight": copy_to_save(table.weight[: len(ids)]), **origin}
    (rows,) = (last_steps >= since).nonzero(as_tuple=True)
    changed = {"ids": ids[rows], "weight": table.weight.detach()[rows]}
    return {**changed, "evicted": evicted.to(ids), **origin}


def is_of_its_run(table: KeyedWeight, changes: Mapping[str, Tensor]) -> bool:
    return changes["run"].tolist() == table.history.source


def prepare(table: KeyedWeight, changes: Mapping[str, Tensor]) -> None:
    """Checks the changes and makes room for them. The table keeps its values."""
    check_rows(changes["ids"], {"weight": (changes["weight"], [table.table.dim])})
    ids = changes["ids"].to(table.weight.device, torch.int64)
    if "evicted" in changes:
        if table.history.source and not is_of_its_run(table, changes):
            raise ValueError(
                "run differs from this copy's: the trainer has started anew or loaded a "
                "checkpoint. Ask for changes(since=0)"
            )
        own = table.ids()
        ids = torch.cat([own[~torch.isin(own, _gone(changes, ids))], ids[table.find(ids) < 0]])
        if int(_checksum(ids)) != int(changes["checksum"].sum()):
            raise ValueError(
                "ids would differ from the trainer's. This copy comes from another run, or has "
                "admitted or evicted ids itself. Call eval(), and ask for changes(since=0)"
            )
    count = len(ids)
    if count > table.limit:
        raise ValueError(f"ids must be at most max_rows, {table.limit}, got {count}")
    table.make_room(count, 0)


@torch.no_grad()
def apply(table: KeyedWeight, changes: Mapping[str, Tensor], last_step: int) -> None:
    """The rows get the stamp of that step."""
    ids, index = changes["ids"].to(table.weight.device, torch.int64), table.index
    if "evicted" not in changes or len(changes["evicted"]) > 0 or index.num_candidates() > 0:
        entries = table.entries()
        is_kept = (
            ~torch.isin(entries.ids, _gone(changes, ids))
            if "evicted" in changes
            else torch.isin(entries.ids, ids)
        )
        table.keep(entries._replace(candidates=entries.candidates[:0]), is_kept)
    arguments = arguments_of([table], [len(ids)], [1])
    offsets, rules, step = map(ids.new_tensor, ([0, len(ids)], [[0, 0, 0]], [last_step]))
    rows = _ops.keyed_rows(arguments, ids, offsets, rules, None, step)
    table.weight[rows] = changes["weight"].to(table.weight)
    table.history.source = changes["run"].tolist()


def _checksum(ids: Tensor) -> Tensor:
    """It is a sum that wraps around, so neither the ids' order nor their ranks matter."""
    spread = (ids + 1) * 0x61C8864680B583EB
    return (spread ^ spread >> 29).sum()


def _gone(changes: Mapping[str, Tensor], ids: Tensor) -> Tensor:
    """Returns the evicted ids that have not come back."""
    evicted = changes["evicted"].to(ids)
    return evicted[~torch.isin(evicted, ids)]
