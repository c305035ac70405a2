"""Valid calls of the private ops, recorded from the modules and the gradients that make them."""

from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from harness.embedding.cache import cached
from harness.embedding.served import PRECISIONS, random_bags, served
from harness.embedding.training import Batch, dense, split, step
from harness.samples import SAMPLES, gradients, with_gradients
from harness.stress.call import Call
from harness.support import ops
from serrate import features, nn, optim
from serrate.embedding import CacheAlgorithm, EmbeddingLocation, OptimType, PoolingMode
from serrate.embedding._modules.ops import CacheArgs, LayoutArgs
from serrate.nn._ops import OwnParts

# No user sees these, and no user's values reach them unchecked.
_TRUSTED = "tables", "dims", "first_bags", "step", "optimizer", "is_cached", "selection"
#: The ops that fill and empty a cache take its own tensors, and trust none of them.
_TRUSTED_BESIDE_A_BATCH = *LayoutArgs._fields, *CacheArgs._fields, "located_rows"
#: Entries point into a gradient, and the layout describes the tables that they update.
_TRUSTED_BESIDE_ENTRIES = "keys", "sources", "grad_output", "seed", *OwnParts._fields


class _Recorder(TorchDispatchMode):
    """Keeps the last call of each op, as it was before the op wrote to it."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "serrate":
            self.calls[op._opname] = tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args)
        return op(*args, **kwargs or {})


def _train(module, size, batch_sizes=None, **options):
    batch = Batch.random(module, size, is_weighted=True, batch_sizes=batch_sizes)
    batch.weights.requires_grad_()
    step(module, batch, **options)


def _modules(size):
    _train(dense([8, 3], "cpu"), size)
    _train(split([8, 8], "cpu", OptimType.NONE), size)
    _train(split([8, 20], "cpu", OptimType.EXACT_ROWWISE_ADAGRAD), size)


def _unpooled(size):
    _train(split([6, 6], "cpu", pooling_mode=PoolingMode.NONE), size)


def _kept(size):
    """An update comes between the passes of a call whose per-sample weights need a gradient."""
    module = split([8, 20], "cpu")
    batch = Batch.random(module, size, is_weighted=True)
    output = module(batch.ids, batch.offsets, batch.weights.requires_grad_())
    _train(module, size)
    output.sum().backward()


def _uneven(size):
    ends = torch.tensor([0, 8 * size, 20, 8 * 2, 20 * size]).cumsum(0)
    placed = {"vbe_output": torch.zeros(ends[-1]), "vbe_output_offsets": ends[:-1].view(2, 2)}
    _train(split([8, 20], "cpu"), size, [[size, 2], [1, size]], **placed)


def _cached(size):
    options = {"cache_algorithm": CacheAlgorithm.LFU, "gather_uvm_cache_stats": True}
    module = cached("cpu", dims=[8, 16, 20, 4], **options)
    for _ in range(2):
        _train(module, size)
    module.flush()


def _deferred(size):
    """`serrate.nn` keeps two passes, measures them, and applies them in the optimizer's step."""
    tables = {"a": nn.Table(30, 8), "b": nn.Table(9, 4)}
    module = nn.EmbeddingTables(tables, {"a": nn.Feature("a"), "b": nn.Feature("b", "mean")})
    ids, offsets = torch.randint(9, (3 * size,)), torch.arange(size + 1) * 3
    for _ in range(2):
        module({"a": ids.view(size, 3), "b": (ids, offsets)}).pooled.sin().sum().backward()
    # The recorder would not see the ops that the gradient's own dispatch calls.
    module["a"].weight.grad.contents.kept.norms()
    optim.Adam(module.parameters()).step()


def _keyed(size):
    """A keyed table beside a plain one admits ids, and grows while it has some."""
    tables = {"a": nn.KeyedTable(8, min_count=2), "b": nn.Table(9, 4)}
    module = nn.EmbeddingTables(tables, {"a": nn.Feature("a", "mean"), "b": nn.Feature("b")})
    for _ in range(2):
        module({"a": torch.randint(3 * size, (size, 3)), "b": torch.randint(9, (size,))})
    module["a"].find(torch.arange(size))


def _served(size):
    """Tables of every type, of which one is pruned."""
    maps = [torch.randint(-1, 20, (30,)), *[None] * 5]
    module = served(PRECISIONS, [8, 3, 24, 8, 4, 20], "cpu", 20, index_remapping=maps)
    module(*random_bags(module, size, num_ids=20))


