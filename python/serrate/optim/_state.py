"""Makes an optimizer's state, and brings a loaded one to where its parameter is."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from serrate.nn._memory import host_zeros, is_mapped


class Slot(NamedTuple):
    """Describes one of the tensors that an optimizer keeps for each parameter."""

    name: str
    #: Whether a table has one value for each row.
    is_rowwise: bool = False
    initial: float = 0.0

    def shape_for(self, parameter: Tensor, is_table: bool) -> torch.Size:
        return parameter.shape[:1] if is_table and self.is_rowwise else parameter.shape

    def check(self, state: Tensor | None, shape: torch.Size) -> None:
        if state is not None and state.shape != shape:
            raise ValueError(
                f"the state {self.name!r} must have the shape {[*shape]}, got {[*state.shape]}"
            )


def table_state(weight: Tensor, slot: Slot, old: Tensor | None) -> Tensor:
    """It is float32, and is on the host if it is as large as a table that is."""
    slot.check(old, shape := slot.shape_for(weight, is_table=True))
    if is_mapped(weight) and not slot.is_rowwise:
        state = host_zeros(shape, torch.float32, weight.device)
    else:
        state = torch.empty(shape, dtype=torch.float32, device=weight.device)
    return state.fill_(slot.initial) if old is None or old.is_meta else state.copy_(old)


def dense_state(parameter: Tensor, slot: Slot, old: Tensor | None) -> Tensor:
    slot.check(old, parameter.shape)
    if old is None or old.is_meta:
        value = complex(slot.initial, slot.initial) if parameter.is_complex() else slot.initial
        return torch.full_like(parameter, value, requires_grad=False)
    return old.to(parameter.device, parameter.dtype)


def step_count(state: Mapping[str, Any]) -> int:
    step = state.get("step", 0)
    return 0 if isinstance(step, Tensor) and step.is_meta else int(step)
