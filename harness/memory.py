"""Gauges of this process's memory, in bytes, and what makes them steady."""

import contextlib
import ctypes
import gc
import mmap
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class _Mallinfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


_libc = ctypes.CDLL(None)
_mallinfo = ctypes.CFUNCTYPE(_Mallinfo)(("mallinfo2", _libc))


def heap_bytes() -> int:
    """What `malloc` has handed out and not got back."""
    *_, mapped, _, _, in_arenas, _, _ = _mallinfo().fields
    return mapped + in_arenas


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _field_of(file: str, name: str) -> int:
    return int(Path(file).read_text().partition(f"{name}:")[2].split()[0]) * 1024


def available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    return _field_of("/proc/meminfo", "MemAvailable")


def keep_freed_pages() -> None:
    """`malloc` maps large blocks anew each time, so only large calls would pay for page faults."""
    _libc.mallopt(_M_MMAP_MAX, 0)
    _libc.mallopt(_M_TRIM_THRESHOLD, -1)


def watch_peak(device: torch.device) -> Callable[[], int]:
    """Returns a gauge of the most that has been added since. It ends any earlier watch."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - before
    _libc.malloc_trim(0)  # Otherwise free pages would be used again unseen.
    before = resident_bytes()
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:  # gVisor keeps no peak, so there only what is still held counts.
        return lambda: max(resident_bytes() - before, 0)
    return lambda: max(_field_of("/proc/self/status", "VmHWM") - before, 0)


@contextlib.contextmanager
def quick_collections() -> Iterator[None]:
    """A reading follows `gc.collect()`, which would go through all of PyTorch's objects."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
