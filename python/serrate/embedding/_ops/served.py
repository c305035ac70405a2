"""The lookup of quantised tables, and the maps of pruned ones."""

from typing import Any

from torch import Tensor

from serrate._core import public
from serrate._core.registry import native_op
from serrate._core.torch_internals import check
from serrate.embedding._ops.lookup import fake_output
from serrate.embedding.enums import PoolingMode

__all__ = [
    "int_nbit_split_embedding_codegen_lookup_function",
    "pruned_array_lookup",
    "pruned_hashmap_insert",
    "pruned_hashmap_lookup",
]

_FBGEMM = public.Replaces("fbgemm", "See [quantised tables](quantized.md#differences-from-fbgemm)")


def _fake_rows(
    tables: tuple[Any, ...], ids: Tensor, offsets: Tensor, pooling_mode: int, output_dtype: int
) -> Tensor:
    """`tables` begins with the arguments of Rust's `TablesArgs`."""
    _, _, _, weights_offsets, weight_types, _, total_dim, *_ = tables
    num_features = weights_offsets.numel()
    check(num_features > 0, lambda: "weights_offsets must have at least one entry")
    if pooling_mode == PoolingMode.NONE:
        return fake_output(weight_types, ids.numel(), total_dim // num_features, 1, output_dtype)
    batch_size = (offsets.numel() - 1) // num_features
    return fake_output(weight_types, batch_size, total_dim, num_features, output_dtype)


def _fake_of_module(*args: Any) -> Tensor:
    *_, ids, offsets, _, pooling_mode, output_dtype = args
    return _fake_rows(args, ids, offsets, pooling_mode, output_dtype)


def _fake_of_fbgemm(*args: Any) -> Tensor:
    ids, offsets, pooling_mode, _, *options = args[12:]
    return _fake_rows(args, ids, offsets, pooling_mode, options[0] if options else 1)


def _fake_ids(ids: Tensor, *_: Tensor) -> Tensor:
    return ids.new_empty(ids.shape)


native_op("_quantized_lookup", _fake_of_module)


@public.native(_fake_of_fbgemm, _FBGEMM, no_derivative_for=["indice_weights"])
def int_nbit_split_embedding_codegen_lookup_function(
    dev_weights: Tensor,
    uvm_weights: Tensor,
    weights_placements: Tensor,
    weights_offsets: Tensor,
    weights_tys: Tensor,
    D_offsets: Tensor,
    total_D: int,
    max_int2_D: int,
    max_int4_D: int,
    max_int8_D: int,
    max_float16_D: int,
    max_float32_D: int,
    indices: Tensor,
    offsets: Tensor,
    pooling_mode: int,
    indice_weights: Tensor | None,
    output_dtype: int = 1,
    lxu_cache_weights: Tensor | None = None,
    lxu_cache_locations: Tensor | None = None,
    row_alignment: int | None = None,
    max_float8_D: int | None = 0,
    fp8_exponent_bits: int | None = -1,
    fp8_exponent_bias: int | None = -1,
) -> Tensor:
    """Looks up `T` features in quantised tables of any mix of types. It adds in float32.

    A table reaches to the end of its buffer, and an id beyond that reads zeros, as -1 does. The
    `max_*_D` only give the width of rows that are not pooled, which is the largest of them.

    Args:
        dev_weights: uint8, the tables whose placement is `DEVICE` or `HOST`.
        uvm_weights: uint8, the others.
        weights_placements: `[T]`, each feature's `EmbeddingLocation`.
        weights_offsets: `[T]`, its table's first byte.
        weights_tys: uint8 `[T]`, its table's `SparseType.as_int()`.
        D_offsets: `[T + 1]`, its first column in a pooled output, and then `total_D`.
        indices: `[N]`, the ids.
        offsets: `[T * B + 1]`, where each bag starts, feature by feature.
        pooling_mode: 0 for the sum, 1 for the mean, and 2 for a row for each id.
        indice_weights: `[N]`, a factor for each id. An empty tensor is the same as None.
        output_dtype: 0 for float32, 1 for float16, 2 for INT8 rows or 5 for bfloat16.
        lxu_cache_weights: A uint8 matrix with copies of rows of `MANAGED_CACHING` tables.
        lxu_cache_locations: `[N]`, each id's row in that matrix, or -1.
        row_alignment: Rows are padded to a multiple of this. It is 1 on the CPU and 16 on a GPU.
        fp8_exponent_bits: Those of FP8 tables. -1 means 4.
        fp8_exponent_bias: -1 means 7.

    Returns:
        `[B, total_D]`, or `[N, D]` without pooling.

    Example:
        >>> row = tensor([*bytes.fromhex("003c 00bc 50f8")]).byte()  # Scale 1, bias -1, and INT4.
        >>> tables = row, row[:0], tensor([3]), tensor([0]), tensor([3]).byte(), tensor([0, 4])
        >>> ops.int_nbit_split_embedding_codegen_lookup_function(
        ...     *tables, 4, 0, 4, 0, 0, 0, tensor([0, 0]), tensor([0, 2]), 0, None
        ... ).tolist()
        [[-2.0, 8.0, 14.0, 28.0]]
    """


@public.native(_fake_ids, _FBGEMM)
def pruned_array_lookup(
    indices: Tensor, offsets: Tensor, index_remappings: Tensor, index_remappings_offsets: Tensor
) -> Tensor:
    """Returns each id's row in its pruned table, or -1.

    Args:
        indices: `[N]`, the ids.
        offsets: `[T * B + 1]`, where each bag starts, feature by feature.
        index_remappings: The features' maps in turn. Each has the row of every id, or -1.
        index_remappings_offsets: `[T + 1]`, where each map starts. An empty one changes no id.

    Example:
        >>> maps, bounds = tensor([1, -1, 0]), tensor([0, 3, 3])
        >>> ops.pruned_array_lookup(tensor([0, 1, 2]), tensor([0, 2, 3]), maps, bounds).tolist()
        [1, -1, 2]
    """


@public.native(_fake_ids, _FBGEMM)
def pruned_hashmap_lookup(
    indices: Tensor, offsets: Tensor, hash_table: Tensor, hash_table_offsets: Tensor
) -> Tensor:
    """Returns each id's row in its pruned table, or -1, from maps that hold only the rows' ids.

    Args:
        indices: `[N]`, the ids.
        offsets: `[T * B + 1]`, where each bag starts, feature by feature.
        hash_table: `[slots, 2]`, as `pruned_hashmap_insert` has filled it.
        hash_table_offsets: `[T + 1]`, each feature's first slot. Without slots, no id changes.

    Example:
        >>> maps = tensor([[7, 0], [-1, -1]]), tensor([0, 2])
        >>> ops.pruned_hashmap_lookup(tensor([7, 8]), tensor([0, 2]), *maps).tolist()
        [0, -1]
    """


@public.native(lambda *_: None, _FBGEMM)
def pruned_hashmap_insert(
    indices: Tensor,
    dense_indices: Tensor,
    offsets: Tensor,
    hash_table: Tensor,
    hash_table_offsets: Tensor,
) -> None:
    """Puts ids with their rows into hashed maps. It is for set-up, and runs on the host.

    Args:
        indices: `[N]`, the ids.
        dense_indices: `[N]`, their rows. An id whose row is -1 is left out.
        offsets: `[T * B + 1]`, where each bag starts, feature by feature.
        hash_table: `[slots, 2]`, in which an empty slot has -1.
        hash_table_offsets: `[T + 1]`, each feature's first slot.

    Example:
        >>> pairs, bounds = torch.full((32, 2), -1), tensor([0, 32])
        >>> ops.pruned_hashmap_insert(tensor([7]), tensor([0]), tensor([0, 1]), pairs, bounds)
        >>> pairs[4].tolist()
        [7, 0]
    """
