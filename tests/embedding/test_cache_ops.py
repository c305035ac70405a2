"""The row cache's ops, beside a model of their policies in plain Python."""

from collections import Counter
from copy import deepcopy
from itertools import accumulate

import pytest
import torch

from harness.embedding.lookups import int8_values
from harness.support import LAYOUTS, assert_same_bits, forbidding_syncs, ops, raises
from serrate import _reference

POLICIES = "lru", "lru with locks", "lfu"
every_policy = pytest.mark.parametrize("policy", POLICIES)
FP32, FP16, BF16, INT8 = torch.float32, torch.float16, torch.bfloat16, torch.uint8


def encode(values, dtype):
    return ops.FloatToFused8BitRowwiseQuantized(values) if dtype == INT8 else values.to(dtype)


def decode(rows):
    return int8_values(rows.cpu()).float() if rows.dtype == INT8 else rows.cpu().float()


class Cache:
    """FBGEMM's tensors, for a table to each feature. An uncached feature comes after the first."""

    def __init__(self, device, policy, num_sets=2, dims=(8, 20), rows=90, dtypes=(FP32, FP32)):
        self.policy, self.rows, self.dims, self.time = policy, rows, dims, 0
        self.num_rows = rows * len(dims)
        generator = torch.Generator().manual_seed(0)
        tables = [encode(torch.randn(rows, dim, generator=generator), dtypes[0]) for dim in dims]
        starts = list(accumulate((table.numel() for table in tables[:-1]), initial=0))

        def per_feature(values, uncached):
            return [values[0], uncached, *values[1:]]

        def tensor(values, dtype=torch.int64):
            return torch.tensor(values, dtype=dtype, device=device)

        self.weights = torch.cat([table.flatten() for table in tables]).to(device)
        self.first_rows = tensor(per_feature(range(0, self.num_rows + 1, rows), -1))
        self.features = tensor([0, *range(2, len(dims) + 1)], torch.int32).repeat_interleave(rows)
        self.starts = tensor(per_feature(starts, 0))
        self.dim_offsets = tensor([0, *accumulate(per_feature(dims, 4))], torch.int32)
        self.tags = torch.full((num_sets, 32), -1, device=device)
        self.cached = torch.zeros(num_sets * 32, max(dims), dtype=dtypes[1], device=device)
        self.usage = torch.zeros_like(self.tags)
        if policy == "lfu":
            self.usage = tensor([0] * (self.num_rows + 1))
        self.locks, self.stats = torch.zeros_like(self.tags).int(), tensor([0] * 6, torch.int32)

    def call(self, rows, is_stochastic=False):
        """The name and the arguments of the op that takes in the next batch."""
        self.time += 1
        tables = self.weights, self.first_rows, self.num_rows, self.features, self.starts
        common = *tables, self.dim_offsets, rows, self.tags, self.cached
        if self.policy == "lfu":
            return "lfu_cache_populate", (*common, self.usage, is_stochastic)
        options = True, self.stats, self.policy == "lru with locks", self.locks
        return "lru_cache_populate", (*common, self.time, self.usage, is_stochastic, *options)

    def populate(self, rows, is_stochastic=False, library=ops):
        name, arguments = self.call(torch.as_tensor(rows).to(self.tags.device), is_stochastic)
        getattr(library, name)(*arguments)

    def flush_arguments(self, is_stochastic=False):
        tables = self.weights, self.first_rows, self.features, self.starts, self.dim_offsets
        return *tables, sum(self.dims) + 4, self.tags, self.cached, is_stochastic

    def tables(self):
        padding = 8 * (self.weights.dtype == INT8)
        tables = self.weights.split([self.rows * (dim + padding) for dim in self.dims])
        return [table.view(self.rows, -1) for table in tables]

    def values(self):
        """Of every row: the cache's where it has one."""
        rows = [row for table in self.tables() for row in decode(table)]
        for row, values in zip(self.tags.flatten().tolist(), decode(self.cached), strict=True):
            if row >= 0:
                rows[row] = values[: len(rows[row])]
        return torch.cat(rows)

    def state(self):
        return [self.weights, self.tags, self.cached, self.usage, self.locks, self.stats]


