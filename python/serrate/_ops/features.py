import torch
from torch import Tensor

from serrate._registry import many_outputs_op


def _fake_bucketized(values: list[Tensor], boundaries: list[Tensor]) -> list[Tensor]:
    return [column.new_empty(column.numel(), dtype=torch.int64) for column in values]


def _fake_uint64_mod(values: list[Tensor], mods: Tensor) -> list[Tensor]:
    return [column.new_empty(column.shape, dtype=torch.int64) for column in values]


many_outputs_op("fused_bucketized", _fake_bucketized)
many_outputs_op("fused_uint64_mod", _fake_uint64_mod)
