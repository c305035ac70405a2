"""Keyed tables and zero-collision hashing on several ranks."""

import pytest

from harness.support import assert_ranks_succeed

pytestmark = [pytest.mark.unsanitized, pytest.mark.peer("torchrec")]


def run(size, device, folder, *probes):
    arguments = device, str(size), folder / "checkpoint", *probes
    assert_ranks_succeed(size, "tests.keyed.ranks_probe", folder / f"store{size}", *arguments)


def test_two_ranks_train_and_their_checkpoint_loads_into_one_and_three(device, tmp_path):
    probes = "trains_as_one_rank", "managed_collisions_train"
    run(2, device, tmp_path, *probes, "ddp_refuses_unless_frozen", "saves")
    run(1, device, tmp_path, *probes, "loads")
    run(3, device, tmp_path, "loads")
