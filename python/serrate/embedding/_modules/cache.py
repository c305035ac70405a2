"""A module's row cache at work.

The tags alone say where a row is, and every pass reads them when it runs. So no result depends on
what was prefetched, or when: a row that the cache lacks is used in its table.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from serrate._native import embedding as native
from serrate.embedding._modules import ops
from serrate.embedding._modules.cache_plan import CachePlan
from serrate.embedding._modules.cache_stats import Statistics
from serrate.embedding._modules.layout import Layout
from serrate.embedding._modules.ops import Batch, CacheArgs, LayoutArgs, Located, Store, Usage
from serrate.embedding._modules.optimizers import FusedOptimizer
from serrate.embedding._modules.storage import version_of
from serrate.embedding._modules.stream_order import StreamOrder
from serrate.embedding._modules.tracing import is_repeated_pass
from serrate.embedding._modules.watched import unwatched
from serrate.embedding._ops.cache import look_up, seed_for

#: Each use of a cache holds it. All share it, so that an op on the tables of two cannot deadlock.
LOCK = threading.RLock()
#: A pin lapses after this many later batches, so a forgotten one cannot freeze the cache.
MAX_PINS = 100
#: This many locations of a checkpoint's cache are on the GPU at a time.
_LOADED_AT_ONCE = 2**18

_caches: "weakref.WeakSet[Cache]" = weakref.WeakSet()


def flush_every_cache() -> None:
    """Serves a caller that hands views of the tables straight to C++, where none is watched."""
    for cache in list(_caches):
        cache.flush()


@dataclass(eq=False)
class Pin:
    """Keeps a batch's rows in the cache until its update, or until nobody holds it."""

    batch_number: int
    is_released: bool = False


class CachedFeatures(NamedTuple):
    """The features of a lookup as the cache sees them."""

    layout: LayoutArgs
    is_cached: Tensor

    @classmethod
    def of(cls, layout: Layout, device: torch.device) -> "CachedFeatures":
        is_cached = layout.per_feature([row >= 0 for row in layout.cache_keys.first_keys])
        return cls(
            layout.on_device(device, layout.cache_keys), torch.tensor(is_cached, device=device)
        )

    def rows_of(self, batch: Batch) -> Tensor:
        return ops.cached_rows(self.layout, batch, self.is_cached)


