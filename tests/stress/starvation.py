"""Fails each of every op's allocations on the host in turn. Needs `failing_malloc.c` preloaded.

Rust aborts where an unchecked allocation fails, so a process that dies gets a successor.
"""

import ctypes
import itertools
import mmap
import os
import sys
import traceback

from harness.memory import heap_bytes
from harness.stress import mutations
from harness.stress.subjects import SUBJECTS, call_of
from harness.stress.trial import Refusal, arguments_on, assert_same_outcome, attempt

# So that a list with four bytes for each bag is a block that may fail.
SIZE, SMALLEST_FAILING_BLOCK = 520, 2048

_countdown = ctypes.c_long.in_dll(ctypes.CDLL(None), "allocations_until_failure")
_smallest = ctypes.c_size_t.in_dll(ctypes.CDLL(None), "smallest_failing_block")


def starve(call):
    """Returns how many allocations it makes."""
    expected = attempt(call, arguments_on("cpu", call))
    for count in itertools.count():
        arguments = arguments_on("cpu", call)
        _countdown.value = count + 1
        outcome = attempt(call, arguments)
        has_failed, _countdown.value = _countdown.value == 0, 0
        if not (has_failed and isinstance(outcome, Refusal) and outcome.is_out_of_memory):
            assert_same_outcome(outcome, expected)
        if not has_failed:
            return count


def growth_from(work):
    before = heap_bytes()
    return work(), heap_bytes() - before


def calls_of(subject):
    """Repairs have allocations of their own."""
    yield "as it is", (call := call_of(subject, SIZE))
    yield from mutations.out_of_range(call)


def survive(subject):
    for description, call in calls_of(subject):
        print(f"trying {subject}: {description}", flush=True)
        count, growth = growth_from(lambda call=call: starve(call))
        # What is made on first use is not made again.
        for _ in range(2):
            if growth >= SMALLEST_FAILING_BLOCK:
                _, growth = growth_from(lambda call=call: starve(call))
        assert growth < SMALLEST_FAILING_BLOCK, f"leaks {growth} bytes"
        print(f"survived {count} failures", flush=True)


def main(subjects):
    _smallest.value = SMALLEST_FAILING_BLOCK
    done = memoryview(mmap.mmap(-1, 8)).cast("q")  # Shared with the children.
    while done[0] < len(subjects):
        if os.fork() == 0:
            try:
                for subject in subjects[done[0] :]:
                    survive(subject)
                    done[0] += 1
            except Exception as error:
                _countdown.value = 0
                print("FAULT", *traceback.format_exception_only(error), end="", flush=True)
                os._exit(1)
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.wait()[1]):
            if status < 0:
                print(f"FAULT killed by signal {-status}", flush=True)
            done[0] += 1


if __name__ == "__main__":
    main(sys.argv[1:] or SUBJECTS)
