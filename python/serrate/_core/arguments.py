"""Finds the arguments that PyTorch would turn into other values on their way to an op."""

import math
from collections.abc import Callable, Collection
from itertools import repeat
from numbers import Integral, Real
from typing import Any

from serrate._core.interception import Interceptor

#: A double holds every integer of a smaller magnitude.
EXACT_INTEGERS = 2**53


def is_inexact_id(number: Any) -> bool:
    """Whether this is a 64-bit integer that becomes another int64 by way of a double."""
    if not (isinstance(number, Integral) and -(2**63) <= int(number) < 2**64):
        return False
    return min(int(float(number)), 2**63 - 1) != int(number)


def is_negative_zero(number: Any) -> bool:
    return isinstance(number, Real) and number == 0 and math.copysign(1, number) < 0


def refusing_bare_strings(op: str, **positions: int) -> Interceptor:
    """Guards `str[][]` arguments, in which a string would pass for a list of its characters."""

    def interceptor(call: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        for name, position in positions.items():
            lists = args[position] if position < len(args) else None
            if isinstance(lists, Collection) and any(map(isinstance, lists, repeat(str))):
                index, string = next(each for each in enumerate(lists) if isinstance(each[1], str))
                raise RuntimeError(
                    f"{op}: {name}[{index}] must be a list of strings, got the string {string!r}. "
                    "Put it in a list"
                )
        return call(*args)

    return interceptor