class Cache:
    """It watches the tables, and lives as long as any view of them. It is never saved."""

    def __init__(self, plan: CachePlan, optimizer: FusedOptimizer | None) -> None:
        """Without an optimizer, rows are written back rounded to the nearest."""
        self.plan, self._optimizer, self._num_batches = plan, optimizer, 0
        self._buffers: dict[str, weakref.ref[Tensor]] = {}
        self._device: torch.device | None = None
        self._prefetched: deque[Pin] = deque(maxlen=MAX_PINS)
        self._pins: deque[weakref.ref[Pin]] = deque(maxlen=MAX_PINS)
        self._is_flushed, self._has_updates = True, False
        #: The host is not told when a CUDA graph fills the cache again.
        self._is_in_a_graph = False
        _caches.add(self)

    @property
    def is_bound(self) -> bool:
        return bool(self._buffers)

    def bind(self, buffer_named: Callable[[str], Tensor], statistics: Statistics | None) -> None:
        """Takes over the module's buffers. It starts empty, and trusts nothing that they hold."""
        plan, layout, self._statistics = self.plan, self.plan.layout, statistics
        bound: dict[str, weakref.ref[Tensor]] = {}

        def bind(name: str) -> Tensor:
            bound[name] = weakref.ref(buffer := buffer_named(name))
            return unwatched(buffer)

        parts = "weights", *plan.states
        self._store = store = Store(
            first_rows=bind("cache_hash_size_cumsum"),
            feature_of_row=bind("cache_index_table_map"),
            dim_offsets=bind("D_offsets"),
            tables=[bind(f"{part}_uvm") for part in parts],
            starts=[bind(f"{part}_offsets") for part in parts],
            cached=[bind("lxu_cache_weights"), *(bind(f"_cache_{state}") for state in plan.states)],
            tags=bind("lxu_cache_state"),
        )
        self._usage = Usage(
            changed=bind("_cache_changed"),
            stamps=bind("_cache_stamps" if plan.is_lfu else "lxu_state"),
            clock=bind("_cache_clock"),
            counts=bind("lxu_state") if plan.is_lfu else None,
        )
        # A captured graph has the addresses of these, so they stay while the device does.
        if (device := store.tags.device) != self._device:
            self._features = CachedFeatures.of(layout, device)
            self._first_rows = torch.tensor(layout.cache_keys.first_keys, device=device)
            self._device, self._order = device, StreamOrder(device)
        cached = {f"cached_{part}": rows for part, rows in zip(parts, store.cached, strict=True)}
        self._for_backward = CacheArgs(store.tags, self._first_rows, self._usage.changed, **cached)
        plan.fill_with_features(store.feature_of_row)
        self._buffers = bound
        self.forget()

    def unbind(self) -> None:
        """Lets go of the buffers of a module that has moved to `meta`."""
        self._buffers = {}
        for name in ("_store", "_usage", "_for_backward", "_statistics"):
            vars(self).pop(name, None)

    def check_is_bound_to(self, buffer_named: Callable[[str], Tensor]) -> None:
        for name, ours in self._buffers.items():
            if buffer_named(name) is not ours():
                raise RuntimeError(
                    f"{name} has been replaced, but the row cache belongs to the old one. Use "
                    "load_state_dict or setattr, or write through split_embedding_weights()"
                )

    def is_bound_to(self, name: str, buffer: Tensor) -> bool:
        return name in self._buffers and self._buffers[name]() is buffer

    def prefetch(self, batch: Batch) -> None:
        with self._in_use():
            rows = self._features.rows_of(batch)
            self._prefetched.append(self._take_in(rows, batch, self._seed()))

    @contextmanager
    def for_forward(
        self, batch: Batch, features: CachedFeatures | None = None
    ) -> Iterator[tuple[Located, Pin | None]]:
        """Gives the lookup the batch's rows, and the batch its pin.

        A lookup that reads only some of the module's features passes those.
        """
        with self._in_use():
            # Every pass draws a seed, or a repeated one would change a later dropout's mask.
            rows, seed = (features or self._features).rows_of(batch), self._seed()
            if is_repeated_pass():
                pin = None
            elif self._prefetched:
                pin = self._prefetched.popleft()
            else:
                pin = self._take_in(rows, batch, seed)
            yield Located(self._store.cached[0], self._locations_of(rows)), pin

    @contextmanager
    def for_backward(self, pin: Pin | None) -> Iterator[CacheArgs]:
        """Gives the backward ops the cache, and then releases `pin`."""
        with self._in_use():
            # An empty cache takes no update.
            self._has_updates = not self._is_flushed or self._is_in_a_graph
            yield self._for_backward
        if pin is not None:
            pin.is_released = True

    @contextmanager
    def around_use(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """While the block runs, the tables have every update, and no lookup runs."""
        with LOCK:
            self.flush()
            device = self._device
            is_on_gpu = device is not None and device.type == "cuda"
            if is_on_gpu and any(each.is_cpu for each in tensors):
                torch.cuda.current_stream(device).synchronize()
            yield

    def hand_over(self) -> None:
        """Makes the current stream wait for the cache, and the cache's next use for that stream."""
        with LOCK:
            if self.is_bound:
                self._order.begin()

    def flush(self) -> None:
        """Writes back what has changed, and empties the cache: the caller may write the tables."""
        with LOCK:
            if not self.is_bound:
                return
            self._order.begin()
            self._check_tags()
            if not self._is_flushed or self._is_in_a_graph or self._order.is_capturing():
                changed = self._store.tags.masked_fill(self._usage.changed == 0, -1)
                ops.write_back(self._store._replace(tags=changed), self._seed())
                self.forget()

    # Only this mode may write the buffers of a module that was made in it.
    @torch.inference_mode()
    def forget(self) -> None:
        """Empties the cache, and writes nothing back."""
        if not self.is_bound:
            return
        # If this is interrupted, the next use finds the wrong version and repeats it.
        self._is_flushed, self._has_updates, self._version_of_tags = True, False, -1
        self._store.tags.fill_(-1)
        self._usage.changed.zero_()
        # FBGEMM's clock starts anew, so it would take the stamps of a checkpoint for the latest.
        self._usage.stamps.zero_()
        self._version_of_tags = version_of(self._store.tags)

    @torch.inference_mode()
    def forget_counts(self) -> None:
        if self.is_bound and self._usage.counts is not None:
            self._usage.counts.zero_()

    def write_back_saved(self, tags: Tensor | None, rows: Tensor | None) -> None:
        """Writes a checkpoint's cached rows to their tables. Its cache may have any size."""
        if not self.is_bound or tags is None or rows is None or tags.is_meta or rows.is_meta:
            return
        # Tags that a loader has merely allocated repeat a row, or name none.
        held = tags[tags != -1]
        if len(held.unique()) != len(held) or not held.lt(self.plan.num_rows).all():
            return
        store, device = self._store, self._store.tags.device
        store = store._replace(tables=store.tables[:1], starts=store.starts[:1])
        chunks = zip(
            tags.split(_LOADED_AT_ONCE // native.WAYS), rows.split(_LOADED_AT_ONCE), strict=True
        )
        for some_tags, some_rows in chunks:
            if some_tags.ge(0).any():
                cached = [some_rows.to(device).contiguous()]
                ops.write_back(store._replace(cached=cached, tags=some_tags.to(device)), None)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with LOCK, self._order.use():
            self._check_tags()
            self._is_in_a_graph |= self._order.is_capturing()
            yield

    def _check_tags(self) -> None:
        """Whoever copies or averages all buffers writes the tags too."""
        if version_of(self._store.tags) != self._version_of_tags:
            if self._has_updates:
                raise RuntimeError(
                    "lxu_cache_state has been overwritten while the row cache held rows, whose "
                    "updates are lost. Call flush() before you write it, and load a checkpoint now"
                )
            self.forget()

    def _locations_of(self, rows: Tensor, stats: Tensor | None = None) -> Tensor:
        locations = torch.empty_like(rows, dtype=torch.int32)
        look_up(rows, self._store.tags, self.plan.num_rows, stats, None, locations)
        return locations

    def _seed(self) -> Tensor | None:
        store, optimizer = self._store, self._optimizer
        is_stochastic = optimizer is not None and optimizer.args.stochastic_rounding
        return seed_for(store.tables[0], store.cached[0].dtype, is_stochastic)

    @torch.inference_mode()
    def _take_in(self, rows: Tensor, batch: Batch, seed: Tensor | None) -> Pin:
        self._num_batches += 1
        self._usage.clock.add_(1)
        self._is_flushed = False
        if self._statistics is None:
            ops.populate(self._store, self._usage, rows, self._num_held(), seed, None)
        else:
            with self._statistics.of_batch(
                rows, self.plan.num_rows, batch, self._locations_of
            ) as stats:
                ops.populate(self._store, self._usage, rows, self._num_held(), seed, stats)
        self._pins.append(weakref.ref(pin := Pin(self._num_batches)))
        return pin

    def _num_held(self) -> int:
        """Returns how many batches ago the oldest pin that still holds was made."""
        while self._pins:
            if (pin := self._pins[0]()) is not None and not pin.is_released:
                return self._num_batches - pin.batch_number
            self._pins.popleft()
        return 0
