"""The row cache of served tables. It is training's, to which a row's bytes are so many float32."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from serrate._native import embedding as native
from serrate.embedding._modules import ops
from serrate.embedding._modules.cache_plan import sets_for
from serrate.embedding._modules.cache_stats import Statistics
from serrate.embedding._modules.offered import require
from serrate.embedding._modules.storage import version_of
from serrate.embedding._modules.stream_order import StreamOrder
from serrate.embedding._ops.cache import look_up
from serrate.embedding._served.layout import Layout, round_up
from serrate.embedding.enums import CacheAlgorithm, EmbeddingLocation

_WORD = torch.float32
_SLOT_ALIGNMENT = 16


class CacheOptions(NamedTuple):
    algorithm: CacheAlgorithm
    load_factor: float
    sets: int
    reserved_memory: float


class RowCache:
    """It only ever holds copies, and forgets them when somebody writes the tables."""

    def __init__(
        self, layout: Layout, table_of: Sequence[int], options: CacheOptions, device: torch.device
    ) -> None:
        are_cached = [each.location == EmbeddingLocation.MANAGED_CACHING for each in layout.specs]
        rows = [
            each.rows * is_cached for each, is_cached in zip(layout.specs, are_cached, strict=True)
        ]
        *first_rows, self.num_rows = 0, *accumulate(rows)
        strides = [
            stride
            for stride, is_cached in zip(layout.strides, are_cached, strict=True)
            if is_cached
        ]
        width, most = round_up(max(strides), _SLOT_ALIGNMENT), native.MAX_DIM * _WORD.itemsize
        require(width <= most, f"a cached row must have at most {most} bytes, got {width}")
        require(
            all(stride % _WORD.itemsize == 0 for stride in layout.strides),
            "with a cached table, row_alignment must be a multiple of 4",
        )
        is_lfu = CacheAlgorithm(options.algorithm) == CacheAlgorithm.LFU
        # A way has a tag, a stamp and a flag, and a row its feature and perhaps a count.
        way_bytes, fixed_bytes = width + 20, self.num_rows * (4 + 8 * is_lfu)
        num_sets = (
            options.sets
            if options.sets > 0
            else sets_for(
                self.num_rows,
                options.load_factor,
                options.reserved_memory,
                device,
                lambda count: fixed_bytes + count * native.WAYS * way_bytes,
            )
        )

        def tensor(values: Sequence[int], dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        features = tensor([*map(list(table_of).index, range(len(rows)))], torch.int32)
        self.first_rows = tensor(
            [*(first_rows[it] if are_cached[it] else -1 for it in table_of), self.num_rows]
        )
        self.feature_of_row = features.repeat_interleave(tensor(rows), output_size=self.num_rows)
        self.tags = zeros(num_sets, native.WAYS) - 1
        self.rows = zeros(num_sets * native.WAYS, width, dtype=torch.uint8)
        self._word_offsets = tensor(
            [0, *accumulate(layout.strides[it] // _WORD.itemsize for it in table_of)]
        )
        self._starts = tensor([layout.starts[it] // _WORD.itemsize for it in table_of])
        self.usage = ops.Usage(
            changed=zeros(num_sets, native.WAYS, dtype=torch.int32),
            stamps=zeros(num_sets, native.WAYS),
            clock=zeros(1),
            counts=zeros(self.num_rows + 1) if is_lfu else None,
        )
        self._lock, self._order = threading.RLock(), StreamOrder(self.tags.device)
        self._source, self._num_prefetched = (0, 0), 0

    def buffers(self) -> dict[str, Tensor]:
        """Returns its tensors by the names that FBGEMM's `state_dict` has."""
        stamps, counts = self.usage.stamps, self.usage.counts
        return {
            "cache_hash_size_cumsum": self.first_rows,
            "cache_index_table_map": self.feature_of_row,
            "lxu_cache_state": self.tags,
            "lxu_cache_weights": self.rows,
            "lxu_state": stamps if counts is None else counts,
        }

    def forget(self) -> None:
        with self._lock, self._order.use():
            self.tags.fill_(-1)
            self.usage.stamps.zero_()
            self._num_prefetched = 0

    def prefetch(self, tables: Tensor, batch: ops.Batch, statistics: Statistics | None) -> None:
        with self._in_use(tables, batch) as rows:
            self._take_in(tables, rows, batch, statistics)
            self._num_prefetched += 1

    @contextmanager
    def holding(
        self, tables: Tensor, batch: ops.Batch, statistics: Statistics | None
    ) -> Iterator[Tensor]:
        """Gives each id's location. The batch has rows for ids, and all are valid or -1."""
        with self._in_use(tables, batch) as rows:
            if self._num_prefetched > 0:
                self._num_prefetched -= 1
            else:
                self._take_in(tables, rows, batch, statistics)
            yield self._locations_of(rows)

    @contextmanager
    def _in_use(self, tables: Tensor, batch: ops.Batch) -> Iterator[Tensor]:
        with self._lock, self._order.use():
            if (source := (tables.data_ptr(), version_of(tables))) != self._source:
                self.forget()
                self._source = source
            yield torch.ops.serrate.linearize_cache_indices(
                self.first_rows, batch.indices, batch.offsets
            )

    def _locations_of(self, rows: Tensor, stats: Tensor | None = None) -> Tensor:
        locations = torch.empty_like(rows, dtype=torch.int32)
        look_up(rows, self.tags, self.num_rows, stats, None, locations)
        return locations

    def _take_in(
        self, tables: Tensor, rows: Tensor, batch: ops.Batch, statistics: Statistics | None
    ) -> None:
        parts = [tables.view(_WORD)], [self._starts], [self.rows.view(_WORD)]
        store = ops.Store(
            self.first_rows, self.feature_of_row, self._word_offsets, *parts, self.tags
        )
        self.usage.clock.add_(1)
        if statistics is None:
            return ops.populate(store, self.usage, rows, 0, None, None)
        with statistics.of_batch(rows, self.num_rows, batch, self._locations_of) as stats:
            ops.populate(store, self.usage, rows, 0, None, stats)
