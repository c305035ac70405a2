"""One keyed table. Its first rows are in use, and the rest are room to grow."""

import pickle
import zlib
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, nn

from serrate._native import embedding as native
from serrate.nn import _ops
from serrate.nn._gradient import KeptGradient, contents_of
from serrate.nn._keyed import saving
from serrate.nn._keyed.checkpoints import Ranks
from serrate.nn._keyed.clock import Clock
from serrate.nn._keyed.history import History
from serrate.nn._keyed.index import Entries, KeyIndex, empty_slots
from serrate.nn._keyed.states import extended, states_of
from serrate.nn._registry import num_keyed_with, register_keyed
from serrate.nn._specs import DTYPES, KeyedTable, check_dtype

_FIRST_CAPACITY = 16
_GROWTH = 1.5
#: The history of evictions holds this many ids for each row of the table.
_EVICTIONS_PER_ROW = 4
#: A pickle leaves these out.
_TRANSIENT = "history", "ranks", "is_captured", "is_reserved", "is_replicated", "_outline"


class KeyedWeight(nn.Module):
    """Holds one keyed table of an `EmbeddingTables`. Row `i` of its `weight` is that of `ids()[i]`.

    The methods that return tensors or numbers wait for the GPU.
    """

    def __init__(
        self, name: str, table: KeyedTable, seed: int, clock: Clock, device: torch.device
    ) -> None:
        super().__init__()
        self.table, self.clock = table, clock
        #: This rank may have so many rows.
        self.limit = table.max_rows or native.MAX_KEYED_ENTRIES - 1
        self.capacity = min(_FIRST_CAPACITY, self.limit)
        self.weight = nn.Parameter(
            torch.zeros(self.capacity, table.dim, dtype=table.dtype, device=device)
        )
        self._index = KeyIndex(name, self.capacity, seed ^ zlib.crc32(name.encode()))
        self._start()

    def _start(self) -> None:
        self.history, self.ranks = History(self.clock, self.weight), Ranks()
        #: A CUDA graph has this table's addresses, so only `reserve` may make it grow.
        self.is_captured = self.is_reserved = False
        #: DDP gives every rank a copy, so it cannot train.
        self.is_replicated = False
        self.note_outline()
        register_keyed(self)

    def ids(self) -> Tensor:
        """Returns the ids that have rows, in the order of those."""
        return self.entries().ids

    def last_steps(self) -> Tensor:
        """Returns the step that last used each row."""
        return self.entries().last_steps

    def candidates(self) -> Tensor:
        """Returns the id, the count and the last step of each id that still waits for a row."""
        return self.entries().candidates

    def num_refused(self) -> int:
        """Returns how often an id has found no room. A lookup counts each id once."""
        return self.index.num_refused()

    @property
    def seed(self) -> Tensor:
        return self.index.seed

    @property
    def step(self) -> Tensor:
        return self.clock.step[0]

    def reset_parameters(self) -> None:
        """Frees every row."""
        if not self.weight.is_meta:
            self.evict(keep=0)
            self.weight.detach().zero_()

    def extra_repr(self) -> str:
        options = "max_rows", "min_count", "padding_id"
        return ", ".join(
            [str(self.table.dim), *(f"{it}={getattr(self.table, it)}" for it in options)]
        )

    # The rest serves `EmbeddingTables`, its lookups and the optimizers.

    @property
    def index(self) -> KeyIndex:
        """It follows the weight, which loaders may replace at any time."""
        device = self._parameters["weight"].device  # type: ignore[union-attr]
        if self._index.slots.device != device and device.type != "meta":
            self._index.move_to(device)
            self.clock.move_to(device)
            self.is_captured = False
        return self._index

    @property
    def candidate_room(self) -> int:
        return self._index.room - self.capacity

    def check_weight(self, weight: Tensor, neighbours: Sequence[Tensor] = ()) -> None:
        """Raises unless lookups can use this tensor, and this table can make it grow."""
        name, shape = self._index.name, (self.capacity, self.table.dim)
        if weight is not self._parameters.get("weight") or type(weight) is not nn.Parameter:
            raise RuntimeError(
                f"the weight of the keyed table {name!r} must stay an ordinary parameter. For "
                "several GPUs, use serrate.nn.sharding in place of FSDP or DataParallel"
            )
        if max(num_keyed_with(weight), sum(each is weight for each in neighbours)) > 1:
            raise RuntimeError(
                f"the keyed table {name!r} cannot share its weight with another table, whose ids "
                "have other rows. Let several features read one table"
            )
        if weight.shape != shape or weight.dtype not in DTYPES:
            raise RuntimeError(
                f"the weight of the keyed table {name!r} must be float32, float16 or bfloat16 of "
                f"shape {[*shape]}, got {weight.dtype} of {[*weight.shape]}. To give it rows, "
                "load a state_dict with their ids"
            )

    def entries(self) -> Entries:
        with self.clock:
            return self.index.entries(self.clock.step)

    def find(self, ids: Tensor) -> Tensor:
        """Returns the row of each id, or -1."""
        return _ops.find_keys(self.index.slots, ids)

    def reserve(self, rows: int, candidates: int) -> None:
        with self.clock:
            self.index.recount()
            if rows > self.capacity or candidates > self.candidate_room:
                self.grow(max(rows, self.capacity), max(candidates, self.candidate_room))
                self.is_captured = False
            self.is_reserved = True

    def make_room(self, rows: int, candidates: int) -> None:
        """Grows by a good part at once, so that copying costs little for each row."""
        if rows <= self.capacity and candidates <= self.candidate_room:
            return
        if self.is_captured:
            raise RuntimeError(
                f"the table {self._index.name!r} needs room for {rows} rows and {candidates} "
                "candidates, but growing would spoil its CUDA graph. Call reserve(), and capture "
                "the graph again"
            )

        def grown(size: int, needed: int, limit: int) -> int:
            return size if needed <= size else max(needed, min(int(size * _GROWTH), limit))

        capacity = grown(self.capacity, rows, self.limit)
        most = native.MAX_KEYED_ENTRIES - 1 - capacity
        self.grow(capacity, min(grown(self.candidate_room, candidates, most), most))

    @torch.inference_mode(False)
    @torch.no_grad()
    def grow(self, capacity: int, candidate_room: int) -> None:
        """Allocates everything before it changes anything."""
        index, weight, gradient = self.index, self.weight, self.weight.grad
        if capacity + candidate_room >= native.MAX_KEYED_ENTRIES:
            raise ValueError(
                f"a keyed table must have fewer than {native.MAX_KEYED_ENTRIES} rows and "
                f"candidates, got {capacity + candidate_room}"
            )
        slots = empty_slots(capacity + candidate_room, index.slots.device)
        if capacity == self.capacity:
            return self._replace_index(slots, [])
        states, rows = states_of(weight), extended(weight, capacity, 0)
        grown = [extended(state.tensor, capacity, state.initial) for state in states]
        if contents := contents_of(gradient):
            gradient = KeptGradient.of(rows.shape, rows, contents)
        elif gradient is not None:
            gradient = extended(self._dense_gradient(), capacity, 0)

        self._replace_index(slots, [weight, *(state.tensor for state in states)])
        for state, tensor in zip(states, grown, strict=True):
            state.owner[state.name] = tensor
        # Autograd forgets a parameter's old shape only if its dtype changes.
        weight.grad, weight.data = None, rows.new_empty(0, dtype=torch.float64)
        weight.data, weight.grad, self.capacity = rows, gradient, capacity

    def _replace_index(self, slots: Tensor, also_freed: list[Tensor]) -> None:
        freed = [self.index.slots.data, *also_freed]
        self.index.move_into(slots)
        for tensor in (each for each in freed if each.is_cuda):
            tensor.record_stream(torch.cuda.current_stream(tensor.device))

    def _dense_gradient(self) -> Tensor:
        gradient: Any = self.weight.grad
        return gradient.make_dense() if isinstance(gradient, KeptGradient) else gradient

    def evict(self, *, unused_for: int | None = None, keep: int | None = None) -> int:
        def survivors(last_steps: Tensor) -> Tensor:
            is_kept = torch.ones_like(last_steps, dtype=torch.bool)
            if unused_for is not None:
                is_kept &= last_steps >= self.clock.step - unused_for
            if keep is not None:
                is_kept[last_steps.argsort(descending=True, stable=True)[keep:]] = False
            return is_kept

        with self.clock:
            entries = self.entries()
            candidates = entries.candidates[survivors(entries.candidates[:, 2])]
            evicted = self.keep(
                entries._replace(candidates=candidates), survivors(entries.last_steps)
            )
            if max_rows := self.table.max_rows:
                self.limit = self.ranks.limit_for(max_rows, len(entries.ids) - evicted) or 0
            return evicted

    @torch.no_grad()
    def keep(self, entries: Entries, is_kept: Tensor) -> int:
        """Frees the other rows, and returns their number. The last rows fill the gaps."""
        if self.history.has_unused_gradient(self.weight):
            raise RuntimeError(
                f"the table {self._index.name!r} has a gradient that no step has used. Evict after "
                "step() or zero_grad()"
            )
        count, evicted = int(is_kept.sum()), entries.ids[~is_kept].cpu()
        gaps, last = (~is_kept[:count]).nonzero()[:, 0], is_kept[count:].nonzero()[:, 0] + count
        parts = [(self.weight, 0.0), *((it.tensor, it.initial) for it in states_of(self.weight))]
        if self.weight.grad is not None and contents_of(self.weight.grad) is None:
            parts.append((self._dense_gradient(), 0))
        ids, last_steps = (each[:count].index_copy(0, gaps, each[last]) for each in entries[:2])
        slots = Entries(ids, last_steps, entries.candidates).as_slots()
        moves = [(gaps.to(part.device), part[last.to(part.device)]) for part, _ in parts]

        # Nothing is allocated from here on.
        with self.history.own_writes(self.weight):
            for (part, initial), (targets, rows) in zip(parts, moves, strict=True):
                part.index_copy_(0, targets, rows)[count : len(is_kept)].fill_(initial)
        self.index.refill(slots, count)
        if len(evicted) > 0:
            self.history.add_eviction(int(self.step), evicted, _EVICTIONS_PER_ROW * self.capacity)
            self.note_move()
        return len(evicted)

    def note_move(self) -> None:
        """What was kept for the old rows must not reach the new ones."""
        self.clock.num_moves += 1
        self.history.drop_gradient(self.weight)

    def note_outline(self) -> None:
        """The compiler gets an empty table of the same kind, since this one changes its size."""
        self._outline = self.weight.new_empty(0, self.table.dim).detach()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "KeyedWeight":
        like = fn(torch.empty(1, dtype=self.weight.dtype, device=self.weight.device))
        if like.is_cpu and like.is_shared():
            raise RuntimeError(
                "processes cannot share a keyed table, since each would grow its own"
            )
        check_dtype(f"the dtype of the keyed table {self._index.name!r}", like.dtype)
        with self.clock:
            dtype = self.weight.dtype
            super()._apply(fn, recurse)
            self.history.is_rewritten |= self.weight.dtype != dtype
            self.note_outline()
            self.check_weight(self.weight)
            self.index.raise_first()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        with self.clock:
            destination.update({prefix + name: it for name, it in saving.state_of(self).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        given = {
            key.removeprefix(prefix): it for key, it in state_dict.items() if key.startswith(prefix)
        }
        unexpected_keys += [prefix + name for name in given if name not in saving.NAMES]
        missing = [prefix + name for name in ("ids", "weight") if name not in given]
        missing_keys += missing
        if len(missing) == 1:
            error_msgs.append(f"{missing[0]} is missing, and a keyed table needs its ids and rows")
        try:
            with self.clock:
                if not missing:
                    saving.load(self, given, local_metadata.get("assign_to_params_buffers", False))
        except ValueError as error:
            error_msgs.append(f"{prefix}{error}")

    def __getstate__(self) -> dict[str, Any]:
        return {name: it for name, it in super().__getstate__().items() if name not in _TRANSIENT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (own := state.pop("own_memory", None)) is not None:
            weight, clock = state["_parameters"]["weight"], state["clock"]
            weight.data, state["_index"], clock.step = pickle.loads(own)
        super().__setstate__(state)
        self._start()
        self.history.is_rewritten = True


def _reduce_for_another_process(table: KeyedWeight) -> Any:
    """PyTorch would share the memory, and each process would hand out the same new rows."""
    with table.clock:
        own = pickle.dumps((table.weight.detach(), table.index, table.clock.step))
    return object.__new__, (KeyedWeight,), table.__getstate__() | {"own_memory": own}


ForkingPickler.register(KeyedWeight, _reduce_for_another_process)
