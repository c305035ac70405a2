"""Keyed tables and zero-collision hashing on several ranks."""

import pytest

from harness.support import HAS_TORCHSCRIPT, assert_ranks_succeed

pytestmark = [pytest.mark.unsanitized, pytest.mark.peer("torchrec")]


def run(size, device, folder, *probes):
    arguments = device, str(size), folder / "checkpoint", *probes
    assert_ranks_succeed(size, "tests.keyed.ranks_probe", folder / f"store{size}", *arguments)


def test_two_ranks_train_and_their_checkpoint_loads_into_one_and_three(device, tmp_path):
    # With two ranks, TorchRec's managed collisions need two GPUs. To import, they need TorchScript.
    hashing = ["managed_collisions_train"] * HAS_TORCHSCRIPT
    probes = "trains_as_one_rank", "ddp_refuses_unless_frozen", "saves"
    run(2, device, tmp_path, *probes, *hashing * (device == "cpu"))
    run(1, device, tmp_path, "trains_as_one_rank", "loads", *hashing)
    run(3, device, tmp_path, "loads")
