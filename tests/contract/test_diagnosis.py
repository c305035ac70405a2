"""What `python -m serrate` says is wrong with an install."""

import sys

import pytest
import torch

from serrate import _diagnosis


@pytest.mark.parametrize(
    ("of_driver", "of_torch", "visible", "cause"),
    [
        (None, "13.0", None, "no NVIDIA driver"),
        ((13, 0), None, None, "built without CUDA"),
        ((12, 4), "13.0", None, "up to 12.4, but torch needs 13.0"),
        ((12, 4), "12.8", "", "CUDA_VISIBLE_DEVICES=''"),
        ((13, 0), "13.0", None, "nvidia-smi"),
    ],
)
def test_the_cause_of_a_missing_gpu_is_named(of_driver, of_torch, visible, cause, monkeypatch):
    monkeypatch.setattr(_diagnosis, "_cuda_of_driver", lambda: of_driver)
    monkeypatch.setattr(torch.version, "cuda", of_torch)
    monkeypatch.setattr("os.environ", {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    assert cause in _diagnosis.why_there_is_no_gpu()


def test_a_gpu_that_fails_is_named(monkeypatch):
    absent = 100
    monkeypatch.setattr(torch.cuda, "device_count", lambda: absent + 1)
    *_, last = _diagnosis.gpu_failures()
    assert last.startswith(f"GPU {absent} cannot run")


@pytest.mark.cuda
def test_a_working_gpu_has_a_driver_and_no_failure():
    assert _diagnosis._cuda_of_driver() >= (12, 4)
    assert not list(_diagnosis.gpu_failures())


@pytest.mark.parametrize(
    ("source", "report"),
    [
        ("", None),
        ("raise OSError('undefined symbol: _ZN3c10')", "OSError: undefined symbol: _ZN3c10"),
        ("import os; os.kill(os.getpid(), 9)", "kills Python with signal 9"),
    ],
)
def test_an_fbgemm_that_cannot_load_is_reported(source, report, tmp_path, monkeypatch):
    (tmp_path / "fbgemm_gpu.py").write_text(source)
    monkeypatch.delitem(sys.modules, "fbgemm_gpu", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    failure = _diagnosis.fbgemm_failure()
    assert report in failure if report else failure is None
