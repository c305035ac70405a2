import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.support import assert_same_bits, ops, raises
from serrate import _reference
from tests.jagged.support import (
    FBGEMM_DTYPES,
    NUMBERS,
    are_valid,
    assert_gradients_of_any_order,
    draw_integers,
    hostile,
    layouts,
    offsets_of,
    refused_on_the_cpu,
    result_and_gradients,
    structures,
)

matmul = ops.batched_dense_vec_jagged_2d_mul
backward = ops.batched_dense_vec_jagged_2d_mul_backward


def assert_exact(v, values, offsets, grad):
    """For small integers, whose sums float32 holds exactly."""
    wide = [tensor.double().requires_grad_() for tensor in (v, values)]
    sums = _reference.batched_dense_vec_jagged_2d_mul(*wide, offsets)
    expected = [sums, *torch.autograd.grad(sums, wide, grad.double())]
    actual = [matmul(v, values, offsets), *backward(grad, v, values, offsets)]
    assert_same_bits([each + 0 for each in actual], [each.to(v.dtype) + 0 for each in expected])


def test_by_eye(device):
    v = torch.tensor([[1, 10], [2, 20], [5, 5], [5, 5]], device=device)
    values, offsets = (
        torch.tensor([[1, 2], [3, 4], [9, 9]], device=device),
        offsets_of([3, 0], device),
    )
    assert matmul(v, values, offsets).tolist() == [[31], [84], [0], [0]]
    for_v, for_values = backward(torch.ones_like(v[:, :1]), v, values, offsets)
    assert for_v.tolist() == [[1, 3], [2, 4], [0, 0], [0, 0]]
    assert for_values.tolist() == [[1, 2], [10, 20], [0, 0]]


