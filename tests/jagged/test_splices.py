"""The ops that copy parts of segments, beside Python's slicing and beside FBGEMM."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.samples import sequences
from harness.support import assert_same_bits, ops, raises
from tests.jagged.support import (
    DTYPES,
    among_zeros,
    assert_gradients_of_any_order,
    assert_same_results,
    draw_values,
    layouts,
    many_tiles,
    offsets_of,
    segments_of,
    structures,
)


def draw_jagged(data, device):
    shape = data.draw(structures(device, max_levels=1))
    sizes = (shape.rows, shape.dim)[: data.draw(st.integers(1, 2))]
    values = draw_values(sizes, data.draw(st.sampled_from(DTYPES)), device)
    return data.draw(layouts)(values), shape.offsets[0], shape.max_lengths[0]


def joined(segments, like):
    return torch.cat([like[:0], *segments])


def check_truncate(values, offsets, max_length):
    for keep in ("first", "last"):
        segments = [
            rows[:max_length] if keep == "first" else rows[max(len(rows) - max_length, 0) :]
            for rows in segments_of(values, offsets)
        ]
        expected = offsets_of([*map(len, segments)], offsets.device).to(offsets.dtype)
        actual = ops.jagged_truncate(values, offsets, max_length, keep)
        assert_same_bits(actual, (joined(segments, values), expected))


def check_concat_and_split(values, offsets):
    parts = [*map(segments_of, values, offsets)]
    expected = joined([rows for segment in zip(*parts, strict=True) for rows in segment], values[0])
    actual, actual_offsets = ops.jagged_concat(values, offsets)
    assert len(actual) == sum(map(len, values))
    assert_same_bits(actual, among_zeros([expected], actual_offsets, actual))
    assert actual_offsets.tolist() == sum(each.long() - each[0] for each in offsets).tolist()
    expected = [*map(among_zeros, parts, offsets, values)]
    assert_same_bits(ops.jagged_split(actual, offsets, [*map(len, values)]), expected)
    expected = [rows[: each[-1]] for rows, each in zip(expected, offsets, strict=True)]
    assert_same_bits(ops.jagged_split(actual, offsets), expected)


@given(st.data())
def test_truncate_keeps_either_end(device, data):
    check_truncate(*draw_jagged(data, device))


@given(st.data(), st.integers(0, 3))
def test_concat_takes_the_segments_in_turn_and_split_undoes_it(device, data, num_others):
    first, first_offsets, _ = draw_jagged(data, device)
    others = [
        offsets_of(torch.randint(4, (len(first_offsets) - 1,)), device, n)
        for n in range(num_others)
    ]
    values = [draw_values((each[-1] + 1, *first.shape[1:]), first.dtype, device) for each in others]
    check_concat_and_split([first, *map(data.draw(layouts), values)], [first_offsets, *others])


@given(st.data())
def test_broadcast_repeats_each_row(device, data):
    values, offsets, _ = draw_jagged(data, device)
    dense = draw_values((len(offsets) - 1, *values.shape[1:]), values.dtype, device)
    segments = [
        row.expand_as(rows) for row, rows in zip(dense, segments_of(values, offsets), strict=True)
    ]
    actual = ops.jagged_broadcast(data.draw(layouts)(dense), offsets, len(values))
    assert_same_bits(actual, among_zeros(segments, offsets, values))


@given(st.data())
def test_slices_are_pythons(device, data):
    values, offsets, length = draw_jagged(data, device)
    values, lengths = values[offsets[0] :], offsets.diff()
    starts = (torch.rand(len(lengths), device=device) * (lengths + 1)).long()
    offsets = offsets - offsets[0]
    segments = [
        rows[start:][:length]
        for rows, start in zip(segments_of(values, offsets), starts, strict=True)
    ]
    kept = torch.tensor([*map(len, segments)], dtype=lengths.dtype)
    assert_same_bits(
        ops.jagged_slice(values, lengths, starts, length), (joined(segments, values), kept)
    )
    back = ops.jagged_slice_forward(
        joined(segments, values),
        kept.to(device),
        starts * 0,
        lengths,
        starts,
        len(values),
        length,
        False,
    )
    assert_same_bits(back, among_zeros(segments, offsets[:-1] + starts, values))


@many_tiles
def test_many_tiles(lengths, max_length, dim, device):
    offsets = offsets_of(lengths, device)
    values = torch.randn(int(offsets[-1]), dim, device=device)
    owners = torch.repeat_interleave(offsets.diff())
    from_end = offsets[1:][owners] - torch.arange(len(values), device=device)
    kept = ops.jagged_truncate(values, offsets, max_length, "last")[0]
    assert_same_bits(kept, values[from_end <= max_length])
    dense = torch.randn(len(lengths), dim, device=device)
    assert_same_bits(ops.jagged_broadcast(dense, offsets), dense[owners])
    singles = torch.arange(len(lengths) + 1, device=device)
    both, _ = ops.jagged_concat([values, dense], [offsets, singles])
    order = torch.cat([owners, singles[:-1]]).argsort(stable=True)
    assert_same_bits(both, torch.cat([values, dense])[order])
    assert_same_bits(ops.jagged_split(both, [offsets, singles]), [values, dense])


def test_hundreds_of_parts(device):
    offsets = [offsets_of(torch.randint(3, (5,)), device) for _ in range(300)]
    check_concat_and_split([torch.randn(each[-1], device=device) for each in offsets], offsets)


@pytest.mark.cuda
@pytest.mark.unsanitized
def test_more_than_two_billion_rows():
    offsets = torch.tensor([0, 2**31 + 5, 2**31 + 8], device="cuda")
    values = ops.jagged_broadcast(torch.tensor([1, 2], dtype=torch.int8, device="cuda"), offsets)
    assert ops.jagged_truncate(values, offsets, 2, "last")[0].tolist() == [1, 1, 2, 2]
    both, _ = ops.jagged_concat([values, values[-2:] + 5], [offsets, offsets.new_tensor([0, 1, 2])])
    assert both[-6:].tolist() == [1, 7, 2, 2, 2, 7]


def test_gradients_with_rows_outside_the_offsets(device):
    offsets, other = offsets_of([3, 0, 1], device, 1), offsets_of([1, 2, 0], device)
    for function, *sizes in [
        (lambda a, b: ops.jagged_concat([a, b], [offsets, other]), (6, 2), (4, 2)),
        (lambda rows: torch.cat(ops.jagged_split(rows, [offsets, other])), (8, 2)),
        (lambda rows: ops.jagged_truncate(rows, offsets, 2, "last", 4), (6,)),
        (lambda dense: ops.jagged_broadcast(dense, offsets, 7), (3, 2)),
    ]:
        assert_gradients_of_any_order(function, *sizes, device=device)


@pytest.mark.parametrize(
    ("start", "message"),
    [(3, "start should be <= len"), (-1, "start should be always be positive")],
)
def test_a_bad_start_raises_on_both_devices(start, message, device):
    values, lengths = torch.ones(4, device=device), torch.tensor([2, 2], device=device)
    with raises(f"jagged_slice: {message}, got start[1] = {start}"):
        ops.jagged_slice(values, lengths, torch.tensor([0, start], device=device), 1)


VALUES, OFFSETS = torch.ones(4, 2), torch.tensor([0, 3, 4])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            partial(ops.jagged_truncate, VALUES, OFFSETS, 2, "left"),
            'keep must be "first" or "last"',
        ),
        (
            partial(ops.jagged_truncate, VALUES, OFFSETS, 2, "last", 2),
            "at least the 3 rows of the segments, got 2",
        ),
        (
            partial(ops.jagged_concat, [VALUES] * 2, [OFFSETS, OFFSETS[:2]]),
            "offsets[1] must have 3 entries",
        ),
        (
            partial(ops.jagged_concat, [VALUES, VALUES[:, 0]], [OFFSETS] * 2),
            "values[1] must have rows of shape [2]",
        ),
        (
            partial(ops.jagged_split, VALUES, [OFFSETS] * 2),
            "must end within the 4 rows of the values, got 8",
        ),
        (partial(ops.jagged_broadcast, VALUES, OFFSETS), "offsets must have 5 entries"),
        (
            partial(ops.pack_segments, VALUES, OFFSETS, 2),
            "lengths must add up to at most the 4 rows",
        ),
        (partial(ops.lengths_range, OFFSETS, [6]), "t_in must add up to at most the 6 rows"),
    ],
)
def test_bad_input_is_named(call, message):
    with raises(message):
        call()


def test_the_gradient_of_a_truncated_pack_stays_in_place(device):
    values = torch.ones(4, device=device, requires_grad=True)
    packed = ops.pack_segments(values, torch.tensor([3, 1], device=device), 2)
    packed.backward(torch.tensor([[1.0, 2], [3, 4]], device=device))
    assert values.grad.tolist() == [1, 2, 0, 3]


def uneven(size, *row):
    lengths = torch.randint(5, (size,))
    return torch.randn(int(lengths.sum()), *row), lengths


def stacked(*row):
    values, lengths = uneven(3 * 7, *row)
    lengths = lengths.view(3, 7)
    return values, lengths, offsets_of(lengths.sum(1), "cpu").tolist(), [2, 5, 1], -3


def sliced():
    values, lengths = uneven(30)
    return values, lengths, lengths // 2, 1


def masked():
    values, lengths = uneven(30)
    return values, lengths, values > 0


def permuted():
    values, lengths = uneven(3 * 7)
    return torch.tensor([2, 0, 2], dtype=torch.int32), lengths.view(3, 7), values


CALLS_OF_FBGEMM = {
    "index_select_dim0": lambda: sequences.SAMPLES["index_select_dim0"](9, "cpu"),
    "jagged_1d_to_truncated_values": lambda: (*uneven(30), 2),
    "jagged_slice": sliced,
    "lengths_range": lambda: (uneven(30)[1].int(),),
    "masked_select_jagged_1d": masked,
    "pack_segments": lambda: (*uneven(30, 2, 3), 3),
    "permute_sequence_embeddings": permuted,
    "permute_sparse_features": lambda: (*(args := permuted())[:2], (args[2] * 99).long(), args[2]),
    "repeat_arange": lambda: (uneven(30)[1].int(),),
    "stacked_jagged_1d_to_dense": stacked,
    "stacked_jagged_2d_to_dense": partial(stacked, 3),
}


@pytest.mark.peer("fbgemm")
@pytest.mark.parametrize("name", CALLS_OF_FBGEMM)
def test_results_are_those_of_fbgemms_cpu(name, device):
    args = CALLS_OF_FBGEMM[name]()
    moved = [each.to(device) if torch.is_tensor(each) else each for each in args]
    assert_same_bits(getattr(ops, name)(*moved), getattr(torch.ops.fbgemm, name)(*args))


@pytest.mark.peer("fbgemm")
def test_the_gradient_of_a_slice_is_fbgemms():
    assert_same_results(ops.jagged_slice, torch.ops.fbgemm.jagged_slice, *sliced())


def test_rows_outside_the_keys_get_no_gradient(device):
    values, lengths = torch.ones(6, device=device, requires_grad=True), torch.tensor([[1], [2]])
    first, second = ops.stacked_jagged_1d_to_dense(values, lengths.to(device), [1, 2, 4], [2, 1], 0)
    (first.sum() + 2 * second.sum()).backward()
    assert values.grad.tolist() == [0, 1, 2, 0, 0, 0]
