"""The private ops that only this package calls. `embedding/_modules/ops.py` has the others."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from serrate._core.registry import traceable_op
from serrate._core.structures import structured_op
from serrate._native import embedding as native
from serrate.embedding._modules.ops import Batch, CacheArgs, Gradient, LayoutArgs
from serrate.embedding.enums import PoolingMode


class Entries(NamedTuple):
    """Each id's key, and where its gradient is, as in Rust's `EntriesArgs`."""

    keys: Tensor
    sources: Tensor


class OwnParts(NamedTuple):
    """The tensors that an update writes, as in Rust's `OwnPartsArgs`."""

    uvm_weights: Tensor
    own_weights: Sequence[Tensor]
    own_momentum1: Sequence[Tensor]
    own_momentum2: Sequence[Tensor]
    is_on_host: bool


class Settings(NamedTuple):
    """The hyper-parameters of the next step, as in Rust's `SettingsArgs`."""

    num_steps: Tensor
    learning_rate: float = 0.0
    eps: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    weight_decay: float = 0.0
    l2_decay: float = 0.0
    momentum: float = 0.0
    eta: float = 0.0
    nesterov: bool = False


class KeyedTables(NamedTuple):
    """Each list has an entry for each keyed table of a lookup, as in Rust's `KeyedArgs`."""

    indexes: Sequence[Tensor]
    counters: Sequence[Tensor]
    reports: Sequence[Tensor]
    weights: Sequence[Tensor]
    max_rows: Sequence[int]
    min_counts: Sequence[int]
    num_sent: Sequence[int]
    init_ranges: Sequence[float]


def key_dtype(layout: LayoutArgs) -> torch.dtype:
    return torch.int32 if layout.num_rows < 2**31 else torch.int64


def _fake_join(
    ids: Sequence[Tensor],
    offsets: Sequence[Tensor | None],
    bases: Sequence[int],
    batch_size: int,
    padding: int | None,
    flag: Tensor,
) -> tuple[Tensor, Tensor]:
    dtype = torch.int32 if all(each.dtype == torch.int32 for each in ids) else torch.int64
    joined = flag.new_empty(sum(each.numel() for each in ids), dtype=dtype)
    return joined, flag.new_empty(len(ids) * batch_size + 1)


join_rows = traceable_op("_quantized_lookup__join", _fake_join)


@structured_op("_embedding_forward__join")
def join(
    ids: Sequence[Tensor],
    offsets: Sequence[Tensor | None],
    bases: Sequence[int],
    batch_size: int,
    padding: int | None,
    flag: Tensor,
    id_rules: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    are_unsound = None if id_rules is None else flag.new_empty(len(ids), dtype=torch.bool)
    return *_fake_join(ids, offsets, bases, batch_size, padding, flag), are_unsound


@structured_op("_embedding_forward__mean_factors")
def mean_factors(
    indices: Tensor, offsets: Tensor, is_mean: Tensor, id_rules: Tensor | None
) -> Tensor:
    return indices.new_empty(indices.shape, dtype=torch.float32)


@structured_op("_embedding_backward__entries")
def entries(
    layout: LayoutArgs, batch: Batch, gradient_stride: int, is_trained: Tensor | None
) -> tuple[Tensor, Tensor]:
    ids = batch.indices
    has_factors = batch.per_sample_weights is not None or batch.pooling_mode == PoolingMode.MEAN
    sources = ids.new_empty(ids.shape, dtype=torch.int64 if has_factors else torch.int32)
    return ids.new_empty(ids.shape, dtype=key_dtype(layout)), sources


@structured_op("_embedding_backward__sorted")
def sort(layout: LayoutArgs, entries: Entries) -> tuple[Tensor, Tensor]:
    keys, sources = entries
    return torch.empty_like(keys, dtype=key_dtype(layout)), torch.empty_like(sources)


@structured_op("_embedding_backward__squares")
def squares(layout: LayoutArgs, entries: Entries, grad_output: Tensor) -> Tensor:
    return torch.empty_like(entries.keys, dtype=torch.float32)


@structured_op("_embedding_backward__next_step")
def next_step(settings: Settings) -> Tensor:
    return settings.num_steps.new_empty(native.STEP_LEN, dtype=torch.float32)


@structured_op("_embedding_backward__apply")
def apply(
    layout: LayoutArgs,
    entries: Entries,
    gradient: Gradient,
    parts: OwnParts,
    cache: CacheArgs,
    optimizer: int,
    seed: Tensor | None,
) -> None: ...


@structured_op("_keyed_table__rows")
def keyed_rows(
    tables: KeyedTables,
    indices: Tensor,
    offsets: Tensor,
    id_rules: Tensor,
    are_unsound: Tensor | None,
    step: Tensor | None,
) -> Tensor:
    return indices.new_empty(indices.shape)


@structured_op("_keyed_table__insert")
def insert_keys(index: Tensor, entries: Tensor) -> None: ...


find_keys = traceable_op(
    "_keyed_table__find", lambda index, ids: ids.new_empty(ids.shape, dtype=torch.int64)
)
