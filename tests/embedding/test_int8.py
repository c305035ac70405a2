"""Row-wise INT8, against FBGEMM's formulas in plain PyTorch."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.embedding.lookups import (
    INT8,
    SPARSE_TYPES,
    arguments,
    assert_matches_float64,
    both_modes,
    hostile,
    int8_values,
    join_int8,
    lookup,
    random_rows,
    unpooled,
)
from harness.support import LAYOUTS, assert_same_bits, ops, raises

quantize = ops.FloatOrHalfToFused8BitRowwiseQuantized
dequantize = ops.Fused8BitRowwiseQuantizedToFloatOrHalf
dequantize_features = ops.Fused8BitRowwiseQuantizedToFloatMixedDim
WIDTHS = [1, 2, 3, 4, 12, 50, 128, 132, 260, 1024, 4100]


def coded(rows, is_lookup=False):
    rows = rows.float().cpu()
    low, high = rows.aminmax(dim=-1, keepdim=True)
    steps = torch.full_like(low, 255)  # With a scalar, PyTorch would multiply by a reciprocal.
    scale = (high - low) / steps
    inverse = steps / (scale * steps + 1e-8 if is_lookup else high - low + 1e-20)
    return join_int8(((rows - low) * inverse).round().clamp(0, 255), scale, low)


def test_by_eye(device):
    values = torch.tensor([[-1, 0, 509, 4], [7, 7, 7, 7.0]], device=device)
    codes = torch.tensor([[0, 0, 255, 2], [0, 0, 0, 0]])  # The ties 0.5 and 2.5 go to even.
    rows = ops.FloatToFused8BitRowwiseQuantized(values)
    assert_same_bits(
        rows, join_int8(codes, torch.tensor([[2.0], [0]]), torch.tensor([[-1.0], [7]]))
    )
    assert ops.Fused8BitRowwiseQuantizedToFloat(rows).tolist() == [[-1, -1, 509, 3], [7, 7, 7, 7]]


@pytest.mark.parametrize("dtype", SPARSE_TYPES)
@pytest.mark.parametrize("width", WIDTHS)
def test_there_and_back(width, dtype, device):
    scales = torch.logspace(-9 if dtype != torch.float16 else -3, 3, 37)[:, None]
    values = (torch.randn(2, 37, width) * scales).to(device, dtype)
    rows = quantize(values)
    assert_same_bits(rows, coded(values))
    expected = int8_values(rows.cpu()).float().to(dtype)
    assert_same_bits(dequantize(rows, SPARSE_TYPES[dtype]), expected)
    name = {torch.float32: "Float", torch.float16: "Half", torch.bfloat16: "Bfloat16"}[dtype]
    assert_same_bits(getattr(ops, f"Fused8BitRowwiseQuantizedTo{name}")(rows), expected)


@pytest.mark.parametrize("width", [5, 16])
def test_scale_and_bias_in_front(width, device):
    codes = torch.randint(256, (9, width), dtype=torch.uint8)
    ranges = torch.randn(9, 2).half()
    expected = (codes * ranges[:, :1].double() + ranges[:, 1:]).float()
    for stored in (ranges, ranges.float()):
        rows = torch.cat([stored.view(torch.uint8), codes], 1).to(device)
        assert_same_bits(dequantize(rows, 0, False, stored.dtype == torch.float32), expected)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout(layout, device):
    values = torch.randn(9, 16, device=device)
    rows = quantize(values)
    assert_same_bits(quantize(layout(values)), rows)
    assert_same_bits(dequantize(layout(rows)), dequantize(rows))


def test_empty_and_unusual_rows(device):
    assert quantize(torch.zeros(0, 4, device=device)).shape == (0, 12)
    assert quantize(torch.zeros(2, 0, device=device)).tolist() == [[0] * 8] * 2
    assert dequantize(torch.zeros(2, 8, dtype=torch.uint8, device=device)).shape == (2, 0)
    assert quantize(torch.tensor([-0.0, 0.0], device=device)).tolist() == [0] * 10
    rows = torch.tensor([[1, torch.nan, 256], [1, torch.inf, 2], [torch.nan] * 3], device=device)
    values = dequantize(quantize(rows))
    assert values[0].tolist() == [1, 1, 256]
    assert values[1:].isnan().all()


@both_modes
@given(dims=st.lists(st.sampled_from(WIDTHS), min_size=1, max_size=4), is_weighted=st.booleans())
def test_int8_tables(dims, is_weighted, mode, device):
    lengths = torch.randint(12, (len(dims), 9))
    assert_matches_float64(*arguments(dims, lengths, device, torch.uint8, mode, is_weighted))


@both_modes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8])
@pytest.mark.parametrize("dims", [[4, 128, 132, 1024], WIDTHS], ids=["aligned", "any"])
def test_each_feature_of_an_int8_output_is_coded_on_its_own(dims, dtype, mode, device):
    lengths = torch.randint(4, (len(dims), 21)).index_fill(1, torch.tensor(0), 0)
    keywords, _ = arguments(dims, lengths, device, dtype, mode)
    features = [coded(each, is_lookup=True) for each in lookup(**keywords).split(dims, 1)]
    output = lookup(**keywords | {"output_dtype": INT8})
    assert_same_bits(output, torch.cat(features, 1))
    assert not output[0].any()

    byte_offsets = torch.tensor([0, *accumulate(dim + 8 for dim in dims)], device=device)
    values = torch.cat([int8_values(each) for each in features], 1).float()
    assert_same_bits(dequantize_features(output, byte_offsets, 0), values)


def test_the_minimum_may_be_in_any_column(device):
    """In 2022, FBGEMM saw only the last 128."""
    keywords, _ = arguments([512], torch.ones(1, 512, dtype=torch.int64), device)
    keywords["dev_weights"] = 1 - 256 * torch.eye(512, device=device).flatten()
    keywords |= {"indices": torch.arange(512, device=device), "output_dtype": INT8}
    expected = join_int8(
        255 - 255 * torch.eye(512), torch.full((512, 1), 256 / 255), torch.full((512, 1), -255.0)
    )
    assert_same_bits(lookup(**keywords), expected)
    assert_same_bits(unpooled(**keywords), expected)


@given(offsets=st.lists(hostile | st.integers(0, 40), min_size=3, max_size=3))
def test_wrong_feature_offsets_are_never_silent(offsets, device):
    if offsets[0] == 0 and offsets[2] == 40 and 8 <= offsets[1] <= 32:
        offsets[2] = 39
    rows = torch.cat([random_rows(3, 12, torch.uint8)[0] for _ in range(2)], 1).to(device)
    offsets = torch.tensor(offsets, device=device)
    if device == "cpu":
        with raises("D_offsets must rise from 0 to the input's width, by at least 8 at a time"):
            dequantize_features(rows, offsets, 0)
        return
    torch.use_deterministic_algorithms(False)  # It would supply the NaN itself.
    assert dequantize_features(rows, offsets, 0).isnan().all()
    keywords, _ = arguments([4, 4], torch.ones(2, 3, dtype=torch.int64), device)
    output = lookup(**keywords | {"D_offsets": offsets, "output_dtype": INT8})
    assert output.shape == (3, 24)


@pytest.mark.parametrize("num_rows", [0, 3])
def test_no_features_dequantize_to_no_columns(num_rows, device):
    rows = torch.empty(num_rows, 0, dtype=torch.uint8, device=device)
    assert dequantize_features(rows, torch.tensor([0], device=device), 0).shape == (num_rows, 0)


def padded_table(num_rows, dim, device):
    """As FBGEMM's CUDA op makes it, and its values."""
    rows = quantize(torch.randn(num_rows, dim, device=device))
    padding = rows.new_zeros(num_rows, -dim % 4)
    return torch.cat([rows[:, :dim], padding, rows[:, dim:]], 1), dequantize(rows)


