"""A setting has its effect, or is refused."""

import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.embedding.training import (
    NUM_ROWS,
    assert_close,
    assert_same_state,
    bags,
    dense,
    specs,
    split,
    table_of,
)
from harness.support import assert_same_bits, raises
from serrate._switch.fbgemm import options
from serrate.embedding import BoundsCheckMode, OptimType, PoolingMode, SparseType, WeightDecayMode
from serrate.embedding import SplitTableBatchedEmbeddingBagsCodegen as Split

SGD, ADAGRAD, ROWWISE = (
    OptimType.EXACT_SGD,
    OptimType.EXACT_ADAGRAD,
    OptimType.EXACT_ROWWISE_ADAGRAD,
)
L2, DECOUPLE = WeightDecayMode.L2, WeightDecayMode.DECOUPLE


@pytest.mark.parametrize(
    ("optimizer", "settings", "message"),
    [
        (SGD, {"weight_decay": 0.5}, "EXACT_SGD has no weight decay, got weight_decay=0.5"),
        (SGD, {"weight_decay": 0.5, "weight_decay_mode": L2}, "has no weight decay"),
        (ADAGRAD, {"weight_decay": 0.5}, "EXACT_ADAGRAD has no weight decay"),
        (OptimType.NONE, {"weight_decay": 0.5}, "NONE has no weight decay"),
        (
            ROWWISE,
            {"weight_decay": 0.5},
            "only with the weight_decay_mode L2 or DECOUPLE, got NONE",
        ),
        (
            OptimType.ADAM,
            {"weight_decay": 0.5, "weight_decay_mode": L2},
            "NONE or DECOUPLE, got L2",
        ),
        (OptimType.LARS_SGD, {"weight_decay": 1, "weight_decay_mode": DECOUPLE}, "NONE or L2"),
        (SGD, {"momentum": 0.9}, "EXACT_SGD has no momentum, got momentum=0.9"),
        (OptimType.ADAM, {"max_norm": 1.0}, "ADAM caps no norm, got max_norm=1.0"),
    ],
)
def test_what_an_optimizer_would_drop_is_refused(optimizer, settings, message):
    with raises(message, ValueError):
        Split(specs([4], "cpu"), optimizer=optimizer, **settings)
    module = Split(specs([4], "cpu"), optimizer=optimizer)
    before = module.optimizer_args
    with raises(message, ValueError):
        module.optimizer_args = before._replace(**settings)
    assert module.optimizer_args == before


def test_a_refused_change_of_hyper_parameters_changes_none():
    module = split([4], "cpu", momentum=0, weight_decay=0)
    with raises("has no weight decay", ValueError):
        module.update_hyper_parameters({"lr": 1, "weight_decay": 0.5})
    assert module.get_learning_rate() == 0.25


def test_an_option_that_is_off_never_raises(device):
    module = split(
        [4],
        device,
        stats_reporter_config=options.TBEStatsReporterConfig(),
        counter_based_regularization=options.CounterBasedRegularizationDefinition(),
        cowclip_regularization=options.CowClipDefinition(),
        global_weight_decay=options.GlobalWeightDecayDefinition(),
        ensemble_mode=options.EnsembleModeDefinition(),
        emainplace_mode=options.EmainplaceModeDefinition(),
        extra_optimizer_config=options.UserEnabledConfigDefinition(),
        res_params=options.RESParams(),
        is_qr_tbe=False,
    )
    ids, offsets = bags(1, device=device)
    output = module(ids, offsets, hash_zch_identities=ids[None], hash_zch_runtime_meta=ids[None])
    assert_same_bits(output[0], table_of(module)[1])
    with raises("does not offer stats_reporter_config", NotImplementedError):
        split([4], device, stats_reporter_config=options.TBEStatsReporterConfig(interval=5))


