"""A module's row cache at work.

The tags alone say where a row is, and every pass reads them when its turn comes. So no result
depends on what was prefetched, or when: a row that the cache lacks is used in its table.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from serrate.embedding._modules import ops
from serrate.embedding._modules.cache_plan import WAYS, CachePlan
from serrate.embedding._modules.cache_stats import Bags, Statistics
from serrate.embedding._modules.layout import Layout, Part
from serrate.embedding._modules.ops import is_repeated_pass
from serrate.embedding._modules.optimizers import Settings
from serrate.embedding._modules.storage import version_of
from serrate.embedding._modules.turns import Turns
from serrate.embedding._modules.watched import unwatched
from serrate.embedding._ops.cache import look_up, seed_for

#: Held for each turn. All caches share it, so that an op on the tables of two cannot deadlock.
LOCK = threading.RLock()
#: A claim lapses after this many later batches, so a forgotten one cannot freeze the cache.
MAX_CLAIMS = 100
#: How many locations of a checkpoint's cache are on the GPU at a time.
_LOADED_AT_ONCE = 2**18


@dataclass(eq=False)
class Claim:
    """Keeps a batch's rows in the cache until its update, or until nobody holds it."""

    batch_number: int
    is_released: bool = False


class Cache:
    """It watches the tables, and lives as long as any view of them. It is never saved."""

    def __init__(self, plan: CachePlan, layout: Layout, weights: Part, settings: Settings) -> None:
        self._plan, self._layout, self._weights, self._settings = plan, layout, weights, settings
        self._buffers: dict[str, weakref.ref[Tensor]] = {}
        self.statistics: Callable[[], Statistics | None] = lambda: None
        self._shape, self._num_batches = layout.shape(plan.num_rows), 0
        self._prefetched: deque[Claim] = deque(maxlen=MAX_CLAIMS)
        self._claims: deque[weakref.ref[Claim]] = deque(maxlen=MAX_CLAIMS)
        self._is_flushed, self._has_updates = True, False
        #: The host is not told when a CUDA graph fills the cache again.
        self._is_in_a_graph = False

    def bind(self, buffer_named: Callable[[str], Tensor]) -> None:
        """To the module's buffers. It starts empty, and trusts nothing that they hold."""
        plan, layout, self._buffers = self._plan, self._layout, {}

        def bind(name: str) -> Tensor:
            self._buffers[name] = weakref.ref(buffer := buffer_named(name))
            return unwatched(buffer)

        self._tags, self._rows = bind("lxu_cache_state"), bind("lxu_cache_weights")
        self._changed, self._clock = bind("_cache_changed"), bind("_cache_clock")
        self._stamps = bind("_cache_stamps" if plan.is_lfu else "lxu_state")
        self._counts = bind("lxu_state") if plan.is_lfu else None
        directory = "cache_hash_size_cumsum", "cache_index_table_map", "D_offsets"
        self._directory = [bind(name) for name in directory]
        self._parts = [bind("weights_uvm"), bind("weights_offsets"), self._rows]
        states = [self._rows.new_empty(0)] * 2
        for name in plan.states:
            states[name == "momentum2"] = rows = bind(f"_cache_{name}")
            self._parts += bind(f"{name}_uvm"), bind(f"{name}_offsets"), rows

        device = self._tags.device
        # A captured graph has the addresses of these.
        if device != vars(self).get("_device"):
            is_cached = layout.per_feature([first_row >= 0 for first_row in plan.first_rows])
            self._is_cached = torch.tensor(is_cached, device=device)
            features = layout.features(self._weights, plan.first_rows)
            self._features = torch.tensor(features, device=device)
            self._first_rows = torch.tensor(plan.first_rows, device=device)
            self._device, self._turns = device, Turns(device)
        self._for_backward = [self._tags, self._first_rows, self._changed, self._rows, *states]
        self.forget()

    def check_is_bound_to(self, buffer_named: Callable[[str], Tensor]) -> None:
        for name, ours in self._buffers.items():
            if buffer_named(name) is not ours():
                raise RuntimeError(
                    f"{name} has been replaced, but the row cache belongs to the old one. Use "
                    "load_state_dict or setattr, or write through split_embedding_weights()"
                )

    def is_bound_to(self, name: str, buffer: Tensor) -> bool:
        return name in self._buffers and self._buffers[name]() is buffer

    def prefetch(self, bags: Bags, reports_faults: bool) -> None:
        with self._turn():
            rows = self._rows_of(bags, reports_faults)
            self._prefetched.append(self._take_in(rows, bags, self._seed()))

    @contextmanager
    def for_forward(
        self, bags: Bags, reports_faults: bool
    ) -> Iterator[tuple[list[Tensor], Claim | None]]:
        """Gives the lookup its `cache`, and the batch its claim."""
        with self._turn():
            # Every pass draws a seed, or a repeated one would change a later dropout's mask.
            rows, seed = self._rows_of(bags, reports_faults), self._seed()
            if is_repeated_pass():
                claim = None
            elif self._prefetched:
                claim = self._prefetched.popleft()
            else:
                claim = self._take_in(rows, bags, seed)
            yield [self._rows, self._locations_of(rows)], claim

    @contextmanager
    def for_backward(self, claim: Claim | None) -> Iterator[list[Tensor]]:
        """Gives the backward ops their `cache`, and then releases `claim`."""
        with self._turn():
            self._has_updates = True
            yield self._for_backward
        if claim is not None:
            claim.is_released = True

    @contextmanager
    def around_use(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """While the block runs, the tables have every update, and no lookup runs."""
        with LOCK:
            self.flush()
            if self._device.type == "cuda" and any(tensor.is_cpu for tensor in tensors):
                torch.cuda.current_stream(self._device).synchronize()
            yield

    def hand_over(self) -> None:
        """To the current stream, for all that it is given until the cache is used again."""
        with LOCK:
            self._turns.begin()

    def flush(self) -> None:
        """Writes back what has changed, and empties the cache: the caller may write the tables."""
        with LOCK:
            self._turns.begin()
            self._check_tags()
            if not self._is_flushed or self._is_in_a_graph or self._turns.is_capturing():
                changed = self._tags.masked_fill(self._changed == 0, -1)
                ops.write_back(self._directory, self._parts, changed, self._seed())
                self.forget()

    # Only this mode may write the buffers of a module that was made in it.
    @torch.inference_mode()
    def forget(self) -> None:
        # If this is interrupted, the next turn finds the wrong version and repeats it.
        self._is_flushed, self._has_updates, self._version_of_tags = True, False, -1
        self._tags.fill_(-1)
        self._changed.zero_()
        # FBGEMM's clock starts anew, so it would take the stamps of a checkpoint for the latest.
        self._stamps.zero_()
        self._version_of_tags = version_of(self._tags)

    @torch.inference_mode()
    def forget_counts(self) -> None:
        if self._counts is not None:
            self._counts.zero_()

    def write_back_saved(self, tags: Tensor, rows: Tensor) -> None:
        """Those of FBGEMM's checkpoint, where they override the tables. They may be any number."""
        pieces = zip(tags.split(_LOADED_AT_ONCE // WAYS), rows.split(_LOADED_AT_ONCE), strict=True)
        for some_tags, some_rows in pieces:
            if some_tags.ge(0).any():
                weights = [*self._parts[:2], some_rows.to(self._rows.device).contiguous()]
                ops.write_back(self._directory, weights, some_tags.to(self._rows.device), None)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with LOCK, self._turns.take():
            self._check_tags()
            self._is_in_a_graph |= self._turns.is_capturing()
            yield

    def _check_tags(self) -> None:
        """Whoever copies or averages all buffers writes the tags too."""
        if version_of(self._tags) != self._version_of_tags:
            if self._has_updates:
                raise RuntimeError(
                    "lxu_cache_state has been overwritten while the row cache held rows, whose "
                    "updates are lost. Call flush() before you write it, and load a checkpoint now"
                )
            self.forget()

    def _rows_of(self, bags: Bags, reports_faults: bool) -> Tensor:
        ids, offsets, segments, size = bags
        layout = self._features, self._shape
        return ops.cached_rows(
            *layout, ids, offsets, segments, reports_faults, size, self._is_cached
        )

    def _locations_of(self, rows: Tensor, stats: Tensor | None = None) -> Tensor:
        locations = torch.empty_like(rows, dtype=torch.int32)
        look_up(rows, self._tags, self._plan.num_rows, stats, None, locations)
        return locations

    def _seed(self) -> Tensor | None:
        return seed_for(self._parts[0], self._rows.dtype, self._settings.args.stochastic_rounding)

    @torch.inference_mode()
    def _take_in(self, rows: Tensor, bags: Bags, seed: Tensor | None) -> Claim:
        self._num_batches += 1
        self._clock.add_(1)
        self._is_flushed = False
        cache = self._directory, self._parts, self._tags, seed, rows
        usage = self._changed, self._stamps, self._clock, self._num_held(), self._counts
        if (statistics := self.statistics()) is None:
            ops.populate(*cache, *usage, None)
        else:
            with statistics.of_batch(rows, self._plan.num_rows, bags, self._locations_of) as stats:
                ops.populate(*cache, *usage, stats)
        self._claims.append(weakref.ref(claim := Claim(self._num_batches)))
        return claim

    def _num_held(self) -> int:
        """How many batches ago the oldest claim that still holds was made."""
        while self._claims:
            if (claim := self._claims[0]()) is not None and not claim.is_released:
                return self._num_batches - claim.batch_number
            self._claims.popleft()
        return 0
