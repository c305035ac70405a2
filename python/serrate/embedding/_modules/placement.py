"""Where a split module's tables and states live, from its arguments."""

from collections.abc import Sequence

import torch

from serrate.embedding._modules.enums import (
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    SparseType,
)
from serrate.embedding._modules.layout import Layout, Part, require
from serrate.embedding._modules.offered import FLOATS, refuse_unless
from serrate.embedding._modules.optimizers import OPTIMIZERS

_DEVICE, _MANAGED, _CACHED, _HOST = (
    EmbeddingLocation.DEVICE,
    EmbeddingLocation.MANAGED,
    EmbeddingLocation.MANAGED_CACHING,
    EmbeddingLocation.HOST,
)

Spec = tuple[int, int, EmbeddingLocation, ComputeDevice]


def locations_of(specs: Sequence[Spec]) -> list[EmbeddingLocation]:
    locations = [EmbeddingLocation(location) for _, _, location, _ in specs]
    devices = {ComputeDevice(device) for *_, device in specs}
    require(len(devices) == 1, "Heterogenous compute_devices are NOT supported!")
    (device,) = devices
    refuse_unless("ComputeDevice", device, [ComputeDevice.CPU, ComputeDevice.CUDA])
    for location in locations:
        if device == ComputeDevice.CPU:
            require(location == _HOST, "ComputeDevice.CPU is only for EmbeddingLocation.HOST!")
        else:
            require(location != _HOST, "EmbeddingLocation.HOST doesn't work for CUDA device!")
            refuse_unless("EmbeddingLocation", location, [_DEVICE, _MANAGED, _CACHED])
    return locations


def parts_of(
    layout: Layout,
    locations: list[EmbeddingLocation],
    precision: SparseType,
    optimizer: EmbOptimType,
    uvm_non_rowwise_momentum: bool,
) -> list[Part]:
    require(
        optimizer not in (EmbOptimType.SGD, EmbOptimType.ROWWISE_ADAGRAD),
        f"Optimizer {optimizer} is deprecated in the CPU + GPU modes.",
    )
    refuse_unless("optimizer", optimizer, list(OPTIMIZERS))
    refuse_unless("weights_precision", precision, (*FLOATS, SparseType.INT8))
    if optimizer == EmbOptimType.NONE:
        require(
            set(locations) <= {_DEVICE, _HOST},
            "OptimType.NONE supports only EmbeddingLocation.DEVICE",
        )
        require(
            len(set(layout.dims)) == 1, "OptimType.NONE does not support mixed embedding dimension"
        )
        require(precision in FLOATS, "OptimType.NONE does not support INT8 tables")

    def place(location: EmbeddingLocation, is_per_row: bool) -> EmbeddingLocation:
        if location == _HOST:
            return _HOST
        stays_on_device = is_per_row or (location == _DEVICE and not uvm_non_rowwise_momentum)
        return _DEVICE if stays_on_device else _MANAGED

    parts = [Part.of("weights", precision.as_dtype(), layout, locations)]
    for number, is_per_row in enumerate(OPTIMIZERS[optimizer].states, 1):
        placements = [place(location, is_per_row) for location in locations]
        parts.append(Part.of(f"momentum{number}", torch.float32, layout, placements, is_per_row))
    return parts
