"""Where each of upstream's names leads in this process."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Literal, NamedTuple

from serrate._core.torch_internals import all_op_names
from serrate._switch import UPSTREAMS, is_installed, is_switched, ops
from serrate._switch.unoffered import Placeholder
from serrate._switch.upstream import Upstream


class Route(NamedTuple):
    """Where one of upstream's names leads, as `serrate.routes()` reports it.

    Attributes:
        to: Who answers a use of the name. With "nowhere", the name is missing or raises.
        why: The reason that serrate does not answer, or an empty string if it does.
    """

    to: Literal["serrate", "upstream", "nowhere"]
    why: str = ""


def routes() -> dict[str, Route]:
    """Tells whether each upstream name now leads to serrate, to upstream or nowhere, and why.

    The keys are spelled as in code: every op in the libraries' namespaces, such as
    `torch.ops.fbgemm.offsets_range`, and each class and function that `install()` knows of.
    """
    found: dict[str, Route] = {}
    for upstream in UPSTREAMS:
        # Modules come first, because importing one may define ops.
        found.update(_attribute_routes(upstream))
        found.update(_op_routes(upstream))
    return dict(sorted(found.items()))


def _op_routes(upstream: Upstream) -> Iterator[tuple[str, Route]]:
    prefix = f"{upstream.namespace}::"
    names = all_op_names()
    defined = {name.partition(".")[0] for name in names if name.startswith(prefix)}
    for name in defined | {prefix + name for name in upstream.ops}:
        if name in ops.served:
            route = Route("serrate")
        elif name in ops.refused:
            route = _unoffered(ops.refused[name])
        elif name in defined:
            route = Route("upstream", ops.left.get(name) or _why_not_ours(upstream))
        else:
            route = Route("nowhere", _why_not_ours(upstream))
        yield f"torch.ops.{name.replace('::', '.')}", route


def _attribute_routes(upstream: Upstream) -> Iterator[tuple[str, Route]]:
    for path, attributes in (*upstream.modules.items(), *upstream.substitutes.items()):
        if _is_active(upstream):
            with contextlib.suppress(ImportError):
                importlib.import_module(path)
        module = sys.modules.get(path)
        for name, ours in attributes.items():
            if not hasattr(module, name):
                route = Route("nowhere", _why_not_ours(upstream, "its version lacks it"))
            elif not _is_ours(getattr(module, name), ours, module):
                route = Route("upstream", _why_not_ours(upstream))
            elif isinstance(ours, type) and issubclass(ours, Placeholder):
                route = _unoffered(ours.feature)
            else:
                route = Route("serrate")
            yield f"{path}.{name}", route


def _is_ours(value: object, ours: object, module: object) -> bool:
    """Equal small integers are one object, so a constant is ours only in a module that we made."""
    return value is ours and not (isinstance(value, int) and getattr(module, "__file__", None))


def _is_active(upstream: Upstream) -> bool:
    awaits_import = is_installed(upstream.package) and upstream.package not in sys.modules
    return is_switched(upstream) and not awaits_import


def _why_not_ours(upstream: Upstream, otherwise: str = "serrate leaves it alone") -> str:
    if not is_switched(upstream):
        return "install() has not been called"
    return otherwise if _is_active(upstream) else f"{upstream.package} has not been imported yet"


def _unoffered(feature: str) -> Route:
    return Route("nowhere", f"serrate does not offer {feature}")
