"""How a gradient-free Rust op gets its gradient."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, is_grad_enabled

from serrate._core.registry import Kernel, intercept_calls, native_op, traceable_op
from serrate._core.torch_internals import (
    any_requires_grad,
    are_functorch_transforms_active,
    is_exporting,
    is_forward_ad_active,
)


class ReverseOnly(torch.autograd.Function):
    """The base class of our gradients. It refuses forward-mode AD, and says what to use."""

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        raise NotImplementedError(
            "serrate's ops have no forward-mode derivative. Use reverse mode, as "
            "torch.autograd.functional.jvp does"
        )


def fast_apply(function: type[torch.autograd.Function]) -> Kernel:
    """Returns `function.apply` without its Python half, which only serves torch.func."""
    return cast(Any, super(torch.autograd.Function, function)).apply


def differentiable(
    kernel: Kernel, function: type[torch.autograd.Function], num_inputs: int = 1
) -> Kernel:
    """Returns `kernel` with gradients for its first `num_inputs` arguments.

    A call that needs one goes through `function.forward(ctx, kernel, constants, *inputs)`, which
    saves what it must and calls `kernel(*inputs, *constants)`. `function.backward` calls only
    what compiled autograd can trace: `torch.ops`, and the results of `gradient_op`.

    A small call's time goes to PyTorch's Python bindings, so the details count. The constants are
    one tuple because autograd inspects each argument. `setup_context`, like
    `torch.library.register_autograd`, would triple the time.
    """
    record = fast_apply(function)

    def call(*args: Any) -> Any:
        inputs = args[:num_inputs]
        # With forward-mode AD, `function` raises where the kernel would drop a tangent.
        if (is_grad_enabled() and any_requires_grad(*inputs)) or is_forward_ad_active():
            apply = function.apply if are_functorch_transforms_active() else record
            return apply(kernel, args[num_inputs:], *inputs)
        return kernel(*args)

    def call_with_one_input(tensor: Tensor, *constants: Any) -> Any:
        needs_gradient = tensor is not None and tensor.requires_grad and is_grad_enabled()
        if needs_gradient or is_forward_ad_active():
            apply = function.apply if are_functorch_transforms_active() else record
            return apply(kernel, constants, tensor)
        return kernel(tensor, *constants)

    return call_with_one_input if num_inputs == 1 else call


def differentiable_op(
    name: str, fake: Kernel, function: type[torch.autograd.Function], num_inputs: int = 1
) -> Kernel:
    """Registers a private Rust op with a gradient, and returns it for a composite op to call."""
    return _with_gradient(name, native_op(name, fake), function, num_inputs)


def differentiable_list_op(
    name: str, fake: Kernel, function: type[torch.autograd.Function]
) -> Kernel:
    """The same for an op whose first argument is a list. `function` gets its tensors one by one."""

    def with_gradient(kernel: Kernel) -> Kernel:
        def call(inputs: Sequence[Tensor], *constants: Any) -> Any:
            def spread(*args: Any) -> Any:
                return kernel(args[: len(inputs)], *args[len(inputs) :])

            return differentiable(spread, function, len(inputs))(*inputs, *constants)

        return call

    kernel = native_op(name, fake)
    _differentiate_in_graphs(name, with_gradient)
    return with_gradient(kernel)


def _with_gradient(
    name: str, kernel: Kernel, function: type[torch.autograd.Function], num_inputs: int
) -> Kernel:
    _differentiate_in_graphs(name, lambda call: differentiable(call, function, num_inputs))
    return differentiable(kernel, function, num_inputs)


def _differentiate_in_graphs(name: str, with_gradient: Callable[[Kernel], Kernel]) -> None:
    """A decomposed program calls a private op without the composite one that has its gradient."""

    def interceptor(call: Kernel, args: tuple[Any, ...]) -> Any:
        is_needed = (is_grad_enabled() and any_requires_grad(*args)) or is_forward_ad_active()
        if not is_needed or is_exporting():
            return call(*args)
        results: Any = None

        def keeping_results(*args: Any) -> Any:
            nonlocal results
            results = call(*args)
            return results

        first = with_gradient(keeping_results)(*args)
        # `forward` leaves out the last results, which only `backward` needs.
        return first if torch.is_tensor(first) else type(results)([*first, *results[len(first) :]])

    intercept_calls(name, interceptor)


def linear_op(name: str, fake: Kernel, transpose: Callable[..., Sequence[Any]]) -> Kernel:
    """Registers a Rust op that is linear in a list of tensors, and is its own gradient.

    It takes that list, a list of indices, and constants. `transpose(inputs, *constants)` returns
    the constants with which it does the reverse.
    """

    class Linear(ReverseOnly):
        @staticmethod
        def forward(ctx: Any, call: Any, *inputs: Tensor) -> Any:
            kernel, indices, constants = call
            results = kernel(inputs, indices, *constants)
            ctx.save_for_backward(*indices)
            ctx.constants = transpose(inputs, *constants)
            return tuple(results)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            return None, *run(op, grads, ctx.saved_tensors, *ctx.constants)

    record = fast_apply(Linear)

    def run(kernel: Kernel, inputs: Sequence[Tensor], indices: Any, *constants: Any) -> Any:
        if (is_grad_enabled() and any_requires_grad(*inputs)) or is_forward_ad_active():
            apply = Linear.apply if are_functorch_transforms_active() else record
            return list(apply((kernel, indices, constants), *inputs))
        return kernel(inputs, indices, *constants)

    cheapest = native_op(name, fake)
    op = getattr(torch.ops.serrate, name).default
    _differentiate_in_graphs(name, lambda kernel: partial(run, kernel))
    return partial(run, cheapest)


def gradient_op(
    name: str, fake: Kernel, function: type[torch.autograd.Function], num_inputs: int = 1
) -> Kernel:
    """Registers a Rust op that computes a gradient and has no public op of its own."""
    return _with_gradient(name, traceable_op(name, fake), function, num_inputs)
