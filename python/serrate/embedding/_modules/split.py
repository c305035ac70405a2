"""The module whose backward pass updates its tables."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from serrate._native import embedding as native
from serrate.embedding._modules import allocation, arguments, sharing, storage, wrappers
from serrate.embedding._modules.base import EmbeddingModule, default_device
from serrate.embedding._modules.cache_plan import CacheOptions
from serrate.embedding._modules.layout import Layout, TablesConfig
from serrate.embedding._modules.loss_scaling import follow_grad_scalers
from serrate.embedding._modules.offered import refuse, refuse_unless, require
from serrate.embedding._modules.ops import Parts
from serrate.embedding._modules.optimizers import FusedOptimizer, OptimizerArgs
from serrate.embedding._modules.portable import StoredTables
from serrate.embedding._modules.portable import look_up as look_up_portably
from serrate.embedding._modules.slots import slots_of
from serrate.embedding._modules.state import Slot, register, tensor_of
from serrate.embedding._modules.tracing import is_making_a_program, is_repeated_pass, uncompiled
from serrate.embedding._modules.variable_batch import lay_out_segments
from serrate.embedding._modules.watched import watch
from serrate.embedding.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    RecordCacheMetrics,
    SparseType,
    UVMCacheStatsIndex,
    WeightDecayMode,
)

#: FBGEMM's buffers for streaming, which we lack. Its checkpoints had them until version 1.7.
STREAMING_BUFFERS = {
    "res_indices",
    "res_weights",
    "res_identities",
    "res_runtime_meta",
    "res_count",
    "res_copy_done",
}


class DoesNotHavePrefix(Exception):
    """The module's optimizer lacks the state that was asked for."""


