"""Makes a derivative that we do not compute raise, where PyTorch would warn or take it for zero."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from serrate._core.interception import Interceptor
from serrate._core.registry import Kernel, public_name, python_op
from serrate._core.torch_internals import (
    is_exporting,
    is_forward_ad_active,
    is_jit_tracing,
    schema_of,
)


def _refusal(op: str) -> RuntimeError:
    return RuntimeError(
        f"{op}: serrate has no derivative for this op. Detach its inputs or its results, or call "
        "it under torch.no_grad()"
    )


# This is an op so that a compiled backward pass raises when it runs, and not while it is traced.
@python_op("_no_derivative(Tensor grad, str op) -> Tensor", lambda grad, op: grad.new_empty(()))
def _raise(grad: Tensor, op: str) -> Tensor:
    raise _refusal(op)


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(op: str, run: Callable[[], Any], *inputs: Tensor) -> Any:
        return run()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.op, _, *tensors = inputs
        ctx.inputs = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grad = next((grad for grad in grads if grad is not None), None)
        if grad is None:
            return None, None, *(None for _ in ctx.inputs)
        never = torch.ops.serrate._no_derivative(grad, ctx.op)
        return None, None, *(never.to(on, dtype).expand(shape) for shape, dtype, on in ctx.inputs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        raise _refusal(ctx.op)


def refusing_derivatives(name: str, argument_names: Collection[str]) -> Interceptor:
    """Makes the interceptor of an op whose results depend on the floats in these arguments."""
    arguments = schema_of(getattr(torch.ops.serrate, name).default).arguments
    positions = [i for i, argument in enumerate(arguments) if argument.name in argument_names]

    def refusing(call: Kernel, args: tuple[Any, ...]) -> Any:
        given = [args[position] for position in positions if position < len(args)]
        floats = [each for each in given if isinstance(each, Tensor) and each.is_floating_point()]
        # Export and `torch.jit.trace` must record the op alone.
        if not floats or is_exporting() or is_jit_tracing():
            return call(*args)
        return _NoDerivative.apply(public_name(name), partial(call, *args), *floats)

    def interceptor(call: Kernel, args: tuple[Any, ...]) -> Any:
        for position in positions:
            tensor = args[position] if position < len(args) else None
            # A tracer's proxy has every attribute, but is neither true nor false.
            if getattr(tensor, "requires_grad", False) is True and is_grad_enabled():
                return refusing(call, args)
        return refusing(call, args) if is_forward_ad_active() else call(*args)

    return interceptor
