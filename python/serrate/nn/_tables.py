"""Many tables and features in one module."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from serrate.nn import _inputs, _plain
from serrate.nn._base import TableModule
from serrate.nn._engine import Engine
from serrate.nn._inputs import Bags
from serrate.nn._lookup import Ids, Padding, Reader
from serrate.nn._memory import packed_copies, point_at
from serrate.nn._result import Embeddings, embeddings_of
from serrate.nn._specs import Feature, Table, check_dtype

_INITIAL_RANGE = 0.05


class TableWeight(nn.Module):
    """Holds one table of an `EmbeddingTables` as its `weight`."""

    def __init__(self, table: Table, weight: Tensor) -> None:
        super().__init__()
        self.table, self.weight = table, nn.Parameter(weight)
        self._note_outline()

    def forward(self) -> Tensor:
        """A hook, such as pruning's, may first compute the weight."""
        return self.weight

    def reset_parameters(self) -> None:
        rows = self.weight.detach()
        if self.table.init is None:
            rows.uniform_(-_INITIAL_RANGE, _INITIAL_RANGE)
            return
        # An initialiser such as `torch.randn_like` returns its values.
        values = self.table.init(rows)
        if isinstance(values, Tensor) and values is not rows:
            rows.copy_(values.detach())

    def extra_repr(self) -> str:
        place = "" if self.table.place == "device" else f", place={self.table.place!r}"
        return f"{self.weight.shape[0]}, {self.weight.shape[1]}{place}"

    def _note_outline(self) -> None:
        """The compiler cannot trace a cached table, so it gets an empty one of the same kind."""
        weight = self.weight
        self._outline = torch.empty(0, weight.shape[1], dtype=weight.dtype, device=weight.device)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight" and isinstance(value, Tensor):
            self._note_outline()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "TableWeight":
        """A table on the host never passes through a GPU's memory, which it may not fit."""
        weight = self.weight
        like = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
        if self.table.place == "cached" and like.is_cpu and like.is_shared():
            raise RuntimeError(
                "processes cannot share a cached table, since each would have a cache of its own"
            )
        needs_packing = like.is_cuda or weight.is_cuda or hasattr(weight, "watcher")
        if self.table.place == "device" or not needs_packing:
            super()._apply(fn, recurse)
        elif (like.dtype, like.device) != (weight.dtype, weight.device):
            gradient, weight.grad = weight.grad, None
            (rows,) = packed_copies([weight], like.dtype, like.device)
            if weight.is_meta or rows.is_meta:
                self.weight = nn.Parameter(rows, weight.requires_grad)
            else:
                point_at(weight, rows)
            self.weight.grad = None if gradient is None else fn(gradient)
        self._note_outline()
        return self


