"""A valid call of every public op, for the tests that apply to all of them."""

from functools import partial

import torch

from harness.samples import ragged, sequences, served, sparse, stateful
from harness.tensors import exact, tensors_of


def _offsets(size, device):
    return torch.arange(size + 1, device=device) * 3


def _to_dense(size, device):
    return torch.randn(3 * size, 8, device=device), [_offsets(size, device)], [size - 3], -1.0


def _to_jagged(size, device):
    return torch.randn(size, 2, 8, device=device), [_offsets(size, device)], 3 * size


def _one_level_to_dense(size, device):
    return torch.randn(3 * size, 8, device=device), _offsets(size, device), size - 3


def _vector_to_dense(size, device):
    return torch.randn(3 * size, device=device), _offsets(size, device), size - 3, -1


def _jagged_and_dense(size, device):
    values, dense = torch.randn(3 * size, 8, device=device), torch.randn(size, 2, 8, device=device)
    return values, [_offsets(size, device)], dense


def _jagged_and_two_dense(size, device):
    return *_jagged_and_dense(size, device), torch.randn(size, 2, 8, device=device)


def _mul_backward(size, device):
    return *_jagged_and_dense(size, device), torch.randn(3 * size, 8, device=device)


def _to_dense_elementwise(size, device):
    values, offsets, dense = _jagged_and_dense(size, device)
    return values, dense, offsets, [2], -1.0, True


def _to_jagged_elementwise(size, device):
    values, offsets, dense = _jagged_and_dense(size, device)
    return dense, values, offsets, True


def _two_jagged(size, device):
    return torch.randn(size, 8, device=device), torch.randn(size, 8, device=device), True


def _matmul(size, device):
    weights, values = exact(2 * size, 4, device=device), exact(3 * size, 6, device=device)
    return weights, values, _offsets(size, device)


def _matmul_backward(size, device):
    return exact(2 * size, 3, device=device), *_matmul(size, device)


def _index_select(size, device):
    lengths, indices = torch.full((size,), 3), torch.randint(size, (size + 1,))
    values = torch.randn(3 * size, 8, device=device)
    return values, lengths.to(device), indices.to(device), 3 * size + 3


def _offsets_range(size, device):
    return _offsets(size, device) + torch.randint(3, (size + 1,), device=device), 3 * size + 4


def _batched_cumsum(size, device):
    return (torch.randint(9, (3, size), device=device),)


def _cumsum(size, device):
    return (torch.randint(9, (size,), device=device),)


def _bucketize(size, device):
    values = [torch.randn(size, device=device), torch.randn(2, size + 1, device=device)]
    return values, [torch.linspace(-1, 1, count, device=device) for count in (3, 4)]


def _mod(size, device):
    values = [torch.randint(-99, 99, shape, device=device) for shape in ((size,), (2, size + 1))]
    return values, torch.tensor([7, 10], device=device)


def _multi_hash(size, device):
    parameters = [[torch.randint(1, 99, (n,), device=device) for n in (2, 3)] for _ in range(3)]
    return _mod(size, device)[0], *parameters


def _to_string(size, device):
    return ([torch.randint(-999, 999, (n,), device=device) for n in (size, size + 1)],)


def _number_mask(size, device):
    return [exact(n, device=device) for n in (size, size + 1)], [[1.0, -3.0], [0.0]]


def _strings(size, device):
    sizes = size, size + 2
    texts = [torch.randint(97, 99, (3 * n,), dtype=torch.int8, device=device) for n in sizes]
    return texts, [_offsets(n, device) for n in sizes]


def _hash(size, device):
    return *_strings(size, device), "farm"


def _string_mask(size, device):
    return *_strings(size, device), [["aab", "bab"], ["bbb"]]


def _fp8(size, device):
    halves = torch.randn(2, size, 3, 64, dtype=torch.bfloat16, device=device)
    return halves[0].clone(), halves[1].clone(), True


