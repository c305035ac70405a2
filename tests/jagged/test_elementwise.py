from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.samples import first_tensor
from harness.support import assert_same_bits, ops, raises
from serrate import _reference
from tests.jagged.support import (
    FBGEMM_DTYPES,
    NUMBERS,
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
    structures,
)

numbers = st.sampled_from(NUMBERS)


def pad(x, offsets, like, padding=0):
    return _reference.jagged_to_padded_dense(x, offsets, like.shape[1:-1], padding)


def take(y, offsets, like):
    return _reference.dense_to_jagged(y, offsets, len(like))


def mixed(left, right, multiply):
    dtype = torch.promote_types(left.dtype, right.dtype)
    result = (torch.mul if multiply else torch.add)(left.to(dtype), right.to(dtype))
    if result.dtype == torch.float64 and left.dtype.itemsize == 2:
        # Torch 2.11 would round twice, through float32.
        info, exact = torch.finfo(left.dtype), result.detach()
        step = torch.exp2(exact.abs().clamp(min=info.tiny).frexp().exponent - 1.0) * info.eps
        result = result - (exact - (exact / step).round() * step)
    return result.to(left.dtype)


# FBGEMM's ops. Each takes jagged values, their offsets, and dense tensors.
PLAIN = {
    "jagged_dense_elementwise_add": lambda x, o, y: pad(x, o, y) + y,
    "jagged_dense_elementwise_add_jagged_output": lambda x, o, y: x + take(y, o, x),
    "jagged_dense_elementwise_mul": lambda x, o, y: x * take(y, o, x),
    "jagged_dense_dense_elementwise_add_jagged_output": (
        lambda x, o, y_0, y_1: x + take(y_0, o, x) + take(y_1, o, x)
    ),
}
every_op = pytest.mark.parametrize("name", PLAIN)


def dense_count(name):
    return 2 if "dense_dense" in name else 1


def test_by_eye(device):
    x, offsets = torch.tensor([[1], [2], [3], [4]], device=device), [offsets_of([1, 3], device)]
    y = torch.tensor([[[10], [20]], [[30], [40]]], device=device)
    results = [getattr(ops, name)(x, offsets, *[y] * dense_count(name)) for name in PLAIN]
    flat = [first_tensor(result).flatten().tolist() for result in results]
    assert flat == [[11, 20, 32, 43], [11, 32, 43, 4], [10, 60, 120, 0], [21, 62, 83, 4]]
    assert all(result[1][0] is offsets[0] for result in results[1:])


@every_op
@given(data=st.data(), dtype=numbers)
def test_results_and_gradients_equal_plain_pytorchs(name, data, dtype, device):
    jagged = data.draw(structures(device))
    x, *ys = (
        data.draw(layouts)(draw_values(sizes, dtype, device))
        for sizes in [(jagged.rows, jagged.dim)] + [jagged.sizes] * dense_count(name)
    )
    assert_same_results(getattr(ops, name), PLAIN[name], x, jagged.offsets, *ys)


@every_op
@pytest.mark.peer("fbgemm")
@given(data=st.data(), dtype=st.sampled_from(FBGEMM_DTYPES[:3]))
def test_results_and_gradients_equal_fbgemms(name, data, dtype, device):
    if (name, dtype, device) == ("jagged_dense_elementwise_mul", torch.bfloat16, "cpu"):
        dtype = torch.float16  # FBGEMM has no gradient there.
    jagged = data.draw(structures(device, is_plain=True))
    x = draw_values((jagged.rows, jagged.dim), dtype, device)
    ys = [draw_values(jagged.sizes, dtype, device) for _ in range(dense_count(name))]
    assert_same_results(getattr(ops, name), getattr(torch.ops.fbgemm, name), x, jagged.offsets, *ys)


@given(data=st.data(), dtype=numbers)
def test_the_lower_level_forms(data, dtype, device):
    jagged = data.draw(structures(device))
    offsets, y = jagged.offsets, draw_values(jagged.sizes, dtype, device)
    x, grad = (
        data.draw(layouts)(draw_values((jagged.rows, jagged.dim), dtype, device)) for _ in "ab"
    )
    assert_same_bits(
        [
            ops.jagged_dense_dense_elementwise_add_jagged_output_forward(x, offsets, y, y),
            ops.jagged_dense_elementwise_mul_forward(x, offsets, y),
            ops.jagged_dense_elementwise_mul_backward(grad, offsets, y, x),
        ],
        [
            x + take(y, offsets, x) + take(y, offsets, x),
            x * take(y, offsets, x),
            (grad * take(y, offsets, x), pad(grad * x, offsets, y)),
        ],
    )


