"""Loads the real upstream libraries, for the benchmarks and the tests.

pip installs FBGEMM. RecIS and TensorRT-LLM are loaded from a built library that registers their
ops, named by SERRATE_RECIS_LIBRARY and SERRATE_TRTLLM_LIBRARY.
"""

import argparse
import importlib
import importlib.util
import os
from functools import cache

import torch

REQUIREMENTS = ("cuda", "fbgemm", "recis", "trtllm")


def _variable(peer: str) -> str:
    return f"SERRATE_{peer.upper()}_LIBRARY"


@cache
def is_available(name: str) -> bool:
    """Loads the peer, if it is there. One that is there and fails to load raises."""
    if name == "cuda":
        return torch.cuda.is_available()
    if name == "fbgemm":
        return bool(
            importlib.util.find_spec("fbgemm_gpu") and importlib.import_module("fbgemm_gpu")
        )
    if path := os.environ.get(_variable(name)):
        torch.ops.load_library(path)
    return bool(path)


def why_missing(name: str) -> str:
    reasons = {"cuda": "PyTorch sees no GPU", "fbgemm": "fbgemm_gpu is not installed"}
    return reasons.get(name, f"{_variable(name)} is not set")


def required(names: str) -> list[str]:
    """Parses the value of `--require`, and fails unless all that it names is there."""
    parsed = [name for name in names.split(",") if name]
    for name in parsed:
        if name not in REQUIREMENTS:
            raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(REQUIREMENTS)}")
        if not is_available(name):
            raise argparse.ArgumentTypeError(f"{name} is required, but {why_missing(name)}")
    return parsed
