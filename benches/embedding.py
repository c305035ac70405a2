from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from benches import peers
from benches.case import OURS, PLAIN, Case, Cases, shrunk
from serrate import _reference

NUM_BATCHES = 4


class Shape(NamedTuple):
    #: Per table.
    rows: Sequence[int]
    lengths: Sequence[int]
    dim: int
    dtype: torch.dtype
    batch_size: int
    #: Of the power law that ids follow. 0 is uniform.
    exponent: float


# The tables and bag lengths of MLPerf's DLRM-DCNv2, with at most 5,000,000 rows each.
# fmt: off
DCN_ROWS = (5_000_000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 5_000_000, 3067956, 405282, 10,
            2209, 11938, 155, 4, 976, 14, 5_000_000, 5_000_000, 5_000_000, 590152, 12973, 108, 36)
DCN_LENGTHS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
# fmt: on

SHAPES = {
    "E1": Shape([10**6] * 32, [20] * 32, 128, torch.float32, 4096, 0),
    "E2": Shape([10**6] * 32, [20] * 32, 128, torch.float16, 4096, 1.15),
    "E3": Shape(DCN_ROWS, DCN_LENGTHS, 128, torch.float32, 8192, 1.05),
    "E4": Shape([10**5] * 200, [2] * 200, 16, torch.float32, 8192, 1.05),
    **{
        f"sweep D={dim} L={length} {str(dtype)[6:]}": Shape(
            [2**25 // max(dim, 32)] * 16, [length] * 16, dim, dtype, batch_size, 1.05
        )
        for dim in (4, 20, 128, 1024)
        for length, batch_size in ((1, 8192), (30, 2048), (500, 256))
        for dtype in (torch.float32, torch.float16)
    },
}


def cases(device: torch.device) -> Cases:
    for name, shape in SHAPES.items():
        yield f"{name} lookup", partial(lookup, shape, device)


def draw_ids(num_rows: int, count: int, exponent: float, device: torch.device) -> Tensor:
    """Ids for every batch. The row of popularity rank k comes up in proportion to k^-exponent."""
    shares = torch.arange(1, num_rows + 1, dtype=torch.float64, device=device).pow(-exponent)
    draws = torch.rand(NUM_BATCHES, count, dtype=torch.float64, device=device) * shares.sum()
    ranks = torch.searchsorted(shares.cumsum(0), draws).clamp(max=num_rows - 1)
    return torch.randperm(num_rows, device=device)[ranks]


def lookup(shape: Shape, device: torch.device) -> Case:
    rows, dim = [shrunk(count, device) for count in shape.rows], shape.dim
    batch_size = shrunk(shape.batch_size, device)
    weights = torch.empty(sum(rows) * dim, dtype=shape.dtype, device=device).uniform_(-1, 1)
    tables = [table.view(-1, dim) for table in weights.split([count * dim for count in rows])]
    weights_offsets = torch.tensor([0, *accumulate(rows)][:-1], device=device) * dim
    dim_offsets = torch.arange(len(rows) + 1, dtype=torch.int32, device=device) * dim
    layout = (weights, weights_offsets, dim_offsets, len(rows) * dim, dim)

    lengths = torch.tensor(shape.lengths, device=device).repeat_interleave(batch_size)
    offsets = _reference.complete_cumsum(lengths)
    ids = [
        draw_ids(num_rows, batch_size * length, shape.exponent, device)
        for num_rows, length in zip(rows, shape.lengths, strict=True)
    ]
    batches = [(batch, offsets) for batch in torch.cat(ids, dim=1)]

    def bare(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda ids, offsets: op(*layout, ids, offsets, 0, 0, False)

    contenders = {OURS: bare(torch.ops.serrate.dense_embedding_codegen_forward_unweighted_cuda)}
    if peers.is_available("fbgemm") and device.type == "cuda":
        contenders["FBGEMM"] = fbgemm_split_module(weights, rows, dim, is_v2=False)
        contenders["FBGEMM v2"] = fbgemm_split_module(weights, rows, dim, is_v2=True)
        op = torch.ops.fbgemm.dense_embedding_codegen_forward_unweighted_cuda
        contenders["FBGEMM bare op"] = bare(op)
    elif peers.is_available("fbgemm"):
        contenders["FBGEMM"] = fbgemm_dense_module(weights, rows, dim)
    if shape.dtype == torch.float32:  # PyTorch cannot pool float16 rows into float32.
        contenders[PLAIN] = partial(_reference.pooled_lookup, tables)

    distinct_rows = sum(len(batch.unique()) for table in ids for batch in table) // NUM_BATCHES
    floor_bytes = distinct_rows * dim * shape.dtype.itemsize + batch_size * len(rows) * dim * 4
    # Contenders add in different orders, and FBGEMM's v2 and CPU kernels round float16 sums.
    tolerance = (1e-6 if shape.dtype == torch.float32 else 1e-3) * max(shape.lengths)
    check = partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance)
    return Case(contenders, batches, floor_bytes + sum(t.nbytes for t in batches[0]), check)


def fbgemm_split_module(
    weights: Tensor, rows: list[int], dim: int, is_v2: bool
) -> Callable[..., Tensor]:
    """The forward pass that training runs, with its bounds check, since ours checks bounds too."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(count, dim, tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA) for count in rows],
        weights_precision=tbe.SparseType.from_dtype(weights.dtype),
        use_experimental_tbe=is_v2,
    )
    module.weights_dev = weights
    return torch.no_grad()(module)


def fbgemm_dense_module(weights: Tensor, rows: list[int], dim: int) -> Callable[..., Tensor]:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    module = tbe.DenseTableBatchedEmbeddingBagsCodegen(
        [(count, dim) for count in rows],
        weights_precision=tbe.SparseType.from_dtype(weights.dtype),
        use_cpu=True,
    )
    module.weights.data = weights
    return torch.no_grad()(module)
