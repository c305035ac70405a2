"""The module whose tables are an ordinary parameter."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from serrate.embedding._modules import storage
from serrate.embedding._modules.base import EmbeddingModule, default_device
from serrate.embedding._modules.enums import (
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
    SparseType,
)
from serrate.embedding._modules.layout import Layout, Part
from serrate.embedding._modules.lookup import Lookup, Tensors
from serrate.embedding._modules.offered import FLOATS, refuse, refuse_unless
from serrate.embedding._modules.portable import PortableLookup
from serrate.embedding._modules.portable import look_up as look_up_portably
from serrate.embedding._modules.segments import lay_out_segments


class DenseTableBatchedEmbeddingBagsCodegen(EmbeddingModule):
    """Many embedding tables in one flat parameter, `weights`, for any PyTorch optimizer.

    `embedding_specs` has the `(rows, dim)` of each table. `docs/training.md` has the rest.
    """

    _portable: PortableLookup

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

        self.embedding_specs = embedding_specs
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
            weights = self.weights
            return look_up_portably(
                self._portable,
                weights,
                [weights, weights],
                None,
                self.bounds_check_warning,
                indices,
                offsets,
                lay_out_segments(offsets, sizes, self._feature_dims, self._is_pooled),
                per_sample_weights if self._is_pooled else None,
                feature_requires_grad,
                None,
                self.output_dtype,
            )
        return self._look_up(indices, offsets, per_sample_weights, feature_requires_grad, sizes)

    def split_embedding_weights(self) -> list[Tensor]:
        return storage.split(self._parts[0], lambda name: self.weights)

    def _tensors(self) -> Tensors:
        weights = self._tensor("weights")
        return Tensors(weights, [weights, weights], None, self._tensor("bounds_check_warning"))

    def _table_names(self) -> list[str]:
        return ["weights"]

    def _new_lookup(self) -> Lookup:
        lookup = super()._new_lookup()
        # There it costs no wait, so a bad id raises as in `nn.EmbeddingBag`.
        lookup.is_fatal |= self.current_device.type == "cpu" and lookup.faults is not None
        return lookup

    def _initialise(self, names: Collection[str]) -> None:
        super()._initialise([name for name in names if name != "weights"])
        if "weights" in names:
            self.weights.detach().normal_()
