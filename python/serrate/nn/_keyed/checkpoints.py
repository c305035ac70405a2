"""Lets a checkpoint decide the number of rows in a keyed table's tensors.

`torch.distributed.checkpoint` loads into the tensors of a `state_dict`, whose sizes must be the
saved ones. So its planner first replaces ours by tensors of those sizes.
"""

from collections.abc import Callable, Mapping, MutableMapping
from functools import cache, wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from serrate._core.imports import after_import

#: Each of our tensors has the function that makes a replacement with some number of rows.
_resizers: Any = WeakIdKeyDictionary()


class Ranks:
    """The ranks among which a table's ids are divided. This class serves a table that is whole."""

    #: The process group, if there are several.
    group: Any = None

    def saved(self, rows: Tensor) -> Tensor:
        """Returns this rank's rows as a `state_dict` has them."""
        return resizable(rows, lambda like, count: like.new_empty(count, *like.shape[1:]))

    def received(self, *columns: Tensor, device: torch.device) -> list[Tensor]:
        """Returns this rank's rows of saved tensors. Each row of the first begins with an id."""
        return [columns[0].to(device, torch.int64), *columns[1:]]

    def share_of(self, count: int) -> int:
        return count

    def limit_for(self, max_rows: int, num_rows: int) -> int | None:
        """Returns the most rows that this rank may have, or None if all ranks have too many."""
        return max_rows if num_rows <= max_rows else None


def resizable(tensor: Tensor, resizer: Callable[[Any, int], Tensor]) -> Tensor:
    _patch_the_planner_on_import()
    _resizers[tensor] = resizer
    return tensor


def copy_to_save(rows: Tensor) -> Tensor:
    """Eviction moves rows, so a view would not stay in the order of its ids."""
    try:
        return rows.detach().clone()
    except torch.OutOfMemoryError:
        return rows.detach().cpu()


@cache
def _patch_the_planner_on_import() -> None:
    after_import("torch.distributed.checkpoint.default_planner", _patch)


def _patch(module: ModuleType) -> None:
    set_up = module.DefaultLoadPlanner.set_up_planner

    @wraps(set_up)
    def set_up_planner(
        self: Any, state_dict: Any, metadata: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if metadata is not None:
            _resize(state_dict, "", metadata.state_dict_metadata)
        return set_up(self, state_dict, metadata, *args, **kwargs)

    module.DefaultLoadPlanner.set_up_planner = set_up_planner


def _resize(container: Any, prefix: str, saved: Mapping[str, Any]) -> None:
    items = enumerate(container) if isinstance(container, list) else container.items()
    for key, value in [*items]:
        size = getattr(saved.get(path := f"{prefix}{key}"), "size", None)
        if isinstance(value, (MutableMapping, list)):
            _resize(value, f"{path}.", saved)
        elif size and isinstance(value, Tensor) and value in _resizers:
            container[key] = _resizers[value](value, size[0])
