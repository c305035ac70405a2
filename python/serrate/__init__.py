"""Fast PyTorch ops for sparse and jagged data.

Importing this package registers every op as `torch.ops.serrate.<name>`, and `serrate.ops` has a
documented function for each. `serrate.nn` and `serrate.optim` train embedding tables. After
`install()`, the same kernels also answer to FBGEMM's, TensorRT-LLM's and RecIS's names.
"""

from serrate import _core, _native, embedding, features, fp8, jagged, sparse  # noqa: F401

# isort: split
# These need every op to be declared.
from serrate import _format_1, nn, ops, optim  # noqa: F401
from serrate._switch import install
from serrate._switch.routes import routes

__all__ = [
    "embedding",
    "features",
    "fp8",
    "install",
    "jagged",
    "library_path",
    "nn",
    "ops",
    "optim",
    "routes",
    "sparse",
]
__version__: str = _native.VERSION


def library_path() -> str:
    """Returns the shared library that registers our ops as it loads. It needs no Python."""
    return _native.__file__
