"""Tables behind the row cache train as they do without it. On the CPU the cache works alike."""

import copy
import io
import logging
import random
from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from serrate.embedding import (
    CacheAlgorithm,
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    SparseType,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from tests.support import assert_same_bits, forbidding_syncs, raises
from tests.training_support import (
    FUSED,
    Batch,
    Model,
    assert_close,
    every_pooling,
    gradient_for,
    specs,
    split,
    step,
    values_of,
)

DEVICE, MANAGED, CACHED = list(EmbeddingLocation)[:3]
MIXED, DIMS, ROWS = [CACHED, DEVICE, CACHED, MANAGED], [8, 16, 132, 4], 150
FP32, FP16, BF16, INT8 = SparseType.FP32, SparseType.FP16, SparseType.BF16, SparseType.INT8
every_algorithm = pytest.mark.parametrize("algorithm", CacheAlgorithm, ids=lambda each: each.name)


def cached(device, optimizer=OptimType.ADAM, dims=DIMS, locations=MIXED, **options):
    return split(dims, device, optimizer, ROWS, locations, **{"cache_sets": 1} | options)


def pair(device, optimizer=OptimType.ADAM, dims=DIMS, **options):
    """A module with a cache, and its twin with every table on the device."""
    twin = cached(device, optimizer, dims, [DEVICE] * len(dims), **options)
    return cached(device, optimizer, dims, **options), twin


def one_table(device, **options):
    return cached(device, dims=[4], locations=[CACHED], **options)


def bag(module, ids):
    ids = torch.tensor(ids, dtype=torch.int64)
    return Batch(ids, torch.tensor([0, len(ids)])).to(module.current_device)


def held(module):
    return set(module.lxu_cache_state.flatten().tolist()) - {-1}


def learned(module):
    return [module.split_embedding_weights(), module.split_optimizer_states()]


def train_alike(modules, num_steps=3, **options):
    for _ in range(num_steps):
        batch = Batch.random(modules[0], **options)
        assert_same_bits(*(step(module, batch) for module in modules))


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class User:
    """Does things to a module in a seeded order, and notes all that it answers."""

    def __init__(self, module, seed, streams):
        self.module, self.random, self.streams = module, random.Random(seed), streams
        self.queued, self.unfinished, self.checkpoints, self.answers = [], [], [], []
        torch.manual_seed(seed)

    def run(self, num_actions):
        often = [self.prefetch, self.forward, self.backward, self.step] * 3 + [self.evaluate]
        rarely = [self.flush, self.save, self.load, self.write, self.look, self.clone]
        for _ in range(num_actions):
            self.random.choice(often * 2 + rarely)()
        return self.answers, learned(self.module)

    def batch(self):
        """Of a few rows, or of far more than a set holds. Some ids are padding, or out of range."""
        size, sizes = self.random.choice([0, 1, 3, 40]), None
        if self.module.pooling_mode != PoolingMode.NONE and self.random.random() < 0.2:
            sizes = [
                [self.random.randrange(9) for _ in "ab"] for _ in self.module.feature_table_map
            ]
        batch = Batch.random(self.module, size, 5, self.random.random() < 0.3, sizes)
        batch.ids[3::17], batch.ids[5::41] = -1, ROWS
        return batch

    def prefetch(self):
        self.queued.append(batch := self.batch())
        stream = self.random.choice(self.streams)
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream())
            batch.ids.record_stream(stream), batch.offsets.record_stream(stream)
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            if stream is not None:
                torch.cuda._sleep(1_000_000)
            self.module.prefetch(batch.ids, batch.offsets, None, batch.batch_sizes)

    def forward(self):
        batch = self.queued.pop(0) if self.queued else self.batch()
        if batch.weights is not None:
            batch.weights.requires_grad_()
        self.unfinished.append((batch.through(self.module), batch.weights))
        self.answers.append(self.unfinished[-1][0].detach())

    def backward(self):
        if self.unfinished:
            output, weights = self.unfinished.pop(self.random.randrange(len(self.unfinished)))
            output.backward(gradient_for(output))
            self.answers.append(None if weights is None else weights.grad)

    def step(self):
        self.forward()
        self.backward()

    def evaluate(self):
        with torch.inference_mode():
            self.answers.append(self.batch().through(self.module))

    def flush(self):
        self.random.choice([self.module.flush, self.module.reset_cache_states])()

    def save(self):
        self.checkpoints.append(copy.deepcopy(self.module.state_dict()))

    def load(self):
        if self.checkpoints:
            self.module.load_state_dict(self.random.choice(self.checkpoints))
            # Autograd refuses a gradient that needs the rows from before the load.
            self.unfinished = [each for each in self.unfinished if each[1] is None]

    def write(self):
        tables = self.module.split_embedding_weights
        states = self.module.split_optimizer_states
        for view in self.random.choice([tables, lambda: states()[0] if states() else []])():
            view.mul_(0.5)

    def look(self):
        self.answers.append(copy.deepcopy(learned(self.module)))

    def clone(self):
        self.module, self.unfinished = self.random.choice([copy.deepcopy, saved])(self.module), []


