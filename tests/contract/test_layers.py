"""Reads src/ and csrc/, and checks which module may use which."""

import graphlib
import re
from collections import defaultdict

import pytest

from harness.support import ROOT

# The modules in a folder, lowest layer first. Each may use only those on earlier layers.
LAYERS = {
    (): "error < list driver < torch < cuda < common < embedding features fp8 jagged sparse "
    "< server < python",
    ("embedding",): "tables < batch < index keyed quantize < cache < lookup backward < api",
}


def read(folder, *patterns):
    """Maps each module, such as ("jagged", "gather"), to its code without comments and tests."""
    modules = defaultdict(str)
    for path in sorted(path for it in patterns for path in (ROOT / folder).rglob(it)):
        parts = path.relative_to(ROOT / folder).with_suffix("").parts
        code = path.read_text().partition("#[cfg(test)]\nmod tests")[0]
        modules[parts[:-1] if parts[-1] in ("mod", "lib") else parts] += re.sub(r"//.*", "", code)
    return dict(modules)


def paths_in(code):
    """Finds the paths in Rust code, and expands `a::{b, c}` to `a::b` and `a::c`."""

    def expand(group):
        return ",".join(group[1] + it.strip() for it in group[2].split(",") if it.strip())

    count = 1
    while count:
        code, count = re.subn(r"\b((?:\w+::)+)\{([^{}]*)\}", expand, code)
    return [tuple(path.split("::")) for path in re.findall(r"\w+(?:::\w+)+", code)]


def rust_uses(modules):
    """Returns each pair of a module and a module that it uses."""
    imports = {
        module: paths_in(" ".join(re.findall(r"\buse [^;]*;", code)))
        for module, code in modules.items()
    }

    def resolve(module, path, seen=()):
        """Yields the module that a path names, and those from which it re-exports the item."""
        for name in path:
            if name in ("crate", "super", "self"):
                module = {"crate": (), "super": module[:-1], "self": module}[name]
            elif (*module, name) in modules:
                module = (*module, name)
            else:
                for source in imports[module]:
                    if source[-1] == name != path[0] and module not in seen:
                        yield from resolve(module, source, (*seen, module))
                break
        yield module

    paths = {(user, path) for user, code in modules.items() for path in paths_in(code)}
    return {(user, used) for user, path in paths for used in resolve(user, path)}


def cuda_uses(modules):
    return {
        (user, tuple(header.split("/")))
        for user, code in modules.items()
        for header in re.findall(r'#include "(.*)\.cuh"', code)
    }


def faults(uses):
    """Describes each use that breaks the order of the layers, and each cycle among siblings."""
    siblings = defaultdict(set)
    for user, used in sorted(uses):
        depth = next((i for i, (a, b) in enumerate(zip(user, used, strict=False)) if a != b), None)
        if depth is None:
            continue
        folder = user[:depth]
        siblings[user[: depth + 1]].add(used[: depth + 1])
        if folder in LAYERS:
            layers = enumerate(LAYERS[folder].split("<"))
            layer_of = {name: index for index, names in layers for name in names.split()}
            if unknown := {user[depth], used[depth]} - layer_of.keys():
                yield f"{min(unknown)} is on no layer"
            elif layer_of[user[depth]] <= layer_of[used[depth]]:
                yield f"{'/'.join(user)} must not use {'/'.join(used)}"
    try:
        graphlib.TopologicalSorter(siblings).prepare()
    except graphlib.CycleError as error:
        yield "a cycle: " + " <- ".join(map("/".join, error.args[1]))


RUST = read("src", "*.rs")
CUDA = read("csrc", "*.cu", "*.cuh")


def test_rust_modules_use_only_lower_layers_and_form_no_cycle():
    uses = rust_uses(RUST)
    assert (("jagged", "select"), ("jagged", "gather")) in uses
    assert list(faults(uses)) == []


def test_cuda_files_include_only_lower_layers_and_form_no_cycle():
    uses = cuda_uses(CUDA)
    assert (("jagged", "copy"), ("jagged", "gather")) in uses
    assert list(faults(uses)) == []


@pytest.mark.parametrize(
    ("module", "code", "fault"),
    [
        (("error",), "use crate::{torch::{Device}};", "error must not use torch/device"),
        (("fp8", "cpu"), "crate::jagged::OPS", "fp8/cpu must not use jagged"),
        (("jagged", "gather"), "use super::select::select;", "a cycle: jagged/"),
        (("new",), "use crate::error::Result;", "new is on no layer"),
    ],
)
def test_a_bad_use_is_found(module, code, fault):
    modules = RUST | {module: RUST.get(module, "") + code}
    assert any(found.startswith(fault) for found in faults(rust_uses(modules)))


def test_launchers_are_generated_and_appear_only_in_cuda_modules():
    launchers = re.findall(r'extern "C" cudaError_t (\w+)', "".join(CUDA.values()))
    launcher = rf"\b(?:{'|'.join(launchers)})\b"
    users = {module for module, code in RUST.items() if re.search(launcher, code)}
    assert ("fp8", "cuda") in users
    for module in sorted(users):
        assert "cuda" in (module[0], module[-1]), f"{'/'.join(module)} names a launcher"
        assert not re.search(f"fn {launcher}", RUST[module]), "use cuda::declarations!"
