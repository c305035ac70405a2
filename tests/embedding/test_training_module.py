"""The modules' arguments and methods, and how they are saved, copied and moved."""

import copy
import inspect
import io

import pytest
import torch

from harness.embedding.lookups import int8_values
from harness.embedding.training import (
    HYPER,
    Batch,
    Model,
    assert_close,
    assert_same_state,
    dense,
    every_optimizer,
    specs,
    split,
    state_of,
    step,
    values_of,
)
from harness.support import assert_same_bits, ops, raises
from serrate.embedding import (
    ComputeDevice,
    DoesNotHavePrefix,
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)
from serrate.embedding import SplitTableBatchedEmbeddingBagsCodegen as Split

ADAM, ROWWISE = OptimType.ADAM, OptimType.EXACT_ROWWISE_ADAGRAD
MIXED = [EmbeddingLocation.MANAGED, EmbeddingLocation.DEVICE]


def saved_and_loaded(thing, **options):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, **options)


@every_optimizer
def test_a_resumed_run_equals_an_uninterrupted_one(device, optimizer):
    module, resumed = (
        split([8, 20], device, optimizer, weights_precision=SparseType.BF16) for _ in "ab"
    )
    batches, random = (
        [Batch.random(module) for _ in range(4)],
        torch if device == "cpu" else torch.cuda,
    )
    step(resumed, batches[3])
    for batch in batches[:2]:
        step(module, batch)
    checkpoint, noise = saved_and_loaded((module.state_dict(), random.get_rng_state()))
    resumed.load_state_dict(checkpoint)
    for each in (module, resumed):
        random.set_rng_state(noise)
        for batch in batches[2:]:
            step(each, batch)
    assert_same_state(module, resumed)


def test_a_state_dict_of_other_tables_is_refused_whole(device):
    module, other = split([4, 4], device, rows=[3, 5]), split([4, 4], device, rows=[5, 3])
    other.init_embedding_weights_uniform(0, 1)
    before = state_of(module)
    with raises(
        "hash_size_cumsum must be [0, 3, 8] for this module's tables and features, got [0, 5, 8]"
    ):
        module.load_state_dict(other.state_dict())
    assert_same_bits(state_of(module), before)


@pytest.mark.parametrize("clone", [copy.deepcopy, saved_and_loaded])
def test_a_copy_trains_on_its_own_and_keeps_host_tables_on_the_host(device, clone):
    module = split([8, 20], device, ADAM, locations=MIXED)
    batch = Batch.random(module)
    step(module, batch)
    module.set_learning_rate(0.5)
    twin, before = clone(module), state_of(module)
    step(twin, batch)
    assert_same_bits(state_of(module), before)
    step(module, batch)
    assert_same_state(twin, module)
    for buffer in (twin.weights_uvm, twin.momentum1_uvm, twin.momentum2_uvm):
        assert ops.is_uvm_tensor(buffer) == (device == "cuda")

    module = dense([8], device)
    batch = Batch.random(module)
    assert_same_bits(batch.through(clone(module)), batch.through(module))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "round_trip",
    [lambda m: m.cpu().cuda(), lambda m: saved_and_loaded(m, map_location="cpu").cuda(), copy.copy],
)
def test_a_module_moves_between_devices(round_trip):
    module, twin = (split([8, 20], "cuda", ADAM, locations=MIXED) for _ in "ab")
    twin, batch = round_trip(twin), Batch.random(module)
    assert ops.is_uvm_tensor(twin.weights_uvm)
    assert_same_bits(step(twin, batch), step(module, batch))
    assert_same_state(twin, module)
    assert_close(step(twin.cpu(), batch.to("cpu")), step(module, batch))


@pytest.mark.parametrize("assign", [False, True])
def test_construction_on_meta(device, assign):
    real = split([8, 20], device, ADAM, locations=MIXED)
    with torch.device("meta"):
        module, plain = Split(real.embedding_specs, optimizer=ADAM, **HYPER), dense([8], device)
    batch = Batch.random(real)
    assert batch.to("meta").through(module).shape == (9, 28)
    assert all(table.is_meta for table in [*module.split_embedding_weights(), plain.weights])

    if not assign:
        module.to_empty(device=device)
        assert_same_state(module, Split(real.embedding_specs, optimizer=ADAM, device=device))
    module.load_state_dict(copy.deepcopy(real.state_dict()), assign=assign)
    assert ops.is_uvm_tensor(module.weights_uvm) == (device == "cuda")
    assert_same_bits(step(module, batch), step(real, batch))
    assert_same_state(module, real)

    plain.to_empty(device=device)
    assert 0.5 < plain.weights.std() < 2
    assert_close(step(plain, batch := Batch.random(plain)), Model(plain).gradients(batch)[0])