def assert_any_use_agrees(modules, seed):
    is_cuda = modules[0].current_device.type == "cuda"
    streams = [None, *(torch.cuda.Stream() if is_cuda else None for _ in range(2))]
    assert_same_bits(*(User(module, seed, streams).run(120) for module in modules))


@pytest.mark.filterwarnings("ignore:an earlier batch")
class TestBitForBit:
    @every_algorithm
    @pytest.mark.parametrize("optimizer", FUSED, ids=str)
    def test_every_optimizer(self, optimizer, algorithm, device):
        seed = 2 * FUSED.index(optimizer) + algorithm.value
        options = {"cache_algorithm": algorithm, "cache_sets": seed % 3 + 1}
        modules = pair(device, optimizer, feature_table_map=[2, 0, 1, 2, 3], **options)
        assert_any_use_agrees(modules, seed)

    @every_pooling
    @pytest.mark.parametrize("precision", [FP32, FP16, BF16], ids=str)
    def test_every_precision_and_pooling(self, precision, pooling, device):
        dims = [20] * 4 if pooling == PoolingMode.NONE else [1, 16, 270, 7]
        options = {"weights_precision": precision, "pooling_mode": pooling}
        modules = pair(
            device, OptimType.PARTIAL_ROWWISE_LAMB, dims, prefetch_pipeline=True, **options
        )
        assert_any_use_agrees(modules, 100 + pooling)

    @pytest.mark.parametrize("option", ["enforce_hbm", "uvm_non_rowwise_momentum"])
    def test_other_places_for_the_buffers(self, option, device):
        assert_any_use_agrees(pair(device, **{option: True}), 7)


@every_algorithm
@pytest.mark.parametrize(
    ("table", "cache", "tolerance"),
    # A few roundings to the narrower format, of values up to 4.
    [
        (FP16, FP32, 1e-2),
        (FP32, FP16, 1e-2),
        (BF16, FP16, 8e-2),
        (INT8, None, 0.1),
        (INT8, FP16, 0.1),
    ],
    ids=str,
)
def test_a_precision_of_its_own(table, cache, tolerance, algorithm, device):
    options = {"weights_precision": table, "cache_precision": cache, "cache_algorithm": algorithm}
    module = cached(device, OptimType.EXACT_ROWWISE_ADAGRAD, cache_sets=2, **options)
    assert module.lxu_cache_weights.dtype == (cache or FP32).as_dtype()
    model = Model(module)
    for _ in range(3):
        batch = Batch.random(module, 30, is_weighted=True)
        batch.weights.requires_grad_()
        output, (expected, of_weights) = step(module, batch), model.step(batch)
        assert_close([output, batch.weights.grad / 8], [expected, of_weights / 8], 3 * tolerance)
    model.assert_matches(tolerance)


def test_a_float32_cache_keeps_updates_too_small_for_its_table(device):
    options = {"weights_precision": FP16, "cache_precision": FP32, "stochastic_rounding": False}
    module = one_table(device, optimizer=OptimType.EXACT_SGD, learning_rate=2**-14, **options)
    module.split_embedding_weights()[0].fill_(1)
    for _ in range(16):
        bag(module, [3]).through(module).sum().backward()
    assert values_of(module)[0][3].tolist() == [1 - 2**-10] * 4


