"""The ops that put segments one after the other, and the two small ones on permutations."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.support import assert_same_bits, ops, raises
from serrate._reference import complete_cumsum
from tests.sparse import support as plain
from tests.sparse.support import FLOATS, gradients_of, index_dtypes, ints, layouts, small, spoilt

COPIED = [*FLOATS, torch.int64, torch.int32, torch.uint8, torch.complex128]
# The features, their batch size and the longest bag. Past 2^18 values, the GPU's tiles are larger.
SHAPES = [(3, 5, 4), (26, 2100, 12), (1700, 16, 3), (5, 2, 9000), (4, 5000, 1), (2, 0, 1)]


def batch(num_features, batch_size, longest, device, dtype=torch.int64):
    lengths = torch.randint(longest + 1, (num_features, batch_size), device=device).int()
    count = int(lengths.sum())
    values = torch.randint(100, (count,), device=device).to(dtype)
    return lengths, values, torch.randn(count, device=device)


def picks(count, device, extra=2):
    """With repeats and omissions."""
    return torch.randint(max(count, 1), (count and count + extra,), device=device).int()


def test_by_eye(device):
    permute, lengths = ints([2, 0, 2], [[1, 1], [0, 2], [2, 1]], device=device)
    values = torch.arange(7, device=device)
    expected = [4, 5, 6, 0, 1, 4, 5, 6]
    new_lengths, new_values, weights = ops.permute_2D_sparse_data(permute, lengths, values)
    assert (new_lengths.tolist(), new_values.tolist()) == ([[2, 1], [1, 1], [2, 1]], expected)
    assert weights is None
    assert ops.permute_1D_sparse_data(permute, lengths.sum(1), values)[1].tolist() == expected
    offsets = complete_cumsum(lengths.flatten())
    selected = ops.keyed_jagged_index_select_dim1(
        values, lengths.flatten(), offsets, *ints([1], device=device), 2
    )
    assert [each.tolist() for each in selected] == [[1, 2, 3, 6], [1, 2, 1]]
    lists = ints([2, 0, 1], [0, 2, 4, 7], [0, 3, 5, 7], device=device)
    assert ops.expand_into_jagged_permute(*lists, 7).tolist() == [4, 5, 6, 0, 1, 2, 3]
    assert ops.invert_permute(lists[0]).tolist() == [1, 2, 0]


def assert_all_ops_agree(lengths, values, weights, place=lambda tensor: tensor, is_sized=True):
    def agree(op, expected, *args):
        total = len(expected[0 if isinstance(expected, list) else 1]) if is_sized else None
        args = (place(arg) if torch.is_tensor(arg) else arg for arg in args)
        assert_same_bits(op(*args, total), expected)

    device, flat, (num_features, batch_size) = values.device, lengths.flatten(), lengths.shape
    features, bags, samples = (picks(n, device) for n in (num_features, len(flat), batch_size))
    expected = plain.permute_2d(features, lengths, values, weights)
    agree(ops.permute_2D_sparse_data, expected, features, lengths, values, weights)
    args = bags, flat, values, weights
    agree(ops.permute_1D_sparse_data, plain.permute_1d(*args), *args)
    if batch_size > 0:
        expected, args = (expected[0].flatten(), *expected[1:]), (flat, values, batch_size, weights)
        agree(ops.permute_2D_sparse_data_input1D, expected, features, *args)
        args = values, flat, complete_cumsum(flat), samples, batch_size, weights
        agree(ops.keyed_jagged_index_select_dim1, plain.select_by_key(*args), *args)


@given(data=st.data(), sizes=st.tuples(*[st.integers(0, 9)] * 3), dtype=st.sampled_from(COPIED))
def test_any_dtype_and_layout(data, sizes, dtype, device):
    lengths, values, weights = batch(*sizes, device, dtype)
    weights = data.draw(st.sampled_from([None, weights.half(), weights[:, None].repeat(1, 3)]))
    lengths = lengths.to(data.draw(index_dtypes))
    is_sized = data.draw(st.booleans())
    assert_all_ops_agree(lengths, values, weights, lambda t: data.draw(layouts)(t), is_sized)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.int64, torch.float16])
def test_many_tiles(shape, dtype, device):
    assert_all_ops_agree(*batch(*shape, device, dtype))


@pytest.mark.parametrize("shape", [(40, 40, 400), (5, 2, 90000)], ids=str)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.int32, torch.complex128])
def test_large_tiles_of_every_width(shape, dtype, device):
    lengths, values, weights = batch(*shape, device, dtype)
    assert len(values) > 2**18
    assert_all_ops_agree(lengths, values, weights)


@pytest.mark.parametrize("run_length", [2, 600, 30_000])
def test_neighbouring_bags_that_move_together(run_length, device):
    lengths, values, weights = batch(1, 60_000, 3, device)
    runs = torch.arange(60_000, device=device).view(-1, run_length)
    args = runs[picks(len(runs), device)].flatten(), lengths[0], values, weights
    assert_same_bits(ops.permute_1D_sparse_data(*args), plain.permute_1d(*args))


def test_each_expanded_segment_counts_from_its_own_source():
    lists = ints([0, 1, 2], [0, 5, 6, 9], [0, 2, 5, 6], device="cpu")
    assert ops.expand_into_jagged_permute(*lists, 6).tolist() == [0, 1, 5, 6, 7, 6]


@pytest.mark.unsanitized
def test_more_segments_than_one_tile_for_each_block(device):
    lengths, values, _ = batch(1, 1_200_000, 2, device)
    args = picks(lengths.numel(), device), lengths[0], values
    assert_same_bits(ops.permute_1D_sparse_data(*args), plain.permute_1d(*args))


@pytest.mark.parametrize("shape", SHAPES[:-1], ids=str)
@pytest.mark.parametrize("width", [1, 3, 8])
def test_segments_that_offsets_name(shape, width, device):
    lengths = batch(*shape, device)[0].flatten()
    offsets, values = complete_cumsum(lengths), small(int(lengths.sum()), width, device=device)
    bags = picks(len(lengths), device)
    args = values.requires_grad_(), bags, offsets[1:], lengths[bags].cumsum(0)
    ours, expected = (
        ops.jagged_index_select_2d_forward_v2(*args),
        values[plain.origins(lengths, bags)],
    )
    assert_same_bits(ours, expected)
    assert_same_bits(gradients_of([ours], values), gradients_of([expected], values))

    bags = torch.randperm(len(lengths), device=device)
    args = bags, offsets, complete_cumsum(lengths[bags]), len(values)
    assert_same_bits(ops.expand_into_jagged_permute(*args), plain.origins(lengths, bags))


@pytest.mark.parametrize("run", [1, 7, 40_000, 120_000])
def test_the_cpu_joins_neighbours_within_each_threads_share(run):
    lengths, values, weights = batch(1, 120_000, 3, "cpu")
    runs = torch.arange(120_000).split(run)
    bags = torch.cat([runs[pick] for pick in picks(len(runs), "cpu").tolist()])
    args = bags, lengths[0], values, weights
    assert_same_bits(ops.permute_1D_sparse_data(*args), plain.permute_1d(*args))


def test_rows_beyond_the_segments_are_zero(device):
    permute, lengths, values = ints([1, 0], [1, 2], [7, 8, 9, 6], device=device)
    assert ops.permute_1D_sparse_data(permute, lengths, values, None, 5)[1].tolist() == [
        8,
        9,
        7,
        0,
        0,
    ]
    assert ops.permute_1D_sparse_data(permute[:0], lengths, values, None, 2)[1].tolist() == [0, 0]
    lists = ints([1, 0], [4, 5, 7], [2, 4, 5], device=device)
    assert ops.expand_into_jagged_permute(*lists, 6).tolist() == [0, 0, 5, 6, 4, 0]


def test_offsets_need_not_begin_at_zero(device):
    args = ints([5, 6, 7, 8, 9], [2, 1], [1, 3, 4], [1, 0], device=device)
    assert ops.keyed_jagged_index_select_dim1(*args, 2)[0].tolist() == [8, 6, 7]


@pytest.mark.parametrize("shape", SHAPES[:4], ids=str)
@pytest.mark.parametrize("trained", [(0,), (1,), (0, 1)], ids=str)
def test_gradients_add_up_the_copies(shape, trained, device):
    lengths, values, _ = batch(*shape, device, torch.float32)
    payload, flat = (values, small(len(values), 2, device=device)), lengths.flatten()
    sources = [payload[index].requires_grad_() for index in trained]
    by_key = values, flat, complete_cumsum(flat), picks(shape[1], device), shape[1], payload[1]
    for op, reference, args in (
        (
            ops.permute_2D_sparse_data,
            plain.permute_2d,
            (picks(shape[0], device), lengths, *payload),
        ),
        (ops.permute_1D_sparse_data, plain.permute_1d, (picks(len(flat), device), flat, *payload)),
        (ops.keyed_jagged_index_select_dim1, plain.select_by_key, by_key),
    ):
        ours, expected = op(*args), reference(*args)
        assert [each.requires_grad for each in ours] == [each.requires_grad for each in expected]
        assert_same_bits(gradients_of(ours, sources), gradients_of(expected, sources))


def test_gradients_of_any_order(device):
    permute, lengths = ints([1, 1, 0], [[2, 0], [1, 2]], device=device)
    payload = [torch.randn(5, dtype=torch.float64, device=device).requires_grad_() for _ in "ab"]

    def moved(*payload):
        return ops.permute_2D_sparse_data(permute, lengths, *payload)[1:]

    assert torch.autograd.gradcheck(moved, payload)
    assert torch.autograd.gradgradcheck(moved, payload)


@pytest.mark.peer("fbgemm")
@pytest.mark.parametrize("num_ranks", [2, 8, 64])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_what_arrives_from_other_ranks_is_permuted_as_by_fbgemm(num_ranks, dtype, device):
    def agree(name, *args):
        result = getattr(ops, name)(*args)
        assert_same_bits(result, getattr(torch.ops.fbgemm, name)(*args))
        return result

    lengths, values, weights = batch(num_ranks * 5, 33, 9, device, dtype)
    lengths, count = lengths.to(dtype), len(values)
    recat = torch.arange(num_ranks * 5, device=device).view(num_ranks, 5).T.flatten().int()
    agree("permute_2D_sparse_data", recat, lengths, values, weights, count)
    agree("permute_2D_sparse_data_input1D", recat, lengths.flatten(), values, 33, weights)

    # The ranks' batches now differ in size.
    sizes = torch.randint(34, (num_ranks,), device=device).repeat_interleave(5).int()
    offsets = (complete_cumsum(each).int() for each in (sizes, sizes[recat]))
    bags = agree("expand_into_jagged_permute", recat, *offsets, int(sizes.sum()))
    lengths = lengths.flatten()[: len(bags)]
    agree("permute_1D_sparse_data", bags, lengths, values, weights)
    agree("invert_permute", bags)
    ends = lengths.cumsum(0), lengths[bags].cumsum(0)
    agree("jagged_index_select_2d_forward_v2", weights[:, None], bags.long(), *ends)
    if device == "cuda":  # FBGEMM has no other kernel.
        offsets = complete_cumsum(lengths)
        agree("keyed_jagged_index_select_dim1", values, lengths, offsets, bags, len(bags), weights)


@pytest.mark.parametrize("size", [0, 1, 33, 1024, 1025, 4096, 4097, 50_000])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_invert(size, dtype, device):
    permute = torch.randperm(size, dtype=dtype, device=device)
    strided = permute.repeat_interleave(2)[::2]
    assert_same_bits(ops.invert_permute(strided), permute.argsort().to(dtype))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, n, v: (p, n[0], v), "lengths must be 2-D, got shape [1]"),
        (lambda p, n, v: (p.float(), n, v), "permute must be int32 or int64, got float32"),
        (lambda p, n, v: (p, n.float(), v), "lengths must be int32 or int64, got float32"),
        (lambda p, n, v: (p, n, v, v[1:]), "weights must have an entry or a row for each of the 3"),
        (lambda p, n, v: (p, n, v, None, -1), "permuted_lengths_sum must not be negative, got -1"),
        (
            lambda p, n, v: (p, n.new_ones(1).expand(2, 2**30), v),
            "lengths must have fewer than 2^31",
        ),
    ],
)
def test_errors(call, message, device):
    with raises(f"permute_2D_sparse_data: {message}"):
        ops.permute_2D_sparse_data(*call(*ints([1, 0], [[1], [2]], [7, 8, 9], device=device)))


def test_errors_of_the_other_ops(device):
    two, three = ints([0, 1], [0, 1, 2], device=device)
    with raises(
        "permute_2D_sparse_data_input1D: stride must divide the 3 entries of lengths, got 2"
    ):
        ops.permute_2D_sparse_data_input1D(two, three, three, 2)
    with raises("keyed_jagged_index_select_dim1: batch_size must divide the 2 entries"):
        ops.keyed_jagged_index_select_dim1(three, two, three, two, 0)
    with raises("lengths must have fewer than 2^31 features and bags, got 0 and 4294967296"):
        ops.permute_2D_sparse_data_input1D(two, two[:0], three, 2**32)
    with raises("offsets must have 3 entries, one more than lengths, got 2"):
        ops.keyed_jagged_index_select_dim1(three, two, two, two, 2)
    with raises("output_offsets must have 2 entries, as many as indices, got 3"):
        ops.jagged_index_select_2d_forward_v2(three[:, None], two, two, three)
    with raises("expand_into_jagged_permute: input_offset must have 3 entries"):
        ops.expand_into_jagged_permute(two, two, three, 2)


@pytest.mark.parametrize(
    ("permute", "lengths", "total", "message"),
    [
        ([0, 2], [1, 2], 3, "permute[1] must be at least 0 and below 2, got 2"),
        ([-1, 0], [1, 2], 3, "permute[0] must be at least 0 and below 2, got -1"),
        ([1, 0], [1, -2], 3, "lengths[1] must be at least 0 and below 4, got -2"),
        ([1, 0], [2, 2], 4, "segment 1 must lie within the 3 values, got 2 to 4"),
        ([1, 0], [1, 2], 2, "permuted_lengths_sum must be at least the 3 that are picked, got 2"),
    ],
)
def test_the_cpu_refuses_what_is_out_of_range(permute, lengths, total, message):
    permute, lengths, values = ints(permute, lengths, [7, 8, 9], device="cpu")
    with raises(f"permute_1D_sparse_data: {message}"):
        ops.permute_1D_sparse_data(permute, lengths, values, None, total)
    with raises(f"permute_2D_sparse_data: {message}"):
        ops.permute_2D_sparse_data(permute, lengths[:, None], values, None, total)


def test_the_cpu_refuses_bad_offsets_and_permutations():
    with raises("output_offset[2] must be at least 2, got 1"):
        ops.expand_into_jagged_permute(*ints([0, 1], [0, 1, 2], [0, 2, 1], device="cpu"), 2)
    with raises("expand_into_jagged_permute: input_offset[1] must be at least 3, got 1"):
        ops.expand_into_jagged_permute(*ints([0, 1], [3, 1, 2], [0, 1, 2], device="cpu"), 2)
    with raises("keyed_jagged_index_select_dim1: offsets[2] must be at least 1, got 0"):
        ops.keyed_jagged_index_select_dim1(*ints([5, 6], [1, 1], [0, 1, 0], [0], device="cpu"), 2)
    with raises("jagged_index_select_2d_forward_v2: input_offsets[1] must be at least 1, got 0"):
        ops.jagged_index_select_2d_forward_v2(
            torch.ones(2, 1), *ints([0], [1, 0], [1], device="cpu")
        )
    with raises("segment 0 must keep the 2 values of its offsets, got 1"):
        ops.keyed_jagged_index_select_dim1(
            *ints([5, 6, 7], [1, 1], [0, 2, 3], [0], device="cpu"), 2
        )
    with raises("invert_permute: permute must not repeat an entry, got 1 twice"):
        ops.invert_permute(torch.tensor([1, 1]))
    with raises("invert_permute: permute must not repeat an entry, got 3 twice"):
        ops.invert_permute(torch.tensor([2, 3, 0, 4, 3], dtype=torch.int32))
    with raises("invert_permute: permute[0] must be at least 0 and below 2, got 2"):
        ops.invert_permute(torch.tensor([2, 1]))


@pytest.mark.cuda
class TestOnTheGpu:
    def test_what_is_out_of_range_is_empty_or_zero(self):
        permute, lengths, values = ints([5, 2, 0, -1, 1], [1, -4, 3], [7, 8, 9], device="cuda")
        moved = ops.permute_1D_sparse_data(permute, lengths, values)
        assert (moved[0].tolist(), moved[1].tolist()) == ([0, 3, 1, 0, -4], [8, 9, 0, 7])
        moved_2d = ops.permute_2D_sparse_data(permute, lengths[:, None], values)
        assert_same_bits(moved_2d, (moved[0][:, None], *moved[1:]))

    def test_a_bad_index_leaves_the_other_gradients_right(self):
        values = torch.zeros(3, 1, device="cuda", requires_grad=True)
        lists = ints([8, 0, 2**32, 1, -4], [1, 2, 3], [1, 2, 3, 4, 5], device="cuda")
        rows = ops.jagged_index_select_2d_forward_v2(values, *lists)
        (sums,) = torch.autograd.grad(rows, values, lists[2].float()[:, None])
        assert sums.flatten().tolist() == [2, 4, 0]

    @pytest.mark.parametrize("size", [9, 5000])
    def test_no_permutation_has_a_repeatable_inverse(self, size):
        permute = spoilt(torch.randperm(size, device="cuda"))
        expected = [0] * size
        for index, place in enumerate(permute.tolist()):
            if 0 <= place < size:
                expected[place] = index
        assert ops.invert_permute(permute).tolist() == expected

    @pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
    def test_hostile_input_gives_only_values_and_zeros(self, shape):
        lengths, values, _ = batch(*shape, "cuda", torch.float32)
        flat, count, values = (
            lengths.flatten().long(),
            len(values),
            values.fill_(1).requires_grad_(),
        )
        offsets, bags = complete_cumsum(flat), picks(len(flat), "cuda", 0).long()
        features = spoilt(picks(shape[0], "cuda").long())
        by_key = spoilt(flat), spoilt(offsets), spoilt(bags), shape[1], None, count
        by_offsets = spoilt(bags), spoilt(offsets)[1:], spoilt(offsets)[1:], count
        for moved in (
            ops.permute_2D_sparse_data(features, spoilt(lengths.long()), values, None, count)[1],
            ops.permute_1D_sparse_data(spoilt(bags), spoilt(flat), values, None, count)[1],
            ops.keyed_jagged_index_select_dim1(values, *by_key)[0],
            ops.jagged_index_select_2d_forward_v2(values[:, None], *by_offsets),
        ):
            assert set(moved.unique().tolist()) <= {0, 1}
            assert torch.autograd.grad(moved.sum(), values)[0].isfinite().all()
        args = spoilt(bags), spoilt(offsets), spoilt(offsets), count
        assert_same_bits(
            ops.expand_into_jagged_permute(*args), ops.expand_into_jagged_permute(*args)
        )

    @pytest.mark.unsanitized
    def test_int32_lengths_of_more_than_2_to_the_31_values(self):
        lengths = torch.tensor([[2**30, 2**30 + 3], [1, 1]], dtype=torch.int32, device="cuda")
        values = torch.zeros(2**31 + 5, dtype=torch.uint8, device="cuda")
        values[-3:] = torch.tensor([1, 2, 3])
        moved = ops.permute_2D_sparse_data(*ints([1, 0], device="cuda"), lengths, values)[1]
        assert (len(moved), moved[:3].tolist(), moved[-2:].tolist()) == (
            2**31 + 5,
            [2, 3, 0],
            [0, 1],
        )


def test_second_derivatives_of_a_selection_whose_offsets_begin_late(device):
    values = torch.randn(6, dtype=torch.float64, device=device, requires_grad=True)
    bags = ints([1, 3], [2, 3, 6], [1, 0, 1], device=device)
    assert torch.autograd.gradgradcheck(
        lambda values: ops.keyed_jagged_index_select_dim1(values, *bags, 2)[0], values
    )
