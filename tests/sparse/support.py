"""The sparse ops in plain PyTorch, and what their tests share."""

import torch
from hypothesis import strategies as st

from harness.support import LAYOUTS
from serrate._reference import complete_cumsum

INDEX_DTYPES = [torch.int32, torch.int64]
FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
index_dtypes, layouts = st.sampled_from(INDEX_DTYPES), st.sampled_from(list(LAYOUTS.values()))
#: What no index, length or offset should be.
BAD = [-(2**63), -(2**31), -1, 2**31 - 1, 2**40, 2**63 - 1]


def ints(*lists, device, dtype=torch.int64):
    return [torch.tensor(each, dtype=dtype, device=device) for each in lists]


def small(*sizes, dtype=torch.float32, device):
    """Their sums are exact in any order."""
    return torch.randint(-3, 4, sizes, device=device).to(dtype)


def spoilt(tensor):
    """With a fifth of the entries bad, or a little off."""
    bad = torch.tensor([*BAD, 0, 1, 7, 100], device=tensor.device)
    picked = bad[torch.randint(len(bad), tensor.shape, device=tensor.device)]
    return torch.where(torch.rand(tensor.shape, device=tensor.device) < 0.2, picked, tensor)


def origins(lengths, picks):
    """For each element of the picked segments, its position among all."""
    lengths, picks = lengths.flatten().long(), picks.long()
    counts = lengths[picks]
    shifts = complete_cumsum(lengths)[picks] - complete_cumsum(counts)[:-1]
    return shifts.repeat_interleave(counts) + torch.arange(int(counts.sum()), device=picks.device)


def permute_1d(permute, lengths, values, weights=None):
    rows = origins(lengths, permute)
    return lengths[permute.long()], values[rows], None if weights is None else weights[rows]


def permute_2d(permute, lengths, values, weights=None):
    return lengths[permute.long()], *permute_1d(permute, lengths.sum(1), values, weights)[1:]


def select_by_key(values, lengths, offsets, indices, batch_size, weights=None):
    firsts = torch.arange(0, len(lengths), batch_size, device=values.device)
    lengths, *moved = permute_1d((firsts[:, None] + indices).flatten(), lengths, values, weights)
    return [moved[0], lengths, *([] if weights is None else moved[1:])]


def regroup(matrices, keys, widths, groups):
    bands = {}
    for matrix, names, sizes in zip(matrices, keys, widths, strict=True):
        bands = dict(zip(names, matrix.split(sizes, 1), strict=True)) | bands
    return [torch.cat([matrices[0][:, :0], *(bands[key] for key in group)], 1) for group in groups]


def gradients_of(results, sources):
    """Of a fixed sum of the results that have one."""
    results = [each for each in results if each is not None and each.requires_grad]
    grads = [
        (torch.arange(r.numel(), device=r.device).view(r.shape) % 3 - 1).to(r) for r in results
    ]
    return torch.autograd.grad(results, sources, grads, materialize_grads=True)
