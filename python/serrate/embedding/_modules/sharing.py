"""Keeps a row cache and mapped host memory to the one process that they belong to."""

import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from serrate.embedding._modules.base import EmbeddingModule
from serrate.embedding._modules.cache import LOCK


def _is_private(module: EmbeddingModule) -> bool:
    state = module._state
    is_mapped = module.current_device.type == "cuda" and bool({*state.learned} & {*state.on_host})
    return is_mapped or module._cache is not None


def refuse_share_memory(module: EmbeddingModule, fn: Callable[[Tensor], Tensor]) -> None:
    """Raises if `share_memory` has called the `_apply` of such a module."""
    if (
        _is_private(module)
        and (probe := fn(torch.empty(1, device="cpu"))).is_cpu
        and probe.is_shared()
    ):
        raise RuntimeError(
            "processes cannot share tables at MANAGED or MANAGED_CACHING, so each would train "
            "a copy of its own. Put them at HOST or DEVICE"
        )


def reduce_for_another_process(module: EmbeddingModule) -> Any:
    """PyTorch would share some of its tensors, and the receiver would empty the sender's cache."""
    if not _is_private(module):
        return module.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    with LOCK:
        return pickle.loads, (pickle.dumps(module),)
