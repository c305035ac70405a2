"""Tensors on a GPU whose memory is the host's."""

import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from harness.support import assert_same_bits, ops, raises
from serrate.embedding._ops.host_memory import view_from

ALLOCATORS = {
    "host mapped": ops.new_host_mapped_tensor,
    "managed": ops.new_managed_tensor,
    "vanilla managed": ops.new_vanilla_managed_tensor,
    "unified, mapped": lambda *args: ops.new_unified_tensor(*args, True),
    "unified, managed": lambda *args: ops.new_unified_tensor(*args, False),
}


def mapped(*sizes, allocate=ops.new_host_mapped_tensor):
    return allocate(torch.zeros(0, device="cuda"), sizes)


def is_mapped_into_process(address):
    ranges = (
        line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines()
    )
    return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)


@pytest.mark.parametrize("kind", ALLOCATORS)
@pytest.mark.parametrize("sizes", [(), (0, 3), (5, 7)])
def test_a_new_tensor_is_like_its_model(kind, sizes, device):
    model = torch.zeros(0, dtype=torch.float16, device=device)
    allocated = torch.cuda.memory_allocated()
    tensor = ALLOCATORS[kind](model, sizes)
    assert torch.cuda.memory_allocated() == allocated
    assert (tensor.dtype, tensor.device) == (model.dtype, model.device)
    assert tensor.shape == ((0,) if "unified" in kind and device == "cpu" else sizes)
    assert tensor.is_contiguous()
    assert ops.is_uvm_tensor(tensor) == ops.uvm_storage(tensor) == (device == "cuda")
    assert ALLOCATORS[kind](model.to("meta"), sizes).shape == sizes


def test_an_ordinary_tensor_is_not_taken_for_one(device):
    tensors = [torch.zeros(size, device=device) for size in (0, 9)] + [
        torch.zeros(9, device="meta")
    ]
    for tensor in tensors + ([torch.zeros(9).pin_memory()] if device == "cuda" else []):
        assert (ops.is_uvm_tensor(tensor), ops.uvm_storage(tensor)) == (False, False)
        for op in (ops.uvm_to_cpu, ops.uvm_to_cpu_clone, lambda t: ops.uvm_to_device(t, t)):
            with raises("must be in mapped or managed memory, as from new_host_mapped_tensor"):
                op(tensor)


def test_a_view_keeps_its_memory_alive():
    """On the CPU, so that it runs on every torch."""
    original = torch.arange(12.0).view(3, 4)
    storage, view = (
        weakref.ref(original.untyped_storage()),
        view_from(original.device, original.T[1:]),
    )
    view[0, 1] = -1
    assert original[1, 1] == -1
    corner = view[2:, 2:].detach()
    del original, view
    gc.collect()
    assert storage() is not None
    assert (corner.item(), ops.uvm_storage(corner), ops.is_uvm_tensor(corner)) == (11, True, False)
    del corner
    assert storage() is None


@pytest.mark.unsanitized
def test_errors(device):
    model = torch.zeros(0, device=device)
    with raises("new_host_mapped_tensor: sizes[1] must not be negative, got -1"):
        ops.new_host_mapped_tensor(model, [2, -1])
    with raises("CPU out of memory. Tried to allocate 4294967296.00 MiB"):
        ops.new_host_mapped_tensor(model, [2**50])
    assert (
        ops.asynchronous_inclusive_cumsum(torch.ones(2, dtype=torch.int32, device=device))[1] == 2
    )


@pytest.mark.cuda
class TestOnTheGpu:
    @pytest.mark.parametrize(
        "library", ["serrate", pytest.param("fbgemm", marks=pytest.mark.peer("fbgemm"))]
    )
    def test_both_devices_see_the_same_memory(self, library):
        tensor = mapped(4, 6, allocate=getattr(torch.ops, library).new_host_mapped_tensor)
        part = tensor[1:, ::2]
        torch.cuda._sleep(20_000_000)
        tensor.copy_(torch.arange(24, device="cuda").view(4, 6))
        clone, view = ops.uvm_to_cpu_clone(part), ops.uvm_to_cpu(part)
        assert_same_bits([clone, view], [torch.arange(24.0).view(4, 6)[1:, ::2]] * 2)
        assert (view.device.type, clone.device.type) == ("cpu", "cpu")
        answers = [
            (ops.is_uvm_tensor(t), ops.uvm_storage(t)) for t in (part, part[:0], view, clone)
        ]
        assert answers == [(True, True), (True, True), (False, True), (False, False)]

        view.zero_()
        back = ops.uvm_to_device(view, tensor)
        assert (back.device, back.data_ptr()) == (part.device, part.data_ptr())
        assert (part.sum().item(), back.sum().item(), clone.sum().item()) == (0, 0, 126)

    def test_memory_goes_with_its_last_view(self):
        tensor = mapped(2**24)
        address, view = tensor.data_ptr() + 2**25, ops.uvm_to_cpu(tensor)[5:]
        del tensor
        assert is_mapped_into_process(address)
        view.fill_(1)
        del view
        assert not is_mapped_into_process(address)

    def test_freeing_waits_for_kernels_on_any_stream(self):
        tensor = mapped(2**20).fill_(2)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            total = tensor.sum()
            del tensor
            assert total.item() == 2**21

    @pytest.mark.unsanitized
    @pytest.mark.parametrize("thread", ["capturing", "other"])
    def test_freeing_during_a_capture_spares_the_graph(self, thread):
        garbage, graph = [mapped(2**24)], torch.cuda.CUDAGraph()
        address, count = garbage[0].data_ptr() + 2**25, torch.zeros(1, device="cuda")
        with ThreadPoolExecutor(1) as other, torch.cuda.graph(graph):
            count += 1
            garbage.clear() if thread == "capturing" else other.submit(garbage.clear).result()
            count += 1
        graph.replay()
        assert count.item() == 2
        garbage.append(mapped(1))  # That frees what had to wait.
        assert not is_mapped_into_process(address)

    def test_a_gradient_through_a_view_is_refused(self):
        with raises("uvm_to_cpu: serrate has no derivative for this op"):
            ops.uvm_to_cpu(mapped(4).requires_grad_()).sum().backward()

    @pytest.mark.unsanitized
    @pytest.mark.filterwarnings("ignore:.*fork")
    def test_a_forked_child_can_drop_it(self):
        tensor = mapped(2**20).fill_(2)
        torch.cuda.synchronize()
        if (child := os.fork()) == 0:
            del tensor
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert tensor.sum().item() == 2**21
