"""Joins a call to autograd's graph."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from serrate._core.autograd import fast_apply
from serrate._core.torch_internals import are_functorch_transforms_active, is_forward_ad_active
from serrate.embedding._modules.call import Call
from serrate.embedding._modules.lookup import INT8, Batch, Lookup, Tensors
from serrate.embedding._modules.tracing import uncompiled


def needs_autograd(
    output_dtype: int, source: Tensor, sample_weights: Tensor | None, output: Tensor | None
) -> bool:
    """Forward mode does too, to refuse a tangent that a kernel would drop."""
    needs_gradient = (
        source.requires_grad
        or (sample_weights is not None and sample_weights.requires_grad)
        or (output is not None and output.requires_grad)
    )
    is_needed = (needs_gradient and is_grad_enabled()) or is_forward_ad_active()
    return is_needed and output_dtype != INT8


def look_up(
    lookup: Lookup,
    tensors: Tensors,
    batch: Batch,
    output_dtype: int,
    output: Tensor | None,
    needs_backward: bool,
) -> Tensor:
    call = Call(lookup, tensors).begin()
    if not needs_backward:
        result = call.forward(batch, output_dtype, output)
        return result if output is None else _written(output)
    apply = EagerLookup.apply if are_functorch_transforms_active() else _record
    return apply((call, batch, output_dtype), tensors.source, batch.sample_weights, output)


def _written(output: Tensor) -> Tensor:
    torch.autograd.graph.increment_version(output)
    return output


class EagerLookup(torch.autograd.Function):
    """Its inputs are the arguments, the source, the per-sample weights and the caller's output."""

    @staticmethod
    def forward(
        ctx: Any, arguments: Any, source: Tensor, weights: Tensor | None, output: Tensor | None
    ) -> Tensor:
        call, batch, output_dtype = arguments
        result = call.forward(batch, output_dtype, output)
        save(ctx, call, batch)
        if output is None:
            return result
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ids, offsets, weights, _, *segments = ctx.saved_tensors
        batch = Batch(ids, offsets, segments, ctx.output_size, weights, *ctx.options)
        _, trains, weights_need_gradient, _ = ctx.needs_input_grad
        arguments = gradient, batch, trains, ctx.accumulator, weights_need_gradient
        backward = uncompiled(ctx.call.backward)
        if is_grad_enabled():
            with torch.no_grad():
                results = backward(*arguments)
            results = _refusing_derivatives(results, gradient, ctx.call.tensors.source, weights)
        else:
            results = backward(*arguments)
        # Other modules have written the rest of a shared output, and each reads only its own part.
        return None, *results, gradient if batch.is_placed else None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        raise NotImplementedError(
            "serrate's embedding modules have no forward-mode derivative. Use reverse mode"
        )


def save(ctx: Any, call: Call, batch: Batch) -> None:
    """The tables are not among the saved tensors, which hooks may copy."""
    _, tables_need_gradient, weights_need_gradient, _ = ctx.needs_input_grad
    call.prepare_backward(batch, weights_need_gradient)
    ctx.call, ctx.output_size, ctx.options = call, batch.output_size, batch[5:]
    # In forward mode alone, the node has no edges.
    edges = ctx.next_functions if tables_need_gradient else ()
    ctx.accumulator = edges[0][0] if edges else None
    # This lets autograd notice if an optimizer changes the rows in the meantime.
    rows = call.tensors.source if weights_need_gradient and call.lookup.optimizer <= 0 else None
    ctx.save_for_backward(batch.ids, batch.offsets, batch.sample_weights, rows, *batch.segments)


def _refusing_derivatives(results: Any, *sources: Tensor | None) -> list[Tensor | None]:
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
