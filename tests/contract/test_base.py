"""Importing, and the error paths of the layer that every op stands on."""

import pytest
import torch

from harness.memory import heap_bytes
from harness.samples import SAMPLES
from harness.support import assert_succeeds, ops, run_python


def test_import_leaves_cuda_and_other_namespaces_alone():
    script = """
import ctypes, sys, torch, serrate
assert hasattr(torch.ops.serrate, "fused_cat_fp8")
taken = ("fbgemm::", "trtllm::", "recis::")
assert not [name for name in torch._C._dispatch_get_all_op_names() if name.startswith(taken)]
assert not {"fbgemm_gpu", "tensorrt_llm", "recis"} & sys.modules.keys()
assert not torch.cuda.is_initialized()
if ctypes.util.find_library("cuda"):
    not_initialized = 3
    count = ctypes.byref(ctypes.c_int())
    assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(count) == not_initialized
"""
    process = run_python("-c", "import ctypes.util" + script)
    assert_succeeds(process)
    assert process.stderr == ""


@pytest.mark.parametrize(("version", "is_refused"), [("2.9.1", True), ("2.11.0a0+git1", False)])
def test_an_old_torch_is_refused(version, is_refused):
    process = run_python("-c", f"import torch; torch.__version__ = {version!r}; import serrate")
    advice = f"needs torch 2.11 or later, but found {version}. Run: pip install --upgrade"
    assert (advice in process.stderr, process.returncode) == (is_refused, int(is_refused))


def test_public_names_take_over_from_missing_private_ones():
    script = """
import torch
names = "_any_requires_grad", "_dispatch_call_boxed", "_increment_version", "_is_tracing"
hidden = {name: vars(torch._C).pop(name) for name in names}
from serrate import embedding, ops
vars(torch._C).update(hidden)  # PyTorch itself still needs them.

x, y = torch.ones(2, 1, requires_grad=True), torch.tensor([[[3.0], [4.0]]])
ops.jagged_dense_elementwise_mul(x, [torch.tensor([0, 2])], y)[0].sum().backward()
assert x.grad.tolist() == [[3], [4]]

spec = 2, 4, embedding.EmbeddingLocation.HOST, embedding.ComputeDevice.CPU
tables = embedding.SplitTableBatchedEmbeddingBagsCodegen([spec], learning_rate=1, device="cpu")
bags = torch.tensor([1]), torch.tensor([0, 1])
(before := tables(*bags)).sum().backward()
assert tables(*bags).equal(before - 1)
"""
    assert_succeeds(run_python("-c", script))


def test_none_for_a_tensor_is_named():
    with pytest.raises(RuntimeError, match=r"^fused_cat_fp8: nope must be a tensor, got None"):
        ops.fused_cat_fp8(torch.zeros(1, 64), None)


@pytest.mark.unsanitized
def test_a_failed_allocation_says_so_and_is_survived(device):
    offsets = [torch.tensor([0, 1], device=device)]
    values = torch.ones(1, 1024, device=device)
    message = f"{device.upper()} out of memory. Tried to allocate 4398046511104.00 MiB"
    with pytest.raises(RuntimeError, match=message):
        ops.jagged_to_padded_dense(values, offsets, [2**50])
    with pytest.raises(RuntimeError, match="is too large to address"):
        ops.jagged_to_padded_dense(values, offsets, [2**62])
    assert ops.jagged_to_padded_dense(values, offsets, [2]).sum() == 1024


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch writes its reason to stderr")
def test_a_failed_allocation_has_pytorchs_reason():
    with pytest.raises(RuntimeError, match=r"MiB on cpu: .*can't allocate memory"):
        ops.jagged_to_padded_dense(torch.ones(1, 1024), [torch.tensor([0, 1])], [2**50])


BREAKING_CUDA = {
    "device-side assert": """
values[torch.tensor([9], device="cuda")]
with contextlib.suppress(RuntimeError):
    torch.cuda.synchronize()
""",
    "initialization error": """
if child := os.fork():
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
""",
}


@pytest.mark.cuda
@pytest.mark.unsanitized
@pytest.mark.parametrize("reason", BREAKING_CUDA)
def test_a_broken_context_is_not_taken_for_a_lack_of_memory(reason):
    script = f"""
import contextlib, os, torch, serrate
values, offsets = torch.ones(1, 1024, device="cuda"), [torch.tensor([0, 1], device="cuda")]
{BREAKING_CUDA[reason]}
try:
    torch.ops.serrate.jagged_to_padded_dense(values, offsets, [2**15])
except RuntimeError as error:
    print(error, flush=True)
os._exit(0)
"""
    message = run_python("-c", script).stdout
    assert reason in message
    assert "out of memory" not in message


def test_a_failed_allocation_of_rusts_is_survived():
    args = list(SAMPLES["dense_embedding_codegen_forward_unweighted_cuda"](5, "cpu"))
    args[5] = torch.zeros(1, dtype=torch.int32).expand(2**55)  # The CPU kernel widens its ids.
    with pytest.raises(RuntimeError, match="CPU out of memory"):
        ops.dense_embedding_codegen_forward_unweighted_cuda(*args)


@pytest.mark.parametrize("total_L", [3, -1])
def test_lists_optionals_and_messages_are_freed(total_L):
    dense, offsets = torch.zeros(1, 3, 2), [torch.tensor([0, 3])]

    def growth(num_calls):
        before = heap_bytes()
        for _ in range(num_calls):
            try:
                ops.dense_to_jagged(dense, offsets, total_L)
                ops.fused_uint64_mod(offsets, offsets[0][1:])
            except RuntimeError:
                assert total_L < 0
        return heap_bytes() - before

    growth(100)
    # The smallest leak would be 32 bytes a call.
    assert growth(3000) < 3000 * 8


def test_one_thread_gives_the_same_answer():
    lengths, threads = torch.randint(9, (1_000_000,)), torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert torch.equal(ops.asynchronous_inclusive_cumsum(lengths), lengths.cumsum(0))
    finally:
        torch.set_num_threads(threads)
