"""A lookup under `torch.compile`: two ops that the compiler does not look into.

Each runs the eager code whenever the graph runs. The backward op adds to the tables' `.grad` by
itself, and stays in the graph because it returns a gradient for the module's handle.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from serrate._core.torch_internals import will_run_node, without_subclass_overrides
from serrate.embedding._modules.ops import Batch
from serrate.embedding._modules.tickets import define_opaque, nonce, owner_of, redeem, ticket_for
from serrate.nn._lookup import Call, Ids, Route
from serrate.nn._memory import CachedWeight


class Traced(NamedTuple):
    """A call as the compiler sees it."""

    #: This is the lookup's number in its engine.
    number: int
    #: These are all of the module's tables. A cached or a keyed one is None.
    weights: Sequence[Tensor | None]
    ids: Ids
    output_shape: Sequence[int]
    dtype: torch.dtype

    def forward(self, handle: Tensor, sample_weights: Tensor | None, has_backward: bool) -> Any:
        return torch.ops.serrate._nn_forward__compiled.default(
            handle,
            self.number,
            self.weights,
            *self.ids,
            sample_weights,
            self.output_shape,
            self.dtype,
            has_backward,
        )


def look_up(handle: Tensor, traced: Traced, sample_weights: Tensor | None) -> Tensor:
    # The compiler does not notice that a parameter has been thawed, so each call decides anew.
    if torch.is_grad_enabled():
        return _CompiledLookup.apply(traced, handle, sample_weights)
    return traced.forward(handle.detach(), sample_weights, has_backward=False)[0]


class _CompiledLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, traced: Traced, handle: Tensor, sample_weights: Tensor | None) -> Tensor:
        output, ticket = traced.forward(handle, sample_weights, has_backward=True)
        ctx.num_weights = None
        if sample_weights is not None and sample_weights.requires_grad:
            ctx.num_weights = sample_weights.numel()
        ctx.save_for_backward(ticket)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (ticket,) = ctx.saved_tensors
        of_handle, of_weights = torch.ops.serrate._nn_backward__compiled.default(
            ticket, gradient, ctx.num_weights, nonce()
        )
        return None, of_handle, None if ctx.num_weights is None else of_weights


class _CompiledCall(Call):
    handle: Tensor

    def compiled_routes(self) -> list[Route]:
        """The graph may lack a table: it has none that is cached, keyed, or frozen for tracing."""
        # This turns autograd on, wherever the graph has turned it off.
        with torch.inference_mode(False), without_subclass_overrides():
            nodes = [
                get_gradient_edge(it).node if it.requires_grad else None for it in self.weights
            ]
            # Only a backward pass that names no inputs reaches the handle.
            are_all_wanted = will_run_node(get_gradient_edge(self.handle).node)
        routes = self.routes(nodes, are_all_wanted)
        trains_untraced = any(
            weight.requires_grad and (isinstance(weight, CachedWeight) or n in self.lookup.keyed)
            for n, weight in enumerate(self.weights)
        )
        if Route.DENSE in routes or (trains_untraced and not are_all_wanted):
            raise RuntimeError(
                "a compiled lookup gives a table's gradient only to its .grad, and not to a hook "
                "or to torch.autograd.grad. With a cached or keyed table, backward() cannot name "
                "inputs either. Leave the lookup out of the compiled code"
            )
        return routes


def _forward(
    handle: Tensor,
    number: int,
    given: Sequence[Tensor | None],
    ids: Sequence[Tensor],
    offsets: Sequence[Tensor | None],
    bases: Sequence[int],
    batch_size: int,
    sample_weights: Tensor | None,
    output_shape: Sequence[int],
    dtype: torch.dtype,
    has_backward: bool,
) -> tuple[Tensor, Tensor]:
    engine = owner_of(handle)
    own = engine.module()._weights()
    weights = [ours if each is None else each for each, ours in zip(given, own, strict=True)]
    if has_backward and not all(isinstance(weight, nn.Parameter) for weight in weights):
        raise RuntimeError(
            "the compiled graph looks up a copy of a table, so the table would not train. Give "
            "each table memory of its own, or leave the lookup out of the compiled code"
        )
    joined = Ids(ids, offsets, bases, batch_size)
    with engine.clock:
        engine.follow(weights)
        call: _CompiledCall = engine.call_of(_CompiledCall, number, weights, joined, has_backward)
        output = call.forward(joined, sample_weights, dtype)
    call.handle = engine.handle
    if has_backward:
        # Compiled code reuses the memory of whatever it has handed to an op.
        given_ones = {id(ids[0]), id(offsets[0]), id(sample_weights)} - {id(None)}
        fields: Sequence[Any] = call.batch
        call.batch = Batch._make(it.clone() if id(it) in given_ones else it for it in fields)
    return output, ticket_for(call, has_backward=has_backward)


def _fake_forward(
    handle: Tensor, number: int, weights: Any, ids: Sequence[Tensor], *others: Any
) -> tuple[Tensor, Tensor]:
    *_, output_shape, dtype, _ = others
    return ids[0].new_empty(output_shape, dtype=dtype), handle.new_empty(1)


def _backward(
    ticket: Tensor, gradient: Tensor, num_weights: int | None, _: Tensor
) -> tuple[Tensor, Tensor]:
    call: _CompiledCall = redeem(ticket)
    of_weights = gradient.new_empty(0, dtype=torch.float32)
    if num_weights is not None:
        of_weights = call.sample_weight_gradients(gradient, call.batch)
    results = call.table_gradients(gradient.clone(), call.batch, call.compiled_routes())
    for weight, dense in zip(call.weights, results, strict=True):
        if dense is not None and weight.grad is not None:
            weight.grad.add_(dense)
    return torch.zeros_like(ticket), of_weights


def _fake_backward(
    ticket: Tensor, gradient: Tensor, num_weights: int | None, _: Tensor
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(ticket), gradient.new_empty(
        0 if num_weights is None else num_weights, dtype=torch.float32
    )


define_opaque(
    "_nn_forward__compiled(Tensor handle, int number, Tensor?[] weights, Tensor[] ids, "
    "Tensor?[] offsets, SymInt[] bases, SymInt batch_size, Tensor? sample_weights, "
    "SymInt[] output_shape, ScalarType dtype, bool has_backward) -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
)
define_opaque(
    "_nn_backward__compiled(Tensor ticket, Tensor grad_output, SymInt? num_weights, Tensor nonce) "
    "-> (Tensor, Tensor)",
    _backward,
    _fake_backward,
)
