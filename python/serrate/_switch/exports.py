"""Keeps serrate's private ops out of a program that calls upstream's, so that it loads without us.

`run_decompositions()` replaces each composite op by its parts. Under upstream's name, an op stays
whole instead, or becomes what upstream makes of it.
"""

from typing import Any

import torch

from serrate._core.registry import COMPOSITE, Op
from serrate._core.torch_internals import is_below_autograd, schema_of, set_traced_decomposition


def _to_padded_dense(*args: Any) -> Any:
    return torch.ops.fbgemm.jagged_to_padded_dense_forward.default(*args)


def _to_jagged(dense: Any, offsets: Any, *total: Any) -> Any:
    return torch.ops.fbgemm.dense_to_jagged_forward.default(dense, offsets, *total), offsets


# FBGEMM's other `_forward` ops have no gradient, so its own exports keep their parents.
_DECOMPOSITIONS = {
    "fbgemm::jagged_to_padded_dense": _to_padded_dense,
    "fbgemm::dense_to_jagged": _to_jagged,
}


def keep_upstreams_name(namespace: str, op: Op) -> None:
    overload = getattr(getattr(torch.ops, namespace), op.name).default
    schema = schema_of(overload)
    has_tensors = any("Tensor" in str(result.type) for result in schema.returns)
    # PyTorch cannot keep a composite op that writes.
    if op.is_native or COMPOSITE not in op.python_kernels or schema.is_mutable or not has_tensors:
        return
    composite, upstreams = op.python_kernels[COMPOSITE], _DECOMPOSITIONS.get(schema.name)

    def decompose(*args: Any) -> Any:
        if torch.compiler.is_exporting():
            if upstreams:
                return upstreams(*args)
            if _is_recording_the_graph():
                return NotImplemented
        return composite(*args)

    set_traced_decomposition(overload, decompose)


def _is_recording_the_graph() -> bool:
    """Autograd and the fake tensors ask for the parts too, and cannot handle a refusal."""
    # This import is slow unless tracing has begun.
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return is_below_autograd() and get_proxy_mode() is not None
