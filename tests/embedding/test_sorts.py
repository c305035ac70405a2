"""The sorts, and the ops that are made of them: unique, transpose and the search in the cache."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.embedding.lookups import hostile
from harness.support import LAYOUTS, assert_same_bits, ops, raises
from serrate import _reference, embedding

index_dtypes = pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
# Around a warp and whole tiles, with enough tiles to need a scan, and with larger tiles.
SIZES = [0, 1, 33, 4095, 4096, 4097, 12_288, 12_289, 30_000, 530_001]


def padded(values, size, fill=0):
    return torch.cat([values, values.new_full((size - len(values),), fill)])


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


def skewed_ids(num_rows, size, dtype=torch.int64):
    ranks = (torch.rand(size, dtype=torch.float64) ** 6 * num_rows).long()
    return (num_rows - 1 - ranks).to(dtype)


def assert_radix_sorts(keys, values, begin=0, end=None):
    num_bits = 8 * keys.element_size()
    shift, width = begin, (num_bits if end is None else end) - begin
    # An arithmetic shift keeps the sign, which counts only if the range has the top bit.
    digits = keys.long() >> min(shift, 63)
    digits = digits if shift + width == num_bits and width else digits & (2**width - 1)
    order = digits.argsort(stable=True)
    assert_same_bits(ops.radix_sort_pairs(keys, values, begin, end), (keys[order], values[order]))


def random_keys(size, dtype, device):
    return torch.randint(
        torch.iinfo(dtype).min, torch.iinfo(dtype).max, (size,), dtype=dtype, device=device
    )


def test_radix_sort_by_eye(device):
    keys, values = torch.tensor([6, -1, 2, 5], device=device), torch.arange(4.0, device=device)
    assert lists(ops.radix_sort_pairs(keys, values)) == [[-1, 2, 5, 6], [1, 2, 3, 0]]
    assert lists(ops.radix_sort_pairs(keys, values, 0, 2)) == [[5, 6, 2, -1], [3, 0, 2, 1]]


@index_dtypes
@pytest.mark.parametrize("value_dtype", [torch.int32, torch.int64, torch.float32, torch.float64])
@pytest.mark.parametrize("size", SIZES)
def test_radix_sort_is_stable(size, dtype, value_dtype, device):
    limits = torch.tensor([torch.iinfo(dtype).min, -1, 0, torch.iinfo(dtype).max], device=device)
    choices = torch.cat([random_keys(size // 3, dtype, device), limits.to(dtype)])
    keys = choices[torch.randint(len(choices), (size,), device=device)]
    assert_radix_sorts(keys, torch.arange(size, device=device).to(value_dtype))


@index_dtypes
@given(data=st.data())
def test_radix_sort_on_any_bits(data, dtype, device):
    bits = sorted(data.draw(st.integers(0, torch.iinfo(dtype).bits)) for _ in range(2))
    assert_radix_sorts(random_keys(5000, dtype, device), torch.arange(5000, device=device), *bits)


@pytest.mark.cuda
@pytest.mark.unsanitized
@pytest.mark.parametrize("size", [3_000_001, 20_000_003])
def test_radix_sort_of_millions(size):
    keys = random_keys(size, torch.int32, "cuda")
    assert_radix_sorts(keys, torch.arange(size, device="cuda"), 3, 23)


@pytest.mark.cuda
@pytest.mark.unsanitized
def test_radix_sort_of_more_than_2_to_the_31_keys():
    size = 2**31 + 5
    keys = torch.ones(size, dtype=torch.int32, device="cuda")
    keys[0], keys[-1] = 2, 0
    keys, values = ops.radix_sort_pairs(keys, keys, 0, 2)
    assert (keys[0], keys[-1], (keys[1:-1].min(), keys[1:-1].max())) == (0, 2, (1, 1))
    assert torch.equal(keys, values)


@pytest.mark.parametrize("ascending", [True, False])
@pytest.mark.parametrize(
    "dtype", [torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64]
)
def test_warp_sort_equals_a_stable_sort(dtype, ascending, device):
    if dtype.is_floating_point:
        unusual = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0])
        choices = torch.cat([torch.randn(30), unusual]).to(dtype)
    else:
        choices = torch.cat(
            [random_keys(30, dtype, "cpu"), torch.tensor([torch.iinfo(dtype).min, -1]).to(dtype)]
        )
    keys = choices[torch.randint(len(choices), (7, 101, 32))]
    order = keys.argsort(dim=-1, descending=not ascending, stable=True)
    for values in (torch.randn(keys.shape).half(), torch.randint(2**60, keys.shape)):
        # `gather` would change the bits of a NaN.
        bits = keys.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize])
        expected = bits.gather(-1, order).view(dtype), values.gather(-1, order)
        assert_same_bits(
            ops.warp_bitonic_sort(keys.to(device), values.to(device), ascending), expected
        )


def test_unique_by_eye(device):
    ids = torch.tensor([8, 3, 8, 5, 3, 8], device=device)
    values, count, counts = embedding.get_unique_indices_cuda(ids, 8, True)
    assert lists([values, count, counts]) == [[3, 5, 8, 0, 0, 0], [3], [2, 1, 3, 0, 0, 0]]
    assert ops.get_unique_indices_with_inverse(ids, 8, False)[2:] == (None, None)
    *_, positions = ops.get_unique_indices_with_inverse(ids, 8, False, True)
    assert positions.tolist() == [1, 4, 3, 0, 2, 5]


@pytest.mark.parametrize(
    ("dtype", "max_id"),
    [
        (torch.int32, 0),
        (torch.int32, 1000),
        (torch.int32, 2**31 - 1),
        (torch.int64, 2**25),
        (torch.int64, 2**31 - 2),
        (torch.int64, 2**31),
        (torch.int64, 2**63 - 1),
    ],
)
@pytest.mark.parametrize("size", SIZES)
def test_unique(size, dtype, max_id, device):
    ids = (max_id - (torch.rand(size, dtype=torch.float64) ** 6 * max_id).long()).to(dtype)
    values, counts = ids.unique(return_counts=True)
    expected = padded(values, size), torch.tensor([len(values)]).int(), padded(counts.int(), size)
    results = ops.get_unique_indices_with_inverse(ids.to(device), max_id, True, True)
    assert_same_bits(results, (*expected, ids.argsort(stable=True).int()))
    assert_same_bits(ops.get_unique_indices(ids.to(device), max_id, False), (*expected[:2], None))


@pytest.mark.cuda
@pytest.mark.unsanitized
@pytest.mark.parametrize("max_id", [0, 300, 10**7])
def test_unique_of_millions(max_id):
    ids = torch.randint(max_id + 1, (9_000_001,), device="cuda")
    values, count, counts = ops.get_unique_indices(ids, max_id, True)
    expected = ids.unique(return_counts=True)
    assert_same_bits((values, counts.long()), [padded(each, len(ids)) for each in expected])
    assert count == len(expected[0])


@pytest.mark.parametrize("bad", [8, -2, 2**32 + 7])
def test_the_cpu_refuses_an_id_out_of_range(bad):
    with raises(f"linear_indices[2] must be -1 or from 0 to max_indices = 7, got {bad}"):
        ops.get_unique_indices(torch.tensor([7, -1, bad]), 7, True)


@pytest.mark.cuda
def test_an_id_out_of_range_never_passes_for_one_in_range():
    ids = torch.tensor([7, -1, 2**32 + 7, 7, -1], device="cuda")
    values, count, counts = ops.get_unique_indices(ids, 7, True)
    assert (values[0], counts[0], counts.sum()) == (7, 2, 5)
    assert not set(values[1:count].tolist()) & set(range(8))


def batch(lengths, dtype, device, rows=(1000, 7, 300_000), table_of=(2, 0, 1, 0)):
    """The first four arguments of the transpose, for four features of which two share a table."""
    starts = _reference.complete_cumsum(torch.tensor(rows))
    ids = [
        skewed_ids(rows[t], int(n), dtype) for t, n in zip(table_of, lengths.sum(1), strict=True)
    ]
    offsets = _reference.complete_cumsum(lengths.flatten()).to(dtype)
    first_rows = starts[[*table_of, -1]].to(device)
    return first_rows, sum(rows).bit_length(), torch.cat(ids).to(device), offsets.to(device)


def transposed(first_rows, ids, features, infos):
    rows = (first_rows.cpu()[features] + ids.cpu()).to(ids.dtype)
    order, (values, counts) = rows.argsort(stable=True), rows.unique(return_counts=True)
    lengths = padded(counts.int(), len(ids))
    runs = padded(values, len(ids)), lengths, torch.tensor([len(values)]).int()
    return rows, rows[order], infos[order], *runs, _reference.complete_cumsum(lengths).int()


def test_transpose_by_eye(device):
    first_rows, ids, offsets = (
        torch.tensor(x, device=device) for x in ([0, 10, 20], [9, 4, 2, 4, 2, 9], [1, 3, 4, 4, 5])
    )
    results = embedding.transpose_embedding_input(first_rows, 5, ids, offsets)
    assert lists(results) == [
        [20, 4, 2, 4, 12, 20],  # The first id and the last are in no bag.
        [2, 4, 4, 12, 20, 20],
        [0, 0, 1, 3, -1, -1],
        [2, 4, 12, 20, 0, 0],
        [1, 2, 1, 2, 0, 0],
        [4],
        [0, 1, 3, 4, 6, 6, 6],
    ]
    for capacity, runs in ((2, [[2, 4], [1, 2], [4], [0, 1, 3]]), (0, [[], [], [4], [0]])):
        results = ops.transpose_embedding_input(
            first_rows, 5, ids, offsets, total_unique_indices=capacity
        )
        assert lists(results[3:]) == runs


@index_dtypes
@pytest.mark.parametrize(
    "lengths",
    [[], [0, 0], [1], [3, 0, 9] * 50, [5000, 1, 0, 2000], ([0] * 3000 + [2]) * 3, [9] * 4000],
    ids=["no bags", "no ids", "one", "short", "long", "mostly empty", "many"],
)
def test_transpose_with_every_kind_of_info(lengths, dtype, device):
    lengths = torch.tensor(lengths, dtype=torch.int64).repeat(4, 1)
    args = first_rows, _, ids, offsets = batch(lengths, dtype, device)
    bags, batch_size = torch.repeat_interleave(lengths.flatten()), max(lengths.shape[1], 1)
    features, samples, positions = bags // batch_size, bags % batch_size, torch.arange(len(bags))

    def check(results, infos):
        assert_same_bits(results, transposed(first_rows, ids, features, infos))

    op = ops.transpose_embedding_input
    check(op(*args), (features << 26 | samples).int())
    check(op(*args, info_B_num_bits=30), (features << 30 | samples).int())
    check(embedding.transpose_embedding_input(*args), bags.int())
    check(op(*args, True), positions * 4 + features)
    check(embedding.transpose_embedding_input(*args, nobag=True), positions * 4 + features)

    starts = _reference.complete_cumsum(lengths.sum(1))
    results = op(*args, is_index_select=True, total_L_offsets=starts.to(offsets))
    check(results, (positions - starts[features]) * 4 + features)


def test_transpose_gives_padding_to_no_table(device):
    first_rows, ids, offsets = (
        torch.tensor(x, device=device) for x in ([0, 10, 20], [9, -1, 2], [0, 1, 3])
    )
    results = embedding.transpose_embedding_input(first_rows, 5, ids, offsets)
    assert lists(results[:3]) == [[9, 20, 12], [9, 12, 20], [0, 1, -1]]


def test_transpose_with_variable_batch_sizes(device):
    first_rows, ids, offsets, bag_infos = (
        torch.tensor(x, device=device)
        for x in ([0, 10, 20], [1, 0, 1, 5], [0, 1, 3, 4], [0 << 8 | 0, 1 << 8 | 0, 1 << 8 | 1])
    )
    for nobag, infos in ((False, [0, 256, 256, 257]), (True, [0, 3, 5, 7])):
        results = ops.transpose_embedding_input(
            first_rows, 5, ids, offsets, nobag, bag_infos.int(), 8
        )
        assert lists(results[1:3]) == [[1, 10, 11, 15], infos]


def test_transpose_of_more_than_2_to_the_32_rows(device):
    lengths = torch.randint(9, (4, 99))
    args = first_rows, _, ids, _ = batch(lengths, torch.int64, device, rows=(2**33, 7, 2**40))
    bags = torch.repeat_interleave(lengths.flatten())
    expected = transposed(first_rows, ids, bags // 99, bags.int())
    assert_same_bits(embedding.transpose_embedding_input(*args), expected)


@given(data=st.data(), nobag=st.booleans(), is_mapped=st.booleans())
def test_transpose_of_hostile_input_stays_consistent(data, nobag, is_mapped, device):
    first_rows, ids, offsets, bag_infos = (
        torch.tensor(data.draw(st.lists(hostile, min_size=size, max_size=size)), device=device)
        for size in (3, 30, 7, 6)
    )
    bag_infos = bag_infos if is_mapped else None
    results = ops.transpose_embedding_input(first_rows, 9, ids, offsets, nobag, bag_infos, 8)
    rows, sorted_rows, _, values, lengths, count, starts = (each.cpu() for each in results)
    assert torch.equal(values.repeat_interleave(lengths), sorted_rows)
    assert torch.equal(rows.clamp(-(2**31), 2**31 - 1).sort().values, sorted_rows.sort().values)
    assert starts[count] == 30


def test_infos_metadata():
    unused = torch.zeros(0)
    assert ops.get_infos_metadata(unused, 4096, 1) == (31, 2**31 - 1)
    assert ops.get_infos_metadata(unused, 2**25 - 1, 64) == (25, 2**25 - 1)
    with raises("For T = 64, B must be from 0 to 33554431, got 33554432"):
        ops.get_infos_metadata(unused, 2**25, 64)
    with raises("T must be from 1 to 2^31 - 1, got 0"):
        ops.get_infos_metadata(unused, 1, 0)


@index_dtypes
@pytest.mark.parametrize(("num_sets", "size"), [(1, 0), (1, 70), (7, 301), (64, 5000)])
def test_find_uncached(num_sets, size, dtype, device):
    state, ways = torch.full((num_sets, 32), -1), {}
    for row in range(0, 2 * size, 3):
        way = ops.lxu_cache_slot(row, num_sets), row % 32
        state[way] = row
    ways = {int(state[way]): way for way in map(tuple, (state >= 0).nonzero().tolist())}
    rows, count, invalid = torch.randperm(2 * size)[:size].to(dtype), size * 3 // 4, 2 * size
    rows[3:5] = torch.tensor([invalid, -1])[: len(rows[3:5])]

    expected_stamps, sets = torch.ones_like(state), torch.full((size,), num_sets, dtype=torch.int32)
    for index, row in enumerate(rows[:count].tolist()):
        if row in ways:
            expected_stamps[ways[row]] = 9
        elif row not in (invalid, -1):
            sets[index] = ops.lxu_cache_slot(row, num_sets)
    order, length = (
        sets.argsort(stable=True),
        torch.tensor([count], dtype=torch.int32, device=device),
    )
    for layout in LAYOUTS.values():
        stamps, held = layout(torch.ones_like(state, device=device)), layout(state.to(device))
        results = embedding.lru_cache_find_uncached_cuda(
            layout(rows.to(device)), length, invalid, held, 9, stamps
        )
        assert_same_bits((*results, stamps), (sets[order], rows[order], expected_stamps))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout(layout, device):
    transpose = batch(torch.randint(60, (4, 50)), torch.int64, device)
    ids = transpose[2]
    for op, args in (
        (ops.transpose_embedding_input, transpose),
        (ops.get_unique_indices_with_inverse, (ids.int(), 300_000, True, True)),
        (ops.radix_sort_pairs, (ids, ids.flip(0).float())),
        (ops.warp_bitonic_sort, (ids[:96].view(3, 32), ids[-96:].view(3, 32))),
    ):
        changed = [layout(arg) if torch.is_tensor(arg) else arg for arg in args]
        assert_same_bits(op(*changed), op(*args))


def test_errors(device):
    ids = torch.zeros(4, dtype=torch.int32, device=device)
    state = torch.zeros(2, 32, dtype=torch.int64, device=device)
    transpose, find = ops.transpose_embedding_input, ops.lru_cache_find_uncached
    for op, args, message in (
        (ops.radix_sort_pairs, (ids, ids, 0, 33), "must be in order from 0 to 32, got 0 and 33"),
        (ops.radix_sort_pairs, (ids, ids, 5, 4), "must be in order from 0 to 32, got 5 and 4"),
        (ops.radix_sort_pairs, (ids, ids[1:]), "values must have shape [4], got [3]"),
        (ops.radix_sort_pairs, (ids, ids.half()), "values must be int32 or int64 or float32 or"),
        (ops.radix_sort_pairs, (ids[:1].expand(2**32),) * 2, "can sort fewer than 2^32 entries"),
        (ops.warp_bitonic_sort, (ids, ids), "keys must have rows of 32, got shape [4]"),
        (ops.warp_bitonic_sort, (state, state[0]), "values must have shape [2, 32], got [32]"),
        (ops.get_unique_indices, (ids, -1, True), "max_indices must not be negative, got -1"),
        (ops.get_unique_indices, (ids[:1].expand(2**31), 1, True), "fewer than 2^31 entries"),
        (transpose, (ids[:1], 1, ids, ids), "hash_size_cumsum must have at least two entries"),
        (transpose, (ids, 32, ids, ids), "total_hash_size_bits must be from 0 to 31 for int32"),
        (transpose, (ids[:3], 1, ids, ids), "T * B + 1 entries for the T = 2 features, got 4"),
        (transpose, (ids, 1, ids, ids, False, None, 31), "room for B = 1 and T = 3 in 32 bits"),
        (transpose, (ids[:2], 1, ids, ids, False, None, 1), "room for B = 3 and T = 1 in 32 bits"),
        (transpose, (ids, 1, ids, ids, False, ids), "vbe_b_t_map must have shape [3], got [4]"),
        (transpose, (ids, 1, ids, ids, False, None, 26, 0, -2), "must not be negative, got -2"),
        (transpose, (ids, 1, ids, ids, False, None, 26, 0, -1, True), "needs total_L_offsets"),
        (find, (ids, ids, 1, state, 1, state), "unique_indices_length must have shape [1], got"),
        (find, (ids, ids[:1], 1, state[:0], 1, state), "must have shape [C, 32], with C from 1"),
        (find, (ids, ids[:1], 1, state, 1, state[:1]), "lru_state must have shape [2, 32], got"),
        (find, (ids, ids[:1], 1, state, 1, state[0].expand(2, 32)), "must not be expanded"),
    ):
        with raises(message):
            op(*args)


@pytest.mark.peer("fbgemm")
@index_dtypes
def test_unique_equals_fbgemm(dtype, device):
    args = skewed_ids(10**6, 200_000, dtype).to(device), 10**6, True, True
    ours, theirs = (each.get_unique_indices_with_inverse(*args) for each in (ops, torch.ops.fbgemm))
    count = int(theirs[1])
    assert_same_bits(
        *([each[0][:count], each[1], each[2][:count], each[3]] for each in (ours, theirs))
    )
    assert ops.get_infos_metadata(args[0], 9, 200) == torch.ops.fbgemm.get_infos_metadata(
        args[0], 9, 200
    )


@pytest.mark.cuda
@pytest.mark.peer("fbgemm")
@index_dtypes
@pytest.mark.parametrize("form", ["pooled", "unpooled", "variable", "index select"])
def test_transpose_equals_fbgemm(form, dtype):
    """There is no padding, which FBGEMM takes for the last row of the table before."""
    args = *_, offsets = batch(torch.randint(90, (4, 1000)), dtype, "cuda")
    bags = torch.arange(4000, dtype=torch.int32, device="cuda")
    options = {
        "pooled": {"info_B_num_bits": 30},
        "unpooled": {"nobag": True},
        "variable": {"vbe_b_t_map": bags // 1000 << 26 | 5, "info_B_mask": 2**26 - 1},
        "index select": {
            "is_index_select": True,
            "total_L_offsets": offsets[::1000].contiguous(),
            "fixed_L_per_warp": 64,
            "num_warps_per_feature": 1500,
        },
    }[form]
    ours, theirs = (
        each.transpose_embedding_input(*args, **options) for each in (ops, torch.ops.fbgemm)
    )
    theirs[3][theirs[5] :] = 0
    assert_same_bits(ours, theirs)


@pytest.mark.cuda
@pytest.mark.peer("fbgemm")
def test_find_uncached_reads_fbgemms_cache():
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(9000, 4, tbe.EmbeddingLocation.MANAGED_CACHING, tbe.ComputeDevice.CUDA)],
        cache_sets=37,
        uvm_host_mapped=True,
    )
    rows, offsets = torch.randperm(9000, device="cuda")[:2000], torch.tensor([0, 1000]).cuda()
    module(rows[:1000], offsets)
    state, stamps = module.lxu_cache_state, torch.zeros_like(module.lxu_state)
    locations = torch.ops.fbgemm.lxu_cache_lookup(rows, state, 9000)
    sets, missed = ops.lru_cache_find_uncached(rows, offsets[1:].int() * 2, 9000, state, 1, stamps)
    assert stamps.flatten().nonzero().flatten().tolist() == sorted(
        locations[locations >= 0].tolist()
    )
    assert sorted(missed[sets < 37].tolist()) == sorted(rows[locations < 0].tolist())
    assert 900 < stamps.sum() <= 1000
