"""A *bank* is a module's tables of one dtype. Their rows share one numbering, and one update."""

import weakref
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from serrate._core.torch_internals import increment_versions
from serrate.embedding._modules import ops
from serrate.embedding._modules.layout import Layout, TablesConfig
from serrate.embedding._modules.ops import CacheArgs, Gradient, LayoutArgs, Weights
from serrate.embedding._modules.optimizers import KINDS
from serrate.embedding.enums import BoundsCheckMode, EmbeddingLocation, PoolingMode, SparseType
from serrate.nn import _ops
from serrate.nn._faults import Faults
from serrate.nn._memory import CachedWeight, RowCache, flushed, is_mapped, queue_upload
from serrate.nn._term import Term

if TYPE_CHECKING:
    from serrate.nn._kept import Kept
    from serrate.nn._keyed.index import KeyIndex

#: This optimizer stores each row's gradient in place of the row.
_STORE = "NONE"
_ALIGNMENT = 16

#: A tensor for each of some tables, by the table's number in the bank.
ByNumber = Mapping[int, Tensor]


class Update(NamedTuple):
    """What an optimizer brings to an update."""

    #: It is the name of a native optimizer.
    optimizer: str
    step: Tensor | None
    #: Rows narrower than float32 are rounded at random with this.
    seed: Tensor | None


