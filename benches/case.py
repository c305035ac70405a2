"""What a benchmark is."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

OURS = "serrate"
PLAIN = "PyTorch"

Contenders = dict[str, Callable[..., Any]]

# This is four times an H100's L2 cache.
_ROTATION_BYTES = 200 << 20
_scale: ContextVar[float | None] = ContextVar("scale", default=None)


def assert_equal(actual: Any, expected: Any) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@dataclass(frozen=True)
class Case:
    #: Each takes the arguments of one batch. Ours comes first.
    contenders: Contenders
    #: Timed calls rotate through these.
    batches: Sequence[tuple[Any, ...]]
    #: The fewest bytes that a call must move.
    floor_bytes: int
    #: Raises unless our answer, first, agrees with a contender's.
    check: Callable[[Any, Any], None] = assert_equal


#: Named cases, each built only if it is chosen.
Cases = Iterator[tuple[str, Callable[[], Case]]]


@contextlib.contextmanager
def at_scale(scale: float) -> Iterator[None]:
    """Cases that are listed and built in here have that many times their size, and one batch."""
    token = _scale.set(scale)
    try:
        yield
    finally:
        _scale.reset(token)


def scaled(size: int) -> int:
    return max(round(size * (_scale.get() or 1)), min(size, 8))


def num_batches(batch_bytes: int) -> int:
    """The number that keeps each call's input out of the cache, unless launches dominate anyway."""
    if _scale.get():
        return 1
    return min(max(math.ceil(_ROTATION_BYTES / max(batch_bytes, 1)), 2), 16)


def shrunk(size: int, device: torch.device) -> int:
    """The shapes suit a GPU. The CPU gets a sixteenth."""
    size = scaled(size)
    return size if device.type == "cuda" else max(size // 16, min(size, 8))
