"""Refuses the optimizers and the wrappers that cannot follow a keyed table's rows."""

from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.optim.swa_utils import AveragedModel

from serrate._core.torch_internals import never_compiled
from serrate.nn._keyed.rows import refuse_replication
from serrate.nn._keyed.states import has_an_optimizer
from serrate.nn._registry import keyed_tables


@cache
def watch() -> None:
    register_optimizer_step_pre_hook(_check_optimizer)
    nn.modules.module.register_module_module_registration_hook(_check_wrapper)


@never_compiled
def _check_optimizer(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """A wrapper of one of our optimizers passes too, since it has the same parameters."""
    if hasattr(optimizer, "row_states") or not (tables := keyed_tables()):
        return
    for weight in (each for group in optimizer.param_groups for each in group["params"]):
        table = tables.get(id(weight))
        is_wrapper = not type(optimizer).__module__.startswith("torch.optim.")
        if table and weight.grad is not None and not (is_wrapper and has_an_optimizer(weight)):
            raise RuntimeError(
                f"{type(optimizer).__name__} cannot train the keyed table {table.index.name!r}, "
                "whose rows come and go. Use an optimizer of serrate.optim"
            )


@never_compiled
def _check_wrapper(wrapper: Any, name: str, model: nn.Module | None) -> None:
    is_average = isinstance(wrapper, AveragedModel)
    if model is None or not (is_average or isinstance(wrapper, DistributedDataParallel)):
        return
    tables = keyed_tables()
    for path, weight in model.named_parameters(remove_duplicate=False):
        if (table := tables.get(id(weight))) is None:
            continue
        if is_average:
            raise RuntimeError(
                f"AveragedModel cannot average the keyed table {table.index.name!r}, whose rows "
                "come and go. Wrap only the other modules"
            )
        is_own = table.ranks.group is not None or path in wrapper.parameters_to_ignore
        if not is_own and wrapper.process_group.size() > 1:
            if weight.requires_grad:
                refuse_replication("DistributedDataParallel", table)
            table.is_replicated = True
        wrapper.parameters_to_ignore.add(path)
