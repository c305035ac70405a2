"""The modules that we make in place of upstream's, and the errors for the names that they lack.

Each error has the type that a missing name always gets, so a program's own fallback still runs.
"""

import importlib.util
import sys
from collections.abc import Mapping, Sequence
from functools import cache, partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import torch

_made: set[str] = set()
_aliases: dict[str, Sequence[str]] = {}


def provide(path: str, attributes: Mapping[str, Any]) -> None:
    """Puts the attributes into the module `path`, which is made if it does not exist yet."""
    vars(_module(path)).update(attributes)
    # Pickles then name upstream's public path, and not one of our private ones.
    for attribute in attributes.values():
        if getattr(attribute, "__module__", "").startswith("serrate._switch."):
            attribute.__module__ = path


def _module(name: str) -> ModuleType:
    if name not in sys.modules:
        made = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
        _adopt(made)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(_module(parent), child, made)
        sys.modules[name] = made
    return sys.modules[name]


def alias_if_missing(name: str, originals: Sequence[str]) -> None:
    """If no module `name` is found, importing it gives the public names of modules `originals`."""
    _aliases[name] = originals
    _add_last_finder()


def explain_missing_ops(namespace: str) -> None:
    """Makes the error for an op that `torch.ops.<namespace>` lacks mention serrate."""
    ops = getattr(torch.ops, namespace)
    base: Any = type(ops)

    def find_op(self: object, name: str) -> Any:
        try:
            return base.__getattr__(self, name)
        except AttributeError:
            raise AttributeError(_lacking(f"torch.ops.{namespace}", name)) from None

    # Each op takes its `__module__` from this class, and traced graphs find the op by that.
    members = {"__getattr__": find_op, "__module__": base.__module__}
    ops.__class__ = type(base.__name__, (base,), members)


def _lacking(owner: str, name: str) -> str:
    return (
        f"serrate stands in for {owner}, and does not provide {name!r}. That needs a version of "
        "the real library that has it. `python -m serrate routes` lists what serrate provides"
    )


def _adopt(made: ModuleType) -> None:
    vars(made)["__getattr__"] = partial(_refuse_attribute, made.__name__)
    _made.add(made.__name__)
    _add_last_finder()


def _refuse_attribute(owner: str, name: str) -> NoReturn:
    raise AttributeError(_lacking(owner, name))


@cache
def _add_last_finder() -> None:
    sys.meta_path.append(_LastFinder())


class _LastFinder(MetaPathFinder, Loader):
    """The finder that Python asks for the modules that no other has found."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname in _aliases:
            return ModuleSpec(fullname, self, is_package=True)
        parent, _, child = fullname.rpartition(".")
        # `importlib.util.find_spec` only asks whether a module exists, and must get its None.
        # Nothing but the caller tells that from an import.
        if parent in _made and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            # `from parent import child` ends here too. It would swap an error that has the child's
            # name for one of its own, so this has the package's, as it does without serrate.
            raise ModuleNotFoundError(_lacking(parent, child), name=parent.partition(".")[0])
        return None

    def exec_module(self, module: ModuleType) -> None:
        for original in map(importlib.import_module, _aliases[module.__name__]):
            public = [name for name in vars(original) if not name.startswith("_")]
            vars(module).update({name: getattr(original, name) for name in public})
        _adopt(module)