@pytest.mark.parametrize("table", [FP32, INT8], ids=str)
def test_a_row_that_was_only_read_is_not_rounded(table, device):
    module = cached(device, weights_precision=table, cache_precision=FP16)
    before = copy.deepcopy(learned(module))
    for _ in range(5):
        with torch.no_grad():
            Batch.random(module, 20).through(module)
    assert len(held(module)) == 32
    assert_same_bits(learned(module), before)


def test_a_cached_row_and_its_state_stay_off_the_bus(device):
    module = one_table(device)
    buffers = module.weights_uvm, module.momentum1_uvm, module.momentum2_uvm
    before = [buffer.clone() for buffer in buffers]
    for _ in range(3):
        step(module, bag(module, range(32)))
    assert_same_bits(buffers, before)
    step(module, bag(module, [40]))
    for buffer, old in zip(buffers, before, strict=True):
        assert (buffer != old).view(ROWS, 4).any(1).nonzero().tolist() == [[0]]


@every_algorithm
def test_a_batch_keeps_its_rows_until_its_backward_pass(algorithm, device):
    module = one_table(device, cache_algorithm=algorithm, prefetch_pipeline=True)
    first, second, third = (bag(module, [*range(at, at + 16)] * (at + 1)) for at in (0, 16, 32))
    for batch in (first, second, third):
        module.prefetch(batch.ids, batch.offsets)
    assert held(module) == set(range(32))
    output = first.through(module)
    module.prefetch(third.ids, third.offsets)
    assert held(module) == set(range(32))
    output.sum().backward()
    module.prefetch(third.ids, third.offsets)
    assert held(module) == set(range(16, 48))


def test_an_output_that_is_dropped_or_forgotten_holds_no_rows_for_ever(device):
    module = one_table(device)
    bag(module, range(32)).through(module)
    forgotten = bag(module, range(32, 64)).through(module)
    assert held(module) == set(range(32, 64))
    for _ in range(101):
        assert 99 not in held(module)
        step(module, bag(module, [99]))
    assert 99 in held(module)
    assert forgotten.requires_grad


@pytest.mark.parametrize(("algorithm", "kept"), [(CacheAlgorithm.LRU, 32), (CacheAlgorithm.LFU, 0)])
def test_lru_keeps_the_latest_rows_and_lfu_the_commonest(algorithm, kept, device):
    module = one_table(device, cache_algorithm=algorithm)
    for ids in (list(range(32)) * 2, range(32, 64)):
        step(module, bag(module, ids))
    assert held(module) == set(range(kept, kept + 32))


def test_statistics(device, caplog):
    options = {"gather_uvm_cache_stats": True, "record_cache_metrics": (True, True)}
    module = cached(
        device, dims=[4, 4], locations=MIXED[:2], feature_table_map=[0, 1, 0], **options
    )
    for ids, ends in (
        ([1, 1, 2, 9, 2, 3], [3, 4, 6]),
        ([1, 2], [2, 2, 2]),
        ([*range(40), 39], [41] * 3),
    ):
        step(module, Batch(torch.tensor(ids), torch.tensor([0, *ends])).to(device))
    # As in FBGEMM, all ids of uncached tables count as one distinct row.
    assert module.get_uvm_cache_stats().tolist() == [3, 49, 46, 40, 8, 9]
    assert module.get_uvm_cache_stats(use_local_cache=True).tolist() == [1, 41, 40, 37, 8, 9]
    assert module.get_cache_miss_counter().tolist() == [2, 40]
    assert module.get_table_wise_cache_miss().tolist() == [39, 0, 2]

    batch = Batch(torch.tensor([70, 70, 71]), torch.arange(4), None, [[1, 0], [0, 0], [1, 1]])
    step(module, batch.to(device))
    assert module.get_table_wise_cache_miss().tolist() == [40, 0, 4]
    with caplog.at_level(logging.INFO, "serrate"):
        module.print_uvm_cache_stats()
    assert "'N_called': 4, 'requested_indices': 13.0" in caplog.text
    module.reset_uvm_cache_stats()
    assert not module.get_uvm_cache_stats().any()
    with raises("gather_uvm_cache_stats should be set to true", AssertionError):
        one_table(device).get_uvm_cache_stats()


