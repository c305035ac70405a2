import re

import pytest
import torch

import serrate
from harness.support import assert_same_bits, ops
from serrate import _reference

both_modes = pytest.mark.parametrize("use_ue8m0", [False, True])
INF, NAN, LARGEST = float("inf"), float("nan"), torch.finfo(torch.bfloat16).max


def draw(*sizes, device):
    """Rows whose magnitudes run from 1e-6 to 1e6."""
    magnitudes = 10 ** (torch.rand(*sizes[:-1], 1, device=device) * 12 - 6)
    return (torch.randn(sizes, device=device) * magnitudes).bfloat16()


def every_bit_pattern(device):
    """Each bfloat16 among its neighbours, alone in a row, and among random others."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    alone = torch.nn.functional.pad(patterns[:, None], (70, 57))
    shuffled = patterns[torch.randperm(2**16)]
    return torch.cat([patterns.view(-1, 128), alone, shuffled.view(-1, 128)]).to(device)


def assert_matches_reference(pe, nope, use_ue8m0):
    out, scale = serrate.fp8.fused_cat_fp8(pe, nope, use_ue8m0)
    assert out.dtype == torch.float8_e4m3fn
    assert out.is_contiguous()
    expected_scale = _reference.fused_cat_fp8(pe.cpu(), nope.cpu(), use_ue8m0)[1]
    assert_same_bits(scale, expected_scale)

    rows = torch.cat([pe.flatten(0, -2), nope.flatten(0, -2)], 1).float().cpu()
    factors = [expected_scale.reciprocal()]
    if pe.is_cuda and not use_ue8m0:  # The GPU's reciprocal may be one ulp off.
        factors += [factors[0].nextafter(factors[0] * end) for end in (0, 2)]
    codes, is_explained = out.view(torch.uint8).cpu(), torch.zeros(len(rows), dtype=torch.bool)
    for scaled in (rows * factor for factor in factors):
        expected = scaled.to(out.dtype).view(torch.uint8).masked_fill(scaled.isnan(), 0x7F)
        is_explained |= (codes == expected).all(1)
    assert is_explained.all()


@pytest.mark.parametrize(
    ("row", "scale", "codes", "ue8m0_scale", "ue8m0_codes"),
    [
        ([1, -0.5, 0.30078125, 2**-20], 0x3B124925, "7EF67000", 2**-8, "78F06A00"),
        ([448, 17, 19, -(2**-10)], 0x3F800000, "7E585A80", 1, "7E585A80"),
        ([450, 1], 0x3F80924A, "7E38", 2, "7630"),
        ([3, 1, -2], 0x3BDB6DB8, "7E71F9", 2**-7, "7C70F8"),
        ([LARGEST, 1], 0x7B11B6DC, "7E00", 2.0**120, "7800"),
        ([0.0, -0.0], 0x2720D7C5, "0080", 2**-48, "0080"),
        ([NAN, 448, -NAN, 1], 0x3F800000, "7F7E7F38", 1, "7F7E7F38"),
        ([NAN] * 128, 0x2720D7C5, "7F" * 128, 2**-48, "7F" * 128),
        ([INF, -INF, 1, -1], 0x7F800000, "7F7F0080", INF, "7F7F0080"),
    ],
)
def test_worked_examples(row, scale, codes, ue8m0_scale, ue8m0_codes, device):
    halves = torch.tensor([row + [0] * (128 - len(row))], device=device).bfloat16().chunk(2, 1)
    results = [ops.fused_cat_fp8(*halves), ops.fused_cat_fp8(*halves, use_ue8m0=True)]
    assert results[0][1].view(torch.int32).item() == scale
    assert results[1][1].item() == ue8m0_scale
    for (out, _), expected in zip(results, (codes, ue8m0_codes), strict=True):
        assert bytes(out.view(torch.uint8)[0].tolist()) == bytes.fromhex(expected).ljust(128, b"\0")


@both_modes
@pytest.mark.parametrize("num_rows", [0, 1, 3, 33, 4099])
@pytest.mark.parametrize("pe_width", [0, 1, 6, 36, 64, 120, 128])
def test_any_split(num_rows, pe_width, use_ue8m0, device):
    pe, nope = draw(num_rows, 128, device=device).split([pe_width, 128 - pe_width], 1)
    assert_matches_reference(pe, nope, use_ue8m0)
    assert_matches_reference(pe.contiguous(), nope.contiguous(), use_ue8m0)


@both_modes
def test_every_bit_pattern(use_ue8m0, device):
    assert_matches_reference(*every_bit_pattern(device).chunk(2, 1), use_ue8m0)


# Each makes 24 rows of 64 columns from a [4, 12, 130] tensor.
VIEWS = {
    "slice of heads": lambda x: x[:, :6, :64],
    "transposed": lambda x: x[:, :6, :64].transpose(0, 1),
    "three leading dims": lambda x: x.view(2, 2, 12, 130)[:, :, :6, :64].transpose(0, 1),
    "dim of size one": lambda x: x.view(48, 130)[:24, :64].unsqueeze(1),
    "unaligned": lambda x: x[:2, :, 1:65],
    "expanded": lambda x: x[:, :1, :64].expand(4, 6, 64),
    "overlapping": lambda x: x.as_strided((24, 64), (3, 1)),
    "aligned slice of heads": lambda x: x[..., :128].contiguous()[:, :6, 64:],
}


@pytest.mark.parametrize("view", VIEWS)
def test_true_strides_are_followed(view, device):
    strided, plain = VIEWS[view](draw(4, 12, 130, device=device)), draw(24, 64, device=device)
    copy = strided.reshape(24, 64).contiguous()
    assert_same_bits(ops.fused_cat_fp8(strided, plain), ops.fused_cat_fp8(copy, plain))
    assert_same_bits(ops.fused_cat_fp8(plain, strided), ops.fused_cat_fp8(plain, copy))


def test_a_gradient_is_refused(device):
    halves = draw(2, 128, device=device).requires_grad_().chunk(2, 1)
    with pytest.raises(RuntimeError, match="fused_cat_fp8: serrate has no derivative"):
        ops.fused_cat_fp8(*halves)[1].sum().backward()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p, n: (p.float(), n.half()), "pe must be BF16, got Float"),
        (lambda p, n: (p[0], n.half()), "nope must be BF16, got Half"),
        (lambda p, n: (p[0], n), "pe must be >= 2D, got 1D"),
        (lambda p, n: (p, n[0, 0]), "nope must be >= 2D, got 0D"),
        (
            lambda p, n: (p[:, ::2], n),
            "pe must have contiguous innermost dim (stride(-1)==1), got 2",
        ),
        (lambda p, n: (p[:, :8], n[:1]), "head_dim (pe_dim + nope_dim) must be 128, got 72"),
        (lambda p, n: (p, n[:1]), "pe and nope must have same number of rows. pe: 3, nope: 1"),
    ],
)
def test_errors(spoil, message, device):
    with pytest.raises(RuntimeError, match=re.escape(f"fused_cat_fp8: {message}")):
        ops.fused_cat_fp8(*spoil(*draw(3, 128, device=device).chunk(2, 1)))


@pytest.mark.cuda
@pytest.mark.peer("trtllm")
@both_modes
@pytest.mark.parametrize("pe_width", [64, 36])
def test_bytes_equal_tensorrt_llms(pe_width, use_ue8m0):
    rows = torch.cat([draw(100_003, 128, device="cuda"), every_bit_pattern("cuda")])
    pe, nope = rows.split([pe_width, 128 - pe_width], 1)
    for args in ((pe, nope, use_ue8m0), (pe.contiguous(), nope, use_ue8m0)):
        assert_same_bits(ops.fused_cat_fp8(*args), torch.ops.trtllm.fused_cat_fp8(*args))


@pytest.mark.cuda
@pytest.mark.unsanitized
def test_more_than_2_to_the_31_elements():
    rows = torch.empty(2**24 + 5, 128, dtype=torch.bfloat16, device="cuda").normal_()
    out, scale = ops.fused_cat_fp8(*rows.chunk(2, 1))
    assert_same_bits((out[-99:], scale[-99:]), ops.fused_cat_fp8(*rows[-99:].chunk(2, 1)))
