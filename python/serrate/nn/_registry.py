"""Knows the modules, the keyed tables and the optimizers that are alive.

A mark on a parameter would not survive every loader, so these tell which parameters are tables.
"""

import weakref
from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    from serrate.nn._keyed.states import Optimizer
    from serrate.nn._keyed.table import KeyedWeight

_modules: "weakref.WeakSet[Any]" = weakref.WeakSet()
_keyed: "weakref.WeakSet[KeyedWeight]" = weakref.WeakSet()
_optimizers: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()

register, register_keyed, register_optimizer = _modules.add, _keyed.add, _optimizers.add


def modules_in(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if module in _modules]


def table_identities() -> set[int]:
    """Returns the `id` of every table."""
    return {
        id(each) for module in list(_modules) for each in module.parameters() if each.dim() == 2
    }


def keyed_tables() -> "dict[int, KeyedWeight]":
    """Returns each by the `id` of its weight."""
    return {id(table._parameters.get("weight")): table for table in list(_keyed)} if _keyed else {}


def num_keyed_with(weight: object) -> int:
    return sum(table._parameters.get("weight") is weight for table in list(_keyed))


def optimizers() -> "list[Optimizer]":
    return list(_optimizers)
