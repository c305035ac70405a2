"""Which of PyTorch's tracers is at work, and how to step out of `torch.compile`."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def uncompiled(function: FunctionT) -> FunctionT:
    """For code whose effects on the host a compiled graph would not repeat."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def never_compiled(function: FunctionT) -> FunctionT:
    """For a hook, whose frames the compiler would take up if compiled code set it off.

    Unlike `torch.compiler.disable`, this neither imports the compiler nor slows a call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_making_a_program() -> bool:
    """Such a program outlives its module, so it can rely on nothing but tensors."""
    # In torch 2.11 `is_exporting()` is true under `torch.compile` too, but that flag is not.
    is_exporting = torch.compiler.is_exporting() and getattr(
        torch.compiler, "_is_exporting_flag", True
    )
    return is_exporting or torch.jit.is_tracing()  # type: ignore[attr-defined]


def is_in_compiled_autograd() -> bool:
    # To import the compiler just to ask would take seconds.
    compiled_autograd = sys.modules.get("torch._dynamo.compiled_autograd")
    return compiled_autograd is not None and compiled_autograd.in_compiled_autograd_region
