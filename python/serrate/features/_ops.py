import math
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from serrate._core.arguments import EXACT_INTEGERS, is_inexact_id, refusing_bare_strings
from serrate._core.registry import Kernel, intercept_calls, many_outputs_op, native_op

# Results follow the first tensor, so that if it is on `meta`, none is unwritten real memory.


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
    pairs = zip(inputs, muls, strict=False)  # The op words that error.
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
            with suppress(OverflowError, TypeError):  # The op words those errors.
                _check_masks(masks)
    return call(*args)


def _check_masks(masks: list[list[float]]) -> None:
    if math.hypot(*chain(*masks)) < EXACT_INTEGERS:  # The fastest way to see that none is large.
        return
    for index, column in enumerate(masks):
        for mask in filter(is_inexact_id, column):
            raise RuntimeError(
                f"fused_number_mask: masks[{index}] must hold integers that a double holds, got "
                f"{mask}. Mask such ids with torch.isin"
            )


_fake_remainders = partial(_fake_shaped, torch.int64)
_fake_number_mask = partial(_fake_shaped, torch.float32)

for _name, _fake, _needs_a_column in (
    ("fused_bucketized", _fake_flat, False),
    ("fused_uint64_mod", _fake_remainders, False),
    ("fused_hash", partial(_fake_per_string, torch.int64), False),
    ("fused_int64_to_string_int8", _fake_to_string, True),
    ("fused_number_mask", _fake_number_mask, True),
    ("fused_string_mask", partial(_fake_per_string, torch.float32), True),
):
    many_outputs_op(_name, native_op(f"_{_name}", _fake), needs_a_column=_needs_a_column)

many_outputs_op("fused_multi_hash", native_op("_fused_multi_hash__list", _fake_hashes))
native_op("_fused_multi_hash", _fake_stacked_hashes)
# It has one output, but only a private op's fake kernel may see table ids left on the host.
many_outputs_op("ids_encode", native_op("_ids_encode", _fake_encode))

# For the wrappers.
native_op("_ids_encode__list", _fake_encode)
native_op("_fused_uint64_mod__list", _fake_remainders)
_name = "_fused_number_mask__any_rank"
many_outputs_op(_name, native_op(f"{_name}_traced", _fake_number_mask))

intercept_calls("fused_string_mask", refusing_bare_strings("fused_string_mask", masks=2))
for _name in ("fused_number_mask", "_fused_number_mask__any_rank"):
    intercept_calls(_name, _refusing_inexact_masks)

# For the modules.
for _name in ("_packed_bucketize", "_packed_uint64_mod", "_packed_ids_encode"):
    native_op(_name, partial(_fake_packed, torch.int64))
native_op("_packed_multi_hash", _fake_packed_hashes)
native_op("_packed_number_mask", partial(_fake_packed, torch.float32))
native_op("_packed_string_mask", _fake_packed_string_mask)
