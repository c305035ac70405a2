"""Flushes the row cache wherever TorchRec uses a view of the tables that it took earlier.

TorchRec itself flushes only for a sharded model's checkpoint.
"""

from collections.abc import Callable
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any

from serrate._switch import imports
from serrate._tbe.caching import CachingModule, flush_every_cache

_POOLS = "UVMCachingFloatLookup", "UVMCachingInt32Lookup", "UVMCachingInt64Lookup"


def _flush_all(caller: Any) -> None:
    flush_every_cache()


def _flush_own(caller: Any) -> None:
    for module in caller.modules():
        if isinstance(module, CachingModule):
            module.flush()


#: The import path, the classes and their methods, and what to do before each.
_USES = (
    ("optim.keyed", ("KeyedOptimizer",), ("state_dict", "load_state_dict"), _flush_all),
    ("distributed.model_parallel", ("DMPCollection",), ("sync",), _flush_all),
    ("distributed.embedding", ("ShardedEmbeddingCollection",), ("reset_parameters",), _flush_all),
    (
        "distributed.embeddingbag",
        ("ShardedEmbeddingBagCollection",),
        ("reset_parameters",),
        _flush_all,
    ),
    (
        "modules.fused_embedding_modules",
        ("FusedEmbeddingBagCollection", "FusedEmbeddingCollection"),
        ("state_dict", "_load_from_state_dict"),
        _flush_all,
    ),
    # These may come in every step.
    ("modules.object_pool_lookups", _POOLS, ("update", "set_state"), _flush_own),
)


@cache
def flush_before_use() -> None:
    for path, classes, methods, flush in _USES:
        imports.after_import(f"torchrec.{path}", partial(_wrap, classes, methods, flush))


def _wrap(
    classes: tuple[str, ...],
    methods: tuple[str, ...],
    flush: Callable[[Any], None],
    module: ModuleType,
) -> None:
    """Not every version has every one."""
    for owner in (getattr(module, name, None) for name in classes):
        for name in methods:
            if method := getattr(owner, name, None):
                setattr(owner, name, _preceded_by(flush, method))


def _preceded_by(flush: Callable[[Any], None], method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def flush_first(self: Any, *args: Any, **kwargs: Any) -> Any:
        flush(self)
        return method(self, *args, **kwargs)

    return flush_first
