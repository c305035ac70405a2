"""Under `DistributedDataParallel`, the ranks exchange what they have kept, and never whole tables.

DDP is told to ignore the tables. At the end of a backward pass each rank gathers every rank's
entries and gradients, in the order of the ranks. So all make the same update, bit for bit.
"""

import weakref
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from itertools import repeat
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from serrate._core.torch_internals import (
    call_after_backward_pass,
    call_after_ddp_forward,
    give_ddp_an_idle_parameter,
    is_ddp_joining,
    never_compiled,
    tree_leaves,
)
from serrate.nn import _ops
from serrate.nn._bank import Bank
from serrate.nn._gradient import KeptGradient, accumulate, by_kept, contents_of
from serrate.nn._kept import Pass
from serrate.nn._memory import flushed, is_mapped
from serrate.nn._registry import keyed_tables, modules_in
from serrate.nn._term import Term

#: These wrappers have had a forward pass that asked for an exchange, and not yet its backward pass.
_expecting: "weakref.WeakSet[Any]" = weakref.WeakSet()
#: These exchange when the current backward pass ends.
_queued: "weakref.WeakSet[Any]" = weakref.WeakSet()
#: The broadcast of a table in the host's memory takes this much of the GPU's.
_CHUNK_BYTES = 2**28


class _Has(IntEnum):
    """What a rank has for a table. All ranks use the highest."""

    NOTHING = 0
    KEPT = 1
    DENSE = 2


@cache
def watch_for_wrappers() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_registration)


@never_compiled
def _on_registration(wrapper: Any, name: str, model: nn.Module | None) -> None:
    """DDP registers its model before it looks for the parameters to exchange."""
    if not isinstance(wrapper, DistributedDataParallel) or name != "module" or model is None:
        return
    ignored = wrapper.parameters_to_ignore
    tables = {id(weight) for module in modules_in(model) for weight in module._weights()}
    tables -= keyed_tables().keys()
    paths = {
        path: each
        for path, each in model.named_parameters(remove_duplicate=False)
        if id(each) in tables and path not in ignored
    }
    if not paths:
        return
    # DDP's reducer puts a dot before the model's own parameters.
    ignored.update(paths, (f".{path}" for path in paths))
    if not any(
        each.requires_grad for path, each in model.named_parameters() if path not in ignored
    ):
        give_ddp_an_idle_parameter(wrapper, next(iter(paths.values())).device)
    replicated = {id(each): each for each in paths.values()}
    for weight in replicated.values():
        _broadcast(flushed(weight), wrapper.process_group)
    vars(wrapper)["_serrate_tables"] = list(replicated.values())
    call_after_ddp_forward(wrapper, _after_forward)


