"""What users store names only what `stable_names.txt` lists, and all that it lists still exists."""

import io
import pickle
import pickletools
import zipfile
from functools import partial
from pkgutil import resolve_name

import pytest
import torch
from torch.utils._pytree import tree_leaves

from harness.embedding.served import PRECISIONS, random_bags, served
from harness.embedding.training import bags, split
from harness.samples import SAMPLES, stateful
from serrate import embedding, features, nn, ops, optim
from tests.stored import cases
from tests.stored.stable_names import GLOBALS, SCHEMAS, name_in, schema_of
from tests.stored.write import bytes_of

pytestmark = [pytest.mark.unsanitized, pytest.mark.filterwarnings("ignore")]

MODULES = [*cases.TABLES, *cases.OTHERS]
#: Python and PyTorch keep these loading themselves.
OTHER_PACKAGES = {"__builtin__", "_codecs", "builtins", "collections", "copy_reg", "torch"}


def globals_in(thing):
    """`torch.save` writes protocol 2, in which one opcode has a global's module and name."""
    archive = zipfile.ZipFile(io.BytesIO(bytes_of(thing)))
    (path,) = (name for name in archive.namelist() if name.endswith("data.pkl"))
    opcodes = pickletools.genops(archive.read(path))
    names = {name.replace(" ", ".") for opcode, name, _ in opcodes if opcode.name == "GLOBAL"}
    return {name for name in names if name.partition(".")[0] not in OTHER_PACKAGES}


def schemas_in_exports(module, args):
    program, schemas = torch.export.export(module, args), set()
    for each in (program, program.run_decompositions()):
        for node in each.graph.nodes:
            # An op that writes becomes an argument of `auto_functionalized`.
            for leaf in tree_leaves((node.target, node.args)):
                if getattr(leaf, "namespace", None) == "serrate":
                    schemas.add(str(leaf._schema))
    return schemas


def schemas_in_calls(calls):
    """One program makes all the calls, which is many times faster than a program for each."""

    class Calls(torch.nn.Module):
        def forward(self, *all_args):
            return [function(*args) for (function, _), args in zip(calls, all_args, strict=True)]

    return schemas_in_exports(Calls(), tuple(args for _, args in calls))


def test_every_stable_op_keeps_its_schema():
    assert {schema_of(name_in(schema)) for schema in SCHEMAS} == SCHEMAS


def test_every_public_op_is_stable():
    assert set(map(schema_of, ops.__all__)) - SCHEMAS == set(), "run: make tables"


def test_every_stable_global_is_public_and_exists():
    for name in GLOBALS:
        assert "._" not in name
        assert resolve_name(name)


@pytest.mark.parametrize("name", MODULES)
def test_a_pickled_module(name, device):
    module = cases.build(name, device)
    cases.answers(module, name, device)
    stored = globals_in(module)
    assert stored
    assert stored - GLOBALS == set()
    if isinstance(module, torch.nn.Module):
        assert globals_in(module.state_dict()) == set()


@pytest.mark.parametrize("name", optim.__all__)
def test_a_pickled_model_with_its_optimizer(name):
    tables = nn.EmbeddingTables({"t": nn.Table(9, 4, place="cached")})
    model = torch.nn.ModuleList([tables, nn.Embedding(9, 4), nn.EmbeddingBag(9, 4)])
    optimizer, results = getattr(optim, name)(model.parameters()), tables({"t": torch.arange(3)})
    results.pooled.sum().backward()
    optimizer.step()
    stored = globals_in([model, optimizer, results])
    assert f"serrate.optim.{name}" in stored
    assert stored - GLOBALS == set()
    assert globals_in([model.state_dict(), optimizer.state_dict()]) == set()


def test_quantised_modules_when_pickled_and_exported():
    specs = {"plain": nn.Table(9, 4), "keyed": nn.KeyedTable(4)}
    features = {name: nn.Feature(name, "mean") for name in specs}
    tables = nn.EmbeddingTables(specs, features)
    model = nn.quantize(torch.nn.ModuleList([tables, nn.Embedding(9, 4), nn.EmbeddingBag(9, 4)]))
    of_fbgemm, ids = served(PRECISIONS, [8] * 6, "cpu"), torch.arange(6).view(3, 2)
    assert globals_in([model, of_fbgemm]) - GLOBALS == set()
    stored = schemas_in_exports(model[0], (dict.fromkeys(specs, ids),))
    stored |= schemas_in_exports(of_fbgemm, random_bags(of_fbgemm, 3))
    assert len(stored) == 4
    assert stored - SCHEMAS == set()


def test_a_pickled_fx_trace():
    traced = torch.fx.symbolic_trace(cases.build("permute", "cpu"))
    assert b"from serrate.sparse import permute_pooled_embs" in pickle.dumps(traced)


@pytest.mark.parametrize("name", MODULES)
def test_an_exported_module(name):
    module = cases.build(name, "cpu")
    if "CACHING" in name or "LFU" in name:
        pytest.skip("a module with a row cache refuses to be exported")
    args = cases.arguments(name, "cpu")
    is_module = isinstance(module, torch.nn.Module)
    stored = schemas_in_exports(module, args) if is_module else schemas_in_calls([(module, args)])
    assert stored
    assert stored - SCHEMAS == set()


def test_the_exported_ops():
    left_out = {*stateful.ALLOCATORS, *stateful.OF_HOST_MEMORY}  # They are for set-up.
    # A device cannot be a program's input.
    left_out |= {"all_to_one_device", "merge_pooled_embeddings", "sum_reduce_to_one"}
    samples = {
        name: each for name, each in (SAMPLES | stateful.SAMPLES).items() if name not in left_out
    }
    calls = [(getattr(ops, name), sample(5, "cpu")) for name, sample in samples.items()]
    stored = schemas_in_calls(calls)
    assert set(map(schema_of, SAMPLES)) < stored
    assert stored - SCHEMAS == set()


def test_the_exported_calls_that_take_a_private_op(monkeypatch):
    monkeypatch.setattr(features._fused, "_assert_device", lambda *_: None)
    ids, offsets = [torch.arange(3)], [torch.tensor([0, 3])]
    stored = schemas_in_calls(
        [
            (partial(features.fused_uint64_mod_gpu, mods=[7]), (ids,)),
            (partial(features.fused_ids_encode_gpu, table_ids=[7]), (ids,)),
            (partial(features.fused_number_mask, masks=[[1.0]]), (ids,)),
            (embedding.transpose_embedding_input, SAMPLES["transpose_embedding_input"](5, "cpu")),
            (ops.jagged_to_padded_dense, (torch.ones(3), offsets, [4], -0.0)),
        ]
    )
    assert len(stored) >= 5
    assert stored - SCHEMAS == set()


def test_a_private_global_is_found():
    assert globals_in([features._fused._assert_cuda]) == {"serrate.features._fused._assert_cuda"}


def test_the_hyperparameters_in_a_program_keep_their_order():
    options = {"eps": 2, "beta1": 3, "beta2": 4, "weight_decay": 5, "momentum": 6, "eta": 7}
    options |= {"max_norm": 8, "gradient_clipping": True, "max_gradient": 9, "learning_rate": 1}
    mode, optimizer = embedding.WeightDecayMode.L2, embedding.OptimType.EXACT_ROWWISE_ADAGRAD
    module = split([4], "cpu", optimizer, weight_decay_mode=mode, **options)
    constants = torch.export.export(module, bags(1, device="cpu")).constants.values()
    assert [1, 2, 3, 4, 5, 5, 0, 6, 7, 8, 9, 1, 1, 0] in [each.tolist() for each in constants]
