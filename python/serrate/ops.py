"""A typed, documented function for every public op.

`serrate.ops.<name>` calls `torch.ops.serrate.<name>`, with the same argument names and defaults.
Unless its docstring says otherwise, an op runs on the CPU and the GPU, takes any strides and int32
or int64 ids, lengths and offsets, and works under `torch.compile` and `torch.export`.

The examples assume these imports:

    import torch
    from torch import tensor

    from serrate import ops
"""

from typing import TYPE_CHECKING

from serrate._core.public import FUNCTIONS

if TYPE_CHECKING:
    from serrate.embedding._ops import *
    from serrate.features._ops import *
    from serrate.fp8._ops import *
    from serrate.jagged._ops import *
    from serrate.sparse._ops import *
else:
    # Importing `serrate` has declared them all. Star imports would bring the helpers along.
    globals().update(FUNCTIONS)
    __all__ = sorted(FUNCTIONS)
