from serrate._ops.embedding import cache, host_memory, index, int8, lookup, training

__all__ = ["cache", "host_memory", "index", "int8", "lookup", "training"]
