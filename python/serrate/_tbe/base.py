"""What both modules do when they are moved, copied, pickled or loaded."""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from serrate._tbe import storage
from serrate._tbe.cache import Cache
from serrate._tbe.enums import BoundsCheckMode, SparseType
from serrate._tbe.layout import Layout, Part, require
from serrate._tbe.lookup import Lookup
from serrate._tbe.offered import FLOATS, refuse_unless


def default_device(use_cpu: bool) -> torch.device:
    if torch.get_default_device().type == "meta":
        return torch.device("meta")
    return torch.device("cpu" if use_cpu else "cuda")


class EmbeddingModule(nn.Module):
    """Its layout follows from its arguments alone. The buffers that describe it are FBGEMM's."""

    D_offsets: Tensor
    bounds_check_warning: Tensor
    feature_dims: Tensor
    hash_size_cumsum: Tensor
    weights_offsets: Tensor
    _cache: Cache | None = None

    def __init__(
        self,
        layout: Layout,
        parts: Sequence[Part],
        output_dtype: SparseType,
        bounds_check_mode: BoundsCheckMode,
        device: torch.device,
    ) -> None:
        super().__init__()
        refuse_unless("output_dtype", output_dtype, (*FLOATS, SparseType.INT8))
        require(
            output_dtype != SparseType.INT8 or layout.pooling_mode.name != "NONE",
            "output_dtype must be FP32, FP16 or BF16 with PoolingMode.NONE, got INT8",
        )
        self._layout, self._parts, self._bounds_check_mode = layout, parts, bounds_check_mode
        self._descriptions: dict[str, list[int]] = {}
        self._buffers_on_host: list[str] = []
        # With its index, even if the caller gave none.
        self.current_device = torch.empty(0, device=device).device
        self._lookup = Lookup(layout, parts, bounds_check_mode, self.current_device)

        self.uuid = str(uuid.uuid4())
        self.pooling_mode = layout.pooling_mode
        self.output_dtype = output_dtype.as_int()
        self.feature_table_map = layout.table_of
        self.dims = layout.dims
        self.total_D, self.max_D = layout.dim_offsets[-1], max(layout.dims)
        self.total_hash_size = layout.first_rows[-1]
        self.total_hash_size_bits = self.total_hash_size.bit_length()

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for table in self.split_embedding_weights():
            storage.fill_uniformly(table, min_val, max_val)

    def split_embedding_weights(self) -> list[Tensor]:
        """A detached, writable view of each table."""
        raise NotImplementedError

    def reset_parameters(self) -> None:
        """Back to how it was constructed."""
        raise NotImplementedError

    def _tensor(self, name: str) -> Tensor:
        """A buffer or parameter, in a tenth of the time that a module's `getattr` takes."""
        tensor = self._buffers.get(name, self._parameters.get(name))
        return getattr(self, name) if tensor is None else tensor

    def _add_zeros(
        self, name: str, *sizes: int, dtype: torch.dtype = torch.int64, is_saved: bool = True
    ) -> None:
        zeros = torch.zeros(sizes, dtype=dtype, device=self.current_device)
        self.register_buffer(name, zeros, is_saved)

    def _describe(self, name: str, values: list[int], dtype: torch.dtype = torch.int64) -> None:
        self._descriptions[name] = values
        device = "cpu" if name == "feature_dims" else self.current_device
        self.register_buffer(name, torch.tensor(values, dtype=dtype, device=device))

    def _settle(self) -> None:
        """Follows the parameters to their device, and restores what that may have cost."""
        device = next(self.parameters()).device
        for name in self._buffers_on_host:
            setattr(self, name, storage.kept_on_host(getattr(self, name), device))
        self._renew_on(device, self._non_persistent_buffers_set)
        if device != self.current_device or "_lookup" not in vars(self):
            self._move_to(device)

    def _renew_on(self, device: torch.device, names: Iterable[str]) -> None:
        """Those of these buffers that are elsewhere become zeros there."""
        for name in names:
            if getattr(self, name).device != device:
                setattr(self, name, torch.zeros_like(getattr(self, name), device=device))

    def _move_to(self, device: torch.device) -> None:
        self.current_device = device
        self._lookup = Lookup(self._layout, self._parts, self._bounds_check_mode, device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        was_meta = self.current_device.type == "meta"
        on_host = [getattr(self, name) for name in self._buffers_on_host]
        super()._apply(lambda t: t if any(t is kept for kept in on_host) else fn(t), recurse)
        self._settle()
        # `to_empty` leaves nothing in them.
        for name, values in self._descriptions.items():
            buffer = getattr(self, name)
            buffer.copy_(torch.tensor(values, dtype=buffer.dtype, device="cpu"))
        if was_meta and self.current_device.type != "meta":
            self.reset_parameters()
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in super().__getstate__().items() if name != "_lookup"}
        on_host = {
            name: storage.seen_from_cpu(getattr(self, name)) for name in self._buffers_on_host
        }
        return {**state, "_buffers": {**self._buffers, **on_host}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._settle()

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        """Loads nothing from other tables, even if their buffers have the same sizes."""
        errors: list[str] = args[-1]
        for name, expected in self._descriptions.items():
            saved = state_dict.get(prefix + name)
            if torch.is_tensor(saved) and not saved.is_meta and saved.tolist() != expected:
                errors.append(
                    f"{prefix}{name} must be {expected} for this module's tables and features, "
                    f"got {saved.tolist()}"
                )
                return
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._settle()
