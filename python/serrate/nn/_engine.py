"""Divides a module's features among lookups, for the tables that it has at the moment."""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from serrate._core.torch_internals import (
    are_functorch_transforms_active,
    is_forward_ad_active,
    without_subclass_overrides,
)
from serrate.embedding._modules.tickets import handle_of
from serrate.embedding._modules.tracing import is_making_a_program
from serrate.nn._bank import Bank
from serrate.nn._keyed.rows import KeyedFeatures
from serrate.nn._keyed.table import KeyedWeight
from serrate.nn._lookup import Call, Ids, Lookup, Padding, Reader
from serrate.nn._memory import CachedWeight, settle_on_host
from serrate.nn._specs import DTYPES, Table, check_width

CallT = TypeVar("CallT", bound=Call)

_outline = attrgetter("__class__", "shape", "dtype", "device")


def is_native(weight: Tensor) -> bool:
    """Whether the kernels can read this table. PyTorch's own ops read any other."""
    is_plain = type(weight) in (nn.Parameter, Tensor, CachedWeight)
    return is_plain and weight.dtype in DTYPES and weight.device.type in ("cpu", "cuda")


def is_transformed() -> bool:
    """Whether something is at work that knows only PyTorch's own ops."""
    return is_making_a_program() or are_functorch_transforms_active() or is_forward_ad_active()


def grouped(readers: Sequence[Reader], weights: Sequence[Tensor]) -> list[list[int]]:
    """Returns the features of each lookup."""
    groups: dict[tuple[torch.dtype, int, bool], list[int]] = {}
    for number, reader in enumerate(readers):
        weight = weights[reader.table]
        width = int(weight.shape[1]) if reader.pooling is None else 0
        groups.setdefault((weight.dtype, width, reader.is_sharded), []).append(number)
    return list(groups.values())


