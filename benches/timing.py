"""Two clocks: the wall's, and the sum of a call's kernel and copy times on the GPU."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle, islice, pairwise
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

Batches = Sequence[tuple[Any, ...]]

ROUNDS = 9
_ROUND_SECONDS = 0.01


class Timing(NamedTuple):
    """Microseconds per call, over the rounds."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        return cls(statistics.median(samples), min(samples), max(samples))


def now() -> float:
    """The time in seconds, once the GPU has done its work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _seconds(function: Callable[..., Any], batches: Iterator[tuple[Any, ...]], calls: int) -> float:
    start = now()
    for batch in islice(batches, calls):
        function(*batch)
    return now() - start


def wall_times(functions: Mapping[str, Callable[..., Any]], batches: Batches) -> dict[str, Timing]:
    """Times eager calls, back to back. The functions alternate, so that drift hits all alike."""
    rotation = cycle(batches)
    calls = {}
    for name, function in functions.items():
        _seconds(function, rotation, len(batches))
        calls[name] = max(round(_ROUND_SECONDS / (_seconds(function, rotation, 3) / 3)), 1)
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(ROUNDS):
        for name, function in functions.items():
            samples[name].append(_seconds(function, rotation, calls[name]) / calls[name] * 1e6)
    return {name: Timing.of(times) for name, times in samples.items()}


def device_time(function: Callable[..., Any], batches: Batches, rounds: int) -> Timing:
    """The profiler's time, without the gaps between launches. A round runs every batch once."""
    _seconds(function, cycle(batches), 1)  # Whatever compiles on first use does so here.
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        _seconds(function, cycle(batches), (rounds + 1) * len(batches))
    events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    events.sort(key=lambda event: event.time_range.start)
    durations = [event.time_range.elapsed_us() for event in events]
    # Rounds count from the end: the first warms up, and the profiler may miss its start.
    per_round = round(len(durations) / (rounds + 1))
    ends = range(len(durations), len(durations) - rounds * per_round, -per_round)
    return Timing.of([sum(durations[end - per_round : end]) / len(batches) for end in ends])


def graph_time(function: Callable[..., Any], batches: Batches, rounds: int = 3) -> float:
    """The least time per call in a replayed CUDA graph. It is far quicker to get than a profile."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for batch in batches:
            function(*batch)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(marks)) * 1e3 / len(batches)


def copy_rate(device: torch.device) -> float:
    """The bytes read plus written per microsecond by a copy far larger than any cache."""
    size = 1 << 30 if device.type == "cuda" else 1 << 28
    source = torch.randint(256, (size,), dtype=torch.uint8, device=device)
    copy, batches = torch.empty_like(source).copy_, [(source,)]
    timing = (
        device_time(copy, batches, ROUNDS)
        if source.is_cuda
        else wall_times({"": copy}, batches)[""]
    )
    return 2 * size / timing.median
