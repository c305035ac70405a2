"""Puts off the fused updates until `backward()` has computed every gradient.

Until then anything may still read the rows: another call's per-sample weights, a forward pass that
activation checkpointing repeats, or a layer that is tied to a table.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from serrate._core.torch_internals import (
    call_after_backward_pass,
    current_pass_number,
    current_stream,
    is_in_compiled_autograd,
    never_compiled,
)


class Scale(Protocol):
    """The factor by which a `GradScaler` has multiplied the loss."""

    factor: Tensor

    def unscale(self, gradients: list[Tensor]) -> tuple[list[Tensor], Tensor]: ...


class Update(Protocol):
    gradient: Tensor

    def count(self, overflow: Tensor | None) -> None: ...

    def apply(self, overflow: Tensor | None) -> None: ...


#: The passes, by autograd's number. Its callback owns each, so one that fails updates nothing.
_running: dict[int, Callable[[], "BackwardPass | None"]] = {}
_on_this_thread = threading.local()


class BackwardPass:
    scale: Scale | None = None
    has_ended = False

    def __init__(self, number: int) -> None:
        self._number = number
        self._updates: list[Update] = []
        #: The streams on which the gradients were made: each one's id, device and kind of device.
        self._streams: set[tuple[int, int, int]] = set()

    def __del__(self) -> None:
        _running.pop(self._number, None)

    @staticmethod
    def current() -> "BackwardPass":
        number = current_pass_number()
        if number in _running and (backward_pass := _running[number]()) is not None:
            return backward_pass
        backward_pass = BackwardPass(number)
        _running[number] = weakref.ref(backward_pass)
        call_after_backward_pass(backward_pass._end)
        return backward_pass

    @staticmethod
    def outermost() -> "BackwardPass":
        """A repeated forward pass asks for this, since a reentrant checkpoint nests another."""
        backward_pass = getattr(_on_this_thread, "outermost", lambda: None)()
        if backward_pass is None or backward_pass.has_ended:
            backward_pass = BackwardPass.current()
            _on_this_thread.outermost = weakref.ref(backward_pass)
        return backward_pass

    def add(self, update: Update) -> None:
        self._updates.append(update)
        if update.gradient.is_cuda:
            self._streams.add(current_stream(update.gradient.get_device()))
        # Compiled autograd runs no callback.
        if is_in_compiled_autograd():
            self._end()
            self.has_ended = False

    @never_compiled
    def _end(self) -> None:
        """Autograd runs this on the streams of whoever called it."""
        updates, self._updates, self.has_ended, overflow = self._updates, [], True, None
        others = [
            torch.cuda.Stream(stream_id=number, device_index=device, device_type=kind)
            for number, device, kind in self._streams
            if number != current_stream(device)[0]
        ]
        for stream in others:
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        if self.scale is not None and updates:
            gradients, overflow = self.scale.unscale([update.gradient for update in updates])
            for update, gradient in zip(updates, gradients, strict=True):
                update.gradient = gradient
        # As in FBGEMM, steps are numbered in the order of their forward passes.
        for update in reversed(updates):
            update.count(overflow)
        for update in updates:
            update.apply(overflow)
        # Those streams may reuse the gradients' memory, and read the tables next.
        for stream in others:
            stream.wait_stream(torch.cuda.current_stream(stream.device))
