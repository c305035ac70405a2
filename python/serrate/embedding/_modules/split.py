"""The module whose backward pass updates its tables."""

import os
import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, nn

from serrate.embedding._modules import allocation, storage, wrappers
from serrate.embedding._modules.alarm import Alarm
from serrate.embedding._modules.base import default_device
from serrate.embedding._modules.cache import LOCK
from serrate.embedding._modules.cache_plan import CacheOptions
from serrate.embedding._modules.caching import CachingModule
from serrate.embedding._modules.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)
from serrate.embedding._modules.layout import Layout, Part, require
from serrate.embedding._modules.lookup import Lookup, Tensors
from serrate.embedding._modules.loss_scaling import follow_grad_scalers
from serrate.embedding._modules.offered import refuse, refuse_unless
from serrate.embedding._modules.ops import is_repeated_pass
from serrate.embedding._modules.optimizers import (
    DEFAULT_MOMENTUM,
    OPTIMIZERS,
    OptimizerArgs,
    Settings,
    refuse_dropped,
    without_dropped,
)
from serrate.embedding._modules.placement import Spec, locations_of, parts_of
from serrate.embedding._modules.portable import PortableLookup
from serrate.embedding._modules.portable import look_up as look_up_portably
from serrate.embedding._modules.segments import lay_out_segments
from serrate.embedding._modules.tracing import is_making_a_program, uncompiled
from serrate.embedding._modules.watched import unwatched, watch
from serrate.embedding._ops.int8 import RANGE_BYTES

_DECAY_MODES = WeightDecayMode.NONE, WeightDecayMode.L2, WeightDecayMode.DECOUPLE
#: FBGEMM's buffers for streaming, which we lack. Its checkpoints had them until version 1.7.
_STREAMING_BUFFERS = (
    *("res_indices", "res_weights", "res_identities", "res_runtime_meta"),
    *("res_count", "res_copy_done"),
)


class DoesNotHavePrefix(Exception):
    """The module's optimizer lacks the state that was asked for."""


