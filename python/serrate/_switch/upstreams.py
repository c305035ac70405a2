"""The names that `install()` takes. A new op or wrapper needs one more line here."""

from collections.abc import Mapping
from dataclasses import dataclass

from serrate import features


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


UPSTREAMS = (
    Upstream(
        package="fbgemm_gpu",
        distribution="fbgemm-gpu fbgemm-gpu-cpu",
        namespace="fbgemm",
        ops=(
            "asynchronous_complete_cumsum",
            "asynchronous_exclusive_cumsum",
            "asynchronous_inclusive_cumsum",
            "dense_embedding_codegen_forward_unweighted_cuda",
            "dense_to_jagged",
            "dense_to_jagged_forward",
            "jagged_to_padded_dense",
            "jagged_to_padded_dense_backward",
            "jagged_to_padded_dense_forward",
        ),
        modules={"fbgemm_gpu.sparse_ops": {}},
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
        ops=("fused_bucketized", "fused_uint64_mod"),
        modules={
            "recis.nn.functional.fused_ops": {
                "fused_bucketize_gpu": features.fused_bucketize_gpu,
                "fused_uint64_mod_gpu": features.fused_uint64_mod_gpu,
            }
        },
        is_heavy=True,
    ),
)
