import os
import signal
from contextlib import nullcontext

import pytest
import torch

from harness.support import IS_SANITIZED, gpu_memory_left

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
    # Only the memory cache has a limit.
    with nullcontext() if IS_SANITIZED else gpu_memory_left(GPU_BYTES):
        yield
