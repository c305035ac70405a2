"""Inputs and comparisons that the tests of the jagged ops share."""

import contextlib
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import strategies as st

from harness.samples import first_tensor
from harness.support import LAYOUTS, assert_same_bits
from serrate import _reference

FBGEMM_DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64]
NUMBERS = [*FBGEMM_DTYPES, torch.float64]
DTYPES = [*NUMBERS, torch.uint8, torch.bool, torch.float8_e4m3fn, torch.complex128]
layouts = st.sampled_from(list(LAYOUTS)).map(LAYOUTS.get)
hostile = st.sampled_from([-(2**63), -(2**31), -1, 2**31 - 1, 2**40, 2**63 - 1]) | st.integers(0, 9)

many_tiles = pytest.mark.parametrize(
    ("lengths", "max_length", "dim"),
    [
        pytest.param([0, 70_001, 1, 0], 70_000, 8, id="one long segment"),
        pytest.param([0, 1, 2, 0, 0, 3] * 20_000, 2, 1, id="many short segments"),
        pytest.param([0, 1, 30, 2, 90] * 9000, 40, 1, id="many narrow rows"),
        pytest.param([5] + [0] * 40_000 + [5], 5, 4, id="a long gap"),
        pytest.param([2, 0, 1], 2, 70_001, id="rows longer than a tile"),
        pytest.param(list(range(300)), 250, 50, id="odd width"),
    ],
)


def draw_values(sizes, dtype, device):
    return (torch.randn(sizes, device=device).abs() * 30).to(dtype)


def offsets_of(lengths, device, first=0):
    return (
        _reference.complete_cumsum(torch.as_tensor(lengths, dtype=torch.int64)).to(device) + first
    )


@st.composite
def structures(draw, device, is_plain=False, max_levels=5):
    """Nested segments, some longer than their max length. FBGEMM takes only plain ones."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    smallest = int(is_plain)
    num_levels, index_dtype = (
        draw(st.integers(1, max_levels)),
        draw(st.sampled_from(FBGEMM_DTYPES[3:])),
    )
    batch_size = count = draw(st.integers(smallest, 9))
    offsets, max_lengths = [], []
    for _ in range(num_levels):
        max_lengths.append(draw(st.integers(smallest, 40 if num_levels == 1 else 3)))
        lengths = torch.randint(smallest, 2 * max_lengths[-1] + 2, (count,))
        unused_before, unused_after = (0 if is_plain else draw(st.integers(0, 2)) for _ in "ab")
        level = offsets_of(lengths, device, unused_before).to(index_dtype)
        offsets.append(level if is_plain else draw(layouts)(level))
        count = int(level[-1]) + unused_after
    dim = draw(st.sampled_from([1, 2, 3, 8, 50, 64, 264, 0][: 8 - smallest]))
    sizes = (batch_size, *max_lengths, dim)
    return SimpleNamespace(
        offsets=offsets, max_lengths=max_lengths, rows=count, dim=dim, sizes=sizes
    )


def draw_integers(sizes, dtype, device):
    """So small that their sums and products are exact in any order, until the last rounding."""
    return torch.randint(-3, 4, sizes, device=device).to(dtype)


def result_and_gradients(function, *args):
    """The gradients are for every floating argument, of a fixed sum that is exact."""
    args = [arg.detach().requires_grad_() if _is_floating(arg) else arg for arg in args]
    result = first_tensor(function(*args))
    if not result.requires_grad:
        return [result]
    grad = (torch.arange(result.numel(), device=result.device) * 5 % 7 - 3).view(result.shape)
    gradients = torch.autograd.grad(result, list(filter(_is_floating, args)), grad.to(result.dtype))
    # Adding zero turns the -0.0 that an accumulation may leave into 0.0.
    return [result, *(gradient + 0 for gradient in gradients)]


def assert_same_results(ours, theirs, *args):
    assert_same_bits(result_and_gradients(ours, *args), result_and_gradients(theirs, *args))


def assert_gradients_of_any_order(function, *sizes, device):
    inputs = [
        torch.randn(size, dtype=torch.float64, device=device).requires_grad_() for size in sizes
    ]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda *inputs: first_tensor(function(*inputs)), inputs, fast_mode=True)


def _is_floating(arg):
    return isinstance(arg, torch.Tensor) and arg.is_floating_point()


def are_valid(offsets, num_rows=2**63):
    """Whether each level rises from 0 or more, and stays within what it divides."""
    ends = [*(len(level) - 1 for level in offsets[1:]), num_rows]
    bounded = [[0, *level.tolist(), end] for level, end in zip(offsets, ends, strict=True)]
    return all(level == sorted(level) for level in bounded)


def refused_on_the_cpu(device, is_valid):
    """A GPU cannot raise, so there the block runs to its end."""
    if is_valid or device != "cpu":
        return contextlib.nullcontext()
    return pytest.raises(RuntimeError, match=r"must (be at least|end within|add up to) .*, got")


def segments_of(values, offsets, max_length=None):
    return [values[start:end][:max_length] for start, end in pairwise(offsets.tolist())]


def among_zeros(segments, offsets, like):
    """Puts each segment at its offset, in a tensor of zeros with the shape of `like`."""
    result = torch.zeros_like(like, memory_format=torch.contiguous_format)
    for start, rows in zip(offsets.tolist(), segments, strict=False):
        result[start : start + len(rows)] = rows
    return result