class EmbeddingTables(TableModule):
    """Looks up many features in many tables, in a number of launches that does not grow with them.

    A call takes a mapping from each feature's name to its ids, or a `KeyedJaggedTensor`, and
    returns `Embeddings`. For B samples, a feature's ids are one of these:

    - a tensor `[B]` or `[B, L]`;
    - `(ids, offsets)` with B + 1 offsets, or `(ids, offsets, weights)`;
    - a jagged nested tensor, or TorchRec's `JaggedTensor`.

    A pooled result is `[B, dim]`. An unpooled one has its input's form, and is `[N, dim]` for N ids
    with offsets. The id -1 is padding: it reads zeros, and a mean does not count it.

    Args:
        tables: Each table by its name. Its parameter is `module[name].weight`.
        features: Each feature by its name. By default each table has one summed feature.
        device: The device on which the lookups run.
        output_dtype: By default, the results have the widest dtype among the tables.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        features: Mapping[str, Feature] | None = None,
        *,
        device: torch.device | str | int | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        features = {name: Feature(name) for name in tables} if features is None else dict(features)
        _check_specs(tables, features)
        check_dtype("output_dtype", output_dtype)
        self._features, self._output_dtype = features, output_dtype
        weights = _allocate({each.table: tables[each.table] for each in features.values()}, device)
        for name, table in tables.items():
            if not name or "." in name or hasattr(self, name):
                raise ValueError(
                    f"a table's name must have no dot, nor be a module's attribute, got {name!r}"
                )
            self.add_module(name, holder := TableWeight(table, weights[name]))
            holder.reset_parameters()
        self._names = [*tables]
        self._start()

    def __getitem__(self, table: str) -> TableWeight:
        return self._modules[table]  # type: ignore[return-value]

    def forward(self, inputs: Any) -> Embeddings:
        weights, groups = self._plan()
        readers = self._engine.readers
        dims = [weights[reader.table].shape[1] for reader in readers]
        dtypes = [weight.dtype for weight in weights]
        dtype = self._output_dtype or reduce(torch.promote_types, dict.fromkeys(dtypes))
        if _inputs.is_keyed(inputs) and len(groups) == 1 and inputs.keys() == [*self._features]:
            return self._of_keyed(inputs, weights, dims, dtype)

        features = self._bags_of(inputs, weights[0].device)
        batch_size, blocks = features[0].batch_size, []
        results: dict[int, Tensor] = {}
        for number, group in enumerate(groups):
            ids, sample_weights = _inputs.to_join([features[each] for each in group])
            is_pooled = readers[group[0]].pooling is not None
            sizes = [dims[each] if is_pooled else features[each].ids.numel() for each in group]
            shape = [batch_size, sum(sizes)] if is_pooled else [sum(sizes), dims[group[0]]]
            output = self._look_up(number, weights, ids, sample_weights, shape, dtype)
            results.update(zip(group, _split(output, sizes, int(is_pooled)), strict=True))
            blocks += [output] if is_pooled else []
        if not groups:
            for number, (reader, bags) in enumerate(zip(readers, features, strict=True)):
                rows = _plain.look_up(weights[reader.table], bags, reader.pooling)
                results[number] = rows.to(dtype)
        return self._assembled(features, results, blocks, dims)

    def _assembled(
        self,
        features: list[Bags],
        results: dict[int, Tensor],
        blocks: list[Tensor],
        dims: list[int],
    ) -> Embeddings:
        """`blocks` are the outputs of the pooled lookups. Unless there is one, they are copied."""
        readers = self._engine.readers
        numbers = [number for number, reader in enumerate(readers) if reader.pooling is not None]
        if len(blocks) == 1:
            (pooled,) = blocks
        elif numbers:
            pooled = torch.cat([results[number] for number in numbers], 1)
            views = _split(pooled, [dims[number] for number in numbers], 1)
            results.update(zip(numbers, views, strict=True))
        else:
            pooled = results[0].new_empty(features[0].batch_size, 0)
        formed = [
            results[number] if reader.pooling else _in_form_of(bags, results[number])
            for number, (reader, bags) in enumerate(zip(readers, features, strict=True))
        ]
        return embeddings_of(self._features, formed, pooled)

    def _of_keyed(
        self, keyed: Any, weights: list[Tensor], dims: list[int], dtype: torch.dtype
    ) -> Embeddings:
        """Its tensors are one lookup's batch as they are."""
        first = self._engine.readers[0]
        bags = _inputs.whole(keyed, first.name, weights[0].device)
        ids = Ids([bags.ids], [bags.offsets], [], bags.batch_size)
        if first.pooling is None:
            rows = self._look_up(0, weights, ids, None, [len(bags.ids), dims[0]], dtype)
            results = _split(rows, keyed.length_per_key(), 0) if len(dims) > 1 else [rows]
            return embeddings_of(self._features, results, rows.new_empty(bags.batch_size, 0))
        sample_weights = None if bags.weights is None else bags.weights.float()
        pooled = self._look_up(0, weights, ids, sample_weights, [bags.batch_size, sum(dims)], dtype)
        return embeddings_of(self._features, _split(pooled, dims, 1), pooled)

    def _bags_of(self, inputs: Any, device: torch.device) -> list[Bags]:
        readers = self._engine.readers
        if _inputs.is_keyed(inputs):
            keys = inputs.keys()
            _inputs.check_names(keys, self._features)
            whole, ends = _inputs.whole(inputs, readers[0].name, device), inputs.offset_per_key()
            parts = [_inputs.part(whole, keys.index(name), ends) for name in self._features]
            # It has weights for all its features or for none.
            return [
                bags if reader.pooling else bags._replace(weights=None)
                for reader, bags in zip(readers, parts, strict=True)
            ]
        if not isinstance(inputs, Mapping):
            raise TypeError(
                f"the input must map the features {[*self._features]} to their ids, "
                f"got {type(inputs).__name__}"
            )
        _inputs.check_names(inputs.keys(), self._features)
        features = [
            _inputs.bags_of(reader.name, inputs[name], device)
            for name, reader in zip(self._features, readers, strict=True)
        ]
        _inputs.check_batch_sizes([reader.name for reader in readers], features)
        for reader, bags in zip(readers, features, strict=True):
            if reader.pooling is None and bags.weights is not None:
                raise ValueError(f"{reader.name} has no pooling, so it takes no weights")
        return features

    def _weights(self) -> list[Tensor]:
        # A call is far slower, but only it finds a weight that is computed.
        holders = [self[name] for name in self._names]
        found = [holder._parameters.get("weight") for holder in holders]
        return [
            holder() if each is None else each for holder, each in zip(holders, found, strict=True)
        ]

    def _weights_to_trace(self) -> list[Tensor]:
        cached = self._engine.cached
        return [
            self[name]._outline if number in cached else self[name]()
            for number, name in enumerate(self._names)
        ]

    def _start(self) -> None:
        super()._start()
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
        readers = [
            Reader(f"feature {name!r}", numbers[feature.table], feature.pooling)
            for name, feature in self._features.items()
        ]
        return Engine(self, readers, Padding(), [self[name].table for name in self._names])


