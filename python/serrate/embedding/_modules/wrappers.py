"""Refuses the wrappers of models that would spoil fused tables.

Data-parallel ones exchange `.grad`, which a fused update never has. So each rank's copy would learn
from its own batches alone, until it is overwritten.
"""

import sys
import weakref
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from serrate._core.torch_internals import never_compiled


class Wrappers:
    """The wrappers around one module. A module that is frozen now may be thawed later."""

    def __init__(self) -> None:
        self._replicating: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._averaging: weakref.WeakSet[Any] = weakref.WeakSet()
        #: FSDP2 shards a module without wrapping it.
        self.is_sharded = False
        self.are_any = False

    def add(self, wrapper: nn.Module | None) -> None:
        self.are_any = True
        if wrapper is None:
            self.is_sharded = True
        else:
            is_average = isinstance(wrapper, AveragedModel)
            (self._averaging if is_average else self._replicating).add(wrapper)

    def check(self, trains: bool) -> None:
        if trains and self.is_sharded:
            refuse_replication("fully_shard")
        for wrapper in self._replicating if trains else ():
            refuse_replication(type(wrapper).__name__)
        if any(getattr(average, "use_buffers", False) for average in self._averaging):
            raise RuntimeError(
                "AveragedModel(use_buffers=True) averages the bytes of INT8 tables, which destroys "
                "their scales. Use float tables, or use_buffers=False"
            )


def refuse_replication(wrapper: str) -> None:
    raise RuntimeError(
        f"{wrapper} would lose the updates of a SplitTableBatchedEmbeddingBagsCodegen, whose fused "
        "optimizer leaves no gradient to exchange. Shard its tables with TorchRec's "
        "DistributedModelParallel, or use DenseTableBatchedEmbeddingBagsCodegen. If each rank has "
        f"tables of its own, have {wrapper} ignore the module's parameters and buffers"
    )


def is_sharded(value: object) -> bool:
    """Whether `fully_shard` is putting a parameter of its own in the place of ours."""
    dtensors = sys.modules.get("torch.distributed.tensor")
    if dtensors is None or not isinstance(value, dtensors.DTensor):
        return False
    return value.numel() > 0 or value.device_mesh.size() > 1


_modules: "weakref.WeakSet[Any]" = weakref.WeakSet()


def guard(module: nn.Module) -> None:
    """From now on, calls `module._wrapped_by` with each wrapper that is put around it."""
    _modules.add(module)
    _watch_registrations()


@cache
def _watch_registrations() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_registration)


@never_compiled
def _on_registration(parent: Any, name: str, child: nn.Module | None) -> None:
    """DDP overwrites every rank's tables with the first's while it is built, so this acts then."""
    is_average = isinstance(parent, AveragedModel)
    is_replicating = isinstance(parent, DistributedDataParallel) or name == "_fsdp_wrapped_module"
    if child is None or not (is_average or is_replicating):
        return
    if is_replicating and parent.process_group.size() == 1:
        return
    ignored = () if is_average else getattr(child, "_ddp_params_and_buffers_to_ignore", ())
    # `replicate` hands DDP a list of parameters, so those tell what is wrapped.
    wrapped = {id(each) for path, each in child.named_parameters() if path not in ignored}
    wrapped -= {id(each) for each in getattr(parent, "_ignored_params", ())}
    for module in list(_modules):
        is_affected = not is_average or module.weights_dev.dtype == torch.uint8
        if is_affected and id(module.placeholder_autograd_tensor) in wrapped:
            module._wrapped_by(parent)
