"""The module whose backward pass updates its tables."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from serrate._ops.embedding.int8 import RANGE_BYTES
from serrate._ops.embedding.training import is_repeated_pass, seed_for, sparse_gradient, update_rows
from serrate._tbe import storage
from serrate._tbe.alarm import Alarm
from serrate._tbe.base import default_device
from serrate._tbe.cache import uncompiled
from serrate._tbe.cache_plan import CacheOptions
from serrate._tbe.caching import CachingModule
from serrate._tbe.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)
from serrate._tbe.layout import Layout, Part
from serrate._tbe.lookup import Request, look_up
from serrate._tbe.offered import refuse, refuse_unless
from serrate._tbe.optimizers import OPTIMIZERS, OptimizerArgs, Settings
from serrate._tbe.placement import Spec, locations_of, parts_of


class DoesNotHavePrefix(Exception):
    """The module's optimizer lacks the state that was asked for."""


class SplitTableBatchedEmbeddingBagsCodegen(CachingModule):
    """Many embedding tables with a fused optimizer: `backward` updates them, and leaves no `.grad`.

    `embedding_specs` has the `(rows, dim, EmbeddingLocation, ComputeDevice)` of each table. Weights
    and states start at zero. The arguments are FBGEMM's, and `docs/training.md` explains them.
    """

    iter: Tensor
    rows_per_table: Tensor
    weights_dev: Tensor
    weights_host: Tensor
    weights_placements: Tensor
    weights_uvm: Tensor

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
        momentum: float = 0.9,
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
    ) -> None:
        refuse(
            ensemble_mode=ensemble_mode,
            emainplace_mode=emainplace_mode,
            counter_based_regularization=counter_based_regularization,
            cowclip_regularization=cowclip_regularization,
            stats_reporter_config=stats_reporter_config,
            multipass_prefetch_config=multipass_prefetch_config,
            global_weight_decay=global_weight_decay,
            tbe_input_multiplexer_config=tbe_input_multiplexer_config,
            enable_raw_embedding_streaming=enable_raw_embedding_streaming,
            **getattr(extra_optimizer_config, "__dict__", {}),
        )
        for dtype in (optimizer_state_dtypes or {}).values():
            refuse_unless("optimizer_state_dtypes", SparseType(dtype), [SparseType.FP32])
        decay_mode = WeightDecayMode(weight_decay_mode)
        refuse_unless("weight_decay_mode", decay_mode, list(WeightDecayMode)[:3])
        _check_index_type("embedding_table_index_type", embedding_table_index_type)
        _check_index_type("embedding_table_offset_type", embedding_table_offset_type)

        layout = Layout([spec[:2] for spec in embedding_specs], feature_table_map, pooling_mode)
        locations = locations_of(embedding_specs)
        precision, optimizer = SparseType(weights_precision), EmbOptimType(optimizer)
        parts = parts_of(layout, locations, precision, optimizer, uvm_non_rowwise_momentum)
        use_cpu = locations[0] == EmbeddingLocation.HOST
        mode = BoundsCheckMode(
            int(os.environ.get("FBGEMM_TBE_BOUNDS_CHECK_MODE", bounds_check_mode))
        )
        device = default_device(use_cpu) if device is None else torch.device(device)
        super().__init__(layout, parts, SparseType(output_dtype), mode, device)

        self.embedding_specs, self.table_names, self.use_cpu = embedding_specs, table_names, use_cpu
        self.weights_precision, self.int8_emb_row_dim_offset = precision, RANGE_BYTES
        self.optimizer, self.weight_decay_mode = optimizer, decay_mode
        self.stochastic_rounding, self.step = stochastic_rounding, 0
        args = OptimizerArgs(
            *(stochastic_rounding, gradient_clipping, max_gradient, max_norm, eps, beta1, beta2),
            *(weight_decay, int(decay_mode), eta, momentum),
        )
        self._optimizer = OPTIMIZERS[optimizer]
        self._settings = Settings(learning_rate, args, self.current_device)
        self._overflow = Alarm(self.current_device) if optimizer == EmbOptimType.NONE else None
        places = "dev", "host" if use_cpu else "uvm"
        self._buffer_names = [f"{part.name}_{place}" for part in parts for place in places]
        self._register_state(enforce_hbm)
        cache = CacheOptions(
            *(cache_algorithm, cache_load_factor, cache_sets, cache_reserved_memory),
            *(cache_precision, prefetch_pipeline),
        )
        self._register_cache(cache, record_cache_metrics, gather_uvm_cache_stats)
        self._register_placeholders()

    def _register_state(self, enforce_hbm: bool) -> None:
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
            self._register_part(part, enforce_hbm and part.name != "momentum2")
        self._add_zeros("iter", 1, is_saved=self._optimizer.counts_steps)

    def _register_placeholders(self) -> None:
        """These belong to streaming, which we lack, and are empty in FBGEMM's modules too."""
        self._add_zeros("res_indices", 0)
        self._add_zeros("res_weights", 0, 0, dtype=self._tensor("lxu_cache_weights").dtype)
        self._add_zeros("res_identities", 0, 1)
        self._add_zeros("res_runtime_meta", 0, 1)
        self._add_zeros("res_count", 1, dtype=torch.int32)
        self._add_zeros("res_copy_done", 1, dtype=torch.int32)

    def _register_part(self, part: Part, enforce_hbm: bool) -> None:
        setattr(self, f"{part.name}_physical_placements", part.placements)
        setattr(self, f"{part.name}_physical_offsets", part.offsets)
        self._describe(f"{part.name}_offsets", self._layout.per_feature(part.offsets))
        self._describe(
            f"{part.name}_placements", self._layout.per_feature(part.placements), torch.int32
        )
        for name, size in part.sizes.items():
            if name.endswith("uvm") and not enforce_hbm:
                self._buffers_on_host.append(name)
                buffer = storage.host_zeros(size, part.dtype, self.current_device)
            else:
                buffer = torch.zeros(size, dtype=part.dtype, device=self.current_device)
            if self.optimizer == EmbOptimType.NONE and name == part.buffer_of(0):
                self.register_parameter(name, nn.Parameter(buffer.view(-1, self.max_D)))
            elif name.endswith("host") and size > 0 and buffer.is_floating_point():
                self.register_parameter(name, nn.Parameter(buffer))
            else:
                self.register_buffer(name, buffer)

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
        total_unique_indices: int | None = None,
        hash_zch_identities: Tensor | None = None,
        hash_zch_runtime_meta: Tensor | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        """Returns `[B, total_D]`; `[N, D]` if unpooled; and 1-D if the batch size varies."""
        if hash_zch_identities is not None or hash_zch_runtime_meta is not None:
            refuse(
                hash_zch_identities=hash_zch_identities, hash_zch_runtime_meta=hash_zch_runtime_meta
            )
        buffers = [self._tensor(name) for name in self._buffer_names]
        if self._overflow is None:
            source = self._tensor("placeholder_autograd_tensor")
        else:
            source = buffers[self.use_cpu]
            if not torch.compiler.is_compiling() and self._overflow.has_rung():
                raise RuntimeError(
                    "an earlier batch had more distinct rows than its total_unique_indices, so its "
                    "gradient lacked the last of them"
                )
        batch = indices, offsets, per_sample_weights, feature_requires_grad
        sizes = batch_size_per_feature_per_rank, total_unique_indices
        call = look_up if self._cache is None else uncompiled(look_up)
        return call(self, source, buffers, *batch, *sizes, vbe_output, vbe_output_offsets)

    def split_embedding_weights(self) -> list[Tensor]:
        self.flush()
        return storage.split(self._parts[0], self._tensor)

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """For each table, views of its momentum1 and momentum2, if the optimizer has them."""
        self._require_optimizer("optimizer states")
        self.flush()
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
        self.flush()
        if (buffer := self._buffers.get(state)) is None:
            raise ValueError(f"Optimizer buffer {state} not found")
        return buffer

    def get_states(self, prefix: str) -> tuple[Tensor, ...]:
        """The dev, host and uvm buffers of `weights` or a momentum, and the tables' places."""
        self.flush()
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
        return self._settings.learning_rate_tensor

    @property
    def optimizer_args(self) -> OptimizerArgs:
        return self._settings.args

    @optimizer_args.setter
    def optimizer_args(self, args: OptimizerArgs) -> None:
        self._settings.set_args(args)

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
        if "lr" in changes:
            self.set_learning_rate(changes.pop("lr"))
        self.optimizer_args = self.optimizer_args._replace(**changes)

    def set_optimizer_step(self, step: int) -> None:
        """The next forward pass begins step `step + 1`."""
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
        self.flush()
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

    def reset_parameters(self) -> None:
        self._clear_cache()
        for name in (
            *(name for part in self._parts for name in part.sizes),
            "iter",
            "bounds_check_warning",
            "res_count",
            "res_copy_done",
        ):
            getattr(self, name).detach().zero_()

    def _require_optimizer(self, what: str) -> None:
        if self.optimizer == EmbOptimType.NONE:
            raise NotImplementedError(f"Using the {what} is not supported for {self.optimizer}")

    def _begin_step(self, will_train: bool) -> Tensor | None:
        if not torch.compiler.is_compiling() and not is_repeated_pass():
            vars(self)["step"] += 1
        if self._optimizer.counts_steps:
            return self._settings.begin_step(self.iter)
        return self._settings.begin_step(None) if will_train else None

    def _train(
        self,
        request: Request,
        sample_weights: Tensor | None,
        buffers: list[Tensor],
        cache: list[Tensor],
        num_distinct: int | None,
    ) -> Tensor | None:
        weights, momentum1, momentum2 = buffers[:2], buffers[2:4], buffers[4:]
        if self._overflow is not None:
            table = weights[self.use_cpu]
            keys, rows = sparse_gradient(
                *request, sample_weights, table, num_distinct, self._overflow.word
            )
            # Spare rows are zero. They repeat the first id, or an optimizer might move another row.
            keys = keys.masked_fill(keys == len(table), 0)
            ids = torch.maximum(keys, keys[:1])[None]
            return torch.sparse_coo_tensor(ids, rows, table.shape, check_invariants=False)
        seed = seed_for(weights[0], torch.float32, self.stochastic_rounding)
        parts = weights, momentum1, momentum2
        update_rows(*request, sample_weights, self._optimizer.code, *parts, cache, seed)
        return None

    def _move_to(self, device: torch.device) -> None:
        super()._move_to(device)
        self._settings.move_to(device)
        self._overflow = Alarm(device) if self.optimizer == EmbOptimType.NONE else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`model.half()` must not cost the tables or their state any bits, so they only move."""

        def without_cast(tensor: Tensor) -> Tensor:
            probe = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        return super()._apply(without_cast, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_overflow": None}


def _check_index_type(name: str, dtype: torch.dtype) -> None:
    if dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be torch.int32 or torch.int64, but got {dtype}")
