"""Inputs and references for the lookups' tests."""

from itertools import accumulate

import pytest
import torch
from hypothesis import strategies as st

from harness.support import assert_same_bits, ops
from serrate import _reference

MODES = {"sum": 0, "mean": 1}
SPARSE_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 5}
INT8 = 2
NUM_ROWS = 50
both_modes = pytest.mark.parametrize("mode", MODES)
hostile = st.sampled_from([-(2**63), -(2**31), -1, 2**31, 2**61, 2**63 - 1]) | st.integers(0, 400)


def _kind(keywords):
    return "split" if "uvm_weights" in keywords else "dense"


def lookup(namespace=ops, **keywords):
    """Calls the pooled op that takes these keywords."""
    form = "weighted" if "indice_weights" in keywords else "unweighted"
    name = f"{_kind(keywords)}_embedding_codegen_forward_{form}_cuda"
    return getattr(namespace, name)(**keywords)


def unpooled(namespace=ops, *, max_D, **keywords):
    """Takes the same keywords, for tables of one width."""
    for name in ("D_offsets", "total_D", "pooling_mode", "indice_weights"):
        keywords.pop(name, None)
    name = f"{_kind(keywords)}_embedding_nobag_codegen_forward_unweighted_cuda"
    return getattr(namespace, name)(D=max_D, **keywords)


def on_cpu(keywords):
    return {name: x.cpu() if torch.is_tensor(x) else x for name, x in keywords.items()}


def join_int8(codes, scale, bias):
    ranges = torch.cat([scale, bias], -1).contiguous().view(torch.uint8)
    return torch.cat([codes.to(torch.uint8), ranges], -1)


def int8_values(rows):
    """In float64, where `code * scale + bias` is all but exact."""
    ranges = rows[..., -8:].flatten().clone().view(torch.float32).view(*rows.shape[:-1], 2).double()
    return rows[..., :-8] * ranges[..., :1] + ranges[..., 1:]


def random_rows(num_rows, dim, dtype):
    """Rows as they are stored, and their values in float64."""
    if dtype != torch.uint8:
        rows = torch.randn(num_rows, dim, dtype=torch.float64).to(dtype)
        return rows, rows.double()
    codes = torch.randint(256, (num_rows, dim))
    rows = join_int8(codes, torch.rand(num_rows, 1) / 64, torch.randn(num_rows, 1))
    return rows, int8_values(rows)


def arguments(
    dims, lengths, device, dtype=torch.float32, mode="sum", is_weighted=False, table_of=None
):
    """Keywords for a dense op, and each feature's values. `lengths` is `[features, batch size]`."""
    table_of = table_of or range(len(dims))
    stored, values = zip(*(random_rows(NUM_ROWS, dim, dtype) for dim in dims), strict=True)
    starts = list(accumulate((table.numel() for table in stored), initial=0))
    dim_offsets = list(accumulate((dims[t] for t in table_of), initial=0))
    offsets = _reference.complete_cumsum(lengths.flatten()).to(device)
    keywords = {
        "dev_weights": torch.cat([table.flatten() for table in stored]).to(device),
        "weights_offsets": torch.tensor([starts[t] for t in table_of], device=device),
        "D_offsets": torch.tensor(dim_offsets, dtype=torch.int32, device=device),
        "total_D": dim_offsets[-1],
        "max_D": max(dims),
        "indices": torch.randint(NUM_ROWS, (int(offsets[-1]),), device=device),
        "offsets": offsets,
        "pooling_mode": MODES[mode],
        "output_dtype": 0,
        "is_experimental": False,
    }
    if is_weighted:
        keywords["indice_weights"] = torch.randn(int(offsets[-1]), device=device)
    return keywords, [values[t] for t in table_of]


def pooled_in_float64(keywords, tables):
    """The result, and the bound on its error in units of one rounding."""
    ids, lengths = keywords["indices"].cpu(), keywords["offsets"].cpu().diff().view(len(tables), -1)
    weights = keywords.get("indice_weights", torch.ones(len(ids))).cpu().double()
    counts, sums = lengths.sum(1).tolist(), []
    for table, bag_lengths, rows, factors in zip(
        tables, lengths, ids.split(counts), weights.split(counts), strict=True
    ):
        bags, terms = torch.repeat_interleave(bag_lengths), table[rows] * factors[:, None]
        # One for each addition, one to decode a row, and two to take the mean.
        num_roundings = bag_lengths[bags, None] + 3
        total = terms.new_zeros(2, len(bag_lengths), table.shape[1])
        total.index_add_(1, bags, torch.stack([terms, terms.abs() * num_roundings]))
        sums.append(total / bag_lengths.clamp(min=1)[:, None] ** keywords["pooling_mode"])
    return torch.cat(sums, 2)


def assert_matches_float64(keywords, tables, rows=None):
    """`rows` are the ids in `tables`, if they are not those that the op gets."""
    reference_ids = {} if rows is None else {"indices": rows}
    expected, bound = pooled_in_float64(keywords | reference_ids, tables)
    pooled = lookup(**keywords)
    dtype = torch.promote_types(torch.float32, pooled.dtype)
    assert (dtype == torch.float64) == (keywords["dev_weights"].dtype == torch.float64)
    assert (pooled.dtype, pooled.shape) == (dtype, expected.shape)
    rounding = 2**-52 if dtype == torch.float64 else 2**-24  # In float64 the reference rounds too.
    assert ((pooled.cpu() - expected).abs() <= rounding * bound).all()
    if pooled.is_cuda:
        assert_same_bits(pooled, lookup(**on_cpu(keywords)))
