"""Tensors that let their owner act around each use: a cached table flushes the row cache first."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor

from serrate._core.torch_internals import (
    never_compiled,
    tree_leaves,
    tree_map_only,
    without_subclass_overrides,
)
from serrate.embedding._modules.tracing import uncompiled

#: These touch no element. A flush for them would empty the cache in every step of some programs.
_UNWATCHED = {
    *("__get__", "__set__", "__delete__", "__hash__", "__len__"),
    *("dim", "element_size", "get_device", "is_contiguous", "is_floating_point", "is_inference"),
    *("nelement", "numel", "requires_grad_", "size", "storage_offset", "stride"),
    *("detach", "narrow", "view"),
}
#: Autograd's threads use the tables while these wait for them.
_WAITING = {"backward", "grad"}


class Watcher(Protocol):
    def around_use(self, tensors: Sequence[Tensor]) -> AbstractContextManager[object]: ...


class Watched(Tensor):
    """Its views are watched too. Its copies, and what is saved of it, are ordinary tensors."""

    watcher: Watcher

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return uncompiled(_call)(function, types, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with self.watcher.around_use([tensor := unwatched(self)]):
            return copy.deepcopy(tensor, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with self.watcher.around_use([tensor := unwatched(self)]):
            return tensor.__reduce_ex__(protocol)


def watch(tensor: Tensor, watcher: Watcher) -> Tensor:
    """Changes an ordinary tensor in place, so that whoever holds it already is covered too."""
    if type(tensor) is not Watched:
        tensor = tensor if type(tensor) is Tensor else unwatched(tensor)
        tensor.__class__ = Watched
    vars(tensor)["watcher"] = watcher
    return tensor


def unwatched(tensor: Tensor) -> Tensor:
    """Returns an ordinary tensor with the same memory and version counter."""
    with without_subclass_overrides():
        return Tensor.detach(tensor)


@never_compiled
def _call(function: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    watched = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Watched)]
    name = getattr(function, "__name__", "")
    with ExitStack() as stack:
        if name not in _UNWATCHED or function == Tensor.__cuda_array_interface__.__get__:
            for watcher in {tensor.watcher for tensor in watched}:
                stack.enter_context(watcher.around_use([*map(unwatched, watched)]))
        if name in _WAITING:
            stack.close()
        if all(kind is Tensor or issubclass(kind, Watched) for kind in types):
            stack.enter_context(without_subclass_overrides())
        else:
            # Another subclass, such as a sharded tensor, must have its say.
            args, kwargs = tree_map_only(Watched, unwatched, (args, kwargs))
        result = function(*args, **kwargs)
    _watch_views(result, watched)
    return result


def _watch_views(result: Any, watched: Sequence[Watched]) -> None:
    plain = [leaf for leaf in tree_leaves(result) if type(leaf) is Tensor]
    if plain:
        watchers = {_address(unwatched(tensor)): tensor.watcher for tensor in watched}
        for tensor in plain:
            if (address := _address(tensor)) and address in watchers:
                watch(tensor, watchers[address])


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
