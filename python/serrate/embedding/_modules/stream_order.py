"""Makes work on several streams run in the order of the host's calls."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


class StreamOrder:
    """Each use of a resource begins when the last has ended. The host never waits."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        if device.type == "cuda":
            self._stream = torch.cuda.current_stream(device)
            self._end, self._has_ended = torch.cuda.Event(), False

    def begin(self) -> None:
        """Begins a use that lasts for all that the current stream is given until the next one."""
        if self._device.type != "cuda":
            return
        stream = torch.cuda.current_stream(self._device)
        if stream != self._stream:
            is_captured = torch.cuda.is_current_stream_capturing()
            # No event may cross the edge of a capture, and PyTorch synchronizes before one.
            if is_captured == _is_capturing(self._stream):
                if is_captured or not self._has_ended:
                    self._end.record(self._stream)
                stream.wait_event(self._end)
        self._stream, self._has_ended = stream, False

    def is_capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    @contextmanager
    def use(self) -> Iterator[None]:
        """This use ends with the block, so that the next one need not wait for later work."""
        self.begin()
        yield
        if self._device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            self._end.record(self._stream)
            self._has_ended = True
