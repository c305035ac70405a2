"""Takes a library's op names, once it has defined all that it will."""

import warnings
from functools import cache, partial

import torch
from torch.library import Library

from serrate._core.registry import COMPOSITE, OPS, Op
from serrate._core.torch_internals import has_kernel, schemas_named, unregister
from serrate._switch.exports import keep_upstreams_name
from serrate._switch.unoffered import refuse
from serrate._switch.upstreams import Upstream

# By namespace. A library's registrations last only as long as it does.
_libraries: dict[str, Library] = {}

# What `take` has done, by `namespace::name`.
served: set[str] = set()
#: With the reason.
left: dict[str, str] = {}
#: With the feature that we lack.
refused: dict[str, str] = {}


def take(upstream: Upstream) -> None:
    if upstream.namespace not in _libraries:
        library = _libraries[upstream.namespace] = Library(upstream.namespace, "FRAGMENT")
        _refuse_unoffered(upstream, library)
        _serve(upstream, library)


def _serve(upstream: Upstream, library: Library) -> None:
    unfit = misfits(upstream)
    reasons = dict.fromkeys(unfit, "its arguments differ from serrate's")
    if any(_has_cuda_kernel(upstream, name) for name in upstream.gpu_build_keeps):
        reasons |= dict.fromkeys(upstream.gpu_build_keeps, "a GPU build keeps it")
    for name in upstream.ops:
        qualified = f"{upstream.namespace}::{name}"
        if _schema_of(upstream, name) is None:
            OPS[name].define(library)
        elif name in reasons:
            left[qualified] = reasons[name]
            continue
        else:
            _spend_override_warning()
            OPS[name].override(library)
        keep_upstreams_name(upstream.namespace, OPS[name])
        served.add(qualified)
    if unfit:
        warnings.warn(
            f"this version of {upstream.package} has other arguments for {', '.join(unfit)} "
            "than serrate, so it keeps them",
            stacklevel=1,
        )


def _refuse_unoffered(upstream: Upstream, library: Library) -> None:
    """With its schema, since TorchScript also compiles the calls that never run."""
    for feature, schemas in upstream.unoffered_ops.items():
        for schema in schemas:
            name = schema.partition("(")[0]
            if _schema_of(upstream, name) is None:
                kernel = partial(refuse, f"torch.ops.{upstream.namespace}.{name}", feature)
                Op(schema, {COMPOSITE: kernel}, is_native=False).define(library)
                refused[f"{upstream.namespace}::{name}"] = feature


def misfits(upstream: Upstream) -> list[str]:
    """The ops that upstream has defined with a schema that our kernels do not serve."""
    schemas = {name: _schema_of(upstream, name) for name in upstream.ops}
    return [name for name, schema in schemas.items() if schema and not OPS[name].fits(schema)]


def _has_cuda_kernel(upstream: Upstream, name: str) -> bool:
    return bool(_schema_of(upstream, name)) and has_kernel(f"{upstream.namespace}::{name}", "CUDA")


def _schema_of(upstream: Upstream, name: str) -> torch.FunctionSchema | None:
    schemas = schemas_named(f"{upstream.namespace}::{name}")
    return next((schema for schema in schemas if not schema.overload_name), None)


@cache
def _spend_override_warning() -> None:
    """PyTorch warns of a process's first override, and if Rust makes it, straight to stderr."""
    library = Library("serrate", "FRAGMENT")
    library.define("_overridden() -> ()")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(2):
            library.impl("_overridden", lambda: None, "CPU", allow_override=True)
    unregister(library)