class SplitTableBatchedEmbeddingBagsCodegen(EmbeddingModule):
    """Many embedding tables with a fused optimizer: `backward` updates them, and leaves no `.grad`.

    The weights and the states start at zero. The arguments are FBGEMM's, and these are the main
    ones. `docs/reference/training.md` explains the optimizers', and `docs/reference/cache.md` the
    row cache's.

    Args:
        embedding_specs: The `(rows, dim, EmbeddingLocation, ComputeDevice)` of each table.
        feature_table_map: Each feature's table. By default, feature `i` has table `i`.
        weights_precision: FP32, FP16, BF16 or INT8.
        output_dtype: One of the same four. An INT8 output is pooled, and has no gradient.
        optimizer: The fused optimizer. With `NONE`, the weights get a sparse gradient instead.
        pooling_mode: What a lookup makes of the rows of a bag.
        bounds_check_mode: What an id outside its table leads to.

    Example:
        >>> from serrate.embedding import *
        >>> on_cpu = EmbeddingLocation.HOST, ComputeDevice.CPU
        >>> tables = SplitTableBatchedEmbeddingBagsCodegen([(3, 2, *on_cpu)], learning_rate=0.5)
        >>> tables(torch.tensor([2, 2]), torch.tensor([0, 2])).sum().backward()
        >>> tables.split_embedding_weights()[0].tolist()
        [[0.0, 0.0], [0.0, 0.0], [-1.0, -1.0]]
    """

    iter: Tensor
    momentum1_dev: Tensor
    momentum1_host: Tensor
    momentum1_uvm: Tensor
    momentum2_dev: Tensor
    momentum2_host: Tensor
    momentum2_uvm: Tensor
    rows_per_table: Tensor
    weights_dev: Tensor
    weights_host: Tensor
    weights_placements: Tensor
    weights_uvm: Tensor
    placeholder_autograd_tensor: nn.Parameter
    if TYPE_CHECKING:
        # TorchScript would try to compile the class.
        _optimizer: FusedOptimizer
    _stored_tables: StoredTables
    __jit_unused_properties__ = (
        *EmbeddingModule.__jit_unused_properties__,
        *("bounds_check_mode_int", "learning_rate_tensor", "optimizer_args"),
        *("stochastic_rounding", "weight_decay_mode"),
    )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, sharing.reduce_for_another_process)

    def __init__(
        self,
        embedding_specs: Sequence[tuple[int, int, EmbeddingLocation, ComputeDevice]],
        feature_table_map: Sequence[int] | None = None,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        cache_precision: SparseType | None = None,
        weights_precision: SparseType = SparseType.FP32,
        output_dtype: SparseType = SparseType.FP32,
        enforce_hbm: bool = False,
        optimizer: EmbOptimType = EmbOptimType.EXACT_SGD,
        record_cache_metrics: Sequence[bool] | None = None,
        gather_uvm_cache_stats: bool | None = False,
        stochastic_rounding: bool = True,
        gradient_clipping: bool = False,
        max_gradient: float = 1.0,
        max_norm: float = 0.0,
        learning_rate: float = 0.01,
        eps: float = 1.0e-8,
        momentum: float = arguments.DEFAULT_MOMENTUM,
        weight_decay: float = 0.0,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        eta: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        ensemble_mode: object = None,
        emainplace_mode: object = None,
        counter_based_regularization: object = None,
        cowclip_regularization: object = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: str | int | torch.device | None = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        uvm_non_rowwise_momentum: bool = False,
        use_experimental_tbe: bool = False,
        prefetch_pipeline: bool = False,
        stats_reporter_config: object = None,
        table_names: list[str] | None = None,
        optimizer_state_dtypes: Mapping[str, SparseType] | None = None,
        multipass_prefetch_config: object = None,
        global_weight_decay: object = None,
        uvm_host_mapped: bool = False,
        extra_optimizer_config: object = None,
        tbe_input_multiplexer_config: object = None,
        embedding_table_index_type: torch.dtype = torch.int64,
        embedding_table_offset_type: torch.dtype = torch.int64,
        embedding_shard_info: object = None,
        enable_raw_embedding_streaming: bool = False,
        res_params: object = None,
        *,
        ar_alpha: float = 0.0,
        ema_beta: float = 0.99,
        min_shrinkage: float = 0.1,
        is_qr_tbe: bool = False,
        preallocated_host_buffers: Mapping[str, Tensor] | None = None,
    ) -> None:
        reports = getattr(stats_reporter_config, "interval", 1) > 0
        refuse(
            ensemble_mode=ensemble_mode,
            emainplace_mode=emainplace_mode,
            counter_based_regularization=counter_based_regularization,
            cowclip_regularization=cowclip_regularization,
            stats_reporter_config=stats_reporter_config if reports else None,
            multipass_prefetch_config=multipass_prefetch_config,
            global_weight_decay=global_weight_decay,
            tbe_input_multiplexer_config=tbe_input_multiplexer_config,
            enable_raw_embedding_streaming=enable_raw_embedding_streaming,
            ar_alpha=ar_alpha or None,
            **getattr(extra_optimizer_config, "__dict__", {}),
        )
        for dtype in (optimizer_state_dtypes or {}).values():
            refuse_unless("optimizer_state_dtypes", SparseType(dtype), [SparseType.FP32])
        arguments.check_index_type("embedding_table_index_type", embedding_table_index_type)
        arguments.check_index_type("embedding_table_offset_type", embedding_table_offset_type)
        optimizer = EmbOptimType(optimizer)
        config = TablesConfig(
            specs=arguments.checked_specs(embedding_specs),
            feature_table_map=arguments.checked_map(feature_table_map),
            precision=SparseType(weights_precision),
            pooling_mode=PoolingMode(pooling_mode),
            bounds_check_mode=BoundsCheckMode(
                int(os.environ.get("FBGEMM_TBE_BOUNDS_CHECK_MODE", bounds_check_mode))
            ),
            optimizer=optimizer,
            states_on_host=bool(uvm_non_rowwise_momentum),
            enforce_hbm=bool(enforce_hbm),
        )
        arguments.check_optimizer(config)
        layout, preallocated = Layout(config), preallocated_host_buffers or {}
        use_cpu = EmbeddingLocation.HOST in layout.parts[0].locations
        usable = [part.name for part in layout.parts if use_cpu]
        require(
            set(preallocated) <= set(usable),
            f"preallocated_host_buffers must name only {usable} for these tables and this "
            f"optimizer, got {list(preallocated)}",
        )
        args = OptimizerArgs(
            stochastic_rounding=stochastic_rounding,
            gradient_clipping=gradient_clipping,
            max_gradient=max_gradient,
            max_norm=max_norm,
            eps=eps,
            beta1=beta1,
            beta2=beta2,
            weight_decay=weight_decay,
            weight_decay_mode=int(weight_decay_mode),
            eta=eta,
            momentum=arguments.momentum_for(optimizer, momentum),
        )
        cache = CacheOptions(
            algorithm=cache_algorithm,
            sets=cache_sets,
            precision=cache_precision,
            prefetch_pipeline=prefetch_pipeline,
            load_factor=cache_load_factor,
            reserved_memory=cache_reserved_memory,
        )
        device = default_device(use_cpu) if device is None else torch.device(device)
        fused = FusedOptimizer(optimizer, learning_rate, args._asdict())
        super().__init__(layout, SparseType(output_dtype), device, fused, cache)

        self.embedding_specs, self.table_names, self.use_cpu = embedding_specs, table_names, use_cpu
        self.int8_emb_row_dim_offset = native.RANGE_BYTES
        self.optimizer, self.step = optimizer, 0
        self.cache_algorithm, self.prefetch_pipeline = cache_algorithm, prefetch_pipeline
        self.record_cache_metrics = RecordCacheMetrics(*record_cache_metrics or (False, False))
        self.gather_uvm_cache_stats = bool(gather_uvm_cache_stats)
        self._printed_stats = [0] * len(UVMCacheStatsIndex)
        self._register_tensors(preallocated)
        self._guard()
        self._settle()

    def _register_tensors(self, preallocated: Mapping[str, Tensor]) -> None:
        layout, device = self._layout, self.current_device
        buffers: dict[str, Tensor] = {}
        for part in layout.parts:
            setattr(self, f"{part.name}_physical_placements", part.locations)
            setattr(self, f"{part.name}_physical_offsets", part.starts)
            buffers |= allocation.allocate(part, layout, device, preallocated.get(part.name))
        by_feature = self.record_cache_metrics.record_tablewise_cache_miss
        slots = [
            *slots_of(layout),
            Slot("table_wise_cache_miss", (len(layout.table_of) if by_feature else 0,)),
        ]
        if self.gather_uvm_cache_stats:
            stats = Slot("uvm_cache_stats", (len(UVMCacheStatsIndex),))
            slots += stats, stats._replace(name="local_uvm_cache_stats", dtype=torch.int32)
        if self._cache:
            plan = self._cache.plan
            self.total_cache_hash_size, self.max_D_cache = plan.num_rows, plan.width
            slots += plan.slots()
        else:
            slots.append(Slot("lxu_cache_weights", (0, 0), layout.parts[0].dtype))
        for slot in slots:
            register(self, slot, device, buffers.get(slot.name))

    def _guard(self) -> None:
        self._wrappers = wrappers.Wrappers()
        if self.optimizer != EmbOptimType.NONE:
            wrappers.guard(self)
        follow_grad_scalers()

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        total_unique_indices: int | None = None,
        hash_zch_identities: Tensor | None = None,
        hash_zch_runtime_meta: Tensor | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        """Returns `[B, total_D]`; `[N, D]` if unpooled; and 1-D if the batch size varies."""
        sizes = batch_size_per_feature_per_rank
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            if vbe_output is not None:
                raise NotImplementedError("vbe_output cannot be scripted. Leave it out")
            parts, source, step_count = self._scripted_tensors()
            return look_up_portably(
                self._stored_tables,
                parts,
                lay_out_segments(offsets, sizes, self._feature_dims, self._is_pooled),
                source,
                step_count,
                self.bounds_check_warning,
                indices,
                offsets,
                per_sample_weights if self._is_pooled else None,
                feature_requires_grad,
                total_unique_indices,
                self.output_dtype,
            )
        if self._wrappers.are_any:
            self._wrappers.check(self._trains() and torch.is_grad_enabled())
        look_up = self._look_up
        if not torch.compiler.is_compiling():
            vars(self)["step"] += not is_repeated_pass()
        elif (self._cache is not None or self._engine.is_sparse) and not is_making_a_program():
            # A graph can hold neither a watched table nor a sparse gradient.
            look_up = uncompiled(look_up)
        return look_up(
            indices,
            offsets,
            per_sample_weights,
            feature_requires_grad,
            sizes,
            total_unique_indices,
            vbe_output,
            vbe_output_offsets,
        )

    def _scripted_tensors(self) -> tuple[Parts, Tensor, Tensor | None]:
        """Returns the parts, the source and the step count. TorchScript needs literal names."""
        host = self.weights_host if self.use_cpu else self.weights_uvm
        first: list[Tensor | None] = [None, None]
        second: list[Tensor | None] = [None, None]
        step_count: Tensor | None = None
        if hasattr(self, "momentum1_dev"):
            first[0] = self.momentum1_dev
            first[1] = self.momentum1_host if self.use_cpu else self.momentum1_uvm
        if hasattr(self, "momentum2_dev"):
            second[0] = self.momentum2_dev
            second[1] = self.momentum2_host if self.use_cpu else self.momentum2_uvm
            # The optimizers with two states are those that count steps.
            step_count = self.iter
        source: Tensor = self.placeholder_autograd_tensor
        if self._stored_tables.optimizer == "NONE":
            source = host if self.use_cpu else self.weights_dev
        parts = Parts(self.weights_dev, host, first[0], first[1], second[0], second[1])
        return parts, source, step_count

    # The optimizer.

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """Returns views of each table's momentum1 and momentum2, if the optimizer has them."""
        self._require_optimizer("optimizer states")
        self._prepare_for_writes()
        states = [storage.split(part, self._buffer_of_part) for part in self._layout.parts[1:]]
        return [list(of_table) for of_table in zip(*states, strict=True)]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """Returns the same views, under the names that PyTorch's optimizers use."""
        names = self._optimizer.kind.state_names
        if names is None:
            raise NotImplementedError(
                f"Getting optimizer state {self.optimizer} is not implemented"
            )
        return [dict(zip(names, states, strict=True)) for states in self.split_optimizer_states()]

    def get_optimizer_buffer(self, state: str) -> Tensor:
        self._require_optimizer("optimizer buffer")
        self._prepare_for_writes()
        if (buffer := self._buffers.get(state)) is None:
            raise ValueError(f"Optimizer buffer {state} not found")
        return buffer

    def get_states(self, prefix: str) -> tuple[Tensor, ...]:
        """Returns a part's dev, host and uvm buffers, and its tables' placements and offsets."""
        self._prepare_for_writes()
        for part in self._layout.parts:
            if part.name == prefix:
                placements = torch.tensor(part.locations, dtype=torch.int32, device="cpu")
                offsets = torch.tensor(part.starts, device="cpu")
                return *(getattr(self, name) for name in part.sizes), placements, offsets
        raise DoesNotHavePrefix(prefix)

    def get_all_states(self) -> list[tuple[Tensor, ...]]:
        return [self.get_states(part.name) for part in self._layout.parts]

    @property
    def learning_rate_tensor(self) -> Tensor:
        return uncompiled(watch)(self._optimizer.learning_rate_tensor.detach(), self._optimizer)

    @learning_rate_tensor.setter
    def learning_rate_tensor(self, rate: Tensor) -> None:
        self.set_learning_rate(float(rate))

    @property
    def optimizer_args(self) -> OptimizerArgs:
        return self._optimizer.args

    @optimizer_args.setter
    def optimizer_args(self, args: OptimizerArgs) -> None:
        self._optimizer.set_args(args)

    @property
    def stochastic_rounding(self) -> bool:
        return self.optimizer_args.stochastic_rounding

    @stochastic_rounding.setter
    def stochastic_rounding(self, is_on: bool) -> None:
        self.optimizer_args = self.optimizer_args._replace(stochastic_rounding=is_on)

    @property
    def weight_decay_mode(self) -> WeightDecayMode:
        return WeightDecayMode(self.optimizer_args.weight_decay_mode)

    @weight_decay_mode.setter
    def weight_decay_mode(self, mode: WeightDecayMode) -> None:
        self.optimizer_args = self.optimizer_args._replace(weight_decay_mode=int(mode))

    @property
    def bounds_check_mode_int(self) -> int:
        return int(self.bounds_check_mode)

    @bounds_check_mode_int.setter
    def bounds_check_mode_int(self, mode: int) -> None:
        self.bounds_check_mode = BoundsCheckMode(mode)

    def get_learning_rate(self) -> float:
        return self._optimizer.learning_rate()

    def set_learning_rate(self, lr: float) -> None:
        """Sets it for the steps whose forward pass is yet to run, those of a captured graph too."""
        self._require_optimizer("learning rate")
        self._optimizer.set_learning_rate(lr)

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        self._require_optimizer("hyper-parameters")
        for name in params_dict:
            if name not in ("lr", "eps", "beta1", "beta2", "weight_decay", "lower_bound"):
                raise NotImplementedError(f"Setting hyper-parameter {name} is not supported")
        changes: dict[str, Any] = dict(params_dict)
        rate = changes.pop("lr", None)
        self.optimizer_args = self.optimizer_args._replace(**changes)
        if rate is not None:
            self.set_learning_rate(rate)

    def set_optimizer_step(self, step: int) -> None:
        """The next update is step `step + 1`."""
        self._require_optimizer("optimizer step")
        self.iter.fill_(step)

    def reset_embedding_weight_momentum(
        self,
        pruned_indices: Tensor,
        pruned_indices_offsets: Tensor,
        logical_table_ids: Tensor,
        buffer_ids: Tensor,
    ) -> None:
        """With row-wise Adagrad, zeroes some rows and their state.

        List `buffer_ids[i]` of `pruned_indices` has rows of feature `logical_table_ids[i]`.
        """
        self._require_optimizer("embedding weight momentum")
        # Any optimizer needs this, as TorchRec goes on to write those rows through an old view.
        self._prepare_for_writes()
        if self.optimizer != EmbOptimType.EXACT_ROWWISE_ADAGRAD:
            return
        lists = pruned_indices.cpu().long().tensor_split(pruned_indices_offsets.tolist())[1:-1]
        pruned = [
            (self.feature_table_map[feature], lists[number])
            for feature, number in zip(logical_table_ids.tolist(), buffer_ids.tolist(), strict=True)
        ]
        for table, rows in pruned:
            num_rows = self._layout.rows[table]
            if len(bad := rows[(rows < 0) | (rows >= num_rows)]):
                raise IndexError(
                    f"pruned_indices must be below table {table}'s {num_rows} rows, "
                    f"got {int(bad[0])}"
                )
        for part in self._layout.parts:
            tables = storage.split(part, self._buffer_of_part)
            for table, rows in pruned:
                tables[table].index_fill_(0, rows.to(self.current_device), 0)

    def _require_optimizer(self, what: str) -> None:
        if self.optimizer == EmbOptimType.NONE:
            raise NotImplementedError(f"Using the {what} is not supported for {self.optimizer}")

    # The row cache.

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: object = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> None:
        """Fetches a batch's rows on the current stream, so that its forward pass need not.

        Whatever streams the passes run on wait for it, so `forward_stream` is not needed.
        """
        if self._cache is not None:
            uncompiled(self._prefetch)(indices, offsets, batch_size_per_feature_per_rank)

    def _prefetch(self, ids: Tensor, offsets: Tensor, batch_sizes: list[list[int]] | None) -> None:
        if not self._is_settled:
            self._settle_for_a_call()
        if (cache := (engine := self._engine).cache) is not None:
            cache.check_is_bound_to(partial(tensor_of, self))
            cache.prefetch(
                engine.batch_of(ids, offsets, None, engine.segments_of(offsets, batch_sizes))
            )

    def flush(self) -> None:
        """Writes back the cached rows that have changed, and empties the cache."""
        self._flush()

    def reset_cache_states(self) -> None:
        """Flushes, and also forgets how often each row was used."""
        if self._cache:
            self._cache.flush()
            self._cache.forget_counts()

    def get_cache_miss_counter(self) -> Tensor:
        """Returns the number of batches that had a miss, and of their distinct misses."""
        if self._cache is None:
            return torch.zeros(2, dtype=torch.int64, device=self.current_device)
        return self._counts("cache_miss_counter")

    def get_table_wise_cache_miss(self) -> Tensor:
        """Returns the number of each feature's distinct misses."""
        return self._counts("table_wise_cache_miss")

    def get_uvm_cache_stats(self, use_local_cache: bool = False) -> Tensor:
        """Returns the totals, or the last batch's counts, by `UVMCacheStatsIndex`."""
        require(
            self.gather_uvm_cache_stats,
            "gather_uvm_cache_stats should be set to true to access uvm cache stats.",
        )
        return self._counts("local_uvm_cache_stats" if use_local_cache else "uvm_cache_stats")

    def reset_uvm_cache_stats(self) -> None:
        self.get_uvm_cache_stats().zero_()
        self.get_uvm_cache_stats(use_local_cache=True).zero_()
        self._printed_stats = [0] * len(UVMCacheStatsIndex)

    def print_uvm_cache_stats(self, use_local_cache: bool = False) -> None:
        """Logs the means per batch since it last did so, or the last batch's counts."""
        counts = self.get_uvm_cache_stats(use_local_cache).tolist()
        if not use_local_cache:
            earlier, self._printed_stats = self._printed_stats, counts
            counts = [now - then for now, then in zip(counts, earlier, strict=True)]
        num_calls, *others = counts
        names = [index.name.removeprefix("num_") for index in UVMCacheStatsIndex][1:]
        means = {name: count / max(num_calls, 1) for name, count in zip(names, others, strict=True)}
        logging.getLogger("serrate").info("uvm_cache_stats=%s", {"N_called": num_calls, **means})

    def _counts(self, name: str) -> Tensor:
        """A prefetch on another stream may be adding to them."""
        if self._cache:
            self._cache.hand_over()
        return tensor_of(self, name)

    # What differs from the dense module when it is wrapped, moved, copied or loaded.

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._printed_stats = [0] * len(UVMCacheStatsIndex)

    def _trains(self) -> bool:
        return all(each.requires_grad for each in self._parameters.values() if each is not None)

    def _wrapped_by(self, wrapper: nn.Module | None) -> None:
        self._wrappers.add(wrapper)
        self._wrappers.check(self._trains())

    def _replicate_for_data_parallel(self) -> Any:
        if self._engine.is_fused and self._trains() and torch.is_grad_enabled():
            wrappers.refuse_replication("DataParallel")
        return super()._replicate_for_data_parallel()

    def __setattr__(self, name: str, value: Any) -> None:
        parameter = vars(self).get("_parameters", {}).get(name)
        if parameter is not None and self.optimizer != EmbOptimType.NONE:
            if wrappers.is_sharded(value):
                self._wrapped_by(None)
            # Whether a table is a parameter depends on its location, which a loader need not know.
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                value = nn.Parameter(value.detach(), parameter.requires_grad)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`model.half()` must not cost the tables or their state any bits, so they only move."""
        sharing.refuse_share_memory(self, fn)

        def without_cast(tensor: Tensor) -> Tensor:
            probe = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        return super()._apply(without_cast, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in super().__getstate__().items() if name != "_wrappers"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._guard()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        self._wrappers.check(trains=False)
        super()._save_to_state_dict(destination, prefix, *args)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        ignored = {prefix + name for name in STREAMING_BUFFERS}
        wanted = {key: tensor for key, tensor in state_dict.items() if key not in ignored}
        super()._load_from_state_dict(wanted, prefix, *args)


ForkingPickler.register(SplitTableBatchedEmbeddingBagsCodegen, sharing.reduce_for_another_process)
