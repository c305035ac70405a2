"""A cached table is current through every view, and for every thread and process."""

import copy
import gc
import io
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.multiprocessing
from torch.utils._python_dispatch import TorchDispatchMode

from harness.embedding.cache import (
    CACHED,
    MANAGED,
    ROWS,
    bag,
    cached,
    held,
    learned,
    one_table,
    pair,
    train_alike,
)
from harness.embedding.training import Batch, bags, split, step, table_of
from harness.support import assert_same_bits, ops, raises
from serrate.embedding import OptimType

ONE_TABLE = {"dims": [4], "locations": [CACHED]}
VIEWS = {
    "table": lambda module: module.split_embedding_weights()[0],
    "buffer": lambda module: module.weights_uvm.view(ROWS, 4),
    "state_dict": lambda module: module.state_dict()["weights_uvm"].data.view(ROWS, 4),
    "named_buffers": lambda module: dict(module.named_buffers())["weights_uvm"].reshape(ROWS, 4),
    "parameter": lambda module: torch.nn.Parameter(module.weights_uvm[:].view(ROWS, 4), False),
    "transpose": lambda module: module.split_embedding_weights()[0].T.chunk(1)[0].T,
}


def loaded(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("view_of", VIEWS.values(), ids=VIEWS)
def test_an_old_view_is_read_and_written_like_the_table(device, view_of):
    module, twin = pair(device, **ONE_TABLE)
    view = view_of(module)
    reads = torch.clone, copy.deepcopy, loaded, lambda each: torch.tensor(each.tolist())
    for read in reads:
        train_alike([module, twin], 1)
        assert_same_bits(result := read(view), table_of(twin))
        assert type(result) is torch.Tensor
    for write in (lambda each: each.mul_(2), lambda each: torch._foreach_add_([each], 1)):
        train_alike([module, twin], 1)
        write(view), write(twin.split_embedding_weights()[0])
    train_alike([module, twin])


def test_held_optimizer_state_is_current_even_once_its_module_is_gone(device):
    module, twin = pair(device)
    states, dropped = module.split_optimizer_states(), weakref.ref(module)
    train_alike([module, twin])
    gc.disable()
    del module
    gc.enable()
    assert dropped() is None
    assert_same_bits(states, twin.split_optimizer_states())


def test_a_held_state_dict_is_checkpointed_and_restored_in_place(device, tmp_path):
    module, twin = pair(device, **ONE_TABLE)
    state = module.state_dict()
    train_alike([module, twin])
    with pytest.warns(UserWarning, match="single process"):
        dcp.save(state, checkpoint_id=tmp_path)
    step(module, Batch.random(module))
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state, checkpoint_id=tmp_path)
    train_alike([module, twin])


def test_looking_at_sizes_leaves_the_cache_alone(device):
    module = one_table(device)
    (view,) = module.split_embedding_weights()
    step(module, bag(module, [3]))
    assert (view.shape, len(view), view.numel(), view.grad) == ((ROWS, 4), ROWS, 4 * ROWS, None)
    assert held(module) == {3}


def test_overwriting_the_tags_of_a_cache_in_use_is_refused(device):
    module = one_table(device)
    step(module, bag(module, [3]))
    module.lxu_cache_state.zero_()
    with raises("lxu_cache_state has been overwritten while the row cache held rows"):
        bag(module, [3]).through(module)


@pytest.mark.cuda
def test_a_view_from_the_cpu_waits_for_the_flush():
    module, twin = pair("cuda", **ONE_TABLE)
    view = ops.uvm_to_cpu(module.weights_uvm)
    train_alike([module, twin])
    torch.cuda._sleep(20_000_000)
    assert_same_bits(view.clone().view(ROWS, 4), table_of(twin))


class BeforeOp(TorchDispatchMode):
    def __init__(self, number, action):
        super().__init__()
        self.left, self.action = number, action

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.left -= 1
        if self.left == -1:
            self.action()
        return op(*args, **(kwargs or {}))


@contextmanager
def switching_at(number, work):
    """Another thread runs `work` before this one's op of that number, unless it has to wait."""
    thread = threading.Thread(target=work)
    with BeforeOp(number, lambda: (thread.start(), thread.join(0.05))):
        yield
    if thread.ident is not None:
        thread.join()


@pytest.mark.parametrize("number", range(20))
def test_a_step_is_right_wherever_another_thread_uses_the_module(device, number):
    module, twin = pair(device, **ONE_TABLE)

    def other():
        module.state_dict()
        with torch.no_grad():
            module(*bags(*range(100, 132), device=device))

    batch = Batch.random(module)
    with switching_at(number, other):
        output = step(module, batch)
    assert_same_bits(output, step(twin, batch))
    assert_same_bits(learned(module), learned(twin))


@pytest.mark.unsanitized
def test_training_beside_threads_that_save_and_look_up(device):
    """Training keeps to the first rows, and the readers to the rest."""
    module, twin = pair(device, OptimType.EXACT_ADAGRAD, **ONE_TABLE)
    rows, is_done = table_of(module), threading.Event()

    def read(first):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            while not is_done.is_set():
                with torch.no_grad():
                    output = module(*bags(*range(first, first + 25), device=device))
                assert_same_bits(output, rows[first : first + 25])
                module.state_dict()

    if device == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read, first) for first in (75, 100, 125)]
        try:
            for ids in torch.randint(75, (60, 40)).tolist():
                assert_same_bits(*(step(each, bag(each, ids)) for each in (module, twin)))
        finally:
            is_done.set()
        for reader in readers:
            reader.result()
    assert_same_bits(learned(module), learned(twin))


def test_a_module_that_is_sent_to_another_process_is_a_copy(device):
    module, twin = pair(device)
    train_alike([module, twin])
    sent, snapshot = ForkingPickler.dumps(torch.nn.Sequential(module)), copy.deepcopy(twin)
    train_alike([module, twin])
    (received,) = pickle.loads(sent)
    train_alike([received, snapshot])
    train_alike([module, twin])
    assert_same_bits(learned(module), learned(twin))


def test_tables_that_processes_cannot_share_say_so(device):
    private = [cached(device), *[split([4], device, locations=[MANAGED])] * (device == "cuda")]
    for module in private:
        with raises("processes cannot share tables at MANAGED or MANAGED_CACHING"):
            torch.nn.Sequential(module).share_memory()
    assert split([4], device).share_memory().split_embedding_weights()[0].is_shared()


def test_kept_outputs_do_not_slow_a_call():
    module, batch = one_table("cpu"), bags(1, device="cpu")

    def cost():
        start = time.process_time()
        for _ in range(100):
            module(*batch)
        return time.process_time() - start

    alone = min(cost() for _ in range(3))
    kept = [module(*batch) for _ in range(4000)]
    assert min(cost() for _ in range(3)) < 2 * alone, len(kept)
