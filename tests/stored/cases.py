"""The modules that users may store, built through documented names alone."""

from functools import partial

import torch

from serrate import features, sparse
from serrate.embedding import (
    CacheAlgorithm,
    ComputeDevice,
    DenseTableBatchedEmbeddingBagsCodegen,
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    SparseType,
    SplitTableBatchedEmbeddingBagsCodegen,
)

SIZES = [(6, 4), (5, 4)]
PRECISIONS = "FP32", "FP16", "BF16", "INT8"
OPTIMIZERS = (
    *("EXACT_SGD", "EXACT_ADAGRAD", "ADAM", "PARTIAL_ROWWISE_ADAM"),
    *("LAMB", "PARTIAL_ROWWISE_LAMB", "LARS_SGD", "NONE"),
)


def _split(device, place="DEVICE", precision="FP32", optimizer="EXACT_ROWWISE_ADAGRAD", **options):
    compute = ComputeDevice.CPU if place == "HOST" else ComputeDevice.CUDA
    return SplitTableBatchedEmbeddingBagsCodegen(
        [(*size, EmbeddingLocation[place], compute) for size in SIZES],
        weights_precision=SparseType[precision],
        optimizer=OptimType[optimizer],
        learning_rate=0.25,
        stochastic_rounding=False,
        cache_sets=1,
        device="cpu" if place == "HOST" else device,
        **options,
    )


def _dense(device, precision):
    return DenseTableBatchedEmbeddingBagsCodegen(
        SIZES, weights_precision=SparseType[precision], use_cpu=device == "cpu"
    )


#: Each takes a device.
TABLES = {
    **{
        f"split {place} {precision}": partial(_split, place=place, precision=precision)
        for place in ("HOST", "DEVICE", "MANAGED", "MANAGED_CACHING")
        for precision in PRECISIONS
    },
    **{f"split {name}": partial(_split, optimizer=name) for name in OPTIMIZERS},
    "split MEAN": partial(_split, pooling_mode=PoolingMode.MEAN),
    "split unpooled": partial(_split, pooling_mode=PoolingMode.NONE),
    "split LFU": partial(
        _split,
        place="MANAGED_CACHING",
        optimizer="ADAM",
        cache_algorithm=CacheAlgorithm.LFU,
        gather_uvm_cache_stats=True,
        prefetch_pipeline=True,
    ),
    **{f"dense {each}": partial(_dense, precision=each) for each in PRECISIONS[:3]},
}
BAGS = [0, 5, 5, 2, 4, 1], [0, 2, 3, 3, 6]

_IDS = [[10**12 + 1, 7], [2**53, -3]]
_STRINGS = torch.tensor(list(b"abn/a"), dtype=torch.int8), [0, 2, 5]
#: With the arguments of a call.
OTHERS = {
    "bucketize": (partial(features.PackedBucketize, [[0.1, 9], [0]]), [[[0.5, 10], [-1, 0]]]),
    "mod": (partial(features.PackedUint64Mod, [100_000_007, 7]), [_IDS]),
    "encode": (partial(features.PackedIdsEncode, [3, 4095]), [_IDS]),
    "hash": (partial(features.PackedMultiHash, [[3], [5]], [[2**31 - 1]] * 2, [[99]] * 2), [_IDS]),
    "number mask": (partial(features.PackedNumberMask, [[7, 0.1], [2**53]]), [_IDS]),
    "string mask": (partial(features.PackedStringMask, [["x"], ["n/a", ""]]), _STRINGS),
    "permute": (partial(sparse.PermutePooledEmbeddingsSplit, [1, 2], [1, 0]), [[[1.0, 2, 3]]]),
    "permute callable": (partial(sparse.PermutePooledEmbeddings, [1, 2], [1, 0]), [[[1.0, 2, 3]]]),
}


def build(name, device):
    if name in TABLES:
        return TABLES[name](device)
    with torch.device(device):
        return OTHERS[name][0]()


def arguments(name, device):
    device = "cpu" if "HOST" in name else device
    values = BAGS if name in TABLES else OTHERS[name][1]
    return tuple(torch.as_tensor(each, device=device) for each in values)


def answers(module, name, device):
    """Of two steps, so that the optimizer's state, its count and its rate all show."""
    results = []
    for _ in range(2):
        results.append(output := module(*arguments(name, device)))
        if output.requires_grad:
            output.square().sum().backward()
    return [result.detach().cpu() for result in results]
