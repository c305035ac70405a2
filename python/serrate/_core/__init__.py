"""What the families share: op registration, gradients, and access to PyTorch's internals."""

from serrate._core import torch_version  # noqa: F401  It refuses an old torch before any use.
