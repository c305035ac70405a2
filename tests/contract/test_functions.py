"""`serrate.ops` has a typed, documented function for every public op."""

import doctest
import inspect
import pickle
import re
from collections.abc import Sequence
from enum import Enum

import pytest
import torch

from harness.samples import SAMPLES
from harness.support import HAS_TORCHSCRIPT, assert_same_bits, raises
from serrate import embedding, features, fp8, jagged, ops, sparse
from serrate._core.registry import OPS

every_function = pytest.mark.parametrize("name", ops.__all__)

SCALARS = {"Tensor": torch.Tensor, "int": int, "float": float, "bool": bool, "str": str}
SCALARS["Device"] = torch.device


def annotation_of(kind, container):
    if isinstance(kind, torch.OptionalType):
        return annotation_of(kind.getElementType(), container) | None
    if isinstance(kind, torch.ListType):
        return container[annotation_of(kind.getElementType(), container)]
    return SCALARS[str(kind)]


def run_examples(thing, name):
    names = {"torch": torch, "tensor": torch.tensor, "ops": ops, name: thing}
    examples = doctest.DocTestParser().get_doctest(inspect.getdoc(thing), names, name, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(examples)
    assert attempted
    assert not failed


def test_every_public_op_has_a_function():
    public = sorted(name for name in OPS if not name.startswith("_"))
    assert ops.__all__ == public
    assert [getattr(ops, name).__name__ for name in public] == public


@every_function
def test_the_signature_is_the_schema(name):
    schema = getattr(torch.ops.serrate, name).default._schema
    signature = inspect.signature(getattr(ops, name))
    assert list(signature.parameters) == [argument.name for argument in schema.arguments]
    for argument, parameter in zip(schema.arguments, signature.parameters.values(), strict=True):
        default = argument.default_value if argument.has_default_value() else parameter.empty
        assert (type(parameter.default), parameter.default) == (type(default), default)
        if (name, argument.name) == ("fused_string_mask", "masks"):
            assert parameter.annotation == Sequence[Sequence[str | bytes]]
        elif isinstance(argument.type, torch.NumberType):
            assert parameter.annotation in (int, float)
        else:
            assert parameter.annotation == annotation_of(argument.type, Sequence)
    results = tuple(annotation_of(result.type, list) for result in schema.returns)
    if name in ("create_zch_buffer", "zero_collision_hash"):  # FBGEMM's schemas hide a None.
        results = results[0], results[1] | None
    expected = tuple[results] if len(results) > 1 else next(iter(results), None)
    assert signature.return_annotation == expected


@every_function
def test_the_docstring_describes_only_real_arguments(name):
    function = getattr(ops, name)
    section = inspect.getdoc(function).partition("Args:\n")[2].partition("\n\n")[0]
    described = re.findall(r"^    (\w+):", section, re.MULTILINE)
    parameters = inspect.signature(function).parameters
    assert described == [each for each in parameters if each in described]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.cuda] * ('"cuda"' in getattr(ops, name).__doc__))
        for name in ops.__all__
    ],
)
def test_the_example_holds(name):
    assert f"ops.{name}" in getattr(ops, name).__doc__
    run_examples(getattr(ops, name), name)


@pytest.mark.parametrize("family", [embedding, features, fp8, jagged, sparse])
def test_every_public_name_has_a_docstring_of_its_own(family):
    assert [name for name in family.__all__ if not getattr(family, name).__doc__] == []


@pytest.mark.parametrize("family", [embedding, features, sparse])
def test_the_examples_of_the_classes_hold(family):
    for name in family.__all__:
        # Enums and errors need no example.
        thing = getattr(family, name)
        if isinstance(thing, type) and not issubclass(thing, (Enum, Exception, tuple)):
            run_examples(thing, name)


@pytest.mark.parametrize("name", SAMPLES)
def test_keywords_give_the_ops_answer(name):
    function, args = getattr(ops, name), SAMPLES[name](5, "cpu")
    keywords = inspect.signature(function).bind(*args).arguments
    assert_same_bits(function(**keywords), getattr(torch.ops.serrate, name)(*args))


@pytest.mark.unsanitized
def test_many_functions_compile_in_one_process(fresh_compiler):
    """The compiler keeps only eight graphs for each code object."""
    for name in list(SAMPLES)[::5]:
        function, args = getattr(ops, name), SAMPLES[name](5, "cpu")
        compiled = torch.compile(function, backend="eager", fullgraph=True)
        assert_same_bits(compiled(*args), function(*args))


class Pad(torch.nn.Module):
    def forward(self, values, lengths):
        offsets = ops.asynchronous_complete_cumsum(lengths)
        return ops.jagged_to_padded_dense(values, [offsets], max_lengths=[2], padding_value=-1)


@pytest.mark.unsanitized
def test_a_model_compiles_with_its_gradient(fresh_compiler):
    values = torch.tensor([1.0, 2, 3, 4], requires_grad=True)
    compiled = torch.compile(Pad(), backend="aot_eager", fullgraph=True, dynamic=True)
    dense = compiled(values, torch.tensor([1, 3]))
    assert dense.tolist() == [[1, -1], [2, 3]]
    assert torch.autograd.grad(dense.sum(), values)[0].tolist() == [1, 1, 1, 0]


@pytest.mark.unsanitized
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_names_the_public_ops(strict):
    args = torch.ones(4), torch.tensor([1, 3])
    nodes = torch.export.export(Pad(), args, strict=strict).graph.nodes
    assert [str(node.target) for node in nodes if node.op == "call_function"] == [
        "serrate.asynchronous_complete_cumsum.default",
        "serrate.jagged_to_padded_dense.default",
    ]


def test_a_function_pickles_by_its_public_name():
    assert b"serrate.ops\noffsets_range" in pickle.dumps(ops.offsets_range, protocol=0)
    assert pickle.loads(pickle.dumps(ops.offsets_range)) is ops.offsets_range


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
def test_torchscript_is_refused_instead_of_compiling_an_empty_body():
    def unlock(locks: torch.Tensor, locations: torch.Tensor):
        ops.lxu_cache_locking_counter_decrement(locks, locations)

    with raises("Call torch.ops.serrate.lxu_cache_locking_counter_decrement"):
        torch.jit.script(unlock)
