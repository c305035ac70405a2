"""The module whose tables are an ordinary parameter."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from serrate._ops.embedding.training import dense_gradient
from serrate._tbe import storage
from serrate._tbe.base import EmbeddingModule, default_device
from serrate._tbe.enums import BoundsCheckMode, EmbeddingLocation, PoolingMode, SparseType
from serrate._tbe.layout import Layout, Part
from serrate._tbe.lookup import Request, look_up
from serrate._tbe.offered import FLOATS, refuse, refuse_unless


class DenseTableBatchedEmbeddingBagsCodegen(EmbeddingModule):
    """Many embedding tables in one flat parameter, `weights`, for any PyTorch optimizer.

    `embedding_specs` has the `(rows, dim)` of each table. `docs/training.md` has the rest.
    """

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
        precision = SparseType(weights_precision)
        refuse_unless("weights_precision", precision, FLOATS)
        layout = Layout(embedding_specs, feature_table_map, pooling_mode)
        placements = [EmbeddingLocation.DEVICE] * len(layout.rows)
        part = Part.of("weights", precision.as_dtype(), layout, placements)
        device = default_device(use_cpu)
        super().__init__(layout, [part], SparseType(output_dtype), BoundsCheckMode.WARNING, device)

        self.embedding_specs, self.weights_precision = embedding_specs, precision
        self.use_cpu, self.use_mtia = use_cpu, False
        size = part.sizes["weights_dev"]
        self.weights_physical_offsets = [*part.offsets, size]
        self.weights = nn.Parameter(torch.randn(size, dtype=part.dtype, device=device))
        self._describe("D_offsets", layout.dim_offsets, torch.int32)
        self._describe("feature_dims", layout.feature_dims)
        self._describe(
            "hash_size_cumsum", [*layout.per_feature(layout.first_rows), self.total_hash_size]
        )
        self._describe("weights_offsets", layout.per_feature(part.offsets))
        self._add_zeros("bounds_check_warning", 1, is_saved=False)

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> Tensor:
        """Returns `[B, total_D]`; `[N, D]` if unpooled; and 1-D if the batch size varies."""
        options = per_sample_weights, feature_requires_grad, batch_size_per_feature_per_rank
        weights = self.weights
        return look_up(self, weights, [weights, weights], indices, offsets, *options)

    def split_embedding_weights(self) -> list[Tensor]:
        return storage.split(self._parts[0], lambda name: self.weights)

    def reset_parameters(self) -> None:
        self.weights.detach().normal_()
        self.bounds_check_warning.zero_()

    def _begin_step(self, will_train: bool) -> None:
        return None

    def _train(
        self,
        request: Request,
        sample_weights: Tensor | None,
        buffers: list[Tensor],
        cache: list[Tensor],
        num_distinct: int | None,
    ) -> Tensor:
        return dense_gradient(*request, sample_weights, buffers[0])
