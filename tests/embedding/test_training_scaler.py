"""The fused optimizers under `torch.amp.GradScaler`."""

import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness.embedding.cache import cached, learned
from harness.embedding.training import (
    Batch,
    assert_close,
    assert_same_state,
    bags,
    every_optimizer,
    split,
    state_of,
    table_of,
)
from harness.support import assert_same_bits, forbidding_syncs, raises
from serrate.embedding import OptimType, SparseType

ADAM = OptimType.ADAM


class Trainer:
    """Has one dense parameter, since a scaler needs an optimizer."""

    def __init__(self, device, kind=torch.amp.GradScaler, **options):
        self.bias = nn.Parameter(torch.zeros((), device=device))
        self.optimizer, self.scaler = torch.optim.SGD([self.bias], 1), kind(device, **options)

    def step(self, *losses):
        self.optimizer.zero_grad()
        for loss in losses:
            self.scaler.scale(loss + self.bias * 2**-7).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()


@every_optimizer
def test_the_tables_get_the_unscaled_gradient(device, optimizer):
    options = {"gradient_clipping": True, "max_gradient": 0.5}
    module, twin = (cached(device, optimizer, **options) for _ in "ab")
    trainer = Trainer(device, growth_interval=1)
    for _ in range(3):
        batch = Batch.random(module)
        trainer.step(batch.through(module).square().sum())
        batch.through(twin).square().sum().backward()
    assert_same_bits(learned(module), learned(twin))
    assert trainer.scaler.get_scale() == 2**19


def test_an_overflow_updates_nothing_and_counts_no_step(device, run):
    module, twin, batch = split([4], device, ADAM), split([4], device, ADAM), bags(1, device=device)
    trainer, before = Trainer(device), state_of(module)
    loss_of = run(lambda: module(*batch).half().float().sum() + module(*batch).sum())
    trainer.step(loss_of())
    assert_same_bits(state_of(module), before)
    # The dense gradient was finite, so the scaler has learnt of it from the tables.
    assert trainer.scaler.get_scale() == 2**15

    trainer.step(loss_of())
    (twin(*batch).sum() + twin(*batch).sum()).backward()
    assert_same_state(module, twin)


def test_a_float16_gradient_is_unscaled_in_float32(device):
    module = split([4], device, output_dtype=SparseType.FP16, learning_rate=2**26)
    before = table_of(module)
    Trainer(device).step(module(*bags(1, device=device)).float().sum() * 2**-26)
    assert_close(table_of(module)[1], before[1] - 1)


def test_only_a_scaled_loss_is_unscaled(device):
    module, batch, trainer = split([4], device), bags(1, device=device), Trainer(device)
    before, plain = table_of(module), module(*batch).sum()
    scaled = trainer.scaler.scale([module(*batch).sum(), module(*batch).sum()])
    plain.backward()
    torch.autograd.backward(scaled)
    Trainer(device, enabled=False).step(module(*batch).sum())
    assert_close(table_of(module)[1], before[1] - 1)


def test_two_scalers_in_one_backward_pass_are_refused(device):
    module, batch = split([4], device), bags(1, device=device)
    with raises("cannot train tables under two GradScalers"):
        sum(Trainer(device).scaler.scale(module(*batch).sum()) for _ in "ab").backward()


def test_gradients_that_an_optimizer_unscales_are_clipped_at_the_right_size(device):
    options = {"gradient_clipping": True, "max_gradient": 0.5}
    module = split([4], device, OptimType.NONE, **options)
    weights = torch.ones(1, device=device, requires_grad=True)
    Trainer(device).step(module(*bags(1, device=device), weights).sum())
    (gradient,) = (each.grad for each in module.parameters() if each.grad is not None)
    assert gradient.to_dense()[1].tolist() == [2**15] * 4
    assert_close(weights.grad[0] / 2**15, table_of(module)[1].sum())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_under_activation_checkpointing(device, use_reentrant):
    module, batch, trainer = split([4], device), bags(1, device=device), Trainer(device)
    before = table_of(module)
    trainer.step(
        checkpoint(
            lambda x: module(*batch).sum() + x * 0, trainer.bias, use_reentrant=use_reentrant
        )
    )
    assert_close(table_of(module)[1], before[1] - 0.25)


def test_a_scaler_of_another_class(device):
    module = split([4], device)

    class Own(torch.amp.GradScaler):
        def scale(self, outputs):
            self._lazy_init_scale_growth_tracker(outputs.device)
            return outputs * self._scale

    before = table_of(module)
    Trainer(device, Own).step(module(*bags(1, device=device)).sum())
    assert_close(table_of(module)[1], before[1] - 0.25)


@pytest.mark.cuda
@pytest.mark.unsanitized
def test_it_waits_for_nothing_and_replays_from_a_cuda_graph():
    module, twin, batch = split([4], "cuda", ADAM), split([4], "cuda", ADAM), bags(1, device="cuda")
    trainer, factor = Trainer("cuda"), torch.ones((), device="cuda")
    trainer.scaler.scale(factor)

    def backward():
        trainer.scaler.scale(module(*batch).sum() * factor + trainer.bias).backward()

    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()), forbidding_syncs():
        backward()
    trainer.optimizer.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        backward()
    stream.synchronize()
    for value in (1, math.inf, 1):
        factor.fill_(value)
        graph.replay()
        trainer.scaler.step(trainer.optimizer)
        trainer.scaler.update()
    for _ in range(3):
        twin(*batch).sum().backward()
    assert_same_state(module, twin)
    assert trainer.scaler.get_scale() == 2**15
