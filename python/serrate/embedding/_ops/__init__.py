from serrate.embedding._ops import cache, host_memory, index, int8, lookup

__all__ = ["cache", "host_memory", "index", "int8", "lookup"]
