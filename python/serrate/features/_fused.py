"""RecIS's wrappers of its fused transforms, which take a tensor for each column."""

from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from serrate._core.registry import call_directly

_torch_ops = torch.ops.serrate


def fused_bucketize_gpu(values: list[Tensor], boundaries: list[Tensor]) -> list[Tensor]:
    """Flattens each float32 column, and runs `torch.bucketize(right=True)` with its boundaries."""

    def check(count: int | None) -> None:
        require(len(values) == len(boundaries), "values and boundaries must have the same length")
        _assert_cuda(values[:count], "fused_bucketized")
        _assert_dtype([*values[:count], *boundaries[:count]], torch.float32)
        _assert_cuda(boundaries[:count], "fused_bucketized")

    return _call_checked(check, _torch_ops.fused_bucketized.default, values, boundaries)


def fused_uint64_mod_gpu(values: list[Tensor], mods: list[int] | Tensor) -> list[Tensor]:
    """Returns `values[i] % mods[i]` for each int64 column, with both sides read as uint64."""

    def check(count: int | None) -> None:
        _assert_cuda(values[:count], "fused_uint64_mod")
        _assert_dtype(values[:count], torch.int64)

    op, operands = _op_for(
        mods, values, _torch_ops.fused_uint64_mod, _torch_ops._fused_uint64_mod__list
    )
    return _call_checked(check, op, values, operands)


def fused_ids_encode_gpu(ids_list: list[Tensor], table_ids: Tensor | list[int]) -> Tensor:
    """Concatenates the columns, and replaces each id's top 12 bits with its column's table id."""

    def check(count: int | None) -> None:
        require(isinstance(ids_list, list), "ids_list must be a list")
        for ids in ids_list[:count]:
            require(isinstance(ids, Tensor), "ids must be a tensor")
            if ids.device != (first := ids_list[0].device):
                raise AssertionError(f"ids must be on the same device, {ids.device} != {first}")

    op, operands = _op_for(table_ids, ids_list, _torch_ops.ids_encode, _torch_ops._ids_encode__list)
    return _call_checked(check, op, ids_list, operands)


def fused_multi_hash(
    inputs: list[Tensor], muls: list[Tensor], primes: list[Tensor], bucket_nums: list[Tensor]
) -> list[Tensor]:
    """Returns `inputs[i] * muls[i][j] % primes[i][j] % bucket_nums[i][j]`, by `i`, then by `j`."""
    lists = inputs, muls, primes, bucket_nums

    def check(count: int | None) -> None:
        if not len(inputs) == len(muls) == len(primes) == len(bucket_nums) > 0:
            raise AssertionError
        _assert_device(inputs[:count], inputs[0].device.type)
        for tensors in lists:
            _assert_dtype(tensors[:count], torch.int64)

    return _call_checked(check, _torch_ops.fused_multi_hash.default, *lists)


