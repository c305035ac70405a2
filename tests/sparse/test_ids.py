"""Bucketizing, deduplicating and summing the bags of a batch."""

from bisect import bisect_right
from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.support import assert_same_bits, ops, raises
from serrate._reference import complete_cumsum
from tests.sparse.support import FLOATS, INDEX_DTYPES, index_dtypes, ints, layouts, small, spoilt

bucketize, unique = ops.block_bucketize_sparse_features, ops.jagged_unique_indices
ROWS = [1000, 77, 10**6]


def route(id, block_size, num_ranks, num_blocks, bounds):
    if bounds and block_size == 0:
        place = id % num_blocks * (bounds[-1] // num_blocks)
        return bisect_right(bounds, place) - 1, id // num_blocks
    if bounds:
        rank = bisect_right(bounds, id) - 1
        return (rank, id - bounds[rank]) if rank < num_ranks else divmod(id, num_ranks)[::-1]
    blocks_per_rank = num_blocks // num_ranks
    if id < block_size * num_blocks:
        return divmod(id, block_size * blocks_per_rank)
    return id % num_blocks // blocks_per_rank, id // num_blocks


def plain_bucketize(lengths, indices, block_sizes, my_size, weights, **options):
    def per_feature(name, default):
        given = options.get(name)
        given = given.flatten() if torch.is_tensor(given) else given
        return [default] * len(block_sizes) if given is None else [each.tolist() for each in given]

    batch_sizes = per_feature("batch_size_per_feature", len(lengths) // len(block_sizes))
    features = [feature for feature, size in enumerate(batch_sizes) for _ in range(size)]
    keeps = per_feature("keep_orig_idx_per_feature", options.get("keep_orig_idx"))
    num_blocks = per_feature("total_num_blocks", my_size)
    bounds, sizes = per_feature("block_bucketize_pos", None), block_sizes.tolist()
    ids = (id % 2 ** (8 * indices.itemsize) for id in indices.tolist())
    routes = []
    for bag, (t, length) in enumerate(zip(features, lengths.tolist(), strict=True)):
        for position, id in zip(range(length), ids, strict=False):
            rank, local_id = route(id, sizes[t], my_size, num_blocks[t], bounds[t])
            signed = ((id if keeps[t] else local_id) + 2**63) % 2**64 - 2**63
            routes.append((rank * len(lengths) + bag, signed, position))
    slots, ids, positions = torch.tensor(routes, dtype=torch.int64).view(-1, 3).to(indices.device).T
    order = slots.argsort(stable=True)
    counts = slots.bincount(minlength=my_size * len(lengths)).to(lengths)
    ids, positions, places = (
        e.to(indices) for e in (ids[order], positions[order], order.argsort())
    )
    return counts, ids, weights[order], positions, places


def draw_batch(num_ranks, batch_size, longest, variant, dtype, device):
    """The keywords of a call. A tenth of the ids are past their table, or negative."""
    batch_sizes = [batch_size, 1, 2 * batch_size] if variant == "batch sizes" else [batch_size] * 3
    lengths = torch.randint(longest + 1, (sum(batch_sizes),), dtype=dtype, device=device)
    counts = [int(each.sum()) for each in lengths.split(batch_sizes)]
    low = 0 if "bounds" in variant else -20
    ids = [torch.randint(low, r + r // 10, (n,)) for r, n in zip(ROWS, counts, strict=True)]

    def per_feature(values):
        return torch.tensor(values, dtype=dtype, device=device)

    def bounds(rows):
        cuts = torch.randint(rows, (num_ranks - 1,)).sort().values.tolist()
        return per_feature([0, *cuts, rows])

    blocks = per_feature([num_ranks, 2 * num_ranks, 5 * num_ranks])
    block_sizes = per_feature([-(-rows // num_ranks) for rows in ROWS])
    options = {
        "even": {},
        "batch sizes": {
            "batch_size_per_feature": per_feature(batch_sizes),
            "max_B": 2 * batch_size,
        },
        "bounds": {"block_bucketize_pos": [bounds(rows) for rows in ROWS]},
        "blocks": {
            "total_num_blocks": blocks[None],
            "block_sizes": per_feature(ROWS) // blocks + 1,
        },
        "hashed": {"total_num_blocks": blocks, "block_sizes": block_sizes * 0},
        "hashed bounds": {
            "total_num_blocks": blocks + 1,
            "block_sizes": block_sizes * 0,
            "block_bucketize_pos": [bounds(10 * count) for count in (blocks + 1).tolist()],
        },
        "kept": {"keep_orig_idx": True},
        "some kept": {"keep_orig_idx_per_feature": per_feature([1, 0, 1]).bool()},
    }
    return {
        "lengths": lengths,
        "indices": torch.cat(ids).to(lengths),
        "block_sizes": block_sizes,
        "my_size": num_ranks,
        "weights": torch.randn(sum(counts), device=device),
        **options[variant],
    }


VARIANTS = [
    "even",
    "batch sizes",
    "bounds",
    "blocks",
    "hashed",
    "hashed bounds",
    "kept",
    "some kept",
]
EVERYTHING = {"bucketize_pos": True, "sequence": True}


class TestBucketize:
    def test_by_eye(self, device):
        lengths, ids, block_sizes = ints([3, 1], [7, 2, 5, 13], [5], device=device)
        results = bucketize(lengths, ids, True, True, block_sizes, 2)
        expected = [[1, 0, 2, 1], [2, 2, 0, 6], None, [1, 0, 2, 0], [1, 0, 2, 3]]
        assert [None if each is None else each.tolist() for each in results] == expected
        assert bucketize(lengths, ids, False, False, block_sizes, 2)[2:] == (None, None, None)

    @given(data=st.data(), variant=st.sampled_from(VARIANTS), dtype=index_dtypes)
    def test_any_variant_dtype_and_layout(self, data, variant, dtype, device):
        sizes = data.draw(st.tuples(st.integers(1, 9), st.integers(0, 5), st.integers(0, 9)))
        call = draw_batch(*sizes, variant, dtype, device)
        call["lengths"] = call["lengths"].to(data.draw(index_dtypes))
        call["weights"] = call["weights"].to(data.draw(st.sampled_from(FLOATS)))
        placed = {k: data.draw(layouts)(v) if torch.is_tensor(v) else v for k, v in call.items()}
        assert_same_bits(bucketize(**placed, **EVERYTHING), plain_bucketize(**call))

    @pytest.mark.parametrize("sizes", [(3, 2, 9000), (2000, 40, 99), (5, 9000, 1)], ids=str)
    def test_many_tiles(self, sizes, device):
        call = draw_batch(*sizes, "batch sizes", torch.int64, device)
        assert_same_bits(bucketize(**call, **EVERYTHING), plain_bucketize(**call))

    @pytest.mark.peer("fbgemm")
    @pytest.mark.parametrize("num_ranks", [2, 8, 64])
    @pytest.mark.parametrize("variant", VARIANTS)
    @pytest.mark.parametrize("dtype", INDEX_DTYPES)
    def test_results_equal_fbgemms(self, num_ranks, variant, dtype, device):
        call = draw_batch(num_ranks, 100, 40, variant, dtype, device)
        theirs = torch.ops.fbgemm.block_bucketize_sparse_features
        assert_same_bits(bucketize(**call, **EVERYTHING), theirs(**call, **EVERYTHING))

        # Without `sequence`, its GPU kernel leaves the order within a bag to chance.
        pooled = {**call, "bucketize_pos": True, "sequence": False}
        lengths, ids, weights, positions, _ = theirs(**pooled)
        bags = torch.arange(len(lengths), device=device).repeat_interleave(lengths)
        order = (bags * 41 + positions).argsort()
        expected = lengths, ids[order], weights[order], positions[order], None
        assert_same_bits(bucketize(**pooled), expected)

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"my_size": 0}, "my_size must be in 1..2^31, got 0"),
            ({"lengths": [1, 1, 1]}, "lengths must have as many entries for each of the 2"),
            ({"weights": [1]}, "weights must have shape [3], got [1]"),
            ({"total_num_blocks": [2]}, "total_num_blocks must have 2 entries, as many as"),
            ({"batch_size_per_feature": [2]}, "batch_size_per_feature must have 2 entries"),
            ({"keep_orig_idx_per_feature": [0, 1]}, "keep_orig_idx_per_feature must be bool"),
            ({"block_bucketize_pos": ([0, 5, 9],)}, "block_bucketize_pos must have 2 entries"),
            ({"block_bucketize_pos": ([0, 5], [])}, "block_bucketize_pos[1] must have a bound"),
        ],
    )
    def test_errors(self, changes, message, device):
        with raises(f"block_bucketize_sparse_features: {message}"):
            self.call_with(changes, device)

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"lengths": [1, 1]}, "indices must have 2 entries, the sum of lengths, got 3"),
            ({"lengths": [4, -1]}, "lengths[0] must be at least 0 and below 4, got 4"),
            ({"block_sizes": [5, -5]}, "block_sizes[1] must not be negative, got -5"),
            ({"total_num_blocks": [2, 3]}, "total_num_blocks[1] must be a positive multiple of"),
            ({"batch_size_per_feature": [1, 0]}, "lengths must have 1 entries, the sum of batch"),
            ({"block_bucketize_pos": ([0, 5], [5, 0])}, "block_bucketize_pos[1][1] must be at"),
        ],
    )
    def test_the_cpu_refuses_what_does_not_add_up(self, changes, message):
        with raises(f"block_bucketize_sparse_features: {message}"):
            self.call_with(changes, "cpu")

    @staticmethod
    def call_with(changes, device):
        def converted(value):
            if isinstance(value, tuple):
                return ints(*value, device=device)
            return ints(value, device=device)[0] if isinstance(value, list) else value

        call = {"lengths": [1, 2], "indices": [1, 7, 3], "block_sizes": [5, 5], "my_size": 2}
        return bucketize(**{k: converted(v) for k, v in (call | changes).items()}, **EVERYTHING)

    @pytest.mark.cuda
    def test_on_the_gpu_ids_in_no_bag_come_last_as_zeros(self):
        lengths, ids, *_ = self.call_with({"lengths": [-1, 2]}, "cuda")
        assert (lengths.tolist(), ids.tolist()) == ([0, 1, 0, 1], [1, 2, 0])

    @pytest.mark.cuda
    @pytest.mark.parametrize("variant", VARIANTS[:-1])
    def test_hostile_input_loses_no_weight(self, variant):
        call = draw_batch(8, 100, 20, variant, torch.int64, "cuda")
        for name in call.keys() - {"weights", "my_size", "max_B", "keep_orig_idx"}:
            value = call[name]
            call[name] = spoilt(value) if torch.is_tensor(value) else list(map(spoilt, value))
        lengths, ids, weights, _, places = bucketize(**call, **EVERYTHING)
        assert 0 <= lengths.min() <= lengths.sum() <= len(ids)
        assert_same_bits(weights[places], call["weights"])


