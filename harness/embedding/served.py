"""Random quantised tables, with their values as plain PyTorch decodes them."""

from contextlib import contextmanager
from itertools import accumulate
from unittest import mock

import torch

from serrate.embedding import (
    EmbeddingLocation,
    IntNBitTableBatchedEmbeddingBagsCodegen,
    PoolingMode,
    SparseType,
)
from serrate.embedding._served import tables

PRECISIONS = [SparseType[name] for name in ("INT8", "FP16", "INT4", "FP8", "INT2", "FP32")]
NUM_ROWS = 150


def hfp8_values(ebits=4, bias=7):
    """The value of each of the 256 codes."""
    codes, fraction_bits = torch.arange(256), 7 - ebits
    exponents, fractions = codes % 128 >> fraction_bits, codes % 2**fraction_bits / 2**fraction_bits
    sizes = (fractions.double() + (exponents > 0)) * 2.0 ** (exponents.clamp(min=1) - bias).double()
    return sizes.where(codes < 128, -sizes).float()


def unpacked(codes, bits):
    shifts = torch.arange(0, 8, bits, device=codes.device)
    return (codes[..., None] >> shifts & 2**bits - 1).flatten(-2)


def random_table(precision, rows, dim, device="cpu"):
    """Returns its values' bytes, and any scales and biases."""
    if precision.is_float() and precision != SparseType.FP8:
        floats = torch.randn(rows, dim, dtype=precision.as_dtype(), device=device)
        return floats.view(torch.uint8), None
    codes = torch.randint(
        256, (rows, dim * precision.bit_rate() // 8), dtype=torch.uint8, device=device
    )
    if precision == SparseType.FP8:
        return codes, None
    scales = (torch.rand(rows, 1, device=device) + 0.5) * 2 ** (1 - precision.bit_rate())
    return codes, torch.cat([scales, -torch.rand_like(scales)], 1).half().view(torch.uint8)


def decoded(precision, codes, ranges, fp8=()):
    if precision == SparseType.FP8:
        return hfp8_values(*fp8)[codes.long()]
    if ranges is None:
        return codes.clone(memory_format=torch.contiguous_format).view(precision.as_dtype()).float()
    scales, biases = (
        ranges.clone(memory_format=torch.contiguous_format).view(torch.float16).double().split(1, 1)
    )
    return (unpacked(codes, precision.bit_rate()) * scales + biases).float()


@contextmanager
def any_location_on_the_cpu():
    """Host tables and their cache work alike there."""
    with mock.patch.object(tables, "check_places"):
        yield


def served(precisions, dims, device, rows=NUM_ROWS, locations=None, **options):
    """The same arguments give the same tables, on any device."""
    default = EmbeddingLocation.HOST if device == "cpu" else EmbeddingLocation.DEVICE
    described = zip(dims, precisions, locations or [default] * len(dims), strict=True)
    specs = [(f"t{number}", rows, *each) for number, each in enumerate(described)]
    with torch.random.fork_rng([]), any_location_on_the_cpu():
        torch.default_generator.manual_seed(1)
        weights = [random_table(precision, rows, dim) for _, rows, dim, precision, _ in specs]
        options = {"output_dtype": SparseType.FP32} | options
        return IntNBitTableBatchedEmbeddingBagsCodegen(
            specs, device=device, weight_lists=weights, **options
        )


def random_bags(module, batch_size, longest=6, num_ids=NUM_ROWS, dtype=torch.int64):
    """Returns ids, of which some are -1, offsets and weights, on the CPU."""
    lengths = torch.randint(longest + 1, (len(module.feature_table_map) * batch_size,))
    ids = torch.randint(-1, num_ids, (int(lengths.sum()),), dtype=dtype)
    return ids, torch.tensor([0, *accumulate(lengths.tolist())], dtype=dtype), torch.randn(len(ids))


def expected(module, ids, offsets, weights=None, fp8=()):
    """Looks up the decoded tables on the CPU, with the lookup of floats. Bad ids must be -1."""
    views = [
        [it if it is None else it.cpu() for it in pair] for pair in module.split_embedding_weights()
    ]
    floats = [
        decoded(spec[3], *pair, fp8)
        for spec, pair in zip(module.embedding_specs, views, strict=True)
    ]
    starts = torch.tensor([0, *accumulate(map(torch.numel, floats))])[module.feature_table_map]
    flat, ops = torch.cat([each.flatten() for each in floats]), torch.ops.serrate
    if module.pooling_mode == PoolingMode.NONE:
        look_up = ops.dense_embedding_nobag_codegen_forward_unweighted_cuda
        return look_up(flat, starts, floats[0].shape[1], ids, offsets, module.output_dtype, False)
    columns = module.D_offsets.cpu(), module.total_D, 0
    weights = torch.ones(len(ids)) if weights is None else weights
    bags = ids, offsets, int(module.pooling_mode), weights
    look_up = ops.dense_embedding_codegen_forward_weighted_cuda
    return look_up(flat, starts, *columns, *bags, module.output_dtype, False)


def arguments_of(module):
    """The leading arguments of FBGEMM's op."""
    own = module.weights_host if module.use_cpu else module.weights_dev
    widest = max(dim for _, _, dim, *_ in module.embedding_specs)
    described = (
        module.weights_placements,
        module.weights_offsets,
        module.weights_tys,
        module.D_offsets,
    )
    return own, module.weights_uvm, *described, module.total_D, *[widest] * 5
