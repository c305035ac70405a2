import pytest
import torch

from harness.support import LAYOUTS, assert_same_bits, ops, raises
from serrate import _reference

both_dtypes = pytest.mark.parametrize("dtype", [torch.int32, torch.int64])


def all_three(library, lengths):
    kinds = ("inclusive", "exclusive", "complete")
    return [getattr(library, f"asynchronous_{kind}_cumsum")(lengths) for kind in kinds]


def test_by_eye(device):
    sums = all_three(ops, torch.tensor([2, 0, 3], device=device))
    assert [tensor.tolist() for tensor in sums] == [[2, 2, 5], [0, 2, 2], [0, 2, 2, 5]]


# Around a block's tile, the switch to the device-wide scan, and a CPU thread's share.
@both_dtypes
@pytest.mark.parametrize(
    "sizes",
    [
        *[(size,) for size in (0, 1, 4607, 4608, 4609, 9215, 9216, 9217, 300_001)],
        *[(0, 5), (5, 0), (1, 7), (3000, 3), (30, 5000), (2, 100_000)],
    ],
    ids=str,
)
def test_any_size_and_layout_wraps(sizes, dtype, device):
    limits = torch.iinfo(dtype)
    terms = torch.randint(limits.min, limits.max, sizes, dtype=dtype, device=device)
    inclusive = terms.flatten().cumsum(0, dtype=dtype).view(sizes)
    expected = [inclusive, inclusive - terms, _reference.complete_cumsum(terms)]
    for layout in LAYOUTS.values():
        assert_same_bits(all_three(ops, layout(terms)), expected)


@both_dtypes
def test_the_batched_op_is_the_2d_case(dtype, device):
    lengths = torch.tensor([[2, 0, 3], [1, 1, 1]], dtype=dtype, device=device)
    offsets = ops.asynchronous_batched_complete_cumsum(values=lengths)
    assert_same_bits(offsets, torch.tensor([[0, 2, 2, 5], [0, 1, 2, 3]], dtype=dtype))
    with raises("batched_complete_cumsum: values must be 2-D, got shape [3]"):
        ops.asynchronous_batched_complete_cumsum(lengths[0])


def test_other_ranks_are_flattened(device):
    ones = torch.ones((), dtype=torch.int64, device=device)
    assert ops.asynchronous_inclusive_cumsum(ones).tolist() == 1
    assert ops.asynchronous_exclusive_cumsum(ones.expand(2, 1, 2)).tolist() == [[[0, 1]], [[2, 3]]]


@pytest.mark.peer("fbgemm")
@both_dtypes
@pytest.mark.parametrize("sizes", [(0,), (100,), (50_000,), (7, 300)], ids=str)
def test_equals_fbgemm(sizes, dtype, device):
    lengths = torch.randint(1000, sizes, dtype=dtype, device=device)
    assert_same_bits(all_three(ops, lengths), all_three(torch.ops.fbgemm, lengths))
    if len(sizes) == 2:
        libraries = (ops, torch.ops.fbgemm)
        assert_same_bits(
            *(each.asynchronous_batched_complete_cumsum(lengths) for each in libraries)
        )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [0, 5, 100_000])
def test_the_cpu_sums_floats_in_order_and_rounds_once(dtype, size):
    terms = torch.randn(size).to(dtype)
    sums = torch.nn.functional.pad(terms.double().cumsum(0), (1, 0)).to(dtype)
    assert_same_bits(all_three(ops, terms), [sums[1:], sums[:-1], sums])
    assert_same_bits(ops.asynchronous_batched_complete_cumsum(terms.expand(2, -1))[1], sums)


def test_errors(device):
    dtype = "int8" if device == "cpu" else "float32"
    with pytest.raises(RuntimeError, match=f"cumsum: t_in must be .*int32 or int64, got {dtype}"):
        ops.asynchronous_exclusive_cumsum(torch.zeros(2, device=device).to(getattr(torch, dtype)))
    with pytest.raises(RuntimeError, match=r"t_in must be 1-D or 2-D, got shape \[1, 2, 3\]"):
        ops.asynchronous_complete_cumsum(torch.zeros(1, 2, 3, dtype=torch.int64, device=device))


@pytest.mark.cuda
@pytest.mark.unsanitized
def test_a_long_row_replays_from_a_cuda_graph():
    lengths, graph = torch.zeros(100_000, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        offsets = ops.asynchronous_complete_cumsum(lengths)
    for _ in range(2):
        lengths.random_(9)
        graph.replay()
        assert_same_bits(offsets, _reference.complete_cumsum(lengths))


@pytest.mark.cuda
@pytest.mark.unsanitized
def test_more_than_2_to_the_31_elements():
    ones = torch.ones(1, dtype=torch.int32, device="cuda").expand(2**31 + 2)
    offsets = ops.asynchronous_complete_cumsum(ones)
    assert offsets[-4:].tolist() == [2**31 - 1, -(2**31), -(2**31) + 1, -(2**31) + 2]
