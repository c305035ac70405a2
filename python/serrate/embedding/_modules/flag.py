"""Lets a kernel tell the host that something was wrong, with no wait on either side."""

import ctypes

import torch
from torch import Tensor

from serrate.embedding._ops.host_memory import view_from

# Pinned pages are never freed, because a queued kernel may outlive its module.
_pages: list[Tensor] = []
_spare_words: list[Tensor] = []


def _pinned_word() -> Tensor:
    if not _spare_words:
        # The words are 16 bytes apart, since compiled code copies a less aligned tensor.
        _pages.append(torch.zeros(256, 2, dtype=torch.int64, device="cpu", pin_memory=True))
        _spare_words.extend(_pages[-1][:, :1])
    return _spare_words.pop()


class HostFlag:
    """A kernel sets `word`, which is in the host's memory."""

    @torch.inference_mode(False)
    def __init__(self, device: torch.device) -> None:
        if device.type == "cuda":
            self._on_host = _pinned_word()
            self.word = view_from(device, self._on_host)
        else:
            self._on_host = torch.zeros(1, dtype=torch.int64, device="cpu")
            self.word = self._on_host.to(device)
        # Every lookup reads it, and this way takes a tenth of the time of `item()`.
        self._in_memory = ctypes.c_int64.from_address(self._on_host.data_ptr())

    def take(self) -> int:
        """Returns what it has been set to, or zero, and clears it."""
        if value := self._in_memory.value:
            self._in_memory.value = 0
        return value
