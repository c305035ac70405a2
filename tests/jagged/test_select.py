"""`jagged_index_select` and `offsets_range`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.support import assert_same_bits, ops, raises
from serrate import _reference
from tests.jagged.support import (
    DTYPES,
    FBGEMM_DTYPES,
    are_valid,
    assert_gradients_of_any_order,
    assert_same_results,
    draw_values,
    hostile,
    layouts,
    many_tiles,
    offsets_of,
    refused_on_the_cpu,
    result_and_gradients,
)

select = ops.jagged_index_select
index_dtypes = st.sampled_from([torch.int32, torch.int64])
length_lists = st.lists(st.integers(0, 40), min_size=1, max_size=30)
dims = st.sampled_from([1, 2, 3, 8, 50, 64, 264])


def tensors(*lists, device):
    return [torch.tensor(each, dtype=torch.int64, device=device) for each in lists]


@st.composite
def selections(draw, device, min_size=0):
    lengths = draw(length_lists)
    indices = draw(st.lists(st.integers(0, len(lengths) - 1), min_size=min_size, max_size=30))
    return [each.to(draw(index_dtypes)) for each in tensors(lengths, indices, device=device)]


def test_by_eye(device):
    values = torch.arange(1.0, 6, device=device)[:, None].requires_grad_()
    rows, lengths = select(values, *tensors([2, 0, 3], [2, 1, 0, 2], device=device))
    assert (rows.flatten().tolist(), lengths.tolist()) == ([3, 4, 5, 1, 2, 3, 4, 5], [3, 0, 2, 3])
    assert torch.autograd.grad(rows.sum(), values)[0].flatten().tolist() == [1, 1, 2, 2, 2]


@given(data=st.data(), dtype=st.sampled_from(DTYPES), dim=dims | st.just(0), is_sized=st.booleans())
def test_any_dtype_and_layout(data, dtype, dim, is_sized, device):
    lengths, indices = data.draw(selections(device))
    args = [draw_values((int(lengths.sum()), dim), dtype, device), lengths, indices]
    expected = _reference.jagged_index_select(*args)
    num_rows = len(expected[0]) if is_sized else None
    assert_same_bits(select(*(data.draw(layouts)(arg) for arg in args), num_rows), expected)


@given(data=st.data(), dtype=st.sampled_from([*FBGEMM_DTYPES[:3], torch.float64]), dim=dims)
def test_gradients_equal_plain_pytorchs(data, dtype, dim, device):
    lengths, indices = data.draw(selections(device))
    values = draw_values((int(lengths.sum()) + 2, dim), dtype, device).requires_grad_()
    ours, plain = (f(values, lengths, indices)[0] for f in (select, _reference.jagged_index_select))
    grad = data.draw(layouts)(torch.randint_like(ours, -3, 4))
    assert_same_bits(*(torch.autograd.grad(rows, values, grad) for rows in (ours, plain)))


@pytest.mark.peer("fbgemm")
@given(data=st.data(), dtype=st.sampled_from(FBGEMM_DTYPES), dim=dims)
def test_results_and_gradients_equal_fbgemms(data, dtype, dim, device):
    lengths, indices = data.draw(selections(device, min_size=1))
    lengths += 1
    values = draw_values((int(lengths.sum()), dim), dtype, device)
    theirs = torch.ops.fbgemm.jagged_index_select
    assert_same_bits(select(values, lengths, indices), theirs(values, lengths, indices))
    assert_same_results(select, theirs, values, lengths, indices)


@many_tiles
def test_shapes_that_span_many_tiles_and_threads(lengths, max_length, dim, device):
    values, (lengths,) = (
        torch.randn(sum(lengths), dim, device=device),
        tensors(lengths, device=device),
    )
    indices = torch.cat([torch.randint_like(lengths, len(lengths)), lengths.argmax().expand(6)])
    assert_same_results(select, _reference.jagged_index_select, values, lengths, indices)


def test_a_gradient_is_added_in_the_order_of_the_indices(device):
    values = torch.zeros(3, 2, device=device, requires_grad=True)
    indices, grad = torch.randint(3, (20_000,)), torch.randn(20_000, 2)
    rows = select(values, *tensors([1, 1, 1], indices.tolist(), device=device))[0]
    expected = [grad[indices == row].numpy().cumsum(0)[-1].tolist() for row in range(3)]
    assert torch.autograd.grad(rows, values, grad.to(device))[0].tolist() == expected


def can_select(lengths, indices, num_rows):
    are_in_range = all(0 <= index < len(lengths) for index in indices)
    return are_in_range and min(lengths, default=0) >= 0 and sum(lengths) <= num_rows


@pytest.mark.parametrize(
    ("lengths", "index", "message"),
    [
        ([1, 3], 5, "indices[0] must be at least 0 and below 2, got 5"),
        ([1, 3], -1, "indices[0] must be at least 0 and below 2, got -1"),
        ([1, -3], 0, "lengths[1] must be at least 0 and below 5, got -3"),
        ([2, 3], 0, "lengths must add up to at most the 4 rows of the values, got 5"),
    ],
)
def test_the_cpu_refuses_a_bad_selection(lengths, index, message):
    with raises(f"jagged_index_select: {message}"):
        select(torch.ones(4, 1), torch.tensor(lengths), torch.tensor([index]))


@pytest.mark.parametrize(
    ("lengths", "indices", "num_rows", "rows", "gradient"),
    [
        pytest.param([1, 2], [2, 1, -1], None, [2, 3], [0, 1, 1], id="indices out of range"),
        pytest.param([], [0], None, [], [0, 0, 0], id="no segments"),
        pytest.param([], [], 1, [0], [0, 0, 0], id="nothing at all"),
        pytest.param([1, 2], [1, 1], 3, [2, 3, 2], [0, 2, 1], id="too few rows"),
        pytest.param([1, 2], [0], 3, [1, 0, 0], [1, 0, 0], id="too many rows"),
        pytest.param([1, 4], [1, 0], None, [2, 3, 0, 0, 1], [1, 1, 1], id="lengths past the end"),
        pytest.param([1, -5, 2], [2, 1], None, [2, 3], [0, 1, 1], id="a negative length"),
    ],
)
def test_arguments_that_disagree(lengths, indices, num_rows, rows, gradient, device):
    values = torch.tensor([[1.0], [2], [3]], device=device, requires_grad=True)
    with refused_on_the_cpu(device, can_select(lengths, indices, 3)):
        result, selected_lengths = select(
            values, *tensors(lengths, indices, device=device), num_rows
        )
        assert result.flatten().tolist() == rows
        assert selected_lengths.tolist() == [dict(enumerate(lengths)).get(i, 0) for i in indices]
        assert torch.autograd.grad(result.sum(), values)[0].flatten().tolist() == gradient


@given(lengths=st.lists(hostile, max_size=70), indices=st.lists(hostile, max_size=70))
def test_hostile_lengths_and_indices_give_only_input_or_zeros(lengths, indices, device):
    values = torch.ones(50, 4, device=device, requires_grad=True)
    with refused_on_the_cpu(device, can_select(lengths, indices, 50)):
        rows = select(values, *tensors(lengths, indices, device=device), 600)[0]
        assert set(rows.unique().tolist()) <= {0, 1}
        assert set(torch.autograd.grad(rows.sum(), values)[0].unique().tolist()) <= set(range(71))


def test_gradients_of_any_order(device):
    selection = tensors([2, 0, 3], [2, 1, 0, 2], device=device)
    assert_gradients_of_any_order(lambda values: select(values, *selection), (6, 2), device=device)


@pytest.mark.unsanitized
def test_a_size_that_depends_on_the_lengths_compiles(device):
    compiled = torch.compile(lambda *args: select(*args), fullgraph=True, backend="aot_eager")
    args = torch.randn(5, 2, device=device), *tensors([2, 0, 3], [2, 1, 2], device=device)
    assert_same_bits(result_and_gradients(compiled, *args), result_and_gradients(select, *args))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v, n, i: (v[0], n, i), "jagged_index_select supports only 2D inputs"),
        (lambda v, n, i: (v, n.float(), i), "lengths must be int32 or int64, got float32"),
        (lambda v, n, i: (v, n, i[None]), "indices must be 1-D, got shape [1, 1]"),
        (lambda v, n, i: (v, n, i, -1), "num_dense_output_rows must not be negative, got -1"),
        (lambda v, n, i: (v, n.expand(2**31), i), "lengths must have fewer than 2^31 entries"),
    ],
)
def test_errors(call, message, device):
    with raises(f"jagged_index_select: {message}"):
        select(*call(torch.zeros(1, 4, device=device), *tensors([1], [0], device=device)))


@pytest.mark.cuda
@pytest.mark.unsanitized
def test_int32_lengths_that_select_more_than_2_to_the_31_rows():
    values = torch.empty(2**30 + 2, 1, dtype=torch.float16, device="cuda").random_(99)
    lengths, indices = (each.int() for each in tensors([1, 2**30 + 1], [1, 1, 0], device="cuda"))
    rows = select(values.requires_grad_(), lengths, indices)[0]
    assert torch.equal(rows[-999:], torch.cat([values[-998:], values[:1]]))
    (gradient,) = torch.autograd.grad(rows, values, rows.detach())
    assert torch.equal(gradient[-999:], 2 * values[-999:])
    assert gradient[0] == values[0]


class TestOffsetsRange:
    @pytest.mark.parametrize(
        ("starts", "size", "expected"),
        [
            ([0, 2, 2], 5, [0, 1, 0, 1, 2]),
            ([3, 5], 6, [0, 0, 0, 0, 1, 0]),
            ([0, 9], 3, [0, 1, 2]),
            ([], 2, [0, 0]),
            ([0], 0, []),
        ],
    )
    def test_by_eye(self, starts, size, expected, device):
        assert ops.offsets_range(*tensors(starts, device=device), size).tolist() == expected

    @given(lengths=length_lists, dtype=index_dtypes, layout=layouts, size=st.integers(0, 700))
    def test_any_dtype_and_layout(self, lengths, dtype, layout, size, device):
        starts = offsets_of(lengths, device)[1:].to(dtype)
        assert_same_bits(
            ops.offsets_range(layout(starts), size), _reference.offsets_range(starts, size)
        )

    @many_tiles
    @pytest.mark.peer("fbgemm")
    def test_equals_fbgemm(self, lengths, max_length, dim, device):
        args = offsets_of(lengths, device)[:-1], sum(lengths)
        assert_same_bits(ops.offsets_range(*args), torch.ops.fbgemm.offsets_range(*args))

    @pytest.mark.parametrize("longest", [3, 40, 600, 2048, 9000])
    def test_long_segments_among_short_ones(self, longest, device):
        lengths = torch.randint(longest + 1, (3_000_000 // (longest + 20),))
        lengths[torch.randint(len(lengths), (9,))] = torch.tensor(
            [2047, 2048, 2049] * 2 + [70_000] * 3
        )
        starts = offsets_of(lengths, device, first=5000)
        args = starts, int(starts[-1]) + 4097
        assert_same_bits(ops.offsets_range(*args), _reference.offsets_range(*args))

    @given(starts=st.lists(hostile | st.integers(0, 20_000), min_size=1, max_size=70))
    def test_hostile_starts_leave_every_element_written(self, starts, device):
        (starts,) = tensors(starts, device=device)
        with refused_on_the_cpu(device, are_valid([starts])):
            positions = ops.offsets_range(starts, 20_000)
            distances = torch.arange(20_000, device=device) - starts[:, None]
            assert ((positions == 0) | (positions == distances).any(0)).all()

    def test_errors(self, device):
        with raises("offsets_range: range_size must not be negative, got -1"):
            ops.offsets_range(*tensors([0], device=device), -1)
        with raises("offsets_range: offsets must be int32 or int64, got float32"):
            ops.offsets_range(torch.zeros(1, device=device), 1)

    @pytest.mark.cuda
    @pytest.mark.unsanitized
    def test_more_than_2_to_the_31_elements(self):
        starts = torch.tensor([0, 9], dtype=torch.int32, device="cuda")
        assert ops.offsets_range(starts, 2**31 + 2)[-2:].tolist() == [2**31 - 9, 2**31 - 8]
