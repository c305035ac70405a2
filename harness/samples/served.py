"""Valid calls of the ops that serve quantised tables."""

import torch

from harness.embedding.served import PRECISIONS, arguments_of, served

_ops = torch.ops.serrate


def _floats(size, device):
    return torch.randn(size, 32, device=device)


def _bags(size, device, num_ids=10):
    ids = torch.randint(-1, num_ids, (9 * size,), device=device)
    return ids, torch.arange(3 * size + 1, device=device) * 3


def _lookup(size, device):
    module = served(PRECISIONS[:3], [8, 4, 16], "cpu", rows=10, row_alignment=16)
    own, _, placements, *others = (
        it.to(device) if torch.is_tensor(it) else it for it in arguments_of(module)
    )
    weights = torch.randn(9 * size, device=device)
    placements = placements.new_tensor([0, 1, 0])
    return (
        own,
        own.clone(),
        placements,
        *others,
        *_bags(size, device),
        1,
        weights,
        0,
        None,
        None,
        16,
    )


def _array(size, device):
    maps = torch.randint(-1, 5, (20,), dtype=torch.int32, device=device)
    return *_bags(size, device), maps, torch.tensor([0, 10, 10, 20], device=device)


def _empty_slots(device):
    slots = torch.full((48, 2), -1, dtype=torch.int32, device=device)
    return slots, torch.tensor([0, 24, 24, 48], device=device)


def insertion(size, device):
    ids, offsets = _bags(size, device)
    return ids + 1, ids // 2, offsets, *_empty_slots(device)


def _hashed(size, device):
    *_, slots, bounds = arguments = insertion(size, "cpu")
    _ops.pruned_hashmap_insert(*arguments)
    return *_bags(size, device, 20), slots.to(device), bounds.to(device)


def _encoded(name, *options):
    return lambda size, device: (getattr(_ops, name)(_floats(size, device), *options), *options[:2])


SAMPLES = {
    "FP8RowwiseQuantizedToFloat": _encoded("FloatToFP8RowwiseQuantized", True),
    "FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf": lambda *args: (_floats(*args).half(), 4),
    "FloatToFP8RowwiseQuantized": lambda *args: (_floats(*args), False),
    "FloatToFusedNBitRowwiseQuantizedSBHalf": lambda *args: (_floats(*args), 2),
    "FloatToHFP8Quantized": lambda *args: (_floats(*args), 4, 7, 240.0),
    "FusedNBitRowwiseQuantizedSBHalfToFloat": _encoded("FloatToFusedNBitRowwiseQuantizedSBHalf", 8),
    "FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf": _encoded(
        "FloatToFusedNBitRowwiseQuantizedSBHalf", 4
    ),
    "HFP8QuantizedToFloat": _encoded("FloatToHFP8Quantized", 4, 7, 240.0),
    "float_to_mx4": lambda *args: (_floats(*args), 16),
    "int_nbit_split_embedding_codegen_lookup_function": _lookup,
    "mx4_to_float": _encoded("float_to_mx4", 16),
    "pruned_array_lookup": _array,
    "pruned_hashmap_lookup": _hashed,
}
