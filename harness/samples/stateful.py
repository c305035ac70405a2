"""Valid calls of the ops that compute no tensor: they write in place, allocate, move or answer."""

import torch

from harness.samples import served

_NUM_SETS, _DIMS = 2, (8, 4, 20)


def _bounds_check(size, device):
    """One id in ten is repaired."""
    ids, offsets = torch.randint(10, (6 * size,)), torch.arange(2 * size + 1) * 3
    tensors = torch.tensor([9, 9]), ids, offsets, torch.zeros(1, dtype=torch.int64)
    rows, ids, offsets, warning = (tensor.to(device) for tensor in tensors)
    return rows, ids, offsets, 1, warning, torch.randn(6 * size, device=device)


def _cache(size, device):
    """A cache of two tables, with an uncached one between them. Half of the ways hold a row."""
    rows = 32 + size
    tags = torch.full((_NUM_SETS, 32), -1)
    for way, row in enumerate(range(0, 64, 2)):
        tags[torch.ops.serrate.lxu_cache_slot(row, _NUM_SETS), way] = row
    tensors = (
        torch.randn(rows * (_DIMS[0] + _DIMS[2])),
        torch.tensor([0, -1, rows, 2 * rows]),
        torch.tensor([0, 2], dtype=torch.int32).repeat_interleave(rows),
        torch.tensor([0, 0, rows * _DIMS[0]]),
        torch.tensor([0, *_DIMS]).cumsum(0).int(),
        tags,
        torch.randn(tags.numel(), max(_DIMS)),
    )
    return [tensor.to(device) for tensor in tensors]


def _populate(size, device):
    weights, first_rows, features, starts, dim_offsets, tags, cached = _cache(size, device)
    rows = torch.randint(len(features) + 1, (9 * size,), device=device)
    return weights, first_rows, len(features), features, starts, dim_offsets, rows, tags, cached


def _counters(*sizes, device, dtype=torch.int32):
    return torch.randint(2, sizes, dtype=dtype, device=device)


def _lru_populate(size, device):
    stamps = _counters(_NUM_SETS, 32, device=device, dtype=torch.int64)
    stats, locks = _counters(6, device=device), _counters(_NUM_SETS, 32, device=device)
    return *_populate(size, device), 5, stamps, False, True, stats, True, locks


def _lfu_populate(size, device):
    cache = _populate(size, device)
    return *cache, _counters(cache[2] + 1, device=device, dtype=torch.int64), False


def _flush(size, device):
    *tables, tags, cached = _cache(size, device)
    return *tables, sum(_DIMS), tags, cached, False


def _unlock(size, device):
    locations = torch.randint(-1, 32 * _NUM_SETS, (size,), dtype=torch.int32, device=device)
    return _counters(_NUM_SETS, 32, device=device) + 1, locations


def _hash_without_collisions(size, device):
    identities = torch.full((8 * size, 1), -1, device=device)
    return torch.randint(3 * size, (3 * size,), device=device), identities, 128, True


def _scatter_keys(size, device):
    """A block of the cache has two keys, and then their scales."""
    tokens = torch.randperm(size + 1, device=device)
    first_bytes = tokens // 2 * 24
    slots = first_bytes + tokens % 2 * 8, first_bytes + 16 + tokens % 2 * 4
    keys = torch.randint(256, (size + 1, 8), dtype=torch.uint8, device=device)
    cache = keys.new_zeros(size // 2 + 1, 2, 1, 12)
    return keys, torch.randn(size + 1, 1, device=device), cache, *slots, size


def _like(size, device):
    return (torch.randn(size, 4, device=device),)


def _allocate(size, device):
    return *_like(size, device), [size, 3]


def _parts(size, device):
    return [torch.randn(size, 4, device=device) for _ in range(3)]


#: Their results are uninitialised.
ALLOCATORS = {
    "new_host_mapped_tensor": _allocate,
    "new_managed_tensor": _allocate,
    "new_unified_tensor": lambda *args: (*_allocate(*args), True),
    "new_vanilla_managed_tensor": _allocate,
}
#: The caller has to put their tensors into host memory.
OF_HOST_MEMORY = {
    "is_uvm_tensor": _like,
    "uvm_storage": _like,
    "uvm_to_cpu": _like,
    "uvm_to_cpu_clone": _like,
    "uvm_to_device": lambda *args: (*_like(*args), *_like(*args)),
}
SAMPLES = {
    **ALLOCATORS,
    **OF_HOST_MEMORY,
    "all_to_one_device": lambda *args: (_parts(*args), torch.device("cpu")),
    "merge_pooled_embeddings": lambda size, on: (_parts(size, on), size, torch.device("cpu")),
    "sum_reduce_to_one": lambda *args: (_parts(*args), torch.device("cpu")),
    "pruned_hashmap_insert": served.insertion,
    "bounds_check_indices": _bounds_check,
    "create_zch_buffer": lambda size, device: (size, True),
    "zero_collision_hash": _hash_without_collisions,
    "get_infos_metadata": lambda size, device: (*_like(size, device), size, 3),
    "indexer_k_cache_scatter_op": _scatter_keys,
    "lfu_cache_populate": _lfu_populate,
    "lru_cache_populate": _lru_populate,
    "lxu_cache_flush": _flush,
    "lxu_cache_locking_counter_decrement": _unlock,
    "lxu_cache_slot": lambda size, device: (size, _NUM_SETS),
}