def _lookup(size, device, is_split=False, is_pooled=True, is_weighted=False):
    def integers(*values):
        return torch.tensor(values, device=device)

    ids, offsets = torch.randint(10, (6 * size,), device=device), _offsets(2 * size, device)
    tables, cached = [torch.randn(160, device=device)], []
    if is_split:
        tables += [
            torch.randn(160, device=device),
            torch.randn(4, 8, device=device),
            integers(0, 2),
        ]
        cached = [torch.randint_like(ids, -1, 4).int(), integers(0, 0, 0, 0, 1, 0).int()]
    layout = (integers(0, 4, 12).int(), 12, 8) if is_pooled else (8,)
    pooling = [1] * is_pooled + [torch.randn(len(ids), device=device)] * is_weighted
    return *tables, integers(0, 80), *layout, ids, offsets, *pooling, *cached, 0, False


def _quantize(size, device):
    return (torch.randn(size, 12, device=device),)


def _dequantize(size, device):
    codes = torch.randint(256, (size, 12), dtype=torch.uint8, device=device)
    return (torch.cat([codes, torch.rand(size, 2, device=device).view(torch.uint8)], 1),)


def _dequantize_features(size, device):
    rows = torch.cat([_dequantize(size, device)[0] for _ in range(2)], 1)
    return rows, torch.tensor([0, 20, 40], dtype=torch.int32, device=device), 1


def _unique(size, device):
    return torch.randint(500, (size,), device=device), 500, True


def _transpose(size, device):
    ids = torch.randint(10, (6 * size,), device=device)
    return torch.tensor([0, 10, 20], device=device), 5, ids, _offsets(2 * size, device)


def _radix_sort(size, device):
    return torch.randint(-99, 99, (size,), device=device), torch.randn(size, device=device)


def _warp_sort(size, device):
    return torch.randint(20, (size, 32), device=device), torch.randn(size, 32, device=device), False


def _find_uncached(size, device):
    """Every way has the stamp already, so that no input changes."""
    state, length = torch.randint(64, (3, 32), device=device), torch.tensor([size - 1]).int()
    rows = torch.randint(64, (size,), device=device)
    return rows, length.to(device), 63, state, 7, torch.full_like(state, 7)


def _linearize(size, device):
    first_rows, ids = torch.tensor([0, -1, 50, 90]), torch.randint(-1, 40, (9 * size,))
    return first_rows.to(device), ids.to(device), _offsets(3 * size, device)


def _cache_lookup(size, device):
    return torch.randint(64, (size,), device=device), torch.randint(64, (3, 32), device=device), 63


_LOOKUPS = {
    f"{kind}_embedding_{form}_cuda": partial(_lookup, is_split=kind == "split", **options)
    for kind in ("dense", "split")
    for form, options in (
        ("codegen_forward_unweighted", {}),
        ("codegen_forward_weighted", {"is_weighted": True}),
        ("nobag_codegen_forward_unweighted", {"is_pooled": False}),
    )
}

