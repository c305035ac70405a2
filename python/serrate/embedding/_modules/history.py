"""Makes sure that every gradient is that of the rows which its forward pass read."""

import math
import weakref
from contextlib import suppress
from typing import Protocol

import torch

from serrate._core.torch_internals import current_node_number, next_node_number


class Reader(Protocol):
    def keep_rows(self) -> None: ...


class History:
    """Autograd numbers its nodes as it makes them, which tells those from before an update."""

    def __init__(self) -> None:
        #: The calls whose backward pass is yet to read their rows.
        self.readers: weakref.WeakSet[Reader] = weakref.WeakSet()
        self._last_call = 0
        #: A node with a lower number belongs to a forward pass before the last update.
        self._first_current_node: float = 0

    def keep_rows(self) -> None:
        """Has the readers copy their rows, which may be about to change."""
        if self.readers:
            with suppress(KeyError):
                while True:
                    self.readers.pop().keep_rows()

    def note_update(self) -> None:
        self.keep_rows()
        self._first_current_node = math.inf

    def note_call(self) -> None:
        number = next_node_number()
        if self._first_current_node == math.inf:
            # A reentrant checkpoint makes its node before it calls us without gradients.
            earlier = self._last_call if self._last_call < number else 0
            self._first_current_node = number if torch.is_grad_enabled() else earlier
        self._last_call = number

    def check_repeated_call(self) -> None:
        number = current_node_number()
        if number is not None and number < self._first_current_node:
            raise RuntimeError(
                "activation checkpointing is repeating a lookup whose tables an earlier backward() "
                "has updated, so its gradients would be wrong. Call backward() once, on the sum of "
                "the losses, or move the lookup out of the checkpointed function"
            )
