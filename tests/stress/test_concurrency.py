"""Threads, each on a stream of its own, call all ops at once and on the same inputs."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import chain

import pytest
import torch

from harness.stress.subjects import SUBJECTS, call_of
from harness.stress.trial import (
    Faults,
    Refusal,
    arguments_on,
    assert_same_outcome,
    on_host,
    perform,
    with_own_writes,
)

NUM_THREADS, NUM_GROUPS, SIZE = 4, 4, 150


@pytest.mark.parametrize("group", range(NUM_GROUPS))
def test_threads_and_streams_get_the_results_of_one(group, device):
    calls = {subject: call_of(subject, SIZE) for subject in SUBJECTS[group::NUM_GROUPS]}
    shared = {subject: arguments_on(device, call) for subject, call in calls.items()}

    def outcome_of(subject):
        try:
            return perform(calls[subject], with_own_writes(calls[subject], shared[subject]))
        except RuntimeError as error:
            return Refusal(str(error))

    expected = {subject: on_host(outcome_of(subject)) for subject in calls}
    barrier = threading.Barrier(NUM_THREADS)

    def work(seed):
        """First all threads are in the same op, and then each in another."""
        order = [*calls, *random.Random(seed).sample(list(calls), len(calls))]
        barrier.wait()
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            return on_host([(subject, outcome_of(subject)) for subject in order])

    if device == "cuda":
        torch.cuda.synchronize()
    faults = Faults()
    with ThreadPoolExecutor(NUM_THREADS) as threads:
        for subject, outcome in chain.from_iterable(threads.map(work, range(NUM_THREADS))):
            with faults.trying(subject):
                assert not isinstance(outcome, Refusal), outcome
                assert_same_outcome(outcome, expected[subject])
    faults.report()
