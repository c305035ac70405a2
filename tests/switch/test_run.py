"""`python -m serrate run`."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from harness.support import ROOT, assert_succeeds
from serrate._switch import UPSTREAMS, launch

pytestmark = pytest.mark.unsanitized

SITE = launch._SITE
RUN = "-m", "serrate", "run"

FACTS = """
import json, sys
facts = [sys.argv, sys.path, __name__, __file__, sys.warnoptions, sys.stdout.write_through]
print(json.dumps([*facts, "torch" in sys.modules, sys.modules["sitecustomize"].__file__]))
sys.exit(7)
"""
WORKERS = """
import multiprocessing, os, sys
import torch

def cumsum(batch=None):
    routes = sys.modules["serrate"].routes()
    assert routes["torch.ops.fbgemm.asynchronous_complete_cumsum"].to == "serrate"
    return torch.ops.fbgemm.asynchronous_complete_cumsum(torch.tensor([2, 3])).tolist()

if __name__ == "__main__":
    assert cumsum() == [0, 2, 5]
    if sys.argv[1:] == ["--workers"]:
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            assert pool.apply(cumsum) == [0, 2, 5]
        options = {"num_workers": 1, "collate_fn": cumsum, "multiprocessing_context": "spawn"}
        assert list(torch.utils.data.DataLoader([0], **options)) == [[0, 2, 5]]
    print("switched rank", os.environ["RANK"])
"""
FBGEMM_FIRST = """
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
assert tbe.SplitTableBatchedEmbeddingBagsCodegen.__module__.startswith("serrate.")
"""
TORCHRUN = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=1"


def python(*arguments, cwd=ROOT, path=()):
    """With `path` ahead of PYTHONPATH."""
    path = os.pathsep.join(map(str, filter(None, [*path, os.environ.get("PYTHONPATH")])))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": ""}
    command = [sys.executable, *map(str, arguments)]
    options = {"cwd": cwd, "env": environment, "timeout": 600}
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("options", "target"),
    [(["-u", "-Werror::BytesWarning", "-m"], ["tools/facts.py"]), (["-um"], ["-m", "tools.facts"])],
    ids=["script", "module"],
)
def test_a_program_starts_as_under_python_alone(options, target, tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "facts.py").write_text(FACTS)
    (tmp_path / "sitecustomize.py").touch()
    program = *target, "--help", "--device", "--", "a b"
    ours = python(*options, "serrate", "run", *program, cwd=tmp_path, path=[tmp_path])
    plain = python(*options[:-1], "-u", *program, cwd=tmp_path, path=[tmp_path])
    assert (ours.returncode, ours.stderr) == (7, "")
    assert ours.stdout == plain.stdout
    assert json.loads(ours.stdout)[-2:] == [False, str(tmp_path / "sitecustomize.py")]


def test_round_torchrun_it_reaches_every_kind_of_worker(tmp_path):
    (tmp_path / "train.py").write_text(WORKERS)
    process = python(*RUN, "torchrun", *TORCHRUN, tmp_path / "train.py", "--workers")
    assert_succeeds(process)
    assert "switched rank 0" in process.stdout


def test_under_torchrun_with_fbgemm_imported_ahead_of_torch(tmp_path):
    (tmp_path / "train.py").write_text(FBGEMM_FIRST + WORKERS)
    process = python("-m", "torch.distributed.run", *TORCHRUN, *RUN, tmp_path / "train.py")
    assert_succeeds(process)
    assert "switched rank 0" in process.stdout


@pytest.mark.parametrize("first", ["torch.nn", "serrate", *(each.package for each in UPSTREAMS)])
def test_the_switch_comes_before_any_library_is_half_loaded(first, tmp_path):
    """With stand-ins for all, which tell the order. A library's C++ loads after its torch."""
    for package in ("fbgemm_gpu", "recis", "tensorrt_llm"):
        (tmp_path / f"{package}.py").write_text("import torch; print('library')")
    (tmp_path / "serrate.py").write_text("import torch\ndef install(): print('install')")
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("print('torch')")
    (tmp_path / "torch" / "nn.py").touch()
    script = f"""if True:
        import importlib.util, sys
        spec = importlib.util.find_spec("torch")
        assert spec.loader.get_source("torch") == "print('torch')" and "torch" not in sys.modules
        import {first} as module, torch, serrate
        assert module is sys.modules[{first!r}] and module.__file__
    """
    process = python("-c", script, path=[SITE, tmp_path])
    assert_succeeds(process)
    is_library = first not in ("torch.nn", "serrate")
    assert process.stdout.split() == ["torch", "install", *["library"] * is_library]


def test_an_absent_library_is_found_only_if_we_provide_its_modules(tmp_path):
    (tmp_path / "serrate.py").touch()
    (tmp_path / "sitecustomize.py").touch()
    script = "import importlib.util, sitecustomize, sys\n"
    script += "print(*filter(importlib.util.find_spec, sys.argv[1:]))"
    packages = [each.package for each in UPSTREAMS]
    # With -S, nothing that is installed can be found.
    process = python("-S", "-c", script, *packages, path=[SITE, tmp_path])
    assert_succeeds(process)
    assert process.stdout.split() == [each.package for each in UPSTREAMS if each.modules]
    assert "tensorrt_llm" not in process.stdout


def test_an_interpreter_without_serrate_says_so_and_carries_on(tmp_path):
    (tmp_path / "torch.py").write_text("name = 'its own torch'")
    assert_succeeds(python("-m", "venv", "--without-pip", tmp_path / "other"))
    command = [tmp_path / "other" / "bin" / "python", "-c", "import torch; print(torch.name)"]
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": SITE}}
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.stdout == "its own torch\n"
    assert "has no serrate, so it runs unswitched" in process.stderr


def test_options_that_would_lose_the_switch_are_refused(monkeypatch):
    monkeypatch.setattr(sys, "flags", SimpleNamespace(ignore_environment=True, no_site=False))
    monkeypatch.delattr(os, "execve")
    with pytest.raises(SystemExit, match="-E, -I and -S"):
        launch.launch(["train.py"])
