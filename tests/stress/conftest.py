import os
import signal

import pytest
import torch

from tests.support import IS_SANITIZED

GPU_BYTES = 1 << 30


@pytest.fixture(autouse=True)
def killed_if_it_hangs(request):
    """Python cannot interrupt native code, so the signal's default action ends the process."""
    holds_a_gpu = request.node.get_closest_marker("cuda") and not IS_SANITIZED
    signal.alarm(45 if holds_a_gpu else 300)
    yield
    signal.alarm(0)


@pytest.fixture(autouse=True)
def share_of_the_gpu(request):
    """A hostile size must not take the memory of other workers."""
    if not request.node.get_closest_marker("cuda"):
        yield
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        # An earlier test has reported why. Every later one would fail, so xdist gets a new worker.
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        pytest.exit("an earlier test has lost the CUDA context", returncode=1)
    total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    if not IS_SANITIZED:  # Only the memory cache has a limit.
        allowed = torch.cuda.memory_reserved() + GPU_BYTES
        torch.cuda.set_per_process_memory_fraction(min(allowed / total, 1.0))
    yield
    if not IS_SANITIZED:
        torch.cuda.set_per_process_memory_fraction(1.0)
