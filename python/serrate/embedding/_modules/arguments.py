"""Checks the modules' arguments as FBGEMM does, with its messages."""

from collections.abc import Sequence
from operator import index

import torch

from serrate.embedding._modules.layout import TablesConfig
from serrate.embedding._modules.offered import FLOATS, refuse_unless, require
from serrate.embedding._modules.optimizers import OPTIMIZERS
from serrate.embedding.enums import (
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    SparseType,
)

_ON_A_GPU = EmbeddingLocation.DEVICE, EmbeddingLocation.MANAGED, EmbeddingLocation.MANAGED_CACHING


class _Default(float):
    """Tells a default from the same number that a caller has given."""


DEFAULT_MOMENTUM: float = _Default(0.9)


def momentum_for(optimizer: EmbOptimType, momentum: float) -> float:
    """SGD refuses a momentum, but not the default one."""
    is_unset = momentum is DEFAULT_MOMENTUM and optimizer == EmbOptimType.EXACT_SGD
    return 0.0 if is_unset else float(momentum)


def checked_specs(
    specs: Sequence[tuple[int, int, EmbeddingLocation, ComputeDevice]],
) -> list[tuple[int, int, EmbeddingLocation]]:
    """Returns each table's rows, width and location."""
    devices = {ComputeDevice(device) for *_, device in specs}
    require(len(devices) <= 1, "Heterogenous compute_devices are NOT supported!")
    for device in devices:
        refuse_unless("ComputeDevice", device, [ComputeDevice.CPU, ComputeDevice.CUDA])
    checked = [
        (index(rows), index(dim), EmbeddingLocation(location)) for rows, dim, location, _ in specs
    ]
    for *_, location in checked:
        is_on_cpu = location == EmbeddingLocation.HOST
        if ComputeDevice.CPU in devices:
            require(is_on_cpu, "ComputeDevice.CPU is only for EmbeddingLocation.HOST!")
        else:
            require(not is_on_cpu, "EmbeddingLocation.HOST doesn't work for CUDA device!")
            refuse_unless("EmbeddingLocation", location, _ON_A_GPU)
    return checked


def checked_map(feature_table_map: Sequence[int] | None) -> list[int] | None:
    return None if feature_table_map is None else [*map(index, feature_table_map)]


def check_optimizer(config: TablesConfig) -> None:
    """Checks that we offer the optimizer, and that it can train these tables."""
    optimizer = config.optimizer
    require(
        optimizer not in (EmbOptimType.SGD, EmbOptimType.ROWWISE_ADAGRAD),
        f"Optimizer {optimizer} is deprecated in the CPU + GPU modes.",
    )
    refuse_unless("optimizer", optimizer, list(OPTIMIZERS))
    refuse_unless("weights_precision", config.precision, (*FLOATS, SparseType.INT8))
    if optimizer == EmbOptimType.NONE:
        require(
            all(
                location in (EmbeddingLocation.DEVICE, EmbeddingLocation.HOST)
                for *_, location in config.specs
            ),
            "OptimType.NONE supports only EmbeddingLocation.DEVICE",
        )
        require(
            len({dim for _, dim, _ in config.specs}) <= 1,
            "OptimType.NONE does not support mixed embedding dimension",
        )
        require(config.precision in FLOATS, "OptimType.NONE does not support INT8 tables")


def check_index_type(name: str, dtype: torch.dtype) -> None:
    if dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be torch.int32 or torch.int64, but got {dtype}")
