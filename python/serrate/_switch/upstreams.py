"""The names that `install()` takes. A new op or wrapper needs one more line here."""

from collections.abc import Mapping
from dataclasses import dataclass

from serrate import features, jagged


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
            "dense_embedding_codegen_forward_unweighted_cuda",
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
        ),
        modules={
            "fbgemm_gpu.sparse_ops": {},
            jagged._UPSTREAM_MODULE: {name: getattr(jagged, name) for name in jagged.__all__},
        },
        # Its Triton kernels call these, and would no longer compile with ours.
        keeps=("tensor_elementwise_add", "tensor_elementwise_mul"),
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
