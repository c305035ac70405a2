"""Repeats calls in rounds, and watches the memory."""

import gc
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from benches.timing import now
from harness.memory import heap_bytes, quick_collections, resident_bytes

ROUNDS = 5
# With this many calls in a round, the least leak stands out from what allocators keep at hand.
FEWEST_CALLS = 32
SUSPECTS_CALLS = 2000

# Python's cache of methods keeps thousands of the names that C++ has looked up.
_clear_caches = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache

Call = Callable[[], object]


class Gauge(NamedTuple):
    read: Callable[[], int]
    #: Half of the least that one call can leak.
    per_call: float
    #: What a reading itself may add.
    noise: int
    #: What all calls together may add.
    slack: int


def _gauges(device: torch.device) -> dict[str, Gauge]:
    gauges = {
        "heap bytes": Gauge(heap_bytes, 16, 512, 1 << 20),
        "Python objects": Gauge(sys.getallocatedblocks, 0.5, 12, 2000),
        "resident bytes": Gauge(resident_bytes, 2048, 8192, 32 << 20),
    }
    if device.type == "cuda":
        gauges["GPU bytes"] = Gauge(torch.cuda.memory_allocated, 256, 0, 0)
    return gauges


def _repeat(call: Call, count: int) -> float:
    start = now()
    for _ in range(count):
        call()
    return now() - start


def _counts(calls: Mapping[str, Call], total: int) -> dict[str, int]:
    """All calls get the same time, or the few that map host memory would take it all."""
    rates = {name: 1 / min(_repeat(call, 4) for _ in range(2)) for name, call in calls.items()}
    share = total / sum(rates.values())
    return {name: max(math.ceil(rate * share), FEWEST_CALLS) for name, rate in rates.items()}


def find(calls: Mapping[str, Call], num_calls: int, device: torch.device) -> Iterator[str]:
    """A call leaks if it adds memory in every round. A rare leak shows in the total."""
    gauges, counts = _gauges(device), _counts(calls, math.ceil(num_calls / ROUNDS))

    def read() -> dict[str, int]:
        _clear_caches()
        gc.collect()
        return {unit: gauge.read() for unit, gauge in gauges.items()}

    least = {(name, unit): math.inf for name in calls for unit in gauges}

    def suspects() -> list[tuple[str, str]]:
        return [key for key, added in least.items() if added >= gauges[key[1]].per_call]

    def run_round(counts: Mapping[str, int]) -> dict[str, int]:
        after = read()
        for name, count in counts.items():
            _repeat(calls[name], count)
            before, after = after, read()
            for unit, gauge in gauges.items():
                added = (after[unit] - before[unit] - gauge.noise) / count
                least[name, unit] = min(least[name, unit], added)
        return after

    # The first round fills caches and queues.
    with quick_collections():
        first, *_, last = [run_round(counts) for _ in range(1 + ROUNDS)]
        # One call may fill a cache of malloc's that the next one drains. Only a leak goes on.
        run_round({name: SUSPECTS_CALLS for name, _ in suspects()})

    print(f"{ROUNDS * sum(counts.values())} calls of {len(calls)} kinds, after a round to warm up")
    for unit, gauge in gauges.items():
        print(f"{unit}: {first[unit]} before, {last[unit] - first[unit]:+} after")
        if last[unit] - first[unit] > gauge.slack:
            yield f"all calls together leak {last[unit] - first[unit]} {unit}"
    for name, unit in suspects():
        yield f"{name} leaks {math.ceil(least[name, unit])} {unit} a call"
