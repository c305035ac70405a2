"""Calls `serrate.install()` when this process first imports torch, or a library that we replace.

`python -m serrate run` puts this folder on PYTHONPATH, so every Python below it starts here. Most
never need the switch, and some are other interpreters, so this imports next to nothing.
"""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each imports torch itself, and would be only half loaded if the switch waited for that.
TRIGGERS = ("torch", "serrate", "fbgemm_gpu", "recis", "tensorrt_llm")
# The switch makes these importable if they are absent.
PROVIDED = ("fbgemm_gpu", "recis")


class Trigger:
    """A finder that stays first on `sys.meta_path` until one of the triggers is imported."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in TRIGGERS:
            return None
        if self._find_elsewhere("serrate") is None:
            if name == "torch":
                print(f"{sys.executable} has no serrate, so it runs unswitched", file=sys.stderr)
            return None
        spec = self._find_elsewhere(name)
        if spec is None:
            if name not in PROVIDED:
                return None
            spec = ModuleSpec(name, None)
        spec.loader = SwitchingLoader(spec.loader)  # type: ignore[assignment]
        return spec

    def _find_elsewhere(self, name: str) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        return next(filter(None, (finder.find_spec(name, None) for finder in later)), None)


class SwitchingLoader:
    """Turns the switch on, and then imports the module as if it had been on all along."""

    def __init__(self, real: object) -> None:
        self._real = real

    def __getattr__(self, name: str) -> object:
        """Whoever reads the package's files through its spec needs the real loader's methods."""
        return getattr(self._real, name)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever is in `sys.modules` when its loader is done.
        sys.modules.pop(module.__name__, None)
        switch()
        importlib.import_module(module.__name__)


def switch() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, Trigger)]
    importlib.import_module("serrate").install()


sys.path.remove(os.path.dirname(__file__))
if "torch" in sys.modules:  # A .pth file has imported it.
    switch()
else:
    sys.meta_path.insert(0, Trigger())

# This runs the sitecustomize that ours hides. If there is none, `site` expects the ImportError.
del sys.modules[__name__]
importlib.import_module(__name__)