class Engine:
    """It follows whatever is done to the parameters, and is never saved."""

    def __init__(
        self, module: Any, readers: Sequence[Reader], padding: Padding, holders: Sequence[Any] = ()
    ) -> None:
        self.module, self.readers, self.padding = weakref.ref(module), readers, padding
        self.handle = handle_of(self)
        #: These tables stay in the host's memory.
        self._placed: dict[int, Table] = {
            number: each.table
            for number, each in enumerate(holders)
            if isinstance(each.table, Table) and each.table.place != "device"
        }
        self.keyed = {n: each for n, each in enumerate(holders) if isinstance(each, KeyedWeight)}
        #: A call holds this, so that no other thread moves a keyed table's rows meanwhile.
        self.clock: AbstractContextManager[None] = next(
            (table.clock for table in self.keyed.values()), nullcontext()
        )
        self.cached = tuple(
            number for number, each in self._placed.items() if each.place == "cached"
        )
        #: The compiler can trace neither a cache nor a table that grows.
        self.untraced = (*self.cached, *self.keyed)
        self._signature: list[object] = []
        self._capacities: list[int] = []
        self._raw: KeyedFeatures | None = None
        self._banks: list[Bank] = []
        #: These have an entry for each lookup, and are empty unless all tables are native.
        self.groups: list[list[int]] = []
        self.lookups: list[Lookup] = []

    def follow(self, weights: Sequence[Tensor]) -> None:
        """Raises what earlier calls have found, and readies the next."""
        self.raise_faults()
        self.plan_for(weights)

    def plan_for(self, weights: Sequence[Tensor]) -> None:
        if self._signature_of(weights) != self._signature:
            self._signature, self._banks, self.groups, self.lookups = [], [], [], []
            with torch.inference_mode(False), torch.no_grad():
                self._plan(weights)
            self._signature = self._signature_of(weights)
            self._capacities = [table.capacity for table in self.keyed.values()]
        self._follow_growth(weights)

    def call_of(
        self,
        kind: type[CallT],
        number: int,
        weights: Sequence[Tensor],
        ids: Ids,
        is_recorded: bool,
        counts: Sequence[int] | None = None,
    ) -> CallT:
        """`weights` are all of the module's tables. `counts` has each feature's number of ids."""
        lookup, admission = self.lookups[number], None
        if lookup.raw:
            counts = [each.numel() for each in ids.ids] if ids.bases else counts
            admission = lookup.raw.prepare(counts, ids.ids[0], ids.offsets[0], is_recorded)
            self._follow_growth(weights)
        return kind(lookup, [weights[table] for table in lookup.tables], admission)

    def make_room(self, ids: Sequence[Tensor]) -> None:
        """Takes all features' ids, so that no table grows between two lookups of one call."""
        if not torch.compiler.is_compiling() and self._raw and len(self.lookups) > 1:
            with self.clock:
                counts = [each.numel() for each in ids]
                self._raw.prepare(counts, ids[0], None, torch.is_grad_enabled())

    def _follow_growth(self, weights: Sequence[Tensor]) -> None:
        if (capacities := [table.capacity for table in self.keyed.values()]) == self._capacities:
            return
        with torch.inference_mode(False):
            for bank, tables in {each.bank: each.tables for each in self.lookups}.items():
                if not self.keyed.keys().isdisjoint(tables):
                    bank.follow_growth([weights[table] for table in tables])
            for lookup in self.lookups:
                if not self.keyed.keys().isdisjoint(lookup.tables):
                    lookup.follow_growth()
        self._capacities = capacities

    def raise_faults(self) -> None:
        for bank in self._banks:
            bank.raise_faults()

    def _signature_of(self, weights: Sequence[Tensor]) -> list[object]:
        with without_subclass_overrides():
            signature: list[object] = [*map(_outline, weights)]
            for number in self._placed:
                signature += weights[number].data_ptr(), getattr(weights[number], "watcher", None)
            for number, table in self.keyed.items():
                kind, (rows, *others), *rest = _outline(weights[number])
                signature[number] = kind, rows - table.capacity, others, rest, id(weights[number])
        # Tables that are one parameter must be one table to the kernels.
        identities = [*map(id, weights)]
        if len(set(identities)) < len(identities):
            signature.append([*map(identities.index, identities)])
        return signature

    def _plan(self, weights: Sequence[Tensor]) -> None:
        for number, holder in self.keyed.items():
            holder.check_weight(weights[number], weights)
        placed = {
            n: table for n, table in self._placed.items() if isinstance(weights[n], nn.Parameter)
        }
        cached = {number for number, table in placed.items() if table.place == "cached"}
        # Only the module whose cache it is can read a cached table without flushing it.
        foreign = [
            each
            for n, each in enumerate(weights)
            if isinstance(each, CachedWeight) and n not in cached
        ]
        if foreign or not all(map(is_native, weights)):
            if any(not table.weight.is_meta for table in self.keyed.values()):
                raise RuntimeError(
                    "the tables beside a keyed one must be ordinary tensors of float32, float16 or "
                    "bfloat16. Put the others into a module of their own"
                )
            return
        for number, weight in enumerate(weights):
            if weight.dim() != 2:
                raise ValueError(f"a table must have 2 dimensions, got the shape {[*weight.shape]}")
            check_width("the width of a table", weight.shape[1])
            if number in placed.keys() - cached and weight.is_cuda:
                settle_on_host([weight])

        firsts: dict[int, int] = {}
        readers = [
            reader._replace(table=firsts.setdefault(id(weights[reader.table]), reader.table))
            for reader in self.readers
        ]
        banks: dict[torch.dtype, tuple[Bank, list[int], dict[int, int]]] = {}
        for dtype in dict.fromkeys(weight.dtype for weight in weights):
            read = [reader.table for reader in readers if weights[reader.table].dtype == dtype]
            # In the order of their features, the ids of each table can be sorted on their own.
            tables = list(dict.fromkeys(read))
            numbers = {table: number for number, table in enumerate(tables)}
            cache_rows = {
                numbers[table]: placed[table].cache_share * len(weights[table])
                for table in cached & {*tables}
            }
            keyed = [self.keyed[table] for table in tables if table in self.keyed]
            own_weights, table_of = [weights[it] for it in tables], [numbers[it] for it in read]
            bank = Bank(own_weights, table_of, cache_rows, can_grow=bool(keyed))
            bank.faults += [table.index for table in keyed]
            if keyed and keyed[0].ranks.group is not None:
                bank.sharded = keyed[0].ranks.group, tuple(table in self.keyed for table in tables)
            banks[dtype] = bank, tables, numbers

        lookups, groups = [], grouped(readers, weights)
        for group in groups:
            bank, tables, numbers = banks[weights[readers[group[0]].table].dtype]
            own = [readers[each]._replace(table=numbers[readers[each].table]) for each in group]
            holders = {numbers[table]: it for table, it in self.keyed.items() if table in numbers}
            lookups.append(Lookup(bank, tables, own, self.padding, holders))
        self._banks = [bank for bank, *_ in banks.values()]
        self.groups, self.lookups = groups, lookups
        if self.keyed:
            self._raw = KeyedFeatures([reader.table for reader in readers], self.keyed)
