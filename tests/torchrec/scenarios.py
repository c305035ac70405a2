"""The ways in which the tests use TorchRec. Each is a small DLRM with four tables."""

from dataclasses import dataclass

NUM_STEPS = 6
#: A checkpoint holds the state after this many steps.
SAVED_STEPS = 3
#: After a scenario's name: the same training in PyTorch's own tables, without sharding.
TWIN = " (twin)"

DP, TW, RW, CW = "data_parallel", "table_wise", "row_wise", "column_wise"
TWRW, TWCW, GRID = "table_row_wise", "table_column_wise", "grid_shard"
MIXED = TW, RW, DP, CW
SGD, ADAGRAD, ROWWISE, ADAM = "EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD", "ADAM"
IN_HOST_MEMORY, CACHING = "fused_uvm", "fused_uvm_caching"


@dataclass(frozen=True)
class Scenario:
    #: For all tables or for each. Else "planned", or "unsharded" for no DistributedModelParallel.
    sharding: str | tuple[str, ...]
    #: Of the fused tables, which are all but the data-parallel ones.
    optimizer: str = ROWWISE
    #: A key of `torchrec_model.SPARSE_ARCHES`.
    module: str = "bags"
    #: The batch size differs between the ranks, or between the features.
    is_unequal: bool = False
    is_variable: bool = False
    pooling: str = "SUM"
    table_type: str = "FP32"
    message_type: str = "FP32"
    is_weighted: bool = False
    is_deduplicated: bool = False
    #: The sharder gets the optimizer, instead of `apply_optimizer_in_backward`.
    has_fused_params: bool = False
    is_built_on_meta: bool = True
    is_pipelined: bool = False
    is_saved: bool = False
    #: Of the fused tables. TorchRec tells them apart on a GPU only.
    kernel: str = "fused"

    @property
    def prefetches(self):
        return self.is_pipelined and self.kernel == CACHING

    @property
    def shardings(self):
        return (self.sharding,) * 4 if isinstance(self.sharding, str) else self.sharding

    @property
    def has_twin(self):
        """Whether PyTorch's tables and optimizers do the same arithmetic."""
        return not (
            self.sharding in ("unsharded", "planned")
            # Each column shard has a state of its own.
            or (self.optimizer == ROWWISE and CW in self.shardings)
            # PyTorch's also moves the rows that were not looked up.
            or self.optimizer == ADAM
            # Each rank hands out its own rows.
            or self.module.startswith("managed")
            # PyTorch's bags take weights only for a sum.
            or (self.is_weighted and self.pooling == "MEAN")
            or (self.table_type, self.message_type) != ("FP32", "FP32")
        )

    @property
    def runs_on_fbgemms_cpu(self):
        return not (
            self.optimizer == ADAM
            # Its scaled FP8 codec needs a GPU.
            or self.message_type == "FP8"
            # It has no CPU kernel for jagged_unique_indices, or for reset_weight_momentum.
            or self.is_deduplicated
            or (self.module.startswith("managed") and self.optimizer == ROWWISE)
            # There, its dense module always pools, and takes every batch for one of a fixed size.
            or (DP in self.shardings and (self.module == "sequences" or self.is_variable))
            # Its permute_1D_sparse_data has no gradient, so these tables would not train.
            or (self.module == "sequences" and self.is_variable)
        )


