"""Modules with a row cache, which works alike on the CPU."""

import io

import pytest
import torch

from harness.embedding.training import (
    Batch,
    split,
    step,
)
from harness.support import assert_same_bits
from serrate.embedding import (
    CacheAlgorithm,
    EmbeddingLocation,
    OptimType,
    SparseType,
)

DEVICE, MANAGED, CACHED = list(EmbeddingLocation)[:3]
MIXED, DIMS, ROWS = [CACHED, DEVICE, CACHED, MANAGED], [8, 16, 132, 4], 150
FP32, FP16, BF16, INT8 = SparseType.FP32, SparseType.FP16, SparseType.BF16, SparseType.INT8
every_algorithm = pytest.mark.parametrize("algorithm", CacheAlgorithm, ids=lambda each: each.name)


def cached(device, optimizer=OptimType.ADAM, dims=DIMS, locations=MIXED, **options):
    return split(dims, device, optimizer, ROWS, locations, **{"cache_sets": 1} | options)


def pair(device, optimizer=OptimType.ADAM, dims=DIMS, locations=MIXED, **options):
    """A module with a cache, and its twin with every table on the device."""
    twin = cached(device, optimizer, dims, [DEVICE] * len(dims), **options)
    return cached(device, optimizer, dims, locations, **options), twin


def one_table(device, **options):
    return cached(device, dims=[4], locations=[CACHED], **options)


def bag(module, ids):
    ids = torch.tensor(ids, dtype=torch.int64)
    return Batch(ids, torch.tensor([0, len(ids)])).to(module.current_device)


def held(module):
    return set(module.lxu_cache_state.flatten().tolist()) - {-1}


def learned(module):
    return [module.split_embedding_weights(), module.split_optimizer_states()]


def train_alike(modules, num_steps=3, **options):
    for _ in range(num_steps):
        batch = Batch.random(modules[0], **options)
        assert_same_bits(*(step(module, batch) for module in modules))


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)
