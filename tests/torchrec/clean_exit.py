"""Runs a script, and fails if a thread of gloo outlives it.

Such a thread may ask for the GIL while Python exits, which aborts the process. That takes a busy
machine and bad luck, whereas the thread is there to be seen every time.
"""

import os
import runpy
import subprocess
import sys
import time


def assert_gloo_has_stopped():
    """A thread that has been joined stays listed for a moment, and may vanish under `cat`."""
    deadline = time.monotonic() + 10
    while "pt_gloo_runloop" in subprocess.getoutput(f"cat /proc/{os.getpid()}/task/*/comm"):
        assert time.monotonic() < deadline, "something still holds a process group"
        time.sleep(0.1)


if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    assert_gloo_has_stopped()