class Policy:
    """Which row each way holds. Of two ways that are worth the same, the first goes."""

    def __init__(self, cache):
        self.name, self.num_rows, self.time = cache.policy, cache.num_rows, 0
        self.tags, self.usage = cache.tags.flatten().tolist(), cache.usage.flatten().tolist()
        self.locks, self.stats = [0] * len(self.tags), [0] * 6

    def populate(self, rows):
        self.time += 1
        counts, misses = Counter(rows), {}
        for row in sorted(counts):
            if self.name == "lfu":
                self.usage[row] += counts[row]
            if row in self.tags:
                self.touch(self.tags.index(row))
            elif row != self.num_rows:
                misses.setdefault(ops.lxu_cache_slot(row, len(self.tags) // 32), []).append(row)
        num_placed = sum(self.fill(*each) for each in misses.items())
        if self.name != "lfu":
            num_misses = sum(map(len, misses.values()))
            more = 1, len(rows), len(counts), num_misses, num_misses - num_placed, 0
            self.stats = [sum(each) for each in zip(self.stats, more, strict=True)]

    def touch(self, location):
        if self.name != "lfu":
            self.usage[location] = self.time
            self.locks[location] += self.name == "lru with locks"

    def fill(self, number, misses):
        def worth(location):
            row = self.tags[location]
            return -1 if row < 0 else self.usage[row if self.name == "lfu" else location]

        ways = sorted((at for at in range(32 * number, 32 * number + 32)), key=worth)
        if self.name == "lfu":
            misses.sort(key=lambda row: -self.usage[row])
            pairs = zip(ways, misses, strict=False)
            pairs = [(at, row) for at, row in pairs if worth(at) <= self.usage[row]]
        else:
            free = [at for at in ways if worth(at) < self.time and not self.locks[at]]
            pairs = list(zip(free, misses, strict=False))
        for location, row in pairs:
            self.tags[location] = row
            self.touch(location)
        return len(pairs)


def skewed_rows(num_rows, count):
    """The number of rows is among them, which stands for an uncached table's id."""
    return (torch.rand(count) ** 2 * (num_rows + 1)).long() * 7919 % (num_rows + 1)


def test_by_eye(device):
    cache = Cache(device, "lru", num_sets=1, dims=(4,), rows=40)
    cache.populate(range(32))
    cache.populate(range(2, 34))
    assert cache.tags.tolist() == [[32, 33, *range(2, 32)]]
    rows = torch.tensor([33, 0, 5, 40], device=device)
    assert ops.lxu_cache_lookup(rows, cache.tags, 40, True, cache.stats).tolist() == [1, -1, 5, -1]
    assert cache.stats.tolist() == [2, 64, 64, 34, 0, 1]
    cache.cached[1] = 7
    ops.lxu_cache_flush(*cache.flush_arguments())
    assert cache.tables()[0][33].tolist() == [7] * 4
    assert cache.tags[0, 1] == 33


@every_policy
@pytest.mark.parametrize(("num_sets", "rows"), [(1, 90), (3, 200), (37, 1500)])
def test_the_policy_and_that_no_change_is_lost(policy, num_sets, rows, device):
    cache = Cache(device, policy, num_sets, rows=rows)
    model, earlier = Policy(cache), []
    for size in (1, rows // 3, 5 * rows, 7, rows, rows, 4 * rows, rows // 2):
        batch, values = skewed_rows(cache.num_rows, size), cache.values()
        cache.populate(batch)
        model.populate(batch.tolist())
        state = [each.flatten().tolist() for each in (cache.tags, cache.usage, cache.locks)]
        assert state == [model.tags, model.usage, model.locks]
        assert cache.stats.tolist() == model.stats
        assert_same_bits(cache.values(), values)

        locations = ops.lxu_cache_lookup(batch.to(device), cache.tags, cache.num_rows)
        found = {row: location for location, row in enumerate(model.tags)}
        assert locations.tolist() == [found.get(row, -1) for row in batch.tolist()]
        cache.cached.normal_()
        earlier.append(locations)
        if policy == "lru with locks" and len(earlier) > 1:
            ops.lxu_cache_locking_counter_decrement(cache.locks, done := earlier.pop(0))
            for location in set(done.tolist()) - {-1}:
                model.locks[location] -= 1
    values = cache.values()
    ops.lxu_cache_flush(*cache.flush_arguments())
    cache.tags.fill_(-1)
    assert_same_bits(cache.values(), values)


@pytest.mark.parametrize("dims", [(1, 3), (4, 8), (20, 129), (260, 64), (8192, 1030)], ids=str)
@pytest.mark.parametrize("cached", [FP32, FP16, BF16], ids=str)
@pytest.mark.parametrize("stored", [FP32, FP16, BF16, INT8], ids=str)
def test_rows_are_rounded_once_each_way(stored, cached, dims, device):
    cache = Cache(device, "lru", 1, dims, rows=20, dtypes=(stored, cached))
    before = [table.clone() for table in cache.tables()]
    cache.populate(range(4, 36))
    fetched = cache.cached[:16, : dims[0]], cache.cached[16:, : dims[1]]
    for rows, source in zip(fetched, (before[0][4:], before[1][:16]), strict=True):
        # The reference decodes in float64, and so may differ in the last bit.
        tolerance = {} if stored == INT8 else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(rows.cpu(), decode(source).to(cached), **tolerance)

    cache.cached.normal_()
    before[0][4:], before[1][:16] = (encode(rows.float(), stored) for rows in fetched)
    cache.populate([0, 39])
    ops.lxu_cache_flush(*cache.flush_arguments())
    for table, expected in zip(cache.tables(), before, strict=True):
        if stored == INT8:  # A code is a 255th of a row's range.
            torch.testing.assert_close(decode(table), decode(expected), rtol=0, atol=0.04)
        else:
            assert_same_bits(table[1:-1], expected[1:-1])


@pytest.mark.parametrize(("stored", "step"), [(FP16, 2**-10), (BF16, 2**-7)], ids=str)
def test_stochastic_rounding_keeps_the_mean_and_follows_the_seed(stored, step, device):
    results = []
    for seed in (1, 1, 2):
        cache = Cache(device, "lru", 1, (512,), rows=32, dtypes=(stored, FP32))
        cache.populate(range(32))
        cache.cached.fill_(1 + step / 4)
        torch.manual_seed(seed)
        ops.lxu_cache_flush(*cache.flush_arguments(is_stochastic=True))
        results.append((cache.weights.double() - 1) / step)
    assert results[0].unique().tolist() == [0, 1]
    assert results[0].mean().item() == pytest.approx(0.25, abs=0.02)
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])


@every_policy
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout(layout, policy, device):
    plain, odd = Cache(device, policy), Cache(device, policy)
    for name in [
        "first_rows",
        "features",
        "starts",
        "dim_offsets",
        "tags",
        "usage",
        "locks",
        "stats",
    ]:
        setattr(odd, name, layout(getattr(odd, name)))
    odd.weights, odd.cached = map(LAYOUTS["unaligned"], (odd.weights, odd.cached))
    for _ in range(3):
        rows = skewed_rows(plain.num_rows, 99).to(device)
        plain.populate(rows)
        odd.populate(layout(rows.int()))
        locations = ops.lxu_cache_lookup(layout(rows.int()), odd.tags)
        ops.lxu_cache_locking_counter_decrement(odd.locks, layout(locations.long()))
        ops.lxu_cache_locking_counter_decrement(plain.locks, ops.lxu_cache_lookup(rows, plain.tags))
        plain.cached += 1
        odd.cached += 1
    for each in (plain, odd):
        each.populate(rows[:0])
        ops.lxu_cache_flush(*each.flush_arguments())
    assert_same_bits(odd.state(), plain.state())


@every_policy
def test_a_row_out_of_range_is_none(policy, device):
    clean, hostile = Cache(device, policy), Cache(device, policy)
    clean.populate([5, 5, 180, 180, 180])
    # These have the low bits of 5, and the sort must not leave them between its two.
    hostile.populate([5, 5 + 2**8, 5 - 2**8, 5 + 2**40, 5, -(2**63), 2**63 - 1])
    assert_same_bits(hostile.state()[:4], clean.state()[:4])


@every_policy
@pytest.mark.parametrize(
    "name", ["first_rows", "features", "starts", "dim_offsets", "tags", "usage"]
)
def test_no_contents_lead_outside_the_buffers(name, policy, device):
    cache = Cache(device, policy)
    buffers = [
        torch.zeros(len(each) + 2, *each.shape[1:], device=device) for each in cache.state()[:3:2]
    ]
    cache.weights, cache.cached = buffers[0][1:-1].copy_(cache.weights), buffers[1][1:-1]
    tensor = getattr(cache, name)
    limits = torch.iinfo(tensor.dtype)
    hostile = torch.tensor([limits.min, limits.max, -1, -7, 0, 1, 2, 179, 180, 3000, 2**30])
    for _ in range(8):
        tensor.copy_(hostile[torch.randint(len(hostile), tensor.shape)])
        cache.populate(skewed_rows(cache.num_rows, 200))
        ops.lxu_cache_flush(*cache.flush_arguments())
    assert not any(buffer[[0, -1]].any() for buffer in buffers)
    assert cache.weights.isfinite().all()


@pytest.mark.parametrize(("size", "width"), [(99, 20), (280, 12)], ids=["too short", "too wide"])
def test_a_row_of_a_table_that_does_not_fit_is_zeros(size, width, device):
    cache = Cache(device, "lru", 1, rows=10)
    cache.weights, cache.cached = cache.weights[:size], torch.ones(32, width, device=device)
    cache.populate([9, 10])
    assert_same_bits(cache.cached[0, :8], cache.weights[72:80])
    assert cache.cached[1:3].tolist() == [[0] * width, [1] * width]


def test_lookup_of_the_first_rows_into_the_callers_tensor(device):
    tags = torch.arange(32, device=device)[None]
    rows, count = torch.tensor([3, -1, 9, 4], device=device), torch.tensor([3], device=device).int()
    assert ops.lxu_cache_lookup(rows, tags, 9, False, None, count).tolist() == [3, -1, -1, -1]
    output = torch.full_like(rows, 77, dtype=torch.int32)
    assert ops.lxu_cache_lookup(rows, tags, -1, False, None, count, output) is output
    assert output.tolist() == [3, -1, 9, 77]
    # An empty way holds -1, which is no row.
    assert ops.lxu_cache_lookup(rows, torch.full_like(tags, -1), 0).tolist() == [-1] * 4


def test_each_distinct_location_is_unlocked_once(device):
    locks = torch.full((2, 32), 5, dtype=torch.int32, device=device)
    locations = torch.tensor([63, 0, -1, 63, 64, -(2**31), 31] * 99, device=device)
    ops.lxu_cache_locking_counter_decrement(locks, locations)
    assert (5 - locks).flatten().tolist() == [at in (0, 31, 63) for at in range(64)]


def linearize_arguments(device, dtype, is_variable):
    sizes = torch.tensor([30, 0, 7, 50] if is_variable else [20] * 4)
    lengths = torch.randint(40, (int(sizes.sum()),))
    offsets = _reference.complete_cumsum(lengths)
    ids, first_rows = torch.randint(-1, 99, (int(offsets[-1]),)), torch.tensor([99, -1, 0, 99, 198])
    firsts = first_rows[:-1].repeat_interleave(sizes).repeat_interleave(lengths)
    expected = torch.where((ids < 0) | (firsts < 0), 198, firsts + ids)
    arguments = first_rows.to(device), ids.to(device, dtype), offsets.to(device, dtype)
    first_bags = _reference.complete_cumsum(sizes).int().to(device) if is_variable else None
    return (*arguments, first_bags, 50), expected


@pytest.mark.parametrize("is_variable", [False, True])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_linearize(dtype, is_variable, device):
    arguments, expected = linearize_arguments(device, dtype, is_variable)
    for layout in LAYOUTS.values():
        changed = [layout(each) if torch.is_tensor(each) else each for each in arguments]
        assert_same_bits(ops.linearize_cache_indices(*changed), expected)
    first_rows, ids, offsets, *rest = arguments
    part = ops.linearize_cache_indices(first_rows, ids[500:900], offsets, *rest, 500)
    assert_same_bits(part, expected[500:900])
    hostile = torch.tensor([9, -5, 2**31 - 1, -(2**31), 0], dtype=dtype, device=device)
    rows = ops.linearize_cache_indices(first_rows, ids, offsets.flip(0) - 9, hostile)
    assert torch.all((rows == 198) | (rows == ids) | (rows == ids + 99))


def test_the_hash_is_murmurs_finaliser():
    assert ops.lxu_cache_slot(1, 2**63 - 1) == 0xB456BCFC34C2CB2C % (2**63 - 1)
    assert ops.lxu_cache_slot(-1, 2**63 - 1) == 0x64B5720B4B825F21


def test_errors(device):
    for change, message in [
        ({"tags": lambda t: t[:, :8]}, "lxu_cache_state must have shape [C, 32], with C from 1"),
        ({"tags": lambda t: t[:1].expand(2, 32)}, "lxu_cache_state is written, so it must not be"),
        ({"cached": lambda t: t[1:]}, "lxu_cache_weights must have shape [64, 20], got [63, 20]"),
        ({"cached": lambda t: t[:, 1:]}, "lxu_cache_weights must be contiguous"),
        (
            {"cached": lambda t: t.byte()},
            "lxu_cache_weights must be float32 or float16 or bfloat16",
        ),
        ({"cached": lambda t: t.new_zeros(64, 8193)}, "at most 8192 columns, got 8193"),
        ({"weights": lambda t: t.double()}, "weights must be float32 or"),
        ({"features": lambda t: t[1:]}, "total_cache_hash_size = 180 entries, got 179"),
        ({"starts": lambda t: t[1:]}, "weights_offsets must have shape [3], got [2]"),
        ({"dim_offsets": lambda t: t[1:]}, "D_offsets must have shape [4], got [3]"),
        ({"usage": lambda t: t[1:]}, "lru_state must have shape [2, 32], got [1, 32]"),
        ({"locks": lambda t: t.long()}, "lxu_cache_locking_counter must be int32, got int64"),
        ({"locks": lambda t: None}, "lock_cache_line needs lxu_cache_locking_counter, got None"),
        ({"stats": lambda t: t[1:]}, "uvm_cache_stats must have shape [6], got [5]"),
        ({"policy": lambda _: "lfu"}, "lfu_cache_populate: lfu_state must have shape [181], got"),
    ]:
        cache = Cache(device, "lru with locks")
        untouched = cache.state()
        before = deepcopy(untouched)
        vars(cache).update({name: how(getattr(cache, name)) for name, how in change.items()})
        with raises(message):
            cache.populate([1, 2])
        assert_same_bits(untouched, before)
    rows, tags, stats = cache.first_rows, cache.tags, cache.stats
    for op, arguments, message in [
        (ops.lxu_cache_lookup, (rows, tags, 0, True, stats, rows[:1]), "cannot go with num_uniq"),
        (ops.lxu_cache_lookup, (rows, tags, 0, False, None, None, stats), "must have shape [4]"),
        (ops.lxu_cache_lookup, (rows.float(), tags), "linear_cache_indices must be int32 or int64"),
        (
            ops.lxu_cache_locking_counter_decrement,
            (stats, rows),
            "must have shape [C, 32], got [6]",
        ),
        (ops.linearize_cache_indices, (rows, rows, stats), "T * B + 1 entries for the T = 3"),
        (ops.linearize_cache_indices, (rows, rows, rows, stats), "B_offsets must have shape [4]"),
        (ops.lxu_cache_slot, (1, 0), "C must be positive, got 0"),
    ]:
        with raises(message):
            op(*arguments)


@every_policy
@pytest.mark.unsanitized
def test_opcheck_and_one_compiled_graph_for_every_batch(policy, device):
    def step(name, arguments, flush_arguments, locks):
        getattr(ops, name)(*arguments)
        locations = ops.lxu_cache_lookup(*arguments[6:8])
        arguments[8].add_(1)
        ops.lxu_cache_locking_counter_decrement(locks, locations)
        ops.lxu_cache_flush(*flush_arguments)
        return locations

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    ours, eager = Cache(device, policy, 3), Cache(device, policy, 3)
    ours.time = eager.time = 10
    for size, stance in ((170, "default"), (210, "fail_on_recompile")):
        rows = skewed_rows(ours.num_rows, size).to(device)
        expected = step(*eager.call(rows), eager.flush_arguments(), eager.locks)
        with torch.compiler.set_stance(stance):
            locations = compiled(*ours.call(rows), ours.flush_arguments(), ours.locks)
        assert_same_bits([locations, ours.state()], [expected, eager.state()])
    for name, arguments in (
        ours.call(rows),
        ("lxu_cache_flush", ours.flush_arguments()),
        ("lxu_cache_locking_counter_decrement", (ours.locks, locations)),
    ):
        torch.library.opcheck(getattr(ops, name).default, arguments)


@pytest.mark.cuda
@pytest.mark.unsanitized
@every_policy
def test_nothing_waits_and_a_cuda_graph_replays(policy):
    ours, eager, graph = Cache("cuda", policy), Cache("cuda", policy), torch.cuda.CUDAGraph()
    rows = torch.zeros(200, dtype=torch.int64, device="cuda")
    with torch.cuda.graph(graph):
        ours.populate(rows)
        ops.lxu_cache_flush(*ours.flush_arguments())
    rows.copy_(skewed_rows(ours.num_rows, 200))
    graph.replay()
    with forbidding_syncs():
        eager.populate(rows)
        ops.lxu_cache_flush(*eager.flush_arguments())
    assert_same_bits(ours.state(), eager.state())


@pytest.mark.cuda
@pytest.mark.peer("fbgemm")
class TestBesideFbgemm:
    """Its cache ops have no CPU kernels."""

    @every_policy
    @pytest.mark.parametrize("dtypes", [(FP32, FP32), (FP16, FP32), (FP32, FP16)], ids=str)
    def test_populate_lookup_and_flush(self, dtypes, policy):
        """No two ways of a set tie where it matters: FBGEMM then picks by accident."""
        fbgemm = torch.ops.fbgemm
        caches = ours, theirs = [Cache("cuda", policy, 3, dtypes=dtypes) for _ in range(2)]
        for batch in torch.randperm(181).cuda().split([40, 141]):
            for cache, library in zip(caches, (ops, fbgemm), strict=True):
                cache.populate(batch, library=library)
                locations = library.lxu_cache_lookup(batch, cache.tags, 180, True, cache.stats)
                assert_same_bits(locations, ops.lxu_cache_lookup(batch, cache.tags, 180))
                library.lxu_cache_locking_counter_decrement(cache.locks, locations)
                cache.cached[locations[locations >= 0]] += 1
                library.lxu_cache_flush(*cache.flush_arguments())
            assert_same_bits(ours.values(), theirs.values())
            assert_same_bits([ours.weights, ours.stats], [theirs.weights, theirs.stats])

    @pytest.mark.parametrize("is_variable", [False, True])
    def test_linearize_and_the_hash(self, is_variable):
        arguments, expected = linearize_arguments("cuda", torch.int64, is_variable)
        assert_same_bits(torch.ops.fbgemm.linearize_cache_indices(*arguments), expected)
        for row in (0, 1, 2**40 + 5):
            assert ops.lxu_cache_slot(row, 1000003) == torch.ops.fbgemm.lxu_cache_slot(row, 1000003)
