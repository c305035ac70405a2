"""What the keyed tables of one module share."""

import threading
from typing import Any

import torch

from serrate.embedding._modules.stream_order import StreamOrder


class Clock:
    """Counts the optimizer's steps. As a context manager, it orders all uses of the tables."""

    @torch.inference_mode(False)
    def __init__(self) -> None:
        #: It is on the device, so that a replayed graph advances it.
        self.step = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._start()

    def _start(self) -> None:
        #: This is the host's count of steps, which misses replays.
        self.num_ticks = 0
        #: The host's count was this when somebody last copied the tables' values.
        self.last_copied = 0
        #: Whether a lookup has stamped ids since the last step.
        self.is_due = False
        #: It grows whenever ids move to other rows.
        self.num_moves = 0
        self._lock, self._order = threading.RLock(), StreamOrder(self.step.device)

    def tick(self) -> None:
        self.step.add_(1)
        self.num_ticks, self.is_due = self.num_ticks + 1, False

    @torch.inference_mode(False)
    def move_to(self, device: torch.device) -> None:
        if self.step.device != device:
            self.step, self._order = self.step.to(device), StreamOrder(device)

    def __enter__(self) -> None:
        self._lock.acquire()
        self._order.begin()

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def __getstate__(self) -> dict[str, Any]:
        return {"step": self.step}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self._start()
