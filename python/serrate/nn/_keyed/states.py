"""Keeps the optimizers' states of a keyed table in step with its rows.

A row that is not in use has every state's initial value, so a lookup need not know the optimizer.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from serrate.nn._registry import optimizers

#: An optimizer may be loaded before its table. Its state then keeps `Saved` under this name.
UNPLACED = "unplaced"


class Saved(NamedTuple):
    """Some states, with the id of each of their rows."""

    ids: Tensor
    states: dict[str, Tensor]


class RowState(NamedTuple):
    """An entry of an optimizer's state that has values for each row."""

    owner: dict[str, Any]
    name: str
    initial: float

    @property
    def tensor(self) -> Tensor:
        return self.owner[self.name]


class Optimizer(Protocol):
    def row_states(self, weight: Tensor) -> list[RowState] | None:
        """Returns None if the weight is not one of its tables."""


def states_of(weight: Tensor) -> list[RowState]:
    return [state for each in optimizers() for state in each.row_states(weight) or ()]


def has_an_optimizer(weight: Tensor) -> bool:
    return any(each.row_states(weight) is not None for each in optimizers())


def extended(rows: Tensor, capacity: int, initial: float) -> Tensor:
    result = rows.new_empty(capacity, *rows.shape[1:])
    result[: len(rows)], _ = rows, result[len(rows) :].fill_(initial)
    return result


def placed(values: Tensor, rows: Tensor, capacity: int, initial: float) -> Tensor:
    """Puts each value into its row, and leaves out those whose row is -1."""
    state = torch.full(
        (capacity + 1, *values.shape[1:]), initial, dtype=torch.float32, device=rows.device
    )
    state[rows] = values.to(state)
    return state[:-1]