def plain_unique(first_ids, first_features, offsets, ids):
    batch_size = (len(offsets) - 1) // (len(first_ids) - 1)
    lengths, distinct, inverse, count = [], [], [], 0
    for first, end in pairwise(first_features.tolist()):
        of_table = ids[offsets[first * batch_size] : offsets[end * batch_size]]
        values, numbers = of_table.unique(return_inverse=True)
        num_bags = (end - first) * batch_size
        lengths += [(len(values) + num_bags - 1 - bag) // num_bags for bag in range(num_bags)]
        distinct.append(values)
        inverse.append(numbers + count)
        count += len(values)
    lengths = offsets.new_tensor(lengths)
    return lengths, complete_cumsum(lengths).to(offsets), torch.cat(distinct), torch.cat(inverse)


def draw_tables(features_per_table, rows, batch_size, longest, device):
    """As TorchRec describes them."""
    sizes = [size for count in features_per_table for size in [0] * (count - 1) + [rows]]
    counts = [size for count in features_per_table for size in [count] + [0] * (count - 1)]
    offsets = complete_cumsum(torch.randint(longest + 1, (len(sizes) * batch_size,), device=device))
    ids = torch.randint(rows, (int(offsets[-1]),), device=device)
    return *ints(*([0, *accumulate(each)] for each in (sizes, counts)), device=device), offsets, ids


class TestUnique:
    def test_by_eye(self, device):
        args = ints([0, 0, 9, 12], [0, 2, 2, 3], [0, 2, 4, 6], [8, 3, 3, 5, 2, 2], device=device)
        expected = [[2, 1, 1], [0, 2, 3, 4], [3, 5, 8, 2], [2, 0, 0, 1, 3, 3]]
        assert [each.tolist() for each in unique(*args)] == expected

    @given(
        data=st.data(),
        tables=st.lists(st.integers(1, 3), min_size=1, max_size=5),
        sizes=st.tuples(st.sampled_from([1, 9, 2**20]), st.integers(0, 5), st.integers(0, 9)),
    )
    def test_any_dtype_and_layout(self, data, tables, sizes, device):
        args = [each.to(data.draw(index_dtypes)) for each in draw_tables(tables, *sizes, device)]
        assert_same_bits(unique(*(data.draw(layouts)(each) for each in args)), plain_unique(*args))

    @pytest.mark.parametrize("rows", [50, 2**31, 2**60])
    def test_many_tiles(self, rows, device):
        args = draw_tables([1, 3, 2], rows, 700, 20, device)
        assert_same_bits(unique(*args), plain_unique(*args))

    def test_ids_out_of_range_stay_with_their_table(self, device):
        *tables, ids = draw_tables([1, 2, 1], 9, 50, 9, device)
        ids = spoilt(ids * 3)
        assert_same_bits(unique(*tables, ids), plain_unique(*tables, ids))

    def test_features_of_one_table_may_count_from_different_ids(self, device):
        args = ints([0, 4, 8], [0, 2], [0, 2, 4], [5, 1, 1, 0], device=device)
        assert [each.tolist() for each in unique(*args)[2:]] == [[1, 0, 5], [2, 0, 2, 1]]

    @pytest.mark.cuda
    @pytest.mark.peer("fbgemm")
    def test_results_equal_fbgemms(self):
        args = draw_tables([1, 3, 2, 1], 3000, 500, 9, "cuda")
        assert_same_bits(unique(*args), torch.ops.fbgemm.jagged_unique_indices(*args))

    def test_errors(self):
        for lists, message in (
            (([0, 9, 9], [0, 2], [0, 1], [4]), "offsets must have as many bags for each of the 2"),
            (([], [0], [0], []), "hash_size_cumsum must not be empty"),
            (([0, 9], [0, 1], [0, 2], [4]), "offsets must go from 0 to 1, got 0 to 2"),
            (([0, 9], [0, 2, 1], [0, 1], [4]), "hash_size_offsets[2] must be at least 2, got 1"),
        ):
            with raises(f"jagged_unique_indices: {message}"):
                unique(*ints(*lists, device="cpu"))

    @pytest.mark.cuda
    def test_hostile_input_loses_no_id(self):
        first_ids, first_features, offsets, ids = draw_tables([2, 1, 3] * 5, 99, 50, 9, "cuda")
        _, _, distinct, inverse = unique(
            first_ids * 0, spoilt(first_features), spoilt(offsets), ids
        )
        assert_same_bits(distinct[inverse], ids)


class TestSegmentSums:
    @staticmethod
    def expected(batch_size, offsets, values):
        sums = complete_cumsum(values.long())
        return sums[offsets * batch_size].diff().to(values.dtype)

    def test_by_eye(self, device):
        offsets, values = ints([0, 1, 1, 3], [1, 2, 3, 4, 5, 6], device=device)
        assert ops.segment_sum_csr(2, offsets, values).tolist() == [3, 0, 18]

    @given(data=st.data(), lengths=st.lists(st.integers(0, 9)), batch_size=st.integers(0, 5))
    def test_any_dtype_and_layout(self, data, lengths, batch_size, device):
        dtype = data.draw(st.sampled_from([*FLOATS, *INDEX_DTYPES]))
        offsets = torch.tensor([*accumulate([2, *lengths])], device=device)
        values = small(int(offsets[-1]) * batch_size + 1, dtype=dtype, device=device)
        args = map(data.draw(layouts), (offsets.to(data.draw(index_dtypes)), values))
        sums = ops.segment_sum_csr(batch_size, *args)
        assert_same_bits(sums, self.expected(batch_size, offsets, values))

    @pytest.mark.parametrize("mean", [1, 20, 300, 5000])
    def test_long_segments_among_short_ones(self, mean, device):
        lengths = torch.randint(2 * mean + 1, (100_000 // mean,), device=device)
        lengths[[3, 4, -1]] = torch.tensor([9000, 33, 1025], device=device)
        offsets, values = complete_cumsum(lengths), small(int(lengths.sum()), device=device)
        assert_same_bits(ops.segment_sum_csr(1, offsets, values), self.expected(1, offsets, values))

    def test_halves_are_added_as_floats(self, device):
        values = torch.ones(5000, dtype=torch.float16, device=device)
        assert ops.segment_sum_csr(1, *ints([0, 5000], device=device), values).item() == 5000

    @pytest.mark.peer("fbgemm")
    def test_results_equal_fbgemms(self, device):
        offsets = complete_cumsum(torch.randint(99, (300,), device=device)).int()
        for dtype in (torch.float32, torch.int32, torch.int64):
            values = (torch.rand(2 * int(offsets[-1]), device=device) * 9).to(dtype)
            both = (each.segment_sum_csr(2, offsets, values) for each in (ops, torch.ops.fbgemm))
            torch.testing.assert_close(*both)

    def test_errors(self):
        for offsets, message in (
            ([], "The csr_seg tensor should not be empty"),
            ([0, 2, 1], "csr_seg[2] must be at least 2, got 1"),
            ([0, 3], "csr_seg must end within the 4 values, got 3 batches of 2"),
        ):
            with raises(f"segment_sum_csr: {message}"):
                ops.segment_sum_csr(2, *ints(offsets, device="cpu"), torch.ones(4))

    @pytest.mark.cuda
    @pytest.mark.parametrize("batch_size", [1, 3, 2**62])
    def test_the_gpu_clamps_offsets(self, batch_size):
        offsets, values = spoilt(torch.arange(500, device="cuda")), torch.ones(999, device="cuda")
        starts = [min(max(offset, 0) * batch_size, 999) for offset in offsets.tolist()]
        expected = [max(end - start, 0) for start, end in pairwise(starts)]
        assert ops.segment_sum_csr(batch_size, offsets, values).tolist() == expected

    @pytest.mark.cuda
    @pytest.mark.unsanitized
    def test_more_than_2_to_the_31_values(self):
        values = torch.ones(1, dtype=torch.int64, device="cuda").expand(2**31 + 2**20)
        offsets = torch.arange(2**11 + 2, dtype=torch.int32, device="cuda")
        assert ops.segment_sum_csr(2**20, offsets, values).unique().tolist() == [2**20]