def _quantized(size):
    tables = nn.EmbeddingTables({"a": nn.Table(30, 8), "b": nn.Table(9, 4)})
    ids, offsets = torch.randint(9, (3 * size,)), torch.arange(size + 1) * 3
    nn.quantize(tables)({"a": ids.view(size, 3), "b": (ids, offsets)})


def _served_from_a_cache(size):
    maps, places = [torch.randint(-1, 20, (30,)), None], [EmbeddingLocation.MANAGED_CACHING] * 2
    options = {"index_remapping": maps, "use_array_for_index_remapping": False, "cache_sets": 1}
    module = served(
        PRECISIONS[:2], [8, 8], "cpu", 20, places, pooling_mode=PoolingMode.NONE, **options
    )
    module(*random_bags(module, size, num_ids=20)[:2])


def _hashed(size):
    ids, (identities, metadata) = (
        torch.randint(3 * size, (3 * size,)),
        ops.create_zch_buffer(4 * size, True),
    )
    windows = {"local_sizes": torch.full_like(ids, 2 * size), "offsets": ids % 2 * 2 * size}
    windows |= {"circular_probe": True, "opt_in_prob": 80, "num_reserved_slots": 2}
    writes = {"metadata": metadata, "runtime_meta": torch.zeros(4 * size, 1, dtype=torch.int64)}
    for hour in (1, 2):
        writes |= {"input_metadata": torch.full_like(ids, hour).int(), "eviction_threshold": hour}
        draws = torch.randint(100, ids.shape, dtype=torch.int32)
        ops.zero_collision_hash(ids * hour, identities, 99, opt_in_rands=draws, **windows, **writes)
    ops.zero_collision_hash(ids, identities, 4, readonly=True, **windows)


def _packed(size):
    ids, columns = torch.randint(-99, 99, (3 * size,)), torch.tensor([0, size, 3 * size])
    features.PackedBucketize([[-9, 0, 9], [5]])(ids.float(), columns)
    features.PackedUint64Mod([7, 10])(ids, columns)
    features.PackedIdsEncode([7, 10])(ids, columns)
    features.PackedMultiHash(*[[[3, 5], [7, 11]]] * 3)(ids, columns)
    features.PackedNumberMask([[1, -3], [0]])(ids, columns)
    text = torch.randint(97, 99, (9 * size,), dtype=torch.int8)
    strings = text, torch.arange(3 * size + 1) * 3
    features.PackedStringMask([["aab", "bab"], ["bbb"]])(*strings, columns)


def _gradients(size):
    for name in ("batched_dense_vec_jagged_2d_mul", "jagged_index_select", "jagged_truncate"):
        args = SAMPLES[name](size, "cpu")
        sources = with_gradients(args)
        gradients(getattr(ops, name)(*args), sources)


#: Each takes a size.
SCENES = {
    "modules": _modules,
    "unpooled": _unpooled,
    "kept": _kept,
    "uneven": _uneven,
    "cached": _cached,
    "deferred": _deferred,
    "keyed": _keyed,
    "served": _served,
    "quantized": _quantized,
    "served_from_a_cache": _served_from_a_cache,
    "hashed": _hashed,
    "packed": _packed,
    "gradients": _gradients,
}


@cache
def recorded(scene, size):
    """The calls that a scene makes, by the op's name."""
    torch.manual_seed(0)
    with _Recorder() as recorder:
        SCENES[scene](size)

    def call_of(name, args):
        # `_embedding_forward__segments` has checked the offsets against the layout.
        is_checked = scene == "uneven" and name != "_embedding_forward__segments"
        trusted = *_TRUSTED, *["offsets"] * is_checked
        trusted += _TRUSTED_BESIDE_ENTRIES * name.endswith(("__sorted", "__squares", "__apply"))
        # Bad slots, or too few, would let races decide which ids the index holds.
        trusted += ("index", "indexes", "entries") * name.endswith(("__rows", "table__insert"))
        has_batch = name.startswith("_embedding_") and not name.endswith(("populate", "write_back"))
        return Call.of(name, args, trusted + _TRUSTED_BESIDE_A_BATCH * has_batch)

    return {name: call_of(name, args) for name, args in recorder.calls.items()}
