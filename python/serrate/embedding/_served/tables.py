"""The tensors of FBGEMM's module of quantised tables, and the methods that set them up."""

from collections.abc import Sequence
from operator import index
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from serrate.embedding._modules.offered import refuse_unless, require
from serrate.embedding._modules.storage import host_zeros
from serrate.embedding._served import pruning
from serrate.embedding._served.layout import RANGE_BYTES, Layout, Spec
from serrate.embedding.enums import EmbeddingLocation, SparseType

TableSpec = tuple[str, int, int, SparseType, EmbeddingLocation]

_PRECISIONS = [SparseType[name] for name in ("FP32", "FP16", "FP8", "INT8", "INT4", "INT2")]
_LOCATIONS = [*EmbeddingLocation][:4]
#: These describe the tables, so a checkpoint must agree with them.
_CONSTANTS = "D_offsets", "rows_per_table", "weights_tys"
_MAPS = {
    "array": ("index_remappings_array", "index_remappings_array_offsets"),
    "hashed": ("index_remapping_hash_table", "index_remapping_hash_table_offsets"),
}


def checked_specs(specs: Sequence[TableSpec]) -> list[TableSpec]:
    require(len(specs) > 0, "embedding_specs must have at least one table, got none")
    checked = [
        (name, index(rows), index(dim), SparseType(precision), EmbeddingLocation(location))
        for name, rows, dim, precision, location in specs
    ]
    for name, rows, dim, precision, location in checked:
        refuse_unless("the table type", precision, _PRECISIONS)
        refuse_unless("EmbeddingLocation", location, _LOCATIONS)
        require(
            rows >= 0 and dim > 0,
            f"table {name!r} must have no negative number of rows and a positive width, got "
            f"{rows} and {dim}",
        )
        require(
            dim * precision.bit_rate() % 8 == 0,
            "For quantized types we need to at least pack at byte granularity, "
            f"dim: {dim}, weight_ty: {precision}",
        )
    return checked


def check_places(specs: Sequence[TableSpec], device: torch.device) -> None:
    are_on_cpu = [location == EmbeddingLocation.HOST for *_, location in specs]
    if device.type == "cpu":
        require(all(are_on_cpu), "CPU device requires EmbeddingLocation.HOST for location!")
    elif not (device.type == "meta" and all(are_on_cpu)):
        require(not any(are_on_cpu), "EmbeddingLocation.HOST doesn't work for CUDA device!")


