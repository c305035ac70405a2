"""Reaches a package, such as TorchRec, that has imported upstream's classes before the switch."""

import gc
import sys
import warnings
from collections.abc import Sequence

from serrate._switch import imports


def rebind(packages: Sequence[str], theirs: type, ours: object) -> None:
    """Replaces `theirs` with `ours` in the globals of the modules that have loaded so far."""
    if theirs is ours:
        return
    for package in packages:
        namespaces = [
            getattr(sys.modules[name], "__dict__", {}) for name in imports.loaded(package)
        ]
        uses = [(names, name) for names in namespaces for name in names if names[name] is theirs]
        for names, name in uses:
            names[name] = ours
        if uses and _has_instances(theirs):
            warnings.warn(
                f"serrate.install() came too late for a {theirs.__name__} that is already built. "
                f"It stays upstream's, and {package} no longer recognises its class. Call "
                "install() first, or build the model again",
                stacklevel=1,
            )


def _has_instances(cls: type) -> bool:
    def is_any_tracked() -> bool:
        return any(issubclass(type(referrer), cls) for referrer in gc.get_referrers(cls))

    if not is_any_tracked():
        return False
    gc.collect()  # A model that was dropped may linger in a cycle.
    return is_any_tracked()
