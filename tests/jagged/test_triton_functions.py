"""`serrate.jagged`: the Triton module's answers where it is right, and a test for each defect."""

import importlib
import inspect

import pytest
import torch

from harness.samples import first_tensor, with_gradients
from harness.support import LAYOUTS, assert_same_bits, raises
from serrate import _reference, jagged
from tests.jagged.support import draw_integers, offsets_of

# Each takes the module, jagged values, offsets and a dense tensor.
CALLS = {
    "triton_jagged_add_jagged": lambda m, x, o, y: m.triton_jagged_add_jagged(x, x.flip(0)),
    "triton_jagged_mul_jagged": lambda m, x, o, y: m.triton_jagged_mul_jagged(x, x.flip(0)),
    "batched_dense_vec_jagged_2d_matmul": lambda m, x, o, y: m.batched_dense_vec_jagged_2d_matmul(
        y[..., :2].reshape(2 * len(y), -1).contiguous(), x, o[0]
    ),
    "jagged_to_dense": lambda m, x, o, y: m.jagged_to_dense(x, o, y.shape[1:-1], -2.0),
    "dense_to_jagged": lambda m, x, o, y: m.dense_to_jagged(y, o),
    "jagged_dense_elementwise_add_dense_output": (
        lambda m, x, o, y: m.jagged_dense_elementwise_add_dense_output(x, o, y)
    ),
    "jagged_dense_elementwise_add_jagged_output": (
        lambda m, x, o, y: m.jagged_dense_elementwise_add_jagged_output(x, o, y)
    ),
    "jagged_dense_elementwise_mul_jagged_output": (
        lambda m, x, o, y: m.jagged_dense_elementwise_mul_jagged_output(x, o, y)
    ),
}
every_function = pytest.mark.parametrize("name", CALLS)
both_depths = pytest.mark.parametrize("num_levels", [1, 2])


def inputs(device, num_levels=1, dtypes=(torch.float32,) * 2, batch_size=4):
    """Some segments are empty, and some longer than their max length."""
    offsets, count = [], batch_size
    for _ in range(num_levels):
        offsets.append(offsets_of(torch.arange(count) * 5 % 6, device))
        count = int(offsets[-1][-1])
    x = draw_integers((count, 6), dtypes[0], device)
    return x, offsets, draw_integers((batch_size, *[3] * num_levels, 6), dtypes[1], device)


def upstream():
    return importlib.import_module("fbgemm_gpu.triton.jagged.triton_jagged_tensor_ops")


@pytest.mark.peer("fbgemm")
@every_function
def test_signatures_are_upstreams(name):
    def outline(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters]

    assert outline(jagged) == outline(upstream())


@pytest.mark.cuda
@pytest.mark.unsanitized
@pytest.mark.peer("fbgemm")
@every_function
@pytest.mark.parametrize(
    "dtypes",
    [(torch.float32,) * 2, (torch.float16,) * 2, (torch.float32, torch.bfloat16)],
    ids=["float32", "float16", "mixed"],
)
def test_results_equal_tritons(name, dtypes):
    for num_levels in (1,) if "matmul" in name else (1, 2):
        x, offsets, y = inputs("cuda", num_levels, dtypes, batch_size=9)
        if "matmul" not in name:
            x, y = (torch.randn_like(tensor) for tensor in (x, y))
        ours, theirs = (CALLS[name](module, x, offsets, y) for module in (jagged, upstream()))
        assert_same_bits(ours, theirs)


@pytest.mark.cuda
@pytest.mark.unsanitized
@pytest.mark.peer("fbgemm")
@pytest.mark.parametrize("operation", ["tensor_elementwise_add", "tensor_elementwise_mul"])
def test_an_operation_on_one_level_equals_tritons(operation):
    x, offsets, y = inputs("cuda")
    args = x, offsets, [3], 2.0, getattr(upstream(), operation), y
    assert_same_bits(jagged.jagged_to_dense(*args), upstream().jagged_to_dense(*args))


@every_function
def test_each_function_calls_one_op(name):
    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            called.append(str(function))
            return function(*args, **(kwargs or {}))

    called, args = [], inputs("cpu")
    with Recorder():
        CALLS[name](jagged, *args)
    assert len([each for each in called if each.startswith("serrate.")]) == 1


