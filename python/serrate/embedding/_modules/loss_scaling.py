"""Tells the fused updates what a `GradScaler` has done to the loss, and it of their overflows.

A scaler works through optimizers and `.grad`, which a fused update has neither of. So two of its
methods are wrapped. Nothing here waits for the GPU, or runs without a scaler.
"""

import math
import weakref
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from serrate._core.torch_internals import optimizer_states_of, scale_of, unscale_and_find_overflow
from serrate.embedding._modules.backward_pass import BackwardPass
from serrate.embedding._modules.tracing import uncompiled


class LossScale:
    """What the tables know of one scaler. Its tensors stay in place, for CUDA graphs."""

    def __init__(self, factor: Tensor) -> None:
        self.factor = factor
        #: Whether a table's gradient has overflowed since the scaler's last update.
        self._overflow = torch.zeros_like(factor)
        #: Several ranks also need the factor at which that happened, and the last one passed on.
        self._overflowed_at, self._passed_on = torch.zeros_like(factor), torch.zeros_like(factor)

    @torch.no_grad()
    def unscale(self, gradients: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        """Returns float32 copies, and a flag that is set if any of them is not finite."""
        copies = [gradient.to(torch.float32, copy=True) for gradient in gradients]
        inverse, overflow = self.factor.reciprocal(), torch.zeros_like(self.factor)
        for each in copies:
            found = torch.zeros_like(overflow, device=each.device)
            unscale_and_find_overflow([each], found, inverse.to(each.device))
            overflow += found.to(overflow.device)
        self._overflow += overflow
        return copies, overflow > 0

    def begin_backward(self, gradient: Tensor) -> Tensor:
        """This is a hook on the scaled loss."""
        backward_pass = BackwardPass.current()
        is_first = backward_pass.scale is None
        if not is_first and backward_pass.scale is not self:
            raise RuntimeError("one backward pass cannot train tables under two GradScalers")
        backward_pass.scale = self
        return self._passing_on_overflow(gradient) if is_first and _has_peers() else gradient

    def report_to(self, scaler: Any) -> None:
        """Lowers the scale, or an overflow in the tables alone would stop their training."""
        if _has_peers():
            self._overflowed_at.copy_(self._overflowed_at.where(self._overflow == 0, self.factor))
        elif optimizer_states_of(scaler) and id(self) not in optimizer_states_of(scaler):
            found = {self.factor.device: self._overflow.clone()}
            optimizer_states_of(scaler)[id(self)]["found_inf_per_device"] = found
        self._overflow.zero_()

    def _passing_on_overflow(self, gradient: Tensor) -> Tensor:
        """All ranks must lower their factors together, and agree only through their gradients.

        So if the factor has survived an overflow in this rank's tables, this step overflows too.
        """
        is_new = self._passed_on != self.factor
        is_due = is_new & (self._overflowed_at == self.factor)
        self._passed_on.copy_(self.factor * (is_due | ~is_new))
        self._overflowed_at.zero_()
        return gradient.masked_fill(is_due.to(gradient.device), math.inf)


_scales: "weakref.WeakKeyDictionary[GradScaler, LossScale]" = weakref.WeakKeyDictionary()


def _has_peers() -> bool:
    distributed = torch.distributed
    return (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    )


@cache
def follow_grad_scalers() -> None:
    """Wraps every class of scaler, since FSDP's and others' do not call their base's methods."""

    def wrap(kind: type[GradScaler]) -> None:
        for name, wrapper in (("scale", _marking), ("update", _reporting)):
            if name in vars(kind):
                setattr(kind, name, wrapper(vars(kind)[name]))
        for subclass in kind.__subclasses__():
            wrap(subclass)

    wrap(GradScaler)
    setattr(GradScaler, "__init_subclass__", classmethod(wrap))  # noqa: B010


def _marking(scale: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(scale)
    def marking(scaler: GradScaler, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        return uncompiled(_marked)(scaler, scaled) if scaler.is_enabled() else scaled

    return marking


def _marked(scaler: Any, scaled: Any) -> Any:
    if not isinstance(scaled, Tensor):
        each = map(partial(_marked, scaler), scaled)
        return type(scaled)(each) if isinstance(scaled, (list, tuple)) else each
    if scaled.requires_grad:
        if scaler not in _scales:
            _scales[scaler] = LossScale(scale_of(scaler))
        loss_scale = _scales[scaler]
        loss_scale.factor = scale_of(scaler)
        scaled.register_hook(lambda gradient: uncompiled(loss_scale.begin_backward)(gradient))
    return scaled


def _reporting(update: Callable[..., None]) -> Callable[..., None]:
    @wraps(update)
    def reporting(scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        if scaler in _scales:
            uncompiled(_scales[scaler].report_to)(scaler)
        update(scaler, *args, **kwargs)

    return reporting
