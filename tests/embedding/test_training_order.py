"""When the fused update runs, and when it does not."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from harness.embedding.cache import cached
from harness.embedding.training import (
    Batch,
    Model,
    assert_close,
    assert_same_state,
    bags,
    dense,
    gradient_for,
    split,
    state_of,
    step,
    table_of,
)
from harness.support import assert_same_bits, forbidding_syncs, raises
from serrate.embedding import EmbeddingLocation, OptimType, PoolingMode, SparseType

ADAM = OptimType.ADAM
every_checkpoint = pytest.mark.parametrize("use_reentrant", [False, True])


def ones(device):
    return torch.ones(1, device=device, requires_grad=True)


@every_checkpoint
@pytest.mark.parametrize("depth", [1, 2])
def test_checkpointing_a_module_that_is_called_twice(device, use_reentrant, depth):
    module, twin, scale = split([4], device, ADAM), split([4], device, ADAM), ones(device)
    expected = 4 * table_of(module)[1].square().sum()

    def tower(scale, module=module, depth=depth):
        if depth > 0:
            return checkpoint(
                lambda x: tower(x, depth=depth - 1), scale, use_reentrant=use_reentrant
            )
        return (module(*bags(1, device=device)) * scale).square().sum()

    (tower(scale) + tower(scale)).backward()
    (tower(1, twin, 0) + tower(1, twin, 0)).backward()
    assert_close(scale.grad[0], expected)
    assert_same_state(module, twin)


@every_checkpoint
@pytest.mark.parametrize("has_a_later_call", [False, True])
def test_a_checkpoint_from_before_an_update_is_refused(device, use_reentrant, has_a_later_call):
    module, scale = split([4], device), ones(device)

    def tower():
        def run(scale):
            return (module(*bags(1, device=device)) * scale).square().sum()

        return checkpoint(run, scale, use_reentrant=use_reentrant)

    first, second = tower(), tower()
    first.backward()
    later = tower() if has_a_later_call else None
    with raises("repeating a lookup whose tables an earlier backward() has updated"):
        second.backward()
    (tower() if later is None else later).backward()


def test_per_sample_weights_of_two_calls_in_one_backward(device, run):
    module, weights = split([4], device), [ones(device) for _ in "ab"]
    expected, batch = table_of(module)[1].sum(), bags(1, device=device)
    run(lambda: sum(module(*batch, each).sum() for each in weights))().backward()
    assert_close([each.grad[0] for each in weights], [expected] * 2)


@pytest.mark.parametrize("precision", [SparseType.FP32, SparseType.BF16, SparseType.INT8], ids=str)
@pytest.mark.parametrize("batch_sizes", [None, [[2, 1], [0, 3], [4, 4], [1, 0]]])
@pytest.mark.parametrize("is_cached", [False, True])
def test_per_sample_weights_after_another_calls_update(device, precision, batch_sizes, is_cached):
    options = {"weights_precision": precision, "pooling_mode": PoolingMode.MEAN}
    options |= {} if is_cached else {"locations": [EmbeddingLocation.DEVICE] * 4}
    module = cached(device, dims=[3, 16, 132, 4], **options)
    batch = Batch.random(module, 30, is_weighted=True, batch_sizes=batch_sizes)
    batch.ids[::7] = -1
    expected = Model(module).gradients(batch)[2]
    batch.weights.requires_grad_()
    output = batch.through(module)
    for _ in range(2):
        step(module, batch.to(device))
    output.backward(gradient_for(output))
    assert_close(batch.weights.grad, expected, 1e-4)


def test_a_retained_graph_keeps_its_rows_and_updates_each_time(device, run):
    module, weights = split([4], device), ones(device)
    before, batch = table_of(module), bags(1, device=device)
    loss = run(lambda: module(*batch, weights).sum())()
    with torch._functorch.config.patch(donated_buffer=False):
        for is_retained in (True, True, False):
            loss.backward(retain_graph=is_retained)
    assert_close(weights.grad[0], 3 * before[1].sum())
    assert_close(table_of(module)[1], before[1] - 0.75)


def test_a_write_between_the_passes_is_refused_or_left_out(device):
    module, weights = split([4], device), ones(device)
    (old_view,), expected = module.split_embedding_weights(), table_of(module)[1].sum()
    loss = module(*bags(1, device=device), weights).sum()
    module.init_embedding_weights_uniform(5, 6)
    loss.backward()
    assert_close(weights.grad[0], expected)

    loss = module(*bags(1, device=device), weights).sum()
    old_view.zero_()
    with raises("modified by an inplace operation"):
        loss.backward()


def test_a_tied_table_gives_the_gradient_of_its_old_rows(device, run):
    module, query = split([4], device), torch.ones(4, device=device, requires_grad=True)
    (rows,), expected, batch = (
        module.split_embedding_weights(),
        table_of(module).sum(0),
        bags(1, device=device),
    )
    run(lambda: (rows @ query).sum() + module(*batch).sum())().backward()
    assert_close(query.grad, expected)

    later = (rows @ query).sum()
    module(*batch).sum().backward()
    with raises("modified by an inplace operation"):
        later.backward()


def test_a_gradient_that_is_a_view_of_the_table(device):
    module = split([4], device)
    (rows,), before = module.split_embedding_weights(), table_of(module)
    module(*bags(*range(39, -1, -1), device=device)).backward(rows)
    assert_close(table_of(module), before - 0.25 * before.flip(0))


def test_states_that_share_memory_with_the_weights_are_refused(device):
    module = split([4], device, OptimType.EXACT_ADAGRAD, locations=[EmbeddingLocation.DEVICE])
    module.momentum1_dev = module.weights_dev
    with raises("the weights and their states must not share memory"):
        step(module, Batch.random(module))


def test_a_gradient_for_other_inputs_does_not_train(device, run):
    module, weights, batch = split([4], device, ADAM), ones(device), bags(1, device=device)
    before, loss_of = state_of(module), run(lambda: module(*batch, weights).sum())
    (gradient,) = torch.autograd.grad(loss_of(), weights)
    loss_of().backward(inputs=[weights])
    assert_close([gradient[0], weights.grad[0]], [table_of(module)[1].sum()] * 2)
    assert_same_bits(state_of(module), before)

    loss_of().backward(inputs=list(module.parameters()))
    torch.autograd.grad(loss_of(), module.placeholder_autograd_tensor, allow_unused=True)
    assert module.iter.item() == 2


def test_a_backward_pass_that_fails_updates_nothing(device):
    def fail(gradient):
        raise ZeroDivisionError

    module, twin, early = split([4], device, ADAM), split([4], device, ADAM), ones(device) * 1
    early.register_hook(fail)
    with pytest.raises(ZeroDivisionError):
        (early + module(*bags(1, device=device)).sum()).backward()
    for each in (module, twin):
        each(*bags(2, device=device)).sum().backward()
    assert_same_state(module, twin)


@pytest.mark.parametrize("name", ["placeholder_autograd_tensor", "weights_host"])
@pytest.mark.parametrize("is_early", [False, True])
def test_freezing_either_parameter_freezes_the_tables(name, is_early, run):
    module, batch = split([4], "cpu", ADAM), bags(1, device="cpu")
    before, loss_of = state_of(module), run(lambda: module(*batch, weights).sum())
    weights = ones("cpu")
    module.get_parameter(name).requires_grad_(not is_early)
    loss = loss_of()
    module.get_parameter(name).requires_grad_(False)
    loss.backward()
    assert_same_bits(state_of(module), before)

    module.requires_grad_()
    loss_of().backward()
    assert module.iter.item() == 1


def test_evaluation_does_not_advance_adam(device, run):
    module, twin, batch = split([4], device, ADAM), split([4], device, ADAM), bags(1, device=device)
    look_up = run(lambda: module(*batch))
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert look_up().requires_grad == (mode is torch.enable_grad)
    assert module.iter.item() == 0
    (look_up().sum() + twin(*batch).sum()).backward()
    assert_same_state(module, twin)


@pytest.mark.parametrize("make", [split, dense])
def test_second_derivatives_and_tangents_are_refused(device, make):
    module, weights, batch = make([4], device), ones(device), bags(1, device=device)
    output = module(*batch, weights).sum()
    (gradient,) = torch.autograd.grad(output, weights, create_graph=True)
    assert_close(gradient[0], table_of(module)[1].sum())
    with raises("have no second derivative", NotImplementedError):
        (output + gradient.square().sum()).backward()

    with torch.no_grad(), forward_ad.dual_level():
        assert_same_bits(module(*batch)[0], table_of(module)[1])
        with raises("no forward-mode derivative", NotImplementedError):
            module(*batch, forward_ad.make_dual(weights.detach(), weights.detach()))


@pytest.mark.unsanitized
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_autograd_may_be_turned_on_after_compiling(backend, fresh_compiler):
    module, twin, batch = split([4], "cpu"), split([4], "cpu"), bags(1, 2, device="cpu")
    loss = torch.compile(lambda: (module(*batch) + module(*batch)).sum(), backend=backend)()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda loss: loss.backward(), backend=backend)(loss)
    (twin(*batch) + twin(*batch)).sum().backward()
    assert_same_state(module, twin)


@pytest.mark.cuda
def test_kept_rows_wait_for_nothing():
    module, weights, batch = split([4], "cuda", ADAM), ones("cuda"), bags(1, device="cuda")
    expected = table_of(module)[1].sum()
    with forbidding_syncs():
        for loss in [module(*batch, weights).sum() for _ in "ab"]:
            loss.backward()
    assert_close(weights.grad[0], 2 * expected)


@pytest.mark.cuda
def test_a_lookup_on_a_side_stream_with_its_backward_on_another():
    module, twin, stream = split([8], "cuda"), split([8], "cuda"), torch.cuda.Stream()
    batch = Batch.random(module, 300)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        output = batch.through(module)
        output.register_hook(lambda gradient: (torch.cuda._sleep(20_000_000), gradient * 2)[1])
        loss = output.sum()
    torch.cuda.current_stream().wait_stream(stream)
    loss.backward()
    (2 * batch.through(twin).sum()).backward()
    assert_same_state(module, twin)


@pytest.mark.cuda
@pytest.mark.unsanitized
def test_graphed_callables_train():
    module, twin, batch = split([4], "cuda"), split([4], "cuda"), bags(1, device="cuda")
    graphed = torch.cuda.make_graphed_callables(module, batch, allow_unused_input=True)
    twin.load_state_dict(module.state_dict())
    for _ in range(2):
        (graphed(*batch).sum() + twin(*batch).sum()).backward()
    assert_same_state(module, twin)
