"""Runs calls on a device, with their backward passes, and judges what comes of them."""

import contextlib
import ctypes
import re
from dataclasses import dataclass

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from harness.samples import DIFFERENTIABLE
from harness.samples.stateful import ALLOCATORS, OF_HOST_MEMORY
from harness.support import IS_SANITIZED, assert_same_bits, ops
from harness.tensors import tensors_of
from serrate._core.registry import OPS, public_name
from serrate.embedding._ops.host_memory import view_from

_M_PERTURB = -6
_NAMES = {public_name(name) for name in OPS}
# A panic, a failure inside PyTorch's C ABI, and a failed launch.
_NO_REFUSAL = re.compile(r"internal error|has written the reason to stderr|CUDA error")
# The message is ours, or that of PyTorch, which allocates for the ops that are written in Python.
_OUT_OF_MEMORY = re.compile(r"(CPU|CUDA) out of memory|can't allocate memory")


@dataclass(frozen=True)
class Refusal:
    message: str

    @property
    def is_out_of_memory(self):
        return bool(_OUT_OF_MEMORY.search(self.message))


def memory_of(tensor):
    """The tensor's memory, with the gaps between its elements."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _in_host_memory(memory, device):
    mapped = ops.new_host_mapped_tensor(memory.new_empty(0, device=device), memory.shape)
    mapped.copy_(memory)
    return mapped if mapped.is_cuda else view_from(mapped.device, mapped)


def copied(tensor, device, is_mapped=False):
    """A copy with the same strides and alignment."""
    memory = memory_of(tensor)
    if is_mapped:
        memory = _in_host_memory(memory, device)
    else:
        memory = memory.to(device, copy=True, non_blocking=True)
    place = memory.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=device).set_(*place)


def arguments_on(device, call):
    is_mapped = call.name in OF_HOST_MEMORY
    return tree_map_only(torch.Tensor, lambda t: copied(t, device, is_mapped), call.arguments)


def with_own_writes(call, arguments):
    """The same tensors, but for copies of those that the call writes."""
    written = {name: arguments[name] for name in call.written}
    return arguments | tree_map_only(torch.Tensor, torch.clone, written)


def _gradient_for(result):
    if result.numel() > 2**30:  # A result that passes a vast input on.
        return result.new_ones(()).expand(result.shape)
    return (torch.arange(result.numel()).view(result.shape) % 5 - 2).to(result.dtype)


def perform(call, arguments, lay_out=lambda gradient: gradient):
    """Returns the op's results, what it has written, and any gradients."""
    sources = []

    def source(tensor):
        if tensor.is_floating_point() and tensor.element_size() > 1:
            sources.append(tensor := tensor.detach().requires_grad_())
        return tensor

    if call.name in DIFFERENTIABLE:
        arguments = tree_map_only(torch.Tensor, source, arguments)
    results, gradients = call.op(*arguments.values()), ()
    if trained := [result for result in tensors_of(results) if result.requires_grad]:
        given = [copied(lay_out(_gradient_for(result)), result.device) for result in trained]
        gradients = torch.autograd.grad(trained, sources, given, allow_unused=True)
    if call.name in ALLOCATORS:
        results = list(results.shape)
    written = {name: arguments[name] for name in call.written}
    for name in written.keys() & {"index", "indexes"}:
        written[name] = tree_map_only(torch.Tensor, _entries_of, written[name])
    return results, [*written.values()], gradients


def _entries_of(index):
    """Races decide where an id lies in a keyed table's index, so only the set of slots repeats."""
    # `unique(dim=0)` would fail in C++'s own words when a test starves it of memory.
    for column in range(index.shape[1]):
        index = index[index[:, column].argsort(stable=True)]
    return index


def on_host(nest):
    """It waits only once, because a wait is slow on a GPU that processes share."""
    copies = tree_map_only(torch.Tensor, lambda t: t.detach().to("cpu", non_blocking=True), nest)
    if any(tensor.is_cuda for tensor in tensors_of(nest)):
        torch.cuda.current_stream().synchronize()
    return copies


def assert_is_clear(error, call):
    """An op that is made of others may pass on their refusals, which name those."""
    message = str(error)
    assert isinstance(error, RuntimeError | ValueError | TypeError), f"raised {error!r}"
    assert not _NO_REFUSAL.search(message), message
    names = {public_name(call.name)} if OPS[call.name].is_native else _NAMES
    is_pytorchs = re.search(rf"serrate::_?{public_name(call.name)}", message)
    is_named = message.partition(": ")[0] in names or is_pytorchs
    assert is_named or _OUT_OF_MEMORY.search(message), f"names no op: {error!r:.300}"


