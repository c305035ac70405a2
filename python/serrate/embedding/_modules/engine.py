"""What all calls of a module share, and what each call brings."""

import warnings
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from serrate.embedding._modules.cache import Cache
from serrate.embedding._modules.flag import HostFlag
from serrate.embedding._modules.history import History
from serrate.embedding._modules.layout import Layout
from serrate.embedding._modules.ops import Batch, LayoutArgs, Parts
from serrate.embedding._modules.optimizers import OPTIMIZERS, FusedOptimizer
from serrate.embedding._modules.variable_batch import Segments, lay_out_segments
from serrate.embedding.enums import EmbOptimType


class CallArgs(NamedTuple):
    """All that a call has besides its batch.

    It keeps the module's tensors, since `functional_call` puts others back before backward.
    """

    layout: LayoutArgs
    parts: Parts
    #: The tables train if autograd asks for the gradient of this parameter.
    source: Tensor
    #: Only an optimizer that counts its steps has this.
    step_count: Tensor | None
    fault_count: Tensor
    output_dtype: int
    feature_requires_grad: Tensor | None
    total_unique_indices: int | None


def _new_flag(purpose: str, device: torch.device) -> HostFlag:
    return HostFlag(device)


class Engine:
    """A layout at work on one device. It is made anew for each device, and is never saved."""

    def __init__(
        self,
        layout: Layout,
        device: torch.device,
        optimizer: FusedOptimizer | None = None,
        cache: Cache | None = None,
        flag_for: Callable[[str, torch.device], HostFlag] = _new_flag,
    ) -> None:
        config = layout.config
        self.layout, self.device, self.optimizer, self.cache = layout, device, optimizer, cache
        self.is_dense = config.optimizer is None
        self.is_sparse = config.optimizer == EmbOptimType.NONE
        self.is_fused = not (self.is_dense or self.is_sparse)
        self.optimizer_code = OPTIMIZERS[config.optimizer or EmbOptimType.NONE].code
        self.pooling_mode = int(config.pooling_mode)

        mode = config.bounds_check_mode.name
        warns = mode.endswith("WARNING")
        # On the CPU it costs no wait, so the dense module raises for a bad id as PyTorch's does.
        self.is_fatal = mode.endswith("FATAL") or (warns and self.is_dense and device.type == "cpu")
        #: Otherwise a bad id means row 0, as in FBGEMM.
        self.reports_faults = self.is_fatal or warns
        self.faults = flag_for("faults", device) if warns else None
        self.lost_rows = flag_for("lost rows", device) if self.is_sparse else None

        #: It is zero for each feature whose table is frozen, if there is such a table.
        self.is_trained: Tensor | None = None
        self.history = History()
        #: The layout for each dtype that the weights have had.
        self.layouts: dict[torch.dtype, LayoutArgs] = {}

    def add_layout(self, dtype: torch.dtype) -> LayoutArgs:
        layout = self.layouts[dtype] = self.layout.for_dtype(dtype).on_device(self.device)
        return layout

    def set_trainable(self, tables: Collection[int], is_trainable: bool) -> None:
        """Serves TorchRec, which shows each table as a parameter of its own."""
        assert self.optimizer is not None
        old = self.optimizer.frozen_tables
        self.optimizer.frozen_tables = old.difference(tables) if is_trainable else old.union(tables)
        if self.optimizer.frozen_tables != old:
            self.follow_frozen_tables()

    def follow_frozen_tables(self) -> None:
        frozen = self.optimizer.frozen_tables if self.optimizer else ()
        is_trained = [table not in frozen for table in self.layout.table_of]
        self.is_trained = (
            torch.tensor(is_trained, dtype=torch.int32, device=self.device) if frozen else None
        )

    def segments_of(self, offsets: Tensor, batch_sizes: list[list[int]] | None) -> Segments:
        return lay_out_segments(
            offsets, batch_sizes, self.layout.feature_dims, self.layout.is_pooled
        )

    def batch_of(
        self,
        ids: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        segments: Segments,
        is_placed: bool = False,
    ) -> Batch:
        weights = weights if self.layout.is_pooled else None
        options = is_placed, self.pooling_mode, self.reports_faults
        return Batch(ids, offsets, weights, *segments, *options)

    def report_earlier_faults(self) -> None:
        if self.lost_rows is not None and self.lost_rows.take():
            raise RuntimeError(
                "an earlier batch had more distinct rows than its total_unique_indices, so its "
                "gradient lacked the last of them"
            )
        if self.faults is not None and self.faults.take():
            warnings.warn(
                "an earlier batch had ids or offsets out of range. Such ids read zeros and train "
                "nothing, and such offsets are clamped. bounds_check_warning counts them, and "
                "BoundsCheckMode.FATAL names them",
                stacklevel=1,
            )
