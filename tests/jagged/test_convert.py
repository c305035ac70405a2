from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad

from harness.support import assert_same_bits, ops, raises
from serrate import _reference
from tests.jagged.support import (
    DTYPES,
    FBGEMM_DTYPES,
    are_valid,
    assert_same_results,
    draw_values,
    hostile,
    layouts,
    many_tiles,
    offsets_of,
    refused_on_the_cpu,
    structures,
)


def test_one_level_by_eye(device):
    values, offsets = torch.arange(1, 7, device=device), [offsets_of([2, 0, 4], device)]
    dense = ops.jagged_to_padded_dense(values, offsets, [3], padding_value=-1)
    assert dense.tolist() == [[1, 2, -1], [-1, -1, -1], [3, 4, 5]]
    back, same_offsets = ops.dense_to_jagged(dense.unsqueeze(-1), x_offsets=offsets)
    assert back.tolist() == [[1], [2], [3], [4], [5], [0]]
    assert same_offsets[0] is offsets[0]


def test_two_levels_by_eye(device):
    offsets = [offsets_of([3, 1], device), offsets_of([1, 3, 1, 1], device)]
    dense = ops.jagged_to_padded_dense(torch.arange(1, 7, device=device), offsets, [2, 2])
    assert dense.tolist() == [[[1, 0], [2, 3]], [[6, 0], [0, 0]]]
    assert ops.jagged_to_padded_dense_backward(dense, offsets, 6).tolist() == [1, 2, 3, 0, 0, 6]


@given(data=st.data(), dtype=st.sampled_from(DTYPES), layout=layouts, is_1d=st.booleans())
def test_to_dense(data, dtype, layout, is_1d, device):
    jagged = data.draw(structures(device))
    values = draw_values((jagged.rows,) if is_1d else (jagged.rows, jagged.dim), dtype, device)
    args = (jagged.offsets, jagged.max_lengths, data.draw(st.sampled_from([0.0, 1.0, 7.75])))
    dense = ops.jagged_to_padded_dense(layout(values), *args)
    assert dense.is_contiguous()
    assert_same_bits(dense, _reference.jagged_to_padded_dense(values, *args))


@given(data=st.data(), dtype=st.sampled_from(DTYPES), layout=layouts)
def test_to_jagged(data, dtype, layout, device):
    jagged = data.draw(structures(device))
    dense = draw_values(jagged.sizes, dtype, device)
    total_L = data.draw(st.none() | st.integers(0, jagged.rows + 3))
    num_rows = int(jagged.offsets[-1][-1]) if total_L is None else total_L
    values = ops.dense_to_jagged(layout(dense), jagged.offsets, total_L)[0]
    assert_same_bits(values, _reference.dense_to_jagged(dense, jagged.offsets, num_rows))


def results_and_gradients(library, values, dense, jagged):
    padded = library.jagged_to_padded_dense(values, jagged.offsets, jagged.max_lengths, -2.5)
    taken = library.dense_to_jagged(dense, jagged.offsets, jagged.rows)
    results = [padded, taken[0] if isinstance(taken, tuple) else taken]
    if not values.requires_grad:
        return results
    # Adding zero turns the -0.0 that an accumulation may leave into 0.0.
    gradients = torch.autograd.grad(results, [values, dense], [dense, values])
    return results + [gradient + 0 for gradient in gradients]


@pytest.mark.parametrize(
    "peer", ["plain", pytest.param("fbgemm", marks=pytest.mark.peer("fbgemm"))]
)
@given(data=st.data(), dtype=st.sampled_from(FBGEMM_DTYPES))
def test_results_and_gradients_equal_a_peers(peer, data, dtype, device):
    jagged = data.draw(structures(device, is_plain=peer == "fbgemm"))
    inputs = [
        draw_values(sizes, dtype, device).requires_grad_(dtype.is_floating_point)
        for sizes in ((jagged.rows, jagged.dim), jagged.sizes)
    ]
    library = torch.ops.fbgemm if peer == "fbgemm" else _reference
    assert_same_bits(*(results_and_gradients(each, *inputs, jagged) for each in (ops, library)))


@many_tiles
def test_shapes_that_span_many_tiles_and_threads(lengths, max_length, dim, device):
    offsets = [offsets_of(lengths, device)]
    values = torch.randn(sum(lengths), dim, device=device)
    dense = ops.jagged_to_padded_dense(values, offsets, [max_length], 3)
    assert_same_bits(dense, _reference.jagged_to_padded_dense(values, offsets, [max_length], 3))
    expected = _reference.dense_to_jagged(dense, offsets, len(values))
    assert_same_bits(ops.dense_to_jagged(dense, offsets)[0], expected)


