"""Lets a kernel tell the host that something was wrong, with no wait on either side."""

import ctypes

import torch
from torch import Tensor

from serrate.embedding._ops.host_memory import view_from

# Pinned pages are never freed, because a queued kernel may outlive its module.
_pages: list[Tensor] = []
_spare_blocks: list[Tensor] = []
#: Blocks are aligned to their size, since compiled code copies a less aligned tensor.
_BLOCK_WORDS = 8


@torch.inference_mode(False)
def host_words(device: torch.device, count: int) -> tuple[Tensor, Tensor]:
    """Returns up to eight zeros in the host's memory, and the device's view of them."""
    if device.type != "cuda":
        on_host = torch.zeros(count, dtype=torch.int64, device="cpu")
        return on_host, on_host.to(device)
    if not _spare_blocks:
        shape = 64, _BLOCK_WORDS
        _pages.append(torch.zeros(shape, dtype=torch.int64, device="cpu", pin_memory=True))
        _spare_blocks.extend(_pages[-1])
    on_host = _spare_blocks.pop()[:count]
    return on_host, view_from(device, on_host)


class HostFlag:
    """A kernel sets `word`, which is in the host's memory."""

    def __init__(self, device: torch.device) -> None:
        self._on_host, self.word = host_words(device, 1)
        # Every lookup reads it, and this way takes a tenth of the time of `item()`.
        self._in_memory = ctypes.c_int64.from_address(self._on_host.data_ptr())

    def take(self) -> int:
        """Returns what it has been set to, or zero, and clears it."""
        if value := self._in_memory.value:
            self._in_memory.value = 0
        return value
