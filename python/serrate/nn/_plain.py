"""A lookup in PyTorch's own ops, for whatever cannot use our kernels.

That is `torch.export`, `torch.func`, float64 and the `meta` device. Gradients are dense here.
"""

import torch
from torch import Tensor
from torch.nn import functional

from serrate.nn._inputs import Bags
from serrate.nn._specs import Pooling


def look_up(weight: Tensor, bags: Bags, pooling: Pooling) -> Tensor:
    """Returns a row for each bag, or without pooling for each id."""
    ids = bags.ids.flatten()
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
    counts = functional.pad(is_real.cumsum(0), (1, 0))[offsets].diff()
    return sums / counts.clamp(min=1)[:, None]