class Bank:
    """It holds no parameter, since a parameter's gradient holds it."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        table_of: Sequence[int],
        cache_rows: Mapping[int, float],
        can_grow: bool = False,
    ) -> None:
        """`cache_rows` has the room in the cache for each table that is cached."""
        self.shapes = [tuple(weight.shape) for weight in weights]
        self.dtype, self.device = weights[0].dtype, weights[0].device
        self.size = len(weights)
        self.nothing = torch.empty(0, dtype=self.dtype, device=self.device)
        #: Each lookup adds its own, and each keyed table its index.
        self.faults: list[Faults | KeyIndex] = []
        #: These are the gradients that no step has used yet.
        self.waiting: weakref.WeakSet[Kept] = weakref.WeakSet()
        #: If some tables are divided among ranks, this has their process group and a flag for each.
        self.sharded: tuple[Any, tuple[bool, ...]] | None = None
        self._table_of, self._cached, self.can_grow = table_of, set(cache_rows), can_grow
        self._layouts: dict[tuple[str, bool], LayoutArgs] = {}
        #: A stale CUDA graph may still read what described the tables before they grew.
        self.retired: list[object] = []
        self._masks: dict[tuple[bool, ...], Tensor] = {}
        self.row_cache = None
        if cache_rows:
            cached = [weights[number] for number in sorted(cache_rows)]
            self.row_cache = RowCache(self.layout_of(table_of), cached, sum(cache_rows.values()))
        self._is_on_host = any(map(is_mapped, weights))
        self._number_rows([(_STORE, False)])
        self.vector_width = 4 if self.layout.is_in_fours else 1

    def follow_growth(self, weights: Sequence[Tensor]) -> None:
        """The rows keep their numbers within each table, but their keys change."""
        self.retired += self._layouts, self.key_bounds
        self.shapes = [tuple(weight.shape) for weight in weights]
        self._number_rows([*self._layouts])

    def _number_rows(self, kinds: Sequence[tuple[str, bool]]) -> None:
        layouts = {kind: self.on_device(self._table_of, *kind) for kind in kinds}
        layout, upload = layouts[_STORE, False], queue_upload if self.can_grow else torch.tensor
        ends = [0, *accumulate(rows for rows, _ in self.shapes)]
        #: Table `n` has the keys from entry `n` to below the next.
        self.key_bounds = upload(ends, dtype=_ops.key_dtype(layout), device=self.device)
        self._layouts, self.layout = layouts, layout

    def on_device(
        self, table_of: Sequence[int], optimizer: str = _STORE, is_cached: bool = True
    ) -> LayoutArgs:
        layout = self.layout_of(table_of, optimizer, is_cached)
        if not self.can_grow:
            return layout.on_device(self.device)
        # Sorting table by table changes the order of the sums, and depends on the tables' room.
        args = layout.on_device(self.device, upload=queue_upload)
        return args._replace(max_rows_in_turn=args.num_rows)

    def layout_of(
        self, table_of: Sequence[int], optimizer: str = _STORE, is_cached: bool = True
    ) -> Layout:
        cached = self._cached if is_cached else ()
        specs = [
            (rows, dim, EmbeddingLocation["MANAGED_CACHING" if number in cached else "DEVICE"])
            for number, (rows, dim) in enumerate(self.shapes)
        ]
        precision = SparseType.from_dtype(self.dtype)
        config = TablesConfig(specs, table_of, precision, PoolingMode.SUM, BoundsCheckMode.WARNING)
        return Layout(config, separate_for=optimizer)

    def to_read(self, weights: Sequence[Tensor]) -> Weights:
        if self.row_cache is None:
            return Weights(self.nothing, self.nothing, [each.contiguous() for each in weights])
        own = [
            self.nothing if n in self._cached else each.contiguous()
            for n, each in enumerate(weights)
        ]
        return Weights(self.nothing, self.row_cache.tables, own)

    def cache_for_backward(self) -> AbstractContextManager[CacheArgs]:
        if self.row_cache is None:
            return nullcontext(ops.NO_CACHE)
        return self.row_cache.cache.for_backward(None)

    def mask(self, flags: tuple[bool, ...]) -> Tensor:
        """Returns them on the device, where they stay, so that a later step need not wait."""
        if (mask := self._masks.get(flags)) is None:
            with torch.inference_mode(False):
                mask = self._masks[flags] = torch.tensor(
                    flags, dtype=torch.int32, device=self.device
                )
        return mask

    def per_entry(self, values: Tensor, keys: Tensor) -> Tensor:
        """Gives each key the value of its table. A key of no row gets the last."""
        if self.size == 1:
            return values
        return values.index_select(
            0, torch.bucketize(keys, self.key_bounds[1:-1], right=True, out_int32=True)
        )

    def restricted(self, term: Term, tables: Collection[int]) -> Term:
        """Leaves out the entries of all other tables."""
        if len(tables) == self.size:
            return term
        is_other = self.mask(tuple(number not in tables for number in range(self.size))).bool()
        return term.without(self.per_entry(is_other, term.keys), self.layout.num_rows)

    def raise_faults(self) -> None:
        for faults in self.faults:
            faults.raise_first()

    def update(
        self, term: Term, tables: ByNumber, states: Sequence[ByNumber], update: Update
    ) -> None:
        """Changes these tables and their states, and no others."""
        cache, cached = self.row_cache, self._cached & tables.keys()
        if cache and any(getattr(tables[n], "watcher", None) is not cache.cache for n in cached):
            # Another cache has taken the tables over since the backward pass.
            cache, cached = None, set()
        if cache and cached != self._cached:
            term = self.restricted(term, tables)
        weights = {
            number: flushed(weight) if type(weight) is CachedWeight else weight
            for number, weight in tables.items()
            if number not in cached
        }
        strided = {n: weight for n, weight in weights.items() if not weight.is_contiguous()}
        weights |= {number: weight.contiguous() for number, weight in strided.items()}

        momentum1, momentum2 = [*map(self._for_every_table, states), (), ()][:2]
        own = _ops.OwnParts(
            cache.tables if cache else self.nothing,
            self._for_every_table(weights),
            momentum1,
            momentum2,
            self._is_on_host,
        )
        layout = self._layout_for(update.optimizer, is_cached=cache is not None)
        # A table may be a view of a larger tensor, at any offset.
        if layout.is_in_fours and any(each.data_ptr() % _ALIGNMENT for each in weights.values()):
            layout, term = layout._replace(is_in_fours=False), term.in_elements(self.vector_width)
        gradient, code = Gradient(term.gradient, update.step), KINDS[update.optimizer].code
        with self.cache_for_backward() if cache else nullcontext(ops.NO_CACHE) as slots:
            _ops.apply(layout, term.entries, gradient, own, slots, code, update.seed)
        for number, weight in strided.items():
            weight.copy_(weights[number])
        increment_versions([tensor for part in (tables, *states) for tensor in part.values()])

    def dense_gradient(self, term: Term | None, table: int, shape: Sequence[int] = ()) -> Tensor:
        """A table that has grown since the bank last saw it gives its own shape."""
        rows = self.nothing.new_zeros(shape or self.shapes[table])
        if term is not None:
            own = _ops.OwnParts(self.nothing, self._for_every_table({table: rows}), [], [], False)
            gradient, code = Gradient(term.gradient, None), KINDS[_STORE].code
            _ops.apply(self.layout, term.entries, gradient, own, ops.NO_CACHE, code, None)
        return rows

    def _for_every_table(self, tensors: ByNumber) -> list[Tensor]:
        return [tensors.get(number, self.nothing) for number in range(self.size)]

    def _layout_for(self, optimizer: str, is_cached: bool) -> LayoutArgs:
        if (layout := self._layouts.get((optimizer, is_cached))) is None:
            layout = self.on_device(self._table_of, optimizer, is_cached)
            self._layouts[optimizer, is_cached] = layout
        return layout
