"""The modules' private ops, and the named tuples that they take.

Each tuple has the fields of the Rust `structure!` that its docstring names, which explains them.
The body of each op is its fake kernel.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from serrate._core.registry import native_op
from serrate._core.structures import structured_op
from serrate.embedding._ops.lookup import fake_output
from serrate.embedding.enums import PoolingMode, SparseType


class LayoutArgs(NamedTuple):
    """A layout on its device, as in Rust's `LayoutArgs`."""

    descriptors: Tensor
    dim_offsets: Tensor
    precision: int
    total_dim: int
    max_dim: int
    num_rows: int
    max_rows_in_turn: int
    is_in_fours: bool


class Batch(NamedTuple):
    """The ids of one call, as in Rust's `BatchArgs`."""

    indices: Tensor
    offsets: Tensor
    per_sample_weights: Tensor | None
    first_bags: Tensor | None
    output_starts: Tensor | None
    output_size: int
    is_placed: bool
    pooling_mode: int
    reports_faults: bool

    def tensors(self) -> tuple[Tensor | None, ...]:
        return (
            self.indices,
            self.offsets,
            self.per_sample_weights,
            self.first_bags,
            self.output_starts,
        )

    def scalars(self) -> tuple[int, bool, int, bool]:
        return self.output_size, self.is_placed, self.pooling_mode, self.reports_faults

    @classmethod
    def of(cls, tensors: Sequence[Tensor | None], scalars: Sequence[int]) -> "Batch":
        return cls._make((*tensors, *scalars))


class Weights(NamedTuple):
    """The buffers that a lookup reads, as in Rust's `WeightsArgs`."""

    dev_weights: Tensor
    uvm_weights: Tensor
    own_weights: Sequence[Tensor] = ()


class Parts(NamedTuple):
    """The buffers that an update writes, as in Rust's `PartsArgs`."""

    dev_weights: Tensor
    uvm_weights: Tensor
    dev_momentum1: Tensor | None = None
    uvm_momentum1: Tensor | None = None
    dev_momentum2: Tensor | None = None
    uvm_momentum2: Tensor | None = None


class Located(NamedTuple):
    """Copies of rows that override their tables', as in Rust's `LocatedArgs`."""

    located_rows: Tensor | None = None
    locations: Tensor | None = None


class Report(NamedTuple):
    """What becomes of a batch's faults, as in Rust's `ReportArgs`."""

    is_fatal: bool
    fault_count: Tensor | None
    fault_flag: Tensor | None


class Gradient(NamedTuple):
    """The gradient of a lookup's output, as in Rust's `GradientArgs`."""

    grad_output: Tensor
    step: Tensor | None


class CacheArgs(NamedTuple):
    """The row cache as the backward pass searches it, as in Rust's `CacheArgs`."""

    tags: Tensor | None = None
    first_rows: Tensor | None = None
    changed: Tensor | None = None
    cached_weights: Tensor | None = None
    cached_momentum1: Tensor | None = None
    cached_momentum2: Tensor | None = None


class Store(NamedTuple):
    """The cached tables and their cache, as in Rust's `StoreArgs`."""

    first_rows: Tensor
    feature_of_row: Tensor
    dim_offsets: Tensor
    tables: list[Tensor]
    starts: list[Tensor]
    cached: list[Tensor]
    tags: Tensor


class Usage(NamedTuple):
    """The cache's record of use, as in Rust's `UsageArgs`."""

    changed: Tensor
    stamps: Tensor
    clock: Tensor
    counts: Tensor | None


NOT_LOCATED, NO_CACHE = Located(), CacheArgs()


