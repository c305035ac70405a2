"""Takes a library's op names, once it has defined all that it will."""

import warnings
from functools import cache, partial

import torch
from torch.library import Library

from serrate._core.registry import COMPOSITE, OPS, Op
from serrate._core.torch_internals import has_kernel, schemas_named, unregister
from serrate._switch.exports import keep_upstreams_name
from serrate._switch.unoffered import refuse
from serrate._switch.upstream import Upstream

# The `Library` of each namespace is kept, because its registrations last only as long as it does.
_libraries: dict[str, Library] = {}

#: The ops that `take` has given our kernels, each as `namespace::name`.
served: set[str] = set()
#: The ops that stay upstream's, each with the reason.
left: dict[str, str] = {}
#: The ops that only raise, each with the feature that we lack.
refused: dict[str, str] = {}


def take(upstream: Upstream) -> None:
    if upstream.namespace not in _libraries:
        library = _libraries[upstream.namespace] = Library(upstream.namespace, "FRAGMENT")
        _refuse_unoffered(upstream, library)
        _serve(upstream, library)


def _serve(upstream: Upstream, library: Library) -> None:
    mismatched = incompatible(upstream)
    reasons = dict.fromkeys(mismatched, "its arguments differ from serrate's")
    if any(_has_cuda_kernel(upstream, name) for name in upstream.gpu_build_keeps):
        reasons |= dict.fromkeys(upstream.gpu_build_keeps, "a GPU build keeps it")
    for name in upstream.ops:
        qualified = f"{upstream.namespace}::{name}"
        if _upstream_schema(upstream, name) is None:
            OPS[name].define(library)
        elif name in reasons:
            left[qualified] = reasons[name]
            continue
        else:
            _silence_override_warning()
            OPS[name].override(library)
        keep_upstreams_name(upstream.namespace, OPS[name])
        served.add(qualified)
    if mismatched:
        warnings.warn(
            f"this version of {upstream.package} has other arguments for {', '.join(mismatched)} "
            "than serrate, so it keeps them",
            stacklevel=1,
        )


def _refuse_unoffered(upstream: Upstream, library: Library) -> None:
    """Each op gets its real schema, because TorchScript also compiles calls that never run."""
    for feature, schemas in upstream.unoffered_ops.items():
        for schema in schemas:
            name = schema.partition("(")[0]
            if _upstream_schema(upstream, name) is None:
                kernel = partial(refuse, f"torch.ops.{upstream.namespace}.{name}", feature)
                Op(schema, {COMPOSITE: kernel}, is_native=False).define(library)
                refused[f"{upstream.namespace}::{name}"] = feature


def incompatible(upstream: Upstream) -> list[str]:
    """The ops that upstream has defined with a schema that our kernels do not serve."""
    schemas = {name: _upstream_schema(upstream, name) for name in upstream.ops}
    return [name for name, schema in schemas.items() if schema and not OPS[name].can_serve(schema)]


def _has_cuda_kernel(upstream: Upstream, name: str) -> bool:
    return bool(_upstream_schema(upstream, name)) and has_kernel(
        f"{upstream.namespace}::{name}", "CUDA"
    )


def _upstream_schema(upstream: Upstream, name: str) -> torch.FunctionSchema | None:
    schemas = schemas_named(f"{upstream.namespace}::{name}")
    return next((schema for schema in schemas if not schema.overload_name), None)


@cache
def _silence_override_warning() -> None:
    """PyTorch warns of a process's first override, and if Rust makes it, straight to stderr."""
    library = Library("serrate", "FRAGMENT")
    library.define("_overridden() -> ()")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(2):
            library.impl("_overridden", lambda: None, "CPU", allow_override=True)
    unregister(library)
