"""Ops in plain PyTorch, for `python -m serrate`, the tests and the benchmarks to check against.

These trust their inputs, and share no code with the kernels.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor


def _dense_rows(offsets: Sequence[Tensor], max_lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Returns each dense position's row of the values, and whether it has one."""
    device = offsets[0].device
    items = torch.arange(offsets[0].numel() - 1, device=device)
    is_real = torch.ones_like(items, dtype=torch.bool)
    for level, max_length in zip(offsets, max_lengths, strict=True):
        level = torch.cat([level, level[-1:]]).long()  # Padding needs an item 0 to point at.
        starts, ends = level[items].unsqueeze(-1), level[items + 1].unsqueeze(-1)
        items = starts + torch.arange(max_length, device=device)
        is_real = is_real.unsqueeze(-1) & (items < ends)
        items = items * is_real
    return items, is_real


def jagged_to_padded_dense(
    values: Tensor, offsets: Sequence[Tensor], max_lengths: Sequence[int], padding_value: float = 0
) -> Tensor:
    rows, is_real = _dense_rows(offsets, max_lengths)
    dense = values.new_full((*rows.shape, *values.shape[1:]), padding_value)
    dense[is_real] = values[rows[is_real]]
    return dense


def dense_to_jagged(dense: Tensor, offsets: Sequence[Tensor], num_rows: int) -> Tensor:
    rows, is_real = _dense_rows(offsets, dense.shape[1:-1])
    is_real &= rows < num_rows
    values = dense.new_zeros(num_rows, dense.shape[-1])
    values[rows[is_real]] = dense[is_real]
    return values


def batched_dense_vec_jagged_2d_mul(v: Tensor, values: Tensor, offsets: Tensor) -> Tensor:
    """It needs at least one segment, and computes in the inputs' dtype."""
    batch_size, max_length = offsets.numel() - 1, v.shape[1]
    num_heads = len(v) // batch_size
    head_width = values.shape[1] // num_heads
    rows, is_real = _dense_rows([offsets], [max_length])
    samples, positions = is_real.nonzero(as_tuple=True)
    weights = v.reshape(batch_size, num_heads, max_length, 1)[samples, :, positions]
    terms = weights * values[rows[is_real]].reshape(len(samples), num_heads, head_width)
    sums = values.new_zeros(batch_size, num_heads, head_width).index_add(0, samples, terms)
    return sums.flatten(0, 1)


def jagged_index_select(values: Tensor, lengths: Tensor, indices: Tensor) -> list[Tensor]:
    selected = lengths[indices]
    shifts = complete_cumsum(lengths.long())[indices] - complete_cumsum(selected.long())[:-1]
    shifts = shifts.repeat_interleave(selected)
    return [values[shifts + torch.arange(len(shifts), device=values.device)], selected]


def offsets_range(starts: Tensor, size: int) -> Tensor:
    items = torch.arange(size, dtype=starts.dtype, device=starts.device)
    latest = torch.searchsorted(starts.contiguous(), items, right=True) - 1
    return torch.where(latest < 0, 0, items - starts[latest])


def complete_cumsum(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths, (1, 0)).cumsum(-1, dtype=lengths.dtype)


def fused_cat_fp8(pe: Tensor, nope: Tensor, use_ue8m0: bool = False) -> tuple[Tensor, Tensor]:
    """Its reciprocal is exact. Without `use_ue8m0`, a GPU's may round a tie the other way."""
    rows = torch.cat([pe.flatten(0, -2), nope.flatten(0, -2)], dim=1).float()
    maximum = rows.abs().nan_to_num(nan=0, posinf=torch.inf).amax(1, keepdim=True)
    scale = maximum.clamp(min=1e-12) * (1 / 448)
    if use_ue8m0:
        scale = ((scale.view(torch.int32) + 0x007FFFFF) & 0x7F800000).view(torch.float32)
    return (rows * scale.reciprocal()).to(torch.float8_e4m3fn), scale


def fused_cat_fp4(pe: Tensor, nope: Tensor) -> tuple[Tensor, Tensor]:
    groups = torch.cat([pe.flatten(0, -2), nope.flatten(0, -2)], dim=1).float().view(-1, 4, 32)
    maxima = groups.abs().nan_to_num(nan=0, posinf=torch.inf).amax(2, keepdim=True)
    exponents = ((maxima.clamp(min=1e-12) * (1 / 6)).view(torch.int32) + 0x007FFFFF) >> 23
    scaled = groups / (exponents << 23).view(torch.float32)
    ties = scaled.new_tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    codes = torch.bucketize(scaled.abs().nan_to_num(nan=6), ties) + 8 * (scaled < -0.25)
    packed = (codes[..., ::2] + 16 * codes[..., 1::2]).view(-1, 64).to(torch.int8)
    return packed, exponents.view(-1, 4).to(torch.uint8).view(torch.int32)


def fused_bucketized(values: Sequence[Tensor], boundaries: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(values, boundaries, strict=True)
    return [torch.bucketize(v.flatten().contiguous(), b.contiguous(), right=True) for v, b in pairs]


def fused_uint64_mod(values: Sequence[Tensor], mods: Sequence[int]) -> list[Tensor]:
    """The moduli must be from 1 to 2^62. A negative id stands for itself plus 2^64."""
    pairs = zip(values, mods, strict=True)
    return [(ids % mod + (ids < 0) * (2**64 % mod)) % mod for ids, mod in pairs]


def ids_encode(ids: Sequence[Tensor], table_ids: Sequence[int]) -> Tensor:
    tops = [((table + 2048) % 4096 - 2048) << 52 for table in table_ids]
    return torch.cat([each.flatten() % 2**52 + top for each, top in zip(ids, tops, strict=True)])


def fused_multi_hash(
    inputs: Sequence[Tensor], *parameters: Sequence[Sequence[int]]
) -> list[Tensor]:
    """The primes must be from 1 to 2^62, and the numbers of buckets positive."""
    return [
        ids * mul % prime % buckets
        for ids, *hashes in zip(inputs, *parameters, strict=True)
        for mul, prime, buckets in zip(*hashes, strict=True)
    ]


def fused_number_mask(inputs: Sequence[Tensor], masks: Sequence[Sequence[float]]) -> list[Tensor]:
    """The masks must be within the range of the dtype."""
    pairs = zip(inputs, masks, strict=True)
    return [torch.isin(x, x.new_tensor(each), invert=True).float() for x, each in pairs]


def pooled_lookup(
    tables: Sequence[Tensor], ids: Tensor, offsets: Tensor, mode: str = "sum"
) -> Tensor:
    """Takes one `[rows, dim]` table per feature, and computes in the tables' dtype."""
    batch_size = (offsets.numel() - 1) // len(tables)
    first_ids = offsets[torch.arange(len(tables) + 1) * batch_size].tolist()
    pooled = []
    for feature, (start, end) in enumerate(pairwise(first_ids)):
        bag_starts = offsets[feature * batch_size :][:batch_size].long() - start
        bag_ids = ids[start:end].long()
        pooled.append(
            torch.nn.functional.embedding_bag(bag_ids, tables[feature], bag_starts, mode=mode)
        )
    return torch.cat(pooled, dim=1)
