"""The lookups on dense tables of floats."""

import mmap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.embedding.lookups import (
    MODES,
    NUM_ROWS,
    SPARSE_TYPES,
    arguments,
    assert_matches_float64,
    both_modes,
    hostile,
    lookup,
    on_cpu,
    unpooled,
)
from harness.support import LAYOUTS, assert_same_bits, assert_succeeds, ops, raises, run_python

NAME = "dense_embedding_codegen_forward_unweighted_cuda"
FLOATS = "float32 or float16 or bfloat16 or float64"
with_and_without_weights = pytest.mark.parametrize(
    "is_weighted", [False, True], ids=["", "weighted"]
)


def by_eye(device, ids, offsets, mode="sum"):
    """Table 0 is [[1, 2], [3, 4]], and table 1 is [[10], [20], [30]]."""
    weights = torch.tensor([1.0, 2, 3, 4, 10, 20, 30], device=device)
    rest = [torch.tensor(x, device=device) for x in ([0, 4], [0, 2, 3], ids, offsets)]
    return getattr(ops, NAME)(weights, *rest[:2], 3, 2, *rest[2:], MODES[mode], 0, False).tolist()


def assert_matches_the_cpu(keywords):
    assert_same_bits(lookup(**keywords), lookup(**on_cpu(keywords)))


def assert_matches_the_cpu_even_if_spoiled(keywords, bad_bags):
    assert_matches_the_cpu(keywords)
    keywords["indices"][::11] = 2**40
    keywords["offsets"][bad_bags] = torch.tensor([-1, 2**62, 7], device="cuda")
    assert_matches_the_cpu(keywords)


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
    dtype=st.sampled_from([*SPARSE_TYPES, torch.float64, torch.float8_e4m3fn]),
    is_weighted=st.booleans(),
)
def test_mixed_widths(dims, batch_size, max_length, dtype, is_weighted, mode, device):
    lengths = torch.randint(max_length + 1, (len(dims), batch_size))
    assert_matches_float64(*arguments(dims, lengths, device, dtype, mode, is_weighted))


@pytest.mark.parametrize(
    ("dtype", "mode", "is_weighted"),
    [
        (torch.float32, "sum", False),
        (torch.float32, "mean", True),
        (torch.float16, "mean", False),
        (torch.bfloat16, "sum", True),
        (torch.float64, "mean", True),
        (torch.uint8, "sum", False),
        (torch.float8_e4m3fn, "sum", True),
    ],
)
@pytest.mark.parametrize(
    ("dims", "lengths"),
    [
        pytest.param([1024, 4096, 4100], [3, 0, 9], id="rows wider than a block"),
        pytest.param([8, 128], [1, 3000, 2, 0, 1025, 7], id="bags longer than a block stages"),
        pytest.param([4, 128], [1] * 200 + [1030, 2, 1027, 5], id="a few long among short bags"),
        pytest.param([1, 20, 64], list(range(60, 100)), id="long bags of every remainder"),
        pytest.param([64, 64, 64], [1, 2, 0] * 9000, id="several bags per thread"),
        pytest.param([4] * 700, [2, 1], id="many features"),
        pytest.param([2, 2052, 7, 600, 0, 9000], [1, 5, 130], id="parts of uneven rows"),
        pytest.param([4, 8, 12, 20, 36], [1, 0, 700, 127, 128, 129, 2], id="long bags by warps"),
        pytest.param([1, 2, 3, 33], [2] * 50 + [513] + [1] * 50, id="odd widths by warps"),
        pytest.param([64, 516], [3] * 300 + [1000] + [2] * 300, id="a long bag of wide rows"),
    ],
)
def test_large_shapes(dims, lengths, dtype, mode, is_weighted, device):
    lengths = torch.tensor(lengths).repeat(len(dims), 1)
    assert_matches_float64(*arguments(dims, lengths, device, dtype, mode, is_weighted))


