"""How a gradient-free Rust op gets its gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import _any_requires_grad, _are_functorch_transforms_active, is_grad_enabled
from torch.autograd import forward_ad

from serrate._registry import Kernel


def differentiable(name: str, kernel: Kernel, save: Callable[..., None], backward: Kernel) -> Kernel:
    """Returns `kernel` with a gradient, for a `composite_op` to call.

    `save(ctx, *args)` keeps what `backward(ctx, *grad_outputs)` needs, and `backward` returns one
    gradient for each argument. `name` is what `grad_fn` shows. A call that needs no gradient goes
    straight to the kernel.

    `torch.library.register_autograd` and `setup_context` would each triple a small call's time.
    """

    def forward(ctx: Any, *args: Any) -> Any:
        save(ctx, *args)
        return kernel(*args)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    # The Python half of `apply` costs a tenth of a small call, and only serves torch.func.
    record = super(torch.autograd.Function, function).apply

    def call(*args: Any) -> Any:
        if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return function.apply(*args)  # Raises, where the kernel would drop a tangent.
        if is_grad_enabled() and _any_requires_grad(*args):
            return record(*args)
        return kernel(*args)

    return call