def fused_int64_to_string_int8(inputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Writes each column's values in decimal, and returns their int8 bytes and `n + 1` offsets.

    It waits for the GPU once, to learn the number of bytes.
    """

    def check(count: int | None) -> None:
        _assert_columns(inputs)
        for index, column in enumerate(inputs[:count]):
            if column.dtype != torch.int64:
                raise AssertionError(
                    f"All inputs must be int64, but inputs[{index}] has dtype {column.dtype}"
                )
            _assert_vector(index, column)
            if column.device != inputs[0].device:
                raise AssertionError(
                    f"All inputs must be on the same device, but inputs[{index}] is on "
                    f"{column.device} while inputs[0] is on {inputs[0].device}"
                )

    return _call_checked(check, _torch_ops.fused_int64_to_string_int8.default, inputs)


def fused_string_mask(
    inputs: list[Tensor], input_offsets: list[Tensor], masks: list[list[str]]
) -> list[Tensor]:
    """Returns 0.0 where a string equals one of its column's masks, and 1.0 elsewhere."""

    def check(count: int | None) -> None:
        _assert_columns(inputs)
        require(
            len(inputs) == len(input_offsets) == len(masks),
            "inputs, input_offsets, and masks must have the same length",
        )
        _assert_cuda(inputs[:count], "fused_string_mask")
        _assert_dtype([each for each in inputs[:count] if each.dtype != torch.uint8], torch.int8)
        for index, column in enumerate(inputs[:count]):
            _assert_vector(index, column)

    return _call_checked(check, _torch_ops.fused_string_mask.default, inputs, input_offsets, masks)


def fused_number_mask(inputs: list[Tensor], masks: list[list[float]]) -> list[Tensor]:
    """Returns 0.0 where a value equals one of its column's masks in its dtype, and else 1.0."""

    def check(count: int | None) -> None:
        _assert_columns(inputs)
        require(len(inputs) == len(masks), "inputs and masks must have the same length")
        _assert_cuda(inputs[:count], "fused_number_mask")
        dtype = inputs[0].dtype
        if dtype not in (torch.float32, torch.float64, torch.int32, torch.int64):
            raise AssertionError(
                f"inputs[0] has unsupported dtype {dtype}, "
                "supported: float32, float64, int32, int64"
            )
        _assert_dtype(inputs[:count], dtype)

    return _call_checked(check, _torch_ops._fused_number_mask__any_rank.default, inputs, masks)


def farmhash(inputs: list[Tensor], splits: list[Tensor]) -> list[Tensor]:
    """Hashes each string to an int64, with FarmHash's `Fingerprint64`.

    For each column, `inputs` has the int8 or uint8 bytes of its `n` strings, and `splits` their
    `n + 1` offsets.
    """
    return _torch_ops.fused_hash.default(inputs, splits, "farm")


def ev_farmhash(inputs: list[Tensor], splits: list[Tensor]) -> list[Tensor]:
    """The same as `farmhash`, with the sign bit cleared."""
    return _torch_ops.fused_hash.default(inputs, splits, "ev_farm")


def murmurhash(inputs: list[Tensor], splits: list[Tensor]) -> list[Tensor]:
    """The same as `farmhash`, but with MurmurHash64A and a seed of 0."""
    return _torch_ops.fused_hash.default(inputs, splits, "murmur")


def djb2hash(inputs: list[Tensor], splits: list[Tensor]) -> list[Tensor]:
    """The same as `farmhash`, but with `h = 33 * h + byte` from 5381, over signed bytes."""
    return _torch_ops.fused_hash.default(inputs, splits, "djb2")


def sdbmhash(inputs: list[Tensor], splits: list[Tensor]) -> list[Tensor]:
    """The same as `farmhash`, but with `h = 65599 * h + byte` from 0, over signed bytes."""
    return _torch_ops.fused_hash.default(inputs, splits, "sdbm")


def _op_for(
    operands: list[int] | Tensor, columns: list[Tensor], by_tensor: Any, by_list: Any
) -> tuple[Any, list[int] | Tensor]:
    """Chooses an op and the form of its operands.

    A list stays on the host and travels with the launch, because an upload would wait.
    """
    if isinstance(operands, Tensor):
        return by_tensor.default, operands
    if isinstance(operands, list) and isinstance(columns, list) and operands and columns:
        if torch.compiler.is_compiling():
            # A tensor would put CPU work into the graph.
            if all(isinstance(operand, int) for operand in operands):
                return by_list.default, operands
        elif type(columns[0]) is Tensor:
            # This is several times as fast as `torch.tensor`, but takes only integers and cannot
            # be traced.
            with suppress(TypeError, OverflowError):
                return by_tensor.default, torch.frombuffer(array("q", operands), dtype=torch.int64)
    return by_tensor.default, torch.tensor(operands, dtype=torch.int64, device="cpu")


def _call_checked(check: Callable[[int | None], None], op: Any, *args: Any) -> Any:
    """Calls `op`. `check(count)` makes RecIS's assertions on `count` columns, or with None on all.

    The op holds every column to the dtype and device of the first. A Python loop over hundreds
    would take longer than the op itself, so it runs only to explain an error.
    """
    try:
        check(1)
        if torch.compiler.is_compiling() or has_torch_function(args[0]):
            return op(*args)
        return call_directly(op, args)
    except (AssertionError, RuntimeError):
        check(None)
        raise


def require(condition: bool, message: str) -> None:
    """Unlike the `assert` statement, this also runs under `python -O`."""
    if not condition:
        raise AssertionError(message)


def _assert_columns(inputs: object) -> None:
    require(isinstance(inputs, list) and len(inputs) > 0, "inputs must be a non-empty list")


def _assert_vector(index: int, column: Tensor) -> None:
    if column.dim() != 1:
        raise AssertionError(
            f"All inputs must be 1-dimensional, but inputs[{index}] is {column.dim()}D"
        )


def _assert_cuda(tensors: Sequence[Tensor], op: str) -> None:
    _assert_device(tensors, "cuda", f". serrate.ops.{op} runs on the CPU too")


def _assert_device(tensors: Sequence[Tensor], kind: str, advice: str = "") -> None:
    for tensor in tensors:
        # `device` makes an object, which would take longer than the rest of the wrapper.
        if ("cuda" if tensor.is_cuda else tensor.device.type) != kind:
            raise AssertionError(f"tensors must be on {kind}, but got {tensor.device.type}{advice}")


def _assert_dtype(tensors: Sequence[Tensor], dtype: torch.dtype) -> None:
    for tensor in tensors:
        if tensor.dtype != dtype:
            raise AssertionError(f"tensors must be {dtype}, but got {tensor.dtype}")
