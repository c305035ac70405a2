"""A module's tables as Rust lays them out. No tensor is kept here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from serrate._native import embedding as native
from serrate.embedding._modules.offered import FLOATS
from serrate.embedding._modules.ops import LayoutArgs
from serrate.embedding.enums import (
    BoundsCheckMode,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    SparseType,
)

PART_NAMES = "weights", "momentum1", "momentum2"


@dataclass(frozen=True)
class TablesConfig:
    """All that a layout follows from. A pickled module stores these fields, by name."""

    #: The rows, the width and the location of each table.
    specs: Sequence[tuple[int, int, EmbeddingLocation]]
    feature_table_map: Sequence[int] | None
    precision: SparseType
    pooling_mode: PoolingMode
    bounds_check_mode: BoundsCheckMode
    #: The dense module has none.
    optimizer: EmbOptimType | None = None
    states_on_host: bool = False
    enforce_hbm: bool = False


class Keys(NamedTuple):
    """Numbers the rows of some tables in turn."""

    #: The key of each table's first row, or -1 for a table that is left out.
    first_keys: list[int]
    num_rows: int
    descriptors: list[int]


class Part(NamedTuple):
    """The weights of all tables, or one of their states, back to back in two buffers."""

    name: str
    dtype: torch.dtype
    #: Each table has an entry in these three.
    locations: list[EmbeddingLocation]
    starts: list[int]
    shapes: list[list[int]]
    device_size: int
    host_size: int

    @classmethod
    def of(cls, name: str, precision: int, locations: list[int], **others: Any) -> "Part":
        dtype = SparseType.from_int(precision).as_dtype()
        return cls(name, dtype, [*map(EmbeddingLocation, locations)], **others)

    @property
    def sizes(self) -> dict[str, int]:
        """The elements in each of FBGEMM's three buffers, by the name of its attribute."""
        sizes = dict.fromkeys((f"{self.name}_{each}" for each in ("dev", "host", "uvm")), 0)
        return sizes | {self.device_buffer: self.device_size, self.host_buffer: self.host_size}

    @property
    def device_buffer(self) -> str:
        return f"{self.name}_dev"

    @property
    def host_buffer(self) -> str:
        return f"{self.name}_{'host' if EmbeddingLocation.HOST in self.locations else 'uvm'}"

    def buffer_of(self, table: int) -> str:
        is_on_device = self.locations[table] == EmbeddingLocation.DEVICE
        return self.device_buffer if is_on_device else self.host_buffer


class Layout:
    def __init__(self, config: TablesConfig, separate_for: str | None = None) -> None:
        """With the name of an optimizer, each table and each of its states is a tensor."""
        self.config, self.is_pooled = config, config.pooling_mode != PoolingMode.NONE
        fields = native.lay_out(
            config.specs,
            config.feature_table_map,
            precision=config.precision.as_int(),
            optimizer=separate_for or (config.optimizer or EmbOptimType.NONE).name,
            states_on_host=config.states_on_host,
            is_pooled=self.is_pooled,
            is_separate=separate_for is not None,
        )
        self.rows: list[int] = fields["rows"]
        self.dims: list[int] = fields["dims"]
        self.table_of: list[int] = fields["table_of"]
        self.dim_offsets: list[int] = fields["dim_offsets"]
        self.max_dim: int = fields["max_dim"]
        self.max_rows_in_turn: int = fields["max_rows_in_turn"]
        self.is_in_fours: bool = fields["is_in_fours"]
        self.feature_dims = self.per_feature(self.dims)
        self.keys, self.cache_keys = Keys(**fields["keys"]), Keys(**fields["cache_keys"])
        self.parts = [Part.of(PART_NAMES[n], **part) for n, part in enumerate(fields["parts"])]

    def per_feature(self, per_table: Sequence[int]) -> list[int]:
        return [int(per_table[table]) for table in self.table_of]

    def precision_of(self, dtype: torch.dtype) -> SparseType | None:
        """The precision of these tables once they have been cast, if they can have that dtype."""
        alike = FLOATS if self.config.precision in FLOATS else [self.config.precision]
        return next((each for each in alike if each.as_dtype() == dtype), None)

    def for_dtype(self, dtype: torch.dtype) -> "Layout":
        """The layout of the same tables after a cast, which changes the size of their rows."""
        if (precision := self.precision_of(dtype)) is None:
            name = str(dtype).removeprefix("torch.")
            raise RuntimeError(
                f"the weights of {self.config.precision.name} tables must not be {name}"
            )
        is_same = precision == self.config.precision
        return self if is_same else Layout(replace(self.config, precision=precision))

    @torch.inference_mode(False)
    def on_device(
        self,
        device: torch.device,
        keys: Keys | None = None,
        upload: Callable[..., torch.Tensor] = torch.tensor,
    ) -> LayoutArgs:
        """By default, the keys number the rows of all tables."""
        keys = keys or self.keys
        descriptors = upload(keys.descriptors, device=device)
        return LayoutArgs(
            descriptors=descriptors.view(-1, native.DESCRIPTOR_WORDS),
            dim_offsets=upload(self.dim_offsets, device=device),
            precision=self.config.precision.as_int(),
            total_dim=self.dim_offsets[-1],
            max_dim=self.max_dim,
            num_rows=keys.num_rows,
            max_rows_in_turn=self.max_rows_in_turn,
            is_in_fours=self.is_in_fours,
        )
