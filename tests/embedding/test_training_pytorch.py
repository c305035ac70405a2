"""The modules under PyTorch's features: checkpointing, autocast, compilation and CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from harness.embedding.training import (
    NUM_ROWS,
    Batch,
    Model,
    assert_close,
    assert_same_state,
    dense,
    gradient_for,
    split,
    state_of,
    step,
)
from harness.support import assert_same_bits
from serrate.embedding import BoundsCheckMode, OptimType, PoolingMode, SparseType

ADAM = OptimType.ADAM
pytestmark = pytest.mark.usefixtures("fresh_compiler")


def twins(device, optimizer=ADAM, **options):
    return (split([8, 20], device, optimizer, **options) for _ in "ab")


def test_two_forward_passes_before_one_backward(device):
    module = split([8], device, ADAM)
    model, batches = Model(module), [Batch.random(module) for _ in "ab"]
    sum(batch.through(module).sum() for batch in batches).backward()
    # Autograd takes the later one first, and each keeps its own step count.
    for model.count in (1, 0):
        model.step(batches[model.count], torch.ones(9, 8))
    model.assert_matches()


def test_the_output_may_be_changed_in_place(device):
    module, twin = twins(device)
    batch = Batch.random(module)
    batch.through(module).relu_().sum().backward()
    batch.through(twin).relu().sum().backward()
    assert_same_state(module, twin)


def test_autocast_changes_nothing(device):
    module, twin = twins(device)
    batch = Batch.random(module, is_weighted=True)
    weights = batch.weights.bfloat16().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        output = step(module, replace(batch, weights=weights))
    assert_same_bits(output, step(twin, replace(batch, weights=weights.detach().float())))
    assert_same_state(module, twin)
    assert weights.grad.dtype == torch.bfloat16


@pytest.mark.parametrize("make", [split, dense])
def test_a_functional_call_trains_the_given_tensors(device, make):
    module, given, twin = (make([8], device) for _ in "abc")
    twin.load_state_dict(given.state_dict())
    module.init_embedding_weights_uniform(5, 6)
    before = state_of(module)

    def run(batch):
        tensors = given.state_dict(keep_vars=True)
        return (
            torch.func.functional_call(module, tensors, (batch.ids, batch.offsets, batch.weights))
            * 2
        )

    train_beside(given, twin, run)
    assert_same_bits(state_of(module), before)


def train_beside(module, twin, run, num_steps=2, run_twin=None, **options):
    """`run(batch)` must equal an eager call of `module`, and train it as that would."""
    run_twin = run_twin or (lambda batch: batch.through(twin) * 2)
    for number in range(num_steps):
        batch = Batch.random(module, 17 + 4 * number, is_weighted=True, **options)
        results = []
        for each, call in ((module, run), (twin, run_twin)):
            weights = batch.weights.clone().requires_grad_()
            output = call(replace(batch, weights=weights))
            output.backward(gradient_for(output))
            results.append([output, weights.grad, *(p.grad for p in each.parameters())])
        assert_same_bits(*results)
        assert_same_state(module, twin)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_counts_a_step_once(device, use_reentrant):
    module, twin = twins(device)

    def run(batch):
        inputs = batch.ids, batch.offsets, batch.weights
        return checkpoint(lambda *args: module(*args) * 2, *inputs, use_reentrant=use_reentrant)

    train_beside(module, twin, run)
    assert module.step == 2


@pytest.mark.unsanitized
class TestCompiled:
    @staticmethod
    def compiled(function, **options):
        function = torch.compile(function, fullgraph=True, **options)
        return lambda batch: function(batch.ids, batch.offsets, batch.weights)

    def test_one_graph_serves_every_size_and_learning_rate(self, device):
        module, twin = twins(device, pooling_mode=PoolingMode.MEAN)
        run = self.compiled(lambda *args: module(*args) * 2, dynamic=True)
        train_beside(module, twin, run, 1)
        for each in (module, twin):
            each.update_hyper_parameters({"lr": 0.5, "eps": 1})
        with torch.compiler.set_stance("fail_on_recompile"):
            train_beside(module, twin, run)

    def test_updates_survive_where_nothing_gets_a_gradient(self, device):
        module, twin = (split([8], device, pooling_mode=PoolingMode.NONE) for _ in "ab")
        batch = Batch.random(module)
        batch.ids[0] = NUM_ROWS
        self.compiled(lambda *args: (module(*args) + module(*args)).sum())(batch).backward()
        with pytest.warns(UserWarning, match="an earlier batch"):
            (batch.through(twin).cpu() + batch.through(twin).cpu()).sum().backward()
        assert_same_state(module, twin)
        with pytest.warns(UserWarning, match="an earlier batch"):
            batch.through(module)

    def test_a_step_keeps_the_learning_rate_of_its_forward_pass(self, device):
        options = {"bounds_check_mode": BoundsCheckMode.IGNORE}
        module, twin = (split([8], device, OptimType.EXACT_ADAGRAD, **options) for _ in "ab")
        batch = Batch.random(module)
        loss = self.compiled(lambda *args: module(*args).sum())(batch)
        module.set_learning_rate(100)
        loss.backward()
        batch.through(twin).sum().backward()
        assert_same_state(module, twin)

    def test_hooks_that_copy_saved_tensors_lose_no_update(self, device):
        module, twin = twins(device)
        run = self.compiled(lambda *args: module(*args) * 2, backend="aot_eager")
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
            train_beside(module, twin, run, 1)

    @pytest.mark.parametrize("make", [split, dense])
    def test_compiled_autograd(self, make):
        module, twin = make([8], "cpu"), make([8], "cpu")
        twin.load_state_dict(module.state_dict())
        batch = Batch.random(module)

        def train(module):
            module(batch.ids, batch.offsets).square().sum().backward()

        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(train, backend="aot_eager")(module)
        train(twin)
        assert_same_state(module, twin)
        assert_same_bits(*([p.grad for p in each.parameters()] for each in (module, twin)))

    def test_the_tables_are_not_cloned(self):
        module = split([8], "cpu", ADAM, rows=2**16, weights_precision=SparseType.FP16)
        run, batch = self.compiled(lambda *args: module(*args).sum()), Batch.random(module)
        run(batch).backward()
        with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
            run(batch).backward()
        assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 2**16

    def test_the_dense_module(self, device):
        module, twin = dense([8, 20], device), dense([8, 20], device)
        twin.load_state_dict(module.state_dict())
        train_beside(module, twin, self.compiled(lambda *args: module(*args) * 2, dynamic=True))

    @pytest.mark.parametrize("is_placed", [False, True])
    def test_varying_batch_sizes(self, device, is_placed):
        module, twin = twins(device)
        sizes, starts = [[2, 1], [3, 0]], torch.tensor([[0, 16], [76, 84]], device=device)

        def run(module, *args):
            placed = {"vbe_output": torch.empty(84, device=device), "vbe_output_offsets": starts}
            return module(*args, None, sizes, **(placed if is_placed else {})) * 2

        def run_twin(batch):
            return run(twin, batch.ids, batch.offsets, batch.weights)

        compiled = self.compiled(lambda *args: run(module, *args), backend="aot_eager")
        train_beside(module, twin, compiled, 1, run_twin, batch_sizes=sizes)

    @pytest.mark.parametrize("optimizer", [ADAM, OptimType.EXACT_SGD], ids=str)
    def test_checkpointing_inside(self, device, optimizer):
        module, twin = twins(device, optimizer)

        def run(*args):
            return checkpoint(lambda *args: module(*args) * 2, *args, use_reentrant=False)

        train_beside(module, twin, self.compiled(run, dynamic=True))

    def test_checkpointing_outside(self, device):
        module, twin = twins(device)
        run = self.compiled(lambda *args: module(*args) * 2, backend="aot_eager", dynamic=True)
        train_beside(module, twin, lambda batch: checkpoint(run, batch, use_reentrant=False))

    @pytest.mark.cuda
    def test_with_the_compilers_cuda_graphs(self):
        module, twin = twins("cuda")
        run = self.compiled(lambda *args: module(*args).sum(), mode="reduce-overhead")
        batch = Batch.random(module)
        for rate in (0.5, 0.25, 0.125, 1):
            for each in (module, twin):
                each.set_learning_rate(rate)
            run(batch).backward()
            batch.through(twin).sum().backward()
        assert_same_state(module, twin)


@pytest.mark.cuda
@pytest.mark.unsanitized
@pytest.mark.parametrize("optimizer", [ADAM, OptimType.EXACT_ROWWISE_ADAGRAD], ids=str)
@pytest.mark.parametrize("batch_sizes", [None, [[200, 100], [0, 50]]])
def test_a_whole_step_replays_from_a_cuda_graph(optimizer, batch_sizes):
    module, twin = twins("cuda", optimizer, weights_precision=SparseType.FP16, rows=5)
    batch = Batch.random(module, 300, is_weighted=True, batch_sizes=batch_sizes)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        # Nothing that a warm-up leaves behind may end up in the graph.
        batch.through(module), batch.through(twin)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        output = batch.through(module)
        output.square().sum().backward()
    # PyTorch resets the graph's random state on that stream, which could overtake a replay.
    stream.synchronize()
    for rate in (0.25, 0.25, 0.01):
        batch.ids.random_(5)
        noise = torch.cuda.get_rng_state()
        for each in (module, twin):
            each.set_learning_rate(rate)
        graph.replay()
        torch.cuda.set_rng_state(noise)
        expected = batch.through(twin)
        expected.square().sum().backward()
        assert_same_bits(output, expected)
        assert_same_state(module, twin)
    assert module.iter.item() == (3 if optimizer == ADAM else 0)


@pytest.mark.cuda
def test_a_fresh_thread_and_a_side_stream():
    module, twin = twins("cuda")
    batch, stream = Batch.random(module, 300), torch.cuda.Stream()
    late = replace(batch, ids=torch.zeros_like(batch.ids))
    torch.cuda.synchronize()

    def behind_slow_work():
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
            late.ids.copy_(batch.ids)
            late.through(module).sum().backward()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(behind_slow_work).result()
    torch.cuda.synchronize()
    batch.through(twin).sum().backward()
    assert_same_state(module, twin)


def test_a_torch_optimizer_trains_a_dense_module_as_a_fused_one_does(device):
    fused, plain = split([8, 20], device, OptimType.EXACT_ADAGRAD), dense([8, 20], device)
    plain.weights.detach().copy_(
        torch.cat([table.flatten() for table in fused.split_embedding_weights()])
    )
    optimizer = torch.optim.Adagrad(
        plain.parameters(), fused.get_learning_rate(), eps=fused.optimizer_args.eps
    )
    for _ in range(3):
        optimizer.zero_grad()
        assert_close(step(plain, batch := Batch.random(fused)), step(fused, batch))
        optimizer.step()
    assert_close(plain.split_embedding_weights(), fused.split_embedding_weights())
