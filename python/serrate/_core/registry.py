"""The kinds of op, and how each is registered with PyTorch.

An op is kept as data, so that `install()` can register the very same kernels under another name.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import is_tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling
from torch.library import Library, fallthrough_kernel

from serrate import _native
from serrate._core.interception import Interceptor, intercept
from serrate._core.torch_internals import (
    direct_callable,
    has_kernel,
    keep_in_order,
    name_of,
    never_compiled,
    schema_of,
    tree_leaves,
    tree_map_only,
)

Kernel = Callable[..., Any]
KernelT = TypeVar("KernelT", bound=Kernel)

COMPOSITE = "CompositeImplicitAutograd"
AUTOGRAD_KEYS = ("Autograd", "AutogradCPU", "AutogradCUDA")


@dataclass(frozen=True)
class Op:
    schema: str
    #: The Python kernel for each dispatch key that has one.
    python_kernels: Mapping[str, Kernel]
    #: Whether the Rust op of this name is the CPU and CUDA kernel.
    is_native: bool
    interceptor: Interceptor | None = None

    @property
    def name(self) -> str:
        return self.schema.partition("(")[0]

    def define(self, library: Library) -> None:
        library.define(self.schema, tags=(torch.Tag.pt2_compliant_tag,))
        self._implement(library, self.python_kernels)

    def override(self, library: Library) -> None:
        """Takes over another library's op, whose schema we `can_serve`."""
        is_taken = partial(has_kernel, f"{library.ns}::{self.name}")
        if self.is_native:
            kernels = dict.fromkeys(AUTOGRAD_KEYS, fallthrough_kernel)
        else:
            # PyTorch refuses a Meta kernel for an op that is a composite already.
            meta = [] if is_taken(COMPOSITE) else ["Meta"]
            keys = ("CPU", "CUDA", "CompositeExplicitAutograd", *AUTOGRAD_KEYS, *meta)
            kernels = dict.fromkeys(keys, self.python_kernels[COMPOSITE])
        # Each of these keys would win over ours if the other library had a kernel on it.
        taken = {key: kernel for key, kernel in kernels.items() if is_taken(key)}
        # Once an op has a kernel for a device, autograd and tracing no longer see through it.
        if taken and not self.is_native:
            taken["Autograd"] = kernels["Autograd"]
        own = dict(self.python_kernels)
        # In place of a Meta kernel, tracing then decomposes the op into ours.
        if is_taken(COMPOSITE) and "Meta" in own:
            del own["Meta"]
            own[COMPOSITE] = getattr(torch.ops.serrate, self.name).default
        self._implement(library, {**taken, **own})

    def can_serve(self, schema: torch.FunctionSchema) -> bool:
        """Whether our kernels can serve that schema. Names may differ, and SymInt is int."""

        def outline(schema: torch.FunctionSchema) -> list[object]:
            arguments = [(a.type, a.default_value, a.kwarg_only) for a in schema.arguments]
            return [arguments, [result.type for result in schema.returns]]

        return outline(schema) == outline(torch.parse_schema(self.schema))

    def _implement(self, library: Library, python_kernels: Mapping[str, Kernel]) -> None:
        for key, kernel in python_kernels.items():
            library.impl(self.name, kernel, key, allow_override=True)
        if self.is_native:
            _native.implement(library.ns, self.name)
        if self.interceptor:
            intercept(library.ns, self.name, self.interceptor)


OPS: dict[str, Op] = {}

_LIBRARY = Library("serrate", "DEF")
_RUST_SCHEMAS = _native.schemas()


def _add(op: Op) -> Kernel:
    op.define(_LIBRARY)
    OPS[op.name] = op
    overload = getattr(torch.ops.serrate, op.name).default
    if schema_of(overload).is_mutable and not op.name.startswith("_"):
        intercept_calls(op.name, _announcing_writes(schema_of(overload)))
    # The public op that calls this one has already looked for a `__torch_function__`.
    return direct_callable(overload)


def intercept_calls(name: str, interceptor: Interceptor) -> None:
    """Gives a registered op its one interceptor, which it keeps under upstream's name too."""
    assert OPS[name].interceptor is None, name
    OPS[name] = replace(OPS[name], interceptor=interceptor)
    intercept("serrate", name, interceptor)


def call_directly(op: Any, args: tuple[Any, ...]) -> Any:
    """Returns `op(*args)`, without searching every list for a `__torch_function__`."""
    call = direct_callable(op)
    interceptor = OPS[name_of(op)].interceptor
    return interceptor(call, args) if interceptor else call(*args)


def _announcing_writes(schema: torch.FunctionSchema) -> Interceptor:
    """Tells autograd of the writes that a schema marks, which PyTorch's C ABI cannot."""
    written = [index for index, argument in enumerate(schema.arguments) if argument.is_write]

    def interceptor(call: Kernel, args: tuple[Any, ...]) -> Any:
        results = call(*args)
        increment_version([args[i] for i in written if i < len(args) and is_tensor(args[i])])
        return results

    return interceptor


