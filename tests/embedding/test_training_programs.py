"""A module that is exported, traced or scripted looks up and trains as the module does."""

import copy
import io

import pytest
import torch
from torch import nn

from harness.embedding.cache import one_table
from harness.embedding.training import Batch, bags, dense, split
from harness.support import HAS_TORCHSCRIPT, assert_same_bits, raises
from serrate.embedding import OptimType, PoolingMode

pytestmark = [pytest.mark.unsanitized, pytest.mark.filterwarnings("ignore")]
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")


class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, ids, offsets, weights):
        return self.tables(ids, offsets, weights) * 2


class Uneven(Model):
    def forward(self, ids, offsets, weights):
        return self.tables(ids, offsets, weights, None, [[2, 1], [3, 0]]) * 2


def stored(program, save, load):
    save(program, file := io.BytesIO())
    return load(io.BytesIO(file.getvalue()))


def exported(model, args):
    return stored(torch.export.export(model, args), torch.export.save, torch.export.load).module()


def decomposed(model, args):
    return torch.export.export(model, args, strict=True).run_decompositions().module()


def exported_without_gradients(model, args):
    with torch.no_grad():
        return torch.export.export(model, args).module()


def traced(model, args):
    return stored(torch.jit.trace(model, args), torch.jit.save, torch.jit.load)


def scripted(model, args):
    return stored(torch.jit.script(model), torch.jit.save, torch.jit.load)


every_form = pytest.mark.parametrize(
    "convert",
    [
        *(exported, decomposed, exported_without_gradients),
        *(pytest.param(each, marks=needs_torchscript) for each in (traced, scripted)),
    ],
)
MODELS = {
    "dense": lambda device: Model(dense([8, 20], device)),
    "SGD": lambda device: Model(split([8, 20], device, pooling_mode=PoolingMode.MEAN)),
    "Adam": lambda device: Uneven(split([8, 20], device, OptimType.ADAM)),
    "sparse": lambda device: Model(split([8, 8], device, OptimType.NONE)),
}


def results_of(model, batch):
    weights = batch.weights.clone().requires_grad_()
    model.zero_grad()
    (output := model(batch.ids, batch.offsets, weights)).square().sum().backward()
    gradients = [each.grad.to_dense() for each in model.parameters() if each.grad is not None]
    return output, weights.grad, gradients, model.state_dict().get("tables.iter", [])


@every_form
@pytest.mark.parametrize("kind", MODELS)
def test_it_trains_as_its_module_does(device, convert, kind):
    model = MODELS[kind](device)
    sizes = [[2, 1], [3, 0]] if isinstance(model, Uneven) else None
    batch = Batch.random(model.tables, is_weighted=True, batch_sizes=sizes)
    program = convert(copy.deepcopy(model), (batch.ids, batch.offsets, batch.weights))
    for _ in range(3):
        assert_same_bits(results_of(program, batch)[:3], results_of(model, batch)[:3])


@pytest.mark.parametrize("kind", ["dense", "SGD"])
def test_an_exported_program_trains_when_it_is_compiled(kind, fresh_compiler):
    model = MODELS[kind]("cpu")
    batch = Batch.random(model.tables, is_weighted=True)
    program = exported(model, (batch.ids, batch.offsets, batch.weights))
    program = torch.compile(program, backend="aot_eager")
    for _ in range(3):
        assert_same_bits(results_of(program, batch)[:3], results_of(model, batch)[:3])


@every_form
def test_it_warns_of_a_bad_id(device, convert):
    batch = (*bags(99, device=device), torch.ones(1, device=device))
    program = convert(Model(split([4], device)), batch)
    assert not program(*batch).any()
    with pytest.warns(UserWarning, match="an earlier batch"):
        program(*batch)


@every_form
def test_a_row_cache_is_refused(convert):
    with pytest.raises(Exception, match="a module with a row cache cannot be exported"):
        convert(Model(one_table("cpu")), (*bags(1, device="cpu"), torch.ones(1)))


def test_a_buffer_of_the_callers_is_refused():
    class Placed(Model):
        def forward(self, ids, offsets):
            placed = {"vbe_output": torch.empty(4), "vbe_output_offsets": offsets[None, :1]}
            return self.tables(ids, offsets, None, None, [[1]], **placed)

    with raises("vbe_output cannot be exported or traced", NotImplementedError):
        torch.export.export(Placed(split([4], "cpu")), bags(1, device="cpu"))


def test_under_aot_inductor(device, tmp_path):
    model = Model(nn.Identity())
    model.tables, model.other = dense([8, 20], device), split([8, 20], device, OptimType.ADAM)
    model.forward = lambda *args: model.tables(*args) + model.other(*args)
    batch = Batch.random(model.tables, is_weighted=True)
    args = batch.ids, batch.offsets, batch.weights
    with torch.no_grad():
        program, path = torch.export.export(model, args), str(tmp_path / "model.pt2")
        torch._inductor.aoti_compile_and_package(program, package_path=path)
        assert_same_bits(torch._inductor.aoti_load_package(path)(*args), model(*args))
