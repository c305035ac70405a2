"""A lookup under `torch.compile`: two ops that the compiler does not look into.

Each runs the eager code whenever the graph runs, so a compiled step warns of bad ids, follows a
`GradScaler` and updates at the end of the backward pass, as any other does.

The backward op declares no write, or the compiler would clone the tables. It stays in the graph
because it returns a gradient for the handle. An ordered effect would not survive compiled autograd.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from serrate._core.structures import check_fields, regroup
from serrate.embedding._modules.call import Call
from serrate.embedding._modules.eager import INT8, needs_autograd
from serrate.embedding._modules.engine import CallArgs, Engine
from serrate.embedding._modules.ops import Batch, LayoutArgs, Parts, Weights, output_like
from serrate.embedding._modules.tickets import define_opaque, owner_of, redeem, ticket_for


class _Traced(NamedTuple):
    """A call as the compiler sees it."""

    args: CallArgs
    batch: Batch
    is_dense: bool
    #: It is None if there will be no backward pass.
    weights_need_gradient: bool | None
    trains: bool

    def forward(
        self, handle: Tensor, source: Tensor, output: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        layout, parts, _, *others = self.args
        return torch.ops.serrate._embedding_forward__compiled.default(
            *self.batch,
            *layout,
            *parts,
            handle,
            output,
            self.weights_need_gradient,
            source,
            *others,
        )


def look_up(
    handle: Tensor, engine: Engine, args: CallArgs, batch: Batch, output: Tensor | None
) -> Tensor:
    source, weights = args.source, batch.per_sample_weights
    # The compiler does not notice that a parameter has been thawed, so each call decides anew.
    may_train = not engine.is_dense and torch.is_grad_enabled() and args.output_dtype != INT8
    needs_backward = needs_autograd(args.output_dtype, source, weights, output) or may_train
    needs = (weights is not None and weights.requires_grad) if needs_backward else None
    traced = _Traced(args, batch, engine.is_dense, needs, source.requires_grad or may_train)
    if needs_backward:
        return _CompiledLookup.apply(traced, handle, source, weights, output)
    result, _ = traced.forward(handle.detach(), source, output)
    return result if output is None else output


class _CompiledLookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        traced: _Traced,
        handle: Tensor,
        source: Tensor,
        weights: Tensor | None,
        output: Tensor | None,
    ) -> Tensor:
        result, ticket = traced.forward(handle, source, output)
        ctx.trains, ctx.is_placed = traced.trains, output is not None
        ctx.tables_shape = list(source.shape) if traced.is_dense and traced.trains else None
        ctx.tables_dtype = source.dtype
        ctx.num_weights = traced.batch.indices.numel() if traced.weights_need_gradient else None
        # This lets autograd notice if an optimizer changes the rows in the meantime.
        rows = source if traced.is_dense and traced.weights_need_gradient else None
        ctx.save_for_backward(ticket, rows)
        if output is None:
            return result
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ticket, rows = ctx.saved_tensors
        of_handle, of_tables, of_weights = torch.ops.serrate._embedding_backward__compiled.default(
            ticket, gradient, rows, ctx.trains, ctx.tables_shape, ctx.tables_dtype, ctx.num_weights
        )
        return (
            None,
            of_handle,
            None if ctx.tables_shape is None else of_tables,
            None if ctx.num_weights is None else of_weights,
            gradient if ctx.is_placed else None,
        )


_STRUCTURES = Batch, LayoutArgs, Parts


def _forward(*flat: Any) -> tuple[Tensor, Tensor]:
    batch, layout, parts, handle, output, weights_need_gradient, *others = regroup(
        _STRUCTURES, flat
    )
    call = Call(owner_of(handle), CallArgs(layout, parts, *others)).begin()
    result = call.forward(batch, output)
    if weights_need_gradient is not None:
        # Compiled code reuses the memory of whatever it has handed to an op.
        call.batch = Batch.of([*map(_clone, batch.tensors())], batch.scalars())
        call.args = call.args._replace(
            feature_requires_grad=_clone(call.args.feature_requires_grad)
        )
        call.prepare_backward(call.batch, weights_need_gradient)
    return result, ticket_for(call, has_backward=weights_need_gradient is not None)


def _clone(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.clone()


def _fake_forward(*flat: Any) -> tuple[Tensor, Tensor]:
    batch, layout, parts, handle, _, _, *others = regroup(_STRUCTURES, flat)
    dtype = CallArgs(layout, parts, *others).output_dtype
    output = output_like(batch, layout.dim_offsets, layout.total_dim, layout.max_dim, dtype)
    return output, handle.new_empty(1)


def _backward(
    ticket: Tensor,
    gradient: Tensor,
    rows: Tensor | None,
    trains: bool,
    tables_shape: list[int] | None,
    tables_dtype: torch.dtype,
    num_weights: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    call = redeem(ticket)
    if rows is not None:
        # A dense table may be a result of the graph, whose first memory has been reused.
        call.weights = Weights(rows, rows)
    accumulator = None
    if not call.engine.is_dense and call.args.source.requires_grad:
        gradient = gradient.clone()
        # This turns autograd on, wherever the graph has turned it off.
        with torch.inference_mode(False):
            accumulator = get_gradient_edge(call.args.source).node
    of_tables, of_weights = call.backward(
        gradient, call.batch, trains, accumulator, num_weights is not None
    )
    return (
        torch.zeros_like(ticket),
        gradient.new_empty(0, dtype=tables_dtype) if of_tables is None else of_tables,
        gradient.new_empty(0, dtype=torch.float32) if of_weights is None else of_weights,
    )


def _fake_backward(
    ticket: Tensor,
    gradient: Tensor,
    rows: Tensor | None,
    trains: bool,
    tables_shape: list[int] | None,
    tables_dtype: torch.dtype,
    num_weights: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        torch.empty_like(ticket),
        gradient.new_empty([0] if tables_shape is None else tables_shape, dtype=tables_dtype),
        gradient.new_empty(0 if num_weights is None else num_weights, dtype=torch.float32),
    )


define_opaque(
    "_embedding_forward__compiled(Tensor indices, Tensor offsets, Tensor? per_sample_weights, "
    "Tensor? first_bags, Tensor? output_starts, SymInt output_size, bool is_placed, "
    "int pooling_mode, bool reports_faults, Tensor descriptors, Tensor dim_offsets, int precision, "
    "int total_dim, int max_dim, int num_rows, int max_rows_in_turn, bool is_in_fours, "
    "Tensor dev_weights, "
    "Tensor uvm_weights, Tensor? dev_momentum1, Tensor? uvm_momentum1, Tensor? dev_momentum2, "
    "Tensor? uvm_momentum2, Tensor handle, Tensor(a!)? vbe_output, bool? weights_need_gradient, "
    "Tensor source, Tensor? step_count, Tensor(b!) fault_count, int output_dtype, "
    "Tensor? feature_requires_grad, SymInt? total_unique_indices) -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
)
define_opaque(
    "_embedding_backward__compiled(Tensor ticket, Tensor grad_output, Tensor? rows, bool trains, "
    "SymInt[]? tables_shape, ScalarType tables_dtype, SymInt? num_weights) "
    "-> (Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)
check_fields("_embedding_forward__compiled", _STRUCTURES)