@given(data=st.data(), dtype=st.sampled_from(NUMBERS), num_heads=st.integers(1, 4))
def test_results_and_gradients_equal_plain_pytorchs(data, dtype, num_heads, device):
    jagged = data.draw(structures(device, max_levels=1).filter(lambda jagged: jagged.sizes[0]))
    (batch_size, max_length, dim), (offsets,) = jagged.sizes, jagged.offsets
    num_vectors = batch_size * num_heads
    v, values, grad = (
        data.draw(layouts)(draw_integers(sizes, dtype, device))
        for sizes in ((num_vectors, max_length), (jagged.rows, num_heads * dim), (num_vectors, dim))
    )
    assert_exact(v, values, offsets, grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize(
    ("lengths", "max_length", "num_heads", "dim"),
    [
        pytest.param([0, 70_001, 1, 0], 70_000, 2, 8, id="one long segment"),
        pytest.param([0, 1, 2, 0, 0, 3] * 5000, 2, 1, 1, id="many short segments"),
        pytest.param(
            [0] * 200 + [3000, 33, 64, 65, 2900] + [1] * 200, 2950, 1, 3, id="mostly short"
        ),
        pytest.param([0, 1] * 2100 + [300, 33, 64, 65, 290], 295, 2, 64, id="teams of one row"),
        pytest.param([2500, 0, 1100, 3000], 2600, 1, 1, id="a long column"),
        pytest.param([256, 512, 257, 255, 768, 1, 1500], 1024, 4, 64, id="around the windows"),
        pytest.param([2, 0, 3], 2, 3, 5001, id="wide heads"),
        pytest.param(list(range(300)), 250, 3, 50, id="odd width"),
    ],
)
def test_shapes_that_span_many_teams(lengths, max_length, num_heads, dim, dtype, device):
    num_vectors = len(lengths) * num_heads
    sizes = ((num_vectors, max_length), (sum(lengths) + 5, num_heads * dim), (num_vectors, dim))
    v, values, grad = (draw_integers(each, dtype, device) for each in sizes)
    assert_exact(v, values, offsets_of(lengths, device, first=2), grad)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_sums_are_rounded_once_and_repeat(dtype, device):
    v, values = (torch.randn(sizes, device=device).to(dtype) for sizes in ((6, 3000), (5000, 32)))
    offsets = offsets_of([3000, 1990, 10], device)
    sums = matmul(v, values, offsets)
    exact = _reference.batched_dense_vec_jagged_2d_mul(v.double(), values.double(), offsets)
    # One rounding of the result, and a random walk of 3000 roundings of sums near 50.
    noise = 3000 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    torch.testing.assert_close(sums.double(), exact, rtol=torch.finfo(dtype).eps, atol=noise)
    assert_same_bits(matmul(v, values, offsets), sums)


@pytest.mark.peer("fbgemm")
@given(data=st.data(), dtype=st.sampled_from(FBGEMM_DTYPES[:3]), num_heads=st.integers(1, 4))
def test_results_and_gradients_equal_fbgemms(data, dtype, num_heads, device):
    jagged = data.draw(structures(device, is_plain=True, max_levels=1))
    v = draw_integers((jagged.sizes[0] * num_heads, *jagged.max_lengths), dtype, device)
    values = draw_integers((jagged.rows, num_heads * jagged.dim), dtype, device)
    ours, theirs = (
        result_and_gradients(library.batched_dense_vec_jagged_2d_mul, v, values, *jagged.offsets)
        for library in (ops, torch.ops.fbgemm)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("num_vectors", [0, 2])
def test_no_segments(num_vectors, device):
    v, values = torch.ones(num_vectors, 3, device=device), torch.ones(2, 4, device=device)
    results = result_and_gradients(matmul, v, values, offsets_of([], device))
    assert_same_bits(results, [torch.zeros(0, 4), 0 * v, 0 * values])


def test_a_weight_without_a_row_is_never_read(device):
    v = torch.tensor([[2, torch.nan, torch.inf]], device=device)
    values, offsets = torch.tensor([[3.0], [torch.nan]], device=device), offsets_of([1], device)
    assert matmul(v, values, offsets).tolist() == [[6]]
    for_v, for_values = backward(torch.tensor([[torch.inf]], device=device), v, values, offsets)
    assert (for_v.tolist(), for_values.tolist()) == ([[torch.inf, 0, 0]], [[torch.inf], [0]])


def test_gradients_of_any_order(device):
    offsets = offsets_of([2, 0, 4], device)
    assert_gradients_of_any_order(lambda v, a: matmul(v, a, offsets), (6, 3), (7, 4), device=device)


@given(offsets=st.lists(hostile | st.integers(0, 700), min_size=2, max_size=70))
def test_hostile_offsets_give_only_sums_of_inputs(offsets, device):
    v, values = (
        torch.ones(len(offsets) - 1, 500, device=device),
        torch.ones(600, 256, device=device),
    )
    offsets = torch.tensor(offsets, device=device)
    with refused_on_the_cpu(device, are_valid([offsets], 600)):
        sums = matmul(v, values, offsets)
        assert set(sums.unique().tolist()) <= set(range(1201))
        for gradient in backward(torch.ones_like(sums), v, values, offsets):
            assert set(gradient.unique().tolist()) <= {0, 1, 256}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v, a, o: (v[:3], a, o), "B, 2 doesn't divide v.size(0), 3"),
        (lambda v, a, o: (v, a[:, :5], o), "H, 2 doesn't divide a_values.size(1), 5"),
        (lambda v, a, o: (v[:0], a, o), "H, 0 doesn't divide a_values.size(1), 6"),
        (lambda v, a, o: (v[0], a, o), "v must be 2-D, got shape [3]"),
        (lambda v, a, o: (v, a.half(), o), "a_values must be float32, got float16"),
        (lambda v, a, o: (v.bool(), a, o), "v must be float64 or float32 or"),
        (lambda v, a, o: (v, a, o[:0]), "a_offsets must have at least one entry"),
    ],
)
def test_errors(call, message, device):
    v, values = torch.zeros(4, 3, device=device), torch.zeros(3, 6, device=device)
    with raises(f"batched_dense_vec_jagged_2d_mul: {message}"):
        matmul(*call(v, values, offsets_of([1, 2], device)))


def test_a_gradient_of_the_wrong_shape_is_refused(device):
    v, values = torch.zeros(4, 3, device=device), torch.zeros(3, 6, device=device)
    with raises("grad_output must have shape [4, 3], got [3, 6]"):
        backward(values, v, values, offsets_of([1, 2], device))


@pytest.mark.cuda
@pytest.mark.unsanitized
def test_more_than_2_to_the_31_elements():
    length, offsets = 2**24 + 1, offsets_of([2**24 + 1] * 2, "cuda")
    values = torch.zeros(2 * length, 64, dtype=torch.float16, device="cuda")
    values[-1] = 3
    v = torch.tensor(2.0, device="cuda").half().expand(2 * 64, length)
    sums = matmul(v, values, offsets)
    assert sums.flatten().tolist() == [0] * 64 + [6] * 64
    for_v, for_values = backward(sums, v, values, offsets)
    assert (for_v[-1, -2:].tolist(), for_values[-1].tolist()) == ([0, 18], [12] * 64)
