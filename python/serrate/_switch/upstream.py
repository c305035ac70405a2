"""How a library that `install()` switches is described."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType

from serrate._core.public import REPLACED


@dataclass(frozen=True)
class Upstream:
    #: The name that users import.
    package: str
    #: The names that users pass to `pip uninstall`.
    distribution: str
    #: Its namespace under `torch.ops`.
    namespace: str
    #: Whether it is so slow to import that `install()` leaves that to the user.
    is_heavy: bool
    #: The attributes that we provide, by import path.
    modules: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    #: The attributes that stay the library's where it has them.
    keeps: tuple[str, ...] = ()
    #: The attributes that we provide only in place of the whole library, by import path.
    substitutes: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    #: The schemas of ops that raise unless the library has them, by the feature that we lack.
    unoffered_ops: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: Import paths that only its newer versions have, each with the older paths to its names.
    moved: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: The packages that import its classes by name.
    dependents: tuple[str, ...] = ()

    @property
    def ops(self) -> list[str]:
        """The ops that we replace, as each has declared."""
        return [name for name, each in REPLACED.items() if each.namespace == self.namespace]

    @property
    def gpu_build_keeps(self) -> list[str]:
        """The ops that all stay the library's if it has a CUDA kernel for one of them."""
        return [name for name in self.ops if REPLACED[name].is_kept_by_gpu_build]


def named(module: ModuleType, *names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names}
