"""Tells which of PyTorch's tracers is at work, and steps out of `torch.compile`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from serrate._core.torch_internals import current_pass_number, is_exporting

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def uncompiled(function: FunctionT) -> FunctionT:
    """A compiled graph would not repeat this function's effects on the host."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def is_making_a_program() -> bool:
    """Such a program outlives its module, so it can rely on nothing but tensors."""
    return is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]


def is_repeated_pass() -> bool:
    """Activation checkpointing reruns a forward pass inside backward."""
    return current_pass_number() != -1
