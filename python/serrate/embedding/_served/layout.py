"""Where the rows of served tables lie, in FBGEMM's layout."""

from collections.abc import Sequence
from itertools import accumulate
from operator import index
from typing import NamedTuple

import torch
from torch import Tensor

from serrate._native import embedding as native
from serrate.embedding._modules.offered import refuse, require
from serrate.embedding.enums import EmbeddingLocation, SparseType

RANGE_BYTES = native.SERVED_RANGE_BYTES
_CACHE_LINE_BYTES = 128


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def unpadded_row_size_in_bytes(
    dim: int, weight_ty: SparseType, scale_bias_size_in_bytes: int = RANGE_BYTES
) -> int:
    """Returns the bytes that a quantised table's row needs."""
    if scale_bias_size_in_bytes != RANGE_BYTES:
        refuse(scale_bias_size_in_bytes=scale_bias_size_in_bytes)
    return native.served_row_bytes(SparseType(weight_ty).as_int(), dim)


def rounded_row_size_in_bytes(
    dim: int, weight_ty: SparseType, row_alignment: int, scale_bias_size_in_bytes: int = RANGE_BYTES
) -> int:
    """Returns the distance between a quantised table's rows."""
    return round_up(
        unpadded_row_size_in_bytes(dim, weight_ty, scale_bias_size_in_bytes), row_alignment
    )


class Spec(NamedTuple):
    rows: int
    dim: int
    precision: SparseType
    location: EmbeddingLocation

    @property
    def is_mapped(self) -> bool:
        """Whether it is in the buffer that a GPU reads over the bus."""
        return self.location in (EmbeddingLocation.MANAGED, EmbeddingLocation.MANAGED_CACHING)


class Layout:
    """The tables lie in order, in the device's buffer or in the mapped one."""

    def __init__(
        self, specs: Sequence[Spec], row_alignment: int, starts_lines: bool = True
    ) -> None:
        require(index(row_alignment) > 0, f"row_alignment must be positive, got {row_alignment}")
        self.specs = specs
        self.row_bytes = [unpadded_row_size_in_bytes(each.dim, each.precision) for each in specs]
        self.strides = [round_up(size, row_alignment) for size in self.row_bytes]
        self.starts: list[int] = []
        ends = [0, 0]
        for spec, stride in zip(specs, self.strides, strict=True):
            self.starts.append(ends[spec.is_mapped])
            ends[spec.is_mapped] += round_up(
                spec.rows * stride, _CACHE_LINE_BYTES if starts_lines else 1
            )
        self.own_size, self.mapped_size = ends

    def of_features(self, table_of: Sequence[int], device: torch.device) -> dict[str, Tensor]:
        """Returns the lookup's tensors by FBGEMM's names."""
        specs = [self.specs[table] for table in table_of]
        columns = {
            "weights_placements": ([int(each.location) for each in specs], torch.int32),
            "weights_offsets": ([self.starts[table] for table in table_of], torch.int64),
            "weights_tys": ([each.precision.as_int() for each in specs], torch.uint8),
            "D_offsets": ([0, *accumulate(each.dim for each in specs)], torch.int32),
            "rows_per_table": ([each.rows for each in specs], torch.int64),
        }
        return {
            name: torch.tensor(values, dtype=dtype, device=device)
            for name, (values, dtype) in columns.items()
        }
