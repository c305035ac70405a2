"""Finds the tensors in nested arguments and results."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves


def tensors_of(nest: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def exact(*sizes: int, device: torch.device | str) -> torch.Tensor:
    """Sums of these do not depend on their order, which differs between devices."""
    return torch.randint(-9, 9, sizes, dtype=torch.float32, device=device)
