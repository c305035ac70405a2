"""Holds a module's quantised tables in one buffer, and looks up groups of its features."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from serrate.embedding._modules.storage import host_zeros, kept_on_host
from serrate.embedding._modules.tracing import is_making_a_program
from serrate.embedding._served.layout import RANGE_BYTES, Layout, Spec
from serrate.embedding.enums import EmbeddingLocation, PoolingMode, SparseType
from serrate.nn import _ops
from serrate.nn._faults import Faults
from serrate.nn._keyed.index import Entries, empty_slots
from serrate.nn._keyed.saving import check_rows
from serrate.nn._lookup import Ids, Reader
from serrate.nn._specs import DTYPES, check_dtype

#: The kernels need no more, and a narrow row would double with FBGEMM's 16.
_ROW_ALIGNMENT = 4
_PRECISIONS = {8: SparseType.INT8, 4: SparseType.INT4}
_OUTPUT_DTYPES = {dtype: SparseType.from_dtype(dtype).as_int() for dtype in DTYPES}
_VALUES_AT_ONCE = 2**26
_OF_A_GROUP = "weights_placements", "weights_offsets", "weights_tys", "D_offsets", "rows_per_table"


class Stored(NamedTuple):
    """Describes one table."""

    #: Its entries in the `state_dict` begin with this.
    prefix: str
    #: A keyed table has a row of zeros besides, which is its first and serves unknown ids.
    rows: int
    dim: int
    is_on_host: bool = False
    is_keyed: bool = False
    padding_id: int | None = None


class QuantizedRows(nn.Module):
    """What the quantised modules share. Many threads may call one at once."""

    weights: Tensor
    host_weights: Tensor
    _like: Tensor

    def __init__(
        self,
        tables: Sequence[Stored],
        readers: Sequence[Reader],
        like: Tensor,
        *,
        bits: int,
        padding: int | None,
        checks_programs: bool,
    ) -> None:
        """The results have the device and the dtype of `like`. The id `padding` reads zeros."""
        super().__init__()
        self.bits, self._padding, self._checks_programs = bits, padding, checks_programs
        # A pickle then names no private class.
        self._table_fields: list[tuple[Any, ...]] = [*map(tuple, tables)]
        self._reader_fields: list[tuple[Any, ...]] = [*map(tuple, readers)]
        self.register_buffer("_like", like.new_empty(0), persistent=False)
        groups: dict[int, list[int]] = {}
        for number, reader in enumerate(readers):
            groups.setdefault(0 if reader.pooling else tables[reader.table].dim, []).append(number)
        self._groups = [*groups.values()]
        self._allocate()

    @property
    def _tables(self) -> list[Stored]:
        return [Stored(*fields) for fields in self._table_fields]

    @property
    def _readers(self) -> list[Reader]:
        return [Reader(*fields) for fields in self._reader_fields]

    def check(self) -> None:
        """Waits for the GPU, and raises if a call so far has had a bad id or bad offsets."""
        if self.weights.is_cuda:
            torch.cuda.synchronize(self.weights.device)
        for faults in self._faults:
            faults.raise_first()

    def extra_repr(self) -> str:
        return f"bits={self.bits}, bytes={self.weights.numel() + self.host_weights.numel()}"

    def _layout(self) -> Layout:
        places = EmbeddingLocation.DEVICE, EmbeddingLocation.MANAGED
        specs = [
            Spec(
                each.rows + each.is_keyed, each.dim, _PRECISIONS[self.bits], places[each.is_on_host]
            )
            for each in self._tables
        ]
        return Layout(specs, _ROW_ALIGNMENT)

    @torch.inference_mode(False)
    def _allocate(self) -> None:
        """Makes tables of zeros, of which the keyed ones have no ids."""
        layout, device, readers = self._layout(), self._like.device, self._readers
        buffers = {
            "weights": torch.zeros(layout.own_size, dtype=torch.uint8, device=device),
            "host_weights": host_zeros(layout.mapped_size, torch.uint8, device),
        }
        for number, table in enumerate(self._tables):
            if table.is_keyed:
                buffers[f"_index_{number}"] = empty_slots(table.rows + 1, device)
        for number, group in enumerate(self._groups):
            tensors = layout.of_features([readers[each].table for each in group], device)
            are_means = [readers[each].pooling == "mean" for each in group]
            tensors["is_mean"] = torch.tensor(are_means, dtype=torch.int32, device=device)
            buffers |= {f"_{name}_{number}": tensor for name, tensor in tensors.items()}
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)
        self._sizes = layout.own_size, layout.mapped_size
        self._start()

    @torch.inference_mode(False)
    def _start(self) -> None:
        tables, readers = self._tables, self._readers
        self._faults = [
            Faults(
                [readers[each].name for each in group],
                [tables[readers[each].table].rows for each in group],
                self._padding,
                self._like.device,
            )
            for group in self._groups
        ]

    def _rows_of(self, number: int, layout: Layout) -> Tensor:
        """Returns a view of a table's rows, without their padding and the one of zeros."""
        table, stride = self._tables[number], layout.strides[number]
        buffer = self.host_weights if table.is_on_host else self.weights
        start = layout.starts[number] + table.is_keyed * stride
        return buffer[start : start + table.rows * stride].view(-1, stride)[
            :, : layout.row_bytes[number]
        ]

    def _fill(self, tables: Sequence[tuple[Tensor, Tensor | None]]) -> None:
        """Takes each table's floats, and the ids of a keyed one. It works in pieces."""
        layout = self._layout()
        for number, (floats, ids) in enumerate(tables):
            table, count = self._tables[number], max(_VALUES_AT_ONCE // floats.shape[1], 1)
            for source, target in zip(
                floats.split(count), self._rows_of(number, layout).split(count), strict=True
            ):
                values = source.float()
                if self.bits == 4 and table.dim % 2:
                    values = torch.cat([values, values[:, :1]], 1)
                coded = torch.ops.serrate.FloatToFusedNBitRowwiseQuantizedSBHalf(values, self.bits)
                if not (
                    values.isfinite().all()
                    and coded[:, -RANGE_BYTES:].contiguous().view(torch.float16).isfinite().all()
                ):
                    raise ValueError(
                        f"{table.prefix}weight has values that are not finite, or beyond "
                        "float16's range"
                    )
                target.copy_(coded.roll(RANGE_BYTES, 1))
            if ids is not None:
                self._index(number, ids)

    def _index(self, number: int, ids: Tensor) -> None:
        index = self.get_buffer(f"_index_{number}")
        ids = ids.to(index)
        _ops.insert_keys(index, Entries(ids, torch.zeros_like(ids), ids.new_empty(0, 3)).as_slots())

    def _ids_to_rows(self, number: int, ids: Tensor) -> Tensor:
        table = Stored(*self._table_fields[number])
        if not table.is_keyed:
            return ids
        rows = _ops.find_keys(getattr(self, f"_index_{number}"), ids) + 1
        return rows if table.padding_id is None else rows.where(ids.long() != table.padding_id, -1)

    def _look_up(self, number: int, ids: Ids, weights: Tensor | None) -> Tensor:
        """Serves one group. A program cannot raise on a later call, so it raises at once."""
        ops, readers = (
            torch.ops.serrate,
            [Reader(*self._reader_fields[each]) for each in self._groups[number]],
        )
        is_program = torch.compiler.is_compiling() or is_making_a_program()
        report: tuple[bool, Tensor | None, Tensor]
        if is_program:
            are_unsound = self._like.new_zeros(1, dtype=torch.int64)
            # Inductor fails on an op that may write, and is given nothing to write to.
            report = self._checks_programs, None, are_unsound
        else:
            faults = self._faults[number]
            faults.raise_first()
            report, are_unsound = (False, faults.count, faults.of_ids.word), faults.of_offsets.word

        indices, offsets = ids.ids[0], ids.offsets[0]
        if ids.bases:
            indices, offsets = _ops.join_rows(*ids, self._padding, are_unsound)
            if is_program:
                # The lookup finds such offsets, and so reports the join's fault.
                offsets = offsets.where(are_unsound == 0, -1)
        if any(reader.pooling == "mean" for reader in readers):
            factors = ops._embedding_forward__mean_factors(
                indices, offsets, getattr(self, f"_is_mean_{number}"), None
            )
            weights = factors if weights is None else weights * factors

        *tensors, rows = (getattr(self, f"_{name}_{number}") for name in _OF_A_GROUP)
        total_dim = sum(Stored(*self._table_fields[reader.table]).dim for reader in readers)
        output: Tensor = ops._quantized_lookup(
            *(self.weights, self.host_weights, *tensors, total_dim),
            *(rows, *self._sizes, _ROW_ALIGNMENT, -1, -1),
            *[None] * 5,  # There is neither pruning nor a cache.
            *(*report, True),
            *(indices, offsets, weights),
            int(PoolingMode.SUM if readers[0].pooling else PoolingMode.NONE),
            _OUTPUT_DTYPES[self._like.dtype],
        )
        if output.is_cpu and not is_program:
            faults.raise_first()
        return output

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedRows":
        """A table on the host never passes through a GPU's memory, which it may not fit."""
        like = fn(self._like)
        check_dtype("the results of a quantised module", like.dtype)
        if self._like.is_meta and not like.is_meta:
            self._like = like
            self._allocate()
            return self
        on_host, self.host_weights = self.host_weights, self.host_weights[:0]
        try:
            super()._apply(fn, recurse)
        finally:
            self.host_weights = kept_on_host(on_host, self.weights.device)
        self._start()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        layout = self._layout()
        destination[f"{prefix}bits"] = torch.tensor(self.bits, device="cpu")
        for number, table in enumerate(self._tables):
            rows = self._rows_of(number, layout)
            device = "cpu" if table.is_on_host and rows.is_cuda else rows.device
            destination[f"{prefix}{table.prefix}weight"] = rows.to(device, copy=True).contiguous()
            if table.is_keyed:
                slots = self.get_buffer(f"_index_{number}")
                # Empty slots have the row -1, so they come first.
                order = slots[:, 1].argsort()[len(slots) - table.rows :]
                destination[f"{prefix}{table.prefix}ids"] = slots[order, 0]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """It takes all tables or none, and a keyed one may have any size."""
        given = {
            key.removeprefix(prefix): it for key, it in state_dict.items() if key.startswith(prefix)
        }
        needed = {"bits", *(f"{each.prefix}weight" for each in self._tables)}
        needed |= {f"{each.prefix}ids" for each in self._tables if each.is_keyed}
        unexpected_keys += [prefix + name for name in given if name not in needed]
        missing_keys += (missing := [prefix + name for name in sorted(needed - given.keys())])
        if missing:
            if given:
                error_msgs.append(
                    f"a quantised module needs all its entries, but lacks {missing}. To load "
                    "floats, quantise the module afterwards"
                )
            return
        try:
            tables = self._checked(given)
        except ValueError as error:
            return error_msgs.append(f"{prefix}{error}")
        if self._like.is_meta:
            self._like = torch.empty_like(
                self._like, device=given[f"{tables[0].prefix}weight"].device
            )
        if tables != self._tables or self.weights.is_meta:
            self._table_fields = [*map(tuple, tables)]
            self._allocate()
        layout = self._layout()
        for number, table in enumerate(tables):
            self._rows_of(number, layout).copy_(given[f"{table.prefix}weight"])
            if table.is_keyed:
                self.get_buffer(f"_index_{number}").fill_(-1)
                self._index(number, given[f"{table.prefix}ids"])

    def _checked(self, given: Mapping[str, Tensor]) -> list[Stored]:
        """Returns the tables as they will be. A ValueError begins with an entry's name."""
        if (bits := int(given["bits"])) != self.bits:
            raise ValueError(f"bits must be {self.bits}, got {bits}")
        tables = []
        for table, row_bytes in zip(self._tables, self._layout().row_bytes, strict=True):
            rows = given[f"{table.prefix}weight"]
            try:
                if table.is_keyed:
                    check_rows(ids := given[f"{table.prefix}ids"], {})
                    if len(ids.unique()) < len(ids):
                        raise ValueError("ids must be distinct")
                    table = table._replace(rows=len(ids))
                if (rows.dtype, [*rows.shape]) != (torch.uint8, shape := [table.rows, row_bytes]):
                    raise ValueError(
                        f"weight must be uint8 of {shape}, got {rows.dtype} of {[*rows.shape]}"
                    )
            except ValueError as error:
                raise ValueError(f"{table.prefix}{error}") from None
            tables.append(table)
        return tables

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return {name: value for name, value in state.items() if name != "_faults"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.host_weights = kept_on_host(self.host_weights, self.weights.device)
        self._start()
