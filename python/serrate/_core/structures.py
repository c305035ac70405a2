"""Passes named tuples to an op, whose schema can only list their fields one by one."""

from collections.abc import Callable, Sequence
from itertools import islice, takewhile
from typing import Any, cast, get_type_hints

import torch

from serrate._core.registry import KernelT, native_op
from serrate._core.torch_internals import schema_of


def regroup(structures: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """Gathers the leading arguments into these named tuples, and leaves the others as they are."""
    remaining = iter(args)
    return [*(each._make(islice(remaining, len(each._fields))) for each in structures), *remaining]


def check_fields(name: str, structures: Sequence[Any]) -> None:
    """Fails unless the op's arguments begin with the fields of these named tuples."""
    fields = [field for structure in structures for field in structure._fields]
    arguments = schema_of(getattr(torch.ops.serrate, name).default).arguments
    assert [argument.name for argument in arguments[: len(fields)]] == fields, name


def structured_op(name: str, *, is_ordered: bool = False) -> Callable[[KernelT], KernelT]:
    """Registers a private Rust op whose first parameters are `structure!`s.

    The decorated function is the fake kernel, and annotates those parameters with named tuples of
    the same fields. It is replaced by the op, which takes the same arguments.
    """

    def register(fake: KernelT) -> KernelT:
        hints = get_type_hints(fake).values()
        structures = list(takewhile(lambda hint: hasattr(hint, "_fields"), hints))
        kernel = native_op(
            name, lambda *args: fake(*regroup(structures, args)), is_ordered=is_ordered
        )
        check_fields(name, structures)
        count = len(structures)
        return cast(KernelT, lambda *args: kernel(*sum(args[:count], ()), *args[count:]))

    return register
