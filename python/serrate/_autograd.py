"""How a gradient-free Rust op gets its gradient."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch._C import _any_requires_grad, _are_functorch_transforms_active, is_grad_enabled
from torch.autograd import forward_ad

from serrate._registry import Kernel


def differentiable(
    kernel: Kernel, function: type[torch.autograd.Function]
) -> Callable[[tuple[Tensor, ...], tuple[Any, ...]], Any]:
    """Returns `call(inputs, constants)`, for a `composite_op` to use.

    Where one of `inputs` needs a gradient, that is `function.apply(*inputs, constants)`, and
    otherwise `kernel(*inputs, *constants)`.

    A small call's time goes to PyTorch's Python bindings, so the details count. The constants are
    one tuple because autograd inspects each argument. `function.forward` takes `ctx`, because
    `setup_context`, like `torch.library.register_autograd`, would triple the time.
    `function.backward` calls public ops, which compiled autograd can trace.
    """
    # The Python half of `apply` only serves torch.func.
    record = cast(Any, super(torch.autograd.Function, function)).apply

    def call(inputs: tuple[Tensor, ...], constants: tuple[Any, ...]) -> Any:
        # With forward-mode AD, `function` raises where the kernel would drop a tangent.
        if (is_grad_enabled() and _any_requires_grad(*inputs)) or forward_ad._current_level >= 0:
            apply = function.apply if _are_functorch_transforms_active() else record
            return apply(*inputs, constants)
        return kernel(*inputs, *constants)

    return call
