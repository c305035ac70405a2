"""Unmodified TorchRec imports on serrate, and what serrate lacks goes to FBGEMM or raises."""

import os
import sys
from types import SimpleNamespace

import pytest

from harness.support import ON_LOOPBACK, assert_succeeds, run_python
from serrate._switch import dependents, torchrec

pytestmark = [pytest.mark.unsanitized, pytest.mark.peer("torchrec")]


def probe(name):
    assert_succeeds(run_python("-m", "tests.switch.torchrec_probe", name))


def test_without_fbgemm():
    probe("without_fbgemm")


@pytest.mark.peer("fbgemm")
def test_with_fbgemm():
    probe("with_fbgemm")


@pytest.mark.peer("fbgemm")
def test_a_late_switch_reaches_torchrec_and_changes_no_quantised_answer():
    probe("after_torchrec")


@pytest.mark.parametrize(
    "fbgemm", [pytest.param("installed", marks=pytest.mark.peer("fbgemm")), "absent"]
)
def test_torchrec_loses_no_state_and_trains_what_it_should(device, fbgemm, tmp_path):
    arguments = "-m", "tests.switch.torchrec_patches_probe", device, fbgemm, tmp_path
    assert_succeeds(run_python(*arguments, env=os.environ | ON_LOOPBACK))


def test_a_method_that_torchrec_lacks_is_not_skipped_in_silence():
    with pytest.warns(UserWarning, match="has no KeyedOptimizer.state_dict, through which serrate"):
        torchrec._apply(next(each for each in torchrec._PATCHES if "keyed" in each.module), sys)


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
