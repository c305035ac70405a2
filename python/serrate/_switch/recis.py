"""RecIS's import paths, and what the switch puts under each."""

from serrate import features
from serrate._switch.upstream import Upstream, named

RECIS = Upstream(
    package="recis",
    distribution="recis",
    namespace="recis",
    modules={
        "recis.nn.functional.array_ops": named(features, "bucketize", "bucketize_mod"),
        "recis.nn.functional.embedding_ops": {
            "ids_encode": features.fused_ids_encode_gpu,
            **named(
                features,
                "ids_partition",
                "merge_offsets",
                "ragged_embedding_segment_reduce",
                "sparse_embedding_segment_reduce",
            ),
        },
        "recis.nn.functional.fused_ops": named(
            features,
            "fused_bucketize_gpu",
            "fused_ids_encode_gpu",
            "fused_int64_to_string_int8",
            "fused_multi_hash",
            "fused_number_mask",
            "fused_string_mask",
            "fused_uint64_mod_gpu",
        ),
        "recis.nn.functional.hash_ops": named(
            features, "djb2hash", "ev_farmhash", "farmhash", "murmurhash", "sdbmhash"
        ),
        "recis.nn.functional.ragged_ops": named(
            features,
            "dense_to_ragged",
            "feature_cross_ragged",
            "fused_ragged_cutoff_2D",
            "fused_ragged_cutoff_3D",
            "ragged_tile",
            "ragged_to_dense",
        ),
    },
    is_heavy=True,
)
