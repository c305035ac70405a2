import re
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from serrate import _reference
from tests.support import LAYOUTS, assert_same_bits, ops

NAME = "dense_embedding_codegen_forward_unweighted_cuda"
lookup = getattr(ops, NAME)
MODES = {"sum": 0, "mean": 1}
SPARSE_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 5}
NUM_ROWS = 50
both_modes = pytest.mark.parametrize("mode", MODES)


def arguments(dims, lengths, device, dtype=torch.float32, mode="sum", table_of=None):
    """Keywords for the op, and each feature's table. `lengths` is `[features, batch size]`."""
    table_of = table_of or range(len(dims))
    weights = torch.randn(NUM_ROWS * sum(dims), device=device).to(dtype)
    starts = [NUM_ROWS * start for start in accumulate(dims, initial=0)]
    tables = [weights[starts[t] : starts[t + 1]].view(NUM_ROWS, dims[t]) for t in table_of]
    dim_offsets = list(accumulate((dims[t] for t in table_of), initial=0))
    offsets = _reference.complete_cumsum(lengths.flatten()).to(device)
    keywords = {
        "dev_weights": weights,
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
    return keywords, tables


def assert_matches_float64(keywords, tables, mode):
    bags = (keywords["indices"].cpu(), keywords["offsets"].cpu(), mode)
    expected = _reference.pooled_lookup([table.double().cpu() for table in tables], *bags)
    magnitude = _reference.pooled_lookup([table.double().abs().cpu() for table in tables], *bags)
    pooled = lookup(**keywords)
    assert (pooled.dtype, pooled.shape) == (torch.float32, expected.shape)
    # Each addition rounds by 2^-24 of the magnitude at most, and the roundings add up as a walk.
    tolerance = (3 + int(keywords["offsets"].diff().max()) ** 0.5) * 2**-24
    assert ((pooled.cpu() - expected).abs() <= tolerance * magnitude).all()


def by_eye(device, ids, offsets, mode="sum"):
    """Table 0 is [[1, 2], [3, 4]], and table 1 is [[10], [20], [30]]."""
    weights = torch.tensor([1.0, 2, 3, 4, 10, 20, 30], device=device)
    rest = [torch.tensor(x, device=device) for x in ([0, 4], [0, 2, 3], ids, offsets)]
    return lookup(weights, *rest[:2], 3, 2, *rest[2:], MODES[mode], 0, False).tolist()


def test_by_eye(device):
    bags = ([0, 1, 2, 0, 1], [0, 2, 2, 3, 5])
    assert by_eye(device, *bags) == [[4, 6, 30], [0, 0, 30]]
    assert by_eye(device, *bags, "mean") == [[2, 3, 30], [0, 0, 15]]


def test_a_row_outside_the_buffer_counts_as_zeros(device):
    ids = [1, -1, 3, 2**62, 2, -1, 3, -(2**63)]
    assert by_eye(device, ids, [0, 4, 8]) == [[3, 4, 30]]
    assert by_eye(device, ids, [0, 4, 8], "mean") == [[0.75, 1, 7.5]]


def test_offsets_are_clamped(device):
    assert by_eye(device, [0, 1, 2], [-5, 2, 1, 99, 2], "mean") == [[2, 3, 25], [0, 0, 0]]


@both_modes
@given(
    dims=st.lists(
        st.sampled_from([1, 2, 3, 4, 8, 12, 16, 50, 64, 128, 260]), min_size=1, max_size=5
    ),
    batch_size=st.sampled_from([1, 2, 33, 300]),
    max_length=st.sampled_from([0, 1, 5, 40]),
    dtype=st.sampled_from(list(SPARSE_TYPES)),
)
def test_mixed_widths(dims, batch_size, max_length, dtype, mode, device):
    lengths = torch.randint(max_length + 1, (len(dims), batch_size))
    assert_matches_float64(*arguments(dims, lengths, device, dtype, mode), mode)


@both_modes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("dims", "lengths"),
    [
        pytest.param([1024, 4096, 4100], [3, 0, 9], id="rows wider than a block"),
        pytest.param([8, 128], [1, 3000, 2, 0, 1025, 7], id="bags longer than a block stages"),
        pytest.param([4, 128], [1] * 200 + [1030, 2, 1027, 5], id="a few long among short bags"),
        pytest.param([1, 20, 64], list(range(60, 100)), id="long bags of every remainder"),
        pytest.param([64, 64, 64], [1, 2, 0] * 9000, id="several bags per thread"),
        pytest.param([4] * 700, [2, 1], id="many features"),
    ],
)
def test_large_shapes(dims, lengths, dtype, mode, device):
    lengths = torch.tensor(lengths).repeat(len(dims), 1)
    assert_matches_float64(*arguments(dims, lengths, device, dtype, mode), mode)


