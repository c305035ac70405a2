"""How a gradient-free Rust op gets its gradient."""

from typing import Any

import torch
from torch._C import _any_requires_grad, _are_functorch_transforms_active, is_grad_enabled
from torch.autograd import forward_ad

from serrate._registry import Kernel


def differentiable(kernel: Kernel, function: type[torch.autograd.Function]) -> Kernel:
    """Returns what a `composite_op` calls: `function` if a gradient is needed, else `kernel`.

    Both take the same arguments, and `function.forward` takes `ctx` too: with `setup_context`, or
    with `torch.library.register_autograd`, a small call takes three times as long.
    """
    # The Python half of `apply` costs a tenth of a small call, and only serves torch.func.
    record: Any = super(torch.autograd.Function, function).apply

    def call(*args: Any) -> Any:
        # With forward-mode AD, `function` raises where the kernel would drop a tangent.
        if (is_grad_enabled() and _any_requires_grad(*args)) or forward_ad._current_level >= 0:
            return function.apply(*args) if _are_functorch_transforms_active() else record(*args)
        return kernel(*args)

    return call
