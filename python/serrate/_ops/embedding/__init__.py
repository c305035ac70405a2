from serrate._ops.embedding import host_memory, index, int8, lookup

__all__ = ["host_memory", "index", "int8", "lookup"]
