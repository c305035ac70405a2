"""A lookup in an exported program or in TorchScript: one op that carries its own gradient.

Such a program outlives its module and this release. So the op takes the tables as a user describes
them, and lays them out again when it runs.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.library import Library

from serrate._core.structures import check_fields, regroup
from serrate._core.torch_internals import below_autograd, making_real_tensors
from serrate.embedding._modules import eager
from serrate.embedding._modules.call import Call
from serrate.embedding._modules.engine import CallArgs, Engine
from serrate.embedding._modules.flag import HostFlag
from serrate.embedding._modules.layout import Layout, TablesConfig
from serrate.embedding._modules.loss_scaling import follow_grad_scalers
from serrate.embedding._modules.ops import Batch, LayoutArgs, Parts, output_like
from serrate.embedding._modules.variable_batch import Segments
from serrate.embedding.enums import (
    BoundsCheckMode,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    SparseType,
)

_LIBRARY = Library("serrate", "FRAGMENT")
#: The `optimizer` of the dense module. Any other is a name in `EmbOptimType`.
DENSE = "DENSE"


class StoredTables(NamedTuple):
    """All that a program knows of its module's tables and optimizer."""

    rows: list[int]
    dims: list[int]
    locations: list[int]
    feature_table_map: list[int]
    pooling_mode: int
    bounds_check_mode: int
    optimizer: str
    states_on_host: bool
    stochastic_rounding: bool
    hyperparameters: Tensor | None
    is_trained: Tensor | None


def stored_tables(engine: Engine) -> StoredTables:
    if engine.cache is not None:
        raise NotImplementedError(
            "a module with a row cache cannot be exported, traced or scripted. Copy its tables to "
            "one whose tables are at DEVICE or MANAGED, through split_embedding_weights()"
        )
    layout, config, optimizer = engine.layout, engine.layout.config, engine.optimizer
    return StoredTables(
        rows=layout.rows,
        dims=layout.dims,
        locations=[int(location) for location in layout.parts[0].locations],
        feature_table_map=layout.table_of,
        pooling_mode=int(config.pooling_mode),
        bounds_check_mode=int(config.bounds_check_mode),
        optimizer=DENSE if config.optimizer is None else config.optimizer.name,
        states_on_host=config.states_on_host,
        stochastic_rounding=optimizer is not None and optimizer.args.stochastic_rounding,
        hyperparameters=None if optimizer is None else optimizer.on_device,
        is_trained=engine.is_trained,
    )


def look_up(
    tables: StoredTables,
    parts: Parts,
    segments: Segments,
    source: Tensor,
    step_count: Tensor | None,
    fault_count: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    feature_requires_grad: Tensor | None,
    total_unique_indices: int | None,
    output_dtype: int,
) -> Tensor:
    """TorchScript compiles this."""
    return torch.ops.serrate._embedding_lookup(
        *tables,
        *parts,
        *segments,
        source,
        step_count,
        fault_count,
        indices,
        offsets,
        per_sample_weights,
        feature_requires_grad,
        total_unique_indices,
        output_dtype,
    )


_STRUCTURES = StoredTables, Parts, Segments


