"""Joins a call to autograd's graph."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from serrate._core.autograd import ReverseOnly, fast_apply
from serrate._core.torch_internals import are_functorch_transforms_active, is_forward_ad_active
from serrate.embedding._modules.call import Call
from serrate.embedding._modules.engine import CallArgs, Engine
from serrate.embedding._modules.ops import Batch
from serrate.embedding._modules.tracing import uncompiled
from serrate.embedding.enums import SparseType

#: This `output_dtype` has no gradient.
INT8 = SparseType.INT8.as_int()


def needs_autograd(
    output_dtype: int, source: Tensor, weights: Tensor | None, output: Tensor | None
) -> bool:
    """Forward mode does too, to refuse a tangent that a kernel would drop."""
    needs_gradient = (
        source.requires_grad
        or (weights is not None and weights.requires_grad)
        or (output is not None and output.requires_grad)
    )
    is_needed = (needs_gradient and is_grad_enabled()) or is_forward_ad_active()
    return is_needed and output_dtype != INT8


def look_up(engine: Engine, args: CallArgs, batch: Batch, output: Tensor | None) -> Tensor:
    call = Call(engine, args).begin()
    if needs_autograd(args.output_dtype, args.source, batch.per_sample_weights, output):
        apply = EagerLookup.apply if are_functorch_transforms_active() else _record
        return apply((call, batch), args.source, batch.per_sample_weights, output)
    result = call.forward(batch, output)
    if output is None:
        return result
    torch.autograd.graph.increment_version(output)
    return output


class EagerLookup(ReverseOnly):
    """Its inputs are the call, the source, the per-sample weights and the caller's output."""

    @staticmethod
    def forward(
        ctx: Any, call_and_batch: Any, source: Tensor, weights: Tensor | None, output: Tensor | None
    ) -> Tensor:
        call, batch = call_and_batch
        result = call.forward(batch, output)
        save(ctx, call, batch)
        if output is None:
            return result
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, *tensors = ctx.saved_tensors
        batch = Batch.of(tensors, ctx.scalars)
        _, trains, weights_need_gradient, _ = ctx.needs_input_grad
        backward = uncompiled(ctx.call.backward)
        if is_grad_enabled():
            with torch.no_grad():
                results = backward(gradient, batch, trains, ctx.accumulator, weights_need_gradient)
            results = refusing_second_derivatives(
                results, gradient, ctx.call.args.source, batch.per_sample_weights
            )
        else:
            results = backward(gradient, batch, trains, ctx.accumulator, weights_need_gradient)
        # Other modules have written the rest of a shared output, and each reads only its own part.
        return None, *results, gradient if batch.is_placed else None


def save(ctx: Any, call: Call, batch: Batch) -> None:
    """The tables are not among the saved tensors, which hooks may copy."""
    _, tables_need_gradient, weights_need_gradient, _ = ctx.needs_input_grad
    call.prepare_backward(batch, weights_need_gradient)
    ctx.call, ctx.scalars = call, batch.scalars()
    # In forward mode alone, the node has no edges.
    edges = ctx.next_functions if tables_need_gradient else ()
    ctx.accumulator = edges[0][0] if edges else None
    # This lets autograd notice if an optimizer changes the rows in the meantime.
    rows = call.args.source if weights_need_gradient and not call.engine.is_fused else None
    ctx.save_for_backward(rows, *batch.tensors())


def refusing_second_derivatives(results: Any, *sources: Tensor | None) -> list[Tensor | None]:
    return [each if each is None else _FirstOrder.apply(each, *sources) for each in results]


class _FirstOrder(torch.autograd.Function):
    """Ties a gradient to all that it depends on, so that to differentiate it again raises."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        raise NotImplementedError(
            "serrate's embedding modules have no second derivative. Put the penalty on the "
            "gradient of their output, or detach this gradient"
        )


_record = fast_apply(EagerLookup)
