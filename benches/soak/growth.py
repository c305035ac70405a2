"""Compares a case's time and memory at its own size with those at ten times that."""

import gc
from collections.abc import Callable, Iterable, Iterator
from time import process_time
from typing import NamedTuple

import torch

from benches.case import OURS, Case
from benches.timing import now
from harness.memory import available_bytes, quick_collections, watch_peak

SCALE, LEAST_SCALE = 10, 2
# These are powers of the size. Time may be halfway to quadratic, as large cases miss the caches.
TIME_EXPONENT, MEMORY_EXPONENT = 1.5, 1.15
# Allocators round up, to huge pages at most.
NOISE_BYTES = 2 << 20
REPEATS = 3

#: A function that builds a case from its name and its scale.
Builder = Callable[[str, int], Case]


class Cost(NamedTuple):
    seconds: float
    #: The most that a call holds at once, its result included.
    peak_bytes: int
    floor_bytes: int
    #: The peak with the inputs, and with what it takes to make them.
    total_bytes: int


def _measure(build: Builder, name: str, scale: int, device: torch.device) -> Cost:
    gc.collect()  # The last case's module may be in a cycle, with its tables.
    torch.cuda.empty_cache()  # Otherwise a small tensor would split, and so hold, a vast block.
    peak = watch_peak(device)
    case = build(name, scale)

    def call() -> float:
        start, cpu_start = now(), process_time()
        case.contenders[OURS](*case.batches[0])
        wall, cpu = now() - start, process_time() - cpu_start
        # On a busy machine long calls lose the core, and short ones do not.
        return cpu if device.type == "cpu" and 0 < cpu < wall else wall

    call()
    total_bytes, peak = peak(), watch_peak(device)
    result = case.contenders[OURS](*case.batches[0])
    peak_bytes = peak()
    del result
    return Cost(min(call() for _ in range(REPEATS)), peak_bytes, case.floor_bytes, total_bytes)


def _excesses(small: Cost, large: Cost, scale: float, noise_seconds: float) -> dict[str, str]:
    # Lengths are drawn at random, so a case may have grown by more than was asked.
    growth = max(scale, large.floor_bytes / small.floor_bytes)
    ratios = {}
    if large.seconds > small.seconds * growth**TIME_EXPONENT + noise_seconds:
        ratios["time"] = large.seconds / small.seconds
    if large.peak_bytes > small.peak_bytes * growth**MEMORY_EXPONENT + NOISE_BYTES * growth:
        ratios["memory"] = large.peak_bytes / max(small.peak_bytes, 1)
    return {
        kind: f"{ratio:.0f} times the {kind} at {growth:.1f} times the size"
        for kind, ratio in ratios.items()
    }


def _compare(build: Builder, name: str, device: torch.device, noise_seconds: float) -> list[str]:
    small = _measure(build, name, 1, device)
    scale = min(SCALE, int(0.7 * available_bytes(device) / max(small.total_bytes, 1)))
    if scale < LEAST_SCALE:
        print(f"| {name:44} | does not fit |")
        return []
    large = _measure(build, name, scale, device)
    times = f"{small.seconds * 1e6:9.0f} | {large.seconds / small.seconds:5.1f}x"
    peaks = f"{small.peak_bytes / 1e6:7.1f} | {large.peak_bytes / 1e6:8.1f}"
    print(f"| {name:44} | {scale:4}x | {times} | {peaks} |", flush=True)

    excesses = _excesses(small, large, scale, noise_seconds)
    if not excesses:
        return []
    # Missing a cache costs a single jump, as does another process. A power law goes on.
    half, large = (_measure(build, name, each, device) for each in (scale // 2, scale))
    lasting = _excesses(half, large, scale / (scale // 2), noise_seconds)
    return [words for kind, words in excesses.items() if kind in lasting]


def find(
    names: Iterable[str], build: Builder, device: torch.device, noise_seconds: float
) -> Iterator[str]:
    """Where ten times the size does not fit, it takes what does."""
    print(f"| {'Case':44} |  Size |   Time us |   Time | Peak MB | Enlarged |")
    print("| --- |" + " ---: |" * 5)
    for name in names:
        try:
            with quick_collections():
                excesses = _compare(build, name, device, noise_seconds)
                gc.collect()  # The next case would freeze the garbage.
        except RuntimeError as error:
            yield f"{name} fails: {error}"
        else:
            yield from (f"{name} takes {excess}" for excess in excesses)
