"""FBGEMM's two modules that permute pooled embeddings. The ops are in `serrate.ops`."""

from collections.abc import Collection, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from serrate._core.constants import ModuleWithConstants
from serrate.sparse import _ops  # noqa: F401  It registers the ops.

__all__ = ["PermutePooledEmbeddings", "PermutePooledEmbeddingsSplit", "permute_pooled_embs"]

_Device = torch.device | str | None


def _lists(dims: Sequence[int], permute: Sequence[int], device: _Device) -> dict[str, Tensor]:
    """Makes the op's four lists, under FBGEMM's names and in the order of its `state_dict`."""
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
def permute_pooled_embs(
    embs: Tensor, offsets: Tensor, permute: Tensor, inv_offsets: Tensor, inv_permute: Tensor
) -> Tensor:
    """Runs the op of this name, with the four lists copied to the device of `embs`.

    An FX trace of either class calls this function, and a pickle of that trace names it.
    """
    device = embs.device
    return torch.ops.serrate.permute_pooled_embs_auto_grad(
        embs, offsets.to(device), permute.to(device), inv_offsets.to(device), inv_permute.to(device)
    )


_permute = permute_pooled_embs  # Traces that were pickled in stored format 1 use this name.


class PermutePooledEmbeddingsSplit(ModuleWithConstants):
    """Reorders the features of pooled embeddings, `[B, sum(embs_dims)]`. It has a gradient.

    The result has the input's shape and dtype. The lists are buffers, under FBGEMM's names.

    Args:
        embs_dims: The width of each feature of the input.
        permute: Feature `j` of the output is feature `permute[j]` of the input. It must name each
            feature once.
        device: Where to keep the lists. A call on another device copies them there.

    Example:
        >>> PermutePooledEmbeddingsSplit([1, 2], [1, 0])(tensor([[1.0, 2, 3]]))
        tensor([[2., 3., 1.]])
    """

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
        return permute_pooled_embs(
            pooled_embs, offsets, self._permute, inv_offsets, self._inv_permute
        )


class PermutePooledEmbeddings:
    """The same as `PermutePooledEmbeddingsSplit`, but a plain callable and not a module.

    So it adds nothing to its owner's `state_dict`.

    Args:
        embs_dims: The width of each feature of the input.
        permute: Feature `j` of the output is feature `permute[j]` of the input. It must name each
            feature once.
        device: Where to keep the lists. A call on another device copies them there.

    Example:
        >>> PermutePooledEmbeddings([1, 2], [1, 0])(tensor([[1.0, 2, 3]]))
        tensor([[2., 3., 1.]])
    """

    def __init__(
        self, embs_dims: Sequence[int], permute: Sequence[int], device: _Device = None
    ) -> None:
        lists = _lists(embs_dims, permute, device).values()
        self._offset_dim_list, self._permute, self._inv_permute, self._inv_offset_dim_list = lists

    def __call__(self, pooled_embs: Tensor) -> Tensor:
        offsets, inv_offsets = self._offset_dim_list, self._inv_offset_dim_list
        return permute_pooled_embs(
            pooled_embs, offsets, self._permute, inv_offsets, self._inv_permute
        )
