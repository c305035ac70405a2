"""Unmodified TorchRec imports on serrate, and what serrate lacks goes to FBGEMM or raises."""

import sys
from types import SimpleNamespace

import pytest

from serrate._switch import dependents
from tests.support import assert_succeeds, run_python

pytestmark = [pytest.mark.unsanitized, pytest.mark.peer("torchrec")]


def probe(name):
    assert_succeeds(run_python("-m", "tests.switch_torchrec_probe", name))


def test_without_fbgemm():
    probe("without_fbgemm")


@pytest.mark.peer("fbgemm")
def test_with_fbgemm():
    probe("with_fbgemm")


@pytest.mark.peer("fbgemm")
def test_a_late_switch_reaches_torchrec_and_leaves_quantised_inference_as_it_was():
    probe("after_torchrec")


def test_the_views_that_torchrec_keeps_are_never_behind_a_row_cache():
    assert_succeeds(run_python("-m", "tests.torchrec_views_probe"))


@pytest.mark.filterwarnings("error")
def test_a_model_that_was_dropped_does_not_make_the_switch_late(monkeypatch):
    theirs, ours = type("Theirs", (), {}), type("Ours", (), {})
    for name in ("dependent.tables", "bystander"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(Renamed=theirs))
    model = theirs()
    model.cycle = model
    del model
    dependents.rebind(["dependent"], theirs, ours)
    assert sys.modules["dependent.tables"].Renamed is ours
    assert sys.modules["bystander"].Renamed is theirs