@pytest.mark.parametrize("dtype", SPARSE_TYPES)
@pytest.mark.parametrize("dim", [128, 129, 213])
def test_rows_are_added_in_order_past_missing_ones(dim, dtype, device):
    lengths = torch.tensor([[*range(40), 301]])
    keywords, (table,) = arguments([dim], lengths, device, dtype)
    keywords["indices"][::7] = -1
    rows = torch.cat([table.float(), torch.zeros(1, dim)])[keywords["indices"].cpu()]
    expected = [sum(bag, torch.zeros(dim)) for bag in rows.split(lengths[0].tolist())]
    assert_same_bits(lookup(**keywords), torch.stack(expected))


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", SPARSE_TYPES)
@pytest.mark.parametrize(
    ("dim", "batch_size"), [(4, 300), (20, 4000), (3, 7000), (33, 1500), (64, 4000)]
)
def test_long_bags_of_narrow_rows(dim, batch_size, dtype):
    """Some blocks stage all their ids, and some have too many, or a bag for whole warps."""
    lengths = torch.randint(82, (2, batch_size))
    lengths[0, 5::97], lengths[1, 40:60], lengths[1, [0, 99]] = 256, 257, 3000
    keywords, _ = arguments([dim, dim], lengths, "cuda", dtype, "mean")
    assert_matches_the_cpu_even_if_spoiled(keywords, bad_bags=[20, 150, 170])


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("dim", "longest", "is_weighted"),
    [(4, 82, False), (20, 82, False), (20, 150, False), (1, 300, False), (8, 40, True)],
)
def test_more_long_bags_of_narrow_rows_than_a_wave_holds(dim, longest, is_weighted):
    lengths = torch.randint(longest, (2, 16_501))
    lengths[1, [0, 99]] = 3000
    keywords, _ = arguments([dim, dim], lengths, "cuda", torch.float16, is_weighted=is_weighted)
    assert_matches_the_cpu(keywords)


def uneven_features(device):
    """Enough bags for the GPU to give busy features more blocks than idle ones."""
    longest = torch.tensor([0, 1, 150, 2, 0, 0, 30, 1, 9, 0])
    lengths = (torch.rand(len(longest), 1001) * (longest[:, None] + 1)).long()
    return arguments([128] * len(longest), lengths, device)


def test_features_with_very_uneven_bags(device):
    keywords, tables = uneven_features(device)
    bags = keywords["offsets"].diff().cpu().view(len(tables), -1)
    ids = keywords["indices"].cpu().split(bags.sum(1).tolist())
    expected = [
        torch.nn.functional.embedding_bag(rows, table, lengths.cumsum(0) - lengths, mode="sum")
        for rows, table, lengths in zip(ids, tables, bags, strict=True)
    ]
    pooled = lookup(**keywords).cpu().double()
    torch.testing.assert_close(pooled, torch.cat(expected, 1), rtol=1e-4, atol=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("dim", "dtype", "is_weighted"),
    [
        (6, torch.float16, False),
        (16, torch.float32, True),
        (20, torch.float32, False),
        (64, torch.float16, False),
        (64, torch.bfloat16, True),
        (96, torch.float32, False),
        (128, torch.float32, True),
        (136, torch.float16, True),
        (600, torch.float32, False),
        (32, torch.uint8, False),
        (16, torch.float64, False),
    ],
)
def test_busy_features_and_long_bags_are_cut_into_narrower_vectors(dim, dtype, is_weighted):
    """The busier a feature, the fewer bags its blocks have. Idle ones hold a few long bags."""
    longest = torch.tensor([200, 0, 70, 1, 30, 15] + [1] * 26)
    lengths = (torch.rand(32, 257) * (longest[:, None] + 1)).long()
    lengths[10, 3], lengths[11, [0, 1, 5]], lengths[12, 256] = 333, 130, 1100
    options = {"is_weighted": is_weighted, "table_of": [0] * 32}
    keywords, _ = arguments([dim], lengths, "cuda", dtype, "mean", **options)
    assert_matches_the_cpu_even_if_spoiled(keywords, bad_bags=[20, 150, 600])


