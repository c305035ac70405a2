"""The modules' private ops. `_tbe/lookup.py` ties the backward ones to the forward one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from serrate._ops.embedding.lookup import fake_output
from serrate._registry import python_op, traceable_op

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
    total_dim, max_dim, *_, pooling = shape
    if segments:
        dtype = fake_output(device_weights, 0, 0, 0, output_dtype).dtype
        return ids.new_empty(vbe_output_size if vbe_output is None else 0, dtype=dtype)
    if pooling == _UNPOOLED:
        return fake_output(device_weights, ids.numel(), max_dim, 1, output_dtype)
    num_features = features.shape[1] - 1
    batch_size = (offsets.numel() - 1) // num_features
    return fake_output(device_weights, batch_size, total_dim, num_features, output_dtype)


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


look_up_rows = traceable_op("_embedding_forward", _fake_forward)
lay_out_segments = traceable_op("_embedding_forward__segments", _fake_segments)
# Or the compiler would put it off until the backward pass, when the learning rate may have changed.
new_step = traceable_op("_embedding_forward__step", _fake_step, is_ordered=True)
dense_gradient = traceable_op(
    "_embedding_backward__dense", lambda *args: args[-1].new_empty(args[-1].shape)
)
sparse_gradient = traceable_op("_embedding_backward__sparse", _fake_sparse)
# The update is invisible to tracing, which would drop it, or move it before the rows are read.
update_rows = traceable_op("_embedding_backward__update", lambda *args: None, is_ordered=True)
sample_weight_gradients = traceable_op(
    "_embedding_backward__sample_weights", _fake_sample_weights, is_ordered=True
)


def seed_for(tables: Tensor, source: torch.dtype, is_stochastic: bool) -> Tensor | None:
    """Only if rows of the dtype `source` can lose bits when they are stored in `tables`."""
    if not is_stochastic or tables.dtype in (torch.float32, source):
        return None
    return torch.randint(2**62, (1,), device=tables.device)


def is_repeated_pass() -> bool:
    """Activation checkpointing reruns a forward pass inside backward."""
    return torch._C._current_graph_task_id() != -1


@python_op(
    "_embedding_forward__counted_step(Tensor settings, Tensor(a!) iter) -> Tensor", _fake_step
)
def counted_step(settings: Tensor, count: Tensor) -> Tensor:
    """A repeated forward pass is no new step.

    This is an op so that a compiled forward pass asks each time that it runs.
    """
    return new_step(settings, count, not is_repeated_pass())