@given(data=st.data(), dtypes=st.tuples(numbers, numbers), multiply=st.booleans())
def test_the_ops_that_mix_dtypes(data, dtypes, multiply, device):
    jagged = data.draw(structures(device))
    offsets, rows = jagged.offsets, (jagged.rows, jagged.dim)
    x, other, y = (
        data.draw(layouts)(draw_values(sizes, dtype, device))
        for sizes, dtype in ((rows, dtypes[0]), (rows, dtypes[1]), (jagged.sizes, dtypes[1]))
    )
    assert_same_results(
        lambda x, y: ops.jagged_to_dense_elementwise(
            x, y, offsets, jagged.max_lengths, 3.1, multiply
        ),
        lambda x, y: mixed(pad(x, offsets, y, 3.1), y, multiply),
        x,
        y,
    )
    assert_same_results(
        lambda x, y: ops.dense_to_jagged_elementwise(y, x, offsets, multiply),
        lambda x, y: mixed(take(y, offsets, x), x, multiply),
        x,
        y,
    )
    assert_same_results(ops.jagged_jagged_elementwise, mixed, x, other, multiply)
    name = "jagged_dense_elementwise_add"
    assert_same_results(getattr(ops, name), PLAIN[name], x, offsets, y)


@pytest.mark.parametrize(("first", "second"), list(product(NUMBERS, NUMBERS)), ids=str)
def test_every_pair_of_dtypes(first, second, device):
    # Above 256, an integer has to be rounded to become a bfloat16.
    x, y = ((torch.rand(70, 70, device=device) * 999).to(dtype) for dtype in (first, second))
    for right, multiply in ((y, False), ((y / 20).to(second), True)):
        assert_same_bits(
            ops.jagged_jagged_elementwise(x, right, multiply), mixed(x, right, multiply)
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_float64_result_is_rounded_once(dtype, device):
    eps = torch.finfo(dtype).eps
    # Beside a tie, closer than float32 can tell. Then what float32 cannot hold at all.
    factors = [1 + eps / 2 + 2**-40, -1 - 3 * eps / 2 + 2**-40, 1e300, -1e-300, torch.inf]
    y = torch.tensor(factors, dtype=torch.float64, device=device)
    products = ops.jagged_jagged_elementwise(torch.ones_like(y, dtype=dtype), y, True)
    expected = [1 + eps, -1 - eps, torch.inf, -0.0, torch.inf]
    assert_same_bits(products, torch.tensor(expected, dtype=dtype))


@pytest.mark.parametrize(
    ("lengths", "width", "y_sizes"),
    [
        ([2, 0, 4], 8, (1, 3, 8)),
        ([2, 0, 4], 8, (3, 3, 1)),
        ([2, 0, 4], 8, (1, 3, 1)),
        ([2, 0, 4], 1, (3, 3, 8)),
        ([2], 8, (4, 3, 8)),
        ([2], 1, (0, 3, 8)),
        ([], 8, (1, 3, 8)),
    ],
    ids=str,
)
def test_a_dense_output_broadcasts(lengths, width, y_sizes, device):
    name, offsets = "jagged_dense_elementwise_add", [offsets_of(lengths, device)]
    x, y = torch.randn(sum(lengths), width, device=device), torch.randn(y_sizes, device=device)
    assert_same_results(getattr(ops, name), PLAIN[name], x, offsets, y)


@every_op
def test_1d_values_are_rows_of_one_element(name, device):
    x, offsets = torch.randn(6, device=device), [offsets_of([2, 0, 4], device)]
    ys = [torch.randn(3, 3, 1, device=device) for _ in range(dense_count(name))]
    vectors, columns = (
        result_and_gradients(getattr(ops, name), values, offsets, *ys) for values in (x, x[:, None])
    )
    assert_same_bits([each.flatten() for each in vectors], [each.flatten() for each in columns])


@every_op
@many_tiles
def test_shapes_that_span_many_tiles_and_threads(name, lengths, max_length, dim, device):
    x = torch.randn(sum(lengths), dim, device=device).half()
    # Of two dense tensors, the second is the same for every sample.
    sizes = [(len(lengths), max_length, dim), (1, max_length, dim)][: dense_count(name)]
    ys = [torch.randn(each, device=device).half().expand(sizes[0]) for each in sizes]
    assert_same_results(getattr(ops, name), PLAIN[name], x, [offsets_of(lengths, device)], *ys)


@many_tiles
def test_mixed_dtypes_across_many_tiles(lengths, max_length, dim, device):
    x, offsets = torch.randn(sum(lengths), dim, device=device), [offsets_of(lengths, device)]
    y = torch.randn(len(lengths), max_length, dim, device=device).bfloat16()
    assert_same_bits(ops.jagged_dense_elementwise_add(x, offsets, y), pad(x, offsets, y) + y)
    expected = mixed(take(y, offsets, x), x, True)
    assert_same_bits(ops.dense_to_jagged_elementwise(y, x, offsets, True), expected)


@pytest.mark.parametrize("dim", [4, 64, 4104])
def test_float32_with_bfloat16_in_wide_units(dim, device):
    x, offsets = torch.randn(60, dim, device=device), [offsets_of([20, 0, 40], device)]
    y = torch.randn(3, 40, dim, device=device).bfloat16()[:, :30]
    padded = ops.jagged_to_dense_elementwise(x, y, offsets, [30], 2.5, True)
    assert_same_bits(padded, pad(x, offsets, y, 2.5) * y)
    expected = mixed(take(y, offsets, x), x, False)
    assert_same_bits(ops.dense_to_jagged_elementwise(y, x, offsets, False), expected)


def test_each_add_is_rounded_and_a_float32_term_first(device):
    def total(*terms):
        x, y_0, y_1 = (
            torch.tensor([[[value]]], dtype=dtype, device=device) for value, dtype in terms
        )
        add = ops.jagged_dense_dense_elementwise_add_jagged_output_forward
        return add(x[0], [offsets_of([1], device)], y_0, y_1).item()

    bf16 = torch.bfloat16
    assert total((256, bf16), (1, bf16), (1, bf16)) == 256
    assert total((256, bf16), (0, bf16), (1 + 2**-10, torch.float32)) == 256
    assert total((256, bf16), (2, bf16), (2, torch.float32)) == 260


@pytest.mark.parametrize("max_length", [0, 1])
def test_dropped_rows_really_meet_a_zero(max_length, device):
    x = torch.tensor([[-0.0], [torch.inf], [-3.0]], device=device)
    offsets, y = [offsets_of([0], device)], torch.ones(1, max_length, 1, device=device)
    sums = ops.jagged_dense_elementwise_add_jagged_output(x, offsets, y)[0]
    assert_same_bits(sums.flatten(), torch.tensor([0.0, torch.inf, -3]))
    products = ops.jagged_dense_elementwise_mul(x, offsets, y)[0].flatten()
    assert products[1].isnan()
    assert_same_bits(products[::2], torch.tensor([-0.0, -0.0]))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers_are_exact_and_wrap(dtype, device):
    x, y = (torch.empty(9, 5, dtype=dtype, device=device).random_() for _ in "xy")
    for multiply in (False, True):
        assert_same_bits(ops.jagged_jagged_elementwise(x, y, multiply), mixed(x, y, multiply))


def test_gradients_of_any_order(device):
    offsets = [offsets_of([2, 1], device), offsets_of([1, 3, 0], device)]
    rows, dense = (5, 2), (2, 2, 2, 2)

    def check(function, *sizes):
        assert_gradients_of_any_order(function, *sizes, device=device)

    for name in PLAIN:
        op = getattr(ops, name)
        check(lambda x, *ys, op=op: op(x, offsets, *ys), rows, *[dense] * dense_count(name))
    for times in (False, True):
        check(lambda x, y, t=times: ops.jagged_jagged_elementwise(x, y, t), rows, rows)
        check(lambda x, y, t=times: ops.dense_to_jagged_elementwise(y, x, offsets, t), rows, dense)
        layout = (offsets, [2, 2], 0.5, times)
        check(lambda x, y, rest=layout: ops.jagged_to_dense_elementwise(x, y, *rest), rows, dense)


@pytest.mark.parametrize("wanted", [0, 1])
def test_a_product_keeps_only_the_factor_that_it_needs(wanted, device):
    inputs = [torch.randn(3, 2, device=device), torch.randn(2, 2, 2, device=device)]
    offsets, name = [offsets_of([1, 2], device)], "jagged_dense_elementwise_mul"
    source = inputs[wanted].requires_grad_()
    ours, plain = (f(inputs[0], offsets, inputs[1]) for f in (getattr(ops, name), PLAIN[name]))
    assert ours[0].grad_fn.saved_tensors[wanted] is None
    torch.testing.assert_close(*(torch.autograd.grad(r.sum(), source) for r in (ours[0], plain)))


@every_op
@given(levels=st.lists(st.lists(hostile, min_size=2, max_size=70), min_size=1, max_size=3))
def test_hostile_offsets_give_only_inputs_or_zeros(name, levels, device):
    offsets = [torch.tensor(level, device=device) for level in levels]
    x = torch.ones(600, 4, device=device, requires_grad=True)
    y = torch.ones(len(levels[0]) - 1, *[3] * len(levels), 4, device=device, requires_grad=True)
    with refused_on_the_cpu(device, are_valid(offsets, 600)):
        result = first_tensor(getattr(ops, name)(x, offsets, *[y] * dense_count(name)))
        for tensor in (result, *torch.autograd.grad(result.sum(), [x, y])):
            assert set(tensor.unique().tolist()) <= {0, 1, 2, 3}


@every_op
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, o, y: (x, o * 2, y), "x_offsets.size(), 2 != num_jagged_dim, 1"),
        (lambda x, o, y: (x, [], y), "unsupported number of jagged dim 0"),
        (
            lambda x, o, y: (x, o, y.repeat(2, 1, 1)),
            "outer_dense_size, 4 != offsets[0].numel() - 1, 2",
        ),
        (lambda x, o, y: (x, o, y[..., :2]), "inner_dense_size, 2 != values.size(-1), 4"),
        (lambda x, o, y: (x[None], o, y), "x_values must be 1-D or 2-D, got shape [1, 3, 4]"),
        (lambda x, o, y: (x.bool(), o, y), "x_values must be float64 or float32 or"),
    ],
)
def test_errors(name, call, message, device):
    x, y = torch.zeros(3, 4, device=device), torch.zeros(2, 3, 4, device=device)
    x, offsets, y = call(x, [offsets_of([1, 2], device)], y)
    with raises(f"{name}: {message}"):
        getattr(ops, name)(x, offsets, *[y] * dense_count(name))


