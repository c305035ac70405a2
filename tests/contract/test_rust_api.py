"""That the Rust API keeps up with the ops. `tests/tch/` tests what its functions compute."""

import re

from harness.support import ROOT
from serrate._core.registry import OPS


def found(pattern, *files):
    paths = [path for each in files for path in ROOT.glob(each)]
    return {name for path in paths for name in re.findall(pattern, path.read_text(), re.MULTILINE)}


API = "src/*/api.rs", *(f"src/*/api/tch/{name}.rs" for name in ("functions", "cache", "codecs"))
# Those inside `expose!` are indented.
FUNCTIONS = found(r"^ +fn (\w+)\(", *API)
ALIASES = found(r'#\[doc\(alias = "(\w+)"\)\]', *API, "src/*/api/tch/served.rs")


def test_every_public_op_has_a_function_or_a_reason_for_none():
    section = (
        (ROOT / "docs/reference/rust.md").read_text().partition("## Ops without a function")[2]
    )
    first_cells = "".join(re.findall(r"^\|[^|]*", section, re.MULTILINE))
    exempt = set(re.findall(r"`(\w+)`", first_cells))
    public = {name for name in OPS if not name.startswith("_")}
    assert public - FUNCTIONS - ALIASES == exempt
    assert ALIASES - public == set()


def test_every_function_is_tested():
    assert FUNCTIONS - found(r"::(\w+)\(", "tests/tch/*.rs") == set()
