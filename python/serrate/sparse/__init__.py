"""FBGEMM's two modules that permute pooled embeddings. The ops are in `docs/sparse.md`."""

from collections.abc import Collection, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from serrate._core.constants import ModuleWithConstants
from serrate.sparse import _ops  # noqa: F401  It registers the ops.

__all__ = ["PermutePooledEmbeddings", "PermutePooledEmbeddingsSplit"]

_Device = torch.device | str | None


def _lists(dims: Sequence[int], permute: Sequence[int], device: _Device) -> dict[str, Tensor]:
    """Under FBGEMM's names, and in the order of its `state_dict`."""
    if sorted(permute) != list(range(len(dims))):
        raise ValueError(
            f"permute must hold each of the numbers from 0 to {len(dims) - 1} once, got {permute}"
        )
    lists = {
        "_offset_dim_list": [0, *accumulate(dims)],
        "_permute": permute,
        "_inv_permute": sorted(range(len(permute)), key=permute.__getitem__),
        "_inv_offset_dim_list": [0, *accumulate(dims[feature] for feature in permute)],
    }
    return {
        name: torch.tensor(values, dtype=torch.int64, device=device)
        for name, values in lists.items()
    }


@torch.fx.wrap
def _permute(
    embs: Tensor, offsets: Tensor, permute: Tensor, inv_offsets: Tensor, inv_permute: Tensor
) -> Tensor:
    device = embs.device
    return torch.ops.serrate.permute_pooled_embs_auto_grad(
        embs, offsets.to(device), permute.to(device), inv_offsets.to(device), inv_permute.to(device)
    )


class PermutePooledEmbeddingsSplit(ModuleWithConstants):
    """Feature `j` of the output is feature `permute[j]` of a `[B, sum(embs_dims)]` input."""

    _offset_dim_list: Tensor
    _permute: Tensor
    _inv_offset_dim_list: Tensor
    _inv_permute: Tensor

    def __init__(
        self, embs_dims: Sequence[int], permute: Sequence[int], device: _Device = None
    ) -> None:
        super().__init__()
        for name, tensor in _lists(embs_dims, permute, device).items():
            self.register_buffer(name, tensor)

    def _constant_names(self) -> Collection[str]:
        return "_offset_dim_list", "_permute", "_inv_permute", "_inv_offset_dim_list"

    def forward(self, pooled_embs: Tensor) -> Tensor:
        offsets, inv_offsets = self._offset_dim_list, self._inv_offset_dim_list
        return _permute(pooled_embs, offsets, self._permute, inv_offsets, self._inv_permute)


class PermutePooledEmbeddings:
    """The same as a plain callable, which adds nothing to its owner's `state_dict`."""

    def __init__(
        self, embs_dims: Sequence[int], permute: Sequence[int], device: _Device = None
    ) -> None:
        lists = _lists(embs_dims, permute, device).values()
        self._offset_dim_list, self._permute, self._inv_permute, self._inv_offset_dim_list = lists

    def __call__(self, pooled_embs: Tensor) -> Tensor:
        offsets, inv_offsets = self._offset_dim_list, self._inv_offset_dim_list
        return _permute(pooled_embs, offsets, self._permute, inv_offsets, self._inv_permute)