@pytest.mark.parametrize(("num_levels", "batch_size"), [(2, 20_000), (8, 100)])
def test_many_levels_across_tiles(num_levels, batch_size, device):
    offsets, count = [], batch_size
    for _ in range(num_levels):
        offsets.append(offsets_of(torch.randint(4, (count,)), device))
        count = int(offsets[-1][-1])
    jagged = SimpleNamespace(offsets=offsets, max_lengths=[2] * num_levels, rows=count)
    sizes = ((count, 4), (batch_size, *jagged.max_lengths, 4))
    inputs = [torch.randn(size, device=device) for size in sizes]
    assert_same_bits(*(results_and_gradients(each, *inputs, jagged) for each in (ops, _reference)))


@given(data=st.data(), dtype=st.sampled_from(DTYPES), layout=layouts)
def test_the_ops_for_one_level(data, dtype, layout, device):
    jagged = data.draw(structures(device, max_levels=1))
    (offsets,), (length,) = jagged.offsets, jagged.max_lengths
    matrix, vector = (draw_values((jagged.rows, *row), dtype, device) for row in ([jagged.dim], []))
    assert_same_bits(
        [
            ops.jagged_2d_to_dense(layout(matrix), offsets, max_sequence_length=length),
            ops.jagged_1d_to_dense(layout(vector), offsets, length, padding_value=3),
        ],
        [
            _reference.jagged_to_padded_dense(matrix, [offsets], [length]),
            _reference.jagged_to_padded_dense(vector, [offsets], [length], 3),
        ],
    )


@pytest.mark.peer("fbgemm")
@given(data=st.data(), dtype=st.sampled_from(FBGEMM_DTYPES))
def test_the_ops_for_one_level_equal_fbgemms(data, dtype, device):
    jagged = data.draw(structures(device, is_plain=True, max_levels=1))
    layout = (*jagged.offsets, *jagged.max_lengths)
    for name, row, padding in (("2d", [jagged.dim], []), ("1d", [], [-1])):
        values = draw_values((jagged.rows, *row), dtype, device)
        ours, theirs = (
            getattr(each, f"jagged_{name}_to_dense") for each in (ops, torch.ops.fbgemm)
        )
        assert_same_results(ours, theirs, values, *layout, *padding)


@pytest.mark.parametrize("padding", [2**63 - 1, -(2**53) - 1])
def test_int64_padding_is_exact(padding, device):
    ids, offsets = torch.tensor([7], device=device), offsets_of([1], device)
    assert ops.jagged_1d_to_dense(ids, offsets, 2, padding).tolist() == [[7, padding]]


def test_errors_of_the_ops_for_one_level(device):
    values, offsets = torch.zeros(3, 1, device=device), offsets_of([1, 2], device)
    with raises("jagged_1d_to_dense: values must be 1-D, got shape [3, 1]"):
        ops.jagged_1d_to_dense(values, offsets, 2, 0)
    with raises("jagged_2d_to_dense: max_sequence_length must not be negative, got -1"):
        ops.jagged_2d_to_dense(values, offsets, -1)
    with raises("jagged_2d_to_dense: offsets must be 1-D, got shape [1, 3]"):
        ops.jagged_2d_to_dense(values, offsets[None], 2)


def test_expanded_inputs(device):
    values = torch.tensor([[1.0, 2.0]], device=device).expand(3, 2).requires_grad_()
    offsets = [offsets_of([1, 2], device)]
    dense = ops.jagged_to_padded_dense(values, offsets, [2])
    assert dense.tolist() == [[[1, 2], [0, 0]], [[1, 2], [1, 2]]]
    # The gradient of a sum has stride 0 in every dim.
    assert torch.autograd.grad(dense.sum(), values)[0].tolist() == [[1, 1]] * 3


@pytest.mark.parametrize(
    ("dtype", "padding", "expected"),
    [
        (torch.int32, -2.9, -2),
        (torch.int64, float("-inf"), -(2**63)),
        (torch.int16, -2.9, -2),
        (torch.float64, 0.1, 0.1),
        (torch.float16, 1 + 2**-11 + 2**-30, 1),  # A tie, once it is a float32.
        (torch.bfloat16, float("-inf"), float("-inf")),
        (torch.float8_e4m3fn, -1.5, -1.5),
    ],
)
def test_padding_conversion(dtype, padding, expected, device):
    values, offsets = torch.zeros(0, 3, device=device).to(dtype), [offsets_of([0], device)]
    assert ops.jagged_to_padded_dense(values, offsets, [1], padding).tolist() == [[[expected] * 3]]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
