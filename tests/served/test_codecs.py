"""The codecs' bytes, beside their definitions and beside FBGEMM's."""

import pytest
import torch

from harness.embedding.served import hfp8_values, unpacked
from harness.support import LAYOUTS, assert_same_bits, ops, raises

every_bit_rate = pytest.mark.parametrize("bits", [2, 4, 8])
FLOATS = torch.float32, torch.float16, torch.bfloat16
MX4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def rows_of(dim, count=67):
    """Rows of many sizes, a constant one, one of zeros and one that is full of ties."""
    rows = torch.randn(count, dim) * 10.0 ** torch.randint(-6, 4, (count, 1))
    rows[0], rows[1], rows[2] = 0.1, 0, torch.arange(dim) % 31 / 2
    return rows


def nearest_codes(values, table):
    """Of two codes that are as near, it takes the even one."""
    distances = (values.abs().double()[..., None] - table.double()).abs()
    best = distances == distances.amin(-1, keepdim=True)
    return (best * (2 - torch.arange(len(table)) % 2)).argmax(-1)


@every_bit_rate
@pytest.mark.parametrize("dim", [4, 12, 128, 516, 2052])
def test_integers_follow_their_formula(bits, dim, device):
    rows, largest = rows_of(dim), 2**bits - 1
    biases = rows.amin(1, keepdim=True).half()
    scales = ((rows.amax(1, keepdim=True) - biases) / largest).half()
    scales = scales.where(scales != 0, 1)
    codes = ((rows - biases) * (1 / scales.float())).round().clamp(0, largest)

    coded = ops.FloatToFusedNBitRowwiseQuantizedSBHalf(rows.to(device), bits)
    assert torch.equal(unpacked(coded[:, :-4].cpu(), bits), codes.long())
    assert_same_bits(coded[:, -4:], torch.cat([scales, biases], 1).view(torch.uint8))
    values = (codes.double() * scales + biases).float()
    for code, dtype in zip((0, 1, 5), FLOATS, strict=True):
        decode = ops.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf
        assert_same_bits(decode(coded, bits, code), values.to(dtype) + 0)
        assert_same_bits(decode(coded.roll(4, 1), bits, code, False), decode(coded, bits, code))


@pytest.mark.parametrize(("ebits", "bias"), [(4, 7), (5, 15), (4, 15), (2, 1), (6, 100)])
def test_hfp8_rounds_to_the_nearest_code(ebits, bias, device):
    table = hfp8_values(ebits, bias)
    assert_same_bits(
        ops.HFP8QuantizedToFloat(torch.arange(256, device=device).byte(), ebits, bias), table
    )
    ties = (table[:127] + table[1:128]) / 2
    sizes = torch.cat(
        [table[:128], ties, ties.nextafter(table[:127]), ties.nextafter(table[1:128])]
    )
    values, largest = torch.cat([sizes, -sizes, torch.tensor([torch.inf])]), float(table[120])
    codes = nearest_codes(values.clamp(-largest, largest), table[:128]) + 128 * values.signbit()
    assert_same_bits(
        ops.FloatToHFP8Quantized(values.to(device), ebits, bias, largest), codes.byte()
    )


@pytest.mark.parametrize("forward", [True, False])
@pytest.mark.parametrize("dim", [1, 7, 32, 1030])
def test_scaled_fp8_follows_its_formula(forward, dim, device):
    rows = rows_of(dim, 9)
    table, largest = (hfp8_values(4, 15), 0.9375) if forward else (hfp8_values(5, 31), 0.875)
    scales = torch.tensor(largest) / (1e-20 + rows.abs().amax(1, keepdim=True))
    codes = (
        nearest_codes((rows * scales).clamp(-largest, largest), table[:128]) + 128 * rows.signbit()
    )
    codes = torch.nn.functional.pad(codes, (0, -dim % 4))
    trailers = torch.cat([scales, 0 * scales], 1).view(torch.uint8)
    coded = ops.FloatToFP8RowwiseQuantized(rows.to(device), forward)
    assert_same_bits(coded, torch.cat([codes.byte(), trailers], 1))
    assert_same_bits(ops.FP8RowwiseQuantizedToFloat(coded, forward), table[codes] / scales)


@pytest.mark.parametrize(("mode", "threshold"), [(0, 2**0.5), (1, 2), (2, 1.75), (4, 1 + 2**-23)])
@pytest.mark.parametrize("size", [2, 6, 32, 640])
def test_mx4_follows_its_formula(mode, threshold, size, device):
    rows = rows_of(size)
    halves, exponents = rows.abs().amax(1, keepdim=True).clamp(min=2**-126).double().frexp()
    exponents = (exponents - 3 + (2 * halves >= threshold)).clamp(-127, 125)
    scaled = rows.double() / 2.0 ** exponents.double()
    sizes = torch.bucketize(
        scaled.abs(), (MX4_VALUES[1:] + MX4_VALUES[:-1]).double() / 2, right=True
    )

    coded = ops.float_to_mx4(rows.flatten().to(device), size, mode).view(len(rows), -1)
    assert torch.equal(unpacked(coded[:, :-1].cpu(), 4), sizes + 8 * rows.signbit())
    assert torch.equal(coded[:, -1:].cpu().int(), exponents + 127)
    values = (MX4_VALUES[sizes].copysign(rows) * 2.0 ** exponents.double()).float()
    assert_same_bits(ops.mx4_to_float(coded, size), values)