@pytest.mark.cuda
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "longest", [[12] * 8, [1, 90, 3, 40, 2, 0, 7, 160]], ids=["alike", "unlike"]
)
def test_features_of_very_different_widths(longest, dtype, is_weighted):
    """A wide feature is busy even if its bags are as long as the others'."""
    lengths = (torch.rand(8, 500) * (torch.tensor(longest)[:, None] + 1)).long()
    dims = [384, 8, 24, 7, 1024, 16, 128, 4]
    keywords, _ = arguments(dims, lengths, "cuda", dtype, is_weighted=is_weighted)
    assert_matches_the_cpu_even_if_spoiled(keywords, bad_bags=[20, 150, 500])


@pytest.mark.cuda
@pytest.mark.parametrize("starts", [(-(2**63), 2**63 - 1, 5), (2**31, -1, 2**61), (9000, 7000, 0)])
def test_hostile_feature_starts_leave_no_bag_out(starts):
    keywords, _ = uneven_features("cuda")
    keywords["offsets"][1001::1001][[1, 4, 6]] = torch.tensor(starts, device="cuda")
    assert_matches_the_cpu(keywords)


@pytest.mark.cuda
@pytest.mark.parametrize(("dim", "is_weighted"), [(4, False), (4, True), (128, False)])
@pytest.mark.parametrize(
    ("num_features", "batch_size"), [(3, 4100), (32, 256), (33, 255), (1025, 9)]
)
def test_every_feature_is_found_among_many(num_features, batch_size, dim, is_weighted):
    """A block's search for its feature takes one, two or three rounds."""
    longest = torch.tensor([1, 0, 9, 2]).repeat(num_features)[:num_features, None]
    longest[: num_features // 8 + 1] = 60
    lengths = (torch.rand(num_features, batch_size) * (longest + 1)).long()
    options = {"is_weighted": is_weighted, "table_of": [0] * num_features}
    keywords, _ = arguments([dim], lengths, "cuda", **options)
    assert_matches_the_cpu(keywords)
    starts = keywords["offsets"][batch_size :: 3 * batch_size]
    starts.copy_(torch.randint_like(starts, -99, 2 * len(keywords["indices"])))
    assert_matches_the_cpu(keywords)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("dim", "is_weighted"), [(4, False), (20, True), (96, False), (600, False)]
)
@pytest.mark.parametrize(
    ("num_features", "batch_size", "idle", "busy"),
    [
        pytest.param(40, 300, 0, 5, id="hardly any ids"),
        pytest.param(31, 300, 1, 60, id="a short mean"),
        pytest.param(5, 41, 30, 700, id="a long mean"),
        pytest.param(40, 300, 0, 60, id="the only ids"),
        pytest.param(4, 700, 5, 10, id="just not busy"),
        pytest.param(4, 700, 5, 11, id="just busy"),
    ],
)
def test_the_last_feature_has_longer_bags(num_features, batch_size, idle, busy, dim, is_weighted):
    """Either assignment can leave blocks of the grid without bags."""
    lengths = torch.full((num_features, batch_size), idle)
    lengths[-1] = busy
    options = {"is_weighted": is_weighted, "table_of": [0] * num_features}
    keywords, _ = arguments([dim], lengths, "cuda", **options)
    assert_matches_the_cpu_even_if_spoiled(keywords, bad_bags=[20, 150, batch_size])


@pytest.mark.cuda
@pytest.mark.parametrize(("dim", "batch_size"), [(4, 140_000), (256, 9000)])
def test_a_block_sorts_bags_of_any_length(dim, batch_size):
    """Every half octave, and a bag past the last class. Empty bags make the blocks large."""
    lengths = torch.zeros(1, batch_size, dtype=torch.int64)
    lengths[0, 1 + torch.randperm(255)[:24]] = (2 ** (torch.arange(24) / 2)).long()
    lengths[0, 0] = 50_000
    keywords, _ = arguments([dim], lengths, "cuda", torch.float16, "mean")
    assert_matches_the_cpu(keywords)


def test_features_share_tables_in_any_order(device):
    lengths = torch.randint(6, (4, 20))
    assert_matches_float64(*arguments([8, 12], lengths, device, table_of=[1, 0, 1, 1]))


