"""Finds the tensors in nested arguments and results."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def tensors_of(nest: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]