def output_like(
    batch: Batch,
    dim_offsets: Tensor | Sequence[int],
    total_dim: int,
    max_dim: int,
    output_dtype: int,
) -> Tensor:
    """Allocates a lookup's result. It is empty if the caller has given a buffer."""
    like, num_features = batch.indices.new_empty(0, dtype=torch.float32), len(dim_offsets) - 1
    if batch.first_bags is not None:
        return like.new_empty(
            0 if batch.is_placed else batch.output_size,
            dtype=fake_output(like, 0, 0, 0, output_dtype).dtype,
        )
    if batch.pooling_mode == PoolingMode.NONE:
        return fake_output(like, batch.indices.numel(), max_dim, 1, output_dtype)
    batch_size = (batch.offsets.numel() - 1) // num_features
    return fake_output(like, batch_size, total_dim, num_features, output_dtype)


@structured_op("_embedding_forward__lookup")
def look_up(
    layout: LayoutArgs,
    batch: Batch,
    weights: Weights,
    cache: Located,
    report: Report,
    output_dtype: int,
    vbe_output: Tensor | None,
) -> Tensor:
    return output_like(batch, layout.dim_offsets, layout.total_dim, layout.max_dim, output_dtype)


@structured_op("_embedding_forward__cached_rows")
def cached_rows(layout: LayoutArgs, batch: Batch, is_cached: Tensor) -> Tensor:
    dtype = torch.int32 if layout.num_rows < 2**31 else torch.int64
    return batch.indices.new_empty(batch.indices.shape, dtype=dtype)


@structured_op("_embedding_forward__populate")
def populate(
    store: Store,
    usage: Usage,
    rows: Tensor,
    num_held: int,
    seed: Tensor | None,
    stats: Tensor | None,
) -> None: ...


@structured_op("_embedding_forward__write_back")
def write_back(store: Store, seed: Tensor | None) -> None: ...


# A compiler that traces an exported program's backward pass would drop the update, or move it.
@structured_op("_embedding_backward__update", is_ordered=True)
def update(
    layout: LayoutArgs,
    batch: Batch,
    gradient: Gradient,
    parts: Parts,
    cache: CacheArgs,
    optimizer: int,
    seed: Tensor | None,
    is_trained: Tensor | None,
) -> None: ...


@structured_op("_embedding_backward__sample_weights", is_ordered=True)
def sample_weight_gradients(
    layout: LayoutArgs,
    batch: Batch,
    gradient: Gradient,
    weights: Weights,
    cache: CacheArgs,
    kept: Located,
    feature_requires_grad: Tensor | None,
) -> Tensor:
    return batch.indices.new_empty(batch.indices.shape, dtype=torch.float32)


@structured_op("_embedding_backward__dense")
def dense_gradient(layout: LayoutArgs, batch: Batch, gradient: Gradient, weights: Tensor) -> Tensor:
    return weights.new_empty(weights.shape, dtype=SparseType.from_int(layout.precision).as_dtype())


@structured_op("_embedding_backward__sparse")
def sparse_gradient(
    layout: LayoutArgs,
    batch: Batch,
    gradient: Gradient,
    total_unique_indices: int | None,
    overflow_flag: Tensor,
) -> tuple[Tensor, Tensor]:
    count: Any = total_unique_indices
    count = torch.library.get_ctx().new_dynamic_size() if count is None else count
    keys = batch.indices.new_empty(count, dtype=torch.int64)
    dtype = SparseType.from_int(layout.precision).as_dtype()
    return keys, keys.new_empty(count, layout.max_dim, dtype=dtype)


@structured_op("_embedding_backward__kept_rows")
def kept_rows(layout: LayoutArgs, batch: Batch, weights: Weights, cache: CacheArgs) -> Tensor:
    return batch.indices.new_empty(batch.indices.numel(), layout.max_dim, dtype=torch.float32)


def _fake_segments(offsets: Tensor, batch_sizes: Sequence[int], dims: Any) -> tuple[Tensor, ...]:
    sizes = len(batch_sizes) + 1, len(batch_sizes)
    return tuple(offsets.new_empty(size, dtype=torch.int64) for size in sizes)


native_op("_embedding_forward__segments", _fake_segments)
count_step = native_op(
    "_embedding_backward__count_step", lambda step, count: torch.empty_like(step)
)