@pytest.mark.parametrize("tracer", [None, "compile", "export"])
@pytest.mark.unsanitized
def test_negative_zero_pads_with_negative_zero(dtype, tracer, device):
    class Pad(torch.nn.Module):
        def forward(self, values, offsets):
            return (
                ops.jagged_to_padded_dense(values, [offsets], [2], -0.0),
                ops.jagged_to_padded_dense_forward.default(
                    values, [offsets], padding_value=-0.0, max_lengths=[2]
                ),
            )

    pad, values = Pad(), torch.ones(1, dtype=dtype, device=device, requires_grad=True)
    args = values, offsets_of([1], device)
    if tracer == "compile":
        pad = torch.compile(pad, fullgraph=True)
    elif tracer == "export":
        pad = torch.export.export(pad, args).run_decompositions().module()
    results = pad(*args)
    assert_same_bits(results, [torch.tensor([[1, -0.0]], dtype=dtype)] * 2)
    assert torch.autograd.grad(sum(results).sum(), values)[0].item() == 2


def test_a_padding_that_a_double_would_round_is_refused(device):
    ids, offsets = torch.tensor([7], device=device), [offsets_of([1], device)]
    for padding in (2**63 - 1, -(2**63), 2**60):
        assert ops.jagged_to_padded_dense(ids, offsets, [2], padding).tolist() == [[7, padding]]
    message = "padding_value must be an integer that a double holds, got 9007199254740993"
    with raises(f"jagged_to_padded_dense: {message}"):
        ops.jagged_to_padded_dense(ids, offsets, [2], 2**53 + 1)
    with raises(f"jagged_to_dense_elementwise: {message}"):
        ops.jagged_to_dense_elementwise(ids, ids[None], offsets, [1], 2**53 + 1, False)


def test_wrong_keywords_get_pytorchs_errors():
    args = torch.ones(1), [offsets_of([1], "cpu")]
    with raises("Unknown keyword argument 'padding'"):
        ops.jagged_to_padded_dense(*args, [1], padding=1.0)
    with raises("missing value for argument 'max_lengths'"):
        ops.jagged_to_padded_dense(*args, padding_value=1.0)


def test_second_order_gradients(device):
    offsets = [offsets_of([2, 1], device), offsets_of([1, 3, 0], device)]
    values, dense = (
        torch.randn(sizes, dtype=torch.float64, device=device, requires_grad=True)
        for sizes in ((4,), (2, 2, 2, 1))
    )
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x: ops.jagged_to_padded_dense(x, offsets, [2, 2]), values)
        assert check(lambda x: ops.dense_to_jagged(x, offsets)[0], dense)


def test_a_gradient_is_never_silently_wrong():
    values, offsets = torch.randn(3, requires_grad=True), [offsets_of([1, 2], "cpu")]
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        ops.jagged_to_padded_dense(forward_ad.make_dual(torch.ones(3), torch.ones(3)), offsets, [2])
    with pytest.raises(RuntimeError, match="functorch"):
        torch.func.grad(lambda x: ops.jagged_to_padded_dense(x, offsets, [2]).sum())(values)
    dense = ops.jagged_to_padded_dense(values, offsets, [2])
    offsets[0][1] = 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        dense.sum().backward()


@pytest.mark.unsanitized
def test_a_size_that_depends_on_the_offsets_compiles(device):
    def total(dense, offsets):
        return ops.dense_to_jagged(dense, [offsets])[0].sum()

    dense = torch.ones(2, 3, 4, device=device, requires_grad=True)
    compiled = torch.compile(total, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in ([1, 2], [3, 2]):
        result = compiled(dense, offsets_of(lengths, device))
        assert result == torch.autograd.grad(result, dense)[0].sum() == 4 * sum(lengths)


@given(levels=st.lists(st.lists(hostile, min_size=1, max_size=70), min_size=1, max_size=3))
def test_hostile_offsets_give_only_input_or_padding(levels, device):
    offsets = [torch.tensor(level, device=device) for level in levels]
    max_lengths = [3] * len(levels)
    dense = torch.ones(len(levels[0]) - 1, *max_lengths, 4, device=device)
    with refused_on_the_cpu(device, are_valid(offsets, 7)):
        dense = ops.jagged_to_padded_dense(torch.ones(7, 4, device=device), offsets, max_lengths, 2)
        assert set(dense.unique().tolist()) <= {1, 2}
    with refused_on_the_cpu(device, are_valid(offsets)):
        assert set(ops.dense_to_jagged(dense, offsets, 600)[0].unique().tolist()) <= {0, 1, 2}


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        ([[3, 1, 2]], "offsets[0][1] must be at least 3, got 1"),  # Lengths, by mistake.
        ([[-1, 2]], "offsets[0][0] must be at least 0, got -1"),
        ([[0, 7]], "offsets[0] must end within the 6 rows of the values, got 7"),
        ([[0, 2], [0, 6]], "offsets[0] must end within the 1 segments of the next level, got 2"),
    ],
)
def test_the_cpu_refuses_bad_offsets(levels, message):
    offsets = [torch.tensor(level, dtype=torch.int32) for level in levels]
    with raises(f"jagged_to_padded_dense: {message}"):
        ops.jagged_to_padded_dense(torch.ones(6, 1), offsets, [3] * len(levels))


