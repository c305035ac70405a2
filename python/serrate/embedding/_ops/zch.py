"""FBGEMM's zero-collision hashing, on which TorchRec's `HashZchManagedCollisionModule` runs."""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from serrate._core import public
from serrate._core.registry import native_op
from serrate._core.torch_internals import increment_versions, is_capturing
from serrate.embedding._modules.flag import HostFlag

__all__ = ["create_zch_buffer", "murmur_hash3", "zero_collision_hash"]

_FBGEMM = public.Replaces(
    "fbgemm",
    "[The earlier id in a batch wins a slot, on the CPU too](indices.md#zero-collision-hashing)",
)


def _fake_find(ids: Tensor, *others: Any) -> Tensor:
    return ids.new_empty(ids.shape, dtype=torch.int64)


def _fake_insert(ids: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, metadata, _, _ = others
    num_evicted = 0 if metadata is None else torch.library.get_ctx().new_dynamic_size()
    return _fake_find(ids), ids.new_empty(num_evicted, dtype=torch.int64)


_find = native_op("_zero_collision_hash__find", _fake_find)
_insert = native_op("_zero_collision_hash__insert", _fake_insert)
_collisions_on = cache(HostFlag)


@public.composite(
    "(int size, bool support_evict=False, Device? device=None, bool long_type=False) "
    "-> (Tensor, Tensor)",
    _FBGEMM,
)
def create_zch_buffer(
    size: int,
    support_evict: bool = False,
    device: torch.device | None = None,
    long_type: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Makes the empty tables of `zero_collision_hash`.

    Args:
        size: The number of slots.
        support_evict: Whether to make the metadata too.
        device: Where to make them.
        long_type: Whether the identities are int64. As int32 they keep an int64 id modulo
            2^31 - 1, so two ids can pass for one.

    Returns:
        The identities `[size, 1]`, and the int32 metadata `[size, 1]` or None. Both hold -1.

    Example:
        >>> identities, metadata = ops.create_zch_buffer(2, long_type=True)
        >>> identities.tolist(), metadata
        ([[-1], [-1]], None)
    """
    if not 0 <= size < 2**32 - 1:
        raise RuntimeError(f"create_zch_buffer: size must be from 0 to 2^32 - 2, got {size}")

    def vacant(dtype: torch.dtype) -> Tensor:
        return torch.full((size, 1), -1, dtype=dtype, device=device)

    identities = vacant(torch.int64 if long_type else torch.int32)
    return identities, vacant(torch.int32) if support_evict else None


@public.composite(
    "(Tensor input, Tensor identities, int max_probe, bool circular_probe=False, int exp_hours=-1, "
    "bool readonly=False, Tensor? local_sizes=None, Tensor? offsets=None, Tensor? metadata=None, "
    "bool output_on_uvm=False, bool disable_fallback=False, "
    "bool _modulo_identity_DPRECATED=False, Tensor? input_metadata=None, "
    "int eviction_threshold=-1, int eviction_policy=0, int opt_in_prob=-1, "
    "int num_reserved_slots=-1, Tensor? opt_in_rands=None, Tensor? runtime_meta=None) "
    "-> (Tensor, Tensor)",
    _FBGEMM,
)
def zero_collision_hash(
    input: Tensor,
    identities: Tensor,
    max_probe: int,
    circular_probe: bool = False,
    exp_hours: int = -1,
    readonly: bool = False,
    local_sizes: Tensor | None = None,
    offsets: Tensor | None = None,
    metadata: Tensor | None = None,
    output_on_uvm: bool = False,
    disable_fallback: bool = False,
    _modulo_identity_DPRECATED: bool = False,
    input_metadata: Tensor | None = None,
    eviction_threshold: int = -1,
    eviction_policy: int = 0,
    opt_in_prob: int = -1,
    num_reserved_slots: int = -1,
    opt_in_rands: Tensor | None = None,
    runtime_meta: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Finds the slot of each id in `identities`, and gives new ids free slots in the batch's order.

    Unless it is `readonly`, this writes `identities`, `metadata` and `runtime_meta`, although its
    schema does not say so. With eviction it waits for the GPU.

    Args:
        input: `[N]`, the ids. The id -1 matches any empty slot.
        identities: `[size, 1]`, from `create_zch_buffer`.
        max_probe: An id's window is this many slots from its hash on.
        circular_probe: It must be True.
        exp_hours: If it is positive, a slot expires this many hours after its last use.
        readonly: Whether only to search.
        local_sizes: `[N]`. Each id's window wraps within this many slots.
        offsets: `[N]`, the first of those slots.
        metadata: int32 `[size, 1]`. Each use raises a slot's entry to the id's `input_metadata`.
        output_on_uvm: It must be False.
        disable_fallback: Whether an id without a slot gets -1. Otherwise it shares one.
        _modulo_identity_DPRECATED: It must be False.
        input_metadata: int32 `[N]`.
        eviction_threshold: A slot expires when its metadata is below this and the new id's.
        eviction_policy: With 0, a new id takes the first slot that is empty or expired. With 1 it
            takes the first empty one, or else the expired one with the least metadata.
        opt_in_prob: A new id is admitted if the `opt_in_rands` of any copy is below this.
        num_reserved_slots: The ids that are not admitted share this many slots, at the end.
        opt_in_rands: int32 `[N]`, from 0 to 99.
        runtime_meta: int64 `[size, 1]`, which counts the uses of each slot's id.

    Returns:
        The slots, int64 `[N]`. With eviction, also the evicted slots in ascending order.

    Example:
        >>> identities, _ = ops.create_zch_buffer(8, long_type=True)
        >>> ops.zero_collision_hash(tensor([1, 3, 1]), identities, 4, True)[0].tolist()
        [5, 6, 5]
    """
    if not circular_probe:
        raise RuntimeError("zero_collision_hash: circular_probe must be true")
    if output_on_uvm:
        raise RuntimeError("zero_collision_hash: output_on_uvm is no longer supported")
    if _modulo_identity_DPRECATED:
        raise RuntimeError("zero_collision_hash: _modulo_identity_DPRECATED must be false")
    windows = input, max_probe, local_sizes, offsets, disable_fallback
    reserve = opt_in_prob, num_reserved_slots
    if readonly:
        if metadata is not None:
            raise RuntimeError("zero_collision_hash: metadata must be None if readonly is true")
        return _find(*windows, *reserve, identities), None

    policy = exp_hours, input_metadata, eviction_threshold, eviction_policy, opt_in_rands
    written = identities, metadata, runtime_meta
    flag = _collisions_on(input.device) if _can_warn(input) else None
    slots, evicted = _insert(*windows, *reserve, *policy, *written, flag and flag.word)
    increment_versions([each for each in written if each is not None])
    # On a GPU, the flag may be an earlier call's.
    if flag and flag.take():
        warnings.warn(
            "zero_collision_hash has found no free slot for some ids, which share a row or have "
            "none. Use more slots or a larger max_probe, or a serrate.nn.KeyedTable",
            RuntimeWarning,
            stacklevel=1,
        )
    return slots, None if metadata is None else evicted


def _can_warn(ids: Tensor) -> bool:
    """No Python runs in a traced program or a CUDA graph."""
    is_real = type(ids) in (Tensor, nn.Parameter) and not ids.is_meta
    return is_real and not (ids.is_cuda and is_capturing())


@public.native(lambda ids, y, seed: ids.new_empty(()), _FBGEMM)
def murmur_hash3(input: Tensor, y: int, seed: int) -> Tensor:
    """Hashes one id as `zero_collision_hash` does, which has 0 for `y` and `seed`.

    Args:
        input: int64 `[1]`.
        y: The second word of MurmurHash3's 128-bit input.
        seed: Its seed.

    Returns:
        The two halves of the hash, combined by xor into an int64 without dimensions.

    Example:
        >>> hex(ops.murmur_hash3(tensor([3]), 0, 0))
        '0x15d518676c7e454d'
    """
