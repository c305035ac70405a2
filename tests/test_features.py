import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from serrate import _reference
from serrate.features import fused_bucketize_gpu, fused_uint64_mod_gpu
from tests.support import LAYOUTS, assert_same_bits, ops

INF, NAN = float("inf"), float("nan")
# Few columns, more than one launch takes, and sizes around a tile and a CPU thread's share.
column_sizes = pytest.mark.parametrize(
    "sizes",
    [[0], [0, 0], [1, 0, 2047, 2048, 2049, 100_001, 3], list(range(33)), [5, 0, 2100] * 200],
    ids=lambda sizes: f"{len(sizes)} columns",
)


def draw_ids(sizes, device):
    return torch.randint(-(2**63), 2**63 - 1, sizes, device=device)


def draw_coarse(sizes, device, dtype=torch.float32):
    """Multiples of 1/8, so that values often tie with boundaries."""
    return (torch.randn(sizes, dtype=dtype, device=device) * 16).round() / 8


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


int64s = st.integers(-(2**63), 2**63 - 1) | st.sampled_from([-(2**63), -1, 1, 2**32, 2**63 - 1])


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


def test_int32_ids_and_moduli_mean_the_same(device):
    ids, mods = draw_ids((3000,), device).int(), torch.tensor([10, -7], device=device)
    expected = ops.fused_uint64_mod([ids.long()] * 2, mods)
    assert_same_bits(ops.fused_uint64_mod([ids] * 2, mods.int()), expected)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout(layout, device):
    shapes = [(2500,), (30, 70), (2, 3, 5)]
    values = [draw_coarse(shape, device) for shape in shapes]
    boundaries = [draw_coarse(9, device).sort().values for _ in shapes]
    buckets = ops.fused_bucketized([*map(layout, values)], [*map(layout, boundaries)])
    assert_same_bits(buckets, _reference.fused_bucketized(values, boundaries))
    ids, mods = [draw_ids(shape, device) for shape in shapes], [3, 1000, 2**35]
    results = ops.fused_uint64_mod([*map(layout, ids)], layout(torch.tensor(mods, device=device)))
    assert_same_bits(results, _reference.fused_uint64_mod(ids, mods))


def test_outputs_are_aligned_and_disjoint(device):
    ids = [draw_ids((size,), device) for size in (3, 1, 5)]
    results = ops.fused_uint64_mod(ids, torch.tensor([9] * 3))
    assert [result.data_ptr() % 16 for result in results] == [0] * 3
    for index, result in enumerate(results):
        result.fill_(index)
    assert [result.tolist() for result in results] == [[0] * 3, [1], [2] * 5]


def test_no_columns():
    no_mods = torch.zeros(0, dtype=torch.int64)
    assert ops.fused_bucketized([], []) == ops.fused_uint64_mod([], no_mods) == []
    assert fused_bucketize_gpu([], []) == fused_uint64_mod_gpu([], []) == []


@pytest.mark.peer("recis")
def test_equals_recis(device):
    sizes = [1, 77, 5000, 70_001] * 10
    values = [draw_coarse(size, device).log() for size in sizes]  # With NaN and -inf.
    unsorted = [draw_coarse(3 * index + 1, device) for index in range(len(sizes))]
    for boundaries in (unsorted, [b.sort().values for b in unsorted]):
        expected = torch.ops.recis.fused_bucketized(values, boundaries)
        assert_same_bits(ops.fused_bucketized(values, boundaries), expected)
    ids = [draw_ids((size,), device) for size in sizes]
    mods = draw_ids((len(sizes),), device) >> torch.arange(len(sizes), device=device)
    assert_same_bits(ops.fused_uint64_mod(ids, mods), torch.ops.recis.fused_uint64_mod(ids, mods))


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        (
            "bucketized",
            lambda x, i: ([x], [x, x]),
            "values and boundaries must have the same length",
        ),
        ("bucketized", lambda x, i: ([], [x]), "values and boundaries must have the same length"),
        ("bucketized", lambda x, i: ([i], [x]), "values[0] must be float32 or float64, got int64"),
        ("bucketized", lambda x, i: ([x, x.double()], [x, x]), "values[1] must be float32, got"),
        ("bucketized", lambda x, i: ([x], [i]), "boundaries[0] must be float32, got int64"),
        ("bucketized", lambda x, i: ([x], [x.expand(2**31)]), "boundaries[0] must have fewer than"),
        ("uint64_mod", lambda x, i: ([x], i), "values[0] must be int32 or int64, got float32"),
        ("uint64_mod", lambda x, i: ([i], x), "mods must be int32 or int64, got float32"),
        (
            "uint64_mod",
            lambda x, i: ([i, i], i),
            "mods must have one entry for each of the 2 values",
        ),
        ("uint64_mod", lambda x, i: ([i, i], torch.tensor([1, 0])), "mods[1] must not be zero"),
    ],
)
def test_errors(name, call, message, device):
    ones = torch.ones(1, device=device)
    with pytest.raises(RuntimeError, match=re.escape(f"fused_{name}: {message}")):
        getattr(ops, f"fused_{name}")(*call(ones, ones.long()))


