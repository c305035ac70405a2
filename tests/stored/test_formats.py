"""What released versions have stored still opens, and gives the answers that it gave then."""

import io
import tarfile
from functools import cache
from pathlib import Path

import pytest
import torch

from harness.support import assert_succeeds, run_python
from tests.stored import cases

ARCHIVES = sorted(path.name for path in Path(__file__).parent.glob("*.tar.xz"))
STEPS = {"FP16": 2**-9, "BF16": 2**-6, "INT8": 2**-5}


@cache
def files_of(archive):
    with tarfile.open(Path(__file__).parent / archive) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def opened(archive, kind, name, load=torch.load, **options):
    return load(io.BytesIO(files_of(archive)[f"{kind}/{name}"]), **options)


def every(kind, is_portable=True):
    """What cannot be mapped to another device needs the one that wrote it."""
    return pytest.mark.parametrize(
        ("archive", "name"),
        [
            pytest.param(archive, path.partition("/")[2], marks=[pytest.mark.cuda] * needs_gpu)
            for archive in ARCHIVES
            for needs_gpu in ["cuda" in archive and not is_portable]
            for path in files_of(archive)
            if path.startswith(f"{kind}/")
        ],
    )


def assert_answers_as_stored(module, archive, name, device):
    """Devices add in different orders, which can move a narrow row by one step of its format."""
    is_same_device = device in archive or "HOST" in name
    step = next((each for key, each in STEPS.items() if key in name and not is_same_device), 1e-5)
    expected = opened(archive, "answers", name)
    torch.testing.assert_close(cases.answers(module, name, device), expected, rtol=0, atol=step)


def test_every_case_is_stored():
    for archive in ARCHIVES:
        names = {path.partition("/")[2] for path in files_of(archive) if path.startswith("pickle/")}
        assert names == {*cases.TABLES, *cases.OTHERS}
    assert ARCHIVES


@every("state_dict")
def test_a_state_dict(archive, name, device):
    module = cases.build(name, device)
    module.load_state_dict(opened(archive, "state_dict", name, map_location="cpu"))
    assert_answers_as_stored(module, archive, name, device)


@every("pickle")
def test_a_pickled_module(archive, name, device):
    module = opened(archive, "pickle", name, weights_only=False, map_location="cpu")
    if isinstance(module, torch.nn.Module) and "HOST" not in name:
        module.to(device)
    assert_answers_as_stored(module, archive, name, device)


@every("pickle", is_portable=False)
def test_a_pickled_module_on_the_device_that_it_was_saved_from(archive, name):
    module = opened(archive, "pickle", name, weights_only=False)
    assert_answers_as_stored(module, archive, name, "cuda" if "cuda" in archive else "cpu")


@pytest.mark.parametrize("name", ["split HOST FP32", "bucketize"])
def test_a_pickle_is_what_first_imports_serrate(name, tmp_path):
    (tmp_path / "module").write_bytes(files_of("format1-cpu.tar.xz")[f"pickle/{name}"])
    script = "import sys, torch; torch.load(sys.argv[1], weights_only=False)"
    assert_succeeds(run_python("-c", script, tmp_path / "module"))


@pytest.mark.unsanitized
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["program", "decomposed"])
@every("program", is_portable=False)
def test_an_exported_program(archive, name, form):
    program = opened(archive, form, name, torch.export.load)
    args, expected = opened(archive, f"{form} answers", name)
    torch.testing.assert_close(program.module()(*args), expected)
