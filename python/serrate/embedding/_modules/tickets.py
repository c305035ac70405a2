"""Lets an op that the compiler does not look into find Python objects.

A module is named to it by a *handle*, and a call by a *ticket*. Both are numbers in CPU tensors,
which need no guard.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.library import Library, fallthrough_kernel

from serrate._core.torch_internals import is_graph_retained, saved_tensor_hooks

_numbers = itertools.count()
_named: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
#: Calls whose tickets a hook may have replaced by copies. One that waits this long is given up.
_offloaded: deque[object] = deque(maxlen=1000)
_LIBRARY = Library("serrate", "FRAGMENT")


@torch.inference_mode(False)
def handle_of(engine: object) -> Tensor:
    """It takes a gradient, which keeps a backward op in its graph."""
    return _name_of(engine).requires_grad_()


def owner_of(handle: Tensor) -> Any:
    return _named[int(handle.item())]


def ticket_for(call: object, *, has_backward: bool) -> Tensor:
    ticket = _name_of(call)
    if has_backward:
        # PyTorch keeps a storage's attributes for as long as any tensor uses it.
        vars(ticket.untyped_storage()).update(call=call)
        if _are_saved_tensors_offloaded():
            _offloaded.append(call)
    return ticket


def redeem(ticket: Tensor) -> Any:
    if (call := _named.get(int(ticket.item()))) is None:
        raise RuntimeError("the forward pass of this compiled lookup is gone. Run it again")
    if call in _offloaded and not is_graph_retained():
        _offloaded.remove(call)
    return call


def nonce() -> Tensor:
    """Keeps an op's call apart from an equal one. The compiler merges all but empty tensors."""
    return torch.empty(0, device="cpu")


def define_opaque(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    # A graph that the compiler records for replay must leave it out, or it would run only once.
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"serrate::{name}", fake, lib=_LIBRARY)


def _name_of(thing: object) -> Tensor:
    _named[number := next(_numbers)] = thing
    return torch.tensor([number], dtype=torch.float64, device="cpu")


def _are_saved_tensors_offloaded() -> bool:
    """Activation checkpointing has hooks too, but gets a new ticket when it repeats the call."""
    hooks = saved_tensor_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", "") != "torch.utils.checkpoint"
