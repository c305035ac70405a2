"""Compiled and exported models, and a whole step in a CUDA graph."""

import copy

import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.utils._pytree import tree_leaves, tree_map

from harness.support import assert_same_bits, raises
from serrate import nn
from tests.nn.support import (
    Model,
    assert_close,
    batch_on,
    every_place,
    optimizer_for,
    plain_step,
    values_of,
)

pytestmark = [pytest.mark.unsanitized, pytest.mark.usefixtures("fresh_compiler")]


def accumulating_step(model, optimizer, batch):
    optimizer.zero_grad()
    for _ in range(2):
        (loss := model(batch)).backward()
    clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    return loss.detach()


@pytest.mark.parametrize(
    ("backend", "place"), [("inductor", "device"), ("aot_eager", "host"), ("aot_eager", "cached")]
)
def test_a_compiled_model_trains_with_any_batch_size(device, backend, place):
    model = Model(device, place=place)
    twin = copy.deepcopy(model)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    runs = [(each, optimizer_for(each, "Adagrad")) for each in (compiled, twin)]
    for size in (6, 9, 14):
        batch = batch_on(device, size)
        assert_close(*(accumulating_step(*run, batch) for run in runs))
    assert_close(values_of(model), values_of(twin))


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_compiled_drop_ins_each_train_their_own_table(device, kind):
    ids = torch.tensor([[1, 1], [3, 0]], device=device)
    for module in (kind(4, 4, device=device), kind(4, 4, device=device)):
        twin = copy.deepcopy(module)
        for each in (torch.compile(module, fullgraph=True, backend="aot_eager"), twin):
            each(ids).sin().sum().backward()
            optimizer_for(each, "SGD").step()
        assert_close(module.weight, twin.weight)


def test_a_compiled_model_trains_only_the_inputs_that_backward_names(device):
    cached = torch.compile(Model(device, place="cached"), fullgraph=True, backend="aot_eager")
    model, batch = Model(device), batch_on(device)
    with raises("With a cached or keyed table, backward() cannot name inputs"):
        cached(batch).backward(inputs=[*cached.parameters()])
    twin = model.twin()
    for each in (torch.compile(model, fullgraph=True, backend="aot_eager"), twin):
        torch.autograd.grad(each(batch), each.head.bias)
        each(batch).backward(inputs=[each.tables["item"].weight, each.head.bias])
        optimizer_for(each, "SGD").step()
    assert_close(values_of(model), values_of(twin))


@every_place
def test_a_compiled_model_follows_freezing_and_gives_weights_their_gradient(device, place):
    model, batch = Model(device, place=place), batch_on(device)
    twin, weights = model.twin(), batch["visited"][2].requires_grad_()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for is_trained in (False, True, False):
        gradients = []
        for each in (compiled, twin):
            each.tables["item"].requires_grad_(is_trained)
            weights.grad = None
            plain_step(each, optimizer_for(each, "SGD"), batch)
            gradients.append(weights.grad)
        assert_close(*gradients)
        assert_close(values_of(model), values_of(twin))


def test_two_equal_lookups_both_count_when_compiled(device):
    module = nn.Embedding.from_pretrained(torch.ones(3, 4, device=device), freeze=False)
    loss = torch.compile(lambda ids: (module(ids) * module(ids)).sum(), backend="aot_eager")
    loss(torch.tensor([1], device=device)).backward()
    assert module.weight.grad[:, 0].tolist() == [0, 2, 0]


def test_a_compiled_step_with_the_optimizer_inside(device):
    model, batch = Model(device), batch_on(device)
    twin, step = copy.deepcopy(model), torch.compile(accumulating_step, backend="aot_eager")
    for each, run in ((model, step), (twin, accumulating_step)):
        optimizer = optimizer_for(each, "Adagrad")
        for _ in range(2):
            run(each, optimizer, batch)
    assert_close(values_of(model), values_of(twin))


def test_a_hook_on_a_compiled_table_raises(device):
    model = Model(device)
    model.tables["user"].weight.register_hook(torch.neg)
    with raises("gives a table's gradient only to its .grad"):
        torch.compile(model, fullgraph=True, backend="aot_eager")(batch_on(device)).backward()


