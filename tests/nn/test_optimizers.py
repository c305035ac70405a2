"""Each optimizer's formula, its state, and resuming from it."""

import copy
import io

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from harness.support import assert_same_bits, raises
from serrate import embedding, optim
from serrate.nn import Embedding, EmbeddingBag
from tests.nn.support import (
    EPS,
    Model,
    assert_close,
    batch_on,
    every_place,
    optimizer_for,
    plain_step,
    values_of,
)

LIKE_PYTORCHS = [
    ("SGD", {"momentum": 0.9}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("SGD", {"weight_decay": 0.1, "maximize": True}),
    ("Adagrad", {"initial_accumulator_value": 0.3, "lr_decay": 0.5, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.05, "eps": EPS, "betas": (0.8, 0.9)}),
    ("Adam", {"lr": 0.05, "eps": EPS, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.05, "eps": EPS, "weight_decay": 0.1}),
]


@pytest.mark.parametrize("place", ["device", "cached"])
@pytest.mark.parametrize(("name", "options"), LIKE_PYTORCHS, ids=str)
def test_rows_that_are_looked_up_get_pytorchs_update_and_others_none(device, place, name, options):
    model = Model(device, place=place)
    twin, optimizer = model.twin(), optimizer_for(model, name, **options)
    theirs = optimizer_for(twin, name, torch.optim, **options)
    for _ in range(4):
        before = copy.deepcopy([(each, theirs.state[each]) for each in twin.tables.parameters()])
        plain_step(model, optimizer, batch := batch_on(device))
        plain_step(twin, theirs, batch)
        for weight, (old, old_state) in zip(twin.tables.parameters(), before, strict=True):
            is_idle = ~weight.grad.any(1)
            weight.data[is_idle] = old.data[is_idle]
            for key, state in theirs.state[weight].items():
                if key != "step":
                    state[is_idle] = old_state[key][is_idle] if old_state else 0
        assert_close(values_of(model), values_of(twin))


def test_adam_is_sparse_adam_but_for_eps(device):
    ours = Embedding(30, 8, device=device)
    theirs = torch.nn.Embedding.from_pretrained(ours.weight.detach().clone(), False, sparse=True)
    optimizers = [
        kind(module.parameters(), 0.1, eps=1e-12)
        for kind, module in ((optim.Adam, ours), (torch.optim.SparseAdam, theirs))
    ]
    for ids in torch.randint(30, (5, 12), device=device):
        for module, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            module(ids).exp().sum().backward()
            optimizer.step()
    assert_close(ours.weight, theirs.weight)


@pytest.mark.parametrize(
    ("name", "fused", "options"),
    [
        ("RowWiseAdagrad", "EXACT_ROWWISE_ADAGRAD", {"eps": EPS}),
        ("PartialRowWiseAdam", "PARTIAL_ROWWISE_ADAM", {"eps": EPS}),
        ("LAMB", "LAMB", {"eps": EPS, "weight_decay": 0.1}),
        ("PartialRowWiseLAMB", "PARTIAL_ROWWISE_LAMB", {"eps": EPS, "weight_decay": 0.1}),
        ("LarsSGD", "LARS_SGD", {"momentum": 0.8, "eta": 0.1, "weight_decay": 0.1}),
    ],
)
def test_the_others_are_the_fused_modules(device, name, fused, options):
    ours = EmbeddingBag(30, 8, mode="sum", include_last_offset=True, device=device)
    optimizer = getattr(optim, name)(ours.parameters(), 0.1, **options)
    place = ("HOST", "CPU") if device == "cpu" else ("DEVICE", "CUDA")
    theirs = embedding.SplitTableBatchedEmbeddingBagsCodegen(
        [(30, 8, embedding.EmbeddingLocation[place[0]], embedding.ComputeDevice[place[1]])],
        optimizer=embedding.OptimType[fused],
        learning_rate=0.1,
        **options,
    )
    (table,) = theirs.split_embedding_weights()
    table.copy_(ours.weight.detach())
    for ids in torch.randint(30, (3, 12), device=device):
        for module in (ours, theirs):
            module(ids, ids.new_tensor([0, 5, 12])).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(ours.weight.detach(), table)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam"])
def test_a_rate_in_a_tensor(device, name):
    model, batch = Model(device), batch_on(device)
    twin = copy.deepcopy(model)
    plain_step(model, optimizer_for(model, name, lr=torch.tensor(0.25, device=device)), batch)
    plain_step(twin, optimizer_for(twin, name, lr=0.25), batch)
    assert_close(values_of(model), values_of(twin))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_updates_below_the_last_bit_count_on_average(device, dtype):
    module = Embedding.from_pretrained(torch.ones(64, 64, dtype=dtype, device=device), False)
    optimizer, ids = optim.SGD(module.parameters(), 1e-4), torch.arange(64, device=device)
    for _ in range(50):
        optimizer.zero_grad()
        module(ids).sum().backward()
        optimizer.step()
    assert module.weight.float().mean().item() == pytest.approx(0.995, abs=5e-4)


def through_pickle(saved, loaded, folder):
    torch.save([each.state_dict() for each in saved], file := io.BytesIO())
    file.seek(0)
    for each, state in zip(loaded, torch.load(file, map_location="cpu"), strict=True):
        each.load_state_dict(state)


def through_dcp(saved, loaded, folder):
    dcp.save(dict(enumerate(get_state_dict(*saved))), checkpoint_id=folder, no_dist=True)
    model, optimizer = get_state_dict(*loaded)
    dcp.load({0: model, 1: optimizer}, checkpoint_id=folder, no_dist=True)
    set_state_dict(*loaded, model_state_dict=model, optim_state_dict=optimizer)


def through_safetensors(saved, loaded, folder):
    safetensors.torch.save_file(saved[0].state_dict(), folder / "model")
    loaded[0].load_state_dict(safetensors.torch.load_file(folder / "model"))
    state = saved[1].state_dict()
    flat = {f"{n}.{key}": it for n, each in state["state"].items() for key, it in each.items()}
    safetensors.torch.save_file(flat, folder / "optimizer")
    nested = {}
    for name, tensor in safetensors.torch.load_file(folder / "optimizer").items():
        number, key = name.split(".")
        nested.setdefault(int(number), {})[key] = tensor
    loaded[1].load_state_dict(state | {"state": nested})


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@every_place
@pytest.mark.parametrize("through", [through_pickle, through_dcp, through_safetensors])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("SGD", torch.bfloat16), ("RowWiseAdagrad", torch.float32), ("Adam", torch.float16)],
    ids=str,
)
def test_training_resumes_bit_for_bit(device, place, through, name, dtype, tmp_path):
    models = [Model(device, place=place, dtype=dtype) for _ in range(2)]
    runs = [(model, optimizer_for(model, name)) for model in models]
    for _ in range(2):
        plain_step(*runs[0], batch_on(device))
    through(*runs, tmp_path)
    for _ in range(2):
        batch = batch_on(device)
        assert_same_bits(*(plain_step(*run, batch) for run in runs))
    assert_same_bits(*map(values_of, models))


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_a_run_moves_from_pytorch_and_back(device, name):
    model, batches = Model(device), [batch_on(device) for _ in range(3)]
    steady, switched = model.twin(), model.twin()
    runs = [(each, optimizer_for(each, name, torch.optim)) for each in (steady, switched)]
    ours = model, optimizer_for(model, name)
    for batch in batches:
        plain_step(*runs[0], batch)
    plain_step(*runs[1], batches[0])
    through_pickle(runs[1], ours, None)
    plain_step(*ours, batches[1])
    through_pickle(ours, runs[1], None)
    plain_step(*runs[1], batches[2])
    assert_close(values_of(switched), values_of(steady))


