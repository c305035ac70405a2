"""`build/sanitize.sh`, on a small suite and with a mock compute-sanitizer."""

import os
import subprocess
import sys

import pytest

from harness.support import ROOT, assert_succeeds

SUITE = """
import os, warnings, pytest

warnings.warn("pytest lists this after the tests")

@pytest.mark.cuda
@pytest.mark.parametrize("case", ["a b", "it's", "[x]::y", "-z", "*"])
def test_on_the_gpu(case):
    with open("ran", "a") as ran:
        print(os.environ["TOOL"], case, file=ran)
    assert case != os.environ.get("FAILING")

@pytest.mark.cuda
@pytest.mark.unsanitized
def test_too_slow():
    assert False

def test_on_the_cpu():
    assert False
"""

SANITIZER = f"""#!/bin/sh
export TOOL=$2
while [ "$1" != "{sys.executable}" ]; do shift; done
"$@" || exit
[ "$TOOL" != "$REPORTING" ] || {{ echo "========= ERROR SUMMARY: 1 error"; exit 1; }}
"""


@pytest.fixture
def sanitize(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TOOLS": "memcheck racecheck",
    }
    return lambda **settings: subprocess.run(
        [ROOT / "build/sanitize.sh", sys.executable],
        cwd=tmp_path,
        env={**environment, **settings},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(("jobs", "counts"), [("2", "3232"), ("7", "1" * 10)])
def test_each_tool_runs_each_gpu_test_once_in_even_shares(jobs, counts, sanitize, tmp_path):
    process = sanitize(JOBS=jobs)
    assert_succeeds(process)
    cases = ["*", "-z", "[x]::y", "a b", "it's"]
    expected = [f"{tool} {case}" for tool in ("memcheck", "racecheck") for case in cases]
    assert sorted((tmp_path / "ran").read_text().splitlines()) == expected
    assert [line.split()[1] for line in sorted(process.stdout.splitlines())] == list(counts)


@pytest.mark.parametrize(
    ("fault", "shown"),
    [
        ({"REPORTING": "racecheck"}, "ERROR SUMMARY"),
        ({"FAILING": "-z"}, "test_on_the_gpu[-z] FAILED"),
        ({"PYTEST_ADDOPTS": "-k no_such_test"}, "no tests collected"),
    ],
    ids=["a report", "a failed test", "nothing to run"],
)
def test_a_fault_fails_the_run(fault, shown, sanitize):
    process = sanitize(JOBS="2", **fault)
    assert process.returncode != 0
    assert shown in process.stdout + process.stderr