def test_an_exported_model_answers_and_trains(device):
    model, batch = Model(device), batch_on(device)
    program = torch.export.export(copy.deepcopy(model), (batch,)).module()
    losses = [
        plain_step(each, optimizer_for(each, "SGD", torch.optim), batch)
        for each in (program, model)
    ]
    assert_close(*losses)
    assert_close(values_of(program), values_of(model))


def of_fixed_size(batch):
    def padded(given):
        if not isinstance(given, tuple):
            return given
        ids, offsets, *weights = given
        ids, *weights = (
            torch.nn.functional.pad(each, (0, 30 - len(each)), value=-1) for each in (ids, *weights)
        )
        return ids, offsets, *weights

    return {name: padded(given) for name, given in batch.items()}


def captured(step, model, optimizer, batch):
    """Runs one step, and returns a function that replays another on any batch."""
    buffers = tree_map(torch.clone, batch)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(model, optimizer, buffers)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step(model, optimizer, buffers)

    def replay(batch):
        for buffer, tensor in zip(tree_leaves(buffers), tree_leaves(batch), strict=True):
            buffer.copy_(tensor)
        graph.replay()
        return loss

    return replay


@pytest.mark.cuda
@every_place
@pytest.mark.parametrize("step", [plain_step, accumulating_step])
@pytest.mark.parametrize("name", ["SGD", "RowWiseAdagrad", "Adam"])
def test_a_cuda_graph_of_the_whole_step(place, step, name):
    model, batches = Model("cuda", place=place), [of_fixed_size(batch_on("cuda")) for _ in range(4)]
    twin, rate = copy.deepcopy(model), torch.tensor(0.05, device="cuda")
    ours, optimizer = (optimizer_for(each, name, lr=rate) for each in (model, twin))
    replay = captured(step, model, ours, batches[0])
    step(twin, optimizer, batches[0])
    for batch in batches[1:]:
        rate *= 0.8
        assert_same_bits(replay(batch), step(twin, optimizer, batch))
    assert_same_bits(values_of(model), values_of(twin))


@pytest.mark.cuda
def test_a_graph_of_the_passes_with_the_step_outside():
    def passes(model, optimizer, batch):
        optimizer.zero_grad()
        model(batch).backward()

    model, batches = Model("cuda"), [of_fixed_size(batch_on("cuda")) for _ in range(3)]
    twin = copy.deepcopy(model)
    ours, theirs = (optimizer_for(each, "Adagrad") for each in (model, twin))
    replay = captured(passes, model, ours, batches[0])
    for batch in batches:
        replay(batch)
        passes(twin, theirs, batch)
        for each, optimizer in ((model, ours), (twin, theirs)):
            clip_grad_norm_(each.parameters(), 0.1)
            optimizer.step()
    assert_close(values_of(model), values_of(twin))


@pytest.mark.cuda
def test_a_bad_id_in_a_replay_is_raised_by_check():
    model, batch = Model("cuda"), of_fixed_size(batch_on("cuda"))
    optimizer = optimizer_for(model, "SGD")
    replay = captured(plain_step, model, optimizer, batch)
    for _ in range(2):
        replay(batch | {"user": batch["user"] + 40})
        with raises("feature 'user' had an id out of range", IndexError):
            model.tables.check()


@pytest.mark.cuda
def test_graphs_that_the_compiler_records():
    model = Model("cuda")
    twin, compiled = copy.deepcopy(model), torch.compile(model, mode="reduce-overhead")
    runs = [(each, optimizer_for(each, "Adagrad")) for each in (compiled, twin)]
    for _ in range(5):
        batch = of_fixed_size(batch_on("cuda"))
        assert_close(*(plain_step(*run, batch) for run in runs))
    assert_close(values_of(model), values_of(twin))


@pytest.mark.cuda
def test_a_graphed_callable_trains():
    module, ids = nn.EmbeddingBag(9, 4, device="cuda"), torch.randint(9, (3, 4, 2), device="cuda")
    twin = copy.deepcopy(module)
    graphed = torch.cuda.make_graphed_callables(module, (ids[0].clone(),))
    for each in (graphed, twin):
        optimizer = optimizer_for(each, "SGD")
        for batch in ids:
            optimizer.zero_grad()
            each(batch).sin().sum().backward()
            optimizer.step()
    assert_close(module.weight, twin.weight)
