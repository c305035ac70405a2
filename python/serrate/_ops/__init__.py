"""Registers every op, with its fake kernel and its gradient. One module per family."""

from serrate._ops import embedding, features, fp8, jagged, sparse

__all__ = ["embedding", "features", "fp8", "jagged", "sparse"]