def _broadcast(table: Tensor, group: Any) -> None:
    for rows in table.split(max(_CHUNK_BYTES // max(table[:1].nbytes, 1), 1)):
        staged = rows.clone() if is_mapped(rows) else rows
        dist.broadcast(staged, group=group, group_src=0)
        rows.copy_(staged)


@never_compiled
def _after_forward(wrapper: Any, output: Any) -> None:
    if not torch.is_grad_enabled():
        return
    _queued.discard(wrapper)
    _expecting.discard(wrapper)
    if not wrapper.require_backward_grad_sync or wrapper.process_group.size() == 1:
        return
    if is_ddp_joining(wrapper):
        raise RuntimeError(
            "serrate's tables cannot be exchanged under Join. Give every rank as many batches"
        )
    _expecting.add(wrapper)

    def on_gradient(_: Tensor) -> None:
        _expecting.discard(wrapper)
        _queue(wrapper)

    # A rank that has looked nothing up must take part too.
    for tensor in tree_leaves(output):
        if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
            tensor.register_hook(on_gradient)


def exchange_at_the_end(weights: Sequence[Tensor]) -> None:
    """The backward pass of these tables calls this, in case no output of the model was found."""
    for wrapper in _expecting:
        if not {*map(id, weights)}.isdisjoint(map(id, wrapper._serrate_tables)):
            _queue(wrapper)


def _queue(wrapper: Any) -> None:
    if wrapper not in _queued:
        _queued.add(wrapper)
        call_after_backward_pass(lambda: _exchange(wrapper))


@torch.no_grad()
def _exchange(wrapper: Any) -> None:
    _queued.discard(wrapper)
    group, waiting = wrapper.process_group, {id(each): each for each in wrapper._serrate_tables}
    for module in modules_in(wrapper.module):
        weights = module._weights()
        module._engine.plan_for(weights)
        banks = {lookup.bank: lookup.tables for lookup in module._engine.lookups}
        for bank, numbers in banks.items():
            own = [weights[number] for number in numbers]
            tables = [n for n, each in enumerate(own) if waiting.pop(id(each), None) is not None]
            if tables:
                _exchange_bank(bank, own, tables, group)
    for weight in waiting.values():
        if weight.requires_grad:
            _average_dense(weight, group)


def _exchange_bank(bank: Bank, weights: Sequence[Tensor], tables: list[int], group: Any) -> None:
    has = torch.tensor([_has(bank, weights, table) for table in tables], device=bank.device)
    dist.all_reduce(has, dist.ReduceOp.MAX, group)
    kinds = dict(zip(tables, has.tolist(), strict=True))
    for table in (table for table in tables if kinds[table] == _Has.DENSE):
        _average_dense(weights[table], group)
    if not (tables := [table for table in tables if kinds[table] == _Has.KEPT]):
        return

    own, pins = [], []
    for kept, numbers in by_kept(weights[table].grad for table in tables).items():
        kept.fold_scales()
        own += [
            bank.restricted(term, numbers)
            for term, each in zip(kept.terms(), kept.passes, strict=True)
            if not each.is_shared
        ]
        pins += [pin for each in kept.passes for pin in each.pins]
        kept.forget_unshared(numbers)
    term = _gathered(bank, own, group)
    new = Pass(term, is_own=True, is_sorted=True, is_shared=True, pins=pins)
    for table in accumulate(bank, weights, tables, new):
        weights[table].grad.add_(bank.dense_gradient(term, table))  # type: ignore[union-attr]


def _has(bank: Bank, weights: Sequence[Tensor], table: int) -> _Has:
    if (gradient := weights[table].grad) is None:
        return _Has.NOTHING
    contents = contents_of(gradient)
    if contents is None or (
        contents.kept and not (contents.table == table and contents.kept.is_of(bank, weights))
    ):
        return _Has.DENSE
    return _Has.KEPT


def _gathered(bank: Bank, own: Sequence[Term], group: Any) -> Term:
    """Returns the mean of all ranks' terms, sorted."""
    nothing = Term(
        bank.key_bounds[:0], bank.key_bounds.new_empty(0, dtype=torch.int64), bank.nothing
    )
    term = Term.joined(own, bank.vector_width).scaled(1 / group.size()) if own else nothing
    gradient = term.gradient.float()
    sizes = _from_all_ranks(
        torch.tensor([len(term.keys), len(gradient)], device=bank.device), [2] * group.size(), group
    )
    num_entries, num_floats = torch.stack(sizes).T.tolist()
    parts = (term.keys, num_entries), (term.sources, num_entries), (gradient, num_floats)
    of_ranks = map(Term._make, zip(*(_from_all_ranks(*part, group) for part in parts), strict=True))
    if bank.can_grow:
        # The keyed tables among these have another size on each rank.
        bounds = _from_all_ranks(bank.key_bounds, [bank.size + 1] * group.size(), group)
        of_ranks = map(Term.renumbered, of_ranks, bounds, repeat(bank.key_bounds))
    if not (terms := [each for each in of_ranks if len(each.keys) > 0]):
        return nothing
    term = Term.joined(terms, bank.vector_width)
    return Term(*_ops.sort(bank.layout, term.entries), term.gradient)


def _from_all_ranks(own: Tensor, sizes: Sequence[int], group: Any) -> list[Tensor]:
    padded = own.new_zeros(max(*sizes, 1))
    padded[: len(own)] = own
    gathered = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(gathered, padded, group)
    return [each[:size] for each, size in zip(gathered, sizes, strict=True)]


def _average_dense(weight: Tensor, group: Any) -> None:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    gradient = weight.grad.make_dense() if isinstance(weight.grad, KeptGradient) else weight.grad
    dist.all_reduce(gradient.div_(group.size()), group=group)
