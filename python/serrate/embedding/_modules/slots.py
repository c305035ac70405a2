"""The buffers and parameters of FBGEMM's two modules, in the order of their `state_dict`s."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from serrate.embedding._modules import allocation
from serrate.embedding._modules.layout import Layout, Part
from serrate.embedding._modules.optimizers import OPTIMIZERS
from serrate.embedding._modules.state import Slot, constant
from serrate.embedding.enums import EmbOptimType


class TensorNames(NamedTuple):
    """The names of the tensors that a call takes from its module."""

    #: They fill the fields of `Parts`.
    parts: list[str]
    #: A buffer that has weights in it, and so has their dtype.
    filled: str
    is_filled_on_host: bool
    source: str
    step_count: str | None

    @classmethod
    def of(cls, layout: Layout) -> "TensorNames":
        if (optimizer := layout.config.optimizer) is None:
            return cls(["weights", "weights"], "weights", False, "weights", None)
        weights = layout.parts[0]
        is_on_host = weights.host_size > 0 and weights.device_size == 0
        return cls(
            parts=[
                name for part in layout.parts for name in (part.device_buffer, part.host_buffer)
            ],
            filled=weights.host_buffer if is_on_host else weights.device_buffer,
            is_filled_on_host=is_on_host,
            source=weights.buffer_of(0)
            if optimizer == EmbOptimType.NONE
            else "placeholder_autograd_tensor",
            step_count="iter" if OPTIMIZERS[optimizer].counts_steps else None,
        )


def slots_of(layout: Layout) -> Iterator[Slot]:
    dim_offsets = constant("D_offsets", layout.dim_offsets, torch.int32)
    first_keys = constant(
        "hash_size_cumsum", [*layout.per_feature(layout.keys.first_keys), layout.keys.num_rows]
    )
    feature_dims = constant("feature_dims", layout.feature_dims)._replace(is_on_cpu=True)
    if (optimizer := layout.config.optimizer) is None:
        (part,) = layout.parts
        yield Slot(
            "weights",
            (part.device_size,),
            part.dtype,
            Tensor.normal_,
            is_learned=True,
            is_parameter=True,
        )
        yield from (dim_offsets, feature_dims, first_keys)
        yield constant("weights_offsets", layout.per_feature(part.starts))
        yield Slot("bounds_check_warning", (1,), is_saved=False)
        return
    yield Slot("placeholder_autograd_tensor", (0,), torch.float32, is_parameter=True)
    yield from (
        dim_offsets,
        first_keys,
        constant("rows_per_table", layout.per_feature(layout.rows)),
    )
    yield from (Slot("bounds_check_warning", (1,)), feature_dims)
    for part in layout.parts:
        yield constant(f"{part.name}_offsets", layout.per_feature(part.starts))
        yield constant(f"{part.name}_placements", layout.per_feature(part.locations), torch.int32)
        yield from _buffers_of(part, layout)
    counts_steps = OPTIMIZERS[optimizer].counts_steps
    yield Slot("iter", (1,), is_learned=counts_steps, is_saved=counts_steps)


def _buffers_of(part: Part, layout: Layout) -> Iterator[Slot]:
    for name, size in part.sizes.items():
        has_gradient = layout.config.optimizer == EmbOptimType.NONE and name == part.buffer_of(0)
        yield Slot(
            name,
            (layout.keys.num_rows, layout.dims[0]) if has_gradient else (size,),
            part.dtype,
            fill=partial(allocation.refill, part, layout, name),
            # Tables without a row have their device in the device's buffer.
            is_learned=size > 0 or (name == "weights_dev" and not part.host_size),
            is_on_host=name.endswith("uvm") and not allocation.is_in_hbm(part, layout),
            is_parameter=has_gradient
            or (name.endswith("host") and size > 0 and part.dtype.is_floating_point),
        )
