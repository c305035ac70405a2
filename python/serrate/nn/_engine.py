"""Divides a module's features among lookups, for the tables that it has at the moment."""

import weakref
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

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
from serrate.nn._lookup import Lookup, Padding, Reader
from serrate.nn._memory import CachedWeight, settle_on_host
from serrate.nn._specs import DTYPES, Table, check_width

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
    groups: dict[tuple[torch.dtype, int], list[int]] = {}
    for number, reader in enumerate(readers):
        weight = weights[reader.table]
        width = int(weight.shape[1]) if reader.pooling is None else 0
        groups.setdefault((weight.dtype, width), []).append(number)
    return list(groups.values())


class Engine:
    """It follows whatever is done to the parameters, and is never saved."""

    def __init__(
        self, module: Any, readers: Sequence[Reader], padding: Padding, tables: Sequence[Table] = ()
    ) -> None:
        self.module, self.readers, self.padding = weakref.ref(module), readers, padding
        self.handle = handle_of(self)
        #: These tables stay in the host's memory.
        self._placed = {
            number: each for number, each in enumerate(tables) if each.place != "device"
        }
        self.cached = tuple(
            number for number, each in self._placed.items() if each.place == "cached"
        )
        self._signature: list[object] = []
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

    def raise_faults(self) -> None:
        for bank in self._banks:
            bank.raise_faults()

    def _signature_of(self, weights: Sequence[Tensor]) -> list[object]:
        with without_subclass_overrides():
            signature: list[object] = [*map(_outline, weights)]
            for number in self._placed:
                signature += weights[number].data_ptr(), getattr(weights[number], "watcher", None)
        # Tables that are one parameter must be one table to the kernels.
        identities = [*map(id, weights)]
        if len(set(identities)) < len(identities):
            signature.append([*map(identities.index, identities)])
        return signature

    def _plan(self, weights: Sequence[Tensor]) -> None:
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
            bank = Bank(
                [weights[table] for table in tables], [numbers[table] for table in read], cache_rows
            )
            banks[dtype] = bank, tables, numbers

        lookups, groups = [], grouped(readers, weights)
        for group in groups:
            bank, tables, numbers = banks[weights[readers[group[0]].table].dtype]
            own = [readers[each]._replace(table=numbers[readers[each].table]) for each in group]
            lookups.append(Lookup(bank, tables, own, self.padding))
        self._banks = [bank for bank, *_ in banks.values()]
        self.groups, self.lookups = groups, lookups
