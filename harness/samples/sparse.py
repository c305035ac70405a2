"""The samples of the sparse family. Floats are small integers, so that their sums are exact."""

import torch

KEYS, WIDTHS, GROUPS = [["a", "b"], ["c"]], [[4, 8], [3]], [["c", "a"], ["b", "a"]]


def _floats(*sizes, device):
    return torch.randint(-9, 10, sizes, device=device).float()


def _ints(values, device, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=device)


def _threes(*sizes, device):
    return torch.full(sizes, 3, dtype=torch.int32, device=device)


def _offsets(size, device):
    return torch.arange(size + 1, device=device) * 3


def _permute_1d(size, device):
    picks = torch.randint(size, (size + 2,), dtype=torch.int32, device=device)
    values, weights = (_floats(3 * size, device=device) for _ in range(2))
    return picks, _threes(size, device=device), values, weights, 3 * size + 6


def _permute_2d(size, device):
    values, weights = (_floats(6 * size, device=device) for _ in range(2))
    return _ints([1, 0, 1], device), _threes(2, size, device=device), values, weights, 9 * size


def _permute_flat_2d(size, device):
    permute, lengths, values, *rest = _permute_2d(size, device)
    return permute, lengths.flatten().clone(), values, size, *rest


def _select_by_key(size, device):
    picks = torch.randint(size, (size + 2,), device=device)
    values, weights = (_floats(6 * size, device=device) for _ in range(2))
    bags = _threes(2 * size, device=device), _offsets(2 * size, device)
    return values, *bags, picks, size, weights, 6 * size + 12


def _select_by_offsets(size, device):
    picks = torch.randint(size, (size + 2,), device=device)
    ends = (_offsets(count, device)[1:].clone() for count in (size, size + 2))
    return _floats(3 * size, 8, device=device), picks, *ends, 3 * size + 6


def _expand(size, device):
    offsets = (_offsets(size, device) for _ in range(2))
    return torch.randperm(size, device=device), *offsets, 3 * size


def _bucketize(size, device):
    ids, weights = torch.randint(99, (6 * size,), device=device), _floats(6 * size, device=device)
    return _threes(2 * size, device=device), ids, True, True, _ints([9, 30], device), 4, weights


def _unique(size, device):
    tables = _ints([0, 9, 20], device), _ints([0, 1, 2], device)
    return *tables, _offsets(2 * size, device), torch.randint(9, (6 * size,), device=device)


def _permute_pooled(size, device):
    lists = [0, 4, 12, 15], [2, 0, 1], [0, 3, 7, 15], [1, 2, 0]
    return _floats(size, 15, device=device), *(_ints(each, device) for each in lists)


def _pooled(size, device):
    return [_floats(size, sum(widths), device=device) for widths in WIDTHS]


def _permute_multi(size, device):
    rows = [[1, 0, 0, 0, 3, 0], [0, 0, 0, 3, 4, 3], [0, 1, 4, 0, 8, 0], [0, 1, 0, 8, 4, -4]]
    tables = (_ints(each, device, torch.int32) for each in (rows, [12, 3], [7, 12]))
    return _pooled(size, device), *tables, [7, 12]


def _group_select(size, device):
    picks = [torch.randint(size, (size + 2,), device=device) for _ in range(2)]
    return _pooled(size, device), picks


def _batch_select(size, device):
    picks = torch.randint(size, (2 * size + 4,), device=device)
    return _floats(15 * size, device=device), picks, [size + 2] * 2, [size] * 2, [12, 3], True


DIFFERENTIABLE = {
    "batch_index_select_dim0": _batch_select,
    "group_index_select_dim0": _group_select,
    "jagged_index_select_2d_forward_v2": _select_by_offsets,
    "keyed_jagged_index_select_dim1": _select_by_key,
    "permute_1D_sparse_data": _permute_1d,
    "permute_2D_sparse_data": _permute_2d,
    "permute_2D_sparse_data_input1D": _permute_flat_2d,
    "permute_multi_embedding": _permute_multi,
    "permute_pooled_embs": _permute_pooled,
    "permute_pooled_embs_auto_grad": _permute_pooled,
    "permute_pooled_embs_auto_grad_split": _permute_pooled,
    "permute_pooled_embs_split": _permute_pooled,
    "regroup_keyed_tensor": lambda *args: (_pooled(*args), KEYS, WIDTHS, GROUPS),
}
SAMPLES = {
    **DIFFERENTIABLE,
    "block_bucketize_sparse_features": _bucketize,
    "block_bucketize_sparse_features_inference": lambda *args: (
        *_bucketize(*args),
        None,
        -1,
        None,
        True,
    ),
    "expand_into_jagged_permute": _expand,
    "invert_permute": lambda size, device: (torch.randperm(size, device=device),),
    "jagged_unique_indices": _unique,
    "kt_regroup_arguments": lambda *args: (_pooled(*args)[0], KEYS, WIDTHS, GROUPS),
    "segment_sum_csr": lambda size, on: (2, _offsets(size, on), _floats(6 * size, device=on)),
}
