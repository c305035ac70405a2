"""Valid calls of the ops on sequences. Their sums are exact, so both devices give the same bits."""

import torch

from harness.tensors import exact


def _offsets(size, device, length=3):
    return torch.arange(size + 1, device=device) * length


def _lengths(size, device):
    return _offsets(size, device).diff()


def _rows(size, device, *row):
    return exact(3 * size, *row, device=device)


def _softmax(size, device):
    """The exponentials are 0 or 1."""
    return (_rows(size, device, 4) > 0) * 1024.0, _offsets(size, device), 2


def _softmax_backward(size, device):
    return _rows(size, device, 4), _rows(size, device, 4), _offsets(size, device), 2


def _by_dense(size, device):
    return _rows(size, device, 4), _offsets(size, device), exact(size, 4, 6, device=device), 2


def _by_jagged(size, device):
    return _rows(size, device, 4), _rows(size, device, 6), _offsets(size, device), 2


def _parts(size, device):
    return [_offsets(size, device), _offsets(size, device, 2)]


def _concat(size, device):
    return [_rows(size, device, 4), exact(2 * size, 4, device=device)], _parts(size, device)


def _split(size, device):
    return exact(5 * size, 4, device=device), _parts(size, device), [3 * size, 2 * size]


def _starts(size, device):
    return torch.randint(3, (size,), device=device)


def _slice(size, device):
    return _rows(size, device), _lengths(size, device), _starts(size, device), 2


def _slice_forward(size, device):
    target = _lengths(size, device) + 1, _starts(size, device)
    return *_slice(size, device)[:3], *target, 4 * size, 2, True


def _masked_select(size, device):
    return _rows(size, device), _lengths(size, device), _rows(size, device) > 0


def _keys(size, device, *row):
    lengths = torch.stack([each.diff() for each in _parts(size, device)])
    return exact(5 * size, *row, device=device), lengths, [0, 3 * size, 5 * size], [2, 4], -1


def _keys_backward(size, device):
    grads = [exact(size, length, 4, device=device) for length in (2, 3)]
    return size, 4, 5 * size, grads, _parts(size, device), [0, 3 * size, 5 * size]


def _permute(size, device, *row):
    lengths = torch.stack([each.diff() for each in _parts(size, device)])
    return torch.tensor([1, 0, 1], device=device), lengths, exact(5 * size, *row, device=device)


def _requests(size, device):
    """Each has two ads, and there are three features."""
    return _offsets(size, device, 2), 2 * size


def _reorder(size, device, *row):
    offsets = (_offsets(6 * size, device, 2) for _ in range(2))
    return (
        next(offsets),
        exact(12 * size, *row, device=device),
        next(offsets),
        *_requests(size, device),
    )


DIFFERENTIABLE = {
    "index_select_dim0": lambda size, on: (_rows(size, on, 4), _starts(size, on)),
    "jagged_1d_to_truncated_values": lambda *args: (_rows(*args), _lengths(*args), 2),
    "jagged_broadcast": lambda size, on: (exact(size, 4, device=on), _offsets(size, on), 3 * size),
    "jagged_concat": _concat,
    "jagged_dense_bmm": _by_dense,
    "jagged_dense_bmm_forward": _by_dense,
    "jagged_jagged_bmm": _by_jagged,
    "jagged_jagged_bmm_forward": _by_jagged,
    "jagged_reduce": lambda *args: (_rows(*args, 4), _offsets(*args), "sum"),
    "jagged_slice": _slice,
    "jagged_slice_forward": _slice_forward,
    "jagged_softmax": _softmax,
    "jagged_softmax_backward": _softmax_backward,
    "jagged_softmax_forward": _softmax,
    "jagged_split": _split,
    "jagged_truncate": lambda n, on: (_rows(n, on, 4), _offsets(n, on), 2, "last", 2 * n),
    "masked_select_jagged_1d": _masked_select,
    "pack_segments": lambda *args: (_rows(*args, 2, 4), _lengths(*args), 2),
    "pack_segments_backward": lambda n, on: (exact(n, 2, 4, device=on), _lengths(n, on), 3 * n, 2),
    "permute_sequence_embeddings": lambda *args: _permute(*args, 4),
    "permute_sparse_features": _permute,
    "reorder_batched_ad_indices": _reorder,
    "reorder_batched_sequence_embeddings": lambda *args: _reorder(*args, 4),
    "stacked_jagged_1d_to_dense": _keys,
    "stacked_jagged_2d_to_dense": lambda *args: _keys(*args, 4),
    "stacked_jagged_2d_to_dense_backward": _keys_backward,
    "stacked_jagged_2d_to_dense_forward": lambda *args: _keys(*args, 4),
}
SAMPLES = DIFFERENTIABLE | {
    "lengths_range": lambda size, on: (_lengths(size, on), [size, 3]),
    "reorder_batched_ad_lengths": lambda n, on: (_starts(6 * n, on), *_requests(n, on)),
    "repeat_arange": lambda *args: (_starts(*args),),
}
UNSIZED = [
    "jagged_1d_to_truncated_values",
    "jagged_slice",
    "masked_select_jagged_1d",
    "permute_sequence_embeddings",
    "permute_sparse_features",
    "repeat_arange",
]
OURS_ALONE = [f"jagged_{name}" for name in ("broadcast", "concat", "reduce", "split", "truncate")]