def test_rows_that_fbgemm_has_padded_are_read_only_at_their_padded_width(device):
    table, values = padded_table(50, 5, device)
    assert_same_bits(dequantize(table)[:, :5], values)
    keywords, _ = arguments([8], torch.tensor([[1, 1]]), device, torch.uint8)
    keywords["dev_weights"] = table.flatten()
    narrow = {"D_offsets": torch.tensor([0, 5], device=device), "total_D": 5, "max_D": 5}
    for op in (lookup, unpooled):
        assert_same_bits(op(**keywords)[:, :5], values[keywords["indices"]])
        with raises("must have rows of 13 bytes, got rows of 16, as FBGEMM's CUDA op pads them"):
            op(**keywords | narrow)


def test_the_cpu_finds_padded_rows_among_other_tables_whatever_their_number():
    keywords, _ = arguments([4, 5], torch.ones(2, 1, dtype=torch.int64), "cpu", torch.uint8)
    first = keywords["dev_weights"][: keywords["weights_offsets"][1]]
    tables = torch.cat([first, padded_table(13 * 4, 5, "cpu")[0].flatten()])
    with raises("Look it up with a width of 8, and keep the first 5 columns"):
        lookup(**keywords | {"dev_weights": tables})


def test_errors(device):
    rows = torch.zeros(2, 7, dtype=torch.uint8, device=device)
    with raises("t must be float32 or float16 or bfloat16, got uint8"):
        quantize(rows)
    with raises("t must have a dim, got a scalar"):
        quantize(rows.float()[0, 0])
    with raises("input must be uint8, got float32"):
        dequantize(rows.float())
    with raises("input must have at least 8 columns, for scale and bias, got 7"):
        dequantize(rows)
    with raises("output_dtype must be 0 (FP32), 1 (FP16) or 5 (BF16), got 2"):
        dequantize(rows, INT8)
    with raises("quant_padding_float_type=False needs scale_bias_last=False"):
        dequantize(rows, 0, True, False)
    with raises("D_offsets must have at least two entries, got 1"):
        dequantize_features(rows, rows[0, :1].int(), 0)


@pytest.mark.peer("fbgemm")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("width", [4, 36, 128, 1024])
def test_equals_fbgemm(width, dtype, device):
    fbgemm = torch.ops.fbgemm
    # Its CPU kernel adds 1e-8 to the range, which ranges of this size absorb.
    values = (torch.randn(99, width, device=device) * 100).to(dtype)
    rows = quantize(values)
    assert_same_bits(rows, fbgemm.FloatOrHalfToFused8BitRowwiseQuantized(values))
    # On the CPU it may round the product before it adds.
    error = 0 if device == "cuda" else 1e-4
    expected = fbgemm.Fused8BitRowwiseQuantizedToFloat(rows)
    torch.testing.assert_close(dequantize(rows), expected, rtol=0, atol=error)
    if device == "cuda" and width % 8 == 0:  # Other widths cost FBGEMM the CUDA context.
        rows, offsets = rows.view(33, -1), torch.arange(4, device=device).int() * (width + 8)
        expected = fbgemm.Fused8BitRowwiseQuantizedToFloatMixedDim(rows, offsets, 1)
        assert_same_bits(dequantize_features(rows, offsets, 1), expected)
