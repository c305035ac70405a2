"""`python -m serrate`: runs each family on generated data, and checks it against plain PyTorch."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import embedding_bag

import serrate
from serrate import _diagnosis, _native, _reference, nn, optim

_ops = torch.ops.serrate


class _Comparison(NamedTuple):
    name: str
    ours: Callable[[], Any]
    plain: Callable[[], Any]


def _jagged(device: torch.device, batch_size: int) -> Iterator[_Comparison]:
    lengths = torch.randint(0, 101, (batch_size,), device=device)
    yield _Comparison(
        "asynchronous_complete_cumsum",
        lambda: _ops.asynchronous_complete_cumsum(lengths),
        lambda: _reference.complete_cumsum(lengths),
    )
    offsets, num_rows = [_reference.complete_cumsum(lengths)], int(lengths.sum())
    values = torch.randn(num_rows, 64, device=device)
    yield _Comparison(
        "jagged_to_padded_dense",
        lambda: _ops.jagged_to_padded_dense(values, offsets, [100]),
        lambda: _reference.jagged_to_padded_dense(values, offsets, [100]),
    )
    dense = torch.randn(batch_size, 100, 64, device=device)
    yield _Comparison(
        "dense_to_jagged",
        lambda: _ops.dense_to_jagged(dense, offsets, num_rows)[0],
        lambda: _reference.dense_to_jagged(dense, offsets, num_rows),
    )


def _sequences(device: torch.device, batch_size: int) -> Iterator[_Comparison]:
    offsets = _reference.complete_cumsum(torch.randint(1, 101, (batch_size,), device=device))
    values = torch.randn(int(offsets[-1]), 64, device=device)

    def padded_softmax() -> torch.Tensor:
        dense = _reference.jagged_to_padded_dense(values, [offsets], [100], -torch.inf)
        return _reference.dense_to_jagged(dense.softmax(1), [offsets], len(values))

    yield _Comparison(
        "jagged_softmax", lambda: _ops.jagged_softmax(values, offsets, 100)[0], padded_softmax
    )
    picks = torch.randint(len(values), (len(values),), device=device)
    yield _Comparison(
        "segment_reduce_forward",
        lambda: _ops.segment_reduce_forward(values, None, picks, offsets, "mean"),
        lambda: embedding_bag(picks, values, offsets, include_last_offset=True),
    )


def _sparse(device: torch.device, batch_size: int) -> Iterator[_Comparison]:
    lengths = torch.randint(0, 21, (26, batch_size), device=device)
    num_ids = int(lengths.sum())
    ids, permute = torch.randint(10**6, (num_ids,), device=device), torch.randperm(26).to(device)
    yield _Comparison(
        "permute_2D_sparse_data",
        lambda: _ops.permute_2D_sparse_data(permute, lengths, ids, None, num_ids)[1],
        lambda: _reference.jagged_index_select(ids, lengths.sum(1), permute)[0],
    )


def _features(device: torch.device, batch_size: int) -> Iterator[_Comparison]:
    values = list(torch.randn(100, batch_size, device=device))
    boundaries = list(torch.randn(100, 64, device=device).sort().values)
    yield _Comparison(
        "fused_bucketized",
        lambda: _ops.fused_bucketized(values, boundaries),
        lambda: _reference.fused_bucketized(values, boundaries),
    )
    ids = list(torch.randint(-(2**63), 2**63 - 1, (100, batch_size), device=device))
    mods = torch.randint(1, 10**9, (100,))
    yield _Comparison(
        "fused_uint64_mod",
        lambda: _ops.fused_uint64_mod(ids, mods),
        lambda: _reference.fused_uint64_mod(ids, mods.tolist()),
    )


def _embedding(device: torch.device, batch_size: int) -> Iterator[_Comparison]:
    num_tables, num_rows, dim, length = 16, 10_000, 64, 10
    tables = torch.randn(num_tables, num_rows, dim, device=device)
    steps = torch.arange(num_tables + 1, device=device)
    layout = (steps[:-1] * num_rows * dim, (steps * dim).int(), num_tables * dim, dim)
    offsets = torch.arange(num_tables * batch_size + 1, device=device) * length
    ids = torch.randint(num_rows, (num_tables * batch_size * length,), device=device)
    lookup = _ops.dense_embedding_codegen_forward_unweighted_cuda
    yield _Comparison(
        "pooled embedding lookup",
        lambda: lookup(tables.flatten(), *layout, ids, offsets, 0, 0, False),
        lambda: _reference.pooled_lookup(list(tables), ids, offsets),
    )


def _tables(device: torch.device, batch_size: int) -> Iterator[_Comparison]:
    ids = torch.randint(100_000, (batch_size, 10), device=device)
    ours = nn.EmbeddingBag(100_000, 64, device=device)
    plain = torch.nn.EmbeddingBag(100_000, 64, sparse=True, device=device)
    plain.load_state_dict(ours.state_dict())

    def step(table: torch.nn.Module, optimizer: torch.optim.Optimizer) -> torch.Tensor:
        optimizer.zero_grad()
        table(ids).square().sum().backward()
        optimizer.step()
        return table(ids).detach()

    yield _Comparison(
        "a step of nn.EmbeddingBag",
        partial(step, ours, optim.SGD(ours.parameters(), lr=0.1)),
        partial(step, plain, torch.optim.SGD(plain.parameters(), lr=0.1)),
    )
    served = nn.quantize(ours, bits=8)
    coded = _ops.FloatToFusedNBitRowwiseQuantizedSBHalf(ours.weight.detach(), 8)
    decoded = _ops.FusedNBitRowwiseQuantizedSBHalfToFloat(coded, 8)
    yield _Comparison(
        "lookup of INT8 rows", lambda: served(ids), lambda: embedding_bag(ids, decoded)
    )

    keyed = nn.EmbeddingTables({"item": nn.KeyedTable(64)}, device=device)
    hashes = ids * 2**40
    keyed({"item": hashes})  # It gives each hash a row.
    keyed.eval().requires_grad_(False)
    keys, rows = keyed.ids("item").to(device).sort()
    weight = keyed["item"].weight.detach()
    yield _Comparison(
        "lookup by raw ids",
        lambda: keyed({"item": hashes}).pooled,
        lambda: embedding_bag(rows[torch.searchsorted(keys, hashes)], weight, mode="sum"),
    )


def _fp8(device: torch.device, batch_size: int) -> Iterator[_Comparison]:
    pe, nope = torch.randn(batch_size, 64, 128, dtype=torch.bfloat16, device=device).chunk(2, -1)
    yield _Comparison(
        "fused_cat_fp8",
        lambda: _ops.fused_cat_fp8(pe, nope, True),
        lambda: _reference.fused_cat_fp8(pe, nope, True),
    )


def _microseconds(function: Callable[[], Any], device: torch.device) -> float:
    times = []
    for _ in range(9):
        start = time.perf_counter()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def run(device: torch.device) -> int:
    """Prints a table, and returns the exit code."""
    on_gpu = device.type == "cuda"
    build = f"CUDA {_native.CUDA_VERSION}, {_native.CUDA_ARCHITECTURES}"
    hardware = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    print(f"serrate {serrate.__version__} ({build}), torch {torch.__version__}, {hardware}\n")
    gpu_failures = [*_diagnosis.gpu_failures()] if on_gpu else []
    no_gpu = None if torch.cuda.is_available() else _diagnosis.why_there_is_no_gpu()
    for finding in filter(None, (no_gpu, *gpu_failures, _diagnosis.fbgemm_failure())):
        print(finding, end="\n\n")
    if gpu_failures:
        return 1
    print(f"{'':30}{'answers':>8}{'serrate':>12}{'plain PyTorch':>16}")

    torch.manual_seed(0)
    num_wrong = 0
    for family in (_jagged, _sequences, _sparse, _features, _embedding, _tables, _fp8):
        for name, ours, plain in family(device, 8192 if on_gpu else 512):
            try:
                torch.testing.assert_close(ours(), plain())
            except AssertionError as difference:
                num_wrong += 1
                print(f"{name:30}{'DIFFER':>8}\n{difference}")
            else:
                ours_us, plain_us = (_microseconds(f, device) for f in (ours, plain))
                print(f"{name:30}{'agree':>8}{ours_us:>9,.0f} us{plain_us:>13,.0f} us")
    return 1 if num_wrong else 0
