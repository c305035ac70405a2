"""Which features read which tables, and where each table's rows are. No tensor is kept here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import index

import torch

from serrate.embedding._modules.enums import EmbeddingLocation, PoolingMode
from serrate.embedding._ops.int8 import RANGE_BYTES

#: A row is updated in the registers of one block of threads.
MAX_DIM = 8192
#: Of all tables together. It is far beyond any memory, and keeps every byte's address in an int64.
MAX_ROWS = 2**48

_UNPOOLED = PoolingMode.NONE
_BUFFER_NAMES = {
    EmbeddingLocation.DEVICE: "dev",
    EmbeddingLocation.HOST: "host",
    EmbeddingLocation.MANAGED: "uvm",
    EmbeddingLocation.MANAGED_CACHING: "uvm",
}


def require(condition: bool, message: str) -> None:
    """FBGEMM's callers expect an AssertionError, and `python -O` would drop an `assert`."""
    if not condition:
        raise AssertionError(message)


class Layout:
    def __init__(
        self,
        sizes: Sequence[Sequence[int]],
        feature_table_map: Sequence[int] | None,
        pooling_mode: int,
    ) -> None:
        """`sizes` has each table's rows and width."""
        require(len(sizes) > 0, "embedding_specs must have at least one table")
        self.rows = [index(rows) for rows, _ in sizes]
        self.dims = [index(dim) for _, dim in sizes]
        for table, (rows, dim) in enumerate(zip(self.rows, self.dims, strict=True)):
            require(
                rows >= 0 and 1 <= dim <= MAX_DIM,
                f"embedding_specs[{table}] must have no negative number of rows and a width from 1 "
                f"to {MAX_DIM}, got {rows} and {dim}",
            )
        require(
            sum(self.rows) <= MAX_ROWS,
            f"embedding_specs must have at most 2^48 rows in all, got {sum(self.rows)}",
        )
        tables = range(len(sizes))
        self.table_of = [
            index(t) for t in (tables if feature_table_map is None else feature_table_map)
        ]
        require(
            set(self.table_of) == set(tables),
            "Each table must have at least one feature! feature_table_map must hold the numbers "
            f"from 0 to {len(sizes) - 1}, got {self.table_of}",
        )
        self.pooling_mode = PoolingMode(pooling_mode)
        require(
            self.pooling_mode != PoolingMode.NONE or len(set(self.dims)) == 1,
            "Mixed dimension tables only supported for pooling tables.",
        )
        self.feature_dims = self.per_feature(self.dims)
        self.dim_offsets = [0, *accumulate(self.feature_dims)]
        self.first_rows = [0, *accumulate(self.rows)]

    @property
    def is_pooled(self) -> bool:
        return self.pooling_mode is not _UNPOOLED

    def per_feature(self, per_table: Sequence[int]) -> list[int]:
        return [int(per_table[table]) for table in self.table_of]

    def shape(self, num_rows: int | None = None) -> list[int]:
        """The fields of `Shape` in `src/embedding/batch.rs`."""
        is_in_fours = all(dim % 4 == 0 for dim in self.dims)
        sizes = self.dim_offsets[-1], max(self.dims), num_rows or self.first_rows[-1]
        return [*sizes, int(is_in_fours), int(self.pooling_mode)]

    def features(self, weights: "Part", first_rows: Sequence[int] = ()) -> list[list[int]]:
        """The rows of `Field` in `src/embedding/batch.rs`."""
        fields = weights.placements, weights.offsets, self.rows, first_rows or self.first_rows
        return [self.dim_offsets, *([*self.per_feature(field), 0] for field in fields)]

    def tables(self, parts: Sequence["Part"]) -> list[list[int]]:
        """A `TableLayout` of `src/embedding/backward/storage.rs` for each table."""
        places = [field for part in parts for field in (part.placements, part.offsets)]
        unused = [[0] * len(self.rows)] * (6 - len(places))
        columns = self.first_rows[:-1], self.dims, *places, *unused
        return [[int(word) for word in table] for table in zip(*columns, strict=True)]


def without_alignment(shape: list[int]) -> list[int]:
    """The same `Layout.shape`, for results that may start anywhere."""
    *sizes, _, pooling = shape
    return [*sizes, 0, pooling]


@dataclass(frozen=True)
class Part:
    """The weights of all tables, or one of their states, back to back in each place's buffer."""

    name: str
    dtype: torch.dtype
    #: These are per table.
    shapes: list[tuple[int, ...]]
    placements: list[EmbeddingLocation]
    offsets: list[int]
    #: Of each buffer, by the name of its attribute.
    sizes: dict[str, int]

    @classmethod
    def of(
        cls,
        name: str,
        dtype: torch.dtype,
        layout: Layout,
        placements: Sequence[EmbeddingLocation],
        is_per_row: bool = False,
    ) -> "Part":
        padding = RANGE_BYTES if dtype == torch.uint8 else 0
        tables = zip(layout.rows, layout.dims, strict=True)
        shapes = [(rows,) if is_per_row else (rows, dim + padding) for rows, dim in tables]
        sizes, offsets = dict.fromkeys(_BUFFER_NAMES.values(), 0), []
        for placement, shape in zip(placements, shapes, strict=True):
            offsets.append(sizes[_BUFFER_NAMES[placement]])
            sizes[_BUFFER_NAMES[placement]] += math.prod(shape)
        by_name = {f"{name}_{buffer}": size for buffer, size in sizes.items()}
        return cls(name, dtype, list(shapes), list(placements), offsets, by_name)

    def buffer_of(self, table: int) -> str:
        return f"{self.name}_{_BUFFER_NAMES[self.placements[table]]}"
