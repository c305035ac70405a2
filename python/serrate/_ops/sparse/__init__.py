"""The sparse ops, with which TorchRec moves features."""

from serrate._ops.sparse import columns, ids, rows, segments

__all__ = ["columns", "ids", "rows", "segments"]