def test_the_assertions_of_the_two_matrix_functions(device):
    x = torch.ones(2, 3, device=device)
    for function in (jagged.triton_jagged_add_jagged, jagged.triton_jagged_mul_jagged):
        with raises("got [2, 3] and [1, 3]", AssertionError):
            function(x, x[:1])
        with raises("x and y must be 2-D, got shape [3]", ValueError):
            function(x[0], x[0])


def test_mixed_dtypes_end_in_the_documented_one(device):
    x, offsets, y = inputs(device, dtypes=(torch.float16, torch.bfloat16))
    dtypes = [first_tensor(call(jagged, x, offsets, y)).dtype for call in CALLS.values()]
    assert dtypes == [x.dtype] * 4 + [y.dtype, torch.float32, y.dtype, y.dtype]


@pytest.mark.parametrize("name", [name for name in CALLS if "add" in name or "mul_" in name])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16])
def test_narrow_integers_wrap(name, dtype, device):
    x, offsets, y = inputs(device)
    x, y = (torch.randint_like(each, 2**15).long().to(dtype) for each in (x, y))
    expected = first_tensor(CALLS[name](jagged, x.long(), offsets, y.long())).to(dtype)
    assert_same_bits(first_tensor(CALLS[name](jagged, x, offsets, y)), expected)


def test_an_int8_factor_keeps_the_others_dtype_and_gradient(device):
    x = torch.tensor([[0.5], [1.5]], dtype=torch.float16, device=device, requires_grad=True)
    factors = torch.tensor([[[-128], [3], [9]]], dtype=torch.int8, device=device)
    products = jagged.jagged_to_dense(x, [offsets_of([2], device)], [3], 1, "mul", factors)
    assert_same_bits(products, torch.tensor([[[-64], [4.5], [9]]], dtype=torch.float16))
    assert torch.autograd.grad(products.sum(), x)[0].tolist() == [[-128], [3]]


def test_without_an_operation_the_operand_is_ignored(device):
    x, offsets, y = inputs(device)
    values, same_offsets = jagged.dense_to_jagged(y, offsets, operation_jagged_values=x[:1])
    assert_same_bits(values, _reference.dense_to_jagged(y, offsets, len(x)))
    assert same_offsets is offsets


@pytest.mark.parametrize("layout", LAYOUTS)
def test_defect_1_each_matrix_has_its_own_strides(layout, device):
    x, y = torch.randn(2, 5, 7, device=device)
    assert_same_bits(jagged.triton_jagged_add_jagged(LAYOUTS[layout](x), y), x + y)
    assert_same_bits(jagged.triton_jagged_mul_jagged(x, LAYOUTS[layout](y)), x * y)


@pytest.mark.unsanitized
@every_function
@pytest.mark.parametrize("y_dtype", [torch.float32, torch.bfloat16])
def test_defect_2_a_new_shape_compiles_nothing(name, y_dtype, device):
    torch.compiler.reset()
    options = {"fullgraph": True, "dynamic": True, "backend": "aot_eager"}
    compiled = torch.compile(lambda *args: CALLS[name](jagged, *args), **options)
    for batch_size, stance in ((9, "default"), (11, "fail_on_recompile")):
        args = inputs(device, dtypes=(torch.float32, y_dtype), batch_size=batch_size)
        with_gradients(args)
        with torch.compiler.set_stance(stance):
            assert_same_bits(compiled(*args), CALLS[name](jagged, *args))


def test_sizes_that_depend_on_the_data_compile():
    def total(y, offsets, is_kept):
        first, second = (jagged.dense_to_jagged(each, offsets)[0] for each in (y, y + 1))
        products = jagged.triton_jagged_mul_jagged(first, second)
        kept_offsets = offsets[0][is_kept]
        weights = y.new_ones(kept_offsets[1:].shape[0], 2)
        return jagged.batched_dense_vec_jagged_2d_matmul(weights, products, kept_offsets).sum()

    _, offsets, y = inputs("cpu")
    args = y, offsets, torch.tensor([True, False, True, True, True])
    assert torch.compile(total, fullgraph=True, backend="aot_eager")(*args) == total(*args)


def test_defect_3_the_max_length_is_a_size_and_not_a_stride(device):
    weights = torch.tensor([[1.0, 0, 10, 0, 100, 0]], device=device)[:, :4:2]
    values = torch.arange(1.0, 7, device=device).view(2, 3).T
    sums = jagged.batched_dense_vec_jagged_2d_matmul(weights, values, offsets_of([3], device))
    assert sums.tolist() == [[21, 54]]