SCENARIOS = {
    "data-parallel": Scenario(DP),
    "table-wise": Scenario(TW),
    "row-wise": Scenario(RW),
    "column-wise": Scenario(CW),
    "table-row-wise": Scenario(TWRW),
    "table-column-wise": Scenario(TWCW, SGD),
    "grid": Scenario(GRID, SGD),
    "mixed": Scenario(MIXED, is_saved=True),
    "planned": Scenario("planned"),
    "mixed, SGD": Scenario(MIXED, SGD),
    "pipelined fused": Scenario(TW, is_pipelined=True),
    "pipelined dense": Scenario(DP, is_pipelined=True),
    "pipelined mixed": Scenario(MIXED, is_pipelined=True),
    "built on the device": Scenario(MIXED, SGD, has_fused_params=True, is_built_on_meta=False),
    "Adagrad": Scenario(MIXED, ADAGRAD, is_saved=True),
    "Adam": Scenario(MIXED, ADAM),
    "float16 tables": Scenario((TW, RW, TW, CW), table_type="FP16", has_fused_params=True),
    "weighted": Scenario(MIXED, SGD, is_weighted=True),
    "mean": Scenario((TW, TW, DP, CW), SGD, pooling="MEAN"),
    "mean, row-wise": Scenario(RW, pooling="MEAN"),
    "mean, row-wise and weighted": Scenario(RW, pooling="MEAN", is_weighted=True),
    # Gloo cannot gather the unequal gradients of pooled row-wise tables.
    "unequal batches": Scenario((TW, TW, DP, CW), SGD, is_unequal=True),
    "variable batches": Scenario((TW, RW, TW, CW), SGD, is_variable=True),
    "variable batches, dense": Scenario(MIXED, SGD, is_variable=True),
    "variable batches, unequal": Scenario((TW, TW, TW, CW), SGD, is_unequal=True, is_variable=True),
    "variable batches, weighted": Scenario(TW, is_variable=True, is_weighted=True),
    "variable batches, mean": Scenario(TW, is_variable=True, pooling="MEAN"),
    "sequences": Scenario((TW, RW, TW, CW), SGD, "sequences", is_pipelined=True),
    "sequences, row-wise": Scenario(RW, ROWWISE, "sequences", is_unequal=True, is_saved=True),
    "sequences, dense": Scenario(DP, ROWWISE, "sequences"),
    "sequences, deduplicated": Scenario(MIXED, SGD, "sequences", is_deduplicated=True),
    "sequences, variable batches": Scenario(RW, ROWWISE, "sequences", is_variable=True),
    "position weights": Scenario((TW, TW, DP, CW), SGD, "position weights"),
    "regrouped": Scenario(MIXED, SGD, "regrouped"),
    "managed collisions": Scenario(RW, SGD, "managed bags"),
    "managed collisions, sequences": Scenario(RW, SGD, "managed sequences"),
    "managed collisions, state": Scenario(RW, ROWWISE, "managed bags"),
    "float16 messages": Scenario(MIXED, SGD, message_type="FP16"),
    "bfloat16 messages": Scenario(MIXED, SGD, message_type="BF16"),
    "INT8 messages": Scenario((TW, TW, DP, CW), SGD, message_type="INT8"),
    "FP8 messages": Scenario((TW, TW, DP, CW), SGD, message_type="FP8"),
    "MX4 messages": Scenario((TW, TW, DP, CW), SGD, message_type="MX4"),
    "host memory": Scenario(MIXED, has_fused_params=True, kernel=IN_HOST_MEMORY),
    "cached": Scenario(MIXED, ADAGRAD, has_fused_params=True, is_saved=True, kernel=CACHING),
    "cached, Adam": Scenario(MIXED, ADAM, has_fused_params=True, kernel=CACHING),
    "cached and prefetched": Scenario(TW, has_fused_params=True, is_pipelined=True, kernel=CACHING),
    "cached sequences": Scenario(RW, SGD, "sequences", has_fused_params=True, kernel=CACHING),
    "unsharded": Scenario("unsharded"),
    "unsharded, variable batches": Scenario("unsharded", is_variable=True),
    "unsharded fused": Scenario("unsharded", SGD, "fused bags"),
    "unsharded sequences": Scenario("unsharded", ROWWISE, "sequences"),
    "unsharded position weights": Scenario("unsharded", ROWWISE, "position weights"),
}


def part_of(whole, corner, shape):
    return whole[tuple(slice(at, at + size) for at, size in zip(corner, shape, strict=True))]