@pytest.mark.parametrize("dtype", SPARSE_TYPES)
@pytest.mark.parametrize("output_dtype", SPARSE_TYPES)
def test_the_output_is_rounded_once(dtype, output_dtype, device):
    keywords, _ = arguments([16, 4, 2, 1, 1], torch.randint(9, (5, 40)), device, dtype, "mean")
    narrow = lookup(**keywords | {"output_dtype": SPARSE_TYPES[output_dtype]})
    assert_same_bits(narrow, lookup(**keywords).to(output_dtype))


def test_every_float16_is_read_exactly(device):
    weights = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(torch.float16)
    zero, one, dims = (torch.tensor(x, device=device) for x in ([0], [0, 1], [0, 2**16]))
    pooled = getattr(ops, NAME)(weights, zero, dims, 2**16, 2**16, zero, one, 0, 0, False)
    torch.testing.assert_close(pooled[0], weights.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_any_layout_and_index_dtype(layout, index_dtype, device):
    lengths = torch.randint(9, (2, 40)).index_fill(1, torch.tensor(7), 300)
    keywords, _ = arguments([8, 8], lengths, device, torch.float16, is_weighted=True)
    changed = {name: layout(keywords[name]) for name in ("dev_weights", "indice_weights")}
    for name in ("weights_offsets", "D_offsets", "indices", "offsets"):
        changed[name] = layout(keywords[name].to(index_dtype))
    assert_same_bits(lookup(**keywords | changed), lookup(**keywords))
    assert_same_bits(unpooled(**keywords | changed), unpooled(**keywords))


def test_nothing_to_pool(device):
    no_samples, _ = arguments([4, 8], torch.zeros(2, 0, dtype=torch.int64), device)
    assert lookup(**no_samples).shape == (0, 12)
    keywords, tables = arguments([4, 0, 8], torch.ones(3, 2, dtype=torch.int64), device)
    assert_matches_float64(keywords, tables)
    no_rows = keywords | {"dev_weights": torch.zeros(0, device=device)}
    assert lookup(**no_rows).tolist() == [[0] * 12] * 2


def test_weights_by_eye(device):
    keywords, _ = arguments([2], torch.tensor([[2, 0, 2]]), device, mode="mean")
    keywords |= {
        "dev_weights": torch.tensor([1.0, 2, 3, 4], device=device),
        "indices": torch.tensor([0, 1, -1, 1], device=device),
    }
    for dtype in (torch.float32, torch.float16, torch.float64):
        weights = torch.tensor([2, -4, torch.nan, 0.5], dtype=dtype, device=device)
        assert lookup(**keywords, indice_weights=weights).tolist() == [[-5, -6], [0, 0], [0.75, 1]]


def test_every_float8_is_read_exactly(device):
    keywords, _ = arguments([256], torch.ones(1, 1, dtype=torch.int64), device)
    table = torch.arange(256, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn)
    row = unpooled(**keywords | {"dev_weights": table, "indices": keywords["indices"] * 0})
    torch.testing.assert_close(row[0], table.float(), rtol=0, atol=0, equal_nan=True)


@given(
    dim=st.sampled_from([0, 1, 2, 4, 6, 16, 128, 260, 4100]),
    shape=st.sampled_from([(1, 1), (3, 0), (3, 7), (40, 3), (2, 300)]),
    max_length=st.sampled_from([0, 1, 9]),
    dtype=st.sampled_from([*SPARSE_TYPES, torch.float64, torch.float8_e4m3fn]),
    output_dtype=st.sampled_from(list(SPARSE_TYPES)),
)
def test_unpooled_rows_are_exact(dim, shape, max_length, dtype, output_dtype, device):
    lengths = torch.randint(max_length + 1, shape)
    keywords, tables = arguments([dim] * len(lengths), lengths, device, dtype)
    ids = keywords["indices"].cpu().split(lengths.sum(1).tolist())
    expected = torch.cat([table[rows] for table, rows in zip(tables, ids, strict=True)])
    if dtype != torch.float64:
        keywords["output_dtype"], expected = SPARSE_TYPES[output_dtype], expected.to(output_dtype)
    assert_same_bits(unpooled(**keywords), expected)


def test_an_unpooled_id_without_a_bag_or_a_row_gets_zeros(device):
    weights, *rest = (
        torch.tensor(x, device=device)
        for x in ([1.0, -0.0, 3], [0, 1], [0, 0, 1, -1, 1, 2, 0], [1, 2, 4, 4, 6])
    )
    rows = ops.dense_embedding_nobag_codegen_forward_unweighted_cuda(
        weights, rest[0], 1, *rest[1:], 0, False
    )
    assert_same_bits(rows, torch.tensor([[0], [1], [-0.0], [0], [3], [0], [0]]))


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
    assert_same_bits(pooled, lookup(**on_cpu(keywords)))
    assert set(unpooled(**keywords).unique().tolist()) <= {0, 1}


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


def test_training_through_the_bare_op_is_refused(device):
    keywords, _ = arguments([4], torch.ones(1, 2, dtype=torch.int64), device)
    keywords["dev_weights"].requires_grad_()
    with raises("unweighted_cuda: serrate has no derivative for this op"):
        lookup(**keywords).sum().backward()


@pytest.mark.unsanitized
def test_a_vast_row_aborts_nothing():
    """There is room for its output, and for no second row."""
    script = """
import resource, torch, serrate
from torch import tensor
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (3 << 29),) * 2)
width = 5 * 10**8
tables = torch.ones(4), tensor([0]), tensor([0, width]), width, 4
look_up = torch.ops.serrate.dense_embedding_codegen_forward_unweighted_cuda
sums = look_up(*tables, tensor([0]), tensor([0, 1]), 0, 1, False)
assert sums.shape == (1, width) and sums[0, -1] == 0
"""
    assert_succeeds(run_python("-c", script))


def test_rows_wider_than_the_cpus_buffer(device):
    assert_matches_float64(*arguments([2**15 + 5], torch.tensor([[30, 0]]), device))


@pytest.mark.peer("fbgemm")
@both_modes
@with_and_without_weights
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_equals_fbgemm(dtype, is_weighted, mode, device):
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    dims = [4, 16, 36, 128, 256, 1024]
    lengths = torch.randint(70, (len(dims), 77))
    if device == "cuda":
        lengths[:, 7] = 900
    keywords, _ = arguments(dims, lengths, device, dtype, mode, is_weighted)
    if device == "cuda":
        for code in SPARSE_TYPES.values():
            keywords["output_dtype"] = code
            assert_same_bits(lookup(**keywords), lookup(torch.ops.fbgemm, **keywords))
        return
    module = tbe.DenseTableBatchedEmbeddingBagsCodegen(
        [(NUM_ROWS, dim) for dim in dims],
        weights_precision=tbe.SparseType.from_dtype(dtype),
        pooling_mode=tbe.PoolingMode(MODES[mode]),
        use_cpu=True,
    )
    module.weights.data = keywords["dev_weights"]
    expected = module(keywords["indices"], keywords["offsets"], keywords.get("indice_weights"))
    torch.testing.assert_close(lookup(**keywords), expected)


@pytest.mark.cuda
@pytest.mark.peer("fbgemm")
@pytest.mark.parametrize("dim", [4, 32, 132])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_unpooled_equals_fbgemm(dim, dtype):
    keywords, _ = arguments([dim] * 3, torch.randint(30, (3, 77)), "cuda", dtype)
    for code in SPARSE_TYPES.values():
        keywords["output_dtype"] = code
        assert_same_bits(unpooled(**keywords), unpooled(torch.ops.fbgemm, **keywords))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("dev_weights", torch.Tensor.int, f"must be {FLOATS} or float8_e4m3fn or uint8, got int32"),
        ("weights_offsets", lambda x: x[:0], "must have at least one entry"),
        ("D_offsets", lambda x: x[:2], "must have 3 entries, one more than weights_offsets, got 2"),
        ("total_D", lambda x: -4, "must not be negative, got -4"),
        ("total_D", lambda x: 2**31, "must be below 2^31, got 2147483648"),
        ("indices", torch.Tensor.float, "must be int32 or int64, got float32"),
        ("indices", lambda x: x.view(2, 3), "must be 1-D, got shape [2, 3]"),
        ("offsets", lambda x: x[1:], "must have T * B + 1 entries for the T = 2 features, got 6"),
        ("offsets", lambda x: x[:0], "must have T * B + 1 entries for the T = 2 features, got 0"),
        ("pooling_mode", lambda x: 2, "must be 0 (SUM) or 1 (MEAN), got 2"),
        ("output_dtype", lambda x: 3, "must be 0 (FP32), 1 (FP16), 2 (INT8) or 5 (BF16), got 3"),
    ],
)
def test_errors(name, spoil, message, device):
    keywords, _ = arguments([4, 8], torch.ones(2, 3, dtype=torch.int64), device)
    with raises(f"{NAME}: {name} {message}"):
        lookup(**keywords | {name: spoil(keywords[name])})


