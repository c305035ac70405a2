"""One launch's worth of features, and one call of them from its forward pass to its gradients."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from serrate._core.autograd import ReverseOnly, fast_apply
from serrate._core.torch_internals import (
    has_accumulation_hooks,
    has_gradient_hooks,
    never_compiled,
    will_run_node,
)
from serrate.embedding._modules import ops
from serrate.embedding._modules.cache import CachedFeatures, Pin
from serrate.embedding._modules.eager import refusing_second_derivatives
from serrate.embedding._modules.ops import Batch, Gradient, Report
from serrate.embedding._modules.storage import version_of
from serrate.embedding._modules.tracing import is_repeated_pass, uncompiled
from serrate.embedding.enums import PoolingMode, SparseType
from serrate.nn import _distributed, _ops
from serrate.nn._bank import Bank
from serrate.nn._faults import Faults
from serrate.nn._gradient import Contents, KeptGradient, accumulate
from serrate.nn._kept import Pass, is_captured_on
from serrate.nn._keyed.rows import Admission, KeyedFeatures
from serrate.nn._keyed.table import KeyedWeight
from serrate.nn._specs import DTYPES, Pooling
from serrate.nn._term import Term, readable

_PRECISIONS = {dtype: SparseType.from_dtype(dtype).as_int() for dtype in DTYPES}


class Reader(NamedTuple):
    """A feature, once its table has a number."""

    #: Errors call it this.
    name: str
    table: int
    pooling: Pooling
    #: Whether its ids come from all ranks, and so need a lookup of their own.
    is_sharded: bool = False


class Padding(NamedTuple):
    #: This id reads zeros and trains nothing.
    skipped: int | None = -1
    #: This id reads its row, which it does not train.
    untrained: int | None = None


class Ids(NamedTuple):
    """The ids of a lookup's features, as `_ops.join` takes them."""

    ids: Sequence[Tensor]
    offsets: Sequence[Tensor | None]
    #: There are none if the one tensor of each list has all features already.
    bases: Sequence[int]
    batch_size: int


class Lookup:
    """Features of one bank that are all pooled, or all unpooled and of one width."""

    def __init__(
        self,
        bank: Bank,
        tables: list[int],
        readers: Sequence[Reader],
        padding: Padding,
        keyed: Mapping[int, KeyedWeight],
    ) -> None:
        """`tables` has the module's number for each of the bank's. The rest have the bank's."""
        self.bank, self.tables, self.padding = bank, tables, padding
        self.table_of = [reader.table for reader in readers]
        layout, device = bank.layout_of(self.table_of), bank.device
        self.layout = bank.on_device(self.table_of)
        self.keyed = {table: keyed[table] for table in self.table_of if table in keyed}
        self.raw = KeyedFeatures(self.table_of, self.keyed) if self.keyed else None
        self._rules, self.is_sharded = self.raw.rules if self.raw else None, readers[0].is_sharded
        self.cached = CachedFeatures.of(layout, device) if bank.row_cache else None
        names, rows = [reader.name for reader in readers], layout.per_feature(layout.rows)
        self.faults = Faults(names, rows, padding.skipped, device)
        bank.faults.append(self.faults)

        are_means = tuple(reader.pooling == "mean" for reader in readers)
        # The kernel's own mean counts every id, and serves all features or none.
        is_plain_mean = all(are_means) and padding.skipped is None
        self._is_mean = bank.mask(are_means) if any(are_means) and not is_plain_mean else None
        pooled = PoolingMode.MEAN if is_plain_mean else PoolingMode.SUM
        self.pooling_mode = int(PoolingMode.NONE if readers[0].pooling is None else pooled)

    def joined(self, ids: Ids) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns ids and offsets. With keyed tables, it may add which features' are unsound."""
        indices, offsets = ids.ids[0], ids.offsets[0]
        if ids.bases or offsets is None:
            return _ops.join(*ids, self.padding.skipped, self.faults.of_offsets.word, self._rules)
        return indices, offsets, None

    def mean_factors(self, indices: Tensor, offsets: Tensor) -> Tensor | None:
        if self._is_mean is None:
            return None
        return _ops.mean_factors(indices, offsets, self._is_mean, self._rules)

    def follow_growth(self) -> None:
        self.bank.retired.append(self.layout)
        self.layout = self.bank.on_device(self.table_of)


