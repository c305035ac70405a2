"""Which parts of the Python source may name what."""

import ast
import re

import pytest

from harness.support import ROOT

PACKAGE = ROOT / "python" / "serrate"
TORCH_INTERNALS = PACKAGE / "_core" / "torch_internals.py"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def imports_of(tree):
    """Each imported name, with its whole dotted path."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                yield alias.asname or alias.name.partition(".")[0], prefix + alias.name


def private_attributes_in(tree):
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return [node for node in attributes if is_private(node.attr)]


def private_torch_names_in(source):
    tree = ast.parse(source)
    from_torch = [(name, path) for name, path in imports_of(tree) if path.split(".")[0] == "torch"]
    found = {path for _, path in from_torch if any(map(is_private, path.split(".")))}
    # The type of an object is unknown, so its attributes are recognised by their names alone.
    known = set(re.findall(r'[."](_[a-z]\w*)', TORCH_INTERNALS.read_text()))
    for node in private_attributes_in(tree):
        path = ast.unparse(node)
        is_torchs = path.split(".")[0] in dict(from_torch) and not path.startswith("torch.ops.")
        if is_torchs or (node.attr in known and path != f"self.{node.attr}"):
            found.add(path)
    strings = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return found | {each for each in strings if str(each).startswith("torch._")}


def test_one_file_has_the_private_names_of_torch():
    found = {
        str(path.relative_to(PACKAGE)): names
        for path in PACKAGE.rglob("*.py")
        if (names := private_torch_names_in(path.read_text()))
    }
    assert found.keys() == {"_core/torch_internals.py"}, found


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch._new()",
        "from torch.utils._new import name",
        "from torch.autograd import forward_ad; forward_ad._new",
        "op._schema",
        "sys.modules['torch._dynamo']",
    ],
)
def test_a_private_name_is_found(source):
    assert private_torch_names_in(source)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("tests", {"benches"}),
        ("benches", {"tests"}),
        ("harness", {"tests", "benches"}),
        ("python", {"tests", "benches", "harness"}),
    ],
)
def test_tests_and_benchmarks_share_only_the_harness(folder, forbidden):
    for path in (ROOT / folder).rglob("*.py"):
        packages = {name.split(".")[0] for _, name in imports_of(ast.parse(path.read_text()))}
        assert not packages & forbidden, path
