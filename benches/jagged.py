from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benches import peers
from benches.case import OURS, PLAIN, Case, Cases, num_batches, shrunk
from serrate import _reference


class Shape(NamedTuple):
    batch_size: int
    max_lengths: tuple[int, ...]
    dim: int
    dtype: torch.dtype
    is_skewed: bool = False


TINY = Shape(8, (8,), 8, torch.float32)
SHAPES = {
    "J1": Shape(1024, (1024,), 256, torch.bfloat16),
    "J2": Shape(8192, (200,), 64, torch.float32, is_skewed=True),
    "J3": Shape(32, (8192,), 512, torch.bfloat16, is_skewed=True),
    "J4": Shape(262144, (100,), 1, torch.float32, is_skewed=True),
    "J5": Shape(512, (20, 50), 128, torch.float32),
    **{
        f"sweep D={dim} {str(dtype)[6:]}": Shape(2**19 // dim, (128,), dim, dtype)
        for dim in (3, 8, 50, 128, 1000)
        for dtype in (torch.float16, torch.float32)
    },
}


def cases(device: torch.device) -> Cases:
    for suffix, requires_grad in (("", False), (", with gradients", True)):
        yield f"tiny to dense{suffix}", partial(to_dense, TINY, device, requires_grad)
        yield f"tiny to jagged{suffix}", partial(to_jagged, TINY, device, requires_grad)
    for name, shape in SHAPES.items():
        yield f"{name} to dense", partial(to_dense, shape, device)
        yield f"{name} to jagged", partial(to_jagged, shape, device)
    for sizes in ((1024,), (8192,), (262144,), (2**24,), (26, 8192)):
        yield f"complete cumsum {list(sizes)}", partial(complete_cumsum, sizes, device)


def libraries() -> dict[str, Any]:
    fbgemm = {"FBGEMM": torch.ops.fbgemm} if peers.is_available("fbgemm") else {}
    return {OURS: torch.ops.serrate, **fbgemm}


def triton_module(shape: Shape, device: torch.device) -> Any:
    """None where it cannot run, and for several levels, which it walks in Python."""
    if device.type != "cuda" or not peers.is_available("fbgemm") or len(shape.max_lengths) > 1:
        return None
    from fbgemm_gpu.triton.jagged import triton_jagged_tensor_ops

    return triton_jagged_tensor_ops


def draw_offsets(shape: Shape, device: torch.device) -> tuple[list[Tensor], int]:
    """Also returns the number of rows."""
    offsets, count = [], shrunk(shape.batch_size, device)
    for max_length in shape.max_lengths:
        draws = torch.rand(count, device=device) ** (3 if shape.is_skewed else 1)
        offsets.append(_reference.complete_cumsum((draws * (max_length + 1)).long()))
        count = int(offsets[-1][-1])
    return offsets, count


def to_dense(shape: Shape, device: torch.device, requires_grad: bool = False) -> Case:
    offsets, num_rows = draw_offsets(shape, device)
    values = torch.randn(num_rows, shape.dim, dtype=shape.dtype, device=device)
    copies = (
        values.clone().requires_grad_(requires_grad) for _ in range(num_batches(values.nbytes))
    )
    contenders = {name: ops.jagged_to_padded_dense for name, ops in libraries().items()}
    if not requires_grad and (triton := triton_module(shape, device)):
        contenders["FBGEMM Triton"] = triton.jagged_to_dense
    contenders[PLAIN] = _reference.jagged_to_padded_dense
    dense_rows = torch.Size((len(offsets[0]) - 1, *shape.max_lengths)).numel()
    return Case(
        contenders,
        [(copy, offsets, list(shape.max_lengths)) for copy in copies],
        (num_rows + dense_rows) * shape.dim * shape.dtype.itemsize + sum(o.nbytes for o in offsets),
    )


def to_jagged(shape: Shape, device: torch.device, requires_grad: bool = False) -> Case:
    def values_of(op: Callable[..., Any]) -> Callable[..., Tensor]:
        return lambda dense, offsets, num_rows: op(dense, offsets, num_rows)[0]

    offsets, num_rows = draw_offsets(shape, device)
    values_bytes = num_rows * shape.dim * shape.dtype.itemsize
    sizes = (len(offsets[0]) - 1, *shape.max_lengths, shape.dim)
    draw = partial(torch.randn, dtype=shape.dtype, device=device, requires_grad=requires_grad)
    contenders = {name: values_of(ops.dense_to_jagged) for name, ops in libraries().items()}
    if not requires_grad and (triton := triton_module(shape, device)):
        contenders["FBGEMM Triton"] = lambda dense, levels, _: triton.dense_to_jagged(
            dense, levels
        )[0]
    contenders[PLAIN] = _reference.dense_to_jagged
    return Case(
        contenders,
        [(draw(sizes), offsets, num_rows) for _ in range(num_batches(values_bytes))],
        2 * values_bytes + sum(level.nbytes for level in offsets),
    )


def complete_cumsum(sizes: tuple[int, ...], device: torch.device) -> Case:
    lengths = torch.randint(100, sizes, device=device)
    contenders = {name: ops.asynchronous_complete_cumsum for name, ops in libraries().items()}
    return Case(
        {**contenders, PLAIN: _reference.complete_cumsum},
        [(lengths.clone(),) for _ in range(num_batches(lengths.nbytes))],
        2 * lengths.nbytes,
    )