def test_defect_4_heads_must_divide(device):
    def matmul(num_vectors, lengths):
        weights, values = torch.ones(num_vectors, 2, device=device), torch.ones(3, 4, device=device)
        return jagged.batched_dense_vec_jagged_2d_matmul(
            weights, values, offsets_of(lengths, device)
        )

    assert matmul(0, []).shape == (0, 4)
    for num_vectors, message in ((3, "B, 2 doesn't"), (6, "H, 3 doesn't"), (0, "H, 0 doesn't")):
        with raises(message):
            matmul(num_vectors, [1, 2])


@pytest.mark.parametrize(("dtype", "step"), [(torch.bfloat16, 2**-7), (torch.float64, 2**-26)])
def test_defect_5_products_are_not_rounded(dtype, step, device):
    weights = torch.tensor([[1 + step, -1]], dtype=dtype, device=device)
    values = torch.tensor([[1 + step], [1 + 2 * step]], dtype=dtype, device=device)
    sums = jagged.batched_dense_vec_jagged_2d_matmul(weights, values, offsets_of([2], device))
    assert sums.item() == step**2


@both_depths
@pytest.mark.parametrize(
    ("operation", "plain"),
    [
        ("add", torch.add),
        ("mul", torch.mul),
        (jagged.tensor_elementwise_add, torch.add),
        (jagged.tensor_elementwise_mul, torch.mul),
    ],
)
def test_defect_6_names_and_functions_work_at_any_depth(operation, plain, num_levels, device):
    x, offsets, y = inputs(device, num_levels)
    padded = _reference.jagged_to_padded_dense(x, offsets, y.shape[1:-1])
    result = jagged.jagged_to_dense(x, offsets, y.shape[1:-1], 0.0, operation, y)
    assert_same_bits(result, plain(padded, y))
    taken = _reference.dense_to_jagged(y, offsets, len(x))
    assert_same_bits(jagged.dense_to_jagged(y, offsets, operation, x)[0], plain(taken, x))


@pytest.mark.parametrize("operation", ["Add", "", torch.add, jagged.jagged_to_dense, 1])
def test_defect_7_an_unknown_operation_is_refused(operation):
    x, offsets, y = inputs("cpu", 2)
    with raises('operation_function must be "add", "mul"', ValueError):
        jagged.jagged_to_dense(x, offsets, [3, 3], 0.0, operation, y)
    with raises(f"got {operation!r}", ValueError):
        jagged.dense_to_jagged(y, offsets, operation, x)


def test_defect_8_padding_takes_part_at_any_depth(device):
    x, y = torch.ones(1, 1, device=device), torch.full((1, 2, 2, 1), 3.0, device=device)
    result = jagged.jagged_to_dense(x, [offsets_of([1], device)] * 2, [2, 2], 5, "mul", y)
    assert result.flatten().tolist() == [3, 15, 15, 15]


@both_depths
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_defect_9_padding_follows_strides_and_checks_its_operand(layout, num_levels, device):
    x, offsets, y = inputs(device, num_levels)
    expected = _reference.jagged_to_padded_dense(x, offsets, y.shape[1:-1]) + y
    args = layout(x), offsets, y.shape[1:-1], 0.0, "add"
    assert_same_bits(jagged.jagged_to_dense(*args, layout(y)), expected)
    with raises(f"operation_dense must have shape {list(y.shape)}"):
        jagged.jagged_to_dense(*args, y[:1])
    with raises("operation_dense must be a tensor, got None"):
        jagged.jagged_to_dense(*args)


def test_defect_10_1d_values_have_no_last_dim(device):
    x, offsets = torch.tensor([1.0, 2, 3], device=device), [offsets_of([1, 2], device)]
    dense = jagged.jagged_to_dense(x, offsets, [2])
    assert dense.tolist() == [[1, 0], [2, 3]]
    assert jagged.jagged_to_dense(x, offsets, [2], 0.0, "add", dense).tolist() == [[2, 0], [4, 6]]


@pytest.mark.parametrize(("max_length", "dim"), [(0, 2), (2, 0)])
def test_defect_11_an_empty_result_is_returned(max_length, dim, device):
    x, offsets = torch.ones(3, dim, device=device), [offsets_of([1, 2], device)]
    dense = jagged.jagged_to_dense(x, offsets, [max_length])
    combined = jagged.jagged_to_dense(x, offsets, [max_length], 0.0, "mul", dense)
    assert dense.shape == combined.shape == (2, max_length, dim)