ROUND_TRIPS = {
    **{
        f"{bits} bits": (
            lambda rows, bits=bits: ops.FloatToFusedNBitRowwiseQuantizedSBHalf(rows, bits),
            lambda coded, bits=bits: ops.FusedNBitRowwiseQuantizedSBHalfToFloat(coded, bits),
        )
        for bits in (2, 4, 8)
    },
    "HFP8": (
        lambda rows: ops.FloatToHFP8Quantized(rows, 4, 7, 240),
        lambda coded: ops.HFP8QuantizedToFloat(coded, 4, 7),
    ),
    "scaled FP8": (
        lambda rows: ops.FloatToFP8RowwiseQuantized(rows, True),
        lambda coded: ops.FP8RowwiseQuantizedToFloat(coded, True),
    ),
    "MX4": (lambda rows: ops.float_to_mx4(rows, 4), lambda coded: ops.mx4_to_float(coded, 4)),
}


@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_any_dtype_layout_and_value_gives_the_cpus_bytes(name, device):
    encode, decode = ROUND_TRIPS[name]
    rows = rows_of(36)
    rows[3:9, 5] = torch.tensor([torch.nan, torch.inf, -torch.inf, -1e6, 1e-42, -0.0])
    rows[9], rows[10] = torch.nan, torch.inf
    for dtype in FLOATS:
        narrow = rows.to(dtype)
        narrow[narrow.isnan()] = narrow[narrow.isnan()].abs()
        coded = encode(narrow.float())
        for lay_out in LAYOUTS.values():
            assert_same_bits(encode(lay_out(narrow.to(device))), coded)
            # Each device has NaNs of its own.
            decoded = decode(lay_out(coded.to(device))), decode(coded)
            assert_same_bits(*(each.where(~each.isnan(), torch.nan) for each in decoded))


@pytest.mark.cuda
@pytest.mark.unsanitized
@pytest.mark.parametrize("name", ["4 bits", "HFP8"])
def test_more_than_two_billion_values(name):
    encode, decode = ROUND_TRIPS[name]
    rows = torch.zeros(2**21 + 1, 1024, dtype=torch.float16, device="cuda")
    rows[-1] = torch.randn(1024)
    assert_same_bits(decode(encode(rows))[-1], decode(encode(rows[-1].cpu())))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: ops.FloatToFusedNBitRowwiseQuantizedSBHalf(x, 3),
            "bit_rate must be 2, 4 or 8, got 3",
        ),
        (lambda x: ops.FloatToFusedNBitRowwiseQuantizedSBHalf(x, 2), "multiple of 4, got 6"),
        (lambda x: ops.FloatToHFP8Quantized(x, 8, 7, 1), "ebits must be from 1 to 7, got 8"),
        (lambda x: ops.FP8RowwiseQuantizedToFloat(x.byte(), True), "at least 8 columns"),
        (lambda x: ops.float_to_mx4(x), "multiple of a group's, 32, got 6"),
        (lambda x: ops.float_to_mx4(x, 2, 3), "rounding_mode must be 0 (nearest)"),
    ],
)
def test_refusals(call, message):
    with raises(message):
        call(torch.ones(2, 6))


@pytest.mark.peer("fbgemm")
class TestBesideFbgemm:
    @every_bit_rate
    @pytest.mark.parametrize("dtype", FLOATS[:2])
    def test_integers(self, bits, dtype, device):
        rows = rows_of(136).to(device, dtype)
        both = ops, torch.ops.fbgemm
        coded, theirs = (it.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(rows, bits) for it in both)
        assert_same_bits(coded, theirs)
        decoded = (it.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(coded, bits) for it in both)
        torch.testing.assert_close(*decoded, rtol=0, atol=0)

    @pytest.mark.parametrize("format", [(4, 7, 240), (4, 15, 0.9375), (5, 15, 57344)])
    def test_hfp8(self, format, device):
        both, rows = (ops, torch.ops.fbgemm), rows_of(136).to(device)
        coded, theirs = (it.FloatToHFP8Quantized(rows, *format) for it in both)
        assert_same_bits(coded, theirs)
        assert_same_bits(*(it.HFP8QuantizedToFloat(coded, *format[:2]) for it in both))

    @pytest.mark.cuda
    @pytest.mark.parametrize("forward", [True, False])
    def test_scaled_fp8(self, forward):
        both, rows = (ops, torch.ops.fbgemm), rows_of(136).cuda()
        coded, theirs = (it.FloatToFP8RowwiseQuantized(rows, forward) for it in both)
        # For a row of zeros, FBGEMM's factor depends on the number of rows.
        assert_same_bits(coded[2:], theirs[2:])
        assert_same_bits(*(it.FP8RowwiseQuantizedToFloat(theirs, forward) for it in both))

    @pytest.mark.parametrize("mode", [0, 1, 2, 4])
    def test_mx4(self, mode, device):
        from fbgemm_gpu import quantize_utils

        rows = rows_of(128)
        coded = ops.float_to_mx4(rows.to(device), 32, mode)
        assert_same_bits(coded, quantize_utils.fp32_to_mx4(rows, rounding_mode=mode))
        assert torch.equal(ops.mx4_to_float(coded).cpu(), quantize_utils.mx4_to_fp32(coded.cpu()))
