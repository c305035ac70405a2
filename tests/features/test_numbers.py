"""The feature ops on numbers."""

import math
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.samples import SAMPLES
from harness.support import LAYOUTS, assert_same_bits, ops, raises
from harness.tensors import tensors_of
from serrate import _reference, features
from tests.features.support import (
    INF,
    INT64_MAX,
    INT64_MIN,
    NAN,
    column_sizes,
    draw_coarse,
    draw_ids,
    int64s,
    lists,
    multi_hash,
    recis_op,
    signed,
)

MASKABLE = [torch.float32, torch.float64, torch.int32, torch.int64]


def draw_hashes(counts, device):
    """Multipliers, primes on both sides of 2^31, and numbers of buckets."""
    return [[draw_ids((count,), device).abs() // 4 + 1 for count in counts] for _ in range(3)]


def test_bucketize_by_eye(device):
    values = torch.tensor([[0.5, 1, 2, 2.5], [3, INF, -INF, NAN]], device=device)
    zeros = torch.tensor([-0.0, 0.0], device=device)
    boundaries = [torch.tensor(b, device=device) for b in ([1.0, 2, 2, 3], [], [0.0])]
    buckets = ops.fused_bucketized([values, values, zeros], boundaries)
    assert [b.tolist() for b in buckets] == [[0, 1, 3, 3, 4, 4, 0, 4], [0] * 8, [1, 1]]


@column_sizes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bucketize(sizes, dtype, device):
    values = [draw_coarse(size, device, dtype) for size in sizes]
    counts = [(index * 7 + 1) % 70 for index in range(len(sizes))]
    boundaries = [draw_coarse(count, device, dtype).sort().values for count in counts]
    expected = _reference.fused_bucketized(values, boundaries)
    assert_same_bits(ops.fused_bucketized(values, boundaries), expected)


@pytest.mark.parametrize("count", [1, 2, 3, 63, 64, 2047, 2048, 2049, 50_000])
def test_every_bucket_is_reached(count, device):
    boundaries = torch.arange(count, dtype=torch.float32, device=device)
    values = torch.arange(-1, count, dtype=torch.float32, device=device)
    assert ops.fused_bucketized([values], [boundaries])[0].tolist() == list(range(count + 1))


def test_mod_by_eye(device):
    cases = [(10, 3, 1), (-1, 10, 5), (-1, 1000003, 350686), (-(2**63), 7, 1)]
    cases += [(5, -3, 5), (-1, -3, 2), (-5, -3, -5)]
    ids, mods, expected = torch.tensor(cases, device=device).T
    assert_same_bits(ops.fused_uint64_mod(list(ids), mods), list(expected))


@given(ids=st.lists(int64s, min_size=1), mods=st.lists(int64s.filter(bool), min_size=1))
def test_mod_equals_pythons(ids, mods, device):
    results = ops.fused_uint64_mod(
        [torch.tensor(ids, device=device)] * len(mods), torch.tensor(mods)
    )
    expected = [[(x % 2**64) % (mod % 2**64) for x in ids] for mod in mods]
    assert [[x % 2**64 for x in result.tolist()] for result in results] == expected


@column_sizes
def test_mod(sizes, device):
    ids = [draw_ids((size,), device) for size in sizes]
    mods = torch.randint(1, 2**40, (len(sizes),), device=device)
    assert_same_bits(
        ops.fused_uint64_mod(ids, mods), _reference.fused_uint64_mod(ids, mods.tolist())
    )


def test_int32_ids_and_parameters_mean_the_same(device):
    ids, mods = draw_ids((3000,), device).int(), torch.tensor([10, -7], device=device)
    expected = ops.fused_uint64_mod([ids.long()] * 2, mods)
    assert_same_bits(ops.fused_uint64_mod([ids] * 2, mods.int()), expected)
    expected = ops.ids_encode([ids.long()] * 2, mods.abs())
    assert_same_bits(ops.ids_encode([ids] * 2, mods.abs().int()), expected)
    expected = ops.fused_multi_hash([ids.long()], *[[mods]] * 3)
    assert_same_bits(ops.fused_multi_hash([ids], *[[mods.int()]] * 3), expected)


def test_encode_by_eye(device):
    cases = [(1, 0, 1), (3, 1, 4503599627370499), (-1, 0, 4503599627370495)]
    cases += [(2**52 + 5, 1, 4503599627370501), (7, 2048, -9223372036854775801)]
    ids, table_ids, expected = torch.tensor(cases, device=device).T
    assert_same_bits(ops.ids_encode(list(ids), table_ids), expected)


@pytest.mark.parametrize("table_id", [-1, 4096])
def test_encode_refuses_a_table_id_that_would_pass_for_another(table_id, device):
    ids = [torch.tensor([7], device=device)] * 2
    with raises(f"ids_encode: table_ids[1] must be at least 0 and below 4096, got {table_id}"):
        ops.ids_encode(ids, torch.tensor([0, table_id]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("last", "shown"), [(0.5, "0.5"), (torch.nan, "NaN")])
def test_the_cpu_refuses_unsorted_boundaries(last, shown, dtype):
    values, boundaries = torch.ones(3, dtype=dtype), torch.tensor([1, 1, last], dtype=dtype)
    with raises(f"fused_bucketized: boundaries[1] must be sorted, got {shown} after 1 at index 2"):
        ops.fused_bucketized([values] * 2, [boundaries[:2], boundaries])


@given(columns=st.lists(st.tuples(st.lists(int64s), st.integers(0, 4095)), min_size=1))
def test_encode_equals_pythons(columns, device):
    ids = [torch.tensor(values, dtype=torch.int64, device=device) for values, _ in columns]
    codes = ops.ids_encode(ids, torch.tensor([table for _, table in columns]))
    expected = [signed(x % 2**52 + table * 2**52) for values, table in columns for x in values]
    assert codes.tolist() == expected


@column_sizes
def test_encode(sizes, device):
    ids = [draw_ids((size,), device) for size in sizes]
    table_ids = torch.randint(4096, (len(sizes),), device=device)
    assert_same_bits(ops.ids_encode(ids, table_ids), _reference.ids_encode(ids, table_ids.tolist()))


def test_multi_hash_by_eye(device):
    def hashes(ids, *parameters):
        tensors = ([torch.tensor(items, device=device)] for items in (ids, *parameters))
        return torch.stack(ops.fused_multi_hash(*tensors), dim=1).tolist()

    usual = [1, 3, 5, 7], [28979, 46997, 66977, 82997], [1000] * 4
    assert hashes([12345, -1], *usual) == [[345, 35, 725, 418], [978, 994, 972, 990]]
    assert hashes([2**62 + 1, INT64_MIN], *usual) == [[804, 626, 414, 682], [373, 246, 159, 353]]
    assert hashes([2**62 + 5], [1], [2**63 - 25], [1000]) == [[-924]]
    assert hashes([-17], [1] * 4, [0, -1, 5, 5], [0, 7, 0, -1]) == [[-17, 0, 3, 0]]


@given(
    ids=st.lists(int64s, min_size=1), hashes=st.lists(st.tuples(int64s, int64s, int64s), min_size=1)
)
def test_multi_hash_equals_pythons(ids, hashes, device):
    parameters = ([each] for each in torch.tensor(hashes, device=device).T)
    results = ops.fused_multi_hash([torch.tensor(ids, device=device)], *parameters)
    assert lists(results) == [[multi_hash(x, *each) for x in ids] for each in hashes]


@column_sizes
@pytest.mark.parametrize("stay_on_the_host", [(), (1,), (0, 1, 2)], ids=str)
def test_multi_hash(sizes, stay_on_the_host, device):
    ids = [draw_ids((size,), "cpu") for size in sizes]
    counts = [70 if index == 4 else (index + 1) % 4 for index in range(len(sizes))]
    hashes = draw_hashes(counts, "cpu")
    expected = _reference.fused_multi_hash(ids, *map(lists, hashes))
    hashes = [
        [each.to("cpu" if kind in stay_on_the_host else device) for each in tensors]
        for kind, tensors in enumerate(hashes)
    ]
    assert_same_bits(ops.fused_multi_hash([each.to(device) for each in ids], *hashes), expected)


@pytest.mark.parametrize(
    ("dtype", "values", "masks", "expected"),
    [
        (torch.float32, [0.1, 16777216, INF, 1], [0.1, 16777217, 1e300], [0, 0, 0, 1]),
        (torch.float64, [0.1, 0.10000000149011612], [0.1], [0, 1]),
        (torch.float32, [NAN, 0.0, -0.0], [NAN, -0.0], [1, 0, 0]),
        (torch.float64, [NAN, -0.0, -INF], [0.0, -NAN], [1, 0, 1]),
        (torch.int32, [2, 3, 0], [2.7, -0.5], [0, 1, 0]),
        (torch.int64, [2, 3, 0], [2.7, -0.5], [0, 1, 0]),
        (torch.int64, [2**53, 2**53 + 1], [2**53], [0, 1]),
        (torch.int64, [INT64_MAX, INT64_MAX - 1, INT64_MIN], [INT64_MAX, INT64_MIN], [0, 1, 0]),
        (torch.int64, [INT64_MAX, INT64_MIN, 0], [1e30, NAN], [0, 1, 1]),
        (torch.int32, [2**31 - 1, -(2**31), 0], [-INF, NAN], [1, 0, 1]),
        (torch.int32, [2**31 - 1, 5], [2**32 + 5], [0, 1]),
        (torch.int64, [0, 1], [], [1, 1]),
    ],
    ids=str,
)
@pytest.mark.parametrize("others", [[], [*range(100, 150)]], ids=["compared", "searched"])
def test_number_mask_by_eye(dtype, values, masks, expected, others, device):
    inputs = [torch.tensor(values, dtype=dtype, device=device)]
    kept = ops.fused_number_mask(inputs, [masks + others])
    assert_same_bits(kept, [torch.tensor(expected, dtype=torch.float32)])


@pytest.mark.parametrize("mask", [2**53 + 1, -1234567890123456789, 2**64 - 1])
def test_a_mask_that_would_match_another_id_is_refused(mask, device):
    ids = [torch.ones(1, dtype=torch.int64, device=device)] * 2
    calls = [ops.fused_number_mask, *[features.fused_number_mask] * (device == "cuda")]
    for call in calls:
        with raises(f"masks[1] must hold integers that a double holds, got {mask}. Mask such ids"):
            call(ids, [[1], [NAN, mask]])
    assert ops.fused_number_mask([ids[0].float()], [[mask]])[0].item() == 1


@pytest.mark.parametrize("name", [name for name in SAMPLES if re.match("fused_(?!cat)", name)])
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.unsanitized
def test_resizing_one_output_leaves_the_others_alone(name, is_compiled, device):
    torch.compiler.reset()
    op, args = getattr(ops, name), SAMPLES[name](50, device)
    call = torch.compile(lambda *args: op(*args), backend="aot_eager") if is_compiled else op
    results, expected = tensors_of(call(*args)), tensors_of(op(*args))
    while results:
        first, _ = results.pop(0), expected.pop(0)
        first.resize_(first.numel() + 20).fill_(-1)
        assert_same_bits(results, expected)


@given(values=st.lists(int64s), masks=st.lists(int64s.map(float) | st.floats(), max_size=40))
def test_number_mask_equals_pythons(values, masks, device):
    integers = {int(min(max(mask, INT64_MIN), INT64_MAX)) for mask in masks if not math.isnan(mask)}
    values = values + sorted(integers)[::2]
    (kept,) = ops.fused_number_mask(
        [torch.tensor(values, dtype=torch.int64, device=device)], [masks]
    )
    assert kept.tolist() == [value not in integers for value in values]


@column_sizes
@pytest.mark.parametrize("dtype", MASKABLE)
def test_number_mask(sizes, dtype, device):
    values = [draw_coarse(size, "cpu", dtype) for size in sizes]
    masks = [draw_coarse((index * 7 + 2) % 20, "cpu").tolist() for index in range(len(sizes))]
    kept = ops.fused_number_mask([column.to(device) for column in values], masks)
    assert_same_bits(kept, _reference.fused_number_mask(values, masks))


@pytest.mark.parametrize("count", [16, 17, 256, 257, 1025, 2048, 2049, 4000, 4001, 50_000])
def test_every_number_mask_is_found(count, device):
    values, masks = torch.arange(-1, 2 * count, device=device), torch.randperm(count) * 2.0
    assert_same_bits(ops.fused_number_mask([values], [masks.tolist()]), [values % 2.0])


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout(layout, device):
    def placed(tensors):
        return [*map(layout, tensors)]

    shapes = [(2500,), (30, 70), (2, 3, 5)]
    values = [draw_coarse(shape, device) for shape in shapes]
    boundaries = [draw_coarse(9, device).sort().values for _ in shapes]
    buckets = ops.fused_bucketized(placed(values), placed(boundaries))
    assert_same_bits(buckets, _reference.fused_bucketized(values, boundaries))
    kept = ops.fused_number_mask(placed(values[:1]), [[0.5, 1]])
    assert_same_bits(kept, _reference.fused_number_mask(values[:1], [[0.5, 1]]))

    ids, mods = [draw_ids(shape, device) for shape in shapes], [3, 1000, 2**35]
    operands = layout(torch.tensor(mods, device=device))
    expected = _reference.fused_uint64_mod(ids, mods)
    assert_same_bits(ops.fused_uint64_mod(placed(ids), operands), expected)
    table_ids = layout(torch.tensor(tables := [3, 1000, 4095], device=device))
    assert_same_bits(ops.ids_encode(placed(ids), table_ids), _reference.ids_encode(ids, tables))
    hashes = draw_hashes([3, 1, 2], device)
    expected = _reference.fused_multi_hash(ids, *map(lists, hashes))
    assert_same_bits(ops.fused_multi_hash(placed(ids), *map(placed, hashes)), expected)


def test_outputs_are_aligned_and_disjoint(device):
    ids = [draw_ids((size,), device) for size in (3, 1, 5)]
    results = ops.fused_uint64_mod(ids, torch.tensor([9] * 3))
    assert [result.data_ptr() % 16 for result in results] == [0] * 3
    for index, result in enumerate(results):
        result.fill_(index)
    assert lists(results) == [[0] * 3, [1], [2] * 5]


def test_no_columns():
    nothing = torch.zeros(0, dtype=torch.int64)
    assert ops.fused_bucketized([], []) == ops.fused_uint64_mod([], nothing) == []
    assert ops.fused_multi_hash([], [], [], []) == []
    assert_same_bits(ops.ids_encode([], nothing), nothing)
    with raises("fused_number_mask: Input vector must not be empty"):
        ops.fused_number_mask([], [])


def test_a_first_column_left_on_meta_gives_no_unwritten_memory():
    ids = [torch.ones(1, dtype=torch.int64, device=device) for device in ("meta", "cpu")]
    assert all(each.is_meta for each in ops.fused_uint64_mod(ids, torch.tensor([2, 3])))


def test_a_call_with_many_columns_keeps_no_reference():
    ids = [torch.ones(1, dtype=torch.int64) for _ in range(50)]
    ops.ids_encode(ids, torch.arange(50))
    assert {column._use_count() for column in ids} == {1}


@pytest.mark.peer("recis")
class TestBesideRecis:
    SIZES = [1, 77, 5000, 70_001] * 10

    def assert_equal(self, name, *args):
        assert_same_bits(getattr(ops, name)(*args), recis_op(name)(*args))

    def test_bucketize(self, device):
        values = [draw_coarse(size, device).log() for size in self.SIZES]  # With NaN and -inf.
        unsorted = [draw_coarse(3 * index + 1, device) for index in range(len(values))]
        self.assert_equal("fused_bucketized", values, [each.sort().values for each in unsorted])
        if device == "cuda":
            self.assert_equal("fused_bucketized", values, unsorted)

    @pytest.mark.parametrize(("name", "bits"), [("fused_uint64_mod", -1), ("ids_encode", 4095)])
    def test_mod_and_encode(self, name, bits, device):
        ids = [draw_ids((size,), device) for size in self.SIZES]
        self.assert_equal(name, ids, draw_ids((len(ids),), device) & bits | 1)

    def test_multi_hash(self, device):
        ids = [draw_ids((size,), device) for size in self.SIZES[:12]]
        self.assert_equal("fused_multi_hash", ids, *draw_hashes([4, 1, 3] * 4, device))

    @pytest.mark.cuda
    @pytest.mark.parametrize("dtype", MASKABLE)
    def test_number_mask(self, dtype):
        values = [draw_coarse(size, "cuda", dtype) for size in self.SIZES]
        masks = [[*draw_coarse(index, "cpu").tolist(), 1e30] for index in range(len(values))]
        self.assert_equal("fused_number_mask", values, masks)


ERRORS = {
    "fused_bucketized": [
        (
            lambda x, i: ([x], [x, x]),
            "values and boundaries must have the same length, got 1 and 2",
        ),
        (lambda x, i: ([], [x]), "values and boundaries must have the same length"),
        (lambda x, i: ([i], [x]), "values[0] must be float32 or float64, got int64"),
        (lambda x, i: ([x, x.double()], [x, x]), "values[1] must be float32, got"),
        (lambda x, i: ([x], [i]), "boundaries[0] must be float32, got int64"),
        (lambda x, i: ([x], [x.expand(2**31)]), "boundaries[0] must have fewer than"),
    ],
    "fused_uint64_mod": [
        (lambda x, i: ([x], i), "values[0] must be int32 or int64, got float32"),
        (lambda x, i: ([i], x), "mods must be int32 or int64, got float32"),
        (lambda x, i: ([i, i], i), "mods must have one entry for each of the 2 values"),
        (lambda x, i: ([i, i], torch.tensor([1, 0])), "mods[1] must not be zero"),
    ],
    "ids_encode": [
        (lambda x, i: ([x], i), "ids[0] must be int32 or int64, got float32"),
        (lambda x, i: ([i], x), "table_ids must be int32 or int64, got float32"),
        (lambda x, i: ([], i), "table_ids must have one entry for each of the 0 ids, got 1"),
        (lambda x, i: ([i.expand(2**59)] * 64, i.expand(64)), "an output of shape"),
    ],
    "fused_multi_hash": [
        (lambda x, i: ([i], [i], [], [i]), "inputs and primes must have the same length"),
        (lambda x, i: ([x], [i], [i], [i]), "inputs[0] must be int32 or int64, got float32"),
        (lambda x, i: ([i], [i], [i], [x]), "bucket_nums[0] must be int32 or int64, got float32"),
        (lambda x, i: ([i, i], [i, i.int()], [i, i], [i, i]), "muls[1] must be int64, got int32"),
        (lambda x, i: ([i[:0]], *[[i.expand(2**40)]] * 3), "muls[0] must have at most 2^20"),
        (lambda x, i: ([i], [i], [i[:0]], [i]), "primes[0] must have the 1 entries of muls[0]"),
    ],
    "fused_number_mask": [
        (lambda x, i: ([x], []), "inputs and masks must have the same length, got 1 and 0"),
        (lambda x, i: ([x, x[None]], [[], []]), "All input tensors must be 1-dimensional"),
        (lambda x, i: ([x, i], [[], []]), "inputs[1] must be float32, got int64"),
        (
            lambda x, i: ([x.half()], [[]]),
            "All input tensors must be of type float32, float64, int32, or int64, but inputs[0] is",
        ),
    ],
}


@pytest.mark.parametrize(
    ("name", "call", "message"), [(name, *case) for name in ERRORS for case in ERRORS[name]]
)
def test_errors(name, call, message, device):
    ones = torch.ones(1, device=device)
    with raises(f"{name}: {message}"):
        getattr(ops, name)(*call(ones, ones.long()))


@pytest.mark.cuda
class TestOnTheGpu:
    def test_a_zero_modulus_on_the_device_leaves_the_ids(self):
        ids = [draw_ids((99,), "cuda")]
        assert_same_bits(ops.fused_uint64_mod(ids, torch.tensor([0], device="cuda")), ids)

    @pytest.mark.unsanitized
    def test_more_than_2_to_the_31_elements(self):
        values = torch.zeros(2**31 + 3, device="cuda")
        values[-2:] = 5
        (buckets,) = ops.fused_bucketized([values], [torch.tensor([-1.0, 1.0], device="cuda")])
        assert (buckets[-3:].tolist(), buckets.sum().item()) == ([1, 2, 2], 2**31 + 5)
        del values, buckets
        ids = torch.tensor([7], device="cuda").expand(2**30 + 1)
        hashes = ([torch.tensor(items)] for items in ([1, 2], [5, 5], [9, 9]))
        assert [each.aminmax() for each in ops.fused_multi_hash([ids], *hashes)] == [(2, 2), (4, 4)]
