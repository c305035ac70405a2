"""Reaches a package, such as TorchRec, that has imported upstream's classes before the switch."""

import gc
import sys
import warnings
from abc import ABCMeta
from collections.abc import Sequence
from typing import Any

from serrate._core import imports


def rebind(packages: Sequence[str], theirs: type, ours: Any) -> None:
    """Replaces `theirs` with `ours` in the globals of the modules that have loaded so far."""
    if theirs is ours:
        return
    for package in packages:
        namespaces = [
            getattr(sys.modules[name], "__dict__", {}) for name in imports.loaded(package)
        ]
        uses = [(names, name) for names in namespaces for name in names if names[name] is theirs]
        successor = ours
        if uses and _has_instances(theirs):
            successor = _matching_both(theirs, ours)
            warnings.warn(
                f"serrate.install() came too late for a {theirs.__name__} that is already built. "
                "It stays upstream's. To switch it, call install() first, or build the model again",
                stacklevel=1,
            )
        for names, name in uses:
            names[name] = successor


def _matching_both(theirs: type, ours: type) -> type:
    """Makes a class that builds `ours`, and counts the objects of both classes as its instances.

    TorchRec finds its tables with `isinstance`, and would silently skip one that it missed.
    """

    def build(_: type, *arguments: object, **keywords: object) -> object:
        return ours(*arguments, **keywords)

    both = ABCMeta(ours.__name__, (), {"__new__": build, "__module__": __name__})
    both.register(theirs)
    both.register(ours)
    return both


def _has_instances(cls: type) -> bool:
    def is_any_tracked() -> bool:
        return any(issubclass(type(referrer), cls) for referrer in gc.get_referrers(cls))

    if not is_any_tracked():
        return False
    gc.collect()  # A model that was dropped may linger in a cycle.
    return is_any_tracked()