def test_rows_that_total_l_cuts_off_have_no_gradient(device):
    dense = torch.ones(2, 2, 1, device=device, requires_grad=True)
    ops.dense_to_jagged(dense, [offsets_of([2, 2], device)], 3)[0].sum().backward()
    assert dense.grad.flatten().tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize("noise", [3, 30, 2000, 2**61])
def test_hostile_offsets_of_many_narrow_rows(noise, device):
    """Enough rows for the GPU to look them up by segment, where it can."""
    offsets = torch.arange(60_001, device=device) * 10
    offsets[::7] += torch.randint_like(offsets[::7], -noise, noise + 1)
    dense = torch.ones(60_000, 8, 1, device=device)
    with refused_on_the_cpu(device, are_valid([offsets])):
        first, second = (ops.dense_to_jagged(dense, [offsets], 600_000)[0] for _ in range(2))
        assert set(first.unique().tolist()) == {0, 1}
        assert_same_bits(first, second)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v, o: (v, o, [2, 2]), "max_lengths.size(), 2 != num_jagged_dim, 1"),
        (lambda v, o: (v, [], []), "unsupported number of jagged dim 0"),
        (lambda v, o: (v, o * 9, [1] * 9), "unsupported number of jagged dim 9"),
        (lambda v, o: (v, o, [-1]), "max_lengths[0] must not be negative, got -1"),
        (lambda v, o: (v[None], o, [2]), "values must be 1-D or 2-D, got shape [1, 3, 1]"),
        (lambda v, o: (v, [o[0].float()], [2]), "offsets[0] must be int32 or int64, got float32"),
        (lambda v, o: (v, [o[0][None]], [2]), "offsets[0] must be 1-D, got shape [1, 3]"),
        (lambda v, o: (v, [o[0][:0]], [2]), "offsets[0] must have at least one entry"),
        (lambda v, o: (v.expand(3, 2**31 + 1), o, [2]), "a row of values may have up to 2^31"),
    ],
)
def test_to_dense_errors(call, message, device):
    args = call(torch.zeros(3, 1, device=device), [offsets_of([1, 2], device)])
    with raises(f"jagged_to_padded_dense: {message}"):
        ops.jagged_to_padded_dense(*args)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d, o: (d, o * 2), "x_offsets.size(), 2 != num_jagged_dim, 1"),
        (lambda d, o: (d[0], o), "x_offsets.size(), 1 != num_jagged_dim, 0"),
        (lambda d, o: (d[0, 0], o), "dense must be [B, L1, .., Ln, D], got shape [4]"),
        (lambda d, o: (d[:1], o), "outer_dense_size, 1 != offsets[0].numel() - 1, 2"),
        (lambda d, o: (d, o, -1), "total_L must not be negative, got -1"),
    ],
)
def test_to_jagged_errors(call, message, device):
    args = call(torch.zeros(2, 3, 4, device=device), [offsets_of([1, 2], device)])
    with raises(f"dense_to_jagged: {message}"):
        ops.dense_to_jagged(*args)


def test_a_negative_last_offset_is_refused(device):
    name = "x_offsets[0][1] must be at least 0" if device == "cpu" else "must not be negative"
    with raises(f"{name}, got -3"):
        ops.dense_to_jagged(torch.zeros(1, 3, 4, device=device), [-offsets_of([3], device)])


@pytest.mark.cuda
@pytest.mark.unsanitized
@pytest.mark.parametrize("dim", [1, 16])
def test_more_than_2_to_the_32_elements(dim):
    length = 2**30 // dim + 3
    values = torch.empty(4 * length - 1, dim, dtype=torch.uint8, device="cuda").random_(1, 255)
    offsets = [offsets_of([length, length, length, length - 1], "cuda")]
    dense = ops.jagged_to_padded_dense(values, offsets, [length], 255)
    assert torch.equal(dense.view(-1, dim)[:-1], values)
    assert dense[-1, -1].tolist() == [255] * dim
    assert torch.equal(ops.dense_to_jagged(dense, offsets)[0], values)