@pytest.mark.parametrize(
    ("other", "message"), [("Adam", "another optimizer's"), ("RowWiseAdagrad", "the shape [40, 8]")]
)
def test_another_optimizers_state_is_refused(other, message):
    model = Model("cpu")
    plain_step(model, saved := optimizer_for(model, other), batch_on("cpu"))
    with raises(message, ValueError):
        optimizer_for(model, "Adagrad").load_state_dict(saved.state_dict())


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("SGD", {"dampening": 0.1}, NotImplementedError),
        ("Adam", {"amsgrad": True}, NotImplementedError),
        ("Adagrad", {"differentiable": True}, NotImplementedError),
        ("Adagrad", {"lr": -1}, ValueError),
        ("Adam", {"betas": (0.9, 1)}, ValueError),
        ("Adam", {"momentum": 0.9}, TypeError),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(name, options, error):
    with raises(next(iter(options)), error):
        optimizer_for(Model("cpu"), name, **options)


@pytest.mark.parametrize("name", ["RowWiseAdagrad", "Adam"])
def test_a_table_may_grow_only_before_the_first_step(device, name):
    module, ids = Embedding(10, 4, device=device), torch.tensor([9, 14], device=device)
    optimizer = optimizer_for(module, name)
    module.weight.data = torch.zeros(15, 4, device=device)
    plain_step(lambda ids: module(ids).sum(), optimizer, ids)
    assert module.weight.any(1).nonzero().flatten().tolist() == [9, 14]
    module.weight.data = torch.zeros(20, 4, device=device)
    with raises("must have the shape [20", ValueError):
        plain_step(lambda ids: module(ids).sum(), optimizer, ids)


def test_a_model_may_become_float64_after_its_optimizer_is_built(device):
    module, ids = Embedding(10, 4, device=device), torch.tensor([9], device=device)
    optimizer, before = optim.Adam(module.parameters(), 0.5), module.double().weight.clone()
    plain_step(lambda ids: module(ids).sum(), optimizer, ids)
    assert_close((before - module.weight).sum(1).tolist(), [0.0] * 9 + [2.0])
