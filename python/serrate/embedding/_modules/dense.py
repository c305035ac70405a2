"""The module whose tables are an ordinary parameter."""

from collections.abc import Sequence
from operator import index

import torch
from torch import Tensor, nn

from serrate.embedding._modules.arguments import checked_map
from serrate.embedding._modules.base import EmbeddingModule, default_device
from serrate.embedding._modules.layout import Layout, TablesConfig
from serrate.embedding._modules.offered import FLOATS, refuse, refuse_unless
from serrate.embedding._modules.ops import Parts
from serrate.embedding._modules.portable import StoredTables
from serrate.embedding._modules.portable import look_up as look_up_portably
from serrate.embedding._modules.state import register
from serrate.embedding._modules.variable_batch import lay_out_segments
from serrate.embedding.enums import (
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
    SparseType,
)


class DenseTableBatchedEmbeddingBagsCodegen(EmbeddingModule):
    """Many embedding tables in one flat parameter, `weights`, for any PyTorch optimizer.

    The weights start as standard normal values, and `backward` gives them a dense gradient.

    Args:
        embedding_specs: The `(rows, dim)` of each table.
        feature_table_map: Each feature's table. By default, feature `i` has table `i`.
        weights_precision: FP32, FP16 or BF16.
        pooling_mode: What a lookup makes of the rows of a bag.
        use_cpu: Whether the tables are on the CPU, and not on the current GPU.
        output_dtype: FP32, FP16, BF16, or INT8 for a pooled output without a gradient.

    Example:
        >>> from serrate.embedding import DenseTableBatchedEmbeddingBagsCodegen
        >>> tables = DenseTableBatchedEmbeddingBagsCodegen([(10, 4), (20, 2)], use_cpu=True)
        >>> tables(torch.tensor([1, 2, 19]), torch.tensor([0, 2, 3])).shape
        torch.Size([1, 6])
    """

    weights: nn.Parameter
    _stored_tables: StoredTables

    def __init__(
        self,
        embedding_specs: Sequence[tuple[int, int]],
        feature_table_map: Sequence[int] | None = None,
        weights_precision: SparseType = SparseType.FP32,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        use_cpu: bool = False,
        output_dtype: SparseType = SparseType.FP32,
        use_mtia: bool = False,
    ) -> None:
        refuse(use_mtia=use_mtia)
        refuse_unless("weights_precision", SparseType(weights_precision), FLOATS)
        config = TablesConfig(
            specs=[
                (index(rows), index(dim), EmbeddingLocation.DEVICE) for rows, dim in embedding_specs
            ],
            feature_table_map=checked_map(feature_table_map),
            precision=SparseType(weights_precision),
            pooling_mode=PoolingMode(pooling_mode),
            bounds_check_mode=BoundsCheckMode.WARNING,
        )
        super().__init__(Layout(config), SparseType(output_dtype), default_device(use_cpu))

        self.embedding_specs, self.use_cpu, self.use_mtia = embedding_specs, use_cpu, False
        (part,) = self._layout.parts
        self.weights_physical_offsets = [*part.starts, part.device_size]
        for slot in self._state.slots.values():
            register(self, slot, self.current_device)
        self._settle()

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> Tensor:
        """Returns `[B, total_D]`; `[N, D]` if unpooled; and 1-D if the batch size varies."""
        sizes = batch_size_per_feature_per_rank
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return look_up_portably(
                self._stored_tables,
                Parts(self.weights, self.weights, None, None, None, None),
                lay_out_segments(offsets, sizes, self._feature_dims, self._is_pooled),
                self.weights,
                None,
                self.bounds_check_warning,
                indices,
                offsets,
                per_sample_weights if self._is_pooled else None,
                feature_requires_grad,
                None,
                self.output_dtype,
            )
        return self._look_up(indices, offsets, per_sample_weights, feature_requires_grad, sizes)
