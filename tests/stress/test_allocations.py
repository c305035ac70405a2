"""An allocation that fails says so, leaks nothing, and leaves the next call working."""

import contextlib
import gc
import os
import re
import subprocess
import time
from pathlib import Path

import pytest
import torch

from harness.memory import quick_collections
from harness.samples.stateful import ALLOCATORS, OF_HOST_MEMORY
from harness.stress.subjects import SUBJECTS, call_of
from harness.stress.trial import Faults, arguments_on, assert_same_outcome, on_host, perform
from harness.support import run_python
from harness.tensors import tensors_of

pytestmark = pytest.mark.unsanitized

# PyTorch hands out small tensors in multiples of the first, from segments of the second.
BLOCK_BYTES, SEGMENT_BYTES = 512, 2 << 20


def test_each_allocation_on_the_host_may_fail(tmp_path):
    library, source = tmp_path / "failing_malloc.so", Path(__file__).with_name("failing_malloc.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    environment = {
        "LD_PRELOAD": str(library),
        "OMP_NUM_THREADS": "1",
        # Autograd would start a thread for each GPU, and then refuse to run after a fork.
        "CUDA_VISIBLE_DEVICES": "",
        # Freed blocks in a thread's cache would count as in use.
        "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",
    }
    process = run_python("-m", "tests.stress.starvation", env=os.environ | environment)
    assert process.returncode == 0, process.stderr[-2000:]
    faults = re.findall(r"trying (.*)\nFAULT (.*)", process.stdout)
    assert "FAULT" not in process.stdout, "\n".join(map(": ".join, faults))
    counts = re.findall(r"survived (\d+) failures", process.stdout)
    assert sum(map(int, counts)) > 5 * len(SUBJECTS)


@contextlib.contextmanager
def full_gpu():
    """Yields the tensors that fill it. They are neighbours, so the last ones leave one gap."""

    def block(size):
        return torch.empty(size, dtype=torch.uint8, device="cuda")

    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    # Each stream has segments of its own.
    with torch.cuda.stream(torch.cuda.Stream()):
        sizes = [SEGMENT_BYTES >> shift for shift in range(1, 6)]
        sizes += [BLOCK_BYTES] * ((SEGMENT_BYTES - sum(sizes)) // BLOCK_BYTES)
        ballast, plugs = [block(size) for size in sizes], []
        torch.cuda.set_per_process_memory_fraction(1e-9)
        try:
            # Streams are reused, so an earlier test's tensor may hold another segment.
            with contextlib.suppress(torch.OutOfMemoryError):
                for _ in range(8 * SEGMENT_BYTES // BLOCK_BYTES):
                    plugs.append(block(BLOCK_BYTES))
            yield ballast
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
            torch.cuda.synchronize()


def assert_falls_to(allocated):
    """Autograd's thread may let go of a failed pass a moment after the caller has its error."""
    deadline = time.monotonic() + 2
    while (excess := torch.cuda.memory_allocated() - allocated) > 0:
        assert time.monotonic() < deadline, f"leaks {excess} bytes"
        time.sleep(0.001)
        gc.collect()


def count_allocations():
    return torch.cuda.memory_stats()["allocation.all.allocated"]


@pytest.mark.cuda
@pytest.mark.parametrize("subject", [s for s in SUBJECTS if s not in ALLOCATORS | OF_HOST_MEMORY])
def test_each_allocation_on_a_gpu_may_fail(subject):
    """The gap grows, so that each allocation fails which needs more than those before it."""
    call, faults = call_of(subject), Faults()
    first, arguments, originals = (arguments_on("cuda", call) for _ in range(3))
    written = [tensors_of([each[name] for name in call.written]) for each in (arguments, originals)]
    before = count_allocations()
    expected = perform(call, first)
    allocates, expected = count_allocations() > before, on_host(expected)

    num_failures, outcome = 0, None
    with quick_collections(), full_gpu() as ballast:
        while ballast:
            allocated = torch.cuda.memory_allocated()
            with faults.trying(f"after {num_failures} failures"):
                try:
                    outcome = perform(call, arguments)
                    break
                except RuntimeError as error:
                    message = str(error)
                assert "CUDA out of memory" in message, message
                assert_falls_to(allocated)
            num_failures += 1
            del ballast[-1 - num_failures // 8 :]
            for tensor, original in zip(*written, strict=True):
                tensor.copy_(original)
    with faults.trying("in the end"):
        assert (num_failures > 0) == allocates, f"failed {num_failures} times"
        assert_same_outcome(on_host(outcome or perform(call, arguments)), expected)
    faults.report()
