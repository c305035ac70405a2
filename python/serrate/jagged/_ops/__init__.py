"""The jagged ops. Every gradient is made of ops that have gradients, so any order works.

Offsets come back from an op as the same objects, which is for Python to do and not for a kernel.
"""

from serrate.jagged._ops import convert, elementwise, matmul, mixed, offsets, select

__all__ = ["convert", "elementwise", "matmul", "mixed", "offsets", "select"]
