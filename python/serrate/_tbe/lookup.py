"""A module's forward pass, and how autograd gets from its result to the backward ops."""

import warnings
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, is_grad_enabled
from torch.autograd.function import once_differentiable

from serrate._autograd import fast_apply
from serrate._ops.embedding.training import lay_out_segments, look_up_rows, sample_weight_gradients
from serrate._tbe.alarm import Alarm
from serrate._tbe.cache import Cache, Claim, uncompiled
from serrate._tbe.enums import BoundsCheckMode, PoolingMode, SparseType
from serrate._tbe.layout import Layout, Part, require

_INT8 = SparseType.INT8.as_int()

#: The arguments with which every op of the backward pass begins.
Request = tuple[Any, ...]


class Tables(Protocol):
    """What a lookup asks of its module."""

    _cache: Cache | None
    _lookup: "Lookup"
    output_dtype: int

    def _tensor(self, name: str) -> Tensor: ...

    def _begin_step(self, will_train: bool) -> Tensor | None: ...

    def _train(
        self,
        request: Request,
        sample_weights: Tensor | None,
        buffers: list[Tensor],
        cache: list[Tensor],
        num_distinct: int | None,
    ) -> Tensor | None:
        """Updates the tables, or returns their gradient."""


class Lookup:
    """The layout as the kernels read it. It is made anew for each device, and is never saved."""

    def __init__(
        self, layout: Layout, parts: Sequence[Part], mode: BoundsCheckMode, device: torch.device
    ) -> None:
        self.device = device
        self.features = torch.tensor(layout.features(parts[0]), device=device)
        self.tables = torch.tensor(layout.tables(parts), device=device)
        self.shape = layout.shape()
        # The host cannot see where a caller has placed the results.
        self.shape_if_placed = layout.shape(is_in_fours=False)
        self.feature_dims = layout.feature_dims
        self.is_pooled = layout.pooling_mode != PoolingMode.NONE
        self.is_fatal = mode.name.endswith("FATAL")
        self.warns = mode.name.endswith("WARNING")
        self.faults = Alarm(device)

    def segments(
        self,
        offsets: Tensor,
        batch_sizes: Sequence[Sequence[int]],
        output: Tensor | None,
        output_starts: Tensor | None,
    ) -> tuple[list[Tensor], int]:
        """For a batch whose size varies. Also returns the size of the output."""
        require(self.is_pooled, "Variable batch size TBE support is enabled for pooled TBE only")
        num_features = len(self.feature_dims)
        if len(batch_sizes) != num_features or any(
            len(sizes) != len(batch_sizes[0]) for sizes in batch_sizes
        ):
            raise ValueError(
                f"batch_size_per_feature_per_rank must have a list for each of the {num_features} "
                f"features, all of one length, got lengths {[len(sizes) for sizes in batch_sizes]}"
            )
        flat = [size for sizes in batch_sizes for size in sizes]
        first_bags, starts = lay_out_segments(offsets, flat, self.feature_dims)
        if output is None or output_starts is None:
            features = zip(batch_sizes, self.feature_dims, strict=True)
            return [first_bags, starts], sum([sum(sizes) * dim for sizes, dim in features])
        expected = len(batch_sizes[0]), num_features
        if output_starts.shape != expected:
            raise ValueError(
                f"vbe_output_offsets must have the shape {list(expected)}, for the ranks and the "
                f"features, got {list(output_starts.shape)}"
            )
        return [first_bags, output_starts.flatten()], output.numel()


def look_up(
    module: Tables,
    source: Tensor,
    buffers: list[Tensor],
    ids: Tensor,
    offsets: Tensor,
    sample_weights: Tensor | None,
    feature_requires_grad: Tensor | None,
    batch_sizes: Sequence[Sequence[int]] | None,
    num_distinct: int | None = None,
    output: Tensor | None = None,
    output_starts: Tensor | None = None,
) -> Tensor:
    """The tables train if `source`, one of the module's parameters, requires a gradient.

    `buffers` has the device's and the host's for the weights, and then for each optimizer state.
    The backward pass uses these, because `functional_call` may have put back the module's own.
    """
    lookup, is_compiling = module._lookup, torch.compiler.is_compiling()
    if not is_compiling and lookup.faults.has_rung():
        warnings.warn(
            "an earlier batch had ids or offsets out of range. Such ids read and train row 0, and "
            "such offsets are clamped. bounds_check_warning counts them, and "
            "BoundsCheckMode.FATAL names them",
            stacklevel=2,
        )
    if output is not None or output_starts is not None:
        require(
            output is not None and output_starts is not None and batch_sizes is not None,
            "vbe_output, vbe_output_offsets and batch_size_per_feature_per_rank must come together",
        )
    segments, size = (
        ([], 0)
        if batch_sizes is None
        else lookup.segments(offsets, batch_sizes, output, output_starts)
    )
    sample_weights = sample_weights if lookup.is_pooled else None
    batch = buffers, ids, offsets, segments, size

    needs_backward = (
        is_grad_enabled()
        and module.output_dtype != _INT8
        and (
            source.requires_grad
            or (sample_weights is not None and sample_weights.requires_grad)
            or (output is not None and output.requires_grad)
        )
    )
    if not needs_backward:
        result, _ = _forward(module, *batch, sample_weights, output)
        module._begin_step(False)
        return result
    call = module, batch, feature_requires_grad, num_distinct
    if not is_compiling and not _are_functorch_transforms_active():
        return _record(call, source, sample_weights, output)
    if is_compiling and _has_compiled_autograd():
        # It would drop the update from a compiled backward pass, but keeps that of an eager one.
        return torch.compiler.disable(_record)(call, source, sample_weights, output)
    return _Trained.apply(call, source, sample_weights, output)


