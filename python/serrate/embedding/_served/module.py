"""FBGEMM's module of quantised tables: its lookup, its row cache, and its moves between devices."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from serrate._native import embedding as native
from serrate.embedding._modules import ops
from serrate.embedding._modules.arguments import check_index_type, checked_map
from serrate.embedding._modules.cache_stats import Statistics
from serrate.embedding._modules.flag import HostFlag
from serrate.embedding._modules.offered import FLOATS, refuse, refuse_unless, require
from serrate.embedding._modules.tracing import is_making_a_program
from serrate.embedding._served import pruning, tables
from serrate.embedding._served.cache import CacheOptions, RowCache
from serrate.embedding._served.layout import RANGE_BYTES
from serrate.embedding._served.tables import ServedTables, TableSpec
from serrate.embedding.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    EmbeddingLocation,
    PoolingMode,
    RecordCacheMetrics,
    SparseType,
    UVMCacheStatsIndex,
)

#: A checkpoint has these only with a cache. They are never loaded, since a cache holds only copies.
_OF_A_CACHE = (
    "cache_hash_size_cumsum",
    "cache_index_table_map",
    "lxu_cache_state",
    "lxu_cache_weights",
    "lxu_state",
    "cache_miss_counter",
)


# Under fx, an argument that may be None is always a proxy.
@torch.fx.wrap
def move_optional(tensor: Tensor | None, device: torch.device) -> Tensor | None:
    """Traced models call this."""
    return None if tensor is None else tensor.to(device, non_blocking=device.type == "cuda")


class IntNBitTableBatchedEmbeddingBagsCodegen(ServedTables):
    """Looks up many features in quantised tables, in one launch. Many threads may call it at once.

    It has FBGEMM's arguments, byte layout and `state_dict`. `docs/reference/quantized.md` explains
    them.

    Args:
        embedding_specs: Each table's name, rows, width, `SparseType` and `EmbeddingLocation`.
        feature_table_map: The number of each feature's table. By default, each table has one.
        index_remapping: The maps of `set_index_remappings`, for pruned tables.
        device: By default, the current GPU.
        weight_lists: The rows, as `assign_embedding_weights` takes them. Without these, call
            `initialize_weights` before the first lookup.
        row_alignment: Rows are padded to a multiple of this: by default 1 on the CPU, and else 16.

    Example:
        >>> from serrate.embedding import EmbeddingLocation, SparseType
        >>> coded = ops.FloatToFusedNBitRowwiseQuantizedSBHalf(tensor([[0.0, 15], [3, 3]]), 4)
        >>> tables = IntNBitTableBatchedEmbeddingBagsCodegen(
        ...     [("item", 2, 2, SparseType.INT4, EmbeddingLocation.HOST)],
        ...     device="cpu",
        ...     weight_lists=[(coded[:, :-4], coded[:, -4:])],
        ... )
        >>> tables(tensor([0, 1, 1]), tensor([0, 2, 3])).tolist()
        [[3.0, 18.0], [3.0, 3.0]]
    """

    __jit_ignored_attributes__ = (
        "embedding_specs",
        "pooling_mode",
        "record_cache_metrics",
        "cache_algorithm",
        "_cache",
        "_faults",
    )
    bounds_check_warning: Tensor
    cache_miss_counter: Tensor
    table_wise_cache_miss: Tensor
    uvm_cache_stats: Tensor

    def __init__(
        self,
        embedding_specs: Sequence[TableSpec],
        feature_table_map: Sequence[int] | None = None,
        index_remapping: Sequence[Tensor | None] | None = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: str | int | torch.device | None = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        weight_lists: Sequence[tuple[Tensor, Tensor | None]] | None = None,
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
        output_dtype: SparseType = SparseType.FP16,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        enforce_hbm: bool = False,
        record_cache_metrics: RecordCacheMetrics | None = None,
        gather_uvm_cache_stats: bool | None = False,
        row_alignment: int | None = None,
        fp8_exponent_bits: int | None = None,
        fp8_exponent_bias: int | None = None,
        cache_assoc: int = native.WAYS,
        scale_bias_size_in_bytes: int = RANGE_BYTES,
        cacheline_alignment: bool = True,
        uvm_host_mapped: bool = False,
        reverse_qparam: bool = False,
        feature_names_per_table: list[list[str]] | None = None,
        indices_dtype: torch.dtype = torch.int32,
    ) -> None:
        refuse(
            reverse_qparam=reverse_qparam,
            scale_bias_size_in_bytes=scale_bias_size_in_bytes != RANGE_BYTES
            and scale_bias_size_in_bytes,
            cache_assoc=cache_assoc != native.WAYS and cache_assoc,
        )
        refuse_unless("output_dtype", SparseType(output_dtype), (*FLOATS, SparseType.INT8))
        check_index_type("indices_dtype", indices_dtype)
        specs = tables.checked_specs(embedding_specs)
        device = _resolved("cuda" if device is None else device)
        tables.check_places(specs, device)
        table_of = (
            [*range(len(specs))]
            if feature_table_map is None
            else checked_map(feature_table_map) or []
        )
        require(
            {*table_of} == {*range(len(specs))},
            "Each table must have at least one feature! feature_table_map must hold the numbers "
            f"from 0 to {len(specs) - 1}, got {table_of}",
        )
        require(
            pooling_mode != PoolingMode.NONE or len({spec[2] for spec in specs}) == 1,
            "Mixed dimension tables are only supported for pooling tables.",
        )
        super().__init__(
            specs,
            table_of,
            device,
            _alignment_for(specs[0][4]) if row_alignment is None else row_alignment,
            cacheline_alignment=cacheline_alignment,
            enforce_hbm=enforce_hbm,
            indices_dtype=indices_dtype,
        )
        self.pooling_mode, self._pooling_mode = PoolingMode(pooling_mode), int(pooling_mode)
        self.output_dtype = SparseType(output_dtype).as_int()
        self.fp8_exponent_bits = -1 if fp8_exponent_bits is None else fp8_exponent_bits
        self.fp8_exponent_bias = -1 if fp8_exponent_bias is None else fp8_exponent_bias
        self.scale_bias_size_in_bytes, self.feature_names_per_table = (
            RANGE_BYTES,
            feature_names_per_table,
        )
        # Checking costs nothing, so the mode NONE, which promises nothing, warns too.
        mode = BoundsCheckMode(bounds_check_mode).name
        self._is_fatal, self._reports_faults = mode.endswith("FATAL"), not mode.endswith("IGNORE")
        self.cache_algorithm, self.cache_load_factor = (
            CacheAlgorithm(cache_algorithm),
            cache_load_factor,
        )
        self.cache_sets, self.cache_reserved_memory = cache_sets, cache_reserved_memory
        self.record_cache_metrics = RecordCacheMetrics(*record_cache_metrics or (False, False))
        self.gather_uvm_cache_stats = bool(gather_uvm_cache_stats)
        self._start()
        if weight_lists:
            self.initialize_weights()
            self.assign_embedding_weights(weight_lists)
        if index_remapping:
            self.set_index_remappings(
                index_remapping, pruning_hash_load_factor, use_array_for_index_remapping
            )

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Returns `[B, total_D]` for `T * B + 1` offsets, or without pooling a row for each id."""
        return self._forward_impl(
            indices=indices, offsets=offsets, per_sample_weights=per_sample_weights
        )

    def _forward_impl(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """TorchRec's subclass calls this. fx traces it, and TorchScript compiles it."""
        device = self.weights_offsets.device
        if device.type != "meta":
            is_async = device.type == "cuda"
            indices, offsets = (
                indices.to(device, non_blocking=is_async),
                offsets.to(device, non_blocking=is_async),
            )
            per_sample_weights = move_optional(per_sample_weights, device)
        # TorchScript skips a branch only under such a plain test.
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            if isinstance(indices, Tensor) and not is_making_a_program():
                return self._look_up_in_python(indices, offsets, per_sample_weights)
        if self._has_cache:
            raise RuntimeError(
                "a module with a row cache cannot be exported, traced or scripted. Use "
                "EmbeddingLocation.MANAGED"
            )
        # Inductor fails on an op that may write, and is given nothing to write to.
        unread = None if self._reports_faults else self.bounds_check_warning
        return self._look_up(indices, offsets, per_sample_weights, None, unread)

    def _look_up(
        self,
        indices: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        locations: Tensor | None,
        flag: Tensor | None,
    ) -> Tensor:
        return torch.ops.serrate._quantized_lookup(
            self._own_weights(),
            self.weights_uvm,
            self.weights_placements,
            self.weights_offsets,
            self.weights_tys,
            self.D_offsets,
            self.total_D,
            self.rows_per_table,
            self.host_size + self.dev_size,
            self.uvm_size,
            self.row_alignment,
            self.fp8_exponent_bits,
            self.fp8_exponent_bias,
            self._maps() if self._is_pruned else None,
            self._map_bounds if self._is_pruned else None,
            self.original_rows_per_table if self._is_pruned else None,
            self.lxu_cache_weights if self._has_cache else None,
            locations,
            self._is_fatal,
            self.bounds_check_warning if self._reports_faults else None,
            flag,
            self._reports_faults,
            indices,
            offsets,
            weights,
            self._pooling_mode,
            self.output_dtype,
        )

    def _look_up_in_python(
        self, indices: Tensor, offsets: Tensor, weights: Tensor | None
    ) -> Tensor:
        if torch.compiler.is_compiling():
            if not self._has_cache:
                return self._look_up(indices, offsets, weights, None, None)
            return torch.compiler.disable(self._look_up_in_python)(indices, offsets, weights)
        if self._faults.take():
            warnings.warn(
                "an earlier batch had ids or offsets out of range. Such ids read zeros, and such "
                "offsets are clamped. bounds_check_warning counts them, and "
                "BoundsCheckMode.FATAL names them",
                stacklevel=1,
            )
        if self._cache is None:
            return self._look_up(indices, offsets, weights, None, self._faults.word)
        with self._cache.holding(*self._for_cache(indices, offsets)) as locations:
            return self._look_up(indices, offsets, weights, locations, self._faults.word)

    @torch.inference_mode(False)
    def _start(self) -> None:
        """Makes what belongs to the present device, apart from the tables and their maps."""
        device, layout = self.current_device, self._layout()
        self._faults, self._cache = HostFlag(device), None
        self._has_cache = any(
            each.location == EmbeddingLocation.MANAGED_CACHING and each.rows > 0
            for each in layout.specs
        )
        buffers = {"lxu_cache_weights": torch.zeros(0, 0, dtype=torch.uint8, device=device)}
        if self._has_cache:
            options = CacheOptions(
                self.cache_algorithm,
                self.cache_load_factor,
                self.cache_sets,
                self.cache_reserved_memory,
            )
            self._cache = RowCache(layout, self.feature_table_map, options, device)
            buffers = self._cache.buffers()
        for name in _OF_A_CACHE:
            self._buffers.pop(name, None)
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)
        by_feature = (
            len(self.feature_table_map) * self.record_cache_metrics.record_tablewise_cache_miss
        )
        counters = (
            ("bounds_check_warning", 1, True),
            ("table_wise_cache_miss", by_feature, True),
            ("cache_miss_counter", 4, self._has_cache),
            ("uvm_cache_stats", len(UVMCacheStatsIndex), False),
        )
        for name, size, is_saved in counters:
            self.register_buffer(
                name, torch.zeros(size, dtype=torch.int64, device=device), is_saved
            )

    def _for_cache(
        self, indices: Tensor, offsets: Tensor
    ) -> tuple[Tensor, ops.Batch, Statistics | None]:
        """A bad id would name another table's row, so the cache gets repaired copies."""
        self._own_weights()
        ids, offsets = indices.to(torch.int64, copy=True), offsets.to(torch.int64, copy=True)
        num_ids = self.original_rows_per_table if self._is_pruned else self.rows_per_table
        torch.ops.serrate.bounds_check_indices(
            num_ids, ids, offsets, BoundsCheckMode.IGNORE, ids.new_empty(1)
        )
        if self._is_pruned and len(offsets) > 1:
            features = offsets[:: (len(offsets) - 1) // len(num_ids)]
            ids = pruning.rows_of(ids, features, self._maps(), self._map_bounds)
        counts_misses, by_feature = self.record_cache_metrics
        counters = (
            self.uvm_cache_stats if self.gather_uvm_cache_stats else None,
            self.cache_miss_counter if counts_misses else None,
            self.table_wise_cache_miss if by_feature else None,
        )
        statistics = Statistics(None, *counters) if any(it is not None for it in counters) else None
        batch = ops.Batch(ids, offsets, None, None, None, 0, False, self._pooling_mode, False)
        return self.weights_uvm, batch, statistics

    def prefetch(self, indices: Tensor, offsets: Tensor) -> None:
        """Brings a later lookup's rows into the cache."""
        if self._cache is not None:
            self._cache.prefetch(*self._for_cache(indices, offsets))

    def reset_cache_states(self) -> None:
        """Empties the cache. Writing the tables does that too."""
        if self._cache is not None:
            self._cache.forget()

    def update_cache_load_factor(self, cache_load_factor: float = 0.2) -> None:
        """Makes a new, empty cache for this share of the cached tables' rows."""
        self.cache_load_factor, self.cache_sets = cache_load_factor, 0
        self._start()

    def get_cache_miss_counter(self) -> Tensor:
        """Counts the batches that had a miss, the distinct misses and rows, and the ids."""
        require(
            self.record_cache_metrics.record_cache_miss_counter,
            "record_cache_miss_counter should be true to access counter values",
        )
        return self.get_buffer("cache_miss_counter")

    def reset_cache_miss_counter(self) -> None:
        self.get_cache_miss_counter().zero_()

    def get_table_wise_cache_miss(self) -> Tensor:
        """Returns each feature's distinct misses."""
        require(
            self.record_cache_metrics.record_tablewise_cache_miss,
            "record_tablewise_cache_miss should be true to access counter values",
        )
        return self.get_buffer("table_wise_cache_miss")

    def get_uvm_cache_stats(self) -> Tensor:
        """Returns the counts that `UVMCacheStatsIndex` names."""
        require(
            self.gather_uvm_cache_stats,
            "gather_uvm_cache_stats should be set to true to access uvm cache stats.",
        )
        return self.get_buffer("uvm_cache_stats")

    def reset_uvm_cache_stats(self) -> None:
        self.get_uvm_cache_stats().zero_()

    def get_feature_num_per_table(self) -> list[int]:
        return [*map(len, self.feature_names_per_table or ())]

    def reset_weights_placements_and_offsets(self, device: torch.device, location: int) -> None:
        """Moves all tables to a location, with its default alignment. Rows and maps come along.

        Views of the old tables no longer reach the module.
        """
        device, location = _resolved(device), EmbeddingLocation(location)
        specs = tables.checked_specs([(*spec[:4], location) for spec in self.embedding_specs])
        tables.check_places(specs, device)
        has_values, was_initialized = self.current_device.type != "meta", self.weight_initialized
        rows = self.split_embedding_weights() if was_initialized and has_values else None

        # The module changes only once all the new memory is there.
        moved = object.__new__(type(self))
        vars(moved).update(vars(self), _buffers=dict(self._buffers))
        moved.embedding_specs, moved.current_device, moved.row_alignment = (
            specs,
            device,
            _alignment_for(location),
        )
        moved._lay_out()
        moved._start()
        moved.recompute_module_buffers()
        if was_initialized:
            moved.initialize_weights()
        if rows:
            moved.assign_embedding_weights(rows)
        vars(self).update(vars(moved))

    def recompute_module_buffers(self) -> None:
        """Brings all buffers to the tables' device, which `.to()` does not change."""
        require(
            not (self._is_pruned and self._maps().is_meta),
            "maps on meta have no values. Set them once the module is on its device",
        )
        tensors = self._layout().of_features(self.feature_table_map, self.current_device)
        for name, buffer in self._buffers.items():
            assert buffer is not None
            self._buffers[name] = (
                tensors[name] if name in tensors else _on(self.current_device, buffer)
            )
        self._follow_maps()

    def move_to_device_with_cache(self, device: torch.device, cache_load_factor: float) -> None:
        """Moves the tables, so that `device` holds this share of their rows."""
        location = EmbeddingLocation.from_device_and_clf(torch.device(device), cache_load_factor)
        self.cache_load_factor, self.cache_sets = cache_load_factor, 0
        self.reset_weights_placements_and_offsets(device, location)
        self.initialize_weights()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        theirs = {prefix + name for name in _OF_A_CACHE}
        own = {
            key: it
            for name, it in self._buffers.items()
            if (key := prefix + name) in theirs and name not in self._non_persistent_buffers_set
        }
        others = {key: it for key, it in state_dict.items() if key not in theirs}
        super()._load_from_state_dict(others | own, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return {name: value for name, value in state.items() if name not in ("_faults", "_cache")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # A load may have mapped the tensors to another device. A shallow copy gets its own cache.
        self.current_device, self._buffers = self.weights_offsets.device, dict(self._buffers)
        self._start()


def _resolved(device: str | int | torch.device) -> torch.device:
    return torch.empty(0, device=device).device


def _alignment_for(location: EmbeddingLocation) -> int:
    return 1 if location == EmbeddingLocation.HOST else 16


def _on(device: torch.device, buffer: Tensor) -> Tensor:
    return torch.zeros_like(buffer, device=device) if buffer.is_meta else buffer.to(device)
