"""Hooks into Python's import system, to act on a module once it has loaded or failed to."""

import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(
    name: str,
    on_success: Callable[[ModuleType], None],
    on_failure: Callable[[Exception], None] | None = None,
) -> None:
    """Calls `on_success` once module `name` has been imported, which may be now.

    If its import raises, `on_failure` may save it by putting another module into `sys.modules`.
    """
    if name in sys.modules:
        on_success(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, on_success, on_failure))


class _Watcher(MetaPathFinder, Loader):
    """Finds one module as the other finders would, and wraps its loader."""

    def __init__(
        self,
        name: str,
        on_success: Callable[[ModuleType], None],
        on_failure: Callable[[Exception], None] | None,
    ) -> None:
        self._name, self._on_success, self._on_failure = name, on_success, on_failure
        self._loader: Any = None
        self._is_searching = False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            self._loader, spec.loader = spec.loader, self
        return spec

    def __getattr__(self, name: str) -> Any:
        """Whoever reads the package's files through its spec needs the real loader's methods."""
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__spec__.loader = module.__loader__ = self._loader
        try:
            self._loader.exec_module(module)
        except Exception as error:
            if self._on_failure is None:
                raise
            self._on_failure(error)
        else:
            self._on_success(module)
        if self in sys.meta_path:
            sys.meta_path.remove(self)


def loaded(package: str) -> list[str]:
    """The names in `sys.modules` of `package` and its submodules."""
    return [name for name in list(sys.modules) if name.partition(".")[0] == package]


def forget(package: str) -> None:
    """Drops what a failed import of `package` has left behind."""
    for name in loaded(package):
        del sys.modules[name]


def overlay(module: ModuleType, attributes: Mapping[str, object]) -> None:
    """Importers get these, while the module's own code still sees its globals."""
    values = dict(attributes)

    def entry(name: str) -> property:
        return property(lambda _: values[name], lambda _, value: values.update({name: value}))

    module.__class__ = type("module", (type(module),), {name: entry(name) for name in values})
