"""Keeps TorchRec's optimizer checkpoints whole beside a row cache.

TorchRec takes views of the optimizer's state once, and flushes only for the model's checkpoint,
since FBGEMM caches no state. We do, so its optimizers must flush for theirs too.
"""

from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any

from serrate._switch import imports
from serrate._tbe.caching import flush_optimizer_states


@cache
def make_them_flush() -> None:
    imports.after_import("torchrec.optim.keyed", _wrap_checkpointing)


def _wrap_checkpointing(keyed: ModuleType) -> None:
    for name in ("state_dict", "load_state_dict"):
        setattr(keyed.KeyedOptimizer, name, _flushing(getattr(keyed.KeyedOptimizer, name)))


def _flushing(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def flush_first(*args: Any, **kwargs: Any) -> Any:
        flush_optimizer_states()
        return method(*args, **kwargs)

    return flush_first