@pytest.mark.parametrize(
    "show",
    [
        lambda module: module.state_dict()["momentum1_uvm"],
        lambda module: torch.nn.Sequential(module).state_dict()["0.momentum1_uvm"],
        lambda module: module.get_optimizer_state()[0]["exp_avg"],
        lambda module: module.get_optimizer_buffer("momentum1_uvm"),
        lambda module: module.get_states("momentum1")[2],
        lambda module: module.to("cpu").momentum1_uvm,
        lambda module: module.half().momentum1_uvm,
    ],
)
def test_whatever_shows_the_state_has_every_update(show, device):
    module = one_table(device)
    bag(module, [2]).through(module).sum().backward()
    assert show(module).view(ROWS, 4)[2].tolist() == [0.25] * 4


def test_pruned_rows_are_zero_in_the_cache_too(device):
    module = one_table(device, optimizer=OptimType.EXACT_ROWWISE_ADAGRAD)
    step(module, bag(module, [2, 3]))
    module.reset_embedding_weight_momentum(*map(torch.tensor, ([2], [0, 1], [0], [0])))
    assert not step(module, bag(module, [2])).any()


def test_a_checkpoint_has_fbgemms_keys_and_an_empty_cache(device):
    module = cached(device, feature_table_map=[2, 0, 1, 2, 3], prefetch_pipeline=True, cache_sets=2)
    step(module, Batch.random(module))
    state = module.state_dict()
    names = list(state)[list(state).index("table_wise_cache_miss") + 1 : -6]
    assert {name: (state[name].dtype, *state[name].shape) for name in names} == {
        "cache_hash_size_cumsum": (torch.int64, 6),
        "cache_index_table_map": (torch.int32, 300),
        "lxu_cache_state": (torch.int64, 2, 32),
        "lxu_cache_weights": (torch.float32, 64, 132),
        "lxu_state": (torch.int64, 2, 32),
        "cache_miss_counter": (torch.int64, 2),
        "lxu_cache_locking_counter": (torch.int32, 2, 32),
    }
    assert state["cache_hash_size_cumsum"].tolist() == [150, 0, -1, 150, -1, 300]
    assert state["cache_index_table_map"].tolist() == [1] * 150 + [3] * 150
    assert state["weights_placements"].tolist() == [2, 2, 0, 2, 1]
    assert state["momentum1_placements"].tolist() == [1, 1, 0, 1, 1]
    assert state["lxu_cache_state"].unique().tolist() == [-1]


@pytest.mark.parametrize("assign", [False, True])
def test_the_cached_rows_of_a_checkpoint_override_its_tables(assign, device):
    """FBGEMM saves without a flush. Its cache need not be like ours."""
    state = saved(cached(device, cache_sets=3, cache_precision=FP16).state_dict())
    state["lxu_cache_state"][2, 5], state["lxu_cache_weights"][69] = ROWS + 7, 3
    module = cached(device)
    expected = values_of(module)
    expected[2][7] = 3
    step(module, Batch.random(module))
    module.load_state_dict(state, assign=assign)
    assert_same_bits(values_of(module), expected)
    assert not module.momentum1_uvm.any()


def test_a_load_that_is_refused_or_partial_loses_nothing(device):
    modules = pair(device)
    train_alike(modules)
    with raises("weights_offsets must be"):
        modules[0].load_state_dict(modules[1].state_dict())
    train_alike(modules)
    modules[0].load_state_dict({}, strict=False)
    assert_same_bits(*map(learned, modules))


@every_algorithm
@pytest.mark.parametrize("way", ["to_empty", "assign", "shallow copy"])
def test_ways_to_make_a_module(way, algorithm, device):
    source, twin = pair(device, cache_algorithm=algorithm)
    train_alike([source, twin])
    options = {"cache_algorithm": algorithm, "cache_sets": 1}
    module = copy.copy(source) if way == "shallow copy" else cached("meta", **options)
    if way != "shallow copy":
        module = module.to_empty(device=device) if way == "to_empty" else module
        module.load_state_dict(saved(source.state_dict()), assign=way == "assign")
    train_alike([module, twin])
    assert held(module)
    assert_same_bits(learned(source if way == "shallow copy" else module), learned(twin))


def test_a_replaced_table_is_refused(device):
    module = one_table(device)
    batch, others = bag(module, [1]), {"weights_uvm": torch.zeros_like(module.weights_uvm)}
    with raises("weights_uvm has been replaced, but the row cache belongs to the old one"):
        torch.func.functional_call(module, others, (batch.ids, batch.offsets))


