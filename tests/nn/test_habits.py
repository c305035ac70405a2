"""Under each of PyTorch's habits, a model trains as with `torch.nn` and `torch.optim`."""

import contextlib

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, prune
from torch.optim.swa_utils import AveragedModel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from harness.support import assert_same_bits, forbidding_syncs, raises
from serrate import optim
from serrate.nn import Embedding
from tests.nn.support import (
    OPTIONS,
    Model,
    assert_close,
    assert_trains_as_pytorch,
    batch_on,
    every_optimizer,
    every_place,
    optimizer_for,
    plain_step,
    values_of,
)


def other(batch):
    return batch | {"user": batch["user"].flip(0) // 2, "history": batch["history"].flip(0) // 2}


def several_passes(model, optimizer, batch):
    model(batch).backward()
    (model(other(batch)) * 0.3).backward()


def several_calls(model, optimizer, batch):
    (model(batch) + model(other(batch)).sqrt()).backward()


def a_retained_graph(model, optimizer, batch):
    loss = model(batch)
    loss.backward(retain_graph=True)
    loss.sqrt().backward()


def zeroed(zero):
    def habit(model, optimizer, batch):
        model(other(batch)).backward()
        zero(model, optimizer)
        model(batch).backward()

    return habit


def clipped(clip):
    def habit(model, optimizer, batch):
        several_passes(model, optimizer, batch)
        return clip(model.parameters())

    return habit


def one_table_clipped_between_passes(model, optimizer, batch):
    model(batch).backward()
    norm = clip_grad_norm_(model.tables["item"].parameters(), 0.01)
    model(other(batch)).backward()
    return norm


def a_frozen_table(model, optimizer, batch):
    model.tables["user"].requires_grad_(not model.tables["user"].weight.requires_grad)
    model(batch).backward()
    return model.tables["user"].weight.grad is None


def a_dropped_gradient(model, optimizer, batch):
    model(batch).backward()
    model.tables["city"].weight.grad = None


def gradients_read(model, optimizer, batch):
    model(batch).backward()
    return [(each.grad.clone(), each.grad.norm(), each.grad[0] + 1) for each in model.parameters()]


def gradients_written(model, optimizer, batch):
    model(batch).backward()
    model.tables["item"].weight.grad[::2] = 0
    model.tables["user"].weight.grad.data.mul_(0.5)
    model.tables["city"].weight.grad /= 4
    model(other(batch)).backward()


def a_penalty_on_a_table(model, optimizer, batch):
    (model(batch) + model.tables["item"].weight.square().mean()).backward()


def a_hook(model, optimizer, batch):
    with model.tables["item"].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01)):
        model(batch).backward()


def a_hook_after_accumulation(model, optimizer, batch):
    weight, seen = model.tables["user"].weight, []
    with weight.register_post_accumulate_grad_hook(lambda it: seen.append(it.grad.clone())):
        model(batch).backward()
    return seen


def autograd_grad(model, optimizer, batch):
    gradients = torch.autograd.grad(model(other(batch)), [*model.parameters()])
    torch.autograd.grad(model(other(batch)), model.head.bias)
    model(batch).backward(inputs=[model.tables["item"].weight])
    return gradients


def checkpointed(model, optimizer, batch):
    checkpoint(model, batch, use_reentrant=False).backward()


def an_evaluation_between(model, optimizer, batch):
    model(batch).backward()
    with torch.inference_mode():
        return model(other(batch))


def a_scheduler(model, optimizer, batch):
    if not hasattr(optimizer, "scheduler"):
        optimizer.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    else:
        optimizer.scheduler.step()
    model(batch).backward()


HABITS = {
    "one pass": lambda model, optimizer, batch: model(batch).backward(),
    "zeroed by the optimizer": zeroed(lambda model, optimizer: optimizer.zero_grad()),
    "zeroed by the model": zeroed(lambda model, optimizer: model.zero_grad()),
    "zeroed in place": zeroed(lambda model, optimizer: optimizer.zero_grad(set_to_none=False)),
    "clipped by norm": clipped(lambda weights: clip_grad_norm_(weights, 0.1)),
    "clipped one by one": clipped(lambda weights: clip_grad_norm_(weights, 0.1, foreach=False)),
    "clipped by the largest": clipped(lambda weights: clip_grad_norm_(weights, 0.1, "inf")),
    "clipped by value": clipped(lambda weights: clip_grad_value_(weights, 0.02)),
} | {
    habit.__name__: habit
    for habit in (
        several_passes,
        several_calls,
        a_retained_graph,
        one_table_clipped_between_passes,
        a_frozen_table,
        a_dropped_gradient,
        gradients_read,
        gradients_written,
        a_penalty_on_a_table,
        a_hook,
        a_hook_after_accumulation,
        autograd_grad,
        checkpointed,
        an_evaluation_between,
        a_scheduler,
    )
}


