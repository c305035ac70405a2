"""What both modules do when they are called, moved, copied, pickled or loaded."""

import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from serrate._core.constants import ModuleWithConstants
from serrate._core.torch_internals import is_jit_tracing
from serrate.embedding._modules import compiled, eager, storage
from serrate.embedding._modules.alarm import Alarm
from serrate.embedding._modules.enums import BoundsCheckMode, PoolingMode, SparseType
from serrate.embedding._modules.layout import Layout, Part, require
from serrate.embedding._modules.lookup import DENSE, INT8, Batch, Lookup, Tensors, on_device
from serrate.embedding._modules.offered import FLOATS, refuse_unless
from serrate.embedding._modules.portable import look_up as look_up_portably
from serrate.embedding._modules.portable import portable
from serrate.embedding._modules.segments import lay_out_segments, placed_segments
from serrate.embedding._modules.tracing import is_making_a_program, uncompiled

#: The kernels have their own form of these, which a write would not reach.
_FIXED = {"dims", "embedding_specs", "feature_table_map", "max_D", "optimizer", "total_D"}


def default_device(use_cpu: bool) -> torch.device:
    if torch.get_default_device().type == "meta":
        return torch.device("meta")
    return torch.device("cpu" if use_cpu else "cuda")


class EmbeddingModule(ModuleWithConstants):
    """Its layout follows from its arguments alone. The buffers that describe it are FBGEMM's.

    Loaders assign its tensors one by one, in any order. So it *settles* only when it is next used:
    it follows its tables to their device, and makes anew whatever else is missing there.
    """

    D_offsets: Tensor
    bounds_check_warning: Tensor
    feature_dims: Tensor
    hash_size_cumsum: Tensor
    weights_offsets: Tensor
    _is_settled = False
    __jit_unused_properties__: tuple[str, ...] = (
        "bounds_check_mode",
        "pooling_mode",
        "weights_precision",
    )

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
        _check_output(output_dtype.as_int(), layout)
        self._layout, self._parts, self._bounds_check_mode = layout, parts, bounds_check_mode
        self._descriptions: dict[str, list[int]] = {}
        self._buffers_on_host: list[str] = []
        # With its index, even if the caller gave none.
        self.current_device = torch.empty(0, device=device).device

        self.uuid = str(uuid.uuid4())
        self.output_dtype = output_dtype.as_int()
        self.feature_table_map = layout.table_of
        self.dims = layout.dims
        self.total_D, self.max_D = layout.dim_offsets[-1], max(layout.dims)
        self.total_hash_size = layout.first_rows[-1]
        self.total_hash_size_bits = self.total_hash_size.bit_length()

    @property
    def pooling_mode(self) -> PoolingMode:
        return self._layout.pooling_mode

    @pooling_mode.setter
    def pooling_mode(self, mode: PoolingMode) -> None:
        sizes = list(zip(self._layout.rows, self._layout.dims, strict=True))
        _check_output(self.output_dtype, layout := Layout(sizes, self._layout.table_of, mode))
        self._layout = layout
        self._renew_lookup()

    @property
    def bounds_check_mode(self) -> BoundsCheckMode:
        return self._bounds_check_mode

    @bounds_check_mode.setter
    def bounds_check_mode(self, mode: BoundsCheckMode) -> None:
        self._bounds_check_mode = BoundsCheckMode(mode)
        self._renew_lookup()

    @property
    def weights_precision(self) -> SparseType:
        return self._precision

    @weights_precision.setter
    def weights_precision(self, precision: SparseType) -> None:
        """TorchRec casts the tables, notes their old precision, and then sets the new one."""
        if SparseType(precision) != (actual := self._precision_of_tables()):
            raise ValueError(
                f"weights_precision follows the tables, which are {actual}, so it cannot become "
                f"{precision}. Build another module, and copy the tables to it"
            )
        self._precision = actual

    def _precision_of_tables(self) -> SparseType:
        return SparseType.from_dtype(self._tensor(self._table_names()[0]).dtype)

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for table in self.split_embedding_weights():
            storage.fill_uniformly(table, min_val, max_val)

    def split_embedding_weights(self) -> list[Tensor]:
        """A detached, writable view of each table."""
        raise NotImplementedError

    def reset_parameters(self) -> None:
        """Back to how it was constructed."""
        self._initialise([name for name, _ in self._own_tensors()])
        self._settle()

    def _look_up(
        self,
        ids: Tensor,
        offsets: Tensor,
        sample_weights: Tensor | None,
        feature_requires_grad: Tensor | None,
        batch_sizes: list[list[int]] | None,
        num_distinct: int | None = None,
        output: Tensor | None = None,
        output_starts: Tensor | None = None,
    ) -> Tensor:
        if not self._is_settled:
            uncompiled(self._settle_for_a_call)()
        lookup, tensors, layout = self._shared_lookup, self._tensors(), self._layout
        is_pooled, dtype = layout.is_pooled, self.output_dtype
        sample_weights = sample_weights if is_pooled else None
        segments, size = lay_out_segments(offsets, batch_sizes, layout.feature_dims, is_pooled)
        if output is not None or output_starts is not None:
            if output is None or output_starts is None or batch_sizes is None:
                raise AssertionError(
                    "vbe_output, vbe_output_offsets and batch_size_per_feature_per_rank must come "
                    "together"
                )
            segments, size = placed_segments(segments, batch_sizes, output_starts), output.numel()
        options = sample_weights, feature_requires_grad, num_distinct
        batch = Batch(ids, offsets, segments, size, *options, output is not None)

        needs_backward = eager.needs_autograd(dtype, tensors.source, sample_weights, output)
        if not (torch.compiler.is_compiling() or is_jit_tracing()):
            return eager.look_up(lookup, tensors, batch, dtype, output, needs_backward)
        if is_making_a_program():
            if output is not None:
                raise NotImplementedError("vbe_output cannot be exported or traced. Leave it out")
            bags = ids, offsets, (segments, size)
            return look_up_portably(portable(lookup), *tensors, *bags, *options, dtype)
        return compiled.look_up(self._handle, lookup, tensors, batch, dtype, output, needs_backward)

    def __prepare_scriptable__(self) -> nn.Module:
        """Leaves what a scripted forward pass reads, in types that TorchScript knows."""
        self._settle_for_a_call()
        self._portable = portable(self._shared_lookup)
        self._feature_dims, self._is_pooled = self._layout.feature_dims, self._layout.is_pooled
        return self

    # What each module says of itself.

    def _tensors(self) -> Tensors:
        raise NotImplementedError

    def _table_names(self) -> list[str]:
        """Of the tensors that hold weights."""
        raise NotImplementedError

    def _learned_names(self) -> list[str]:
        """Of the tensors that only a checkpoint can bring back."""
        return self._table_names()

    def _new_lookup(self) -> Lookup:
        layout, device, mode = self._layout, self.current_device, self._bounds_check_mode.name
        faults = Alarm(device) if mode.endswith("WARNING") else None
        features, tables = on_device(layout, self._parts, device)
        return Lookup(features, tables, layout.shape(), DENSE, mode.endswith("FATAL"), faults)

    def _initialise(self, names: Collection[str]) -> None:
        """Gives these tensors their first values."""
        for name in names:
            tensor = self._tensor(name).detach()
            if name in self._descriptions:
                tensor.copy_(
                    torch.tensor(self._descriptions[name], dtype=tensor.dtype, device="cpu")
                )
            else:
                tensor.zero_()

    # Its tensors.

    def _tensor(self, name: str) -> Tensor:
        """A buffer or parameter, in a tenth of the time that a module's `getattr` takes."""
        if (tensor := self._buffers.get(name)) is None:
            tensor = self._parameters.get(name)
        return getattr(self, name) if tensor is None else tensor

    def _own_tensors(self) -> list[tuple[str, Tensor]]:
        tensors = *self._parameters.items(), *self._buffers.items()
        return [(name, tensor) for name, tensor in tensors if tensor is not None]

    def _constant_names(self) -> Collection[str]:
        return self._descriptions

    def _add_zeros(
        self, name: str, *sizes: int, dtype: torch.dtype = torch.int64, is_saved: bool = True
    ) -> None:
        zeros = torch.zeros(sizes, dtype=dtype, device=self.current_device)
        self.register_buffer(name, zeros, is_saved)

    def _describe(self, name: str, values: list[int], dtype: torch.dtype = torch.int64) -> None:
        self._descriptions[name] = values
        device = "cpu" if name == "feature_dims" else self.current_device
        self.register_buffer(name, torch.tensor(values, dtype=dtype, device=device))

    def _replace(self, name: str, tensor: Tensor) -> None:
        """Unlike an assignment, this leaves the module settled."""
        if (parameter := self._parameters.get(name)) is not None:
            self._parameters[name] = nn.Parameter(tensor, parameter.requires_grad)
        else:
            self._buffers[name] = tensor

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and vars(self).get(name, value) != value:
            raise AttributeError(f"{name} cannot change. Build another module, and load this one's")
        old = self._own_tensor(name)
        super().__setattr__(name, value)
        if old is not None and isinstance(value, Tensor):
            is_alike = (value.device, value.dtype) == (old.device, old.dtype)
            if not is_alike or name in self._buffers_on_host:
                self._is_settled = False

    def _own_tensor(self, name: str) -> Tensor | None:
        state = vars(self)
        return state.get("_buffers", {}).get(name, state.get("_parameters", {}).get(name))

    # Settling.

    def _settle_for_a_call(self) -> None:
        if not self._is_settled:
            self._adopt()
        missing = [name for name in self._learned_names() if self._tensor(name).is_meta]
        if 0 < len(missing) < len(self._learned_names()):
            raise RuntimeError(f"{', '.join(missing)} must be loaded too, but is still on meta")

    def _adopt(self) -> None:
        """Takes over the tensors that a loader has assigned."""
        if problem := self._mismatch(self._buffers):
            raise RuntimeError(problem)
        self._settle()

    def _settle(self) -> None:
        learned = {name: self._tensor(name) for name in self._learned_names()}
        if len({tensor.is_meta for tensor in learned.values()}) > 1:
            self._is_settled = False
            return
        device = self._device_of(learned)
        for name in self._buffers_on_host:
            self._replace(name, storage.kept_on_host(self._tensor(name), device))
        strays = {
            name: tensor
            for name, tensor in self._own_tensors()
            if name not in learned and tensor.device != device
            if tensor.is_meta or name != "feature_dims"
        }
        for name, tensor in strays.items():
            moved = torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
            self._replace(name, moved)
        self._initialise([name for name, tensor in strays.items() if tensor.is_meta])
        self._protect_constants()
        if device != self.current_device or "_shared_lookup" not in vars(self):
            self._move_to(device)
        with suppress(ValueError):  # A call names the dtype that `.double()` has given them.
            self._precision = self._precision_of_tables()
        self._is_settled = device.type != "meta"

    def _device_of(self, learned: Mapping[str, Tensor]) -> torch.device:
        """A table in host memory may arrive as a CPU tensor, so it says least."""
        if any(tensor.is_meta for tensor in learned.values()):
            return torch.device("meta")
        in_place = [tensor for name, tensor in learned.items() if name not in self._buffers_on_host]
        tensors = *in_place, self._tensor("D_offsets"), *learned.values()
        return next((each.device for each in tensors if not each.is_meta), torch.device("meta"))

    def _move_to(self, device: torch.device) -> None:
        self.current_device = device
        self._renew_lookup()

    def _renew_lookup(self) -> None:
        lookup, old = self._new_lookup(), vars(self).get("_shared_lookup")
        if old is not None:
            lookup.history = old.history
        self._shared_lookup, self._handle = lookup, compiled.handle_of(lookup)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Only what leaves `meta` here is initialised. What a loader has assigned stays."""
        if not self._is_settled:
            self._adopt()
        on_host = [self._tensor(name) for name in self._buffers_on_host]

        def move(tensor: Tensor) -> Tensor:
            if not any(tensor is each for each in on_host):
                return fn(tensor)
            probe = fn(torch.empty(1, dtype=tensor.dtype, device=tensor.device))
            return storage.kept_on_host(tensor, probe.device)

        on_meta = [name for name in self._learned_names() if self._tensor(name).is_meta]
        on_meta += [name for name, tensor in self._own_tensors() if tensor.is_meta]
        super()._apply(move, recurse)
        # `to_empty` leaves nothing in the descriptions either.
        self._initialise({*on_meta, *self._descriptions})
        self._settle()
        return self

    def __copy__(self) -> Any:
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        unsaved = "_shared_lookup", "_handle", "_is_settled", "_portable"
        state = {name: each for name, each in super().__getstate__().items() if name not in unsaved}
        on_host = {
            name: storage.seen_from_cpu(self._tensor(name)) for name in self._buffers_on_host
        }
        return {**state, "_buffers": {**self._buffers, **on_host}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._settle()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        if not self._is_settled:
            self._adopt()
        super()._save_to_state_dict(destination, prefix, *args)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        """Loads nothing from other tables, even if their buffers have the same sizes."""
        if problem := self._mismatch(state_dict, prefix):
            errors: list[str] = args[-1]
            errors.append(problem)
            return
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._adopt()

    def _mismatch(self, tensors: Mapping[str, Any], prefix: str = "") -> str | None:
        for name, expected in self._descriptions.items():
            given = tensors.get(prefix + name)
            if torch.is_tensor(given) and not given.is_meta and given.tolist() != expected:
                return (
                    f"{prefix}{name} must be {expected} for this module's tables and features, "
                    f"got {given.tolist()}"
                )
        return None


def _check_output(output_dtype: int, layout: Layout) -> None:
    require(
        output_dtype != INT8 or layout.is_pooled,
        "output_dtype must be FP32, FP16 or BF16 with PoolingMode.NONE, got INT8",
    )
