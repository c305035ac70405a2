"""However a loader hands a module its tensors, the module trains as their source does."""

import copy
import random

import pytest
import torch
from torch import nn

from harness.embedding.cache import (
    CACHED,
    MANAGED,
    ROWS,
    cached,
    learned,
    one_table,
    saved,
    train_alike,
)
from harness.embedding.training import Batch, bags, dense, split, step, table_of, values_of
from harness.support import assert_same_bits, ops, raises
from serrate.embedding import CacheAlgorithm, OptimType, SparseType
from serrate.embedding import SplitTableBatchedEmbeddingBagsCodegen as Split

KINDS = {
    "dense": lambda device: dense([8, 20], device),
    "split": lambda device: split([8, 20], device, OptimType.ADAM),
    "managed": lambda device: split([8], device, OptimType.EXACT_ADAGRAD, locations=[MANAGED]),
    "cached": lambda device: cached(device, cache_algorithm=CacheAlgorithm.LFU),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def source_and_blank(kind, device):
    source = KINDS[kind](device)
    step(source, Batch.random(source))
    return source, copy.deepcopy(source).to("meta")


def by_setattr(module, name, tensor):
    is_parameter = name in module._parameters
    setattr(module, name, nn.Parameter(tensor) if is_parameter else tensor)


def into_the_dicts(module, name, tensor):
    """As accelerate and TorchRec do."""
    if name in module._parameters:
        module._parameters[name] = nn.Parameter(tensor)
    else:
        module._buffers[name] = tensor


def by_partial_loads(module, name, tensor):
    module.load_state_dict({name: tensor}, strict=False, assign=True)


@every_kind
@pytest.mark.parametrize("assign", [by_setattr, into_the_dicts, by_partial_loads])
@pytest.mark.parametrize("ending", ["to", "nothing", "only what is on meta"])
def test_tensors_may_be_assigned_in_any_order_and_way(device, kind, assign, ending):
    source, module = source_and_blank(kind, device)
    tensors = list(saved(source.state_dict()).items())
    random.Random(f"{kind} {ending}").shuffle(tensors)
    for name, tensor in tensors:
        assign(module, name, tensor)
    if ending == "to":
        module.to(device)
    elif ending != "nothing":
        module._apply(lambda t: torch.empty_like(t, device=device) if t.is_meta else t)
    train_alike([source, module])
    assert_same_bits(values_of(module), values_of(source))
    if kind in ("managed", "cached"):
        assert ops.is_uvm_tensor(module.weights_uvm) == (device == "cuda")


@every_kind
def test_a_cpu_checkpoint_is_assigned_and_then_moved(device, kind):
    source, module = source_and_blank(kind, device)
    for name, tensor in source.state_dict().items():
        by_setattr(module, name, tensor.to("cpu", copy=True))
    train_alike([module.to(device), source])


@pytest.mark.parametrize("kind", ["managed", "cached"])
def test_a_table_that_was_not_loaded_is_never_made_up(device, kind):
    source, module = source_and_blank(kind, device)
    state = saved(source.state_dict())
    table = state.pop("weights_uvm")
    module.load_state_dict(state, strict=False, assign=True)
    with raises("weights_uvm must be loaded too, but is still on meta"):
        Batch.random(source).through(module)
    with pytest.raises(NotImplementedError, match="meta tensor"):
        module.to(device)
    module.weights_uvm = table
    train_alike([source, module])


def test_assigned_tensors_of_other_tables_are_refused(device):
    module = split([4, 4], device, rows=[3, 5]).to("meta")
    for name, tensor in split([4, 4], device, rows=[5, 3]).state_dict().items():
        by_setattr(module, name, tensor)
    with raises("hash_size_cumsum must be [0, 3, 8] for this module's tables and features"):
        module.to(device)


@pytest.mark.parametrize("assign", [by_setattr, into_the_dicts])
def test_assigned_cached_rows_override_their_tables(device, assign):
    """FBGEMM saves without a flush."""
    state, module = saved(one_table(device).state_dict()), one_table(device).to("meta")
    state["lxu_cache_state"][0, 5], state["lxu_cache_weights"][5] = 7, 3
    for name, tensor in state.items():
        assign(module, name, tensor)
    assert module(*bags(7, device=device)).tolist() == [[3] * 4]


def test_two_modules_never_share_a_table_behind_two_caches(device):
    source, module = source_and_blank("cached", device)
    module.load_state_dict(source.state_dict(), assign=True)
    assert module.weights_uvm.data_ptr() != source.weights_uvm.data_ptr()


def test_a_table_may_be_assigned_to_a_module_in_use(device):
    module, twin = (one_table(device, optimizer=OptimType.EXACT_ADAGRAD) for _ in "ab")
    train_alike([module, twin])
    module.weights_uvm = torch.ones(ROWS * 4)
    twin.split_embedding_weights()[0].fill_(1)
    train_alike([module, twin])
    assert_same_bits(learned(module), learned(twin))


@pytest.mark.parametrize("locations", [None, [CACHED]])
def test_tables_may_be_cast_by_assignment(device, locations):
    module = split([4], device, locations=locations, cache_sets=1)
    expected = table_of(module).half()
    for name in ("weights_dev", "weights_host", "weights_uvm"):
        setattr(module, name, getattr(module, name).half())
    assert_same_bits(module(*bags(1, device=device))[0], expected[1].float())
    assert module.weights_precision == SparseType.FP16


@every_kind
def test_buffers_that_are_zeros_until_reset_parameters(device, kind):
    """That is how TorchRec takes a module off `meta`."""
    source, module = source_and_blank(kind, device)
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        into_the_dicts(module, name, torch.zeros_like(tensor, device=device))
    module.reset_parameters()
    module.load_state_dict(source.state_dict())
    train_alike([source, module])


def test_streaming_buffers_are_neither_saved_nor_loaded(device):
    module = Split(split([4], device).embedding_specs)
    state = module.state_dict()
    assert not [name for name in state if name.startswith("res_")]
    model, older = nn.Sequential(module), state | {"res_count": torch.zeros(1)}
    model.load_state_dict({f"0.{name}": tensor for name, tensor in older.items()})
