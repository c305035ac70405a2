"""What both modules do when they are called, moved, copied, pickled or loaded."""

import uuid
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from serrate._core.constants import protected
from serrate._core.torch_internals import is_jit_tracing
from serrate.embedding._modules import cache_buffers, compiled, eager, portable, storage
from serrate.embedding._modules.cache import LOCK, Cache
from serrate.embedding._modules.cache_plan import CacheOptions, CachePlan
from serrate.embedding._modules.engine import CallArgs, Engine
from serrate.embedding._modules.layout import Layout, TablesConfig
from serrate.embedding._modules.offered import FLOATS, refuse_unless, require
from serrate.embedding._modules.ops import Parts
from serrate.embedding._modules.optimizers import FusedOptimizer
from serrate.embedding._modules.slots import TensorNames, slots_of
from serrate.embedding._modules.state import State, tensor_of
from serrate.embedding._modules.tickets import handle_of
from serrate.embedding._modules.tracing import is_making_a_program, uncompiled
from serrate.embedding._modules.variable_batch import placed_segments
from serrate.embedding._modules.watched import unwatched
from serrate.embedding.enums import BoundsCheckMode, PoolingMode, SparseType

#: The kernels have their own form of these, which a write would not reach.
_FIXED = {"dims", "embedding_specs", "feature_table_map", "max_D", "optimizer", "total_D"}
#: The cache reads these when the module settles.
_READ_BY_THE_CACHE = {"gather_uvm_cache_stats", "record_cache_metrics"}
#: A pickle has the arguments from which these follow.
_UNSAVED = {
    *("_layout", "_optimizer", "_cache", "_state", "_names", "_engine", "_handle", "_is_settled"),
    *("_stored_tables", "_feature_dims", "_is_pooled"),
}


def default_device(use_cpu: bool) -> torch.device:
    if torch.get_default_device().type == "meta":
        return torch.device("meta")
    return torch.device("cpu" if use_cpu else "cuda")


