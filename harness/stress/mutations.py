"""Ways to spoil a valid call, chosen by the types in its schema.

Each function yields a description and a call. A size is either small or `VAST`, because one in
between would really be allocated and filled.
"""

import math

import torch

from harness.support import IS_SANITIZED, LAYOUTS

#: More bytes than a process can address. Cut to 32 bits, it is 1. compute-sanitizer reports a
#: failed `cudaMalloc`, which PyTorch does not try from 2^60 bytes on.
VAST = 2 ** (60 if IS_SANITIZED else 50) + 1
INDEX_DTYPES = torch.int32, torch.int64
DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, *INDEX_DTYPES, torch.uint64),
    *(torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    torch.complex64,
)


def _of_each(call, slots, changes):
    for slot in slots:
        for how, value in changes(slot.value):
            yield f"{slot} {how}", call.with_value(slot, value)


def wrong_dtypes(call):
    slots = call.slots_of(torch.TensorType)
    for dtype in DTYPES:
        others = [slot for slot in slots if slot.value.dtype != dtype]
        yield from _of_each(call, others, lambda t, dtype=dtype: [(f"as {dtype}", t.to(dtype))])
        # Many ops take a dtype only if the tensors beside it have it too.
        for model in dict.fromkeys(slot.value.dtype for slot in others):
            if len(alike := [slot for slot in others if slot.value.dtype == model]) > 1:
                changes = [(slot, slot.value.to(dtype)) for slot in alike]
                yield f"every {model} as {dtype}", call.with_values(changes)


def _resized(tensor, dim, size):
    """Truncates the tensor, or repeats its last slice."""
    return tensor.index_select(dim, torch.arange(size).clamp(max=tensor.shape[dim] - 1))


def wrong_shapes(call):
    def changes(tensor):
        yield "with a dim in front", tensor[None]
        yield "with a dim behind", tensor[..., None]
        if tensor.numel() == 0:
            return
        yield "as a scalar", tensor.flatten()[0].clone()
        if tensor.dim() > 1:
            yield "flattened", tensor.flatten()
        for dim, size in enumerate(tensor.shape):
            for new in sorted({0, size - 1, size + 1}):
                yield f"with {new} for {size} in dim {dim}", _resized(tensor, dim, new)

    return _of_each(call, call.untrusted_slots_of(torch.TensorType), changes)


def _with_size(call, old, new, resize):
    """Changes a size wherever it occurs, so that the arguments may still agree."""

    def changed(tensor):
        for dim, size in enumerate(tensor.shape):
            is_offsets = size == old + 1 and tensor.dtype in INDEX_DTYPES
            if size == old or is_offsets:
                tensor = resize(tensor, dim, new + is_offsets)
        return tensor

    tensors, integers = map(call.untrusted_slots_of, (torch.TensorType, torch.IntType))
    return call.with_values(
        [
            *((slot, changed(slot.value)) for slot in tensors if slot.value.numel() > 0),
            *((slot, new) for slot in integers if slot.value == old),
        ]
    )


def _sizes_in(call):
    shapes = [slot.value.shape for slot in call.untrusted_slots_of(torch.TensorType)]
    return sorted({size for shape in shapes for size in shape} - {0})


def empty_tensors(call):
    for size in _sizes_in(call):
        yield f"0 for every {size}", _with_size(call, size, 0, _resized)
    slots = [slot for slot in call.untrusted_slots_of(torch.TensorType) if slot.value.dim() > 0]
    yield "all empty", call.with_values((slot, slot.value[:0].clone()) for slot in slots)


def _expanded(tensor, dim, size):
    sizes = list(tensor.shape)
    # PyTorch refuses a view of more than 2^63 elements.
    sizes[dim] = size if tensor.numel() < VAST else sizes[dim]
    return tensor.narrow(dim, 0, 1).expand(sizes)


def vast_tensors(call):
    """They take no memory, so only the op's own allocations and loops stand in their way."""

    def changes(tensor):
        for dim in range(tensor.dim() if tensor.numel() > 0 else 0):
            yield f"vast in dim {dim}", (vast := _expanded(tensor, dim, VAST))
            for other in set(range(tensor.dim())) - {dim}:
                yield f"vast in dim {dim} and empty in {other}", vast.narrow(other, 0, 0)

    yield from _of_each(call, call.untrusted_slots_of(torch.TensorType), changes)
    for size in _sizes_in(call):
        yield f"vast for every {size}", (vast := _with_size(call, size, VAST, _expanded))
        for other in set(_sizes_in(call)) - {size}:
            emptied = _with_size(vast, other, 0, lambda t, dim, new: t.narrow(dim, 0, new))
            yield f"vast for every {size} and 0 for every {other}", emptied


