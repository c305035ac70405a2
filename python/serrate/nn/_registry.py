"""Tells the parameters that are tables from the others, by asking the modules that are alive."""

import weakref
from typing import Any

from torch import nn

_modules: "weakref.WeakSet[Any]" = weakref.WeakSet()


def register(module: Any) -> None:
    _modules.add(module)


def modules_in(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if module in _modules]


def table_identities() -> set[int]:
    """Returns the `id` of every table. A mark on the parameter would not survive every loader."""
    return {
        id(each) for module in list(_modules) for each in module.parameters() if each.dim() == 2
    }