def public_name(name: str) -> str:
    """A private op `_x` or `_x__variant` serves the public op `x`."""
    return name.lstrip("_").partition("__")[0]


def size_or_unknown(given: int | None = None) -> Any:
    """Returns, for a fake kernel, the caller's size or one that depends on the data."""
    return torch.library.get_ctx().new_dynamic_size() if given is None else given


def _tensors_of(args: tuple[Any, ...]) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]


def _refusing_stray_meta(name: str, fake: Kernel) -> Kernel:
    """One tensor left on `meta` sends a real call here, which would return unwritten memory."""

    def checked(*args: Any) -> Any:
        first, *others = _tensors_of(args)
        if all(tensor.is_meta == first.is_meta for tensor in others):
            return fake(*args)
        if not first.is_meta:
            raise RuntimeError(f"{public_name(name)}: tensors must be on {first.device}, got meta")
        # The fake kernel may take a result's device from any argument.
        return fake(
            *tree_map_only(torch.Tensor, lambda t: torch.empty_like(t, device="meta"), args)
        )

    return checked


def native_op(
    name: str, fake: Kernel, *, is_detached: bool = True, is_ordered: bool = False
) -> Kernel:
    """Registers a Rust op without a gradient, and returns its cheapest callable.

    Unless the op `is_detached`, a backward pass through its results gets PyTorch's warning. If a
    private op `is_ordered`, compiled code keeps all its calls, in their order.
    """
    fake = _refusing_stray_meta(name, fake)
    kernels: dict[str, Kernel] = {"Autograd": fallthrough_kernel} if is_detached else {}
    if not name.startswith("_"):
        return _add(Op(_RUST_SCHEMAS[name], {**kernels, "Meta": fake}, is_native=True))
    # Only this form lets a fake kernel return a size that depends on the data. It cannot be used on
    # upstream's ops, which name the one module that may call it.
    kernel = _add(Op(_RUST_SCHEMAS[name], kernels, is_native=True))
    torch.library.register_fake(f"serrate::{name}", fake, lib=_LIBRARY)
    if is_ordered:
        keep_in_order(_LIBRARY, name)
    return kernel


def traceable_op(name: str, fake: Kernel, *, is_ordered: bool = False) -> Kernel:
    """Registers a `native_op` for code under `torch.compile`, which knows only `torch.ops`."""
    cheapest = native_op(name, fake, is_ordered=is_ordered)
    op = getattr(torch.ops.serrate, name).default

    def call(*args: Any) -> Any:
        return op(*args) if is_compiling() else cheapest(*args)

    return call


def python_op(schema: str, fake: Kernel) -> Callable[[KernelT], KernelT]:
    """Registers a Python function that tracing does not look into. It has no gradient."""

    def register(function: KernelT) -> KernelT:
        kernels: dict[str, Kernel] = dict.fromkeys(("CPU", "CUDA"), function)
        kernels |= {"Meta": fake, "Autograd": fallthrough_kernel}
        _add(Op(schema, kernels, is_native=False))
        return function

    return register


def _naming_none(schema: str, function: Kernel) -> Kernel:
    """PyTorch lets None pass for a tensor. Looking for it only after a failure costs no time."""
    # PyTorch keeps the type of an optional list for good, each time that it parses one.
    parsed = torch.parse_schema(schema)

    @never_compiled
    def kernel(*args: Any) -> Any:
        try:
            return function(*args)
        except (AttributeError, RuntimeError):
            for argument, value in zip(parsed.arguments, args, strict=False):
                if value is None and isinstance(argument.type, torch.TensorType):
                    message = f"{parsed.name}: {argument.name} must be a tensor, got None"
                    raise RuntimeError(message) from None
            raise

    return kernel


def composite_op(schema: str, function: Kernel) -> None:
    """Registers a Python function of other ops. Gradients and tracing see through it."""
    _add(Op(schema, {COMPOSITE: _naming_none(schema, function)}, is_native=False))


def many_outputs_op(name: str, traced: Kernel, *, needs_a_column: bool = False) -> None:
    """Registers a Rust op on lists of tensors, which would be slow to pass through Python.

    A plain eager call goes straight to Rust. Every tracer works through the Python dispatch key, so
    there the op becomes `traced`, a private op that can have a fake kernel of any kind.
    """

    def decompose(*args: Any) -> Any:
        if _tensors_of(args):
            return traced(*args)
        # The dispatcher finds no kernel for a call without tensors.
        if needs_a_column:
            raise RuntimeError(f"{public_name(name)}: Input vector must not be empty")
        return []

    kernels = {"Autograd": fallthrough_kernel, "Python": decompose, COMPOSITE: decompose}
    _add(Op(_RUST_SCHEMAS[name], kernels, is_native=True))