def test_its_size(device):
    def num_sets(rows=1000, **options):
        tables = specs([4, 8], device, [rows, 5000], MIXED[:2])
        module = SplitTableBatchedEmbeddingBagsCodegen(tables, device=device, **options)
        return len(module.lxu_cache_weights) / 32

    assert [num_sets(), num_sets(cache_load_factor=0.5), num_sets(cache_sets=3)] == [7, 16, 3]
    assert [num_sets(1), num_sets(0)] == [1, 0]
    with raises("cache_load_factor must be positive, got 0", AssertionError):
        num_sets(cache_load_factor=0)
    with raises("cache_sets must be at most 2^26, got 67108865", AssertionError):
        num_sets(cache_sets=2**26 + 1)
    with raises("does not offer cache_precision INT4", NotImplementedError):
        num_sets(cache_precision=SparseType.INT4)
    if device == "cuda":
        free = torch.cuda.get_device_properties(0).total_memory - torch.cuda.memory_reserved()
        assert num_sets(10**7, cache_load_factor=1, cache_reserved_memory=free - 10**8) < 10**5
        with raises("the cache needs at least", AssertionError):
            num_sets(cache_reserved_memory=free)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_takes_no_other_batchs_prefetch(use_reentrant, device):
    modules = pair(device, gather_uvm_cache_stats=True)
    batches = [Batch.random(modules[0]) for _ in range(3)]
    scale = torch.ones((), device=device, requires_grad=True)
    for module in modules:
        for batch in batches:
            module.prefetch(batch.ids, batch.offsets)
        for batch in batches:
            loss = checkpoint(
                lambda scale, batch, module: (batch.through(module) * scale).square().sum(),
                *(scale, batch, module),
                use_reentrant=use_reentrant,
            )
            loss.backward()
    assert modules[0].get_uvm_cache_stats()[0] == 3
    assert_same_bits(*map(learned, modules))


@pytest.mark.unsanitized
@pytest.mark.parametrize("has_compiled_autograd", [False, True])
def test_under_torch_compile(has_compiled_autograd, device):
    def train(module, ids, offsets):
        module.prefetch(ids, offsets)
        (module(ids, offsets) * 2).sum().backward()

    torch.compiler.reset()
    module, twin = pair(device)
    with torch._dynamo.config.patch(compiled_autograd=has_compiled_autograd):
        compiled = torch.compile(train, backend="aot_eager")
        batches = [Batch.random(module) for _ in range(3)]
        for batch in batches:
            compiled(module, batch.ids, batch.offsets)
    for batch in batches:
        train(twin, batch.ids, batch.offsets)
    assert held(module)
    assert_same_bits(learned(module), learned(twin))


@pytest.mark.cuda
@pytest.mark.unsanitized
@every_algorithm
def test_a_step_waits_for_nothing_and_replays_from_a_cuda_graph(algorithm):
    options = {"gather_uvm_cache_stats": True, "record_cache_metrics": (True, True)}
    module, twin = pair("cuda", cache_algorithm=algorithm, **options)
    batch, graph = Batch.random(module), torch.cuda.CUDAGraph()
    gradient = torch.randn(9, sum(DIMS), device="cuda")
    with forbidding_syncs():
        for each in (module, twin):
            batch.through(each).backward(gradient)
    with torch.cuda.graph(graph):
        batch.through(module).backward(gradient)
    for number in range(6):
        batch.ids.random_(ROWS)
        graph.replay()
        batch.through(twin).backward(gradient)
        if number % 3 == 2:
            assert held(module)
            assert_same_bits(learned(module), learned(twin))


@pytest.mark.cuda
def test_a_prefetch_waits_for_what_was_written_through_a_view():
    module, stream = one_table("cuda"), torch.cuda.Stream()
    batch, (table,) = bag(module, [5]), module.split_embedding_weights()
    torch.cuda.synchronize()
    torch.cuda._sleep(20_000_000)
    table.fill_(3)
    with torch.cuda.stream(stream):
        module.prefetch(batch.ids, batch.offsets)
    assert batch.through(module).tolist() == [[3] * 4]
