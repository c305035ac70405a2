"""Valid calls of RecIS's ragged ops. Their sums are exact, so both devices give the same bits."""

import torch

from harness.tensors import exact


def _offsets(size, device, length=3):
    return torch.arange(size + 1, device=device) * length


def _ids(count, below, device):
    return torch.randint(below, (count,), device=device)


def _settings(device):
    return [torch.tensor(each, device=device) for each in ([2, 4], [True, False], [False, True])]


def _cutoff(size, device):
    sizes = size, size + 1
    values = [exact(3 * each, device=device) for each in sizes]
    return values, [_offsets(each, device) for each in sizes], *_settings(device)


def _cutoff_3d(size, device):
    sizes = size, size + 1
    values = [exact(6 * each, device=device) for each in sizes]
    outer, inner = [_offsets(n, device) for n in sizes], [_offsets(3 * n, device, 2) for n in sizes]
    return values, outer, inner, *_settings(device)


def _cross(size, device):
    def side(length):
        count = length * size
        return _ids(count, 4, device), _offsets(size, device, length), exact(count, device=device)

    return *side(2), *side(3)


def _table(size, device):
    return exact(size + 2, 4, device=device)


def _entries(size, device):
    return exact(3 * size, device=device), _ids(3 * size, size + 2, device)


def _pool(size, device):
    return _table(size, device), *_entries(size, device), _offsets(size, device), "sum"


def _pool_backward(size, device):
    grad = exact(size, 4, device=device)
    return grad, *_entries(size, device), _offsets(size, device), size + 2, "sum"


def _segment_sum(size, device):
    return _table(size, device), *_entries(size, device), _ids(3 * size, size, device), size


def _segment_mean(size, device):
    """Each segment's weights add up to a power of two."""
    weights = torch.tensor([1.0, 2, 5], device=device).repeat(size)
    return _table(size, device), weights, torch.arange(3 * size, device=device) // 3, size


def _tiled_entries(size, device):
    return _ids(6 * size + 3, size + 2, device), _offsets(2 * size + 1, device)


def _sides(device):
    return torch.tensor([False, True], device=device)


def _tile(size, device):
    entries = _tiled_entries(size, device)
    return [size, size + 1], [2, 4], *entries, _table(size, device), _sides(device)


def _tile_back(size, device):
    features = [0, 0, 0, size, 2 * size, 2, 2 * size + 1, 6 * size + 4, 4]
    return (
        torch.tensor(features, device=device),
        [size + 2, 2, size + 1, 2],
        *_tiled_entries(size, device),
        exact(6 * size + 4, 4, device=device),
        _sides(device),
    )


def _merge(size, device):
    offsets = [_offsets(size, device), _offsets(size + 1, device, 2)]
    return offsets, torch.tensor([3 * size, 2 * size + 2], device=device)


def _to_dense(size, device):
    return (
        exact(6 * size, device=device),
        [_offsets(size, device), _offsets(3 * size, device, 2)],
        -1,
    )


def _to_ragged(size, device):
    return torch.randint(2, (size, 4), device=device), True, torch.tensor([0], device=device)


def _bucketize(size, device):
    return exact(size, 2, device=device), torch.linspace(-4, 4, 3, device=device)


DIFFERENTIABLE = {
    "fused_ragged_cutoff": _cutoff,
    "fused_ragged_cutoff_2D": _cutoff,
    "fused_ragged_cutoff_3D": _cutoff_3d,
    "gather": lambda size, on: (_ids(3 * size, size + 2, on), _table(size, on)),
    "ragged_tile": _tile,
    "ragged_tile_back": _tile_back,
    "ragged_to_dense": _to_dense,
    "segment_mean": _segment_mean,
    "segment_reduce_backward": _pool_backward,
    "segment_reduce_forward": _pool,
    "segment_sum": _segment_sum,
}
SAMPLES = DIFFERENTIABLE | {
    "bucketize_op": _bucketize,
    "dense_to_ragged": _to_ragged,
    "feature_cross_ragged": _cross,
    "gen_segment_indices_by_offset": lambda *args: (_offsets(*args),),
    "ids_partition": lambda size, on: (_ids(3 * size, size, on) * -40_503, 3),
    "merge_offsets": _merge,
    "uint64_mod": lambda size, on: (_ids(size, 99, on) - 50, 7),
}
_CUTOFFS = [name for name in SAMPLES if "cutoff" in name]
UNSIZED = [
    *_CUTOFFS,
    "dense_to_ragged",
    "feature_cross_ragged",
    "gen_segment_indices_by_offset",
    "ids_partition",
    "ragged_to_dense",
]
MAY_STAY_ON_CPU = dict.fromkeys(_CUTOFFS, 3) | {"dense_to_ragged": 1, "merge_offsets": 1}
