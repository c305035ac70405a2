"""The options of FBGEMM's features that serrate lacks, with FBGEMM's fields and defaults.

Programs build them, and name them in their own configurations, even while a feature is off. The
dataclasses must stay dataclasses, because OmegaConf takes nothing else as the type of a field.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from serrate._switch.unoffered import refuse
from serrate.embedding.enums import ParsedEnum


class CounterWeightDecayMode(IntEnum):
    """The kind of weight decay in counter-based regularisation and in CowClip."""

    NONE = 0
    L2 = 1
    DECOUPLE = 2
    ADAGRADW = 3


class LearningRateMode(IntEnum):
    """How counter-based regularisation changes the learning rate of rare ids."""

    EQUAL = -1
    TAIL_ID_LR_INCREASE = 0
    TAIL_ID_LR_DECREASE = 1
    COUNTER_SGD = 2


class GradSumDecay(IntEnum):
    """Whether counter-based regularisation decays the sum of squared gradients."""

    NO_DECAY = -1
    CTR_DECAY = 0


@dataclass(frozen=True)
class TailIdThreshold:
    """The threshold by which counter-based regularisation takes an id for rare."""

    val: float = 0
    is_ratio: bool = False


@dataclass(frozen=True)
class CounterBasedRegularizationDefinition:
    """The options of `WeightDecayMode.COUNTER`."""

    counter_weight_decay_mode: CounterWeightDecayMode = CounterWeightDecayMode.NONE
    counter_halflife: int = -1
    adjustment_iter: int = -1
    adjustment_ub: float = 1.0
    learning_rate_mode: LearningRateMode = LearningRateMode.EQUAL
    grad_sum_decay: GradSumDecay = GradSumDecay.NO_DECAY
    tail_id_threshold: TailIdThreshold = field(default_factory=TailIdThreshold)
    max_counter_update_freq: int = 1000


@dataclass(frozen=True)
class CowClipDefinition:
    """The options of `WeightDecayMode.COWCLIP`."""

    counter_weight_decay_mode: CounterWeightDecayMode = CounterWeightDecayMode.NONE
    counter_halflife: int = -1
    weight_norm_coefficient: float = 0.0
    lower_bound: float = 0.0


@dataclass(frozen=True)
class GlobalWeightDecayDefinition:
    """The options of `WeightDecayMode.DECOUPLE_GLOBAL`."""

    start_iter: int = 0
    lower_bound: float = 0.0


class StepMode(IntEnum):
    """What counts the steps of `EnsembleModeDefinition`."""

    NONE = 0
    USE_COUNTER = 1
    USE_ITER = 2


@dataclass(frozen=True)
class EnsembleModeDefinition:
    """The options of `EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD`."""

    step_ema: float = 10000
    step_swap: float = 10000
    step_start: float = 0
    step_ema_coef: float = 0.6
    step_mode: StepMode = StepMode.USE_ITER


@dataclass(frozen=True)
class EmainplaceModeDefinition:
    """The options of `EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD`."""

    step_ema: float = 10
    step_start: float = 0
    step_ema_coef: float = 0.6


@dataclass(frozen=True)
class UserEnabledConfigDefinition:
    """The options in the split module's `extra_optimizer_config`."""

    use_rowwise_bias_correction: bool = False
    use_writeback_bwd_prehook: bool = False
    writeback_first_feature_only: bool = False
    precompute_writeback: bool = False


@dataclass
class RESParams:
    """The options of raw embedding streaming. TorchRec builds them even while that is off."""

    res_server_port: int = 0
    res_store_shards: int = 1
    table_names: list[str] = field(default_factory=list)
    table_offsets: list[int] = field(default_factory=list)
    table_sizes: list[int] = field(default_factory=list)
    res_chunk_size: int = 500_000
    res_num_consumers: int = 8
    res_num_uvm_hit_copy_threads: int = 4
    res_num_hbm_copy_threads: int = 4
    res_enabled_tables: list[str] = field(default_factory=list)
    enable_hbm_streaming: bool = False
    res_hbm_drain_interval: int = 1
    res_use_copy_done_token: bool = False


class MultiPassPrefetchConfig(NamedTuple):
    """The options of prefetching in several passes. A table that is given them raises."""

    num_passes: int = 12
    min_splitable_pass_size: int = 6 * 2**20


@dataclass(frozen=True)
class TBEStatsReporterConfig:
    """How often a table reports its statistics. A table raises if the interval is positive."""

    interval: int = -1

    def create_reporter(self) -> None:
        if self.interval > 0:
            refuse("a positive interval", "reports of statistics")


@dataclass(frozen=True)
class StdLogStatsReporterConfig(TBEStatsReporterConfig):
    """The same options, for FBGEMM's reporter that writes to the log."""


class BackendType(ParsedEnum):
    """Where FBGEMM's key-value tables keep their rows."""

    SSD = 0
    DRAM = 1
    PS = 2
    DRAM_SSD = 3
