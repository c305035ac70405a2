"""Which of PyTorch's tracers is at work, and how to step out of `torch.compile`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from serrate._core.torch_internals import is_exporting

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def uncompiled(function: FunctionT) -> FunctionT:
    """For code whose effects on the host a compiled graph would not repeat."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def is_making_a_program() -> bool:
    """Such a program outlives its module, so it can rely on nothing but tensors."""
    return is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]
