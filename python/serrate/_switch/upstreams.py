"""The names that `install()` takes. A new one needs a line here or in `fbgemm_sparse.py`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType

from serrate import embedding, features, jagged
from serrate._switch import fbgemm_sparse
from serrate._switch.fbgemm import substitutes as fbgemm_substitutes


@dataclass(frozen=True)
class Upstream:
    #: What users import, and what they `pip uninstall`.
    package: str
    distribution: str
    #: Under `torch.ops`.
    namespace: str
    ops: tuple[str, ...]
    #: The attributes that we provide, by import path.
    modules: Mapping[str, Mapping[str, object]]
    #: A heavy package is left for the user to import.
    is_heavy: bool
    #: The attributes that stay the library's where it has them.
    keeps: tuple[str, ...] = ()
    #: The ops that all stay the library's if it has a CUDA kernel for one of them.
    gpu_build_keeps: tuple[str, ...] = ()
    #: The attributes that we provide only in place of the whole library, by import path.
    substitutes: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    #: The schemas of ops that raise unless the library has them, by the feature that we lack.
    unoffered_ops: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: Import paths that only its newer versions have, each with the older paths to its names.
    moved: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: The packages that import its classes by name.
    dependents: tuple[str, ...] = ()


def _named(module: ModuleType, *names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names}


_COMMON = "fbgemm_gpu.split_table_batched_embeddings_ops_common"
_TRAINING = "fbgemm_gpu.split_table_batched_embeddings_ops_training"
_MONITOR = "fbgemm_gpu.runtime_monitor"
_MODULES = "DenseTableBatchedEmbeddingBagsCodegen", "SplitTableBatchedEmbeddingBagsCodegen"
_CONFIG_ENUMS = "EmbOptimType", "SparseType"
_COMMON_ENUMS = (
    "BoundsCheckMode",
    "CacheAlgorithm",
    "ComputeDevice",
    "EmbeddingLocation",
    "PoolingMode",
)
_TRAINING_ENUMS = *_COMMON_ENUMS, "OptimType", "SparseType", "WeightDecayMode"

_EMBEDDING_OPS = (
    "FloatOrHalfToFused8BitRowwiseQuantized",
    "FloatToFused8BitRowwiseQuantized",
    "Fused8BitRowwiseQuantizedToBfloat16",
    "Fused8BitRowwiseQuantizedToFloat",
    "Fused8BitRowwiseQuantizedToFloatMixedDim",
    "Fused8BitRowwiseQuantizedToFloatOrHalf",
    "Fused8BitRowwiseQuantizedToHalf",
    "HalfToFused8BitRowwiseQuantized",
    "bounds_check_indices",
    "dense_embedding_codegen_forward_unweighted_cuda",
    "dense_embedding_codegen_forward_weighted_cuda",
    "dense_embedding_nobag_codegen_forward_unweighted_cuda",
    "get_infos_metadata",
    "get_unique_indices",
    "get_unique_indices_with_inverse",
    "split_embedding_codegen_forward_unweighted_cuda",
    "split_embedding_codegen_forward_weighted_cuda",
    "split_embedding_nobag_codegen_forward_unweighted_cuda",
    "transpose_embedding_input",
)
_CACHE_OPS = (
    "lfu_cache_populate",
    "linearize_cache_indices",
    "lru_cache_populate",
    "lxu_cache_flush",
    "lxu_cache_locking_counter_decrement",
    "lxu_cache_lookup",
    "lxu_cache_slot",
)
_HOST_MEMORY_OPS = (
    "is_uvm_tensor",
    "new_host_mapped_tensor",
    "new_managed_tensor",
    "new_unified_tensor",
    "new_vanilla_managed_tensor",
    "uvm_storage",
    "uvm_to_cpu",
    "uvm_to_cpu_clone",
    "uvm_to_device",
)

UPSTREAMS = (
    Upstream(
        package="fbgemm_gpu",
        distribution="fbgemm-gpu fbgemm-gpu-cpu",
        namespace="fbgemm",
        ops=(
            "asynchronous_batched_complete_cumsum",
            "asynchronous_complete_cumsum",
            "asynchronous_exclusive_cumsum",
            "asynchronous_inclusive_cumsum",
            "batched_dense_vec_jagged_2d_mul",
            "batched_dense_vec_jagged_2d_mul_backward",
            "batched_dense_vec_jagged_2d_mul_forward",
            "dense_to_jagged",
            "dense_to_jagged_forward",
            "jagged_1d_to_dense",
            "jagged_2d_to_dense",
            "jagged_dense_dense_elementwise_add_jagged_output",
            "jagged_dense_dense_elementwise_add_jagged_output_forward",
            "jagged_dense_elementwise_add",
            "jagged_dense_elementwise_add_jagged_output",
            "jagged_dense_elementwise_mul",
            "jagged_dense_elementwise_mul_backward",
            "jagged_dense_elementwise_mul_forward",
            "jagged_index_select",
            "jagged_to_padded_dense",
            "jagged_to_padded_dense_backward",
            "jagged_to_padded_dense_forward",
            "offsets_range",
            *_EMBEDDING_OPS,
            *_CACHE_OPS,
            *_HOST_MEMORY_OPS,
            *fbgemm_sparse.OPS,
        ),
        modules={
            "fbgemm_gpu.sparse_ops": {},
            "fbgemm_gpu.split_embedding_configs": _named(embedding, *_CONFIG_ENUMS),
            _COMMON: _named(embedding, *_COMMON_ENUMS),
            _TRAINING: _named(embedding, *_MODULES, *_TRAINING_ENUMS, "DoesNotHavePrefix"),
            "fbgemm_gpu.tbe.config": _named(embedding, "DoesNotHavePrefix"),
            "fbgemm_gpu.tbe.config.optimizer_config": _named(embedding, "DoesNotHavePrefix"),
            "fbgemm_gpu.split_table_batched_embeddings_ops": _named(
                embedding, *_MODULES, *_TRAINING_ENUMS
            ),
            jagged._UPSTREAM_MODULE: _named(jagged, *jagged.__all__),
            **fbgemm_sparse.MODULES,
        },
        # Its Triton kernels call the first two, and would no longer compile with ours. The rest of
        # its code needs its own enums, which our modules take too.
        keeps=(
            "tensor_elementwise_add",
            "tensor_elementwise_mul",
            *_CONFIG_ENUMS,
            *_TRAINING_ENUMS,
        ),
        # Its advice and prefetch ops work only on memory that it has allocated itself.
        gpu_build_keeps=_HOST_MEMORY_OPS,
        substitutes=fbgemm_substitutes.MODULES,
        unoffered_ops=fbgemm_substitutes.UNOFFERED_OPS,
        moved={
            "fbgemm_gpu.tbe.cache.cache_config": (_COMMON, _TRAINING),
            "fbgemm_gpu.tbe.config": (_COMMON, _TRAINING),
            "fbgemm_gpu.tbe.config.embedding_config": (_COMMON,),
            "fbgemm_gpu.tbe.config.optimizer_config": (_TRAINING,),
            "fbgemm_gpu.tbe.monitoring": (_MONITOR,),
            "fbgemm_gpu.tbe.monitoring.runtime_monitor": (_MONITOR,),
            "fbgemm_gpu.tbe.ssd.ssd_config": (_COMMON,),
        },
        dependents=("torchrec",),
        is_heavy=False,
    ),
    Upstream(
        package="tensorrt_llm",
        distribution="tensorrt-llm",
        namespace="trtllm",
        ops=("fused_cat_fp8",),
        modules={},
        is_heavy=True,
    ),
    Upstream(
        package="recis",
        distribution="recis",
        namespace="recis",
        ops=(
            "fused_bucketized",
            "fused_hash",
            "fused_int64_to_string_int8",
            "fused_multi_hash",
            "fused_number_mask",
            "fused_string_mask",
            "fused_uint64_mod",
            "ids_encode",
        ),
        modules={
            "recis.nn.functional.fused_ops": _named(
                features,
                "fused_bucketize_gpu",
                "fused_ids_encode_gpu",
                "fused_int64_to_string_int8",
                "fused_multi_hash",
                "fused_number_mask",
                "fused_string_mask",
                "fused_uint64_mod_gpu",
            ),
            "recis.nn.functional.hash_ops": _named(
                features, "djb2hash", "ev_farmhash", "farmhash", "murmurhash", "sdbmhash"
            ),
        },
        is_heavy=True,
    ),
)
