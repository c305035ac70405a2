"""The rest of what programs need from FBGEMM. An installed FBGEMM keeps all of these names."""

from collections.abc import Mapping
from typing import Any

from serrate._switch.fbgemm import codec, options
from serrate._switch.unoffered import placeholders
from serrate.embedding._modules.allocation import SplitState, apply_split_helper
from serrate.embedding.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    PoolingMode,
    RecordCacheMetrics,
    SparseType,
    UVMCacheStatsIndex,
    WeightDecayMode,
)

# The release whose names and arguments we follow, so that a program's check of it passes.
VERSION = "1.9.0+serrate"


def _by_name(*members: Any) -> dict[str, object]:
    return {member.__name__: member for member in members}


_SSD = "SSD and key-value tables"

_SSD_MODULE = placeholders(_SSD, "SSDTableBatchedEmbeddingBags")
_SSD_CONFIGS = _by_name(options.BackendType) | placeholders(
    _SSD, "EvictionPolicy", "KVZCHParams", "KVZCHTBEConfig"
)
_EMBEDDING_CONFIGS = _by_name(
    BoundsCheckMode, ComputeDevice, EmbeddingLocation, PoolingMode, RecordCacheMetrics, SplitState
)
_CACHE_CONFIGS = _by_name(CacheAlgorithm, options.MultiPassPrefetchConfig, UVMCacheStatsIndex)
_COUNTER_CONFIGS = _by_name(
    options.CounterBasedRegularizationDefinition,
    options.CounterWeightDecayMode,
    options.GradSumDecay,
    options.LearningRateMode,
    options.TailIdThreshold,
)
_OPTIMIZER_CONFIGS = _COUNTER_CONFIGS | _by_name(
    options.CowClipDefinition,
    options.EmainplaceModeDefinition,
    options.EnsembleModeDefinition,
    options.GlobalWeightDecayDefinition,
    options.StepMode,
    options.UserEnabledConfigDefinition,
    WeightDecayMode,
)
_REPORTER_CONFIGS = _by_name(options.StdLogStatsReporterConfig, options.TBEStatsReporterConfig)

MODULES: Mapping[str, Mapping[str, object]] = {
    "fbgemm_gpu": {"__version__": VERSION},
    "fbgemm_gpu.quantize_comm": _by_name(codec.QuantizationContext, codec.QuantizedCommCodec),
    "fbgemm_gpu.quantize_utils": {
        **_by_name(codec.fp32_to_fp16_with_clamp, codec.fp32_to_bf16_with_clamp),
        **_by_name(codec.fp16_to_fp32, codec.bf16_to_fp32, codec.RoundingMode),
        **_by_name(codec.fp32_to_hfp8_with_clamp, codec.hfp8_to_fp32),
        **_by_name(codec.fp32_to_mx4, codec.mx4_to_float, codec.mx4_to_fp32),
    },
    "fbgemm_gpu.runtime_monitor": _REPORTER_CONFIGS,
    "fbgemm_gpu.split_table_batched_embeddings_ops": _COUNTER_CONFIGS
    | _by_name(RecordCacheMetrics, SplitState),
    "fbgemm_gpu.split_table_batched_embeddings_ops_common": {
        **_by_name(options.MultiPassPrefetchConfig, RecordCacheMetrics, SplitState),
        **_SSD_CONFIGS,
    },
    "fbgemm_gpu.split_table_batched_embeddings_ops_inference": _by_name(
        BoundsCheckMode,
        CacheAlgorithm,
        EmbeddingLocation,
        PoolingMode,
        RecordCacheMetrics,
        SparseType,
    ),
    "fbgemm_gpu.split_table_batched_embeddings_ops_training": {
        **_by_name(RecordCacheMetrics, options.RESParams, options.TBEStatsReporterConfig),
        **_by_name(SplitState, apply_split_helper),
        **_CACHE_CONFIGS,
        **_OPTIMIZER_CONFIGS,
    },
    "fbgemm_gpu.tbe.cache": _CACHE_CONFIGS,
    "fbgemm_gpu.tbe.cache.cache_config": _CACHE_CONFIGS,
    "fbgemm_gpu.tbe.cache.kv_embedding_ops_inference": placeholders(_SSD, "KVEmbeddingInference"),
    "fbgemm_gpu.tbe.config": _EMBEDDING_CONFIGS | _OPTIMIZER_CONFIGS,
    "fbgemm_gpu.tbe.config.embedding_config": _EMBEDDING_CONFIGS,
    "fbgemm_gpu.tbe.config.optimizer_config": _OPTIMIZER_CONFIGS,
    "fbgemm_gpu.tbe.monitoring": _REPORTER_CONFIGS,
    "fbgemm_gpu.tbe.monitoring.runtime_monitor": _REPORTER_CONFIGS,
    "fbgemm_gpu.tbe.ssd": {"ASSOC": 32, **_SSD_MODULE, **_SSD_CONFIGS},
    "fbgemm_gpu.tbe.ssd.ssd_config": _SSD_CONFIGS,
    "fbgemm_gpu.tbe.ssd.training": _SSD_MODULE,
    "fbgemm_gpu.tbe.ssd.utils.partially_materialized_tensor": placeholders(
        _SSD, "PartiallyMaterializedTensor"
    ),
}

UNOFFERED_OPS: Mapping[str, tuple[str, ...]] = {
    _SSD: (
        "block_bucketize_sparse_features_2d_weights(Tensor lengths, Tensor indices, "
        "bool bucketize_pos, bool sequence, Tensor block_sizes, SymInt my_size, Tensor weights, "
        "SymInt weights_dim=1, Tensor? batch_size_per_feature=None, SymInt max_B=-1, "
        "Tensor[]? block_bucketize_pos=None, bool keep_orig_idx=False, "
        "Tensor? total_num_blocks=None, Tensor? keep_orig_idx_per_feature=None) "
        "-> (Tensor, Tensor, Tensor, Tensor?, Tensor?)",
    ),
    "pruning in training": (
        "init_address_lookup(Tensor address_lookups, Tensor buffer_offsets, Tensor emb_sizes) "
        "-> ()",
        "prune_embedding_tables(int iter, int pruning_interval, Tensor address_lookups, "
        "Tensor row_utils, Tensor buffer_offsets, Tensor emb_sizes) -> (Tensor, Tensor, int)",
        "remap_indices_update_utils(int iter, Tensor buffer_idx, Tensor feature_lengths, "
        "Tensor feature_offsets, Tensor values, Tensor address_lookup, Tensor(a!) row_util, "
        "Tensor buffer_offsets, Tensor[]? full_values_list=None, bool? update_util=None) -> Tensor",
    ),
}
