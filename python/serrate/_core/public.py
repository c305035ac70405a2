"""Declares a public op: its typed function, its docstring, its kernels and what it replaces.

Each decorator registers `torch.ops.serrate.<name of the function>`, and returns a function with the
same signature and docstring that calls that op. `serrate.ops` gathers those functions.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, NoReturn, cast

import torch

from serrate._core import registry
from serrate._core.interception import Interceptor
from serrate._core.no_derivative import refusing_derivatives
from serrate._core.registry import Kernel, KernelT


@dataclass(frozen=True)
class Replaces:
    """The upstream op of the same name. Ops with equal values share a row of the migration page."""

    #: Upstream's namespace under `torch.ops`.
    namespace: str
    #: How our op differs, in Markdown, with links relative to `docs/reference/`.
    differences: str
    #: Whether upstream keeps the op if it is installed with CUDA kernels.
    is_kept_by_gpu_build: bool = False


#: The function of each public op, by name.
FUNCTIONS: dict[str, Kernel] = {}
#: What `install()` makes each op replace. An op that no upstream has is absent.
REPLACED: dict[str, Replaces] = {}


def native(
    fake: Kernel,
    replaces: Replaces | None,
    *,
    no_derivative_for: Collection[str] = (),
    interceptor: Interceptor | None = None,
) -> Callable[[KernelT], KernelT]:
    """Declares a Rust op without a gradient. The function needs no body but its docstring.

    If the results are floats that depend on float arguments, `no_derivative_for` names those
    arguments. A backward pass through them then raises.
    """

    def declare(function: KernelT) -> KernelT:
        registry.native_op(function.__name__, fake, is_detached=not no_derivative_for)
        return _publish(function, replaces, interceptor, no_derivative_for)

    return declare


def composite(
    schema: str,
    replaces: Replaces | None,
    *,
    no_derivative_for: Collection[str] = (),
    interceptor: Interceptor | None = None,
) -> Callable[[KernelT], KernelT]:
    """Declares an op whose kernel is the function's body. The schema has no name in front."""

    def declare(function: KernelT) -> KernelT:
        registry.composite_op(function.__name__ + schema, function)
        return _publish(function, replaces, interceptor, no_derivative_for)

    return declare


def many_outputs(
    traced: Kernel,
    replaces: Replaces | None,
    *,
    needs_a_column: bool = False,
    interceptor: Interceptor | None = None,
) -> Callable[[KernelT], KernelT]:
    """Declares a `registry.many_outputs_op`. The function needs no body but its docstring."""

    def declare(function: KernelT) -> KernelT:
        registry.many_outputs_op(function.__name__, traced, needs_a_column=needs_a_column)
        return _publish(function, replaces, interceptor)

    return declare


def _publish(
    function: KernelT,
    replaces: Replaces | None,
    interceptor: Interceptor | None,
    no_derivative_for: Collection[str] = (),
) -> KernelT:
    name = function.__name__
    op = getattr(torch.ops.serrate, name).default
    if interceptor:
        registry.intercept_calls(name, interceptor)
    if no_derivative_for:
        registry.intercept_calls(name, refusing_derivatives(name, no_derivative_for))
    if replaces:
        REPLACED[name] = replaces

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    call.__module__ = "serrate.ops"
    # `torch.compile` limits the number of graphs for each code object, so each op gets its own.
    call.__code__ = call.__code__.replace(co_name=name)  # type: ignore[attr-defined]
    vars(call)["__prepare_scriptable__"] = partial(_refuse_torchscript, name)
    FUNCTIONS[name] = call
    return cast(KernelT, call)


def _refuse_torchscript(name: str) -> NoReturn:
    """TorchScript would compile the declaration's body, which may be empty, in place of the op."""
    raise RuntimeError(f"TorchScript cannot call serrate.ops.{name}. Call torch.ops.serrate.{name}")