class ServedTables(nn.Module):
    """Its `state_dict` has no rows, since TorchRec saves and loads those through the views."""

    __jit_ignored_attributes__: ClassVar[tuple[str, ...]] = ("embedding_specs",)
    rows_per_table: Tensor
    original_rows_per_table: Tensor
    index_remappings_array: Tensor
    index_remapping_hash_table: Tensor

    def __init__(
        self,
        specs: list[TableSpec],
        table_of: list[int],
        device: torch.device,
        row_alignment: int,
        *,
        cacheline_alignment: bool,
        enforce_hbm: bool,
        indices_dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.embedding_specs, self.feature_table_map = specs, table_of
        self.current_device, self.row_alignment = device, row_alignment
        self.cacheline_alignment, self.enforce_hbm = cacheline_alignment, enforce_hbm
        self.indices_dtype = indices_dtype
        self.feature_names = [name for name, *_ in specs]
        self._rows = [rows for _, rows, *_ in specs]
        self._range_bytes = [0 if spec[3].is_float() else RANGE_BYTES for spec in specs]
        self.total_D = sum(specs[table][2] for table in table_of)
        require(
            self.total_D < 2**31, f"the features' widths must sum to below 2^31, got {self.total_D}"
        )
        self._lay_out()
        self._set_maps("array", None)

    def _layout(self) -> Layout:
        specs = [Spec(*spec[1:]) for spec in self.embedding_specs]
        return Layout(specs, self.row_alignment, self.cacheline_alignment)

    @torch.inference_mode(False)
    def _lay_out(self) -> None:
        """Describes the tables for the present device, and leaves them without memory."""
        layout, device = self._layout(), self.current_device
        self.use_cpu = all(each.location == EmbeddingLocation.HOST for each in layout.specs)
        self._row_bytes, self._strides = layout.row_bytes, layout.strides
        self._are_mapped = [each.is_mapped for each in layout.specs]
        self.weights_physical_offsets = layout.starts
        self.weights_physical_placements = [int(each.location) for each in layout.specs]
        self.host_size, self.dev_size = (
            (layout.own_size, 0) if self.use_cpu else (0, layout.own_size)
        )
        self.uvm_size = layout.mapped_size

        tensors = layout.of_features(self.feature_table_map, device)
        self.weights_placements, self.weights_offsets = (
            tensors["weights_placements"],
            tensors["weights_offsets"],
        )
        for name in _CONSTANTS:
            self.register_buffer(name, tensors[name])
        self.weight_initialized = False
        self.weights_dev, self.weights_host, self.weights_uvm = (
            torch.empty(0, dtype=torch.uint8, device=device) for _ in range(3)
        )

    @torch.inference_mode(False)
    def initialize_weights(self) -> None:
        """Allocates the tables as zeros, unless they exist."""
        if self.weight_initialized:
            return
        device = self.current_device
        self.weights_dev = torch.zeros(self.dev_size, dtype=torch.uint8, device=device)
        self.weights_host = self.weights_dev.new_zeros(self.host_size)
        self.weights_uvm = (
            self.weights_dev.new_zeros(self.uvm_size)
            if self.enforce_hbm
            else host_zeros(self.uvm_size, torch.uint8, device)
        )
        self.weight_initialized = True

    def _own_weights(self) -> Tensor:
        assert self.weight_initialized, "weight needs to be initialized before forward function"
        return self.weights_host if self.use_cpu else self.weights_dev

    def _padded_rows(self, table: int) -> Tensor:
        own = self._own_weights()
        buffer = self.weights_uvm if self._are_mapped[table] else own
        rows, stride = self._rows[table], self._strides[table]
        return buffer.narrow(0, self.weights_physical_offsets[table], rows * stride).view(
            rows, stride
        )

    @torch.jit.export
    def split_embedding_weights(
        self, split_scale_shifts: bool = True
    ) -> list[tuple[Tensor, Tensor | None]]:
        """Returns uint8 views of each table: its values, and any scales and biases, `[rows, 4]`.

        Without `split_scale_shifts`, they are the whole padded rows, and None.
        """
        views: list[tuple[Tensor, Tensor | None]] = []
        for table, range_bytes in enumerate(self._range_bytes):
            rows = self._padded_rows(table)
            ranges: Tensor | None = None
            if split_scale_shifts:
                if range_bytes > 0:
                    ranges = rows[:, :range_bytes]
                rows = rows[:, range_bytes : self._row_bytes[table]]
            views.append((rows, ranges))
        return views

    # In inference mode a view of another dtype would not count its writes, which the cache needs.
    @torch.inference_mode(False)
    def split_embedding_weights_with_scale_bias(
        self, split_scale_bias_mode: int = 1
    ) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
        """Returns three views of each table, of which those that do not apply are None.

        Mode 0 gives the padded rows, 1 the values and the scales with the biases, and 2 the values,
        the float16 scales and the float16 biases.
        """
        if split_scale_bias_mode not in (0, 1, 2):
            raise ValueError(
                f"split_scale_bias_mode must be 0, 1 or 2, got {split_scale_bias_mode}"
            )
        return [
            (values, ranges, None)
            if ranges is None or split_scale_bias_mode == 1
            else (values, ranges[:, :2].view(torch.float16), ranges[:, 2:].view(torch.float16))
            for values, ranges in self.split_embedding_weights(split_scale_bias_mode > 0)
        ]

    def fill_random_weights(self) -> None:
        """Draws the bytes of all values, but leaves the scales and biases."""
        self.initialize_weights()
        for values, _ in self.split_embedding_weights():
            values.random_(255)

    def assign_embedding_weights(
        self, q_weight_list: Sequence[tuple[Tensor, Tensor | None]]
    ) -> None:
        """Copies in what `split_embedding_weights` gives. If any is unlike that, none is copied."""
        views = self.split_embedding_weights()
        require(
            len(q_weight_list) == len(views),
            f"there must be weights for each of {len(views)} tables, got {len(q_weight_list)}",
        )
        for name, own, given in zip(self.feature_names, views, q_weight_list, strict=True):
            wanted, found = (
                [it if it is None else (it.dtype, [*it.shape]) for it in pair]
                for pair in (own, given)
            )
            require(
                wanted == found,
                f"the values and ranges of table {name!r} must be {wanted}, got {found}",
            )
        for own, given in zip(views, q_weight_list, strict=True):
            for target, source in zip(own, given, strict=True):
                if target is not None and source is not None:
                    target.copy_(source)

    @torch.jit.export
    def embedding_inplace_update(
        self,
        update_table_indices: list[int],
        update_row_indices: list[list[int]],
        update_weights: list[Tensor],
    ) -> None:
        """Overwrites whole padded rows of some tables. Of a repeated row, the last stays."""
        count = len(update_table_indices)
        if len(update_row_indices) != count or len(update_weights) != count:
            raise ValueError("there must be rows and weights for each table that is updated")
        for table, rows, weights in zip(update_table_indices, update_row_indices, update_weights):  # noqa: B905
            if table < 0 or table >= len(self._rows):
                raise IndexError(f"a table must be from 0 to {len(self._rows) - 1}, got {table}")
            shape = [len(rows), self._strides[table]]
            if len(rows) > 0 and (min(rows) < 0 or max(rows) >= self._rows[table]):
                raise IndexError(
                    f"table {table} has {self._rows[table]} rows, got {min(rows)} to {max(rows)}"
                )
            if len(rows) > 0 and (list(weights.shape) != shape or weights.dtype != torch.uint8):
                raise ValueError(
                    f"the rows for table {table} must be uint8 of {shape}, got "
                    f"{weights.dtype} of {list(weights.shape)}"
                )
        for table, rows, weights in zip(update_table_indices, update_row_indices, update_weights):  # noqa: B905
            last = {row: position for position, row in enumerate(rows)}
            if len(rows) > 0:
                target = self._padded_rows(table)
                sources = weights.to(target.device)[
                    torch.tensor(list(last.values()), device=target.device)
                ]
                target.index_copy_(
                    0, torch.tensor(list(last.keys()), device=target.device), sources
                )

    def set_index_remappings(
        self,
        index_remapping: Sequence[Tensor | None],
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
    ) -> None:
        """Prunes the tables: `index_remapping[table][id]` is the id's row, or -1.

        A table whose map is None is not pruned. A hashed map keeps only the ids that have rows.
        """
        maps = pruning.checked(index_remapping, self._rows, self.indices_dtype)
        num_ids = [len(maps[table]) or self._rows[table] for table in self.feature_table_map]
        if use_array_for_index_remapping:
            self._set_maps("array", pruning.as_array(maps), num_ids)
        else:
            self._set_maps(
                "hashed", pruning.as_hashed(maps, self._rows, pruning_hash_load_factor), num_ids
            )

    def set_index_remappings_array(self, index_remapping: Sequence[Tensor | None]) -> None:
        """The same as `set_index_remappings`, with its defaults."""
        self.set_index_remappings(index_remapping)

    @torch.inference_mode(False)
    def _set_maps(
        self, kind: str, maps: tuple[Tensor, Tensor] | None, num_ids: Sequence[int] = ()
    ) -> None:
        device = self.current_device
        empty = (
            torch.empty(0, dtype=self.indices_dtype, device=device),
            torch.empty(0, dtype=torch.int64, device=device),
        )
        for each, names in _MAPS.items():
            for name, tensor in zip(names, maps if maps and each == kind else empty, strict=True):
                self.register_buffer(name, tensor.to(device, copy=True))
        self.register_buffer(
            "original_rows_per_table", torch.tensor(num_ids, dtype=torch.int64, device=device)
        )
        self._follow_maps()

    def _follow_maps(self) -> None:
        """The stored bounds go by table, but the lookup needs each feature's."""
        self._is_hashed = self.index_remapping_hash_table.numel() > 0
        self._is_pruned = self._is_hashed or self.index_remappings_array.numel() > 0
        bounds = self.get_buffer(_MAPS["hashed" if self._is_hashed else "array"][1])
        ends = [table + end for table in self.feature_table_map for end in (0, 1)]
        self._map_bounds = bounds[ends] if self._is_pruned else bounds.new_empty(0)

    def _maps(self) -> Tensor:
        return self.index_remapping_hash_table if self._is_hashed else self.index_remappings_array

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        *_, errors = args
        for name in _CONSTANTS:
            own, given = self.get_buffer(name), state_dict.get(prefix + name)
            if (
                given is not None
                and not (given.is_meta or own.is_meta)
                and given.tolist() != own.tolist()
            ):
                return errors.append(
                    f"{prefix}{name} describes other tables: it must be {own.tolist()}, got "
                    f"{given.tolist()}"
                )
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._follow_maps()
