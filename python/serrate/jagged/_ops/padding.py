"""Brings a `float padding_value` to its kernel unchanged, or refuses it."""

from collections.abc import Callable
from math import copysign
from typing import Any

import torch
from torch import Tensor

from serrate._core.arguments import EXACT_INTEGERS, is_inexact_id, is_negative_zero
from serrate._core.interception import Interceptor
from serrate._core.registry import Kernel


def keeping_padding(op: str, position: int, for_negative_zero: Kernel | None = None) -> Interceptor:
    """Makes the interceptor of an op that has its values first, and its padding at `position`.

    PyTorch drops -0.0 where the default is 0. Such a call goes to `for_negative_zero`, which is the
    same op without a default.
    """

    def interceptor(call: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if len(args) <= position:
            return call(*args)
        values, padding = args[0], args[position]
        if type(padding) is float:
            if padding or copysign(1, padding) > 0:
                return call(*args)
        elif type(padding) is int and abs(padding) < EXACT_INTEGERS:
            return call(*args)
        if for_negative_zero and is_negative_zero(padding):
            return for_negative_zero(*args)
        holds_ids = isinstance(values, Tensor) and values.dtype in (torch.int64, torch.uint64)
        if holds_ids and is_inexact_id(padding):
            raise RuntimeError(
                f"{op}: padding_value must be an integer that a double holds, got {padding}. "
                "jagged_1d_to_dense pads with any int64"
            )
        return call(*args)

    return interceptor