def stepping(habit):
    def step(model, optimizer, batch):
        optimizer.zero_grad()
        result = habit(model, optimizer, batch)
        optimizer.step()
        return result

    return step


@pytest.mark.parametrize(
    ("name", "place"), [("SGD", "device"), ("Adagrad", "device"), ("Adagrad", "cached")]
)
@pytest.mark.parametrize("habit", HABITS)
def test_a_habit(device, name, place, habit):
    assert_trains_as_pytorch(device, name, stepping(HABITS[habit]), place=place)


@every_optimizer
@every_place
def test_pytorchs_own_optimizers_train_the_tables(device, name, place):
    assert_trains_as_pytorch(device, name, plain_step, torch.optim, place=place)


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=str)
def test_pytorchs_fast_adam_trains_the_tables(device, options):
    model = Model(device)
    twin, batch = model.twin(), batch_on(device)
    for each in (model, twin):
        plain_step(each, torch.optim.Adam(each.parameters(), eps=0.01, **options), batch)
    assert_close(values_of(model), values_of(twin))


@every_optimizer
def test_a_gradient_that_nobody_zeroes_is_applied_again(device, name):
    def habit(model, optimizer, batch):
        optimizer.step(lambda: (model(batch) / 4).backward())

    assert_trains_as_pytorch(device, name, habit)


def test_endless_accumulation_takes_bounded_memory(device):
    module, ids = Embedding(4, 4, device=device), torch.tensor([1, 1, 3], device=device)
    for _ in range(200):
        module(ids).sum().backward()
    assert module.weight.grad[:, 0].tolist() == [0, 400, 0, 200]
    assert module.weight.grad.contents.kept is None


@every_optimizer
def test_parameter_groups(device, name):
    model = Model(device)
    twin, batch = model.twin(), batch_on(device)
    for each, library in ((model, optim), (twin, torch.optim)):
        user, item, city, *head = each.parameters()
        groups = [{"params": [user, *head], "lr": 0.01}, {"params": [city], "maximize": True}]
        groups.append({"params": [item], "lr": 0.3})
        optimizer = getattr(library, name)(groups, **OPTIONS[name])
        for _ in range(2):
            plain_step(each, optimizer, batch)
    assert_close(values_of(model), values_of(twin))


