"""FBGEMM's enums. Its own members are accepted wherever these are, and compare equal to them."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Any, NamedTuple, TypeVar

import torch

_Member = TypeVar("_Member", bound="ParsedEnum")


class ParsedEnum(IntEnum):
    """Configuration files spell its members in lower case."""

    @classmethod
    def str_values(cls) -> list[str]:
        return [member.name.lower() for member in cls]

    @classmethod
    def from_str(cls: type[_Member], key: str) -> _Member:
        if key not in cls.str_values():
            raise ValueError(f"{cls.__name__} must be one of {cls.str_values()}, got {key!r}")
        return cls[key.upper()]


class PoolingMode(ParsedEnum):
    """What a lookup makes of the rows of a bag: their sum, their mean, or a row for each id."""

    SUM = 0
    MEAN = 1
    NONE = 2

    def do_pooling(self) -> bool:
        return self != PoolingMode.NONE


class EmbeddingLocation(ParsedEnum):
    """Where a table lives.

    `DEVICE` is the GPU's memory, and `HOST` is for a module on the CPU. `MANAGED` is host memory
    that the GPU reads over the bus, and `MANAGED_CACHING` is the same behind the row cache.
    """

    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4

    @classmethod
    def from_device_and_clf(
        cls, device: torch.device, cache_load_factor: float
    ) -> "EmbeddingLocation":
        """Returns where a table goes if `device` is to hold that share of its rows."""
        if not 0 <= cache_load_factor <= 1:
            raise ValueError(f"cache_load_factor must be from 0 to 1, got {cache_load_factor}")
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"device must be the CPU or a GPU, got {device}")
        if device.type == "cpu":
            return cls.HOST
        if cache_load_factor == 0:
            return cls.MANAGED
        return cls.DEVICE if cache_load_factor == 1 else cls.MANAGED_CACHING


class ComputeDevice(IntEnum):
    """The kind of device on which a table is looked up and trained."""

    CPU = 0
    CUDA = 1
    MTIA = 2

    @classmethod
    def get_available(cls) -> "ComputeDevice":
        return cls.CUDA if torch.cuda.is_available() else cls.CPU


class BoundsCheckMode(IntEnum):
    """What an id outside its table leads to.

    `FATAL` raises, and waits for the GPU to do so. `WARNING` takes the id for padding, and warns on
    a later call. `IGNORE` and `NONE` take it for row 0. The `V2_` modes are the same.
    """

    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    V2_IGNORE = 4
    V2_WARNING = 5
    V2_FATAL = 6


class WeightDecayMode(IntEnum):
    """How row-wise Adagrad decays a row: through its gradient (`L2`), or directly (`DECOUPLE`)."""

    NONE = 0
    L2 = 1
    DECOUPLE = 2
    COUNTER = 3
    COWCLIP = 4
    DECOUPLE_GLOBAL = 5


class _SharedEnum(Enum):
    """A member equals its namesake in another enum of the same name."""

    def __eq__(self, other: object) -> bool:
        return type(other).__name__ == type(self).__name__ and vars(other)["_name_"] == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    @classmethod
    def _missing_(cls, value: object) -> Any:
        return next((member for member in cls if member == value), None)


class CacheAlgorithm(_SharedEnum):
    """Which row the cache gives up: the least recently used one, or the least often used."""

    LRU = 0
    LFU = 1


class UVMCacheStatsIndex(IntEnum):
    """The position of each count in the result of `get_uvm_cache_stats`."""

    num_calls = 0
    num_requested_indices = 1
    num_unique_indices = 2
    num_unique_misses = 3
    num_conflict_unique_misses = 4
    num_conflict_misses = 5


class RecordCacheMetrics(NamedTuple):
    """Whether a module counts its cache's misses in total, and for each feature."""

    record_cache_miss_counter: bool
    record_tablewise_cache_miss: bool


class EmbOptimType(_SharedEnum):
    """FBGEMM's fused optimizers. `docs/reference/training.md` has the formulas of ours."""

    SGD = "sgd"
    EXACT_SGD = "exact_sgd"
    LAMB = "lamb"
    ADAM = "adam"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    LARS_SGD = "lars_sgd"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    ROWWISE_RMSPROP_AR = "row_wise_rmsprop_ar"
    SHAMPOO = "shampoo"
    SHAMPOO_V2 = "shampoo_v2"
    MADGRAD = "madgrad"
    EXACT_ROWWISE_WEIGHTED_ADAGRAD = "exact_row_wise_weighted_adagrad"
    ENSEMBLE_ROWWISE_ADAGRAD = "ensemble_row_wise_adagrad"
    EMAINPLACE_ROWWISE_ADAGRAD = "ema_in_place_row_wise_adagrad"
    NONE = "none"

    def __str__(self) -> str:
        return self.value


OptimType = EmbOptimType


@dataclass(frozen=True)
class QuantizationConfig:
    config: dict[str, Any] = field(default_factory=dict)

    def get(self, name: str) -> Any:
        return self.config.get(name, -1)


class SparseType(_SharedEnum):
    """The precision of a table, a cache or an output."""

    FP32 = "fp32"
    FP16 = "fp16"
    FP8 = "fp8"
    NFP8 = "nfp8"
    INT8 = "int8"
    INT4 = "int4"
    INT2 = "int2"
    BF16 = "bf16"
    MX4 = "mx4"

    def __str__(self) -> str:
        return self.value

    def as_int(self) -> int:
        return list(_FORMATS).index(self)

    @staticmethod
    def from_int(ty: int) -> "SparseType":
        if ty not in range(len(_FORMATS)):
            raise ValueError(f"Unsupported sparse type: {ty}")
        return list(_FORMATS)[ty]

    def as_dtype(self) -> torch.dtype:
        return _FORMATS[self][0]

    @staticmethod
    def from_dtype(dtype: torch.dtype, is_mx: bool = False) -> "SparseType":
        if dtype in (torch.int8, torch.uint8):
            return SparseType.MX4 if is_mx else SparseType.INT8
        for member, (member_dtype, _) in _FORMATS.items():
            if member_dtype == dtype:
                return member
        raise ValueError(f"Unsupported sparse dtype: {dtype}")

    def bit_rate(self) -> int:
        return _FORMATS[self][1]

    def align_size(self) -> int:
        """Returns how many elements fill four bytes."""
        return 32 // self.bit_rate()

    def is_float(self) -> bool:
        return "F" in self.name

    def default_config(self) -> QuantizationConfig:
        fp8 = {"exponent_bits": 4, "exponent_bias": 7, "max_position": 240.0}
        return QuantizationConfig(fp8 if self is SparseType.FP8 else {})


# The dtype and the bits of each, in the order of their codes.
_FORMATS = {
    SparseType.FP32: (torch.float32, 32),
    SparseType.FP16: (torch.float16, 16),
    SparseType.INT8: (torch.uint8, 8),
    SparseType.INT4: (torch.quint4x2, 4),
    SparseType.INT2: (torch.quint2x4, 2),
    SparseType.BF16: (torch.bfloat16, 16),
    SparseType.FP8: (torch.uint8, 8),
    SparseType.MX4: (torch.uint8, 4),
    SparseType.NFP8: (torch.float8_e4m3fn, 8),
}
