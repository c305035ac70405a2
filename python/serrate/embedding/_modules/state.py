"""Keeps a module's tensors together while they are moved, loaded, or assigned one by one."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from serrate._core.constants import protected
from serrate.embedding._modules import storage

Convert = Callable[[Tensor], Tensor]

_META = torch.device("meta")


class Slot(NamedTuple):
    """Describes one of a module's buffers or parameters."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.int64
    #: Gives the tensor its first values.
    fill: Callable[[Tensor], object] = Tensor.zero_
    #: A constant has these values, and a checkpoint with others belongs to other tables.
    values: list[int] | None = None
    is_constant: bool = False
    #: Whether only a checkpoint can bring it back.
    is_learned: bool = False
    #: Whether it stays in the host's memory when the module is on a GPU.
    is_on_host: bool = False
    is_on_cpu: bool = False
    is_parameter: bool = False
    is_saved: bool = True


def constant(name: str, values: list[int], dtype: torch.dtype = torch.int64) -> Slot:
    def fill(tensor: Tensor) -> None:
        tensor.copy_(torch.tensor(values, dtype=tensor.dtype, device="cpu"))

    return Slot(name, (len(values),), dtype, fill, values, is_constant=True)


def tensor_of(module: nn.Module, name: str) -> Tensor:
    """Finds a buffer or parameter in a tenth of the time that a module's `getattr` takes."""
    if (tensor := module._buffers.get(name)) is None:
        tensor = module._parameters.get(name)
    return getattr(module, name) if tensor is None else tensor


def register(
    module: nn.Module, slot: Slot, device: torch.device, tensor: Tensor | None = None
) -> None:
    """Without a `tensor`, this makes one."""
    if tensor is None:
        tensor = torch.empty(
            slot.shape, dtype=slot.dtype, device="cpu" if slot.is_on_cpu else device
        )
        slot.fill(tensor)
    if slot.is_parameter:
        module.register_parameter(slot.name, nn.Parameter(tensor.view(slot.shape)))
    else:
        module.register_buffer(slot.name, tensor, slot.is_saved)


class State:
    """Acts on the tensors of the module that it is given. One without a slot starts as zeros."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        self.slots = {slot.name: slot for slot in slots}
        self.learned = [name for name, slot in self.slots.items() if slot.is_learned]
        self.on_host = [name for name, slot in self.slots.items() if slot.is_on_host]
        self.constants = [name for name, slot in self.slots.items() if slot.is_constant]

    def fill(self, module: nn.Module, names: Iterable[str] | None = None) -> None:
        """Gives these tensors their first values, or else all of them."""
        for name in _own_tensors(module) if names is None else names:
            fill = self.slots[name].fill if name in self.slots else Tensor.zero_
            fill(tensor_of(module, name).detach())

    def gather(self, module: nn.Module) -> torch.device | None:
        """Brings all tensors to the tables' device, and makes anew those that are still on `meta`.

        Returns that device, or None while a loader has assigned only some of the learned tensors.
        """
        if len({tensor_of(module, name).is_meta for name in self.learned}) > 1:
            return None
        device = self._device_of(module)
        for name in self.on_host:
            _replace(module, name, storage.kept_on_host(tensor_of(module, name), device))
        for name, tensor in _own_tensors(module).items():
            slot = self.slots.get(name)
            if name in self.learned or tensor.device == device:
                continue
            if tensor.is_meta:
                _replace(module, name, torch.empty_like(tensor, device=device))
                self.fill(module, [name])
            elif slot is None or not slot.is_on_cpu:
                _replace(module, name, tensor.to(device))
        for name in self.constants:
            protected(tensor_of(module, name))
        return device

    def _device_of(self, module: nn.Module) -> torch.device:
        if tensor_of(module, self.learned[0]).is_meta:
            return _META
        # A table in host memory may arrive as a CPU tensor, so it says the least.
        in_place = [name for name in self.learned if name not in self.on_host]
        tensors = (tensor_of(module, name) for name in (*in_place, "D_offsets", *self.learned))
        return next(tensor.device for tensor in tensors if not tensor.is_meta)

    def convert(self, module: nn.Module, fn: Convert, apply: Callable[[Convert], object]) -> None:
        """`apply` converts every tensor. Only what leaves `meta` here gets its first values."""
        on_host = [tensor_of(module, name) for name in self.on_host]

        def move(tensor: Tensor) -> Tensor:
            if not any(tensor is each for each in on_host):
                return fn(tensor)
            probe = fn(torch.empty(1, dtype=tensor.dtype, device=tensor.device))
            return storage.kept_on_host(tensor, probe.device)

        on_meta = [name for name, tensor in _own_tensors(module).items() if tensor.is_meta]
        apply(move)
        # `to_empty` leaves nothing in the constants either.
        self.fill(module, dict.fromkeys([*on_meta, *self.constants]))

    def unusable(self, module: nn.Module) -> str | None:
        """Says why the learned tensors cannot serve a call, if they cannot."""
        missing = [name for name in self.learned if tensor_of(module, name).is_meta]
        if 0 < len(missing) < len(self.learned):
            return f"{', '.join(missing)} must be loaded too, but is still on meta"
        for name in self.learned:
            size, actual = math.prod(self.slots[name].shape), tensor_of(module, name).numel()
            if actual != size:
                return f"{name} must have {size} elements for this module's tables, got {actual}"
        return None

    def mismatch(self, tensors: Mapping[str, Any], prefix: str = "") -> str | None:
        """Says how these tensors describe other tables or features, if they do."""
        for name, slot in self.slots.items():
            given = tensors.get(prefix + name)
            if slot.values is None or not torch.is_tensor(given) or given.is_meta:
                continue
            if given.tolist() != slot.values:
                return (
                    f"{prefix}{name} must be {slot.values} for this module's tables and features, "
                    f"got {given.tolist()}"
                )
        return None


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    tensors = *module._parameters.items(), *module._buffers.items()
    return {name: tensor for name, tensor in tensors if tensor is not None}


def _replace(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Unlike an assignment, this does not make the module settle again."""
    if (parameter := module._parameters.get(name)) is not None:
        module._parameters[name] = nn.Parameter(tensor, parameter.requires_grad)
    else:
        module._buffers[name] = tensor
