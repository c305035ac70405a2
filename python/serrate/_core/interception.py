"""Sees a call of `torch.ops.<namespace>.<name>` before PyTorch does.

Two things cannot be left to a kernel. PyTorch converts the arguments first, which splits a string
and rounds an id. And a Python kernel on an autograd key would cost every call several microseconds,
where a look at `requires_grad` from here costs a tenth of one.

Compiled and exported programs call ops this way too. TorchScript and C++ do not.
"""

from collections.abc import Callable
from typing import Any

import torch

from serrate._core.torch_internals import callable_of, never_compiled, schema_of

#: A function from an op's own callable and its arguments, all by position, to its results.
Interceptor = Callable[[Callable[..., Any], tuple[Any, ...]], Any]


def intercept(namespace: str, name: str, interceptor: Interceptor) -> None:
    packet = getattr(getattr(torch.ops, namespace), name)
    parameters = schema_of(packet.default).arguments
    names = [each.name for each in parameters]
    defaults = {each.name: each.default_value for each in parameters if each.has_default_value()}

    # Between two graphs, the compiler would trace this frame and those of the interceptor.
    @never_compiled
    def call(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = callable_of(op)
        if not kwargs:
            return interceptor(run, args)
        rest = names[len(args) :]
        if [*kwargs] == rest[: len(kwargs)]:  # The usual order has a fast path.
            return interceptor(run, (*args, *kwargs.values()))
        values = defaults | kwargs
        if kwargs.keys() <= {*rest} <= values.keys():
            return interceptor(run, (*args, *map(values.get, rest)))
        return run(*args, **kwargs)  # PyTorch reports the wrong keywords.

    # Graphs and tables may hold these very objects already, so they change in place.
    for op in (packet, packet.default):
        op.__class__ = type(type(op).__name__, (type(op),), {"__call__": call})
