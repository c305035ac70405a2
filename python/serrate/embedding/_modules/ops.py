"""The modules' private ops. `call.py` ties the backward ones to the forward one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from serrate._core.registry import native_op, python_op
from serrate._core.torch_internals import current_pass_number
from serrate.embedding._ops.lookup import fake_output

_UNPOOLED = 2
_NUM_BIAS_CORRECTIONS = 2


def _fake_forward(
    device_weights: Tensor,
    host_weights: Tensor,
    features: Tensor,
    shape: Sequence[int],
    ids: Tensor,
    offsets: Tensor,
    segments: Sequence[Tensor],
    sample_weights: Tensor | None,
    output_dtype: int,
    vbe_output_size: int,
    vbe_output: Tensor | None,
    *reporting: Any,
) -> Tensor:
    size = vbe_output_size if vbe_output is None else 0
    return fake_result(device_weights, features, shape, ids, offsets, segments, output_dtype, size)


def fake_result(
    weights: Tensor,
    features: Tensor,
    shape: Sequence[int],
    ids: Tensor,
    offsets: Tensor,
    segments: Sequence[Tensor],
    output_dtype: int,
    vbe_output_size: int,
) -> Tensor:
    total_dim, max_dim, *_, pooling = shape
    if segments:
        return ids.new_empty(
            vbe_output_size, dtype=fake_output(weights, 0, 0, 0, output_dtype).dtype
        )
    if pooling == _UNPOOLED:
        return fake_output(weights, ids.numel(), max_dim, 1, output_dtype)
    num_features = features.shape[1] - 1
    batch_size = (offsets.numel() - 1) // num_features
    return fake_output(weights, batch_size, total_dim, num_features, output_dtype)


def _fake_segments(offsets: Tensor, batch_sizes: Sequence[int], dims: Any) -> tuple[Tensor, ...]:
    sizes = len(batch_sizes) + 1, len(batch_sizes)
    return tuple(offsets.new_empty(size, dtype=torch.int64) for size in sizes)


def _fake_step(settings: Tensor, *rest: Any) -> Tensor:
    return settings.new_empty(len(settings) + _NUM_BIAS_CORRECTIONS)


def _fake_sparse(*args: Any) -> tuple[Tensor, Tensor]:
    weights, count, _ = args[-3:]
    count = torch.library.get_ctx().new_dynamic_size() if count is None else count
    return weights.new_empty(count, dtype=torch.int64), weights.new_empty(count, weights.shape[1])


def _fake_sample_weights(*args: Any) -> Tensor:
    ids = args[5]
    return ids.new_empty(ids.shape, dtype=torch.float32)


def _fake_kept_rows(
    tables: Tensor, features: Tensor, shape: Sequence[int], ids: Tensor, *rest: Any
) -> Tensor:
    _, max_dim, *_ = shape
    return ids.new_empty(ids.numel(), max_dim, dtype=torch.float32)


def _fake_cached_rows(features: Tensor, shape: list[int], ids: Tensor, *rest: Any) -> Tensor:
    _, _, num_rows, *_ = shape
    return ids.new_empty(ids.shape, dtype=torch.int32 if num_rows < 2**31 else torch.int64)


look_up_rows = native_op("_embedding_forward", _fake_forward)
native_op("_embedding_forward__segments", _fake_segments)
new_step = native_op("_embedding_forward__step", _fake_step)
dense_gradient = native_op(
    "_embedding_backward__dense", lambda *args: args[-1].new_empty(args[-1].shape)
)
sparse_gradient = native_op("_embedding_backward__sparse", _fake_sparse)
kept_rows = native_op("_embedding_backward__kept_rows", _fake_kept_rows)
# A compiler that traces an exported program's backward pass would drop the update, or move it.
update_rows = native_op("_embedding_backward__update", lambda *args: None, is_ordered=True)
sample_weight_gradients = native_op(
    "_embedding_backward__sample_weights", _fake_sample_weights, is_ordered=True
)
cached_rows = native_op("_embedding_forward__cached_rows", _fake_cached_rows)
populate = native_op("_embedding_forward__populate", lambda *args: None)
write_back = native_op("_embedding_forward__write_back", lambda *args: None)


def is_repeated_pass() -> bool:
    """Activation checkpointing reruns a forward pass inside backward."""
    return current_pass_number() != -1


@python_op(
    "_embedding_forward__counted_step(Tensor settings, Tensor(a!) iter) -> Tensor", _fake_step
)
def _counted_step(settings: Tensor, count: Tensor) -> Tensor:
    """Programs in the first stored format call this in their forward pass."""
    return new_step(settings, count, True)