def test_a_parametrized_dense_module_loads_and_moves(device):
    module = dense([8], device)
    torch.nn.utils.parametrize.register_parametrization(module, "weights", torch.nn.Tanh())
    batch = Batch.random(module)
    expected = batch.through(module)
    module.to(device).load_state_dict(module.state_dict())
    assert_same_bits(batch.through(module), expected)


def test_a_copy_made_for_inference_still_warns(device):
    with torch.inference_mode():
        module = copy.deepcopy(split([8], device))
        batch = Batch.random(module)
        batch.ids[0] = -2
        batch.through(module).cpu()
    with torch.no_grad(), pytest.warns(UserWarning, match="an earlier batch"):
        Batch.random(module).through(module)


def test_casting_a_model_leaves_fused_tables_their_precision(device):
    module, twin = (split([8], device, ROWWISE) for _ in "ab")
    torch.nn.Sequential(twin).bfloat16()
    batch = Batch.random(module)
    assert_same_bits(step(twin, batch), step(module, batch))
    assert_same_state(twin, module)


@pytest.mark.parametrize("optimizer", [ADAM, OptimType.EXACT_ROWWISE_ADAGRAD], ids=str)
def test_settings_are_those_of_the_forward_pass(device, optimizer):
    module = split([8], device, optimizer)
    model, batch = Model(module), Batch.random(module)
    changes = [
        lambda: module.set_learning_rate(0.5),
        lambda: module.update_hyper_parameters(
            {"lr": 2, "eps": 1, "beta1": 0.5, "beta2": 0.25, "weight_decay": 0}
        ),
        lambda: module.learning_rate_tensor.fill_(0.125),
        lambda: module.set_learning_rate(2),
        lambda: None,
    ]
    for change in changes:
        model.count = module.iter.item()
        output = batch.through(module)
        model.step(batch, torch.ones(9, 8))
        change()
        output.sum().backward()
        model.assert_matches()
    module.set_optimizer_step(0)
    model.count = 0
    assert_close(step(module, batch), model.step(batch)[0])
    model.assert_matches()
    assert (module.get_learning_rate(), module.optimizer_args.beta2, module.step) == (2, 0.25, 6)


def test_an_unchanged_learning_rate_touches_no_tensor():
    module = split([8], "cpu", learning_rate=0.1)
    assert module.get_learning_rate() == torch.tensor(0.1).item()
    version = module.learning_rate_tensor._version
    module.set_learning_rate(0.1)
    assert module.learning_rate_tensor._version == version


def test_a_frozen_module_does_not_train(device):
    module = split([8], device).requires_grad_(False)
    batch, before = Batch.random(module, is_weighted=True), state_of(module)
    assert not batch.through(module).requires_grad
    batch.weights.requires_grad_()
    step(module, batch)
    assert batch.weights.grad.any()
    assert_same_bits(state_of(module), before)


def test_an_int8_output_has_no_gradient(device):
    module = split([8], device, output_dtype=SparseType.INT8)
    output = (batch := Batch.random(module)).through(module)
    assert not output.requires_grad
    assert_close(int8_values(output.cpu()), Model(module).gradients(batch)[0], 0.03)


def test_views_of_weights_and_states(device):
    module = split(
        [4, 8],
        device,
        OptimType.PARTIAL_ROWWISE_ADAM,
        [3, 5],
        MIXED,
        weights_precision=SparseType.INT8,
    )
    assert [table.shape for table in module.split_embedding_weights()] == [(3, 12), (5, 16)]
    module.init_embedding_weights_uniform(2, 3)
    assert all(table.min() > 1.99 and table.max() < 3.01 for table in values_of(module))

    states = module.get_optimizer_state()
    assert [{name: state.shape for name, state in of_table.items()} for of_table in states] == [
        {"exp_avg": (3, 4), "exp_avg_sq": (3,)},
        {"exp_avg": (5, 8), "exp_avg_sq": (5,)},
    ]
    states[1]["exp_avg_sq"].fill_(1)
    assert module.get_optimizer_buffer("momentum2_dev").tolist() == [0] * 3 + [1] * 5
    *buffers, placements, offsets = module.get_states("momentum1")
    assert [len(buffer) for buffer in buffers] == [40, 0, 12]
    assert (placements.tolist(), offsets.tolist(), len(module.get_all_states())) == (
        [1, 0],
        [0, 0],
        3,
    )
    with pytest.raises(DoesNotHavePrefix):
        module.get_states("prev_iter")
    assert (
        split([4], device).get_optimizer_state()
        == split([4], device).split_optimizer_states()
        == []
    )


