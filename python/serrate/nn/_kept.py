"""What `backward()` keeps for the tables of a bank, until `zero_grad()` drops it."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from serrate._core.torch_internals import current_stream, is_capturing
from serrate.embedding._modules.cache import Pin
from serrate.embedding._modules.storage import version_of
from serrate.nn import _ops
from serrate.nn._bank import Bank
from serrate.nn._term import Term

#: So many terms are kept whatever their size. More must be smaller than a dense gradient.
_FEW_TERMS = 64


def is_captured_on(device: torch.device) -> bool:
    return device.type == "cuda" and is_capturing()


@dataclass
class Pass:
    """A term, with what is known of it."""

    term: Term
    #: Whether nobody else can write its gradient.
    is_own: bool = False
    #: Whether its keys rise. Otherwise they are only in runs.
    is_sorted: bool = False
    #: Whether every rank has the same.
    is_shared: bool = False
    pins: Sequence[Pin | None] = ()
    version: int = field(init=False)
    stream: tuple[int, int, int] | None = field(init=False)

    def __post_init__(self) -> None:
        gradient = self.term.gradient
        self.version = version_of(gradient)
        self.stream = current_stream(gradient.get_device()) if gradient.is_cuda else None


class Kept:
    """A sum of terms. It is the gradient of those tables of its bank whose `.grad` points to it."""

    def __init__(self, bank: Bank, weights: Sequence[Tensor]) -> None:
        self.bank, self._identities = bank, [*map(id, weights)]
        self.passes: list[Pass] = []
        self._key_bounds = bank.key_bounds
        #: A CUDA graph has made it. Each replay writes the terms anew, and tells the host nothing.
        self.is_captured = is_captured_on(bank.device)
        #: Each table's gradient is the sum times its scale. A replay sets the scales back to 1.
        self._scales = self._ones() if self.is_captured else None
        self._is_scaled = False

    def is_of(self, bank: Bank, weights: Sequence[Tensor]) -> bool:
        """Whether its keys number the rows of these tables, which another module may share."""
        return self._identities == [*map(id, weights)] and self.bank.shapes == bank.shapes

    def has_room(self) -> bool:
        """Without a limit, a table whose gradient nobody zeroes would take ever more memory."""
        if len(self.passes) < _FEW_TERMS:
            return True
        size = sum(tensor.nbytes for each in self.passes for tensor in each.term)
        return size < sum(map(math.prod, self.bank.shapes)) * self.bank.dtype.itemsize

    def forget_unshared(self, tables: Collection[int]) -> None:
        """Drops what only this rank has of these tables. The scales must have been folded."""
        others = {*range(self.bank.size)} - {*tables}
        for each in self.passes:
            if others and not each.is_shared:
                each.term, each.is_sorted = self.bank.restricted(each.term, others), False
        self.passes = [each for each in self.passes if others or each.is_shared]

    def add(self, new: Pass) -> None:
        self._follow_growth()
        self.fold_scales()
        if new.term.keys.numel() > 0:
            self.passes.append(new)
            self.bank.waiting.add(self)

    def scale(self, tables: Iterable[int], factor: Tensor | float) -> None:
        self._check_capture()
        self._scales = self._ones() if self._scales is None else self._scales
        self._is_scaled = True
        # Neighbours take one launch.
        for _, run in groupby(enumerate(sorted(tables)), lambda pair: pair[1] - pair[0]):
            numbers = [number for _, number in run]
            self._scales[numbers[0] : numbers[-1] + 1].mul_(factor)

    def fold_scales(self) -> None:
        """Moves the scales into the terms."""
        if self._is_scaled and self._scales is not None:
            for each, term in zip(self.passes, self.terms(), strict=True):
                each.term = self._scaled(term)
            self._scales.fill_(1)
            self._is_scaled = False

    def terms(self) -> list[Term]:
        """Returns them without their scales, ready for the current stream."""
        self._check_capture()
        for each in self.passes:
            if version_of(each.term.gradient) != each.version:
                raise RuntimeError(
                    "the gradient of a lookup's output has been modified by an inplace operation "
                    "since backward(), but the tables keep it until step(). Pass backward() a "
                    "copy, or make one with output.register_hook(torch.clone)"
                )
            if each.stream is not None and self.is_captured == is_capturing():
                _wait_for(each.stream, each.term)
        self._follow_growth()
        return [each.term for each in self.passes]

    def total(self) -> Term | None:
        """Returns the sum as one term in runs, unless it is empty."""
        return self._scaled(self._merged(must_rise=False)) if self.passes else None

    def norms(self) -> Tensor:
        """Returns the Euclidean norm of each table's gradient."""
        squares = self._squared_norms()
        if self.bank.sharded:
            group, are_sharded = self.bank.sharded
            torch.distributed.all_reduce(sums := squares.clone(), group=group)
            squares = sums.where(self.bank.mask(are_sharded).bool(), squares)
        return squares.sqrt_()

    def _squared_norms(self) -> Tensor:
        bank = self.bank
        if not self.passes:
            return torch.zeros(bank.size, dtype=torch.float32, device=bank.device)
        term = self._merged(must_rise=True)
        # Scaling comes first, or the squares of a scaled loss's gradient might overflow.
        squares = _ops.squares(bank.layout, self._scaled(term).entries, term.gradient)
        ends = torch.searchsorted(term.keys, bank.key_bounds, out_int32=True)
        return torch.ops.serrate.segment_sum_csr(1, ends, squares)

    def is_finite(self) -> Tensor:
        """It looks at what the sums would be made of, and so takes no sort."""
        terms = self.terms()
        parts = [term.gradient for term in terms]
        parts += [term.factors() for term in terms if term.has_factors]
        if self._scales is not None:
            parts.append(self._scales)
        extremes = [torch.linalg.vector_norm(part, math.inf).float() for part in parts]
        num_bad = torch.stack(extremes or [self._ones()]).isfinite().logical_not().sum()
        if self.bank.sharded:
            torch.distributed.all_reduce(num_bad, group=self.bank.sharded[0])
        return num_bad == 0

    def own_gradients(self) -> None:
        """Copies what another pass may overwrite: a recorded graph reuses its outputs' memory."""
        if self.is_captured != is_captured_on(self.bank.device):
            return
        for number, (each, term) in enumerate(zip(self.passes, self.terms(), strict=True)):
            if not each.is_own:
                own = term.compact(self.bank.vector_width)
                own = term._replace(gradient=term.gradient.clone()) if own is term else own
                self.passes[number] = Pass(own, True, each.is_sorted, each.is_shared, each.pins)

    def _follow_growth(self) -> None:
        old, new = self._key_bounds, self.bank.key_bounds
        if old is not new:
            renumbered = [each.term.renumbered(old, new) for each in self.passes]
            for each, term in zip(self.passes, renumbered, strict=True):
                each.term = term
            self._key_bounds = new

    def _merged(self, must_rise: bool) -> Term:
        terms, first = self.terms(), self.passes[0]
        if len(terms) == 1 and (first.is_sorted or not must_rise):
            return terms[0]
        term = terms[0] if len(terms) == 1 else Term.joined(terms, self.bank.vector_width)
        term = Term(*_ops.sort(self.bank.layout, term.entries), term.gradient)
        if not self.is_captured:
            is_own = len(terms) > 1 or first.is_own
            is_shared = all(each.is_shared for each in self.passes)
            pins = [pin for each in self.passes for pin in each.pins]
            self.passes = [Pass(term, is_own, True, is_shared, pins)]
        return term

    def _scaled(self, term: Term) -> Term:
        if not self._is_scaled or self._scales is None:
            return term
        return term.scaled(self.bank.per_entry(self._scales, term.keys))

    def _ones(self) -> Tensor:
        with torch.inference_mode(False):
            return torch.ones(self.bank.size, dtype=torch.float32, device=self.bank.device)

    def _check_capture(self) -> None:
        if not self.is_captured and is_captured_on(self.bank.device):
            raise RuntimeError(
                "a CUDA graph cannot use a table's gradient from before the capture, since every "
                "backward pass makes a new one. Call zero_grad(), and capture backward() too"
            )


def _wait_for(source: tuple[int, int, int], term: Term) -> None:
    number, device, kind = source
    if current_stream(device)[0] != number:
        stream = torch.cuda.current_stream(device)
        stream.wait_stream(
            torch.cuda.Stream(stream_id=number, device_index=device, device_type=kind)
        )
        for tensor in term:
            tensor.record_stream(stream)
