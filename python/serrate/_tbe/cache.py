"""A module's row cache at work.

The tags alone say where a row is, and every pass reads them when its turn comes. So no result
depends on what was prefetched, or when: a row that the cache lacks is used in its table.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from serrate._ops.embedding import cache as ops
from serrate._ops.embedding.training import is_repeated_pass, seed_for
from serrate._tbe.cache_plan import WAYS, CachePlan
from serrate._tbe.cache_stats import Bags, Statistics
from serrate._tbe.layout import Layout, Part
from serrate._tbe.turns import Turns

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

#: A claim lapses after this many later batches, so a forgotten one cannot freeze the cache.
MAX_CLAIMS = 100
#: How many locations of a checkpoint's cache are on the GPU at a time.
_LOADED_AT_ONCE = 2**18


def uncompiled(function: FunctionT) -> FunctionT:
    """A cache keeps its claims and turns on the host, which a compiled graph would not."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


class Owner(Protocol):
    """What a cache asks of its module."""

    stochastic_rounding: bool

    def _tensor(self, name: str) -> Tensor: ...

    def _statistics(self) -> Statistics | None: ...


@dataclass(frozen=True, eq=False)
class Claim:
    """Keeps a batch's rows in the cache until its backward pass, or until nobody holds it."""

    batch_number: int


class Cache:
    """Its tensors are the module's buffers. It is made anew when those change, and never saved."""

    def __init__(self, owner: Owner, plan: CachePlan, layout: Layout, weights: Part) -> None:
        # Weak, so that dropping the module frees its tables at once.
        self._owner: Owner = weakref.proxy(owner)
        self._buffers: dict[str, Tensor] = {}

        def bind(name: str) -> Tensor:
            return self._buffers.setdefault(name, owner._tensor(name))

        self._tags, self._rows = bind("lxu_cache_state"), bind("lxu_cache_weights")
        self._changed, self._clock = bind("_cache_changed"), bind("_cache_clock")
        self._stamps = bind("_cache_stamps" if plan.is_lfu else "lxu_state")
        self._counts = bind("lxu_state") if plan.is_lfu else None
        directory = "cache_hash_size_cumsum", "cache_index_table_map", "D_offsets"
        self._directory = [bind(name) for name in directory]
        self._parts = [bind("weights_uvm"), bind("weights_offsets"), self._rows]
        for state in plan.states:
            self._parts += bind(f"{state}_uvm"), bind(f"{state}_offsets"), bind(f"_cache_{state}")

        device, self._num_rows = self._tags.device, plan.num_rows
        is_cached = layout.per_feature([first_row >= 0 for first_row in plan.first_rows])
        self._is_cached = torch.tensor(is_cached, device=device)
        self._features = torch.tensor(layout.features(weights, plan.first_rows), device=device)
        self._shape = layout.shape(num_rows=plan.num_rows)
        first_rows, none = torch.tensor(plan.first_rows, device=device), self._rows.new_empty(0)
        states = [self._buffers.get(f"_cache_momentum{number}", none) for number in (1, 2)]
        self._for_backward = [self._tags, first_rows, self._changed, self._rows, *states]

        self._turns, self._num_batches = Turns(device), 0
        self._prefetched: deque[Claim] = deque(maxlen=MAX_CLAIMS)
        self._claims: weakref.WeakSet[Claim] = weakref.WeakSet()

    def replaced_buffer(self) -> str | None:
        buffers = self._buffers.items()
        return next((name for name, ours in buffers if self._owner._tensor(name) is not ours), None)

    def prefetch(self, bags: Bags) -> None:
        with self._turns.take():
            self._prefetched.append(self._take_in(self._rows_of(bags), bags, self._seed()))

    @contextmanager
    def for_forward(self, bags: Bags) -> Iterator[tuple[list[Tensor], Claim | None]]:
        """Gives the lookup its `cache`, and the batch its claim."""
        with self._turns.take():
            # Every pass draws a seed, or a repeated one would change a later dropout's mask.
            rows, seed = self._rows_of(bags), self._seed()
            if is_repeated_pass():
                claim = None
            elif self._prefetched:
                claim = self._prefetched.popleft()
            else:
                claim = self._take_in(rows, bags, seed)
            yield [self._rows, self._locations_of(rows)], claim

    @contextmanager
    def for_backward(self, claim: Claim | None) -> Iterator[list[Tensor]]:
        """Gives the backward ops their `cache`."""
        with self._turns.take():
            yield self._for_backward
        if claim is not None:
            self._claims.discard(claim)

    def hand_over(self) -> None:
        """To the current stream, for all that it is given until the cache is used again."""
        self._turns.begin()

    def flush(self) -> None:
        """Writes back what has changed, and empties the cache: the caller may write the tables."""
        self.hand_over()
        changed = self._tags.masked_fill(self._changed == 0, -1)
        ops.write_back(self._directory, self._parts, changed, self._seed())
        self.forget()

    # Only this mode may write the buffers of a module that was made in it.
    @torch.inference_mode()
    def forget(self) -> None:
        self._tags.fill_(-1)
        self._changed.zero_()
        # FBGEMM's clock starts anew, so it would take the stamps of a checkpoint for the latest.
        self._stamps.zero_()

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

    def _rows_of(self, bags: Bags) -> Tensor:
        if name := self.replaced_buffer():
            raise RuntimeError(
                f"{name} has been replaced, but the row cache belongs to the old one. Use "
                "load_state_dict, or write through split_embedding_weights()"
            )
        return ops.cached_rows(self._features, self._shape, *bags, self._is_cached)

    def _locations_of(self, rows: Tensor, stats: Tensor | None = None) -> Tensor:
        locations = torch.empty_like(rows, dtype=torch.int32)
        ops.look_up(rows, self._tags, self._num_rows, stats, None, locations)
        return locations

    def _seed(self) -> Tensor | None:
        return seed_for(self._parts[0], self._rows.dtype, self._owner.stochastic_rounding)

    @torch.inference_mode()
    def _take_in(self, rows: Tensor, bags: Bags, seed: Tensor | None) -> Claim:
        self._num_batches += 1
        self._clock.add_(1)
        ages = [self._num_batches - claim.batch_number for claim in self._claims]
        num_held = max((age for age in ages if age <= MAX_CLAIMS), default=0)
        cache = self._directory, self._parts, self._tags, seed, rows
        usage = self._changed, self._stamps, self._clock, num_held, self._counts
        if (statistics := self._owner._statistics()) is None:
            ops.populate(*cache, *usage, None)
        else:
            with statistics.of_batch(rows, self._num_rows, bags, self._locations_of) as stats:
                ops.populate(*cache, *usage, stats)
        self._claims.add(claim := Claim(self._num_batches))
        return claim
