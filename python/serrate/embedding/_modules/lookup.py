"""A module's layout as the kernels read it, and the arguments of one lookup."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from serrate.embedding._modules.alarm import Alarm
from serrate.embedding._modules.cache import Cache
from serrate.embedding._modules.enums import SparseType
from serrate.embedding._modules.history import History
from serrate.embedding._modules.layout import Layout, Part
from serrate.embedding._modules.optimizers import Settings

#: In the place of an optimizer's code, for tables that get a dense gradient.
DENSE = -1
#: The `output_dtype` that has no gradient.
INT8 = SparseType.INT8.as_int()


class Tensors(NamedTuple):
    """A module's, at the time of a call. `functional_call` puts others back before backward."""

    #: The parameter whose gradient autograd must ask for, if the tables are to train.
    source: Tensor
    #: The device's and the host's for the weights, and then for each optimizer state.
    buffers: list[Tensor]
    #: Of steps, if the optimizer has a use for it.
    step_count: Tensor | None
    fault_count: Tensor


class Batch(NamedTuple):
    ids: Tensor
    offsets: Tensor
    #: Where batch sizes vary: the first bag of each segment, and where its output starts.
    segments: list[Tensor]
    output_size: int
    sample_weights: Tensor | None
    feature_requires_grad: Tensor | None
    num_distinct: int | None
    #: Whether the caller has said where in a buffer of its own the results go.
    is_placed: bool

    def cloned(self) -> "Batch":
        def clone(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.clone()

        return self._replace(
            ids=self.ids.clone(),
            offsets=self.offsets.clone(),
            segments=[each.clone() for each in self.segments],
            sample_weights=clone(self.sample_weights),
            feature_requires_grad=clone(self.feature_requires_grad),
        )


@dataclass(eq=False)
class Lookup:
    """What all calls of a module share. It is made anew for each device, and is never saved."""

    features: Tensor
    tables: Tensor
    shape: list[int]
    #: An optimizer's code, or `DENSE`.
    optimizer: int
    is_fatal: bool
    #: Rings for a bad id or offset, if those are to be warned of.
    faults: Alarm | None
    #: Rings if a sparse gradient has lost rows.
    lost_rows: Alarm | None = None
    settings: Settings | None = None
    cache: Cache | None = None
    #: Zero for each feature whose table is frozen, if there is one.
    is_trained: Tensor | None = None
    history: History = field(default_factory=History)

    @property
    def reports_faults(self) -> bool:
        """Otherwise a bad id means row 0, as in FBGEMM."""
        return self.is_fatal or self.faults is not None

    def check_alarms(self) -> None:
        if self.lost_rows is not None and self.lost_rows.has_rung():
            raise RuntimeError(
                "an earlier batch had more distinct rows than its total_unique_indices, so its "
                "gradient lacked the last of them"
            )
        if self.faults is not None and self.faults.has_rung():
            warnings.warn(
                "an earlier batch had ids or offsets out of range. Such ids read zeros and train "
                "nothing, and such offsets are clamped. bounds_check_warning counts them, and "
                "BoundsCheckMode.FATAL names them",
                stacklevel=1,
            )


def on_device(layout: Layout, parts: Sequence[Part], device: torch.device) -> tuple[Tensor, Tensor]:
    """A lookup's `features` and `tables`."""
    features, tables = layout.features(parts[0]), layout.tables(parts)
    return torch.tensor(features, device=device), torch.tensor(tables, device=device)