class SplitTableBatchedEmbeddingBagsCodegen(CachingModule):
    """Many embedding tables with a fused optimizer: `backward` updates them, and leaves no `.grad`.

    `embedding_specs` has the `(rows, dim, EmbeddingLocation, ComputeDevice)` of each table. Weights
    and states start at zero. The arguments are FBGEMM's, and `docs/training.md` explains them.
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
    _portable: PortableLookup
    _frozen_tables: frozenset[int] = frozenset()
    __jit_unused_properties__ = (
        *CachingModule.__jit_unused_properties__,
        *("bounds_check_mode_int", "learning_rate_tensor", "optimizer_args"),
        *("stochastic_rounding", "weight_decay_mode"),
    )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, _reduce_for_another_process)

    def __init__(
        self,
        embedding_specs: Sequence[Spec],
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
        momentum: float = DEFAULT_MOMENTUM,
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
        decay_mode = WeightDecayMode(weight_decay_mode)
        refuse_unless("weight_decay_mode", decay_mode, _DECAY_MODES)
        _check_index_type("embedding_table_index_type", embedding_table_index_type)
        _check_index_type("embedding_table_offset_type", embedding_table_offset_type)

        layout = Layout([spec[:2] for spec in embedding_specs], feature_table_map, pooling_mode)
        locations = locations_of(embedding_specs)
        precision, optimizer = SparseType(weights_precision), EmbOptimType(optimizer)
        parts = parts_of(layout, locations, precision, optimizer, uvm_non_rowwise_momentum)
        use_cpu = locations[0] == EmbeddingLocation.HOST
        usable = [part.name for part in parts if use_cpu]
        require(
            set(preallocated_host_buffers or ()) <= set(usable),
            f"preallocated_host_buffers must name only {usable} for these tables and this "
            f"optimizer, got {list(preallocated_host_buffers or ())}",
        )
        mode = BoundsCheckMode(
            int(os.environ.get("FBGEMM_TBE_BOUNDS_CHECK_MODE", bounds_check_mode))
        )
        if momentum is DEFAULT_MOMENTUM:
            momentum = 0.0 if optimizer == EmbOptimType.EXACT_SGD else float(momentum)
        args = OptimizerArgs(
            *(stochastic_rounding, gradient_clipping, max_gradient, max_norm, eps, beta1, beta2),
            *(weight_decay, int(decay_mode), eta, momentum),
        )
        refuse_dropped(optimizer, args)
        device = default_device(use_cpu) if device is None else torch.device(device)
        super().__init__(layout, parts, SparseType(output_dtype), mode, device)

        self.embedding_specs, self.table_names, self.use_cpu = embedding_specs, table_names, use_cpu
        self.int8_emb_row_dim_offset = RANGE_BYTES
        self.optimizer, self.step = optimizer, 0
        self._optimizer = OPTIMIZERS[optimizer]
        self._settings = Settings(learning_rate, args, self.current_device)
        places = "dev", "host" if use_cpu else "uvm"
        self._buffer_names = [f"{part.name}_{place}" for part in parts for place in places]
        self._register_state(enforce_hbm, preallocated_host_buffers or {})
        cache = CacheOptions(
            *(cache_algorithm, cache_load_factor, cache_sets, cache_reserved_memory),
            *(cache_precision, prefetch_pipeline),
        )
        self._register_cache(cache, record_cache_metrics, gather_uvm_cache_stats)
        self._guard()
        self._settle()

    def _guard(self) -> None:
        self._wrappers = wrappers.Wrappers()
        if self.optimizer != EmbOptimType.NONE:
            wrappers.guard(self)
        follow_grad_scalers()

    def _register_state(self, enforce_hbm: bool, preallocated: Mapping[str, Tensor]) -> None:
        """In the order of FBGEMM's `state_dict`."""
        layout, device = self._layout, self.current_device
        self.placeholder_autograd_tensor = nn.Parameter(
            torch.zeros(0, dtype=torch.float32, device=device)
        )
        self._describe("D_offsets", layout.dim_offsets, torch.int32)
        self._describe(
            "hash_size_cumsum", [*layout.per_feature(layout.first_rows), self.total_hash_size]
        )
        self._describe("rows_per_table", layout.per_feature(layout.rows))
        self._add_zeros("bounds_check_warning", 1)
        self._describe("feature_dims", layout.feature_dims)
        for part in self._parts:
            self._register_part(
                part, enforce_hbm and part.name != "momentum2", preallocated.get(part.name)
            )
        self._add_zeros("iter", 1, is_saved=self._optimizer.counts_steps)

    def _register_part(self, part: Part, enforce_hbm: bool, preallocated: Tensor | None) -> None:
        setattr(self, f"{part.name}_physical_placements", part.placements)
        setattr(self, f"{part.name}_physical_offsets", part.offsets)
        self._describe(f"{part.name}_offsets", self._layout.per_feature(part.offsets))
        self._describe(
            f"{part.name}_placements", self._layout.per_feature(part.placements), torch.int32
        )
        arguments = self.feature_table_map, self.current_device, enforce_hbm, preallocated
        for name, buffer in allocation.allocate(part, *arguments).items():
            if name.endswith("uvm") and not enforce_hbm:
                self._buffers_on_host.append(name)
            if self.optimizer == EmbOptimType.NONE and name == part.buffer_of(0):
                self.register_parameter(name, nn.Parameter(buffer.view(-1, self.max_D)))
            elif name.endswith("host") and len(buffer) > 0 and buffer.is_floating_point():
                self.register_parameter(name, nn.Parameter(buffer))
            else:
                self.register_buffer(name, buffer)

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
            source, buffers, step_count = self._scripted_tensors()
            return look_up_portably(
                self._portable,
                source,
                buffers,
                step_count,
                self.bounds_check_warning,
                indices,
                offsets,
                lay_out_segments(offsets, sizes, self._feature_dims, self._is_pooled),
                per_sample_weights if self._is_pooled else None,
                feature_requires_grad,
                total_unique_indices,
                self.output_dtype,
            )
        look_up = self._look_up
        if not torch.compiler.is_compiling():
            vars(self)["step"] += not is_repeated_pass()
        elif (
            self._cache_plan or self.optimizer == EmbOptimType.NONE
        ) and not is_making_a_program():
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

    def split_embedding_weights(self) -> list[Tensor]:
        self._prepare_for_writes()
        return storage.split(self._parts[0], self._tensor)

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """For each table, views of its momentum1 and momentum2, if the optimizer has them."""
        self._require_optimizer("optimizer states")
        self._prepare_for_writes()
        states = [storage.split(part, self._tensor) for part in self._parts[1:]]
        return [list(of_table) for of_table in zip(*states, strict=True)]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """The same, under the names that PyTorch's optimizers use."""
        names = self._optimizer.state_names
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
        """The dev, host and uvm buffers of `weights` or a momentum, and the tables' places."""
        self._prepare_for_writes()
        for part in self._parts:
            if part.name == prefix:
                placements = torch.tensor(part.placements, dtype=torch.int32, device="cpu")
                offsets = torch.tensor(part.offsets, device="cpu")
                return *(getattr(self, name) for name in part.sizes), placements, offsets
        raise DoesNotHavePrefix(prefix)

    def get_all_states(self) -> list[tuple[Tensor, ...]]:
        return [self.get_states(part.name) for part in self._parts]

    @property
    def learning_rate_tensor(self) -> Tensor:
        return uncompiled(watch)(self._settings.learning_rate_tensor.detach(), self._settings)

    @learning_rate_tensor.setter
    def learning_rate_tensor(self, rate: Tensor) -> None:
        self.set_learning_rate(float(rate))

    @property
    def optimizer_args(self) -> OptimizerArgs:
        return self._settings.args

    @optimizer_args.setter
    def optimizer_args(self, args: OptimizerArgs) -> None:
        refuse_unless("weight_decay_mode", WeightDecayMode(args.weight_decay_mode), _DECAY_MODES)
        refuse_dropped(self.optimizer, args)
        self._settings.set_args(args)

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
        return self._settings.learning_rate()

    def set_learning_rate(self, lr: float) -> None:
        """For the steps whose forward pass is yet to run, those of a captured graph too."""
        self._require_optimizer("learning rate")
        self._settings.set_learning_rate(lr)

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
        # With any optimizer, because TorchRec goes on to write those rows through an old view.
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
        for part in self._parts:
            tables = storage.split(part, self._tensor)
            for table, rows in pruned:
                tables[table].index_fill_(0, rows.to(self.current_device), 0)

    def _require_optimizer(self, what: str) -> None:
        if self.optimizer == EmbOptimType.NONE:
            raise NotImplementedError(f"Using the {what} is not supported for {self.optimizer}")

    def _prepare_for_writes(self) -> None:
        if not self._is_settled:
            self._adopt()
        self._shared_lookup.history.keep_rows()
        self.flush()

    def _set_trainable(self, tables: Collection[int], is_trainable: bool) -> None:
        """For TorchRec, which shows each table as a parameter of its own."""
        frozen = self._frozen_tables
        self._frozen_tables = frozen.difference(tables) if is_trainable else frozen.union(tables)
        if self._frozen_tables != frozen:
            self._shared_lookup.is_trained = self._is_trained()

    def _is_trained(self) -> Tensor | None:
        is_trained = [table not in self._frozen_tables for table in self.feature_table_map]
        if all(is_trained):
            return None
        return torch.tensor(is_trained, dtype=torch.int32, device=self.current_device)

    def _tensors(self) -> Tensors:
        buffers = [self._tensor(name) for name in self._buffer_names]
        if self._cache is not None and not is_making_a_program():
            self._cache.check_is_bound_to(self._tensor)
            buffers = [unwatched(buffer) for buffer in buffers]
        if self._optimizer.code == 0:
            source = buffers[int(self.use_cpu)]
        else:
            source = self._tensor("placeholder_autograd_tensor")
            if storage.is_frozen(buffers[1]) and not torch.compiler.is_dynamo_compiling():
                source = source.detach()
        if self._wrappers.are_any:
            self._wrappers.check(source.requires_grad and torch.is_grad_enabled())
        count = self._tensor("iter") if self._optimizer.counts_steps else None
        return Tensors(source, buffers, count, self._tensor("bounds_check_warning"))

    def _scripted_tensors(self) -> tuple[Tensor, list[Tensor], Tensor | None]:
        """As `_tensors`. TorchScript can only look up names that are spelled out."""
        buffers = [self.weights_dev, self.weights_host if self.use_cpu else self.weights_uvm]
        if hasattr(self, "momentum1_dev"):
            buffers += [
                self.momentum1_dev,
                self.momentum1_host if self.use_cpu else self.momentum1_uvm,
            ]
        if hasattr(self, "momentum2_dev"):
            buffers += [
                self.momentum2_dev,
                self.momentum2_host if self.use_cpu else self.momentum2_uvm,
            ]
        is_fused = self._portable.optimizer != 0
        source = self.placeholder_autograd_tensor if is_fused else buffers[int(self.use_cpu)]
        # The optimizers with two states are those that count steps.
        return source, buffers, self.iter if hasattr(self, "momentum2_dev") else None

    def _table_names(self) -> list[str]:
        return _filled(self._parts[0]) or ["weights_dev"]

    def _learned_names(self) -> list[str]:
        states = [name for part in self._parts[1:] for name in _filled(part)]
        return [*self._table_names(), *states, *["iter"] * self._optimizer.counts_steps]

    def _new_lookup(self) -> Lookup:
        lookup = super()._new_lookup()
        lookup.optimizer, lookup.settings = self._optimizer.code, self._settings
        lookup.cache, lookup.is_trained = self._cache, self._is_trained()
        if self.optimizer == EmbOptimType.NONE:
            lookup.lost_rows = Alarm(self.current_device)
        return lookup

    def _initialise(self, names: Collection[str]) -> None:
        super()._initialise(names)
        for part in self._parts if allocation.replacement() else ():
            if wanted := [name for name in _filled(part) if name in names]:
                fresh = allocation.allocate(part, self.feature_table_map, torch.device("cpu"), True)
                for name in wanted:
                    self._tensor(name).detach().view(-1).copy_(fresh[name])

    def _move_to(self, device: torch.device) -> None:
        self._settings.move_to(device)
        super()._move_to(device)

    def _wrapped_by(self, wrapper: nn.Module | None) -> None:
        self._wrappers.add(wrapper)
        self._wrappers.check(all(each.requires_grad for each in self.parameters(recurse=False)))

    def _replicate_for_data_parallel(self) -> Any:
        trains = self.placeholder_autograd_tensor.requires_grad and torch.is_grad_enabled()
        if trains and self.optimizer != EmbOptimType.NONE:
            wrappers.refuse_replication("DataParallel")
        replica = super()._replicate_for_data_parallel()
        replica._is_settled, replica._cache = False, None
        return replica

    def __setattr__(self, name: str, value: Any) -> None:
        parameter = vars(self).get("_parameters", {}).get(name)
        if parameter is not None and self.optimizer != EmbOptimType.NONE:
            if wrappers.is_sharded(value):
                self._wrapped_by(None)
            # Whether a table is a parameter depends on its place, which a loader need not know.
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                value = nn.Parameter(value.detach(), parameter.requires_grad)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`model.half()` must not cost the tables or their state any bits, so they only move."""
        if self._is_private() and _shares_memory(fn):
            raise RuntimeError(
                "processes cannot share tables at MANAGED or MANAGED_CACHING, so each would train "
                "a copy of its own. Put them at HOST or DEVICE"
            )

        def without_cast(tensor: Tensor) -> Tensor:
            probe = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        return super()._apply(without_cast, recurse)

    def _is_private(self) -> bool:
        """Whether it has a row cache or mapped memory, which belong to one process."""
        is_mapped = self.current_device.type == "cuda" and any(
            name in self._buffers_on_host for name in self._learned_names()
        )
        return is_mapped or self._cache_plan is not None

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in super().__getstate__().items() if name != "_wrappers"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_overflow" in state:
            state = _from_format_1(state)
        super().__setstate__(state)
        self._guard()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        self._wrappers.check(trains=False)
        super()._save_to_state_dict(destination, prefix, *args)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        self._shared_lookup.history.keep_rows()
        ignored = {prefix + name for name in _STREAMING_BUFFERS}
        wanted = {key: tensor for key, tensor in state_dict.items() if key not in ignored}
        super()._load_from_state_dict(wanted, prefix, *args)


def _filled(part: Part) -> list[str]:
    return [name for name, size in part.sizes.items() if size > 0]


def _shares_memory(fn: Callable[[Tensor], Tensor]) -> bool:
    """Whether `_apply` has been called by `share_memory`."""
    probe = fn(torch.empty(1, device="cpu"))
    return probe.is_cpu and probe.is_shared()


def _reduce_for_another_process(module: SplitTableBatchedEmbeddingBagsCodegen) -> Any:
    """PyTorch would share some of its tensors, and the receiver would empty the sender's cache."""
    if not module._is_private():
        return module.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    with LOCK:
        return pickle.loads, (pickle.dumps(module),)


ForkingPickler.register(SplitTableBatchedEmbeddingBagsCodegen, _reduce_for_another_process)


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """It kept settings that had no effect, and some attributes that are properties now."""
    settings, optimizer = state["_settings"], state["optimizer"]
    args = settings.args._replace(stochastic_rounding=state["stochastic_rounding"])
    settings.set_args(without_dropped(optimizer, args))
    buffers = state["_buffers"]
    buffers = {name: each for name, each in buffers.items() if name not in _STREAMING_BUFFERS}
    return {name: each for name, each in state.items() if name != "_overflow"} | {
        "_buffers": buffers
    }


def _check_index_type(name: str, dtype: torch.dtype) -> None:
    if dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be torch.int32 or torch.int64, but got {dtype}")
