"""Turns what a lookup's kernels have found into an error that names the feature."""

from collections.abc import Sequence

import torch

from serrate.embedding._modules.flag import HostFlag


class Faults:
    """The kernels set a flag to the number of a feature plus 1. Reading one waits for nothing."""

    def __init__(
        self, names: Sequence[str], rows: Sequence[int], padding: int | None, device: torch.device
    ) -> None:
        self._names, self._rows = names, rows
        self._padding = ", or -1 for padding" if padding == -1 else ""
        self._when = "" if device.type == "cpu" else " in an earlier call"
        self.of_offsets, self.of_ids = HostFlag(device), HostFlag(device)
        self.count = torch.zeros(1, dtype=torch.int64, device=device)

    def raise_first(self) -> None:
        # Bad offsets may set both flags.
        of_offsets, of_ids = self.of_offsets.take(), self.of_ids.take()
        if of_offsets:
            raise ValueError(
                f"{self._names[of_offsets - 1]} had offsets{self._when} that do not rise from 0 to "
                "its number of ids, so it read and trained nothing. If they are lengths, pass "
                "serrate.ops.asynchronous_complete_cumsum(lengths)"
            )
        if of_ids:
            raise IndexError(
                f"{self._names[of_ids - 1]} had an id out of range{self._when}, which read and "
                f"trained nothing. Its ids must be from 0 to {self._rows[of_ids - 1] - 1}"
                f"{self._padding}"
            )