@pytest.mark.parametrize(("dtype", "padding"), [(torch.float64, 0.1), (torch.int64, 2.0**40 + 1)])
def test_defect_12_padding_does_not_pass_through_float32(dtype, padding, device):
    x = torch.zeros(0, 1, dtype=dtype, device=device)
    assert jagged.jagged_to_dense(x, [offsets_of([0], device)], [1], padding).item() == padding


@pytest.mark.cuda
@pytest.mark.unsanitized
def test_defect_13_two_levels_stay_on_the_gpu_and_pass_2_to_the_31():
    x = torch.tensor([[1.0], [2], [3]], device="cuda").half()
    offsets, graph = (
        [offsets_of([1, 2], "cuda"), offsets_of([1, 1, 1], "cuda")],
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):  # Which fails on any wait for the GPU.
        dense = jagged.jagged_to_dense(x, offsets, [2, 2**30 - 1])
        doubled = jagged.dense_to_jagged(dense, offsets, "add", x)[0]
    graph.replay()
    assert dense[:, :, 0, 0].tolist() == [[1, 0], [2, 3]]
    assert doubled.flatten().tolist() == [2, 4, 6]


@both_depths
def test_defect_14_the_batch_sizes_must_agree(num_levels, device):
    _, offsets, y = inputs(device, num_levels)
    with raises("outer_dense_size, 3 != offsets[0].numel() - 1, 4"):
        jagged.dense_to_jagged(y[:3], offsets)


@pytest.mark.parametrize(
    "view",
    [lambda y: y[:, :2], lambda y: y[:1].expand_as(y), lambda y: y[..., 1:4]],
    ids=["truncated", "expanded", "column slice"],
)
def test_defect_15_a_view_of_dense_is_what_its_shape_says(view, device):
    x, offsets, y = inputs(device)
    x, y = x[:, : view(y).shape[-1]], view(y)
    expected = _reference.dense_to_jagged(y, offsets, len(x))
    assert_same_bits(jagged.dense_to_jagged(y, offsets)[0], expected)
    assert_same_bits(jagged.dense_to_jagged(y, offsets, "add", x)[0], expected + x)


def test_defect_16_rows_outside_the_offsets_are_dropped(device):
    y, offsets = torch.ones(1, 9, 1, device=device), [offsets_of([2], device, first=1)]
    assert jagged.dense_to_jagged(y, offsets)[0].flatten().tolist() == [0, 1, 1]
    x = torch.full((4, 1), 5.0, device=device)
    assert jagged.dense_to_jagged(y, offsets, "add", x)[0].flatten().tolist() == [5, 6, 6, 5]


def test_defect_17_missing_values_are_named():
    _, offsets, y = inputs("cpu")
    for operation in ("add", "mul"):
        function = getattr(jagged, f"jagged_dense_elementwise_{operation}_jagged_output")
        with pytest.raises(RuntimeError, match=r"^jagged_values must be a tensor, got None"):
            function(None, offsets, y)
    with raises("operation_jagged_values must be a tensor, got None"):
        jagged.dense_to_jagged(y, offsets, "add")


def test_defect_18_results_are_on_the_inputs_device_and_ranks_are_checked(device):
    x, offsets, y = inputs(device)
    assert {first_tensor(call(jagged, x, offsets, y)).device for call in CALLS.values()} == {
        x.device
    }
    with raises("max_lengths.size(), 2 != num_jagged_dim, 1"):
        jagged.jagged_to_dense(x, offsets, [3, 3])
    with raises("x_offsets.size(), 2 != num_jagged_dim, 1"):
        jagged.dense_to_jagged(y, offsets * 2, "add", x)
    with raises("values must be 1-D or 2-D"):
        jagged.jagged_to_dense(y, offsets, [3])


@every_function
def test_defect_19_every_function_has_gradients(name, device):
    x, offsets, y = inputs(device, dtypes=(torch.float64,) * 2)

    def call(x, y):
        return first_tensor(CALLS[name](jagged, x, offsets, y))

    assert call(x.requires_grad_(), y.requires_grad_()).requires_grad
    assert torch.autograd.gradcheck(call, (x, y), fast_mode=True)
