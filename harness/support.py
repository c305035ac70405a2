"""Helpers that several test files share."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.optim import swa_utils
from torch.utils._pytree import tree_flatten

import serrate  # noqa: F401

ROOT = Path(__file__).parents[1]
HAS_TORCHSCRIPT = hasattr(torch.jit, "script")  # The newest torch has dropped it.
# `make sanitize` sets this for compute-sanitizer.
IS_SANITIZED = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1"
REFERENCE_PAGES = (
    "ops.md",
    "jagged.md",
    "sequences.md",
    "embedding.md",
    "training.md",
    "cache.md",
    "quantized.md",
    "indices.md",
    "features.md",
    "ragged.md",
    "sparse.md",
)
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
ops = torch.ops.serrate


def assert_same_bits(actual, expected):
    """Compares tensors, or nests of them. It tells -0.0 from 0.0, and takes NaN as equal."""
    actual, expected = tree_flatten(actual)[0], tree_flatten(expected)[0]
    for ours, theirs in zip(actual, expected, strict=True):
        if not (torch.is_tensor(ours) and torch.is_tensor(theirs)):
            assert (type(ours), ours) == (type(theirs), theirs)
            continue
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(_bytes(ours), _bytes(theirs)), f"{ours} is not {theirs}"


def _bytes(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8)


def raises(message, error=RuntimeError):
    return pytest.raises(error, match=re.escape(message))


@contextlib.contextmanager
def forbidding_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def gpu_memory_left(num_bytes):
    """Allows only this many bytes beyond what PyTorch's memory cache holds already."""
    total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    allowed = torch.cuda.memory_reserved() + num_bytes
    torch.cuda.set_per_process_memory_fraction(min(allowed / total, 1.0))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def averaged(module, **options):
    """The module's average with itself, buffers included."""
    options = options or {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.9)}
    mean = swa_utils.AveragedModel(module, use_buffers=True, **options)
    for _ in range(3):
        mean.update_parameters(module)
    return mean.module


# On a GPU, PyTorch's default refuses any integer buffer.
every_average = pytest.mark.parametrize(
    "average", [{}, {"avg_fn": swa_utils.get_swa_avg_fn()}], ids=["ema", "swa"]
)


def _placed(tensor, sizes, pick):
    return pick(tensor.new_zeros(sizes)).copy_(tensor)


# Each gives the same values in another place in memory.
LAYOUTS = {
    "contiguous": lambda t: t,
    "unaligned": lambda t: _placed(t, t.numel() + 1, lambda x: x[1:].view(t.shape)),
    "column slice": lambda t: _placed(t, (*t.shape[:-1], t.shape[-1] + 8), lambda x: x[..., 4:-4]),
    "every other row": lambda t: _placed(t, (2 * len(t), *t.shape[1:]), lambda x: x[::2]),
    "every other element": lambda t: _placed(t, (*t.shape, 2), lambda x: x[..., 0]),
    "transposed": lambda t: _placed(t, t.shape[::-1], lambda x: x.permute(*range(t.dim())[::-1])),
}


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=600, **options)


def run_training(*arguments):
    """Uses one thread: the models are so small that threads would mostly wait for each other."""
    process = run_python(*arguments, env=os.environ | ON_LOOPBACK | {"OMP_NUM_THREADS": "1"})
    assert_succeeds(process)
    return process.stdout


def assert_succeeds(process):
    assert process.returncode == 0, process.stdout + process.stderr


def assert_ranks_succeed(count, module, store, *arguments):
    """Each process gets the path of their store, its rank, and the arguments."""
    commands = [[sys.executable, "-m", module, store, str(n), *arguments] for n in range(count)]
    options = {"cwd": ROOT, "env": os.environ | ON_LOOPBACK, "stderr": subprocess.PIPE}
    ranks = [subprocess.Popen(command, text=True, **options) for command in commands]
    errors = [rank.communicate(timeout=300)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0] * count, "\n".join(errors)