def wrong_lists(call):
    def changes(items):
        if items:
            yield from (("empty", []), ("shorter", items[:-1]), ("longer", items + items[-1:]))

    yield from _of_each(call, call.untrusted_slots_of(torch.ListType), changes)
    lists = [slot for slot in call.untrusted_slots_of(torch.ListType) if len(slot.path) == 1]
    for factor in (0, 2) if len(lists) > 1 else ():
        yield f"all lists times {factor}", call.with_values((s, s.value * factor) for s in lists)


def missing_arguments(call):
    """PyTorch lets None pass for any tensor."""
    slots = call.untrusted_slots_of(torch.Type)
    slots = [slot for slot in slots if slot.is_optional or isinstance(slot.value, torch.Tensor)]
    return _of_each(call, slots, lambda _: [("as None", None)])


def hostile_scalars(call):
    def changes(value):
        others = {
            bool: lambda: [not value],
            int: lambda: sorted(
                {-(2**63), -1, 0, 2, value - 1, value + 1, VAST, 2**63 - 1} - {value}
            ),
            float: lambda: [math.nan, -math.inf, 1e300],
            str: lambda: ["", value + "\0", value * 999],
        }
        return [(f"= {other!r:.30}", other) for other in others[type(value)]()]

    kinds = torch.BoolType, torch.IntType, torch.FloatType, torch.StringType
    return _of_each(call, call.untrusted_slots_of(*kinds), changes)


def _sprinkled(tensor, values):
    values = torch.tensor(values, dtype=tensor.dtype)
    drawn = values[torch.randint(len(values), tensor.shape)]
    return drawn.where(torch.rand(tensor.shape) < max(0.25, 1.5 / tensor.numel()), tensor)


def _hostile_indices(tensor, may_be_a_size):
    def extremes(dtype):
        limits = torch.iinfo(dtype)
        values = limits.min, -(2**31), -2, -1, 2**31 - 1, 2**31, 2**32, VAST, limits.max
        values = [value for value in values if limits.min <= value <= limits.max]
        if may_be_a_size and IS_SANITIZED:  # A difference or a sum of two could be any size.
            return [-2, -1]
        return [value for value in values if not (may_be_a_size and 0 < value < VAST)]

    lowest, *_, highest = extremes(tensor.dtype)
    yield "all lowest", torch.full_like(tensor, lowest)
    yield "all highest", torch.full_like(tensor, highest)
    yield "reversed", tensor.flip(0)
    yield "just out of range", torch.randint_like(tensor, -2, min(2 * int(tensor.max()), 999) + 3)
    yield "with extremes", _sprinkled(tensor, extremes(tensor.dtype))
    other = torch.int32 if tensor.dtype == torch.int64 else torch.int64
    yield f"with extremes of {other}", _sprinkled(tensor.to(other), extremes(other))


def hostile_contents(call):
    may_be_a_size = any(
        str(argument.type) == "Optional[int]" and call.arguments[argument.name] is None
        for argument in call.op._schema.arguments
    )

    def changes(tensor):
        if tensor.numel() == 0 or tensor.dtype == torch.bool:
            return
        if tensor.dtype in INDEX_DTYPES:
            yield from _hostile_indices(tensor, may_be_a_size)
        elif tensor.is_floating_point():
            yield "not finite", _sprinkled(tensor, [math.nan, math.inf, -math.inf])
        else:
            yield "random", torch.randint(256, tensor.shape).to(tensor.dtype)

    # Where the number of offsets is trusted, what they hold is still the user's.
    slots = call.slots_of(torch.TensorType)
    return _of_each(call, [s for s in slots if str(s) == "offsets" or not call.trusts(s)], changes)


def out_of_range(call):
    slots = call.untrusted_slots_of(torch.TensorType)
    slots = [slot for slot in slots if slot.value.dtype in INDEX_DTYPES]
    return _of_each(call, slots, lambda tensor: [("all -2", torch.full_like(tensor, -2))])


def _layouts_for(rank):
    """The layouts of this tensor, without those that are the same as another."""
    for_vectors = "unaligned", "every other element"
    names = for_vectors if rank == 1 else [name for name in LAYOUTS if name != "contiguous"]
    return {name: LAYOUTS[name] for name in names}


def odd_layouts(call):
    """Changes where the values lie, but not the values."""

    def changes(tensor):
        if tensor.numel() > 0:
            yield from ((how, lay(tensor)) for how, lay in _layouts_for(tensor.dim()).items())

    slots = call.slots_of(torch.TensorType)
    yield from _of_each(call, slots, changes)
    for how, lay in _layouts_for(1).items() if len(slots) > 1 else ():
        yield f"all {how}", call.with_values((slot, lay(slot.value)) for slot in slots)


def expanded_tensors(call):
    def changes(tensor):
        for dim in sorted({0, tensor.dim() - 1}) if tensor.numel() > 1 else ():
            yield f"expanded in dim {dim}", _expanded(tensor, dim, tensor.shape[dim])

    return _of_each(call, call.untrusted_slots_of(torch.TensorType), changes)
