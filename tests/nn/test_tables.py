"""What `EmbeddingTables` takes and returns."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from harness.embedding.keyed import Keyed
from harness.support import assert_same_bits, forbidding_syncs, raises
from serrate import optim
from serrate.nn import EmbeddingTables, Feature, Table
from tests.nn.support import (
    FEATURES,
    SHAPES,
    Model,
    PlainTables,
    assert_close,
    batch_on,
    every_place,
    jagged,
    offsets_of,
    optimizer_for,
    plain_lookup,
    plain_step,
    tables_on,
    values_of,
)

every_pooling = pytest.mark.parametrize("pooling", ["sum", "mean", None])


def one_table(device, pooling="sum", dim=8):
    return tables_on(device, {"f": Feature("t", pooling)}, {"t": (30, dim)}, init=nn.init.normal_)


@every_place
def test_widths_and_poolings_mix(device, place):
    tables, batch = tables_on(device, place=place), batch_on(device)
    results = tables(batch)
    assert_close(dict(results), PlainTables(tables)(batch))
    pooled = [results[name] for name in ("user", "liked", "visited")]
    assert_same_bits(results.pooled, torch.cat(pooled, 1))
    assert {each.untyped_storage().data_ptr() for each in pooled} == {results.pooled.data_ptr()}
    assert {name: each.shape for name, each in tables.state_dict().items()} == {
        f"{name}.weight": shape for name, shape in SHAPES.items()
    }


def test_by_default_each_table_has_a_summed_feature_and_small_random_values(device):
    tables = EmbeddingTables({"a": Table(1000, 4), "b": Table(5, 3)}, device=device)
    ids = torch.tensor([[1, 2], [4, 4]], device=device)
    assert_close(tables({"b": ids, "a": ids})["b"], tables["b"].weight[ids].sum(1))
    assert 0.049 < tables["a"].weight.abs().max() <= 0.05


@every_pooling
@pytest.mark.parametrize("dim", [3, 16])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_every_form_of_input_and_its_gradient(device, pooling, dim, dtype):
    tables = one_table(device, pooling, dim)
    weight = tables["t"].weight
    ids, offsets = (each.to(dtype) for each in jagged(30, 9, device))
    square = torch.randint(-1, 30, (4, 9), dtype=dtype).to(device)
    forms = [square[0], square, square.T, square[:, ::2], (ids, offsets), (ids, offsets.long())]
    if pooling:
        forms.append((ids, offsets, torch.rand(len(ids), device=device, requires_grad=True)))
    for given in forms:
        result, expected = tables({"f": given})["f"], plain_lookup(weight, given, pooling)
        assert_close(result, expected)
        leaves = [weight, *given[2:]] if isinstance(given, tuple) else [weight]
        gradient = torch.randn_like(result)
        weight.grad = None
        result.backward(gradient)
        found = [leaf.grad.clone() for leaf in leaves]
        assert_close(found, [*torch.autograd.grad(expected, leaves, gradient)])


@every_pooling
def test_a_nested_tensor(device, pooling):
    tables, (ids, offsets) = one_table(device, pooling), jagged(30, 9, device)
    nested = torch.nested.nested_tensor_from_jagged(ids, offsets)
    result = tables({"f": nested})["f"]
    if pooling is None:
        assert result.shape[:2] == nested.shape
        result = result.values()
    assert_same_bits(result, tables({"f": (ids, offsets)})["f"])


@pytest.mark.parametrize(
    "poolings", [["sum"] * 3, ["sum", "mean", "sum"], [None] * 3, ["sum", None, "mean"]], ids=str
)
@pytest.mark.parametrize("order", ["abc", "cab"])
def test_a_keyed_jagged_tensor_stands_for_the_mapping(device, poolings, order):
    features = {name: Feature("t", each) for name, each in zip("abc", poolings, strict=True)}
    tables = tables_on(device, features, {"t": (30, 8)})
    batch = {name: jagged(30, 5, device) for name in order}
    ids, offsets = zip(*batch.values(), strict=True)
    keyed = Keyed([*order], torch.cat(ids), offsets_of(torch.stack(offsets).diff().flatten()))
    assert_same_bits(tables(keyed), tables(batch))


@pytest.mark.peer("torchrec")
@pytest.mark.peer("fbgemm")
def test_torchrecs_own_jagged_tensors(device):
    import torchrec

    tables = tables_on(device, None, {"a": (30, 8), "b": (30, 4)})
    ids, lengths = torch.randint(30, (9,), device=device), torch.tensor([2, 0, 3, 4], device=device)
    weights = torch.rand(9, device=device)
    keyed = torchrec.KeyedJaggedTensor(["a", "b"], ids, weights, lengths.int())
    first = plain_lookup(tables["a"].weight, (ids, offsets_of(lengths[:2]), weights), "sum")
    assert_close(tables(keyed)["a"], first)
    assert_same_bits(tables(keyed.to_dict()), tables(keyed))


@every_pooling
def test_no_samples_and_no_ids(device, pooling):
    tables, nothing = one_table(device, pooling), torch.zeros(0, dtype=torch.int64, device=device)
    optimizer, before = optim.Adagrad(tables.parameters()), values_of(tables)
    for given, size in ((nothing, 0), ((nothing, nothing.new_zeros(4)), 3 * bool(pooling))):
        result = tables({"f": given})["f"]
        assert_same_bits(result, torch.zeros(size, 8))
        result.sum().backward()
        optimizer.step()
    assert_same_bits(values_of(tables), before)


def test_a_buffer_of_fixed_size_may_end_in_padding(device):
    tables, (ids, offsets) = one_table(device, "mean"), jagged(30, 9, device)
    padded = nn.functional.pad(ids, (0, 7), value=-1)
    assert_same_bits(tables({"f": (padded, offsets)}), tables({"f": (ids, offsets)}))
    tables.check()


@pytest.mark.parametrize("output_dtype", [None, torch.bfloat16])
def test_tables_of_several_dtypes(device, output_dtype):
    dtypes = {"user": torch.float16, "item": torch.float32, "city": torch.bfloat16}
    specs = {name: Table(*SHAPES[name], dtype=dtype) for name, dtype in dtypes.items()}
    tables = EmbeddingTables(specs, FEATURES, device=device, output_dtype=output_dtype)
    twin, batch = PlainTables(tables).float(), batch_on(device)
    results, expected = tables(batch), twin(batch)
    assert results.pooled.dtype == (output_dtype or torch.float32)
    torch.testing.assert_close(dict(results), expected, rtol=0.01, atol=1e-3, check_dtype=False)
    for module, rows in ((tables, results), (twin, expected)):
        sum(each.sum() for each in rows.values()).backward()
        optim.SGD(module.parameters(), 0.01).step()
    options = {"rtol": 0.01, "atol": 1e-3, "check_dtype": False}
    torch.testing.assert_close(values_of(tables), values_of(twin), **options)


def _with(name, change):
    return lambda batch: batch | {name: change(batch[name])}


def _lengths(given):
    return given[0], given[1].diff()


WRONG_INPUTS = {
    "missing": (lambda b: {k: v for k, v in b.items() if k != "liked"}, "'liked' is missing"),
    "unknown": (lambda b: b | {"likes": b["liked"]}, "'likes' is unknown"),
    "batch sizes": (_with("history", lambda ids: ids[1:]), "'history' has 5 samples"),
    "lengths": (_with("liked", _lengths), "'liked' has 5 samples, but feature 'user' has 6. B"),
    "float ids": (_with("user", torch.Tensor.float), "'user' must have ids in a tensor of int64"),
    "a list": (_with("user", torch.Tensor.tolist), "'user' must have ids in a tensor"),
    "float offsets": (_with("liked", lambda g: (g[0], g[1].float())), "'liked' must have offsets"),
    "device": (_with("history", lambda ids: ids.to("meta")), "'history' must have ids on c"),
    "3 dimensions": (_with("history", lambda ids: ids[..., None]), "'history' must have ids of"),
    "few weights": (_with("visited", lambda g: (*g[:2], g[2][1:])), "'visited' must have a weight"),
    "unpooled weights": (_with("history", lambda i: (i, None, i.float())), "'history' has no pool"),
    "no mapping": (lambda b: b["user"], "the input must map the features ['user', "),
}


@pytest.mark.parametrize("case", WRONG_INPUTS)
def test_a_wrong_input_names_its_feature_and_changes_nothing(device, case):
    (spoil, message), model, batch = WRONG_INPUTS[case], Model(device), batch_on(device)
    twin = copy.deepcopy(model)
    with raises(message, (KeyError, TypeError, ValueError, RuntimeError)):
        model(spoil(batch))
    for each in (model, twin):
        plain_step(each, optimizer_for(each, "SGD"), batch)
    assert_same_bits(values_of(model), values_of(twin))


def _set(tensor, value):
    tensor.view(-1)[1] = value


BAD_VALUES = {
    "past the end": (lambda b: _set(b["user"], 40), IndexError, "'user' had an id out of range"),
    "negative": (lambda b: _set(b["liked"][0], -2), IndexError, "'liked' had an id out of range"),
    "unpooled": (lambda b: _set(b["history"], 2**40), IndexError, "'history' had an id out"),
    "falling": (lambda b: _set(b["visited"][1], 99), ValueError, "'visited' had offsets"),
    "not from 0": (lambda b: b["liked"][1].add_(1), ValueError, "'liked' had offsets"),
}


@pytest.mark.parametrize("case", BAD_VALUES)
def test_a_bad_id_or_offset_raises_once_and_changes_nothing(device, case):
    (spoil, error, message), model, batch = BAD_VALUES[case], Model(device), batch_on(device)
    optimizer, before = optimizer_for(model, "Adagrad"), values_of(model)
    spoil(batch)

    def step():
        loss = model(batch)
        loss.backward()
        loss.item()
        optimizer.step()

    with raises(message, error):
        step()
    assert_same_bits(values_of(model), before)
    for _ in range(2):
        plain_step(model, optimizer, batch_on(device))
        model.tables.check()
    with raises(message, error):
        model(batch), model.tables.check()


@every_pooling
def test_lengths_are_found_where_no_other_feature_shows_them(device, pooling):
    tables, ids = one_table(device, pooling), torch.arange(6, device=device)
    for lengths in ([1, 2, 3], [0, 2, 4], [0, 0, 3, 3]):
        with raises("feature 'f' had offsets", ValueError):
            tables({"f": (ids, ids.new_tensor(lengths))}), tables.check()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Table(0, 4), "rows must be at least 1"),
        (lambda: Table(4, 0), "dim must be from 1 to"),
        (lambda: Table(4, 4, dtype=torch.int8), "dtype must be float32, float16 or bfloat16"),
        (lambda: Table(4, 4, place="gpu"), "place must be 'device', 'host' or 'cached'"),
        (lambda: Feature("t", "max"), "pooling must be 'sum', 'mean' or None"),
        (lambda: EmbeddingTables({}), "at least one table"),
        (lambda: EmbeddingTables({"a.b": Table(4, 4)}), "must have no dot"),
        (lambda: EmbeddingTables({"t": Table(4, 4)}, {"f": Feature("u")}), "'f' reads the table"),
        (lambda: tables_on("cpu", {"f": Feature("user")}), "no feature reads the tables ['city',"),
    ],
)
def test_a_wrong_description_is_refused(build, message):
    with raises(message, ValueError):
        build()


@every_place
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_trains_on_its_own(device, place, copied):
    model, batch = Model(device, place=place), batch_on(device)
    plain_step(model, optimizer_for(model, "SGD"), batch)
    twin, before = copied(model), values_of(model)
    plain_step(twin, optimizer_for(twin, "SGD"), batch)
    assert_same_bits(values_of(model), before)
    plain_step(model, optimizer_for(model, "SGD"), batch)
    assert_same_bits(values_of(model), values_of(twin))


@every_place
@pytest.mark.parametrize("way", ["to", "to_empty", "assign", "through half"])
def test_a_module_that_is_built_elsewhere_trains(device, place, way):
    model = Model(device)
    model.half().float()
    state = copy.deepcopy(model.state_dict())
    loaded = Model("meta" if way in ("to_empty", "assign") else "cpu", place=place)
    loaded = loaded.to_empty(device=device) if way == "to_empty" else loaded
    loaded.load_state_dict(state, assign=way == "assign")
    optimizer = optimizer_for(loaded, "Adagrad")
    (loaded.half().float() if way == "through half" else loaded).to(device)
    plain_step(model, optimizer_for(model, "Adagrad"), batch := batch_on(device))
    plain_step(loaded, optimizer, batch)
    assert_close(values_of(loaded), values_of(model))


@every_place
def test_a_write_to_a_table_is_seen(device, place):
    model, batch = Model(device, place=place), batch_on(device)
    plain_step(model, optimizer_for(model, "SGD"), batch)
    with torch.no_grad():
        model.tables["user"].weight.fill_(3)
    assert model.tables(batch)["user"].unique().tolist() == [3]


@pytest.mark.parametrize("made", [lambda it: it, copy.deepcopy, lambda it: it.half().float()])
def test_an_early_view_of_a_cached_table_stays_current(device, made):
    model, batch = made(Model(device, place="cached")), batch_on(device)
    views = {name: each.data for name, each in model.named_parameters()}
    plain_step(model, optimizer_for(model, "SGD"), batch)
    assert_same_bits({name: each.clone() for name, each in views.items()}, values_of(model))


@pytest.mark.cuda
@pytest.mark.unsanitized
@pytest.mark.parametrize("place", ["host", "cached"])
def test_a_table_on_the_host_and_its_state_take_little_of_the_gpu(place):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tables = EmbeddingTables({"t": Table(2**18, 128, place=place, cache_share=0.05)}).cuda()
    optimizer = optim.Adagrad(tables.parameters())
    tables({"t": torch.arange(999, device="cuda")}).pooled.sum().backward()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < tables["t"].weight.nbytes / 4


@pytest.mark.cuda
@pytest.mark.unsanitized
def test_a_step_never_waits_and_its_launches_do_not_grow_with_the_tables():
    def launches(count):
        tables = tables_on("cuda", None, {f"t{n}": (50, 4 + 4 * (n % 2)) for n in range(count)})
        optimizer = optim.RowWiseAdagrad(tables.parameters())
        batch = {name: jagged(50, 8, "cuda") for name, _ in tables.named_children()}
        plain_step(lambda batch: tables(batch).pooled.sum(), optimizer, batch)
        # The first time it runs, the profiler may miss the earliest kernels.
        for _ in range(2):
            with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
                with forbidding_syncs():
                    plain_step(lambda batch: tables(batch).pooled.sum(), optimizer, batch)
                torch.cuda.synchronize()
        return sum("serrate" in event.name for event in profiler.events())

    assert 0 < launches(3) == launches(24)
