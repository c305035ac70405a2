import torch
from torch import Tensor

from serrate._registry import native_op

# By FBGEMM's SparseType.
_OUTPUT_DTYPES = {0: torch.float32, 1: torch.float16, 5: torch.bfloat16}


def _fake_dense_forward(
    dev_weights: Tensor,
    weights_offsets: Tensor,
    D_offsets: Tensor,
    total_D: int,
    max_D: int,
    indices: Tensor,
    offsets: Tensor,
    pooling_mode: int,
    output_dtype: int,
    is_experimental: bool,
) -> Tensor:
    torch._check(
        output_dtype in _OUTPUT_DTYPES,
        lambda: f"output_dtype must be 0 (FP32), 1 (FP16) or 5 (BF16), got {output_dtype}",
    )
    batch_size = (offsets.numel() - 1) // weights_offsets.numel()
    return dev_weights.new_empty(batch_size, total_D, dtype=_OUTPUT_DTYPES[output_dtype])


native_op(
    "dense_embedding_codegen_forward_unweighted_cuda", _fake_dense_forward, warn_on_backward=True
)
