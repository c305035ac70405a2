"""Lets TorchRec's export helpers run where FBGEMM's script classes do not exist."""

from collections.abc import Callable

import torch


def only_with_fbgemm(function: Callable[[], None]) -> None:
    """Our module of quantised tables has no such class, so there is nothing to fake."""
    try:
        _ = torch.classes.fbgemm.AtomicCounter
    except RuntimeError:
        return
    function()
