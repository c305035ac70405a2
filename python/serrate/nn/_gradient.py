"""A table's `.grad`: a tensor without memory, which stands for what `backward()` has kept.

Clipping by norm, loss scaling and zeroing act on what was kept. Any other op gets a dense tensor.
An op that only reads gets a passing one. After an op that writes or views it, the gradient stays
dense until it is dropped.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from serrate._core.torch_internals import (
    UNSCALE_OP,
    allow_in_foreach_ops,
    make_wrapper_subclass,
    never_compiled,
    no_torch_function,
    refuse_data_pointer,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from serrate.nn._bank import Bank
from serrate.nn._kept import Kept, Pass, is_captured_on

aten = torch.ops.aten


@dataclass(eq=False, slots=True)
class Contents:
    """The values of a gradient and its aliases. With neither field set, they are zero."""

    kept: Kept | None = None
    #: This is the table's number in the bank of `kept`.
    table: int = 0
    dense: Tensor | None = None
    #: Whether a CUDA graph has zeroed it, and so does in each replay.
    is_captured: bool = False
    #: Whether it only passes through autograd, for a gradient that has been added already.
    is_token: bool = False


class KeptGradient(Tensor):
    contents: Contents
    __torch_function__ = no_torch_function  # type: ignore[assignment]

    @staticmethod
    def of(shape: Sequence[int], like: Any, contents: Contents) -> "KeptGradient":
        gradient: KeptGradient = make_wrapper_subclass(
            KeptGradient, shape, dtype=like.dtype, device=like.device
        )
        refuse_data_pointer(gradient)
        gradient.contents = contents
        return gradient

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = _HANDLERS[op](*args, **kwargs) if op in _HANDLERS else NotImplemented
        return _on_dense(op, args, kwargs) if result is NotImplemented else result

    def read(self) -> Tensor:
        """Returns the values, which may be a passing copy."""
        contents = self.contents
        if contents.dense is not None:
            return contents.dense
        if contents.kept is None:
            return torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        return contents.kept.bank.dense_gradient(contents.kept.total(), contents.table, self.shape)

    def make_dense(self) -> Tensor:
        contents = self.contents
        if contents.kept and contents.kept.is_captured and not is_captured_on(self.device):
            raise RuntimeError(
                "a CUDA graph makes this table's gradient, so it cannot be written or viewed "
                "outside the capture. Do that inside, or work on a clone()"
            )
        with torch.inference_mode(False):
            contents.dense, contents.kept = self.read(), None
        return contents.dense

    # These reach a tensor's memory without the dispatcher.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        Tensor.data.__set__(self, KeptGradient.of(values.shape, values, self.contents))  # type: ignore[attr-defined]
        is_ours = isinstance(values, KeptGradient)
        self.contents = values.contents if is_ours else Contents(dense=values.detach())  # type: ignore[attr-defined]

    def data_ptr(self) -> int:
        return self.make_dense().data_ptr()

    def share_memory_(self) -> "KeptGradient":
        self.make_dense().share_memory_()
        return self

    def __dlpack__(self, **options: Any) -> Any:
        return self.make_dense().__dlpack__(**options)

    def numpy(self, *, force: bool = False) -> Any:
        return self.make_dense().numpy(force=force)

    def tolist(self) -> Any:
        return self.read().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.read())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)


allow_in_foreach_ops(KeptGradient)


def contents_of(gradient: object) -> Contents | None:
    """Returns None for any gradient that is dense."""
    if type(gradient) is KeptGradient and gradient.contents.dense is None:
        return gradient.contents
    return None


def by_kept(gradients: Iterable[object]) -> dict[Kept, list[int]]:
    """Lists the tables that each sum stands for among these."""
    tables: dict[Kept, list[int]] = {}
    for contents in map(contents_of, gradients):
        if contents is not None and contents.kept is not None:
            tables.setdefault(contents.kept, []).append(contents.table)
    return tables


def accumulate(
    bank: Bank, weights: Sequence[Tensor], tables: Iterable[int], new: Pass
) -> list[int]:
    """Adds a pass to the `.grad` of these tables. Returns those that need it as a dense tensor."""
    is_captured = is_captured_on(bank.device)
    fresh, needing_dense = None, []
    takers: dict[Kept, bool] = {}
    for table in tables:
        gradient = weights[table].grad
        contents = Contents(is_captured=is_captured) if gradient is None else contents_of(gradient)
        if contents is None:
            needing_dense.append(table)
            continue
        if (contents.kept or contents).is_captured != is_captured:
            raise RuntimeError(
                "a table's gradient cannot accumulate across the edge of a CUDA graph. Call "
                "zero_grad(set_to_none=True) before a capture, and before an eager backward()"
            )
        if contents.kept is None:
            if fresh is None:
                takers[fresh := Kept(bank, weights)] = True
            contents.kept, contents.table = fresh, table
            if gradient is None:
                weights[table].grad = KeptGradient.of(bank.shapes[table], bank, contents)
            continue
        if contents.kept not in takers:
            takers[contents.kept] = contents.kept.is_of(bank, weights) and contents.kept.has_room()
        if not takers[contents.kept] or contents.table != table:
            needing_dense.append(table)
    for kept in (kept for kept, takes in takers.items() if takes):
        kept.add(Pass(new.term, new.is_own, new.is_sorted, new.is_shared, new.pins))
    return needing_dense


def _on_dense(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # Other libraries' schemas, such as the collectives', may not mark what they write.
    for position, argument in enumerate(schema_of(op).arguments):
        if argument.alias_info is not None or op.namespace != "aten":
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            tree_map_only(KeptGradient, KeptGradient.make_dense, value)
    ours = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, KeptGradient)]
    args, kwargs = tree_map_only(KeptGradient, KeptGradient.read, (args, kwargs))
    owners = {id(each.contents.dense): each for each in ours}
    return tree_map_only(Tensor, lambda result: owners.get(id(result), result), op(*args, **kwargs))


def _alias(gradient: KeptGradient) -> Tensor:
    return KeptGradient.of(gradient.shape, gradient, gradient.contents)


def _others(gradients: Sequence[Tensor]) -> list[Tensor]:
    """Returns those that are dense, as ordinary tensors."""
    dense = [each for each in gradients if contents_of(each) is None]
    return [each.read() if isinstance(each, KeptGradient) else each for each in dense]


def _zero(gradients: Sequence[Tensor]) -> None:
    for gradient in gradients:
        if (contents := contents_of(gradient)) is None:
            continue
        is_captured = is_captured_on(gradient.device)
        if contents.kept and contents.kept.is_captured and not is_captured:
            # The next replay fills it again.
            contents.kept.scale([contents.table], 0)
        else:
            contents.kept, contents.is_captured = None, is_captured
    for dense in _others(gradients):
        dense.zero_()


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, Tensor) or (value.numel() == 1 and type(value) is not KeptGradient)


def _multiply(gradients: Sequence[Tensor], factor: Any) -> Any:
    if not _is_scalar(factor):
        return NotImplemented
    factor = factor.view(()) if isinstance(factor, Tensor) else factor
    for kept, tables in by_kept(gradients).items():
        kept.scale(tables, factor)
    if others := _others(gradients):
        multiply = aten._foreach_mul_
        (multiply.Tensor if isinstance(factor, Tensor) else multiply.Scalar)(others, factor)
    return None


def _divide(gradients: Sequence[Tensor], divisor: Any) -> Any:
    if not _is_scalar(divisor):
        return NotImplemented
    if not isinstance(divisor, Tensor):
        divisor = torch.tensor(divisor, dtype=torch.float64, device="cpu")
    for kept, tables in by_kept(gradients).items():
        kept.scale(tables, divisor.view(()).float().reciprocal())
    for dense in _others(gradients):
        dense.div_(divisor.view(()))
    return None


def _norms(gradients: Sequence[Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    if ord != 2:
        return [torch.linalg.vector_norm(_read(each), ord, dtype=dtype) for each in gradients]
    others = _others(gradients)
    of_others = iter(aten._foreach_norm.Scalar(others, 2, dtype) if others else ())
    of_kept = {kept: kept.norms().to(dtype or kept.bank.dtype) for kept in by_kept(gradients)}

    def norm(gradient: Tensor) -> Tensor:
        if (contents := contents_of(gradient)) is None:
            return next(of_others)
        if contents.kept is None:
            return torch.zeros((), dtype=dtype or gradient.dtype, device=gradient.device)
        return of_kept[contents.kept][contents.table]

    return [*map(norm, gradients)]


def _read(gradient: Tensor) -> Tensor:
    return gradient.read() if isinstance(gradient, KeptGradient) else gradient


def _vector_norm(
    gradient: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    return _norms([gradient], ord, dtype)[0] if dim is None and not keepdim else NotImplemented


def _unscale(gradients: Sequence[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    for kept, tables in by_kept(gradients).items():
        found_inf.masked_fill_(~kept.is_finite(), 1)
        kept.scale(tables, inverse.view(()))
    if others := _others(gradients):
        UNSCALE_OP(others, found_inf, inverse)


def _is_token(value: object) -> bool:
    return isinstance(value, KeptGradient) and value.contents.is_token


def _add(left: Tensor, right: Any, **options: Any) -> Any:
    return left if _is_token(right) else right if _is_token(left) else NotImplemented


def _of_one(handler: Callable[..., Any], gradient: Tensor, *args: Any) -> Any:
    """Adapts the handler of a list to an op that changes one tensor and returns it."""
    return NotImplemented if handler([gradient], *args) is NotImplemented else gradient


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.zero_.default: partial(_of_one, _zero),
    aten.mul_.Tensor: partial(_of_one, _multiply),
    aten.mul_.Scalar: partial(_of_one, _multiply),
    aten.div_.Tensor: partial(_of_one, _divide),
    aten.div_.Scalar: partial(_of_one, _divide),
    aten.linalg_vector_norm.default: _vector_norm,
    aten.add.Tensor: _add,
    aten.add_.Tensor: lambda left, right, **options: left if _is_token(right) else NotImplemented,
    aten._foreach_zero_.default: _zero,
    aten._foreach_mul_.Tensor: _multiply,
    aten._foreach_mul_.Scalar: _multiply,
    aten._foreach_div_.Tensor: _divide,
    aten._foreach_div_.Scalar: _divide,
    aten._foreach_norm.Scalar: _norms,
    UNSCALE_OP: _unscale,
}
