"""Integer buffers that averaging a model leaves as they are.

`AveragedModel` averages integers in floating point and stores the result with `detach().copy_`,
which rounds a large modulus and can turn 3 into 2. Hiding such tensors from `buffers()` would hide
them from FSDP, TorchRec and the loaders too, and the compilers refuse a subclass of `Tensor`. So
they are ordinary buffers, on which those two methods are replaced.
"""

from collections.abc import Callable, Collection
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class ModuleWithConstants(nn.Module):
    """The buffers in `_constant_names` stay protected when they are assigned, moved or copied."""

    def _constant_names(self) -> Collection[str]:
        raise NotImplementedError

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, tensor, persistent)
        self._protect_constants()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._protect_constants()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._protect_constants()

    def _protect_constants(self) -> None:
        for name in self._constant_names():
            if (buffer := self._buffers.get(name)) is not None:
                protected(buffer)


def protected(constant: Tensor) -> Tensor:
    """Makes this very tensor ignore its own average. What is saved or copied from it is plain."""
    if type(constant) is Tensor:  # A tracer's fake tensors are never averaged.
        vars(constant).update(
            copy_=partial(_copy_unless_averaged, constant),
            detach=lambda: protected(Tensor.detach(constant)),
            __deepcopy__=lambda memo: deepcopy(Tensor.detach(constant), memo),
            __getstate__=dict,
        )
    return constant


def _copy_unless_averaged(constant: Tensor, other: Any, non_blocking: bool = False) -> Tensor:
    if constant.is_meta or not (isinstance(other, Tensor) and other.is_floating_point()):
        return Tensor.copy_(constant, other, non_blocking)
    # The average of a constant is that constant, so the floats may differ only by their rounding.
    if not torch.allclose(other, constant.to(other), rtol=8 * torch.finfo(other.dtype).eps):
        raise RuntimeError(
            f"a serrate module's integer constants, {constant.tolist()}, cannot take the floats "
            f"{other.tolist()}. Average only modules that were built with the same arguments, and "
            "change constants with load_state_dict"
        )
    return constant
