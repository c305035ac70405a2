"""The plans that can be forced on the pooled lookup, for its tests and its tuner."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product

from serrate._native import embedding as native

_CHOICES = {
    "bags_per_block": (1, 2, 4, 8, 16, 32, 64, 128, 256),
    "tiles_shift": (0, 1),
    "rows_in_flight": (4, 8, 16, 32),
}
PLANS = [dict(zip(_CHOICES, each, strict=True)) for each in product(*_CHOICES.values())]


@contextmanager
def forced(plan: dict[str, int]) -> Iterator[None]:
    native.force_lookup_plan(**plan)
    try:
        yield
    finally:
        native.force_lookup_plan()