def test_preallocated_host_buffers_are_the_tables():
    rows = torch.full((NUM_ROWS * 4,), 3.0)
    module = Split(specs([4], "cpu"), learning_rate=1, preallocated_host_buffers={"weights": rows})
    module(*bags(0, device="cpu")).sum().backward()
    assert rows[:5].tolist() == [2, 2, 2, 2, 3]
    with raises("must be 160 contiguous elements of torch.float32 on cpu, got [3]", AssertionError):
        Split(specs([4], "cpu"), preallocated_host_buffers={"weights": rows[:3]})
    with raises("must name only ['weights']", AssertionError):
        Split(specs([4], "cpu"), preallocated_host_buffers={"momentum1": rows})


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.learning_rate_tensor.fill_(2),
        lambda module: module.learning_rate_tensor.data.mul_(8),
        lambda module: module.learning_rate_tensor.numpy().fill(2),
        lambda module: setattr(module, "learning_rate_tensor", torch.tensor(2.0)),
    ],
)
def test_a_step_follows_learning_rate_tensor(device, run, change):
    module, batch = split([4], device), bags(1, device=device)
    before, loss_of = table_of(module), run(lambda: module(*batch).sum())
    loss_of().backward()
    change(module)
    loss_of().backward()
    assert_close(table_of(module)[1], before[1] - 2.25)


@pytest.mark.cuda
@pytest.mark.unsanitized
def test_a_replayed_step_follows_learning_rate_tensor():
    module, batch = split([4], "cuda"), bags(1, device="cuda")
    before, rate = table_of(module), module.learning_rate_tensor
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        module(*batch).sum().backward()
    rate.fill_(2)
    graph.replay()
    assert_close(table_of(module)[1], before[1] - 2)


class Interrupting(TorchDispatchMode):
    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.left -= 1
        if self.left == -1:
            raise KeyboardInterrupt
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("number", range(8))
def test_an_interrupted_change_can_be_repeated(device, number):
    module, twin = (split([4], device, ADAGRAD) for _ in "ab")
    changes = {"lr": 2, "eps": 1}
    try:
        with Interrupting(number):
            module.update_hyper_parameters(changes)
    except KeyboardInterrupt:
        module.update_hyper_parameters(changes)
    twin.update_hyper_parameters(changes)
    for each in (module, twin):
        each(*bags(1, device=device)).sum().backward()
    assert_same_state(module, twin)


@pytest.mark.parametrize("make", [split, dense])
def test_pooling_mode_may_be_changed(device, make, run):
    module, batch = (
        make([4], device),
        (bags(1, 1, device=device)[0], torch.tensor([0, 2]).to(device)),
    )
    look_up, row = run(lambda: module(*batch)), table_of(module)[1]
    assert_close(look_up()[0], 2 * row)
    module.pooling_mode = PoolingMode.MEAN
    assert_close(look_up()[0], row)
    module.pooling_mode = PoolingMode.NONE
    assert_close(look_up(), row.expand(2, 4))
    with raises("Mixed dimension tables only supported for pooling tables", AssertionError):
        make([4, 8], device).pooling_mode = PoolingMode.NONE


def test_other_attributes_take_effect_or_cannot_change(device):
    module = split([4], device, ROWWISE, weight_decay_mode=L2)
    twin = split([4], device, ROWWISE, weight_decay_mode=DECOUPLE)
    module.weight_decay_mode, module.bounds_check_mode_int = DECOUPLE, BoundsCheckMode.FATAL.value
    for each in (module, twin):
        each(*bags(1, device=device)).sum().backward()
    assert_same_state(module, twin)
    with raises("indices[0] is 99"):
        module(*bags(99, device=device))
    with raises("optimizer cannot change", AttributeError):
        module.optimizer = SGD
    with raises("weights_precision follows the tables", ValueError):
        module.weights_precision = SparseType.FP16


def test_a_compiled_loop_warns_of_ids_outside_their_table(device, run):
    module, batch = split([4], device), bags(100, 200, device=device)
    before, loss_of = table_of(module), run(lambda: module(*batch).sum())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "an earlier batch")
        loss_of().cpu().backward()
    with pytest.warns(UserWarning, match="Such ids read zeros and train nothing"):
        loss_of().backward()
    assert_same_bits(table_of(module), before)


@pytest.mark.parametrize("make", [split, dense])
def test_tables_whose_size_overflows_are_refused(make):
    with raises(f"at most 2^48 rows in all, got {2**62}", AssertionError):
        make([4], "cpu", rows=2**62)
    with pytest.raises(RuntimeError):
        make([8192], "cpu", rows=2**48)