def attempt(call, arguments, **options):
    """Returns the outcome on the host, or a refusal that has been found to be clear."""
    try:
        outcome = perform(call, arguments, **options)
    except Exception as error:
        assert_is_clear(error, call)
        return Refusal(str(error))
    return on_host(outcome)


@contextlib.contextmanager
def _other_garbage(outcome, device):
    """Fills new tensors with other garbage than `conftest.py` puts there."""
    ctypes.CDLL(None).mallopt(_M_PERTURB, 0xC3)
    torch.utils.deterministic.fill_uninitialized_memory = False
    if device == "cuda":  # The memory cache hands these out again, to inputs and scratch too.
        sizes = [tensor.nbytes for tensor in tensors_of(outcome)] * 3
        blocks = [torch.full((size,), 0x3C, dtype=torch.uint8, device=device) for size in sizes]
        del blocks
    try:
        yield
    finally:
        ctypes.CDLL(None).mallopt(_M_PERTURB, 0x5A)
        torch.utils.deterministic.fill_uninitialized_memory = True


class Faults:
    """Notes each failure and goes on, so that one run shows them all."""

    def __init__(self):
        self._found = []

    @contextlib.contextmanager
    def trying(self, description):
        print(description, flush=True)  # After a crash, `pytest -s` shows the last.
        try:
            yield
        except Exception as failure:
            words = " ".join(f"{type(failure).__name__}: {failure}".split())
            self._found.append(f"{description}: {words:.300}")
            if "CUDA error" in words:  # What follows would only repeat it.
                self.report()

    def report(self):
        if self._found:
            pytest.fail("\n".join(self._found), pytrace=False)


class Trial(Faults):
    """Runs the mutations of one valid call. What they leave alone goes to the device only once."""

    def __init__(self, call, device):
        super().__init__()
        self.call, self.device = call, device
        self._originals = tensors_of(call.arguments)
        copies = tensors_of(arguments_on(device, call))
        self._copies = dict(zip(map(id, self._originals), copies, strict=True))

    def run(self, call, **options):
        """An `attempt` that must leave its inputs alone."""
        inputs = []

        def place(name, nest):
            def placed(tensor):
                if name not in call.written and id(tensor) in self._copies:
                    return self._copies[id(tensor)]
                copy = copied(tensor, self.device, call.name in OF_HOST_MEMORY)
                inputs.extend([(copy, tensor)] * (name not in call.written))
                return copy

            return tree_map_only(torch.Tensor, placed, nest)

        arguments = {name: place(name, nest) for name, nest in call.arguments.items()}
        outcome = attempt(call, arguments, **options)
        if not isinstance(outcome, Refusal):
            _assert_unchanged(inputs)
        return outcome

    def run_twice(self, call):
        """Two runs show an element that the op does not write, and they show a race."""
        outcome = self.run(call)
        if not (isinstance(outcome, Refusal) or IS_SANITIZED):
            with _other_garbage(outcome, self.device):
                assert_same_outcome(self.run(call), outcome, "does not repeat")
        return outcome

    def conclude(self):
        with self.trying("in the end"):
            _assert_unchanged([(self._copies[id(each)], each) for each in self._originals])
        self.report()


def _assert_unchanged(pairs):
    memories = on_host([memory_of(copy) for copy, _ in pairs])
    for memory, (_, original) in zip(memories, pairs, strict=True):
        # Mapped memory is never empty.
        expected = memory_of(original)
        assert torch.equal(memory[: len(expected)], expected), "an input has changed"


def assert_same_outcome(actual, expected, complaint="differs"):
    if isinstance(actual, Refusal) or isinstance(expected, Refusal):
        refusals = [each for each in (actual, expected) if isinstance(each, Refusal)]
        assert actual == expected, f"{complaint}: {refusals}"
        return
    pairs = zip(tree_leaves(actual), tree_leaves(expected), strict=True)
    for index, (ours, theirs) in enumerate(pairs):
        try:
            assert_same_bits(ours, theirs)
        except AssertionError as difference:
            raise AssertionError(f"output {index} {complaint}: {difference}") from None
