"""FBGEMM's import paths, and what the switch puts under each."""

from serrate import embedding, jagged, sparse
from serrate._switch.fbgemm import substitutes
from serrate._switch.upstream import Upstream, named

_COMMON = "fbgemm_gpu.split_table_batched_embeddings_ops_common"
_TRAINING = "fbgemm_gpu.split_table_batched_embeddings_ops_training"
_INFERENCE = "fbgemm_gpu.split_table_batched_embeddings_ops_inference"
_MONITOR = "fbgemm_gpu.runtime_monitor"
_MODULES = "DenseTableBatchedEmbeddingBagsCodegen", "SplitTableBatchedEmbeddingBagsCodegen"
_SERVING = (
    "IntNBitTableBatchedEmbeddingBagsCodegen",
    "rounded_row_size_in_bytes",
    "unpadded_row_size_in_bytes",
)
_CONFIG_ENUMS = "EmbOptimType", "SparseType"
_COMMON_ENUMS = (
    "BoundsCheckMode",
    "CacheAlgorithm",
    "ComputeDevice",
    "EmbeddingLocation",
    "PoolingMode",
)
_TRAINING_ENUMS = *_COMMON_ENUMS, "OptimType", "SparseType", "WeightDecayMode"

FBGEMM = Upstream(
    package="fbgemm_gpu",
    distribution="fbgemm-gpu fbgemm-gpu-cpu",
    namespace="fbgemm",
    modules={
        "fbgemm_gpu.sparse_ops": {},
        "fbgemm_gpu.split_embedding_configs": named(embedding, *_CONFIG_ENUMS),
        _COMMON: named(embedding, *_COMMON_ENUMS),
        _TRAINING: named(embedding, *_MODULES, *_TRAINING_ENUMS, "DoesNotHavePrefix"),
        _INFERENCE: named(embedding, *_SERVING),
        "fbgemm_gpu.tbe.config": named(embedding, "DoesNotHavePrefix"),
        "fbgemm_gpu.tbe.config.optimizer_config": named(embedding, "DoesNotHavePrefix"),
        "fbgemm_gpu.split_table_batched_embeddings_ops": named(
            embedding, *_MODULES, *_TRAINING_ENUMS, *_SERVING[:2]
        ),
        jagged._UPSTREAM_MODULE: named(jagged, *jagged.__all__),
        "fbgemm_gpu.permute_pooled_embedding_modules": named(sparse, "PermutePooledEmbeddings"),
        "fbgemm_gpu.permute_pooled_embedding_modules_split": named(
            sparse, "PermutePooledEmbeddingsSplit"
        ),
    },
    # Its Triton kernels call the first two, and would no longer compile with ours. The rest of
    # its code needs its own row sizes, and its own enums, which our modules take too.
    keeps=(
        "tensor_elementwise_add",
        "tensor_elementwise_mul",
        *_SERVING[1:],
        *_CONFIG_ENUMS,
        *_TRAINING_ENUMS,
    ),
    substitutes=substitutes.MODULES,
    unoffered_ops=substitutes.UNOFFERED_OPS,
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
)
