"""A lookup in an exported program or in TorchScript: one op that carries its own gradient.

Such a program outlives its module, so the op is given the whole layout and optimizer as arguments.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.library import Library

from serrate._core.torch_internals import below_autograd, making_real_tensors
from serrate.embedding._modules import eager, optimizers
from serrate.embedding._modules.alarm import Alarm
from serrate.embedding._modules.call import Call
from serrate.embedding._modules.lookup import Batch, Lookup, Tensors
from serrate.embedding._modules.loss_scaling import follow_grad_scalers
from serrate.embedding._modules.ops import fake_result, new_step

_LIBRARY = Library("serrate", "FRAGMENT")


class PortableLookup(NamedTuple):
    """What the op needs of a `Lookup`."""

    features: Tensor
    tables: Tensor
    shape: list[int]
    optimizer: int
    is_fatal: bool
    warns: bool
    settings: Tensor | None
    is_stochastic: bool
    is_trained: Tensor | None


def portable(lookup: Lookup) -> PortableLookup:
    if lookup.cache is not None:
        raise NotImplementedError(
            "a module with a row cache cannot be exported, traced or scripted. Copy its tables to "
            "one whose tables are at DEVICE or MANAGED, through split_embedding_weights()"
        )
    settings = lookup.settings
    return PortableLookup(
        *(lookup.features, lookup.tables, lookup.shape, lookup.optimizer, lookup.is_fatal),
        warns=lookup.faults is not None,
        settings=None if settings is None else settings.on_device,
        is_stochastic=settings is not None and settings.args.stochastic_rounding,
        is_trained=lookup.is_trained,
    )


def look_up(
    lookup: PortableLookup,
    source: Tensor,
    buffers: list[Tensor],
    step_count: Tensor | None,
    fault_count: Tensor,
    ids: Tensor,
    offsets: Tensor,
    segments: tuple[list[Tensor], int],
    sample_weights: Tensor | None,
    feature_requires_grad: Tensor | None,
    num_distinct: int | None,
    output_dtype: int,
) -> Tensor:
    """TorchScript compiles this."""
    # fmt: off
    return torch.ops.serrate._embedding_lookup(
        lookup.features, lookup.tables, lookup.shape, lookup.optimizer, lookup.is_fatal,
        lookup.warns, lookup.settings, lookup.is_stochastic, lookup.is_trained,
        source, buffers, step_count, fault_count,
        ids, offsets, segments[0], segments[1], sample_weights, feature_requires_grad, num_distinct,
        output_dtype,
    )
    # fmt: on


class _Arguments(NamedTuple):
    lookup: PortableLookup
    tensors: Tensors
    batch: Batch
    output_dtype: int

    @classmethod
    def of(cls, args: tuple[Any, ...]) -> "_Arguments":
        remaining = iter(args)
        lookup = PortableLookup._make(next(remaining) for _ in PortableLookup._fields)
        tensors = Tensors._make(next(remaining) for _ in Tensors._fields)
        ids, offsets, segments, *rest, output_dtype = remaining
        # AOTInductor passes None for an empty list.
        batch = Batch._make((ids, offsets, segments or [], *rest, False))
        return cls(lookup, tensors, batch, output_dtype)

    def call(self) -> Call:
        features, tables, shape, optimizer, is_fatal, warns, *_, is_trained = self.lookup
        faults, lost_rows = _alarms(features.device)
        lookup = Lookup(features, tables, shape, optimizer, is_fatal, faults if warns else None)
        lookup.lost_rows = lost_rows if optimizer == optimizers.NONE else None
        lookup.is_trained = is_trained
        return Call(lookup, self.tensors)


@cache
def _alarms(device: torch.device) -> tuple[Alarm, Alarm]:
    """All programs on a device share them."""
    with making_real_tensors():
        return Alarm(device), Alarm(device)


def _forward(*args: Any) -> Tensor:
    arguments = _Arguments.of(args)
    return arguments.call().begin().forward(arguments.batch, arguments.output_dtype, None)


def _fake(*args: Any) -> Tensor:
    lookup, tensors, (ids, offsets, segments, size, *_), output_dtype = _Arguments.of(args)
    layout = tensors.buffers[0], lookup.features, lookup.shape
    return fake_result(*layout, ids, offsets, segments, output_dtype, size)


def _below_autograd(args: tuple[Any, ...]) -> Tensor:
    with below_autograd():
        return torch.ops.serrate._embedding_lookup.default(*args)


def _with_gradient(*args: Any) -> Tensor:
    arguments = _Arguments.of(args)
    sources = arguments.tensors.source, arguments.batch.sample_weights
    if not eager.needs_autograd(arguments.output_dtype, *sources, None):
        return _below_autograd(args)
    return _PortableLookup.apply((arguments, args), *sources, None)


class _PortableLookup(eager.EagerLookup):
    """It calls the op again, so that a decomposed program still has the op and its gradient."""

    @staticmethod
    def forward(ctx: Any, both: Any, *sources: Tensor | None) -> Tensor:
        arguments, args = both
        if not torch.compiler.is_exporting():
            eager.save(ctx, call := arguments.call(), arguments.batch)
            if (settings := arguments.lookup.settings) is not None:
                follow_grad_scalers()
                call.set_step(new_step(settings, None, False), arguments.lookup.is_stochastic)
        return _below_autograd(args)


_NAME = _LIBRARY.define(
    "_embedding_lookup(Tensor features, Tensor tables, int[] shape, int optimizer, bool is_fatal, "
    "bool warns, Tensor? settings, bool is_stochastic, Tensor? is_trained, Tensor source, "
    "Tensor[] buffers, Tensor? iter, Tensor warning, Tensor indices, Tensor offsets, "
    "Tensor[]? segments, SymInt vbe_output_size, Tensor? per_sample_weights, "
    "Tensor? feature_requires_grad, SymInt? total_unique_indices, int output_dtype) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_LIBRARY.impl(_NAME, _forward, "CompositeExplicitAutograd")
_LIBRARY.impl(_NAME, _with_gradient, "Autograd")
torch.library.register_fake(f"serrate::{_NAME}", _fake, lib=_LIBRARY)