def _has_compiled_autograd() -> bool:
    dynamo = torch._dynamo
    return dynamo.config.compiled_autograd or dynamo.compiled_autograd.compiled_autograd_enabled


def _forward(
    module: Tables,
    buffers: list[Tensor],
    ids: Tensor,
    offsets: Tensor,
    segments: list[Tensor],
    size: int,
    sample_weights: Tensor | None,
    output: Tensor | None,
) -> tuple[Tensor, Claim | None]:
    lookup = module._lookup
    reporting = module._tensor("bounds_check_warning"), lookup.faults.word if lookup.warns else None
    arguments = (
        *buffers[:2],
        *(lookup.features, lookup.shape, ids, offsets, segments, sample_weights),
        *(module.output_dtype, size, output, lookup.is_fatal, *reporting),
    )
    if module._cache is None:
        result, claim = look_up_rows(*arguments, []), None
    else:
        with module._cache.for_forward((ids, offsets, segments, size)) as (cache, claim):
            result = look_up_rows(*arguments, cache)
    return result if output is None else output, claim


class _Trained(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Any, source: Tensor, sample_weights: Tensor | None, output: Tensor | None
    ) -> Tensor:
        module, batch, ctx.feature_requires_grad, ctx.num_distinct = call
        buffers, ids, offsets, segments, size = batch
        result, ctx.claim = _forward(
            module, buffers, ids, offsets, segments, size, sample_weights, output
        )
        # Not among the saved tensors, which hooks may copy, and checkpointing makes again later.
        ctx.module, ctx.buffers, ctx.step = module, buffers, module._begin_step(True)
        ctx.is_placed = output is not None
        if ctx.is_placed:
            ctx.mark_dirty(output)
        # Saved only so that autograd notices if an optimizer changes the rows in the meantime.
        rows = source if ctx.needs_input_grad[2] else None
        ctx.save_for_backward(ids, offsets, sample_weights, rows, *segments)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # The guard is slow, and matters only with `create_graph`.
        return (_guarded_gradients if is_grad_enabled() else _gradients)(ctx, gradient)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    module: Tables = ctx.module
    lookup, (ids, offsets, sample_weights, _, *segments) = module._lookup, ctx.saved_tensors
    shape = lookup.shape_if_placed if ctx.is_placed else lookup.shape
    request = gradient, ctx.step, lookup.tables, lookup.features, shape, ids, offsets, segments
    if module._cache is None:
        gradients = _backward(ctx, request, sample_weights, [])
    else:
        gradients = uncompiled(_backward_through)(module._cache, ctx, request, sample_weights)
    # Other modules have written the rest of a shared output, and each reads only its own part.
    return None, *gradients, gradient if ctx.is_placed else None


def _backward(
    ctx: Any, request: Request, sample_weights: Tensor | None, cache: list[Tensor]
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the tables and of the per-sample weights."""
    of_tables = of_sample_weights = None
    if ctx.needs_input_grad[2]:
        of_sample_weights = sample_weight_gradients(
            *request, ctx.buffers[:2], cache, ctx.feature_requires_grad
        )
    if ctx.needs_input_grad[1]:
        of_tables = ctx.module._train(request, sample_weights, ctx.buffers, cache, ctx.num_distinct)
    return of_tables, of_sample_weights


def _backward_through(
    cache: Cache, ctx: Any, request: Request, sample_weights: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    with cache.for_backward(ctx.claim) as tensors:
        return _backward(ctx, request, sample_weights, tensors)


_guarded_gradients = once_differentiable(_gradients)
_record = fast_apply(_Trained)
