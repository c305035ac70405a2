"""Loads the real upstream libraries, for the benchmarks and the tests.

FBGEMM and RecIS are used where they are installed. RecIS's ops alone, and TensorRT-LLM's, come from
a built library that registers them, named by SERRATE_RECIS_LIBRARY and SERRATE_TRTLLM_LIBRARY.
TorchRec is only looked for: importing it may need `serrate.install()`, which cannot be undone.
"""

import argparse
import importlib
import importlib.util
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

REQUIREMENTS = ("cuda", "fbgemm", "recis", "torchrec", "trtllm")
_PACKAGES = {"fbgemm": "fbgemm_gpu", "recis": "recis", "torchrec": "torchrec"}
_ignored: set[str] = set()


def ignore_all() -> None:
    """From now on, no peer counts as installed."""
    _ignored.update(set(REQUIREMENTS) - {"cuda"})
    is_available.cache_clear()


def _variable(peer: str) -> str:
    return f"SERRATE_{peer.upper()}_LIBRARY"


@cache
def is_available(name: str) -> bool:
    """Loads the peer, if it is there. One that is there and fails to load raises."""
    if name in _ignored:
        return False
    if name == "cuda":
        return torch.cuda.is_available()
    if name == "torchrec":
        return is_installed(name)
    if path := os.environ.get(_variable(name)):
        torch.ops.load_library(path)
        return True
    return is_installed(name) and bool(importlib.import_module(_PACKAGES[name]))


def is_installed(name: str) -> bool:
    spec = importlib.util.find_spec(_PACKAGES[name]) if name in _PACKAGES else None
    return spec is not None and spec.origin is not None and name not in _ignored


def fbgemm_release() -> tuple[int, int]:
    """The release of the FBGEMM that is installed, as in (1, 9)."""
    major, minor, *_ = importlib.import_module(_PACKAGES["fbgemm"]).__version__.split(".")
    return int(major), int(minor)


def recis_op(name: str) -> Callable[..., Any] | None:
    """Returns None for an op that RecIS lacks, as 1.0.0 does some."""
    return getattr(torch.ops.recis, name, None) if is_available("recis") else None


def recis_wrapper(module: str, name: str) -> Callable[..., Any] | None:
    if not is_installed("recis"):
        return None
    return getattr(importlib.import_module(f"recis.nn.functional.{module}"), name, None)


def why_missing(name: str) -> str:
    unset = f"{_variable(name)} is not set"
    reasons = {
        "cuda": "PyTorch sees no GPU",
        "fbgemm": "fbgemm_gpu is not installed",
        "recis": f"recis is not installed, and {unset}",
        "torchrec": "torchrec is not installed",
    }
    return reasons.get(name, unset)


def required(names: str) -> list[str]:
    """Parses the value of `--require`, and fails unless all that it names is there."""
    parsed = [name for name in names.split(",") if name]
    for name in parsed:
        if name not in REQUIREMENTS:
            raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(REQUIREMENTS)}")
        if not is_available(name):
            raise argparse.ArgumentTypeError(f"{name} is required, but {why_missing(name)}")
    return parsed
