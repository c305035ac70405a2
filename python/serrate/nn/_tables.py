"""Many tables and features in one module."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from serrate.nn import _inputs, _plain
from serrate.nn._engine import Engine
from serrate.nn._inputs import Bags
from serrate.nn._keyed import guards
from serrate.nn._keyed.clock import Clock
from serrate.nn._keyed.methods import KeyedMethods
from serrate.nn._keyed.table import KeyedWeight
from serrate.nn._lookup import Ids, Padding, Reader
from serrate.nn._result import Embeddings, assembled, embeddings_of, split
from serrate.nn._specs import Feature, KeyedTable, Table, check_dtype, check_range
from serrate.nn._weight import TableWeight, allocate


class EmbeddingTables(KeyedMethods):
    """Looks up many features in many tables, in a number of launches that does not grow with them.

    A call takes a mapping from each feature's name to its ids, or a `KeyedJaggedTensor`, and
    returns `Embeddings`. For B samples, a feature's ids are one of these:

    - a tensor `[B]` or `[B, L]`;
    - `(ids, offsets)` with B + 1 offsets, or `(ids, offsets, weights)`;
    - a jagged nested tensor, or TorchRec's `JaggedTensor`.

    A pooled result is `[B, dim]`. An unpooled one has its input's form, and is `[N, dim]` for N ids
    with offsets. In a `Table` the id -1 is padding: it reads zeros, and a mean does not count it.

    Args:
        tables: Each table by its name. Its parameter is `module[name].weight`.
        features: Each feature by its name. By default each table has one summed feature.
        device: The device on which the lookups run.
        output_dtype: By default, the results have the widest dtype among the tables.
        seed: A new row of a keyed table depends only on this, the table's name and the id. By
            default it is drawn from PyTorch's generator.
    """

    def __init__(
        self,
        tables: Mapping[str, Table | KeyedTable],
        features: Mapping[str, Feature] | None = None,
        *,
        device: torch.device | str | int | None = None,
        output_dtype: torch.dtype | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        features = {name: Feature(name) for name in tables} if features is None else dict(features)
        _check_specs(tables, features)
        check_dtype("output_dtype", output_dtype)
        self._features, self._output_dtype = features, output_dtype
        device = torch.empty(0, device=device).device
        read = {each.table: tables[each.table] for each in features.values()}
        weights = allocate({name: it for name, it in read.items() if isinstance(it, Table)}, device)
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu")) if len(weights) < len(tables) else 0
        check_range("seed", seed, -(2**63), 2**63 - 1)
        clock = Clock()
        for name, table in tables.items():
            if not name or "." in name or hasattr(self, name):
                raise ValueError(
                    f"a table's name must have no dot, nor be a module's attribute, got {name!r}"
                )
            if isinstance(table, KeyedTable):
                self.add_module(name, KeyedWeight(name, table, seed, clock, device))
            else:
                self.add_module(name, holder := TableWeight(table, weights[name]))
                holder.reset_parameters()
        self._names = [*tables]
        self._start()

    def __getitem__(self, table: str) -> Any:
        """Returns the `TableWeight` or the `KeyedWeight` that holds a table."""
        return self._modules[table]

    def forward(self, inputs: Any) -> Embeddings:
        weights, groups = self._plan()
        dims, dtype = self._widths_and_dtype(weights)
        if _inputs.is_keyed(inputs) and len(groups) == 1 and inputs.keys() == [*self._features]:
            return self._of_keyed(inputs, weights, dims, dtype)

        features = _inputs.features_of(
            self._features, self._engine.readers, inputs, weights[0].device
        )
        if groups:
            self._engine.make_room([bags.ids for bags in features])
            outputs = [
                self._output_of(number, group, features, weights, dims, dtype)
                for number, group in enumerate(groups)
            ]
            return assembled(self._features, self._engine.readers, features, groups, outputs, dims)
        keyed, readers = self._engine.keyed, self._engine.readers
        outputs = [
            _plain.look_up(weights[it.table], bags, it.pooling, keyed.get(it.table)).to(dtype)
            for it, bags in zip(readers, features, strict=True)
        ]
        return assembled(
            self._features,
            self._engine.readers,
            features,
            [[each] for each in range(len(readers))],
            outputs,
            dims,
        )

    def _widths_and_dtype(self, weights: list[Tensor]) -> tuple[list[int], torch.dtype]:
        """Returns them for each feature's result."""
        dims = [weights[reader.table].shape[1] for reader in self._engine.readers]
        dtypes = [weight.dtype for weight in weights]
        return dims, self._output_dtype or reduce(torch.promote_types, dict.fromkeys(dtypes))

    def _output_of(
        self,
        number: int,
        group: list[int],
        features: list[Bags],
        weights: list[Tensor],
        dims: list[int],
        dtype: torch.dtype,
    ) -> Tensor:
        ids, sample_weights = _inputs.to_join([features[each] for each in group])
        if self._engine.readers[group[0]].pooling is None:
            shape = [sum(features[each].ids.numel() for each in group), dims[group[0]]]
        else:
            shape = [ids.batch_size, sum(dims[each] for each in group)]
        return self._look_up(number, weights, ids, sample_weights, shape, dtype)

    def _of_keyed(
        self, keyed: Any, weights: list[Tensor], dims: list[int], dtype: torch.dtype
    ) -> Embeddings:
        """Its tensors are one lookup's batch as they are."""
        first = self._engine.readers[0]
        bags = _inputs.whole(keyed, first.name, weights[0].device)
        ids = Ids([bags.ids], [bags.offsets], [], bags.batch_size)
        counts = keyed.length_per_key_or_none() if self._engine.keyed else None
        if first.pooling is None:
            rows = self._look_up(0, weights, ids, None, [len(bags.ids), dims[0]], dtype, counts)
            results = split(rows, keyed.length_per_key(), 0) if len(dims) > 1 else [rows]
            return embeddings_of(self._features, results, rows.new_empty(bags.batch_size, 0))
        sample_weights = None if bags.weights is None else bags.weights.float()
        shape = [bags.batch_size, sum(dims)]
        pooled = self._look_up(0, weights, ids, sample_weights, shape, dtype, counts)
        return embeddings_of(self._features, split(pooled, dims, 1), pooled)

    def _weights(self) -> list[Tensor]:
        # A call is far slower, but only it finds a weight that is computed.
        holders = [self[name] for name in self._names]
        found = [holder._parameters.get("weight") for holder in holders]
        return [
            holder() if each is None else each for holder, each in zip(holders, found, strict=True)
        ]

    def _weights_to_trace(self) -> list[Tensor]:
        untraced = self._engine.untraced
        return [
            self[name]._outline if number in untraced else self[name]()
            for number, name in enumerate(self._names)
        ]

    def _start(self) -> None:
        super()._start()
        if self._engine.keyed:
            guards.watch()
        self._ready_cache()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "EmbeddingTables":
        super()._apply(fn, recurse)
        self._ready_cache()
        return self

    def _save_to_state_dict(self, *args: Any) -> None:
        self._ready_cache()
        super()._save_to_state_dict(*args)

    def _ready_cache(self) -> None:
        """A view of a table that is taken before its cache exists would not flush that cache."""
        if self._engine.cached:
            self._engine.plan_for(self._weights())

    def _new_engine(self) -> Engine:
        numbers = {name: number for number, name in enumerate(self._names)}
        holders = [self[name] for name in self._names]
        are_sharded = [isinstance(it, KeyedWeight) and it.ranks.group is not None for it in holders]
        readers = [
            Reader(
                f"feature {name!r}", numbers[it.table], it.pooling, are_sharded[numbers[it.table]]
            )
            for name, it in self._features.items()
        ]
        return Engine(self, readers, Padding(), holders)


def _check_specs(tables: Mapping[str, object], features: Mapping[str, Feature]) -> None:
    if not tables:
        raise ValueError("tables must have at least one table, got none")
    for kinds, specs in (((Table, KeyedTable), tables), ((Feature,), features)):
        for name, spec in specs.items():
            if not isinstance(spec, kinds):
                wanted = " or ".join(kind.__name__ for kind in kinds)
                raise TypeError(
                    f"{name!r} must be a serrate.nn.{wanted}, got {type(spec).__name__}"
                )
    for name, feature in features.items():
        if feature.table not in tables:
            raise ValueError(
                f"feature {name!r} reads the table {feature.table!r}, "
                f"but the tables are {[*tables]}"
            )
    if unread := tables.keys() - {feature.table for feature in features.values()}:
        raise ValueError(f"no feature reads the tables {sorted(unread)}")
