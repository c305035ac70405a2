"""`Embedding` and `EmbeddingBag` beside `torch.nn`'s."""

import inspect

import pytest
import torch

from harness.support import HAS_TORCHSCRIPT, assert_same_bits, raises
from serrate import nn, optim
from tests.nn.support import OPTIONS, assert_close, every_optimizer, offsets_of

every_class = pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])


def pair(kind, *args, **options):
    """Each starts from the same seed, so their values must be equal too."""
    modules = []
    for library in (nn, torch.nn):
        torch.manual_seed(1)
        modules.append(getattr(library, kind)(*args, **options))
    assert_same_bits(*(module.state_dict() for module in modules))
    return modules


def assert_train_alike(modules, name, inputs):
    ours, theirs = modules
    optimizers = [
        getattr(library, name)(module.parameters(), **OPTIONS[name])
        for library, module in zip((optim, torch.optim), modules, strict=True)
    ]
    for arguments in inputs:
        results = ours(*arguments), theirs(*arguments)
        assert_close(*results)
        for result, optimizer in zip(results, optimizers, strict=True):
            result.sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_close(ours.weight, theirs.weight)


@every_optimizer
@pytest.mark.parametrize("padding_idx", [None, 2, -1])
def test_embedding(device, name, padding_idx):
    modules = pair("Embedding", 9, 6, padding_idx, device=device)
    for module in modules:
        module.weight.data += 1
    ids = torch.randint(9, (3, 4, 5), device=device)
    inputs = ids, ids[0].T, ids[1, 0].int(), ids[2, 0, 0], ids[:0]
    assert_train_alike(modules, name, [(each,) for each in inputs])


@every_optimizer
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize("has_last", [False, True])
def test_embedding_bag(device, name, mode, padding_idx, has_last):
    options = {"mode": mode, "padding_idx": padding_idx, "include_last_offset": has_last}
    modules = pair("EmbeddingBag", 9, 8, device=device, **options)
    offsets = offsets_of(torch.tensor([3, 0, 9, 1, 7, 0], device=device))[: 6 + has_last]
    ids, weights = torch.randint(9, (20,), device=device), torch.rand(20, device=device)
    inputs = [(ids, offsets), (ids.int(), offsets.int()), (ids.view(4, 5),)]
    if mode == "sum":
        inputs += [(ids, offsets, weights), (ids.view(4, 5), None, weights.view(4, 5))]
    assert_train_alike(modules, name, inputs)


@every_class
def test_a_nested_input(device, kind):
    ids = torch.randint(9, (7,), device=device)
    nested = torch.nested.nested_tensor_from_jagged(ids, ids.new_tensor([0, 2, 2, 7]))
    results = [module(nested) for module in pair(kind, 9, 4, device=device)]
    assert_close(*(each.values() if each.is_nested else each for each in results))


@every_class
def test_the_signatures_are_pytorchs(kind):
    ours, theirs = getattr(nn, kind), getattr(torch.nn, kind)
    for method in ("__init__", "forward", "from_pretrained"):
        names = [[*inspect.signature(getattr(each, method)).parameters] for each in (ours, theirs)]
        assert names[0] == names[1]


@every_class
@pytest.mark.parametrize("is_frozen", [False, True])
def test_from_pretrained_trains_the_tensor_that_it_is_given(device, kind, is_frozen):
    values = torch.ones(1 + 3 * 4, device=device)[1:].view(3, 4)
    module = getattr(nn, kind).from_pretrained(values, freeze=is_frozen)
    result = module(torch.tensor([[1]], device=device))
    assert result.requires_grad != is_frozen
    if not is_frozen:
        result.sum().backward()
    optim.SGD(module.parameters(), 0.25).step()
    assert values.sum(1).tolist() == [4, 4 if is_frozen else 3, 4]


@every_class
def test_a_transposed_table_trains(device, kind):
    values = torch.randn(8, 5, device=device)
    modules = [
        getattr(library, kind).from_pretrained(values.clone().T, freeze=False)
        for library in (nn, torch.nn)
    ]
    assert_train_alike(modules, "Adagrad", [(torch.randint(5, (3, 2), device=device),)] * 2)


@every_class
def test_float64_gets_pytorchs_own_ops(device, kind):
    modules = pair(kind, 9, 4, device=device, dtype=torch.float64)
    assert_train_alike(modules, "Adagrad", [(torch.randint(9, (3, 2), device=device),)] * 2)


@pytest.mark.parametrize(
    "options", [{"mode": "max"}, {"max_norm": 1.0}, {"scale_grad_by_freq": True}], ids=str
)
def test_an_option_that_is_not_offered_raises_at_construction(options):
    with raises(f"does not offer {next(iter(options))}=", NotImplementedError):
        nn.EmbeddingBag(4, 4, **options)


@every_class
@pytest.mark.parametrize("bad", [-1, 9])
def test_an_id_out_of_range_raises_as_in_pytorch(device, kind, bad):
    module = getattr(nn, kind)(9, 4, device=device)
    with raises("Its ids must be from 0 to 8", IndexError):
        module(torch.tensor([[1, bad]], device=device)), module.check()


def test_a_tied_output_layer_trains_the_table_too(device):
    modules, ids = pair("Embedding", 9, 4, device=device), torch.randint(9, (5,), device=device)
    for module, library in zip(modules, (optim, torch.optim), strict=True):
        optimizer = library.Adagrad(module.parameters(), **OPTIONS["Adagrad"])
        for _ in range(2):
            optimizer.zero_grad()
            (module(ids) @ module.weight.T).sin().sum().backward()
            optimizer.step()
    assert_close(*(module.weight for module in modules))


def test_two_modules_that_share_a_table(device):
    ids, results = torch.randint(9, (5, 2), device=device), []
    for modules, library in zip(
        zip(pair("Embedding", 9, 4), pair("EmbeddingBag", 9, 4), strict=True),
        (optim, torch.optim),
        strict=True,
    ):
        rows, bags = torch.nn.ModuleList(modules).to(device)
        bags.weight = rows.weight
        (rows(ids).sin().sum() + bags(ids).cos().sum()).backward()
        library.Adagrad([rows.weight], **OPTIONS["Adagrad"]).step()
        results.append(rows.weight)
    assert_close(*results)


def test_sparse_adam_from_pytorch(device):
    modules = pair("Embedding", 9, 4, sparse=True, device=device)
    optimizers = [torch.optim.SparseAdam(module.parameters(), 0.1) for module in modules]
    for ids in torch.randint(9, (3, 4), device=device):
        for module, optimizer in zip(modules, optimizers, strict=True):
            optimizer.zero_grad()
            module(ids).sin().sum().backward()
            optimizer.step()
    assert_close(*(module.weight for module in modules))


def test_torch_func(device):
    ids = torch.randint(9, (3, 5), device=device)

    def gradients(module):
        def loss(weight, ids):
            return torch.func.functional_call(module, {"weight": weight}, ids).sin().sum()

        return torch.vmap(torch.func.grad(loss), (None, 0))(module.weight, ids)

    assert_close(*map(gradients, pair("Embedding", 9, 4, device=device)))


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_torchscript_traces_but_does_not_script():
    module, ids = nn.EmbeddingBag(9, 4), torch.randint(9, (2, 3, 2))
    assert_close(torch.jit.trace(module, ids[0])(ids[1]), module(ids[1]))
    with raises("Use torch.export or torch.jit.trace", NotImplementedError):
        torch.jit.script(torch.nn.Sequential(module))