class EmbeddingModule(nn.Module):
    """Holds a layout, and for the split module a fused optimizer and perhaps a row cache.

    Loaders assign its tensors one by one, in any order. So it *settles* only when it is next used:
    it follows its tables to their device, and makes anew whatever else is missing there.
    """

    D_offsets: Tensor
    bounds_check_warning: Tensor
    feature_dims: Tensor
    hash_size_cumsum: Tensor
    weights_offsets: Tensor
    _is_settled = False
    __jit_unused_properties__: tuple[str, ...] = (
        "bounds_check_mode",
        "pooling_mode",
        "weights_precision",
    )

    def __init__(
        self,
        layout: Layout,
        output_dtype: SparseType,
        device: torch.device,
        optimizer: FusedOptimizer | None = None,
        cache: CacheOptions | None = None,
    ) -> None:
        super().__init__()
        refuse_unless("output_dtype", output_dtype, (*FLOATS, SparseType.INT8))
        _check_output(output_dtype.as_int(), layout)
        # The device gets its index, even if the caller gave none.
        self.current_device = torch.empty(0, device=device).device
        self._hold(layout, optimizer, cache)

        self.uuid = str(uuid.uuid4())
        self.output_dtype = output_dtype.as_int()
        self.feature_table_map, self.dims = layout.table_of, layout.dims
        self.total_D, self.max_D = layout.dim_offsets[-1], layout.max_dim
        self.total_hash_size = layout.keys.num_rows
        self.total_hash_size_bits = self.total_hash_size.bit_length()

    def _hold(
        self, layout: Layout, optimizer: FusedOptimizer | None, cache: CacheOptions | None
    ) -> None:
        self._layout, self._optimizer, self._cache = layout, optimizer, None
        if optimizer is not None and cache is not None and layout.cache_keys.num_rows:
            self._cache = Cache(CachePlan(layout, cache, self.current_device), optimizer)
        of_cache = self._cache.plan.slots() if self._cache else ()
        self._state = State([*slots_of(layout), *of_cache])
        self._names = TensorNames.of(layout)

    @property
    def pooling_mode(self) -> PoolingMode:
        return self._layout.config.pooling_mode

    @pooling_mode.setter
    def pooling_mode(self, mode: PoolingMode) -> None:
        self._reconfigure(pooling_mode=PoolingMode(mode))

    @property
    def bounds_check_mode(self) -> BoundsCheckMode:
        return self._layout.config.bounds_check_mode

    @bounds_check_mode.setter
    def bounds_check_mode(self, mode: BoundsCheckMode) -> None:
        self._reconfigure(bounds_check_mode=BoundsCheckMode(mode))

    @property
    def weights_precision(self) -> SparseType:
        return self._layout.config.precision

    @weights_precision.setter
    def weights_precision(self, precision: SparseType) -> None:
        """TorchRec casts the tables, notes their old precision, and then sets the new one."""
        actual = SparseType.from_dtype(tensor_of(self, self._names.filled).dtype)
        if SparseType(precision) != actual:
            raise ValueError(
                f"weights_precision follows the tables, which are {actual}, so it cannot become "
                f"{precision}. Build another module, and copy the tables to it"
            )
        self._reconfigure(precision=actual)

    def _reconfigure(self, **changes: Any) -> None:
        _check_output(self.output_dtype, layout := Layout(replace(self._layout.config, **changes)))
        self._layout = layout
        self._start_engine()

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        """Fills the tables with random values between these two."""
        for table in self.split_embedding_weights():
            storage.fill_uniformly(table, min_val, max_val)

    def split_embedding_weights(self) -> list[Tensor]:
        """Returns a detached, writable view of each table."""
        self._prepare_for_writes()
        return storage.split(self._layout.parts[0], self._buffer_of_part)

    def reset_parameters(self) -> None:
        """Gives every tensor the values that the constructor gave it."""
        with self._locked():
            if self._cache:
                self._cache.forget()
            self._state.fill(self)
            self._settle()

    def _buffer_of_part(self, name: str) -> Tensor:
        return tensor_of(self, name if self._optimizer else "weights")

    def _prepare_for_writes(self) -> None:
        if not self._is_settled:
            self._adopt()
        self._engine.history.keep_rows()
        self._flush()

    def _flush(self) -> None:
        if self._cache:
            self._cache.flush()

    def _locked(self) -> AbstractContextManager[object]:
        return LOCK if self._cache else nullcontext()

    # A call.

    def _look_up(
        self,
        ids: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None,
        feature_requires_grad: Tensor | None,
        batch_sizes: list[list[int]] | None,
        num_distinct: int | None = None,
        output: Tensor | None = None,
        output_starts: Tensor | None = None,
    ) -> Tensor:
        if not self._is_settled:
            uncompiled(self._settle_for_a_call)()
        engine, names, dtype = self._engine, self._names, self.output_dtype
        buffers = [tensor_of(self, name) for name in names.parts]
        if engine.cache is not None and not is_making_a_program():
            engine.cache.check_is_bound_to(partial(tensor_of, self))
            buffers = [unwatched(buffer) for buffer in buffers]
        parts, source = Parts(*buffers), tensor_of(self, names.source)
        if (
            engine.is_fused
            and storage.is_frozen(parts.uvm_weights)
            and not torch.compiler.is_dynamo_compiling()
        ):
            source = source.detach()
        step_count = None if names.step_count is None else tensor_of(self, names.step_count)
        fault_count = tensor_of(self, "bounds_check_warning")

        segments = engine.segments_of(offsets, batch_sizes)
        if output is not None or output_starts is not None:
            segments = placed_segments(segments, batch_sizes, output, output_starts)
        batch = engine.batch_of(ids, offsets, sample_weights, segments, output is not None)
        is_eager = not (torch.compiler.is_compiling() or is_jit_tracing())
        if not is_eager and is_making_a_program():
            if output is not None:
                raise NotImplementedError("vbe_output cannot be exported or traced. Leave it out")
            return portable.look_up(
                portable.stored_tables(engine),
                parts,
                segments,
                source,
                step_count,
                fault_count,
                ids,
                offsets,
                batch.per_sample_weights,
                feature_requires_grad,
                num_distinct,
                dtype,
            )

        # A cast of the tables, or `functional_call`, may have changed the size of their rows.
        weights_dtype = (parts.uvm_weights if names.is_filled_on_host else parts.dev_weights).dtype
        layout = engine.layouts.get(weights_dtype) or uncompiled(engine.add_layout)(weights_dtype)
        args = CallArgs(
            layout,
            parts,
            source,
            step_count,
            fault_count,
            dtype,
            feature_requires_grad,
            num_distinct,
        )
        if is_eager:
            return eager.look_up(engine, args, batch, output)
        return compiled.look_up(self._handle, engine, args, batch, output)

    def __prepare_scriptable__(self) -> nn.Module:
        """Leaves what a scripted forward pass reads, in types that TorchScript knows."""
        self._settle_for_a_call()
        self._stored_tables = portable.stored_tables(self._engine)
        self._feature_dims, self._is_pooled = self._layout.feature_dims, self._layout.is_pooled
        return self

    # Settling.

    def __setattr__(self, name: str, value: Any) -> None:
        attributes = vars(self)
        if name in _FIXED and attributes.get(name, value) != value:
            raise AttributeError(f"{name} cannot change. Build another module, and load this one's")
        old = attributes.get("_buffers", {}).get(name, attributes.get("_parameters", {}).get(name))
        super().__setattr__(name, value)
        if old is not None and isinstance(value, Tensor):
            is_alike = _kind_of(value) == _kind_of(old)
            if self._cache or not is_alike or name in self._state.on_host:
                self._is_settled = False
            if name in self._state.constants:
                protected(value)
        elif name in _READ_BY_THE_CACHE:
            self._is_settled = False

    def _settle_for_a_call(self) -> None:
        if not self._is_settled:
            self._adopt()
        if problem := self._state.unusable(self):
            raise RuntimeError(problem)

    def _adopt(self) -> None:
        """Takes over the tensors that a loader has assigned."""
        if problem := self._state.mismatch(self._buffers):
            raise RuntimeError(problem)
        cache = self._cache
        if cache is None or any(tensor_of(self, name).is_meta for name in self._state.learned):
            return self._settle()
        with LOCK:
            cache.flush()
            tags, rows = cache_buffers.discard_foreign(cache, self)
            self._settle()
            return cache.write_back_saved(tags, rows)

    def _settle(self) -> None:
        with self._locked():
            self._flush()
            self._is_settled = False
            if (device := self._state.gather(self)) is None:
                return
            has_moved = device != self.current_device or "_engine" not in vars(self)
            self.current_device = device
            if has_moved and self._optimizer:
                self._optimizer.move_to(device)
            # A call names a dtype that the tables cannot have, as after `.double()`.
            precision = self._layout.precision_of(tensor_of(self, self._names.filled).dtype)
            if precision not in (None, self.weights_precision):
                self._reconfigure(precision=precision)
            elif has_moved:
                self._start_engine()
            if self._cache and device.type == "meta":
                self._cache.unbind()
            elif self._cache:
                cache_buffers.attach(self._cache, self, self._state)
            self._is_settled = device.type != "meta" and not self._state.unusable(self)

    def _start_engine(self) -> None:
        cache = None if self.current_device.type == "meta" else self._cache
        engine = Engine(self._layout, self.current_device, self._optimizer, cache)
        engine.add_layout(self.weights_precision.as_dtype())
        engine.follow_frozen_tables()
        if (old := vars(self).get("_engine")) is not None:
            engine.history = old.history
        self._engine, self._handle = engine, handle_of(engine)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        with self._locked():
            if not self._is_settled:
                self._adopt()
            self._flush()
            self._state.convert(self, fn, partial(super()._apply, recurse=recurse))
            self._settle()
        return self

    # Copies, pickles and checkpoints.

    def __copy__(self) -> Any:
        copy = type(self).__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def _arguments(self) -> dict[str, Any]:
        """These are stored, so they hold only built-in types and public enums."""
        return {
            "tables": dict(vars(self._layout.config)),
            "optimizer": self._optimizer and self._optimizer.arguments(),
            "cache": self._cache and self._cache.plan.options(),
        }

    def _rebuild(
        self, tables: dict[str, Any], optimizer: dict[str, Any] | None, cache: dict[str, Any] | None
    ) -> None:
        fused = None if optimizer is None else FusedOptimizer(**optimizer)
        options = None if cache is None else CacheOptions(**cache)
        self._hold(Layout(TablesConfig(**tables)), fused, options)

    def __getstate__(self) -> dict[str, Any]:
        self._flush()
        state = {
            name: each for name, each in super().__getstate__().items() if name not in _UNSAVED
        }
        on_host = {
            name: storage.seen_from_cpu(tensor_of(self, name)) for name in self._state.on_host
        }
        return {**state, "_buffers": {**self._buffers, **on_host}, "arguments": self._arguments()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Format 1 has a layout object here, which `_format_1.py` has taught to upgrade the state.
        state = state["_layout"].upgrade(state) if "_layout" in state else dict(state)
        arguments = state.pop("arguments")
        super().__setstate__(state)
        self._rebuild(**arguments)
        self._settle()

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()
        for name in _UNSAVED & vars(replica).keys():
            del vars(replica)[name]
        replica._rebuild(**self._arguments())
        return replica

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        if not self._is_settled:
            self._adopt()
        self._flush()
        super()._save_to_state_dict(destination, prefix, *args)
        if self._cache and self._cache.is_bound:
            # A checkpoint may be read into these tensors, and its tags must not go live.
            destination[f"{prefix}lxu_cache_state"] = torch.full_like(
                tensor_of(self, "lxu_cache_state"), -1
            )

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        """Loads nothing from other tables, even if their buffers have the same sizes."""
        *_, errors = args
        if problem := self._state.mismatch(state_dict, prefix):
            errors.append(problem)
            return
        not_loaded = self._cache.plan.not_loaded if self._cache else ()
        own = {
            prefix + name: tensor_of(self, name)
            for name in not_loaded
            if prefix + name in state_dict
        }
        num_errors = len(errors)
        with self._locked():
            self._engine.history.keep_rows()
            self._flush()
            super()._load_from_state_dict({**state_dict, **own}, prefix, *args)
            self._adopt()
            if self._cache and len(errors) == num_errors:
                tags, rows = (
                    state_dict.get(f"{prefix}lxu_cache_{name}") for name in ("state", "weights")
                )
                self._cache.write_back_saved(tags, rows)


def _kind_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.dtype, tensor.shape


def _check_output(output_dtype: int, layout: Layout) -> None:
    require(
        output_dtype != eager.INT8 or layout.is_pooled,
        "output_dtype must be FP32, FP16 or BF16 with PoolingMode.NONE, got INT8",
    )
