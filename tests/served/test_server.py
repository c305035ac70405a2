"""The wheel's library serves a model in a program without Python, and beside `import serrate`."""

import subprocess
from pathlib import Path

import pytest
import torch

import serrate
from harness.support import ROOT, assert_succeeds, run_python, run_training
from tests.features.test_click_log import log_text, whole_log

pytestmark = pytest.mark.unsanitized

TORCH = Path(torch.__file__).parent


def start_building(server, device):
    # Nothing names a symbol of the CUDA library, so the linker would drop it.
    libraries = [
        "-Wl,--no-as-needed",
        "-lc10",
        "-ltorch",
        "-ltorch_cpu",
        *["-ltorch_cuda"] * (device == "cuda"),
    ]
    paths = f"-I{TORCH / 'include'}", f"-L{TORCH / 'lib'}", f"-Wl,-rpath,{TORCH / 'lib'}"
    source = ROOT / "examples" / "server.cpp"
    return subprocess.Popen(["c++", "-std=c++20", source, "-o", server, *paths, *libraries, "-ldl"])


def test_a_cpp_program_gives_the_scores_of_python(device, tmp_path):
    path, package, scores, server = (
        tmp_path / name for name in ("log.csv", "click.pt2", "scores.pt", "server")
    )
    path.write_text(log_text())
    with start_building(server, device) as build:
        options = "--device", device, "--package", package, "--scores", scores, "--bits", 4
        run_training("-m", "examples.serve_click_log", path, *options)
    assert build.returncode == 0
    linked = subprocess.check_output(["ldd", server, serrate.library_path()], text=True)
    assert "libpython" not in linked
    assert "libtorch_python" not in linked

    log = whole_log(path)
    columns = log.drop_columns(["click", "history"]).to_pydict().values()
    lines = ["\t".join(map(str, fields)) for fields in zip(*columns, strict=True)]
    expected = torch.load(scores).cpu()
    assert (expected > 0.5).tolist() == log["click"].to_pylist()
    for count in (77, 1):
        command = server, serrate.library_path(), package, device
        process = subprocess.run(
            command, input="\n".join(lines[:count]), text=True, capture_output=True
        )
        assert_succeeds(process)
        torch.testing.assert_close(
            torch.tensor([*map(float, process.stdout.split())]), expected[:count]
        )


LOAD = f"""
torch.ops.load_library({serrate.library_path()!r})
op = torch.ops.serrate.asynchronous_complete_cumsum.default
assert op(lengths).tolist() == [0, 1, 3]
"""
IMPORT = "import serrate"
USE = """
assert op(lengths).tolist() == [0, 1, 3]
assert op(lengths.to("meta")).shape == (3,)
values, offsets = torch.ones(3, requires_grad=True), op(lengths)
serrate.ops.jagged_to_padded_dense(values, [offsets], [1]).sum().backward()
assert values.grad.tolist() == [1, 1, 0]
"""


@pytest.mark.parametrize(
    "steps", [(LOAD, IMPORT), (IMPORT, LOAD)], ids=["load first", "import first"]
)
def test_loading_and_importing_in_either_order(steps):
    process = run_python(
        "-c", "\n".join(["import torch; lengths = torch.tensor([1, 2])", *steps, USE])
    )
    assert_succeeds(process)
    assert "verrid" not in process.stderr


def test_a_server_can_have_upstreams_names():
    script = f"""
import ctypes, torch
assert ctypes.CDLL({serrate.library_path()!r}).serrate_register_as(b"fbgemm") & 1
assert torch.ops.fbgemm.asynchronous_complete_cumsum(torch.tensor([1, 2])).tolist() == [0, 1, 3]
"""
    assert_succeeds(run_python("-c", script))


def test_the_command_prints_the_library():
    assert run_python("-m", "serrate", "library").stdout.strip() == serrate.library_path()
