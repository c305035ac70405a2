"""A *term* is the gradient that one backward pass gives some tables, before its rows are summed.

It is the gradient of a lookup's output, and an entry for each id. An entry's key is its row,
numbered through all tables. Its source is the vector of that gradient at which its bag's begins,
and a factor. `csrc/embedding/batch/entries.cuh` has the format.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from serrate.nn._ops import Entries

#: Vectors are numbered by 32 bits without a sign, which an int32 tensor holds.
_LOW_WORD = 2**32 - 1


class Term(NamedTuple):
    keys: Tensor
    sources: Tensor
    gradient: Tensor

    @classmethod
    def of_dense(cls, gradient: Tensor, vector_width: int, key_dtype: torch.dtype) -> "Term":
        """Takes one table's whole gradient, in which a row of zeros counts as not looked up."""
        num_rows, dim = gradient.shape
        rows = torch.arange(num_rows, device=gradient.device)
        keys = rows.to(key_dtype).where(gradient.any(1), num_rows)
        vectors = (rows * (dim // vector_width)).int()
        return cls(keys, vectors, readable(gradient.contiguous(), vector_width))

    @classmethod
    def joined(cls, terms: Sequence["Term"], vector_width: int) -> "Term":
        """The result has a flat gradient of its own, and its entries are not in runs."""
        terms = [term.compact(vector_width) for term in terms]
        sizes = (term.gradient.numel() // vector_width for term in terms)
        has_factors = any(term.has_factors for term in terms)
        sources = [
            _packed((term.vectors() + start).int(), term.factors() if has_factors else None)
            for term, start in zip(terms, accumulate(sizes, initial=0), strict=False)
        ]
        gradient = torch.cat([term.gradient.view(-1) for term in terms])
        return cls(torch.cat([term.keys for term in terms]), torch.cat(sources), gradient)

    @property
    def entries(self) -> Entries:
        return Entries(self.keys, self.sources)

    @property
    def has_factors(self) -> bool:
        return self.sources.dtype == torch.int64

    def vectors(self) -> Tensor:
        return self.sources.long() & _LOW_WORD

    def factors(self) -> Tensor:
        if self.has_factors:
            return self.sources.view(torch.float32)[1::2]
        return self.gradient.new_ones(1, dtype=torch.float32).expand(len(self.keys))

    def scaled(self, factors: Tensor | float) -> "Term":
        vectors = self.sources.view(torch.int32)[::2] if self.has_factors else self.sources
        return self._replace(sources=_packed(vectors, self.factors() * factors))

    def without(self, is_dropped: Tensor, no_key: int) -> "Term":
        """Whole runs must be dropped or kept, or the result would not be in runs."""
        return self._replace(keys=self.keys.masked_fill(is_dropped, no_key))

    def renumbered(self, old_bounds: Tensor, new_bounds: Tensor) -> "Term":
        """Takes the first key of each table, before and after some have grown."""
        tables = torch.bucketize(self.keys, old_bounds[1:], right=True)
        return self._replace(keys=self.keys + (new_bounds - old_bounds)[tables])

    def compact(self, vector_width: int) -> "Term":
        """Closes the gaps between the rows of a gradient that is a slice of a wider one."""
        if self.gradient.is_contiguous():
            return self
        stride = self.gradient.stride(0) // vector_width
        width = self.gradient.shape[1] // vector_width
        vectors = self.vectors()
        moved = self._with_vectors(vectors // stride * width + vectors % stride)
        return moved._replace(gradient=self.gradient.contiguous())

    def in_elements(self, vector_width: int) -> "Term":
        """Makes every vector one element."""
        compact = self.compact(vector_width)
        return compact._with_vectors(compact.vectors() * vector_width)

    def _with_vectors(self, vectors: Tensor) -> "Term":
        factors = self.factors() if self.has_factors else None
        return self._replace(sources=_packed(vectors.int(), factors))


def readable(gradient: Tensor, vector_width: int) -> Tensor:
    """Copies an output's gradient unless the kernels can read it in vectors where it is."""
    (num_rows, width), (stride, step) = gradient.shape, gradient.stride()
    is_readable = (
        step == 1
        and stride >= width
        and stride % vector_width == 0
        and stride * num_rows <= vector_width << 32
        and gradient.data_ptr() % (vector_width * gradient.element_size()) == 0
    )
    return gradient if is_readable else gradient.new_empty(gradient.shape).copy_(gradient)


def _packed(vectors: Tensor, factors: Tensor | None) -> Tensor:
    if factors is None:
        return vectors
    return torch.stack([vectors, factors.view(torch.int32)], 1).view(torch.int64).view(-1)
