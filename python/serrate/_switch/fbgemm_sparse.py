"""FBGEMM's names for the `sparse` family."""

from collections.abc import Mapping

OPS: tuple[str, ...] = ()
MODULES: Mapping[str, Mapping[str, object]] = {
    "fbgemm_gpu.permute_pooled_embedding_modules": {
        "PermutePooledEmbeddings": type("PermutePooledEmbeddings", (), {})
    },
    "fbgemm_gpu.permute_pooled_embedding_modules_split": {
        "PermutePooledEmbeddingsSplit": type("PermutePooledEmbeddingsSplit", (), {})
    },
}
