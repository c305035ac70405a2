"""Allocates the weights and the optimizer's states, where a program can step in as in FBGEMM.

FBGEMM has no starting value for Adagrad's accumulator. Programs such as TorchEasyRec give it one by
replacing `apply_split_helper` in its training module, so a replacement there allocates for us too.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from serrate.embedding._modules import storage
from serrate.embedding._modules.layout import Layout, Part
from serrate.embedding._modules.offered import require
from serrate.embedding.enums import EmbeddingLocation

UPSTREAM_MODULE = "fbgemm_gpu.split_table_batched_embeddings_ops_training"


class SplitState(NamedTuple):
    """The elements in each buffer of the weights or of a state, and where each table starts."""

    dev_size: int
    host_size: int
    uvm_size: int
    placements: list[EmbeddingLocation]
    offsets: list[int]


def apply_split_helper(
    persistent_state_fn: Callable[[str, Tensor], None],
    set_attr_fn: Callable[[str, Any], None],
    current_device: torch.device,
    use_cpu: bool,
    feature_table_map: Sequence[int],
    split: SplitState,
    prefix: str,
    dtype: torch.dtype,
    enforce_hbm: bool = False,
    make_dev_param: bool = False,
    dev_reshape: tuple[int, ...] | None = None,
    uvm_tensors_log: list[str] | None = None,
    uvm_host_mapped: bool = False,
    make_persistent: bool = False,
    preallocated_host_buffer: Tensor | None = None,
) -> None:
    """Hands zeroed buffers to `persistent_state_fn`, and parameters and lists to `set_attr_fn`."""
    for field, of_dtype in (("offsets", torch.int64), ("placements", torch.int32)):
        per_table = getattr(split, field)
        per_feature = [per_table[table] for table in feature_table_map]
        set_attr_fn(f"{prefix}_physical_{field}", per_table)
        persistent_state_fn(
            f"{prefix}_{field}", torch.tensor(per_feature, dtype=of_dtype, device=current_device)
        )

    def zeros(size: int) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=current_device)

    def hand_over(place: str, buffer: Tensor, is_parameter: bool) -> None:
        if is_parameter:
            set_attr_fn(f"{prefix}_{place}", nn.Parameter(buffer))
        else:
            persistent_state_fn(f"{prefix}_{place}", buffer)

    hand_over("dev", zeros(split.dev_size).view(dev_reshape or split.dev_size), make_dev_param)
    host = preallocated_host_buffer if split.host_size else None
    host = zeros(split.host_size) if host is None else host
    actual = host.shape, host.dtype, host.device, host.is_contiguous()
    require(
        actual == ((split.host_size,), dtype, current_device, True),
        f"the preallocated buffer for {prefix}_host must be {split.host_size} contiguous elements "
        f"of {dtype} on {current_device}, got {list(host.shape)} of {host.dtype} on {host.device}",
    )
    hand_over("host", host, len(host) > 0 and dtype.is_floating_point and not make_persistent)
    if enforce_hbm:
        hand_over("uvm", zeros(split.uvm_size), False)
    else:
        hand_over("uvm", storage.host_zeros(split.uvm_size, dtype, current_device), False)


def replacement() -> Callable[..., None] | None:
    """Returns what a program has put in the place of FBGEMM's `apply_split_helper`, or of ours."""
    namespace = getattr(sys.modules.get(UPSTREAM_MODULE), "__dict__", {})
    helper = namespace.get("apply_split_helper", apply_split_helper)
    is_original = helper is apply_split_helper or getattr(helper, "__globals__", None) is namespace
    return None if is_original else helper


def is_in_hbm(part: Part, layout: Layout) -> bool:
    """As in FBGEMM, `enforce_hbm` leaves the second state on the host."""
    return layout.config.enforce_hbm and part.name != "momentum2"


def allocate(
    part: Part, layout: Layout, device: torch.device, preallocated: Tensor | None = None
) -> dict[str, Tensor]:
    """Returns the three flat buffers of a part, by their names."""
    split = SplitState._make((*part.sizes.values(), part.locations, part.starts))
    use_cpu, enforce_hbm = EmbeddingLocation.HOST in part.locations, is_in_hbm(part, layout)
    made: dict[str, Any] = {}
    # A replacement that was written for an older FBGEMM lacks this argument.
    newer = {} if preallocated is None else {"preallocated_host_buffer": preallocated}
    helper: Callable[..., None] = replacement() or apply_split_helper
    helper(
        *(made.__setitem__, made.__setitem__, device, use_cpu, layout.table_of, split),
        *(part.name, part.dtype, enforce_hbm or device.type == "cpu", False, None, []),
        uvm_host_mapped=True,
        **newer,
    )
    return {name: made[name].detach() for name in part.sizes}


def refill(part: Part, layout: Layout, name: str, buffer: Tensor) -> None:
    """Gives one of those buffers the values that it was allocated with."""
    if replacement() and buffer.numel():
        buffer.view(-1).copy_(allocate(part, layout, torch.device("cpu"))[name])
    else:
        buffer.zero_()
