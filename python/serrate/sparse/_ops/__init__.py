"""The sparse ops, with which TorchRec moves features."""

from serrate.sparse._ops import columns, ids, rows, segments

__all__ = ["columns", "ids", "rows", "segments"]
