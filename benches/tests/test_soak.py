"""`benches.soak` finds faults that are planted for it."""

import re
from types import SimpleNamespace

import pytest
import torch

from benches.case import OURS, Case
from benches.soak import growth, leaks

pytestmark = pytest.mark.unsanitized


def test_a_call_that_leaks_is_named(device):
    kept = SimpleNamespace(tensors=[], objects=[])
    calls = {
        "sound": lambda: torch.empty(9, device=device),
        "tensors": lambda: kept.tensors.append(torch.ones(9, device=device)),
        "objects": lambda: kept.objects.append(object()),
    }
    report = "\n".join(leaks.find(calls, 3000, torch.device(device)))
    assert re.search(rf"tensors leaks \d+ {'GPU' if device == 'cuda' else 'heap'} bytes", report)
    assert re.search(r"objects leaks [12] Python objects", report)
    assert "sound" not in report


def test_quadratic_time_and_memory_are_named(device, monkeypatch):
    clock = [1.0]  # A real one would depend on the other workers.
    for name in ("now", "process_time"):
        monkeypatch.setattr(growth, name, lambda: clock[0])

    def work(time_exponent, memory_exponent, scale):
        clock[0] += scale**time_exponent
        return torch.ones(scale**memory_exponent << 19, dtype=torch.uint8, device=device)

    def build(name, scale):
        return Case({OURS: work}, [(*exponents[name], scale)], floor_bytes=scale)

    exponents = {"linear": (1, 1), "slow": (2, 1), "greedy": (1, 2)}
    slow, greedy = growth.find(exponents, build, torch.device(device), noise_seconds=0)
    assert slow == "slow takes 100 times the time at 10.0 times the size"
    assert re.fullmatch(r"greedy takes \d+ times the memory at 10.0 times the size", greedy)
