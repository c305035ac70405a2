"""Tables behind the row cache train as they do without it."""

import copy
import logging
import random
from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from harness.embedding.cache import (
    BF16,
    CACHED,
    DEVICE,
    DIMS,
    FP16,
    FP32,
    INT8,
    MIXED,
    ROWS,
    bag,
    cached,
    every_algorithm,
    held,
    learned,
    one_table,
    pair,
    saved,
)
from harness.embedding.training import (
    FUSED,
    Batch,
    Model,
    assert_close,
    every_pooling,
    gradient_for,
    split,
    step,
    values_of,
)
from harness.support import assert_same_bits, forbidding_syncs, raises
from serrate.embedding import (
    CacheAlgorithm,
    OptimType,
    PoolingMode,
)
from serrate.embedding._modules.watched import unwatched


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

    @pytest.mark.cuda
    @pytest.mark.parametrize("dim", [100, 4096])
    def test_more_rows_leave_than_the_gpu_sets_aside(self, dim):
        num_sets = 80 * 2**20 // (4 * dim * 32)
        num_rows = 64 * num_sets
        modules = [
            split([dim], "cuda", OptimType.EXACT_SGD, num_rows, [place], cache_sets=num_sets)
            for place in (CACHED, DEVICE)
        ]
        for ids in torch.randperm(num_rows).view(2, -1).repeat(2, 1).tolist():
            assert_same_bits(*(step(module, bag(module, ids)) for module in modules))
        assert len(held(modules[0]) & set(ids)) * 4 * dim > 2**26
        assert_same_bits(*map(learned, modules))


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
    buffers = [
        unwatched(getattr(module, f"{name}_uvm")) for name in ("weights", "momentum1", "momentum2")
    ]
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


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_repeats_a_later_dropout(use_reentrant, device):
    """The cache of an INT8 table draws from the same generator."""
    module = cached(device, weights_precision=INT8)
    batch, bias = Batch.random(module), torch.ones(9, sum(DIMS), device=device, requires_grad=True)
    output = checkpoint(
        lambda bias: torch.dropout(batch.through(module) + bias, 0.5, True),
        bias,
        use_reentrant=use_reentrant,
    )
    output.sum().backward()
    assert_same_bits(bias.grad != 0, output != 0)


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
@pytest.mark.unsanitized
def test_two_graphs_that_prefetch_on_a_side_stream():
    module, twin = pair("cuda")
    batches, side = [Batch.random(module) for _ in range(2)], torch.cuda.Stream()
    graphs = [torch.cuda.CUDAGraph() for _ in batches]
    for each in (module, twin):
        batches[0].through(each).sum().backward()
    for graph, batch in zip(graphs, batches, strict=True):
        with torch.cuda.graph(graph):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                module.prefetch(batch.ids, batch.offsets)
            batch.through(module).sum().backward()
    for graph, batch in list(zip(graphs, batches, strict=True)) * 2:
        graph.replay()
        batch.through(twin).sum().backward()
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
