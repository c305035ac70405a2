"""A lookup in PyTorch's own ops, for whatever cannot use our kernels.

That is `torch.export`, `torch.func`, float64 and the `meta` device. Gradients are dense here.
"""

import torch
from torch import Tensor
from torch.nn import functional

from serrate._core.torch_internals import are_functorch_transforms_active
from serrate.nn._inputs import Bags
from serrate.nn._keyed.table import KeyedWeight
from serrate.nn._specs import Pooling


def look_up(weight: Tensor, bags: Bags, pooling: Pooling, keyed: KeyedWeight | None) -> Tensor:
    """Returns a row for each bag, or without pooling for each id."""
    ids = bags.ids.flatten()
    is_real = is_counted = ids != -1
    if keyed is not None:
        padding = keyed.table.padding_id
        is_counted = torch.ones_like(is_real) if padding is None else ids.long() != padding
        ids = _rows_of(keyed, ids).where(is_counted, -1)
        is_real = ids != -1
    ids = ids * is_real
    if pooling is None:
        return functional.embedding(ids, weight).where(is_real[:, None], 0)
    if bags.offsets is None:
        length = bags.ids.shape[1] if bags.ids.dim() == 2 else 1
        offsets = torch.arange(bags.batch_size + 1, dtype=ids.dtype, device=ids.device) * length
    else:
        offsets = (bags.offsets - bags.base).to(ids.dtype)
    factors = is_real if bags.weights is None else bags.weights.flatten().where(is_real, 0)
    sums = functional.embedding_bag(
        ids, weight, offsets[:-1], mode="sum", per_sample_weights=factors.to(weight.dtype)
    )
    if pooling == "sum":
        return sums
    counts = functional.pad(is_counted.cumsum(0), (1, 0))[offsets].diff()
    return sums / counts.clamp(min=1)[:, None]


def _rows_of(table: KeyedWeight, ids: Tensor) -> Tensor:
    if ids.is_meta:
        return ids.long()
    if table.training and are_functorch_transforms_active():
        raise RuntimeError("a keyed table cannot admit ids under torch.func. Call eval() first")
    return table.find(ids)
