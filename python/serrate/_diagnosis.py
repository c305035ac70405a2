"""Finds what keeps an install from using a GPU, or from working beside FBGEMM."""

import ctypes
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator

import torch

from serrate import _native


def _cuda_of_driver() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs, or None without a driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    driver.cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    return version.value // 1000, version.value % 1000 // 10


def why_there_is_no_gpu() -> str:
    if not (supported := _cuda_of_driver()):
        return "There is no NVIDIA driver (libcuda.so.1). In Docker, pass --gpus all."
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA. Install a build that has it."
    if supported[0] < int(torch.version.cuda.partition(".")[0]):
        return (
            f"The NVIDIA driver runs CUDA up to {supported[0]}.{supported[1]}, but torch needs "
            f"{torch.version.cuda}. Update the driver, or install a torch for an older CUDA."
        )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES={visible!r} leaves no GPU."
    return "The NVIDIA driver shows no GPU. nvidia-smi may say why."


def gpu_failures() -> Iterator[str]:
    """Tries a kernel on each GPU. Its error names a driver that is too old, or missing code."""
    for index in range(torch.cuda.device_count()):
        try:
            lengths = torch.tensor([1], device=f"cuda:{index}")
            torch.ops.serrate.asynchronous_complete_cumsum(lengths).tolist()
        except RuntimeError as error:
            yield f"GPU {index} cannot run this build for CUDA {_native.CUDA_VERSION}: {error}"


def fbgemm_failure() -> str | None:
    """A child process imports it, because a build for another torch may crash the interpreter."""
    if not importlib.util.find_spec("fbgemm_gpu"):
        return None
    child = subprocess.run(
        [sys.executable, "-c", "import fbgemm_gpu"], capture_output=True, text=True, check=False
    )
    if child.returncode == 0:
        return None
    if child.returncode < 0:
        return (
            f"FBGEMM is installed, but importing it kills Python with signal {-child.returncode}, "
            "and so would serrate.install(). Uninstall it: serrate does not need it."
        )
    return (
        f"FBGEMM is installed, but cannot load beside torch {torch.__version__}, so "
        "serrate.install() will stand in for it. You can uninstall it. Its error: "
        + child.stderr.strip().rpartition("\n")[2]
    )
