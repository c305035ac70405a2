"""The ops of TensorRT-LLM's indexer."""

import math

import torch
from torch import Tensor

from serrate._core import public

_TRTLLM = public.Replaces("trtllm", "[They take more layouts and widths](ops.md#fp8)")


def _fake_fused_cat_fp8(pe: Tensor, nope: Tensor, use_ue8m0: bool = False) -> tuple[Tensor, Tensor]:
    num_rows = math.prod(pe.shape[:-1])
    return (
        pe.new_empty(num_rows, 128, dtype=torch.float8_e4m3fn),
        pe.new_empty(num_rows, 1, dtype=torch.float32),
    )


def _fake_fused_cat_fp4(pe: Tensor, nope: Tensor) -> tuple[Tensor, Tensor]:
    num_rows = math.prod(pe.shape[:-1])
    return pe.new_empty(num_rows, 64, dtype=torch.int8), pe.new_empty(
        num_rows, 1, dtype=torch.int32
    )


@public.native(_fake_fused_cat_fp8, _TRTLLM, no_derivative_for=("pe", "nope"))
def fused_cat_fp8(pe: Tensor, nope: Tensor, use_ue8m0: bool = False) -> tuple[Tensor, Tensor]:
    """Concatenates two tensors into rows of 128, and quantises each row to FP8 with its own scale.

    A row's scale is `max(|row|, 1e-12) / 448`, ignoring NaN. There is no gradient.

    Args:
        pe: bfloat16 `[..., P]`, with two or more dims. The last dim has stride 1.
        nope: bfloat16 `[..., 128 - P]`, likewise.
        use_ue8m0: Whether to round each scale up to a power of two.

    Returns:
        `out`, float8_e4m3fn `[M, 128]`, and `scale`, float32 `[M, 1]`, where `M` is the product of
        the leading dims. `out * scale` approximates the input.

    Example:
        >>> pe, nope = torch.full((1, 64), 896.0).bfloat16(), torch.ones(1, 64).bfloat16()
        >>> out, scale = ops.fused_cat_fp8(pe, nope)
        >>> out[0, 0].item(), out[0, 64].item(), scale.item()
        (448.0, 0.5, 2.0)
    """


@public.native(_fake_fused_cat_fp4, _TRTLLM)
def fused_cat_fp4(pe: Tensor, nope: Tensor) -> tuple[Tensor, Tensor]:
    """The same as `fused_cat_fp8` for FP4, with a scale for each group of 32 columns.

    A scale is `max(|group|, 1e-12) / 6`, rounded up to a power of two. The codes 0 to 7 stand for
    0, 0.5, 1, 1.5, 2, 3, 4 and 6, and 8 is the sign. Ties go toward zero.

    Returns:
        int8 `[M, 64]`, with an even column's code in the low nibble, and int32 `[M, 1]`, with the
        biased exponent of each group's scale in a byte.

    Example:
        >>> pe, nope = tensor([[6, -0.75, 2.5, -0.25]]).bfloat16(), torch.zeros(1, 124).bfloat16()
        >>> codes, scales = ops.fused_cat_fp4(pe, nope)
        >>> bytes(codes.view(torch.uint8)[0, :2]).hex(), scales.item() & 255
        ('9704', 127)
    """


@public.native(lambda *_: None, _TRTLLM)
def indexer_k_cache_scatter_op(
    k_fp8: Tensor,
    k_scale: Tensor,
    k_cache: Tensor,
    slot_mapping_fp8: Tensor,
    slot_mapping_scale: Tensor,
    num_tokens: int,
) -> None:
    """Copies the first tokens' quantised keys and their scales into a cache.

    A slot counts the cache's bytes in row-major order, whatever its strides, and no two tokens may
    share a byte. A token with a negative slot is skipped. So is one that would leave the cache on a
    GPU, while the CPU raises.

    Args:
        k_fp8: `[tokens, width]`, with elements of 1 byte and a width that is a multiple of 4.
        k_scale: `[tokens, 1]`, with elements of 4 bytes.
        k_cache: uint8 `[blocks, tokens in a block, 1, bytes of a token]`.
        slot_mapping_fp8: `[tokens]`, the slot of each key.
        slot_mapping_scale: `[tokens]`, the slot of each scale.

    Example:
        >>> cache, key = torch.zeros(1, 1, 1, 8).byte(), tensor([[1, 2, 3, 4]]).byte()
        >>> scale = tensor([[9]]).int()
        >>> ops.indexer_k_cache_scatter_op(key, scale, cache, tensor([0]), tensor([4]), 1)
        >>> cache.flatten().tolist()
        [1, 2, 3, 4, 9, 0, 0, 0]
    """