@every_optimizer
@pytest.mark.parametrize("is_clipped", [False, True])
@pytest.mark.parametrize("culprit", ["tables.item", "head"])
def test_a_scaler_unscales_and_skips_an_overflow(device, name, is_clipped, culprit):
    model, scales = Model(device), []
    twin, batches = model.twin(), [batch_on(device) for _ in range(3)]
    for each, library in ((model, optim), (twin, torch.optim)):
        optimizer, scaler = optimizer_for(each, name, library), torch.amp.GradScaler(device)
        for number, batch in enumerate(batches):
            optimizer.zero_grad()
            loss = each(batch)
            if number == 1:
                source = each.head.bias if culprit == "head" else each.tables(batch)["history"]
                loss = loss + source.sum() * 1e36
            scaler.scale(loss).backward()
            if is_clipped:
                scaler.unscale_(optimizer)
                clip_grad_norm_(each.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [2**15] * 2
    assert_close(values_of(model), values_of(twin))


def test_a_skipped_step_is_not_counted(device):
    model, batch = Model(device), batch_on(device)
    optimizer, scaler = optim.Adam(model.parameters()), torch.amp.GradScaler(device)
    before = values_of(model)
    scaler.scale(model(batch) * 1e36).backward()
    scaler.step(optimizer)
    assert_same_bits(values_of(model), before)
    assert not any(each.any() for state in optimizer.state.values() for each in state.values())


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RowWiseAdagrad", "Adam"])
def test_scaling_and_clipping_never_wait_for_the_gpu(name):
    model, batch, scaler = Model("cuda"), batch_on("cuda"), torch.amp.GradScaler()
    optimizer = optimizer_for(model, name)
    for guard in (contextlib.nullcontext, forbidding_syncs):
        before = values_of(model)
        with guard():
            for is_clipped in (False, True):
                optimizer.zero_grad()
                scaler.scale(model(batch)).backward()
                if is_clipped:
                    scaler.unscale_(optimizer)
                    clip_grad_norm_(model.parameters(), 0.1)
                scaler.step(optimizer)
                scaler.update()
    assert not any(map(torch.equal, values_of(model).values(), before.values()))


@every_optimizer
def test_backward_changes_no_table_and_nothing_has_a_tables_size(device, name):
    class Watcher(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            results = op(*args, **kwargs or {})
            sizes = [each.numel() for each in tree_leaves(results) if type(each) is torch.Tensor]
            self.largest = max([self.largest, *sizes])
            return results

    module, ids = Embedding(5000, 8, device=device), torch.arange(20, device=device)
    optimizer, scaler = optimizer_for(module, name), torch.amp.GradScaler(device)
    before = values_of(module)
    module(ids)
    with Watcher() as watcher:
        for _ in range(2):
            scaler.scale(module(ids).sum()).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(module.parameters(), 1)
    assert_same_bits(values_of(module), before)
    with watcher:
        scaler.step(optimizer)
        optimizer.zero_grad(set_to_none=False)
    assert 0 < watcher.largest < 5000
    assert (values_of(module)["weight"] != before["weight"]).any(1).sum() == 20


def test_a_buffer_of_ids_may_be_refilled_before_the_step(device):
    module, ids = Embedding(4, 4, device=device), torch.tensor([1], device=device)
    module.weight.data.zero_()
    module(ids).sum().backward()
    ids.fill_(2)
    optim.SGD(module.parameters(), 1).step()
    assert module.weight[:, 0].tolist() == [0, -1, 0, 0]


def test_a_gradient_that_is_overwritten_before_the_step_raises(device):
    module, gradient = Embedding(4, 4, device=device), torch.ones(1, 4, device=device)
    before = values_of(module)
    module(torch.tensor([1], device=device)).backward(gradient)
    gradient.zero_()
    with raises("has been modified by an inplace operation since backward()"):
        optim.SGD(module.parameters(), 1).step()
    assert_same_bits(values_of(module), before)


def test_a_second_derivative_raises(device):
    module = Embedding(4, 4, device=device)
    loss = module(torch.tensor([1], device=device)).square().sum()
    (gradient,) = torch.autograd.grad(loss, module.weight, create_graph=True)
    with raises("second derivative"):
        gradient.sum().backward()


@every_place
def test_an_averaged_model(device, place):
    model, seen = Model(device, place=place), []
    average, optimizer = AveragedModel(model), optimizer_for(model, "SGD")
    for _ in range(3):
        plain_step(model, optimizer, batch := batch_on(device))
        average.update_parameters(model)
        average(batch)
        seen.append(values_of(model))
    mean = {name: sum(each[name] for each in seen) / 3 for name in seen[0]}
    assert_close(values_of(average.module), mean)


def test_a_large_dense_gradient_moves_only_its_rows(device):
    """Rows without a gradient lie between the others, in many tasks and tiles."""
    module = Embedding.from_pretrained(torch.zeros(200_000, 4, device=device), freeze=False)
    is_used = torch.rand(200_000, device=device) < torch.linspace(0, 1, 200_000).to(device) ** 4
    module.weight.grad = is_used[:, None].repeat(1, 4).float()
    optim.SGD(module.parameters(), 1).step()
    assert torch.equal(module.weight, -module.weight.grad)


def test_one_gradient_for_two_tables(device):
    first, second = (Embedding(3, 4, device=device) for _ in range(2))
    before = first.weight + second.weight
    first(torch.tensor([1], device=device)).sum().backward()
    second.weight.grad = first.weight.grad
    optim.SGD([first.weight, second.weight], 1).step()
    assert_close((before - first.weight - second.weight)[:, 0].tolist(), [0.0, 2.0, 0.0])


def test_a_gradient_gets_memory_when_its_memory_is_asked_for():
    module = Embedding(3, 4)
    for memory_of in (torch.from_dlpack, lambda _: module.share_memory().weight.grad):
        module.zero_grad()
        module(torch.tensor([1])).sum().backward()
        with raises("data pointer"):
            torch.utils.dlpack.to_dlpack(module.weight.grad)
        assert memory_of(module.weight.grad)[:, 0].tolist() == [0, 1, 0]


def test_a_pruned_table(device):
    model, batch = Model(device), batch_on(device)
    prune.l1_unstructured(item := model.tables["item"], "weight", 0.3)
    optimizer = optimizer_for(model, "SGD")
    for _ in range(2):
        plain_step(model, optimizer, batch)
    rows = (item.weight_orig * item.weight_mask)[batch["user"]]
    assert_same_bits(model.tables(batch | {"history": batch["user"]})["history"], rows)
