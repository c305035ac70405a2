"""Sums, means, maxima and the softmax of segments, beside PyTorch in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.support import assert_same_bits, ops, raises
from tests.jagged.support import (
    NUMBERS,
    among_zeros,
    assert_gradients_of_any_order,
    draw_integers,
    layouts,
    many_tiles,
    offsets_of,
    segments_of,
    structures,
)

FLOATS = [dtype for dtype in NUMBERS if dtype.is_floating_point]
REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}


def reduced(values, offsets, mode):
    zeros = values.new_zeros(1, *values.shape[1:], dtype=torch.float64)
    segments = [rows if len(rows) else zeros for rows in segments_of(values.double(), offsets)]
    return torch.cat([zeros[:0], *(REDUCTIONS[mode](rows, 0, True) for rows in segments)])


def softmax(values, offsets, max_length):
    segments = [rows.softmax(0) for rows in segments_of(values, offsets, max_length)]
    return among_zeros(segments, offsets, values)


def assert_rounded(actual, exact, roundings=1, scale=0):
    """The sums of float32 and the exponential add a few roundings of their own."""
    info = torch.finfo(actual.dtype)
    tolerance = roundings * info.eps + 16 * min(info.eps, 2**-23)
    torch.testing.assert_close(
        actual.double(), exact, rtol=tolerance, atol=scale * tolerance + info.tiny, equal_nan=True
    )


@given(st.data(), st.sampled_from(NUMBERS), st.sampled_from([*REDUCTIONS]), st.integers(1, 2))
def test_a_reduction_is_pytorchs(device, data, dtype, mode, rank):
    shape = data.draw(structures(device, max_levels=1))
    values = data.draw(layouts)(draw_integers((shape.rows, shape.dim)[:rank], dtype, device))
    if mode == "mean" and dtype not in FLOATS:
        with raises("values must be float64 or"):
            ops.jagged_reduce(values, *shape.offsets, mode)
        return
    actual, exact = (
        ops.jagged_reduce(values, *shape.offsets, mode),
        reduced(values, *shape.offsets, mode),
    )
    if mode == "mean":
        assert_rounded(actual, exact)
    else:
        assert_same_bits(actual, (exact + 0).to(dtype))


@given(st.data(), st.sampled_from(FLOATS), st.integers(1, 2))
def test_the_softmax_and_its_gradient_are_pytorchs(device, data, dtype, rank):
    shape = data.draw(structures(device, max_levels=1))
    segments, sizes = (*shape.offsets, *shape.max_lengths), (shape.rows, shape.dim)[:rank]
    values, grad = (data.draw(layouts)(torch.randn(sizes, device=device).to(dtype)) for _ in "ab")
    output = ops.jagged_softmax_forward(values, *segments)
    assert_rounded(output, softmax(values.double(), *segments))

    pairs = zip(*(segments_of(each.double(), *segments) for each in (grad, output)), strict=True)
    exact = among_zeros(
        [(g - (g * y).sum(0)) * y for g, y in pairs], *shape.offsets, values.double()
    )
    assert_rounded(ops.jagged_softmax_backward(grad, output, *segments), exact, scale=1)


@many_tiles
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_tiles(lengths, max_length, dim, dtype, device):
    offsets = offsets_of(lengths, device)
    values, lengths = draw_integers((int(offsets[-1]), dim), dtype, device), offsets.diff()
    owners = torch.repeat_interleave(lengths)

    def of_segments(rows, mode):
        return torch.segment_reduce(rows.double(), mode, lengths=lengths).where(
            lengths[:, None] > 0, 0
        )

    for mode in REDUCTIONS:
        assert_rounded(ops.jagged_reduce(values, offsets, mode), of_segments(values, mode))
    is_kept = (torch.arange(len(values), device=device) - offsets[owners] < max_length)[:, None]
    powers = values.double().exp() * is_kept
    output = ops.jagged_softmax_forward(values, offsets, max_length)
    assert_rounded(output, powers / of_segments(powers, "sum")[owners])
    dots = of_segments(values.double() * output, "sum")[owners]
    gradient = ops.jagged_softmax_backward(values, output, offsets, max_length)
    assert_rounded(gradient, (values - dots) * output, scale=1)


@pytest.mark.parametrize("length", [3, 5000])
def test_extreme_values_are_treated_as_pytorch_does(length, device):
    inf, lowest = torch.inf, torch.finfo(torch.float32).min
    columns = [
        (-inf, 1),
        (1, -inf),
        (-inf, -inf),
        (inf, 1),
        (1, torch.nan),
        (-1e9, -1e9),
        (lowest, lowest),
        (3e38, -3e38),
    ]
    values = torch.tensor(columns, device=device).T.repeat_interleave(length, 0)
    offsets = offsets_of([2 * length], device)
    assert_rounded(
        ops.jagged_softmax_forward(values, offsets, 2 * length), values.double().softmax(0)
    )
    assert_rounded(ops.jagged_reduce(values, offsets, "max"), values.double().amax(0, True))


def test_gradients_with_dropped_rows(device):
    offsets = offsets_of([3, 0, 1], device, 1)
    for mode in REDUCTIONS:
        for sizes in ((6, 2), (6,)):
            reduce = lambda rows, mode=mode: ops.jagged_reduce(rows, offsets, mode)  # noqa: E731
            assert_gradients_of_any_order(reduce, sizes, device=device)
    assert_gradients_of_any_order(
        lambda rows: ops.jagged_softmax(rows, offsets, 2), (6, 2), device=device
    )


def test_equal_maxima_share_their_gradient(device):
    values = torch.tensor([0.0, 2, 1, 2, 0], device=device, requires_grad=True)
    ops.jagged_reduce(values, offsets_of([3], device, 1), "max").backward()
    assert values.grad.tolist() == [0, 0.5, 0, 0.5, 0]


@pytest.mark.peer("fbgemm")
def test_the_softmax_is_fbgemms(device):
    offsets = offsets_of(torch.randint(20, (30,)), device)
    values = torch.randn(int(offsets[-1]), 5, device=device, requires_grad=True)
    results = [each.jagged_softmax(values, offsets, 20)[0] for each in (ops, torch.ops.fbgemm)]
    torch.testing.assert_close(*([it, *torch.autograd.grad(it, values, values)] for it in results))