def test_operands_of_a_jagged_output_must_match(device):
    x, y = torch.zeros(3, 4, device=device), torch.zeros(2, 3, 4, device=device)
    offsets, add = (
        [offsets_of([1, 2], device)],
        ops.jagged_dense_dense_elementwise_add_jagged_output,
    )
    with raises("mul: y must be float32, got float16"):
        ops.jagged_dense_elementwise_mul(x, offsets, y.half())
    with raises("y_1 must be float32, got float16"):
        add(x, offsets, y, y.half())
    with raises("y_1 must have shape [2, 3, 4], got [2, 2, 4]"):
        add(x, offsets, y, y[:, :2])
    with raises("mul_backward: grad_output must have shape [3, 4], got [2, 4]"):
        ops.jagged_dense_elementwise_mul_backward(x[:2], offsets, y, x)


@pytest.mark.cuda
@pytest.mark.unsanitized
@every_op
@pytest.mark.parametrize("y_dtype", [torch.float32, torch.bfloat16])
def test_there_is_no_padded_temporary(name, y_dtype):
    x, offsets = torch.ones(64, 64, device="cuda"), [offsets_of([1] * 64, "cuda")]
    x = x if name == "jagged_dense_elementwise_add" else x.to(y_dtype)
    y = torch.ones(1, 2048, 64, dtype=y_dtype, device="cuda").expand(64, -1, -1)
    ys = [y, y.contiguous()][: dense_count(name)]
    torch.cuda.reset_peak_memory_stats()
    result = first_tensor(getattr(ops, name)(x, offsets, *ys))
    assert result.numel() > 0
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= x.nbytes


@pytest.mark.cuda
@pytest.mark.unsanitized
@pytest.mark.parametrize("y_dtype", [torch.float16, torch.int32])
def test_more_than_2_to_the_31_elements(y_dtype):
    length, offsets = 2**27 + 3, [offsets_of([2**27 + 3, 2**27 + 2], "cuda")]
    x = torch.empty(2 * length - 1, 8, dtype=torch.float16, device="cuda").random_(100)
    y = torch.tensor([1, 2], dtype=y_dtype, device="cuda")[:, None, None].expand(2, length, 8)
    dense = ops.jagged_dense_elementwise_add(x, offsets, y)
    assert torch.equal(dense[1, -999:-1], x[-998:] + 2)
    assert dense[1, -1].tolist() == [2] * 8
    products = ops.jagged_dense_elementwise_mul(x, offsets, dense)[0]
    assert torch.equal(products[-999:], x[-999:] * (x[-999:] + 2))