def test_wrappers_refuse_the_cpu():
    ones = torch.ones(1)
    with pytest.raises(AssertionError, match=r"^values and boundaries must have the same length$"):
        fused_bucketize_gpu([ones], [])
    with pytest.raises(AssertionError, match=r"^tensors must be on cuda, but got cpu$"):
        fused_bucketize_gpu([ones], [ones])
    with pytest.raises(AssertionError, match=r"^tensors must be on cuda, but got cpu$"):
        fused_uint64_mod_gpu([ones.long()], [3])


@pytest.mark.cuda
class TestOnTheGpu:
    @pytest.mark.parametrize(
        ("wrapper", "call", "message"),
        [
            (fused_bucketize_gpu, lambda x, i: ([x], []), "must have the same length"),
            (fused_bucketize_gpu, lambda x, i: ([x, x.cpu()], [i, i]), "on cuda, but got cpu"),
            (
                fused_bucketize_gpu,
                lambda x, i: ([x.double()],) * 2,
                "float32, but got torch.float64",
            ),
            (fused_bucketize_gpu, lambda x, i: ([x], [i.cpu()]), "float32, but got torch.int64"),
            (fused_bucketize_gpu, lambda x, i: ([x], [x.cpu()]), "on cuda, but got cpu"),
            (
                fused_uint64_mod_gpu,
                lambda x, i: ([i, i.int()], [2, 2]),
                "int64, but got torch.int32",
            ),
            (fused_uint64_mod_gpu, lambda x, i: ([i.int()], [2]), "int64, but got torch.int32"),
        ],
    )
    def test_wrappers_keep_recis_assertions(self, wrapper, call, message):
        ones = torch.ones(1, device="cuda")
        with pytest.raises(AssertionError, match=f"{message}$"):
            wrapper(*call(ones, ones.long()))

    @pytest.mark.unsanitized
    def test_wrappers_replay_from_a_cuda_graph_and_compile(self):
        def transform(values, ids):
            return fused_bucketize_gpu(values, [boundaries] * 2), fused_uint64_mod_gpu(ids, [7, 10])

        boundaries, graph = torch.linspace(-1, 1, 5, device="cuda"), torch.cuda.CUDAGraph()
        values, ids = torch.zeros(2, 99, device="cuda"), draw_ids((2, 99), "cuda")
        with torch.cuda.graph(graph):
            results = transform(list(values), list(ids))
        values, ids = list(values.normal_()), list(ids.random_())
        graph.replay()
        expected = _reference.fused_bucketized(values, [boundaries] * 2)
        expected += _reference.fused_uint64_mod(ids, [7, 10])
        assert_same_bits(results, expected)
        compiled = torch.compile(transform, fullgraph=True, backend="aot_eager")
        assert_same_bits(compiled(values, ids), expected)

    def test_a_zero_modulus_on_the_device_leaves_the_ids(self):
        ids = [draw_ids((99,), "cuda")]
        assert_same_bits(fused_uint64_mod_gpu(ids, torch.tensor([0], device="cuda")), ids)

    @pytest.mark.unsanitized
    def test_more_than_2_to_the_31_elements(self):
        values = torch.zeros(2**31 + 3, device="cuda")
        values[-2:] = 5
        buckets = fused_bucketize_gpu([values], [torch.tensor([-1.0, 1.0], device="cuda")])[0]
        assert (buckets[-3:].tolist(), buckets.sum().item()) == ([1, 2, 2], 2**31 + 5)