class _Arguments(NamedTuple):
    """The arguments of `look_up`, as the op gets them back."""

    tables: StoredTables
    parts: Parts
    segments: Segments
    source: Tensor
    step_count: Tensor | None
    fault_count: Tensor
    indices: Tensor
    offsets: Tensor
    per_sample_weights: Tensor | None
    feature_requires_grad: Tensor | None
    total_unique_indices: int | None
    output_dtype: int

    @classmethod
    def of(cls, flat: tuple[Any, ...]) -> "_Arguments":
        return cls._make(regroup(_STRUCTURES, flat))

    def engine(self) -> Engine:
        tables, weights = self.tables, self.parts.dev_weights
        weights = weights if weights.numel() else self.parts.uvm_weights
        locations = map(EmbeddingLocation, tables.locations)
        config = TablesConfig(
            specs=tuple(zip(tables.rows, tables.dims, locations, strict=True)),
            feature_table_map=tuple(tables.feature_table_map),
            precision=SparseType.from_dtype(weights.dtype),
            pooling_mode=PoolingMode(tables.pooling_mode),
            bounds_check_mode=BoundsCheckMode(tables.bounds_check_mode),
            optimizer=None if tables.optimizer == DENSE else EmbOptimType[tables.optimizer],
            states_on_host=tables.states_on_host,
        )
        engine = Engine(_layout_of(config), weights.device, flag_for=_shared_flag)
        engine.is_trained = tables.is_trained
        return engine

    def batch(self, engine: Engine) -> Batch:
        return engine.batch_of(self.indices, self.offsets, self.per_sample_weights, self.segments)

    def call(self) -> tuple[Call, Batch]:
        engine = self.engine()
        # A tracer's tensors belong to its graph alone.
        is_real = type(self.indices) is Tensor
        layout = (_on_device if is_real else Layout.on_device)(engine.layout, engine.device)
        args = CallArgs(
            layout,
            self.parts,
            self.source,
            self.step_count,
            self.fault_count,
            self.output_dtype,
            self.feature_requires_grad,
            self.total_unique_indices,
        )
        return Call(engine, args), self.batch(engine)


_layout_of = cache(Layout)


@cache
def _on_device(layout: Layout, device: torch.device) -> LayoutArgs:
    """These stay for good, since a captured CUDA graph may have their addresses."""
    return layout.on_device(device)


@cache
def _shared_flag(purpose: str, device: torch.device) -> HostFlag:
    """All programs on a device share their flags."""
    with making_real_tensors():
        return HostFlag(device)


def _forward(*flat: Any) -> Tensor:
    call, batch = _Arguments.of(flat).call()
    return call.begin().forward(batch, None)


def _fake(*flat: Any) -> Tensor:
    arguments = _Arguments.of(flat)
    engine = arguments.engine()
    ends, max_dim = engine.layout.dim_offsets, engine.layout.max_dim
    return output_like(arguments.batch(engine), ends, ends[-1], max_dim, arguments.output_dtype)


def _below_autograd(flat: tuple[Any, ...]) -> Tensor:
    with below_autograd():
        return torch.ops.serrate._embedding_lookup.default(*flat)


def _with_gradient(*flat: Any) -> Tensor:
    arguments = _Arguments.of(flat)
    sources = arguments.source, arguments.per_sample_weights
    if not eager.needs_autograd(arguments.output_dtype, *sources, None):
        return _below_autograd(flat)
    return _PortableLookup.apply((arguments, flat), *sources, None)


class _PortableLookup(eager.EagerLookup):
    """It calls the op again, so that a decomposed program still has the op and its gradient."""

    @staticmethod
    def forward(ctx: Any, both: Any, *sources: Tensor | None) -> Tensor:
        arguments, flat = both
        if not torch.compiler.is_exporting():
            call, batch = arguments.call()
            eager.save(ctx, call, batch)
            if (settings := arguments.tables.hyperparameters) is not None:
                follow_grad_scalers()
                call.step = settings.clone()
                call.is_stochastic = arguments.tables.stochastic_rounding
        return _below_autograd(flat)


_NAME = _LIBRARY.define(
    "_embedding_lookup(int[] rows, int[] dims, int[] locations, int[] feature_table_map, "
    "int pooling_mode, int bounds_check_mode, str optimizer, bool states_on_host, "
    "bool stochastic_rounding, Tensor? hyperparameters, Tensor? is_trained, Tensor dev_weights, "
    "Tensor uvm_weights, Tensor? dev_momentum1, Tensor? uvm_momentum1, Tensor? dev_momentum2, "
    "Tensor? uvm_momentum2, Tensor? first_bags, Tensor? output_starts, SymInt output_size, "
    "Tensor source, Tensor? step_count, Tensor fault_count, Tensor indices, Tensor offsets, "
    "Tensor? per_sample_weights, Tensor? feature_requires_grad, SymInt? total_unique_indices, "
    "int output_dtype) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
check_fields(_NAME, _STRUCTURES)
_LIBRARY.impl(_NAME, _forward, "CompositeExplicitAutograd")
_LIBRARY.impl(_NAME, _with_gradient, "Autograd")
torch.library.register_fake(f"serrate::{_NAME}", _fake, lib=_LIBRARY)
