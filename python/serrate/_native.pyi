from collections.abc import Sequence
from typing import Any

VERSION: str
CUDA_VERSION: str
CUDA_ARCHITECTURES: str

def schemas() -> dict[str, str]: ...
def implement(namespace: str, name: str) -> None: ...

class embedding:
    DESCRIPTOR_WORDS: int
    RANGE_BYTES: int
    SERVED_RANGE_BYTES: int
    WAYS: int
    MAX_SETS: int
    MAX_DIM: int
    MAX_KEYED_ENTRIES: int
    STEP_LEN: int
    LEARNING_RATE: int
    MAX_GRADIENT: int

    @staticmethod
    def optimizers() -> dict[str, dict[str, Any]]: ...
    @staticmethod
    def step_of(optimizer: str, learning_rate: float, args: object) -> list[float]: ...
    @staticmethod
    def lay_out(
        specs: Sequence[tuple[int, int, int]],
        feature_table_map: Sequence[int] | None,
        *,
        precision: int,
        optimizer: str,
        states_on_host: bool,
        is_pooled: bool,
        is_separate: bool,
    ) -> dict[str, Any]: ...
    @staticmethod
    def served_row_bytes(precision: int, dim: int) -> int: ...
    @staticmethod
    def cache_set(row: int, num_sets: int) -> int: ...
    @staticmethod
    def force_lookup_plan(
        *,
        bags_per_block: int | None = None,
        tiles_shift: int | None = None,
        rows_in_flight: int | None = None,
    ) -> None: ...
