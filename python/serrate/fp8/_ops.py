import math

import torch
from torch import Tensor

from serrate._core.no_derivative import op_without_derivative


def _fake_fused_cat_fp8(pe: Tensor, nope: Tensor, use_ue8m0: bool = False) -> tuple[Tensor, Tensor]:
    num_rows = math.prod(pe.shape[:-1])
    return (
        pe.new_empty(num_rows, 128, dtype=torch.float8_e4m3fn),
        pe.new_empty(num_rows, 1, dtype=torch.float32),
    )


op_without_derivative("fused_cat_fp8", _fake_fused_cat_fp8, "pe", "nope")
