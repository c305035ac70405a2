"""A valid call of every public op, for the tests that apply to all of them."""

import torch


def _offsets(size, device):
    return torch.arange(size + 1, device=device) * 3


def _to_dense(size, device):
    return torch.randn(3 * size, 8, device=device), [_offsets(size, device)], [size - 3], -1.0


def _to_jagged(size, device):
    return torch.randn(size, 2, 8, device=device), [_offsets(size, device)], 3 * size


def _cumsum(size, device):
    return (torch.randint(9, (size,), device=device),)


def _bucketize(size, device):
    values = [torch.randn(size, device=device), torch.randn(2, size + 1, device=device)]
    return values, [torch.linspace(-1, 1, count, device=device) for count in (3, 4)]


def _mod(size, device):
    values = [torch.randint(-99, 99, shape, device=device) for shape in ((size,), (2, size + 1))]
    return values, torch.tensor([7, 10], device=device)


def _fp8(size, device):
    halves = torch.randn(2, size, 3, 64, dtype=torch.bfloat16, device=device)
    return halves[0].clone(), halves[1].clone(), True


def _lookup(size, device):
    weights_offsets = torch.tensor([0, 40], device=device)
    dim_offsets = torch.tensor([0, 4, 12], dtype=torch.int32, device=device)
    tables = (torch.randn(120, device=device), weights_offsets, dim_offsets, 12, 8)
    bags = (torch.randint(10, (6 * size,), device=device), _offsets(2 * size, device))
    return *tables, *bags, 1, 0, False


# Each makes arguments from a size of 5 or more, and a device.
SAMPLES = {
    "asynchronous_complete_cumsum": _cumsum,
    "asynchronous_exclusive_cumsum": _cumsum,
    "asynchronous_inclusive_cumsum": _cumsum,
    "dense_embedding_codegen_forward_unweighted_cuda": _lookup,
    "dense_to_jagged": _to_jagged,
    "dense_to_jagged_forward": _to_jagged,
    "fused_bucketized": _bucketize,
    "fused_cat_fp8": _fp8,
    "fused_uint64_mod": _mod,
    "jagged_to_padded_dense": _to_dense,
    "jagged_to_padded_dense_backward": _to_jagged,
    "jagged_to_padded_dense_forward": _to_dense,
}
# In their first argument.
DIFFERENTIABLE = [name for name in SAMPLES if "jagged" in name]


def first_tensor(nest):
    return nest if isinstance(nest, torch.Tensor) else first_tensor(nest[0])