def test_errors_of_the_other_forms(device):
    keywords, _ = arguments([4, 4], torch.ones(2, 3, dtype=torch.int64), device, is_weighted=True)
    weights = keywords["indice_weights"]
    with raises("indice_weights must have shape [6], got [5]"):
        lookup(**keywords | {"indice_weights": weights[1:]})
    with raises(f"indice_weights must be {FLOATS}, got int64"):
        lookup(**keywords | {"indice_weights": weights.long()})
    with raises("output_dtype must be 0 for float64 tables, got 1"):
        lookup(**keywords | {"dev_weights": weights.double(), "output_dtype": 1})
    with raises("nobag_codegen_forward_unweighted_cuda: D must not be negative, got -1"):
        unpooled(**keywords | {"max_D": -1})


@pytest.mark.cuda
@pytest.mark.unsanitized
def test_a_table_and_an_output_of_more_than_2_to_the_31_elements():
    num_rows = 2**24 + 3
    table = torch.empty(num_rows, 128, dtype=torch.float16, device="cuda").uniform_(1, 2)
    steps = torch.arange(num_rows + 1, dtype=torch.int32, device="cuda")
    keywords = {
        "dev_weights": table.view(-1),
        "weights_offsets": steps[:1],
        "D_offsets": steps[:2] * 128,
        "total_D": 128,
        "max_D": 128,
        "indices": steps[:-1],
        "offsets": steps,
        "pooling_mode": 0,
        "output_dtype": 1,
        "is_experimental": False,
    }
    assert torch.equal(lookup(**keywords), table)
    assert torch.equal(unpooled(**keywords), table)

    coded = ops.HalfToFused8BitRowwiseQuantized(table)
    assert_same_bits(coded[-3:], ops.HalfToFused8BitRowwiseQuantized(table[-3:]))
    del table
    rows = lookup(**keywords | {"dev_weights": coded.view(-1)})
    assert torch.equal(rows, ops.Fused8BitRowwiseQuantizedToHalf(coded))


@pytest.mark.unsanitized
def test_the_last_row_of_a_table_of_more_than_2_to_the_31_elements(device):
    num_rows = 2**29 + 1
    keywords, _ = arguments([4], torch.tensor([[1, 40]]), device, torch.float16)
    # The host gives it no memory but the page that is written.
    table = (
        torch.zeros(num_rows * 4, dtype=torch.float16, device="cuda")
        if device == "cuda"
        else torch.frombuffer(mmap.mmap(-1, num_rows * 8), dtype=torch.float16)
    )
    table[-4:] = torch.arange(4)
    keywords |= {
        "dev_weights": table,
        "indices": torch.full((41,), num_rows - 1, device=device).int(),
    }
    assert lookup(**keywords).tolist() == [[0, 1, 2, 3], [0, 40, 80, 120]]
    assert unpooled(**keywords).tolist() == [[0, 1, 2, 3]] * 41