def test_features_share_tables_in_any_order(device):
    lengths = torch.randint(6, (4, 20))
    assert_matches_float64(*arguments([8, 12], lengths, device, table_of=[1, 0, 1, 1]), "sum")


@pytest.mark.parametrize("dtype", SPARSE_TYPES)
@pytest.mark.parametrize("output_dtype", SPARSE_TYPES)
def test_the_output_is_rounded_once(dtype, output_dtype, device):
    keywords, _ = arguments([16, 4, 2, 1, 1], torch.randint(9, (5, 40)), device, dtype, "mean")
    narrow = lookup(**keywords | {"output_dtype": SPARSE_TYPES[output_dtype]})
    assert_same_bits(narrow, lookup(**keywords).to(output_dtype))


def test_every_float16_is_read_exactly(device):
    weights = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(torch.float16)
    zero, one, dims = (torch.tensor(x, device=device) for x in ([0], [0, 1], [0, 2**16]))
    pooled = lookup(weights, zero, dims, 2**16, 2**16, zero, one, 0, 0, False)
    torch.testing.assert_close(pooled[0], weights.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_any_layout_and_index_dtype(layout, index_dtype, device):
    keywords, _ = arguments([16, 8], torch.randint(9, (2, 40)), device, torch.float16)
    changed = {"dev_weights": layout(keywords["dev_weights"])}
    for name in ("weights_offsets", "D_offsets", "indices", "offsets"):
        changed[name] = layout(keywords[name].to(index_dtype))
    assert_same_bits(lookup(**keywords | changed), lookup(**keywords))


def test_nothing_to_pool(device):
    no_samples, _ = arguments([4, 8], torch.zeros(2, 0, dtype=torch.int64), device)
    assert lookup(**no_samples).shape == (0, 12)
    keywords, tables = arguments([4, 0, 8], torch.ones(3, 2, dtype=torch.int64), device)
    rows = [table[ids] for table, ids in zip(tables, keywords["indices"].view(3, 2), strict=True)]
    assert_same_bits(lookup(**keywords), torch.cat(rows, 1))
    no_rows = keywords | {"dev_weights": torch.zeros(0, device=device)}
    assert lookup(**no_rows).tolist() == [[0] * 12] * 2


hostile = st.sampled_from([-(2**63), -(2**31), -1, 2**31, 2**61, 2**63 - 1]) | st.integers(0, 400)


@given(data=st.data())
def test_hostile_ids_and_offsets_read_only_the_tables(data, device):
    keywords, _ = arguments([4, 8], torch.full((2, 6), 3), device)
    keywords["dev_weights"].fill_(1)
    for name in ("weights_offsets", "indices", "offsets"):
        size = len(keywords[name])
        drawn = data.draw(st.lists(hostile, min_size=size, max_size=size))
        keywords[name] = torch.tensor(drawn, device=device)
    pooled = lookup(**keywords)
    assert set(pooled.unique().tolist()) <= set(range(37))
    on_cpu = {name: x.cpu() if torch.is_tensor(x) else x for name, x in keywords.items()}
    assert_same_bits(pooled, lookup(**on_cpu))


@pytest.mark.parametrize(
    "dim_offsets",
    [[0, 4, 8, 8], [0, 4, 12, 16], [2, 4, 8, 12], [0, -4, 8, 12], [0, 13, 13, 12], [0, 8, 4, 12]],
)
def test_a_layout_that_misses_total_d_is_never_silent(dim_offsets, device):
    keywords, _ = arguments([4, 4, 4], torch.full((3, 300), 2), device)
    keywords["D_offsets"] = torch.tensor(dim_offsets, device=device)
    if device == "cpu":
        with pytest.raises(RuntimeError, match="D_offsets must rise from 0 to total_D = 12, got"):
            lookup(**keywords)
    else:
        torch.use_deterministic_algorithms(False)  # It would supply the NaN itself.
        assert lookup(**keywords).isnan().any(1).all()


def test_training_through_the_bare_op_warns(device):
    keywords, _ = arguments([4], torch.ones(1, 2, dtype=torch.int64), device)
    keywords["dev_weights"].requires_grad_()
    with pytest.warns(UserWarning, match="autograd kernel was not registered"):
        lookup(**keywords).sum().backward()


@pytest.mark.peer("fbgemm")
@both_modes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_equals_fbgemm(dtype, mode, device):
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    dims = [4, 16, 36, 128, 256, 1024]
    keywords, _ = arguments(dims, torch.randint(70, (len(dims), 77)), device, dtype, mode)
    if device == "cuda":
        assert_same_bits(lookup(**keywords), getattr(torch.ops.fbgemm, NAME)(**keywords))
        return
    module = tbe.DenseTableBatchedEmbeddingBagsCodegen(
        [(NUM_ROWS, dim) for dim in dims],
        weights_precision=tbe.SparseType.from_dtype(dtype),
        pooling_mode=tbe.PoolingMode(MODES[mode]),
        use_cpu=True,
    )
    module.weights.data = keywords["dev_weights"]
    expected = module(keywords["indices"], keywords["offsets"]).detach()
    torch.testing.assert_close(lookup(**keywords), expected)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("dev_weights", torch.Tensor.double, "must be float32 or float16 or bfloat16, got float64"),
        ("weights_offsets", lambda x: x[:0], "must have at least one entry"),
        ("D_offsets", lambda x: x[:2], "must have 3 entries, one more than weights_offsets, got 2"),
        ("total_D", lambda x: -4, "must not be negative, got -4"),
        ("total_D", lambda x: 2**31, "must be below 2^31, got 2147483648"),
        ("indices", torch.Tensor.float, "must be int32 or int64, got float32"),
        ("indices", lambda x: x.view(2, 3), "must be 1-D, got shape [2, 3]"),
        ("offsets", lambda x: x[1:], "must have T * B + 1 entries for the T = 2 features, got 6"),
        ("offsets", lambda x: x[:0], "must have T * B + 1 entries for the T = 2 features, got 0"),
        ("pooling_mode", lambda x: 2, "must be 0 (SUM) or 1 (MEAN), got 2"),
        ("output_dtype", lambda x: 2, "must be 0 (FP32), 1 (FP16) or 5 (BF16), got 2"),
    ],
)
def test_errors(name, spoil, message, device):
    keywords, _ = arguments([4, 8], torch.ones(2, 3, dtype=torch.int64), device)
    with pytest.raises(RuntimeError, match=re.escape(f"{NAME}: {name} {message}")):
        lookup(**keywords | {name: spoil(keywords[name])})


@pytest.mark.cuda
@pytest.mark.unsanitized
def test_a_table_and_an_output_of_more_than_2_to_the_31_elements():
    num_rows = 2**24 + 3
    table = torch.empty(num_rows, 128, dtype=torch.float16, device="cuda").uniform_(1, 2)
    steps = torch.arange(num_rows + 1, dtype=torch.int32, device="cuda")
    pooled = lookup(table.view(-1), steps[:1], steps[:2] * 128, 128, 128, steps, steps, 0, 1, False)
    assert torch.equal(pooled, table)