def test_pruned_rows_are_reset(device):
    module = split([4, 4], device, ROWWISE, rows=3)
    step(module, Batch(torch.arange(6) % 3, torch.tensor([0, 3, 6])).to(device))
    arguments = [torch.tensor(each) for each in ([2, 0, 1], [0, 1, 3], [0, 1], [1, 0])]
    module.reset_embedding_weight_momentum(*arguments)
    kept = [[False, False, True], [True, True, False]]
    assert [table.all(1).tolist() for table in values_of(module)] == kept
    assert [state.bool().tolist() for (state,) in module.split_optimizer_states()] == kept
    with raises("pruned_indices must be below table 0's 3 rows, got 5", IndexError):
        module.reset_embedding_weight_momentum(arguments[0] + 5, *arguments[1:])


class Extras:
    def __init__(self):
        self.use_rowwise_bias_correction = True


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            (name, object())
            for name in inspect.signature(Split).parameters
            if name.endswith(
                ("_regularization", "reporter_config", "prefetch_config", "multiplexer_config")
            )
        ),
        ("ensemble_mode", object()),
        ("emainplace_mode", object()),
        ("global_weight_decay", object()),
        ("enable_raw_embedding_streaming", True),
        ("optimizer", OptimType.ENSEMBLE_ROWWISE_ADAGRAD),
        ("optimizer_state_dtypes", {"momentum1": SparseType.BF16}),
        ("weight_decay_mode", WeightDecayMode.COUNTER),
        ("weights_precision", SparseType.NFP8),
        ("output_dtype", SparseType.INT4),
    ],
)
def test_an_option_that_we_lack_is_named(name, value):
    with raises(f"serrate does not offer {name}", NotImplementedError):
        Split(specs([4], "cpu"), **{name: value})


def test_errors_of_the_constructor():
    host = EmbeddingLocation.HOST, ComputeDevice.CPU
    with raises("does not offer use_rowwise_bias_correction", NotImplementedError):
        Split([(1, 4, *host)], extra_optimizer_config=Extras())
    with raises("does not offer EmbeddingLocation MTIA", NotImplementedError):
        Split([(1, 4, EmbeddingLocation.MTIA, ComputeDevice.CUDA)])
    for tables, options, message in [
        ([], {}, "at least one table"),
        ([(1, 8193, *host)], {}, "a width from 1 to 8192, got 1 and 8193"),
        ([(-1, 4, *host)], {}, "got -1 and 4"),
        (
            [(1, 4, *host)] * 2,
            {"feature_table_map": [1, 1]},
            "Each table must have at least one feature",
        ),
        ([(1, 4, *host)], {"feature_table_map": [0, 1]}, "from 0 to 0, got [0, 1]"),
        ([(1, 4, *host), (1, 8, *host)], {"pooling_mode": PoolingMode.NONE}, "Mixed dimension"),
        (
            [(1, 4, *host), (1, 8, *host)],
            {"optimizer": OptimType.NONE},
            "mixed embedding dimension",
        ),
        ([(1, 4, *host)], {"optimizer": OptimType.SGD}, "deprecated"),
        ([(1, 4, *host), (1, 4, 0, 1)], {}, "Heterogenous compute_devices"),
        ([(1, 4, EmbeddingLocation.HOST, ComputeDevice.CUDA)], {}, "HOST doesn't work for CUDA"),
        (
            [(1, 4, EmbeddingLocation.DEVICE, ComputeDevice.CPU)],
            {},
            "only for EmbeddingLocation.HOST",
        ),
    ]:
        with raises(message, AssertionError):
            Split(tables, **options)


def test_errors_of_a_call(device):
    module = split([4, 4], device, ADAM)
    ids, offsets = torch.arange(2, device=device), torch.arange(3, device=device)
    with raises("offsets must have T * B + 1 entries for the T = 2 features, got 2"):
        module(ids, offsets[1:])
    with raises("indices must be int32 or int64, got float32"):
        module(ids.float(), offsets)
    with raises("must have shape [2], got [3]"):
        module(ids, offsets, offsets.float())
    with raises("Setting hyper-parameter eta is not supported", NotImplementedError):
        module.update_hyper_parameters({"lr": 1, "eta": 1})
    assert (module.iter.item(), module.get_learning_rate()) == (0, HYPER["learning_rate"])

    output = module(ids, offsets)
    ids += 1
    with raises("modified by an inplace operation"):
        output.sum().backward()
