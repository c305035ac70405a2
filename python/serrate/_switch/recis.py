"""RecIS's import paths, and what the switch puts under each."""

from serrate import features
from serrate._switch.upstream import Upstream, named

RECIS = Upstream(
    package="recis",
    distribution="recis",
    namespace="recis",
    modules={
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
    },
    is_heavy=True,
)