class Route(Enum):
    """How a table gets its gradient."""

    NOT_AT_ALL = auto()
    KEPT = auto()
    #: Autograd carries a dense tensor to a hook, to an earlier op or to `torch.autograd.grad`.
    DENSE = auto()


class Call:
    """Eager autograd and compiled graphs both run their lookups through this."""

    batch: Batch
    _pin: Pin | None = None
    _factors: Tensor | None = None

    def __init__(
        self, lookup: Lookup, weights: Sequence[Tensor], admission: Admission | None
    ) -> None:
        self.lookup, self.weights, self._admission = lookup, weights, admission
        self._versions: list[int] = []
        self.shapes = lookup.bank.shapes
        if lookup.raw:
            self._num_ticks, self._num_moves = (
                lookup.raw.clock.num_ticks,
                lookup.raw.clock.num_moves,
            )

    def forward(self, ids: Ids, sample_weights: Tensor | None, dtype: torch.dtype) -> Tensor:
        lookup, bank, faults = self.lookup, self.lookup.bank, self.lookup.faults
        if bank.waiting and not is_repeated_pass():
            for kept in list(bank.waiting):
                kept.own_gradients()
        indices, offsets, are_unsound = lookup.joined(ids)
        if sample_weights is not None:
            self._versions = [*map(version_of, self.weights)]
        # The senders of sharded ids have made their factors, since only they see whole bags.
        if not lookup.is_sharded and (factors := lookup.mean_factors(indices, offsets)) is not None:
            self._factors = factors
            sample_weights = factors if sample_weights is None else sample_weights * factors
        if lookup.raw and self._admission:
            indices = lookup.raw.rows_of(indices, offsets, are_unsound, self._admission)
        self.batch = Batch(
            indices, offsets, sample_weights, None, None, 0, False, lookup.pooling_mode, True
        )

        arguments = lookup.layout, self.batch, bank.to_read(self.weights)
        options = Report(False, faults.count, faults.of_ids.word), _PRECISIONS[dtype], None
        if bank.row_cache is None:
            output = ops.look_up(*arguments, ops.NOT_LOCATED, *options)
        else:
            cache = bank.row_cache.cache
            with cache.for_forward(self.batch, lookup.cached) as (located, self._pin):
                output = ops.look_up(*arguments, located, *options)
        if output.is_cpu:
            faults.raise_first()
            for table in lookup.keyed.values():
                table.index.raise_first()
        return output

    def routes(self, nodes: Sequence[Node | None], are_all_wanted: bool = False) -> list[Route]:
        """Takes the node to which autograd would send each table's gradient."""
        read = set(self.lookup.table_of)
        return [
            _route(weight, node, are_all_wanted)
            if node is not None and table in read
            else Route.NOT_AT_ALL
            for table, (weight, node) in enumerate(zip(self.weights, nodes, strict=True))
        ]

    @never_compiled
    def table_gradients(
        self, gradient: Tensor, batch: Batch, routes: list[Route]
    ) -> list[Tensor | None]:
        """Adds to the `.grad` of the tables that keep theirs, and returns what the others need."""
        lookup, bank = self.lookup, self.lookup.bank
        results: list[Tensor | None] = [None] * bank.size
        is_trained = tuple(routes[table] != Route.NOT_AT_ALL for table in lookup.table_of)
        if not any(is_trained):
            return results
        self._check_keyed(routes)
        if (untrained := lookup.padding.untrained) is not None:
            batch = batch._replace(
                indices=batch.indices.masked_fill(batch.indices == untrained, -1)
            )
        own = readable(gradient, bank.vector_width)
        mask = None if all(is_trained) else bank.mask(is_trained)
        term = Term(*_ops.entries(lookup.layout, batch, own.stride(0), mask), own)

        kept = [table for table, route in enumerate(routes) if route == Route.KEPT]
        dense = [table for table, route in enumerate(routes) if route == Route.DENSE]
        # A sum may stand for other tables too, so it must not get the dense ones' entries.
        own_term = bank.restricted(term, kept) if dense else term
        dense += accumulate(
            bank, self.weights, kept, Pass(own_term, own is not gradient, pins=[self._pin])
        )
        self._pin = None
        for table in dense:
            results[table] = values = bank.dense_gradient(term, table)
            # Autograd would refuse it, since it knows the table's shape in the forward pass.
            if values.shape != self.shapes[table]:
                self.weights[table].grad.add_(values)  # type: ignore[union-attr]
                results[table] = None
        _distributed.exchange_at_the_end(self.weights)
        return results

    def _check_keyed(self, routes: list[Route]) -> None:
        for number, table in self.lookup.keyed.items():
            if table.clock.num_moves != self._num_moves:
                raise RuntimeError(
                    f"the module of the table {table.index.name!r} has evicted or loaded rows "
                    "since the forward pass. Do that after backward() and step()"
                )
            if routes[number] == Route.DENSE and table.capacity != self.shapes[number][0]:
                raise RuntimeError(
                    f"the table {table.index.name!r} has grown since the forward pass, but a "
                    "hook or torch.autograd.grad needs its gradient in the old shape. Call "
                    "reserve() first"
                )
            if routes[number] != Route.NOT_AT_ALL:
                table.history.note_gradient(self.weights[number], self._num_ticks)

    def sample_weight_gradients(self, gradient: Tensor, batch: Batch) -> Tensor:
        if self._versions != [*map(version_of, self.weights)]:
            raise RuntimeError(
                "a table has been modified by an inplace operation since the forward pass, but the "
                "gradient of the ids' weights needs its rows. Call step() after backward()"
            )
        bank = self.lookup.bank
        with bank.cache_for_backward() as cache:
            results = ops.sample_weight_gradients(
                self.lookup.layout,
                batch,
                Gradient(gradient, None),
                bank.to_read(self.weights),
                cache,
                ops.NOT_LOCATED,
                None,
            )
        return results if self._factors is None else results * self._factors


