"""Refuses bad arguments as FBGEMM's modules do, and by name the options that ours lack."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from serrate.embedding.enums import SparseType

FLOATS = SparseType.FP32, SparseType.FP16, SparseType.BF16


def require(condition: bool, message: str) -> None:
    """FBGEMM's callers expect an AssertionError, and `python -O` would drop an `assert`."""
    if not condition:
        raise AssertionError(message)


def refuse(**options: object) -> None:
    """Raises for the first of these that is in use."""
    for name, value in options.items():
        if value is not None and value is not False and not _is_default(value):
            raise NotImplementedError(f"serrate does not offer {name}, got {value!r}")


def refuse_unless(name: str, value: Any, offered: Sequence[Any]) -> None:
    if value not in offered:
        names = ", ".join(member.name for member in offered)
        raise NotImplementedError(f"serrate does not offer {name} {value.name}, only {names}")


def _is_default(options: Any) -> bool:
    """FBGEMM's dataclasses of options turn nothing on until a field is set."""
    kind: Any = type(options)
    with suppress(TypeError):  # One that needs arguments has no default.
        return hasattr(kind, "__dataclass_fields__") and options == kind()
    return False
