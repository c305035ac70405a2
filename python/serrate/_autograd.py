"""How a gradient-free Rust op gets its gradient."""

from typing import Any, cast

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, is_grad_enabled
from torch.autograd import forward_ad

from serrate._registry import Kernel


def differentiable(kernel: Kernel, function: type[torch.autograd.Function]) -> Kernel:
    """Returns `kernel` with a gradient for its first argument, to be or serve a `composite_op`.

    A call that needs the gradient goes through `function.forward(ctx, source, constants)`, which
    saves what it must and calls `kernel(source, *constants)`. `function.backward` calls public
    ops, which compiled autograd can trace.

    A small call's time goes to PyTorch's Python bindings, so the details count. The constants are
    one tuple because autograd inspects each argument. `setup_context`, like
    `torch.library.register_autograd`, would triple the time.
    """
    # The Python half of `apply` only serves torch.func.
    record = cast(Any, super(torch.autograd.Function, function)).apply

    def call(source: Tensor, *constants: Any) -> Any:
        needs_gradient = source is not None and source.requires_grad and is_grad_enabled()
        # With forward-mode AD, `function` raises where the kernel would drop a tangent.
        if needs_gradient or forward_ad._current_level >= 0:
            apply = function.apply if _are_functorch_transforms_active() else record
            return apply(source, constants)
        return kernel(source, *constants)

    return call
