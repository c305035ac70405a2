"""The drop-in switch.

PyTorch refuses to define an op twice, and upstream's C++ aborts the process when it is refused. So
a library that is installed always loads first, and we define only what it then lacks.
"""

import importlib
import importlib.util
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import ModuleType

from serrate import _native
from serrate._core import imports
from serrate._core.torch_internals import append_to_compile_cache_key
from serrate._switch import dependents, ops, stand_ins, torchrec
from serrate._switch.fbgemm import FBGEMM
from serrate._switch.recis import RECIS
from serrate._switch.trtllm import TRTLLM
from serrate._switch.upstream import Upstream

UPSTREAMS = FBGEMM, TRTLLM, RECIS

_lock = threading.RLock()
_switched: set[str] = set()


def install() -> None:
    """Makes FBGEMM's, TensorRT-LLM's and RecIS's names reach serrate's kernels.

    That covers `torch.ops.fbgemm`, `torch.ops.trtllm`, `torch.ops.recis` and the libraries' import
    paths, whether each library is installed, absent or broken. From TensorRT-LLM it takes only
    the ops, and does not make the package importable. Calling it again does nothing.
    """
    with _lock:
        _tag_compile_cache()
        torchrec.patch_on_import()
        for upstream in UPSTREAMS:
            if upstream.package not in _switched:
                _switch(upstream)
                _switched.add(upstream.package)


def is_switched(upstream: Upstream) -> bool:
    return upstream.package in _switched


@cache
def _tag_compile_cache() -> None:
    """Graphs that were compiled without the switch must not be reused with it."""
    append_to_compile_cache_key(f"+serrate-{_native.VERSION}")


def _switch(upstream: Upstream) -> None:
    for new_path, old_paths in upstream.moved.items():
        stand_ins.alias_if_missing(new_path, old_paths)
    if not is_installed(upstream.package):
        return _replace(upstream)
    imports.after_import(
        upstream.package, lambda _: _take_over(upstream), partial(_replace_broken, upstream)
    )
    if not upstream.is_heavy:
        importlib.import_module(upstream.package)


def is_installed(package: str) -> bool:
    if package in sys.modules:
        return sys.modules[package] is not None
    # A folder that merely has the name, such as a source checkout, is found without an origin.
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None


def _take_over(upstream: Upstream) -> None:
    """Takes our names from a library that has loaded, and leaves it the rest."""
    ops.take(upstream)
    for path, attributes in upstream.modules.items():
        bind = partial(_bind, upstream, attributes)
        imports.after_import(path, bind, partial(_bind_without_triton, bind, path))


def _bind_without_triton(bind: Callable[[ModuleType], None], path: str, error: Exception) -> None:
    """A CPU build of torch comes without Triton, which our functions do not need."""
    if not (isinstance(error, ModuleNotFoundError) and error.name == "triton"):
        raise error
    bind(sys.modules[path])


def _replace(upstream: Upstream) -> None:
    ops.take(upstream)
    stand_ins.explain_missing_ops(upstream.namespace)
    # A package with nothing of ours in it would only mislead programs that look for the library.
    if upstream.modules:
        imports.forget(upstream.package)
        for path, attributes in (*upstream.modules.items(), *upstream.substitutes.items()):
            stand_ins.provide(path, attributes)


def _replace_broken(upstream: Upstream, error: Exception) -> None:
    problem = f"{upstream.package} is installed but cannot be imported ({error!r})"
    advice = f"pip uninstall {upstream.distribution}"
    if incompatible := ops.incompatible(upstream):
        raise ImportError(
            f"{problem}, and has registered {', '.join(incompatible)} in a form that serrate "
            f"cannot take over. Run: {advice}"
        ) from error
    # The stand-in also keeps the rest of the library from loading, and from defining our names.
    _replace(upstream)
    if not upstream.modules:
        raise error
    warnings.warn(f"{problem}, so serrate stands in for it. To silence: {advice}", stacklevel=1)


def _bind(upstream: Upstream, attributes: Mapping[str, object], module: ModuleType) -> None:
    theirs = vars(module)
    # A class that was imported earlier must still find itself, for `super(Class, self)`.
    classes = [name for name in attributes if isinstance(theirs.get(name), type)]
    kept = {name: theirs[name] for name in (*upstream.keeps, *classes) if name in theirs}
    theirs.update(attributes, **kept)
    if hidden := {name: attributes[name] for name in classes if name not in upstream.keeps}:
        imports.overlay(module, hidden)
        for name, ours in hidden.items():
            dependents.rebind(upstream.dependents, theirs[name], ours)
