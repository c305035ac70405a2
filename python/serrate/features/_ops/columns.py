"""The ops that transform many columns in one launch. None has a gradient."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from serrate._core import public
from serrate._core.arguments import EXACT_INTEGERS, is_inexact_id, refusing_bare_strings
from serrate._core.registry import Kernel, intercept_calls, many_outputs_op, native_op

_RECIS = public.Replaces(
    "recis",
    "[Strides and lengths are checked, and CUDA graphs work](features.md#differences-from-recis)",
)

# Fake results are on the first tensor's device. If that is `meta`, none is unwritten real memory.


def _fake_flat(values: list[Tensor], _: Any) -> list[Tensor]:
    return [values[0].new_empty(column.numel(), dtype=torch.int64) for column in values]


def _fake_shaped(dtype: torch.dtype, values: list[Tensor], _: Any) -> list[Tensor]:
    return [values[0].new_empty(column.shape, dtype=dtype) for column in values]


def _fake_per_string(
    dtype: torch.dtype, texts: list[Tensor], offsets: list[Tensor], _: Any
) -> list[Tensor]:
    return [texts[0].new_empty(column.numel() - 1, dtype=dtype) for column in offsets]


def _fake_encode(ids: list[Tensor], table_ids: Any) -> Tensor:
    total = sum(column.numel() for column in ids)
    return (ids[0] if ids else table_ids).new_empty(total, dtype=torch.int64)


def _fake_stacked_hashes(inputs: list[Tensor], muls: list[Tensor], *_: Any) -> list[Tensor]:
    pairs = zip(inputs, muls, strict=False)  # The kernel reports unequal lengths.
    return [
        inputs[0].new_empty((each.numel(), *ids.shape), dtype=torch.int64) for ids, each in pairs
    ]


def _fake_hashes(*args: Any) -> list[Tensor]:
    stacks = _fake_stacked_hashes(*args)
    return [stack.new_empty(stack.shape[1:]) for stack in stacks for _ in range(len(stack))]


def _fake_to_string(inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    new_size = torch.library.get_ctx().new_dynamic_size
    texts = [column.new_empty(new_size(), dtype=torch.int8) for column in inputs]
    return texts, [column.new_empty(column.numel() + 1) for column in inputs]


def _fake_packed(dtype: torch.dtype, values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape, dtype=dtype)


def _fake_packed_hashes(values: Tensor, _offsets: Any, muls: Tensor, *_: Any) -> Tensor:
    return values.new_empty((muls.shape[1], *values.shape), dtype=torch.int64)


def _fake_packed_string_mask(
    text: Tensor, offsets: Tensor, column_offsets: Tensor | None, *masks: Tensor
) -> Tensor:
    num_strings, num_columns = offsets.numel() - 1, masks[-1].numel() - 1
    sizes = (num_columns, num_strings // num_columns) if column_offsets is None else (num_strings,)
    return text.new_empty(sizes, dtype=torch.float32)


def _refusing_inexact_masks(call: Kernel, args: tuple[Any, ...]) -> Any:
    match args:
        case [Tensor(dtype=torch.int64), *_], masks:
            with suppress(OverflowError, TypeError):  # The op reports masks of a wrong type.
                _check_masks(masks)
    return call(*args)


def _check_masks(masks: list[list[float]]) -> None:
    if math.hypot(*chain(*masks)) < EXACT_INTEGERS:  # This is the fastest test for a large mask.
        return
    for index, column in enumerate(masks):
        for mask in filter(is_inexact_id, column):
            raise RuntimeError(
                f"fused_number_mask: masks[{index}] must hold integers that a double holds, got "
                f"{mask}. Mask such ids with torch.isin"
            )


_fake_remainders = partial(_fake_shaped, torch.int64)
_fake_number_mask = partial(_fake_shaped, torch.float32)


# Decomposed programs of stored format 1 call this.
native_op("_fused_multi_hash", _fake_stacked_hashes)

# The functions of `serrate.features` call these.
native_op("_ids_encode__list", _fake_encode)
_modulo_by_list = native_op("_fused_uint64_mod__list", _fake_remainders)
_name = "_fused_number_mask__any_rank"
many_outputs_op(_name, native_op(f"{_name}_traced", _fake_number_mask))
intercept_calls(_name, _refusing_inexact_masks)

# The packed modules call these.
for _name in ("_packed_bucketize", "_packed_uint64_mod", "_packed_ids_encode"):
    native_op(_name, partial(_fake_packed, torch.int64))
native_op("_packed_multi_hash", _fake_packed_hashes)
native_op("_packed_number_mask", partial(_fake_packed, torch.float32))
native_op("_packed_string_mask", _fake_packed_string_mask)


_bucketize = native_op("_fused_bucketized", _fake_flat)


@public.many_outputs(_bucketize, _RECIS)
def fused_bucketized(values: Sequence[Tensor], boundaries: Sequence[Tensor]) -> list[Tensor]:
    """Runs `torch.bucketize(right=True)` on each column, with boundaries of its own.

    Args:
        values: Columns of any shapes, all float32 or all float64.
        boundaries: A sorted 1-D tensor for each column, in the same dtype. Only the CPU checks
            the order.

    Returns:
        For each column, flattened and as int64, the number of boundaries up to each value. NaN
        lies above them all.

    Example:
        >>> ops.fused_bucketized([tensor([0.5, 2, 9])], [tensor([1.0, 2, 3])])
        [tensor([0, 2, 3])]
    """


@public.composite("(Tensor values, Tensor boundaries) -> Tensor", _RECIS)
def bucketize_op(values: Tensor, boundaries: Tensor) -> Tensor:
    """The same as `fused_bucketized` for one column, whose shape it keeps.

    Example:
        >>> ops.bucketize_op(tensor([[0.5], [2]]), tensor([1.0, 2, 3])).tolist()
        [[0], [2]]
    """
    return _bucketize([values], [boundaries])[0].view(values.shape)


@public.many_outputs(native_op("_fused_uint64_mod", _fake_remainders), _RECIS)
def fused_uint64_mod(values: Sequence[Tensor], mods: Tensor) -> list[Tensor]:
    """Takes each id modulo its column's modulus. Both are widened, and then read as uint64.

    Args:
        values: Columns of any shapes, all int32 or all int64.
        mods: `[columns]`, which may stay on the CPU. A zero raises there, and on a GPU it leaves
            the ids as they are.

    Returns:
        The remainders of each column, as int64 in its shape.

    Example:
        >>> ops.fused_uint64_mod([tensor([13, -1]), tensor([13])], tensor([10, 7]))
        [tensor([3, 5]), tensor([6])]
    """


@public.composite("(Tensor inputs, Scalar num) -> Tensor", _RECIS)
def uint64_mod(inputs: Tensor, num: int) -> Tensor:
    """The same as `fused_uint64_mod` for one column.

    Example:
        >>> ops.uint64_mod(tensor([13, -1]), 10).tolist()
        [3, 5]
    """
    return _modulo_by_list([inputs], [num])[0]


# It has one output, but only a private op's fake kernel may see table ids left on the host.
@public.many_outputs(native_op("_ids_encode", _fake_encode), _RECIS)
def ids_encode(ids: Sequence[Tensor], table_ids: Tensor) -> Tensor:
    """Concatenates columns of ids, and replaces each id's top 12 bits with its column's table id.

    Args:
        ids: Columns of any shapes, all int32 or all int64.
        table_ids: `[columns]`, each from 0 to 4095. They may stay on the CPU, where any other
            value raises. On a GPU only the lowest 12 bits count.

    Returns:
        All ids in one 1-D int64 tensor.

    Example:
        >>> [hex(each) for each in ops.ids_encode([tensor([7]), tensor([9])], tensor([1, 2]))]
        ['0x10000000000007', '0x20000000000009']
    """


@public.many_outputs(native_op("_fused_multi_hash__list", _fake_hashes), _RECIS)
def fused_multi_hash(
    inputs: Sequence[Tensor],
    muls: Sequence[Tensor],
    primes: Sequence[Tensor],
    bucket_nums: Sequence[Tensor],
) -> list[Tensor]:
    """Hashes each column several times, as `(id * mul % prime + prime) % prime % bucket_num`.

    Products and sums wrap, `%` has the sign of its dividend, and `x % 0` is `x`. For primes from 1
    to 2^62, no result is negative. The three lists of parameters may stay on the CPU.

    Args:
        inputs: Columns of any shapes, all int32 or all int64.
        muls: For each column, the multiplier of each of its hashes, `[hashes]`.
        primes: Likewise, the primes.
        bucket_nums: Likewise, the numbers of buckets.

    Returns:
        An int64 tensor in the column's shape for each hash of the first column, then of the next.

    Example:
        >>> muls, primes, bucket_nums = tensor([1, 3]), tensor([29, 47]), tensor([10, 10])
        >>> ops.fused_multi_hash([tensor([13, 30])], [muls], [primes], [bucket_nums])
        [tensor([3, 1]), tensor([9, 3])]
    """


@public.many_outputs(
    native_op("_fused_number_mask", _fake_number_mask),
    _RECIS,
    needs_a_column=True,
    interceptor=_refusing_inexact_masks,
)
def fused_number_mask(inputs: Sequence[Tensor], masks: Sequence[Sequence[float]]) -> list[Tensor]:
    """Marks the values that equal none of their column's masks.

    Args:
        inputs: One or more 1-D columns of one dtype: float32, float64, int32 or int64.
        masks: For each column, numbers that are converted to its dtype. NaN matches nothing. For
            int64 columns, an integer that no double holds raises.

    Returns:
        float32 in each column's shape: 0 where a value equals a mask, and 1 elsewhere.

    Example:
        >>> ops.fused_number_mask([tensor([5, -1, 7])], [[-1, 0]])
        [tensor([1., 0., 1.])]
    """


@public.many_outputs(
    native_op("_fused_string_mask", partial(_fake_per_string, torch.float32)),
    _RECIS,
    needs_a_column=True,
    interceptor=refusing_bare_strings("fused_string_mask", masks=2),
)
def fused_string_mask(
    inputs: Sequence[Tensor], offsets: Sequence[Tensor], masks: Sequence[Sequence[str | bytes]]
) -> list[Tensor]:
    """Marks the strings that equal none of their column's masks.

    Args:
        inputs: For each of one or more columns, the int8 or uint8 bytes of all its strings.
        offsets: For each column, `[n + 1]`, where its strings start in those bytes.
        masks: For each column, a list of strings. A `str` stands for its UTF-8.

    Returns:
        float32 `[n]` for each column: 0 where a string equals a mask, and 1 elsewhere.

    Example:
        >>> text = tensor(list(b"catn/a"), dtype=torch.int8)
        >>> ops.fused_string_mask([text], [tensor([0, 3, 6])], [["n/a", ""]])
        [tensor([1., 0.])]
    """


@public.many_outputs(native_op("_fused_hash", partial(_fake_per_string, torch.int64)), _RECIS)
def fused_hash(bytes: Sequence[Tensor], offsets: Sequence[Tensor], hash_type: str) -> list[Tensor]:
    """Hashes each string of each column to 64 bits.

    Args:
        bytes: For each column, the int8 or uint8 bytes of all its strings.
        offsets: For each column, `[n + 1]`, where its strings start in those bytes.
        hash_type: `"farm"` for FarmHash's `Fingerprint64`, `"ev_farm"` for the same without its
            top bit, `"murmur"` for MurmurHash64A with a seed of 0, `"djb2"` or `"sdbm"`.

    Returns:
        int64 `[n]` for each column.

    Example:
        >>> text = tensor([1, 1, 2], dtype=torch.int8)  # sdbm is h = 65599 * h + byte.
        >>> ops.fused_hash([text], [tensor([0, 1, 3])], "sdbm")[0].tolist()
        [1, 65601]
    """


@public.many_outputs(
    native_op("_fused_int64_to_string_int8", _fake_to_string), _RECIS, needs_a_column=True
)
def fused_int64_to_string_int8(inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Writes each value in decimal. It waits for the GPU once, to learn the number of bytes.

    Args:
        inputs: One or more int64 columns `[n]`.

    Returns:
        Each column's int8 bytes, and each column's int64 offsets `[n + 1]` into them.

    Example:
        >>> (text,), (offsets,) = ops.fused_int64_to_string_int8([tensor([123, -4])])
        >>> bytes(text.tolist()), offsets.tolist()
        (b'123-4', [0, 3, 5])
    """
