"""What a benchmark is."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

OURS = "serrate"
PLAIN = "PyTorch"

Contenders = dict[str, Callable[..., Any]]

# Four times an H100's L2 cache.
_ROTATION_BYTES = 200 << 20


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


def num_batches(batch_bytes: int) -> int:
    """Enough that no call finds its input in the cache, except where launches dominate anyway."""
    return min(max(math.ceil(_ROTATION_BYTES / max(batch_bytes, 1)), 2), 16)


def shrunk(size: int, device: torch.device) -> int:
    """The shapes suit a GPU. The CPU gets a sixteenth."""
    return size if device.type == "cuda" else max(size // 16, min(size, 8))