def _check_specs(tables: Mapping[str, Table], features: Mapping[str, Feature]) -> None:
    if not tables:
        raise ValueError("tables must have at least one table, got none")
    for kind, specs in ((Table, tables), (Feature, features)):
        for name, spec in specs.items():
            if not isinstance(spec, kind):
                raise TypeError(
                    f"{name!r} must be a serrate.nn.{kind.__name__}, got {type(spec).__name__}"
                )
    for name, feature in features.items():
        if feature.table not in tables:
            raise ValueError(
                f"feature {name!r} reads the table {feature.table!r}, "
                f"but the tables are {[*tables]}"
            )
    if unread := tables.keys() - {feature.table for feature in features.values()}:
        raise ValueError(f"no feature reads the tables {sorted(unread)}")


def _allocate(
    tables: Mapping[str, Table], device: torch.device | str | int | None
) -> dict[str, Tensor]:
    """The cached tables of one dtype are made back to back, where the cache needs them."""
    device, weights = torch.empty(0, device=device).device, {}
    on_host: dict[object, list[str]] = {}
    for name, table in tables.items():
        is_on_host = table.place != "device"
        weights[name] = torch.empty(
            table.rows, table.dim, dtype=table.dtype, device="meta" if is_on_host else device
        )
        if is_on_host:
            buffer = weights[name].dtype if table.place == "cached" else name
            on_host.setdefault(buffer, []).append(name)
    for names in on_host.values():
        outlines = [weights[name] for name in names]
        weights.update(zip(names, packed_copies(outlines, outlines[0].dtype, device), strict=True))
    return weights


def _split(output: Tensor, sizes: Sequence[int], dim: int) -> Sequence[Tensor]:
    return [output] if len(sizes) == 1 else output.split(list(sizes), dim)


def _in_form_of(bags: Bags, rows: Tensor) -> Tensor:
    if bags.is_nested:
        return torch.nested.nested_tensor_from_jagged(rows, bags.offsets)
    return rows.view(*bags.ids.shape, rows.shape[1])