# Each makes arguments from a size of 5 or more, and a device.
SAMPLES = {
    **_LOOKUPS,
    "FloatOrHalfToFused8BitRowwiseQuantized": _quantize,
    "FloatToFused8BitRowwiseQuantized": _quantize,
    "Fused8BitRowwiseQuantizedToBfloat16": _dequantize,
    "Fused8BitRowwiseQuantizedToFloat": _dequantize,
    "Fused8BitRowwiseQuantizedToFloatMixedDim": _dequantize_features,
    "Fused8BitRowwiseQuantizedToFloatOrHalf": lambda *args: (*_dequantize(*args), 5),
    "Fused8BitRowwiseQuantizedToHalf": _dequantize,
    "HalfToFused8BitRowwiseQuantized": lambda *args: (_quantize(*args)[0].half(),),
    "asynchronous_batched_complete_cumsum": _batched_cumsum,
    "asynchronous_complete_cumsum": _cumsum,
    "asynchronous_exclusive_cumsum": _cumsum,
    "asynchronous_inclusive_cumsum": _cumsum,
    "batched_dense_vec_jagged_2d_mul": _matmul,
    "batched_dense_vec_jagged_2d_mul_backward": _matmul_backward,
    "batched_dense_vec_jagged_2d_mul_forward": _matmul,
    "dense_to_jagged": _to_jagged,
    "dense_to_jagged_elementwise": _to_jagged_elementwise,
    "dense_to_jagged_forward": _to_jagged,
    "fused_bucketized": _bucketize,
    "fused_cat_fp4": lambda *args: _fp8(*args)[:2],
    "fused_cat_fp8": _fp8,
    "fused_hash": _hash,
    "fused_int64_to_string_int8": _to_string,
    "fused_multi_hash": _multi_hash,
    "fused_number_mask": _number_mask,
    "fused_string_mask": _string_mask,
    "fused_uint64_mod": _mod,
    "get_unique_indices": _unique,
    "get_unique_indices_with_inverse": lambda *args: (*_unique(*args), True),
    "ids_encode": _mod,
    "jagged_1d_to_dense": _vector_to_dense,
    "jagged_2d_to_dense": _one_level_to_dense,
    "jagged_dense_dense_elementwise_add_jagged_output": _jagged_and_two_dense,
    "jagged_dense_dense_elementwise_add_jagged_output_forward": _jagged_and_two_dense,
    "jagged_dense_elementwise_add": _jagged_and_dense,
    "jagged_dense_elementwise_add_jagged_output": _jagged_and_dense,
    "jagged_dense_elementwise_mul": _jagged_and_dense,
    "jagged_dense_elementwise_mul_backward": _mul_backward,
    "jagged_dense_elementwise_mul_forward": _jagged_and_dense,
    "jagged_index_select": _index_select,
    "jagged_jagged_elementwise": _two_jagged,
    "jagged_to_dense_elementwise": _to_dense_elementwise,
    "jagged_to_padded_dense": _to_dense,
    "jagged_to_padded_dense_backward": _to_jagged,
    "jagged_to_padded_dense_forward": _to_dense,
    "linearize_cache_indices": _linearize,
    "lru_cache_find_uncached": _find_uncached,
    "lxu_cache_lookup": _cache_lookup,
    "murmur_hash3": lambda size, device: (torch.randint(2**62, (1,), device=device), 3, 4),
    "offsets_range": _offsets_range,
    "radix_sort_pairs": _radix_sort,
    "transpose_embedding_input": _transpose,
    "warp_bitonic_sort": _warp_sort,
}
# These ops have a gradient for every floating argument.
DIFFERENTIABLE = [*(name for name in SAMPLES if "jagged" in name), *sparse.DIFFERENTIABLE]
DIFFERENTIABLE += sequences.DIFFERENTIABLE | ragged.DIFFERENTIABLE
SAMPLES |= sparse.SAMPLES | served.SAMPLES | sequences.SAMPLES | ragged.SAMPLES
# These compute no tensor or name a device, so they have tests of their own instead.
WITHOUT_SAMPLE = list(stateful.SAMPLES)
# So many of their last tensors are read on the host, or not at all.
MAY_STAY_ON_CPU = {"fused_uint64_mod": 1, "ids_encode": 1, **ragged.MAY_STAY_ON_CPU}
MAY_STAY_ON_CPU |= {name: 1 for name in SAMPLES if name.startswith("split")}
# Their outputs' sizes depend on the data.
UNSIZED = ["fused_int64_to_string_int8", "jagged_unique_indices", *sequences.UNSIZED]
UNSIZED += ragged.UNSIZED
# No upstream library has these as ops.
OURS_ALONE = [name for name in SAMPLES if name.endswith("_elementwise")]
OURS_ALONE += ["lru_cache_find_uncached", "radix_sort_pairs", "warp_bitonic_sort"]
OURS_ALONE += ["float_to_mx4", "mx4_to_float", *sequences.OURS_ALONE]


def with_gradients(args):
    """Makes the floating arguments require a gradient, and returns them."""
    return [tensor.requires_grad_() for tensor in tensors_of(args) if tensor.is_floating_point()]


def gradients(results, sources):
    """The gradients of a fixed sum of all differentiable results."""
    results = [each for each in tensors_of(results) if each.requires_grad]
    grads = [torch.arange(r.numel(), device=r.device).view(r.shape) % 5 - 2.0 for r in results]
    return torch.autograd.grad(results, sources, grads)


def first_tensor(nest):
    return tensors_of(nest)[0]