def _route(weight: Tensor, node: Node, is_wanted: bool) -> Route:
    try:
        if not (weight.requires_grad and (is_wanted or will_run_node(node))):
            return Route.NOT_AT_ALL
    except RuntimeError as error:
        # That is how PyTorch answers for one of the inputs of `torch.autograd.grad`.
        if "autograd.grad()" in str(error):
            return Route.DENSE
        raise
    return Route.KEPT if weight.is_leaf and not has_gradient_hooks(weight) else Route.DENSE


class _EagerLookup(ReverseOnly):
    """Its inputs are the call with its arguments, the ids' weights, and the bank's tables."""

    @staticmethod
    def forward(
        ctx: Any, arguments: Any, sample_weights: Tensor | None, *weights: Tensor
    ) -> Tensor:
        call, ids, dtype = arguments
        output: Tensor = call.forward(ids, sample_weights, dtype)
        ctx.call, ctx.scalars = call, call.batch.scalars()
        # The tables are not among the saved tensors, which hooks may copy.
        ctx.save_for_backward(*call.batch.tensors())
        del call.batch
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        batch = Batch.of(ctx.saved_tensors, ctx.scalars)
        with torch.no_grad():
            results = uncompiled(_gradients)(ctx, gradient.detach(), batch)
        if torch.is_grad_enabled():
            results = [
                each
                if isinstance(each, KeptGradient)
                else refusing_second_derivatives([each], gradient, *ctx.call.weights)[0]
                for each in results
            ]
        return None, *results


def _gradients(ctx: Any, gradient: Tensor, batch: Batch) -> list[Tensor | None]:
    call: Call = ctx.call
    of_sample_weights = None
    if ctx.needs_input_grad[1]:
        of_sample_weights = call.sample_weight_gradients(gradient, batch)
    routes = call.routes([node for node, _ in ctx.next_functions[-len(call.weights) :]])
    results = call.table_gradients(gradient, batch, routes)
    # Unless autograd sees a gradient, it runs no hook, and brings no leaf's stream into a capture.
    is_captured = is_captured_on(gradient.device)
    for table, (weight, route) in enumerate(zip(call.weights, routes, strict=True)):
        if (
            route == Route.KEPT
            and results[table] is None
            and (is_captured or has_accumulation_hooks(weight))
        ):
            results[table] = KeptGradient.of(call.shapes[table], weight, Contents(is_token=True))
    return [of_sample_weights, *results]


_record = fast_apply(_EagerLookup)


def look_up(call: Call, ids: Ids, sample_weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    if torch.is_grad_enabled():
        return _record((call, ids, dtype), sample_weights, *call.weights)
    return call.forward(ids, sample_weights, dtype)
